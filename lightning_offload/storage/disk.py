"""The offload folder: space in it, and reads and writes on background threads."""

import ctypes
import errno
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from torch import Tensor, UntypedStorage

from lightning_offload.planning.sizes import format_size
from lightning_offload.storage import system
from lightning_offload.storage.mapped import OffloadFile, Span, locate
from lightning_offload.storage.meter import Meter, labelled

Job = Future[None]

_THREADS = 8
_REMEDY = "Pass offload_folder= a writable folder on a local disk with enough room, or raise max_memory."


class OffloadFolderError(OSError):
    """The offload folder can't be used, or a read or write in it failed."""


class Disk:
    """Owns the I/O threads of a run. The folder is made when the first tensor needs it."""

    def __init__(self, folder: Path, meter: Meter) -> None:
        self.folder = folder
        self._meter = meter
        self._checked = False
        self._files: weakref.WeakValueDictionary[int, OffloadFile] = weakref.WeakValueDictionary()
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="offload-disk")
        self.failure: OffloadFolderError | None = None

    def require(self, nbytes: int) -> None:
        """Raise unless the folder is fit to take `nbytes` more."""
        try:
            if not self._checked:
                if kind := system.ram_filesystem(self.folder):
                    raise OSError(f"it is on {kind}, which keeps files in RAM, so offloading there saves no memory")
                self.folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self.folder).close()
                self._checked = True
            if nbytes > (free := shutil.disk_usage(self.folder).free):
                raise OSError(f"it has {format_size(free)} free, and the run needs {format_size(nbytes)} more")
        except OSError as error:
            raise self._explain(error) from error

    def allocate(self, nbytes: int) -> UntypedStorage:
        self.require(nbytes)
        alignment = _alignment(nbytes)
        try:
            file = self._files.get(alignment)
            if file is None or not file.has_room(nbytes):
                size = max(system.sparse_file_size(), extent(nbytes))
                file = self._files[alignment] = OffloadFile(self.folder, size, alignment)
            return file.allocate(nbytes)
        except OSError as error:
            raise self._explain(error) from error

    # Each job wakes a thread, which takes a core and the GIL from the model. So one job serves several tensors.

    def fetch(self, *spans: Span) -> Job:
        """Bring the pages of mapped tensors in."""
        self._meter.disk_read += sum(span.nbytes for span in spans)
        return self._submit("fetch", [span.read_ahead for span in spans] + [span.populate for span in spans])

    def fetch_now(self, span: Span) -> None:
        """Do a fetch on this thread, which would only wait for it."""
        self._meter.disk_read += span.nbytes
        with self._meter.timing("disk_stall"):
            self._run("fetch", [span.populate])
        self.wait(())

    def evict(self, *spans: Span) -> Job:
        for span in spans:
            span.unmap()
        return self._submit("evict", [span.drop_cache for span in spans])

    def read(self, *pairs: tuple[Tensor, Tensor]) -> Job:
        """For each (home, buffer), fill the buffer. Both are flat: one in an offload file, the other from a `Pool`."""
        self._meter.disk_read += sum(home.nbytes for home, _ in pairs)
        return self._submit("read", [_transfer(*pair, write=False) for pair in pairs])

    def write(self, *pairs: tuple[Tensor, Tensor]) -> Job:
        """For each (home, buffer), fill the home, which nobody may touch until the job is done."""
        self._meter.disk_written += sum(home.nbytes for home, _ in pairs)
        return self._submit("write", [_transfer(*pair, write=True) for pair in pairs])

    def wait(self, jobs: Iterable[Job]) -> None:
        """Wait for jobs. After any job has failed, the files hold bad bytes, so every wait raises."""
        if running := [job for job in jobs if not job.done()]:
            with self._meter.timing("disk_stall"):
                wait(running)
        if self.failure is not None:
            raise self.failure

    def close(self) -> None:
        self._threads.shutdown()

    def _submit(self, name: str, actions: list[Callable[[], None]]) -> Job:
        return self._threads.submit(self._run, name, actions)

    def _run(self, name: str, actions: list[Callable[[], None]]) -> None:
        try:
            with labelled(f"disk_{name}"):
                while actions:
                    actions.pop(0)()  # Popped, so that its tensors are let go before the job counts as done.
        except Exception as error:
            self.failure = self.failure or self._explain(error, f"a {name} failed: ")

    def _explain(self, error: Exception, context: str = "") -> OffloadFolderError:
        cause = getattr(error, "strerror", None) or error
        explained = OffloadFolderError(f"Can't offload to {str(self.folder)!r}: {context}{cause}. {_REMEDY}")
        explained.__cause__ = error
        return explained


def _alignment(nbytes: int) -> int:
    return system.HUGE_PAGE if nbytes >= system.HUGE_PAGE // 2 else system.PAGE


def extent(nbytes: int) -> int:
    """Return the disk space that a tensor of this size takes."""
    return system.round_up(nbytes, _alignment(nbytes))


def _transfer(home: Tensor, buffer: Tensor, write: bool) -> Callable[[], None]:
    span = locate(home)
    assert span is not None and isinstance(span.file, OffloadFile)
    fd = span.file.direct_fd
    # Direct I/O moves whole pages. The padding of the last one belongs to nobody, on either side.
    nbytes = span.nbytes if fd is None else system.round_up(span.nbytes, system.PAGE)
    assert buffer.storage_offset() == 0 and buffer.untyped_storage().nbytes() >= nbytes

    def through_mapping() -> None:
        span.populate()
        target, source = (home, buffer) if write else (buffer, home)
        ctypes.memmove(target.data_ptr(), source.data_ptr(), nbytes)
        span.evict()

    def direct() -> None:
        assert fd is not None
        done, memory = 0, memoryview((ctypes.c_char * nbytes).from_address(buffer.data_ptr()))
        while done < nbytes:
            moved = (os.pwritev if write else os.preadv)(fd, [memory[done:]], span.offset + done)
            if not moved or moved % system.PAGE:
                raise OSError(errno.EIO, f"only {done + moved} of {nbytes} bytes were transferred")
            done += moved

    return through_mapping if fd is None else direct
