"""The offload folder: space in it, and reads and writes on background threads."""

import errno
import shutil
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from lightning_offload.planning.sizes import format_size
from lightning_offload.storage import system
from lightning_offload.storage.files import FileSpace
from lightning_offload.storage.mapped import Span
from lightning_offload.storage.meter import Meter, labelled
from lightning_offload.storage.region import Region

Job = Future[Any]

_THREADS = 8
_REMEDY = "Pass offload_folder= a writable folder on a local disk with enough room, or raise max_memory."


class OffloadFolderError(OSError):
    """The offload folder can't be used, or a read or write in it failed."""


class Transfer(NamedTuple):
    """A buffer from a `Pool`, and the page of a region where its bytes begin. Its last page moves whole."""

    buffer: Tensor
    region: Region
    start: int

    def run(self, write: bool) -> None:
        self.region.transfer(self.buffer.data_ptr(), self.start, self.buffer.nbytes, write)


class Disk:
    """Owns the I/O threads of a run. The folder is made when the first tensor needs it."""

    def __init__(self, folder: Path, meter: Meter) -> None:
        self.folder, self.space = folder, FileSpace(folder)
        self._meter = meter
        self._checked = False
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

    def allocate(self, nbytes: int) -> Region:
        self.require(0)
        try:
            return Region(nbytes, self.space)
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise MemoryError(
                    f"Can't map {format_size(nbytes)} more. Offloaded state takes address space though it takes no"
                    " RAM, so raise `ulimit -v`, or vm.max_map_count if the model has very many tensors."
                ) from error
            self.require(nbytes)  # It has more to say about a full disk.
            raise self._explain(error) from error

    # Each job wakes a thread, which takes a core and the GIL from the model. So one job serves several tensors.

    def fetch(self, *spans: Span) -> Job:
        """Bring the pages of mapped tensors in."""
        self._meter.disk_read += sum(span.nbytes for span in spans)
        return self.submit("fetch", [span.populate for span in spans])

    def fetch_now(self, span: Span) -> None:
        """Do a fetch on this thread, which would only wait for it."""
        self._meter.disk_read += span.nbytes
        with self._meter.timing("disk_stall"):
            self._run("fetch", [span.populate])
        self.wait(())

    def evict(self, *spans: Span) -> Job:
        for span in spans:
            span.unmap()
        return self.submit("evict", [span.drop_cache for span in spans])

    def read(self, *transfers: Transfer) -> Job:
        self._meter.disk_read += sum(each.buffer.nbytes for each in transfers)
        return self.submit("read", [partial(each.run, write=False) for each in transfers])

    def write(self, *transfers: Transfer) -> Job:
        """Fill pages that nobody may touch until the job is done."""
        self._meter.disk_written += sum(each.buffer.nbytes for each in transfers)
        return self.submit("write", [partial(each.run, write=True) for each in transfers])

    def submit(self, name: str, actions: list[Callable[[], object]]) -> Job:
        return self._threads.submit(self._run, name, actions)

    def wait(self, jobs: Iterable[Job]) -> None:
        """Wait for jobs. After any job has failed, the files hold bad bytes, so every wait raises."""
        for job in jobs:
            if job.done():
                continue
            with self._meter.timing("disk_stall"):
                job.result()
        if self.failure is not None:
            raise self.failure

    def close(self) -> None:
        self._threads.shutdown()

    def _run(self, name: str, actions: list[Callable[[], object]]) -> None:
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
