"""Write and read ordinary checkpoints without holding them in RAM."""

import errno
import hashlib
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import fsspec
import numpy as np
import psutil
import torch
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO
from torch import Tensor, UntypedStorage

from lightning_offload.compat.lightning import ASYNC_IO_TAKES_SNAPSHOTS, WEIGHTS_ONLY, download_checkpoint
from lightning_offload.integrations.common.import_name import either
from lightning_offload.integrations.common.progress import byte_bar
from lightning_offload.planning.sizes import format_size
from lightning_offload.storage import mapped, system

# Smaller tensors are read at once, so that a callback's best score doesn't keep a checkpoint's copy on disk.
_SMALLEST_MAPPED = 64 << 10
_PIECE = 8 * system.HUGE_PAGE
# A checkpoint fits easily in this share of the room. The run's own state, as large again, and its activations follow.
_EASY_SHARE = 0.25


class StreamingCheckpointIO(TorchCheckpointIO):
    """Saves one tensor at a time, and loads a large file by mapping a private copy. The format is `torch.save`'s."""

    def __init__(self) -> None:
        self.show_progress = False
        self.scratch_folder: Path | None = None
        #: Returns the bytes of RAM that a checkpoint may take now. Without it, what the machine has free.
        self.room: Callable[[], int] | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)  # It explains why not.
        filesystem, target = fsspec.core.url_to_fs(str(path))
        filesystem.makedirs(os.path.dirname(target), exist_ok=True)
        local = isinstance(filesystem, LocalFileSystem)
        with (
            _replacing(Path(target)) if local else _uploading(filesystem, target) as file,
            byte_bar("Saving the checkpoint", _size(checkpoint), self.show_progress) as bar,
        ):
            sink = _Sink(file, bar.update)
            try:
                torch.save(checkpoint, sink)  # type: ignore[arg-type]
            except RuntimeError:
                # torch's writer fails again as it closes, and hides the cause.
                if sink.error is None:
                    raise
                raise sink.error from None
        return None

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = WEIGHTS_ONLY
    ) -> dict[str, Any]:
        filesystem, source = fsspec.core.url_to_fs(str(path))
        if not filesystem.exists(source):
            return super().load_checkpoint(path)  # It raises.
        if str(path).startswith("http"):
            return download_checkpoint(str(path), weights_only)
        local = isinstance(filesystem, LocalFileSystem)
        with open(source, "rb") if local else filesystem.open(source, "rb") as file, ExitStack() as stack:
            size = file.seek(0, os.SEEK_END)
            # torch's older format can't be mapped.
            if _is_archive(file, str(path), size) and system.LINUX and size > _EASY_SHARE * self._room():
                try:
                    copy = stack.enter_context(self._private_copy(file, size, local))
                except OSError as error:
                    if size > self._room():
                        raise OSError(
                            error.errno,
                            f"The checkpoint {str(path)!r} ({format_size(size)}) doesn't fit in RAM, and copying it to"
                            f" {str(self._folder)!r} failed: {error.strerror or error}. Pass offload_folder= a writable"
                            " folder on a local disk with enough room, or raise max_memory.",
                        ) from error
                else:
                    return _map(copy, weights_only)
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=weights_only)

    def _room(self) -> int:
        return psutil.virtual_memory().available if self.room is None else self.room()

    @property
    def _folder(self) -> Path:
        return self.scratch_folder or Path(tempfile.gettempdir())

    @contextmanager
    def _private_copy(self, source: IO[bytes], size: int, local: bool) -> Iterator[IO[bytes]]:
        """Give a copy without a name. Even a private mapping of the user's file would show what is written to it."""
        if kind := system.ram_filesystem(self._folder):
            raise OSError(errno.ENOMEM, f"it is on {kind}, which keeps files in RAM")
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self._folder) as copy:
            with byte_bar("Reading the checkpoint", size, self.show_progress) as bar:
                while count := _copy_piece(source, copy, local):
                    start = copy.tell() - count
                    system.drop_cache(copy.fileno(), start, count)
                    if local:
                        system.drop_cache(source.fileno(), start, count, dirty=False)
                    bar.update(count)
            yield copy

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"room": None}


class _AsyncWithinBudget(StreamingCheckpointIO):
    """Leaves a save to an `AsyncCheckpointIO` only if the copies that it makes of every tensor fit easily."""

    def __init__(self, plugin: AsyncCheckpointIO) -> None:
        super().__init__()
        self._plugin = plugin

    @property
    def _synchronous(self) -> Any:
        """The user's own plugin, if that is what it wraps."""
        inner = self._plugin.checkpoint_io
        return super() if inner is None or type(inner) in either(TorchCheckpointIO) else inner

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if not ASYNC_IO_TAKES_SNAPSHOTS:
            return self._synchronous.save_checkpoint(checkpoint, path, storage_options=storage_options)
        # It clones the tensors, and Lightning's writer then serializes the clones into RAM.
        if 2 * _size(checkpoint) <= _EASY_SHARE * self._room():
            return self._plugin.save_checkpoint(checkpoint, path, storage_options=storage_options)
        # A snapshot on disk would cost as much as the save itself, so training waits for that instead. Earlier saves
        # go first, since one of them may have the same path. The plugin restarts its thread when it needs one.
        self._plugin.teardown()
        return self._synchronous.save_checkpoint(checkpoint, path, storage_options=storage_options)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self._synchronous.load_checkpoint(path, *args, **kwargs)

    def remove_checkpoint(self, path: Any) -> None:
        self._plugin.remove_checkpoint(path)

    def teardown(self) -> None:
        self._plugin.teardown()


def streaming(plugin: CheckpointIO) -> CheckpointIO:
    """Return a `StreamingCheckpointIO` to use in place of one of Lightning's plugins, and any other unchanged."""
    if type(plugin) in either(AsyncCheckpointIO):
        return _AsyncWithinBudget(plugin)  # type: ignore[arg-type]
    return StreamingCheckpointIO() if type(plugin) in either(TorchCheckpointIO) else plugin


def _size(checkpoint: dict[str, Any]) -> int:
    """Return the bytes of the dense tensors in a checkpoint."""
    size, pending = 0, list[Any]([checkpoint])
    while pending:
        value = pending.pop()
        if isinstance(value, Tensor):
            size += value.nbytes if value.layout == torch.strided else 0
        elif isinstance(value, Mapping | list | tuple):
            pending.extend(value.values() if isinstance(value, Mapping) else value)
    return size


class _Sink:
    """torch hands over each tensor's own memory, so a mapped one can be evicted once torch is at the next."""

    def __init__(self, file: IO[bytes], advance: Callable[[int], object]) -> None:
        self._file, self._advance = file, advance
        self.error: BaseException | None = None
        self._last: tuple[int, int] | None = None

    def write(self, data: memoryview) -> int:
        try:
            for start in range(0, len(data), _PIECE):
                piece = np.frombuffer(data[start : start + _PIECE], np.uint8)
                mapped.read_ahead_at(piece.ctypes.data, piece.nbytes)
                self._file.write(piece.data)
                self._advance(piece.nbytes)
            if len(data) >= system.PAGE:
                self.evict_last()
                self._last = (np.frombuffer(data, np.uint8).ctypes.data, len(data))
        except BaseException as error:
            self.error = self.error or error
            raise
        return len(data)

    def evict_last(self) -> None:
        if self._last is not None:
            mapped.evict_at(*self._last)

    def flush(self) -> None:
        self._file.flush()


@contextmanager
def _replacing(target: Path) -> Iterator[IO[bytes]]:
    """Give a file that takes the place of `target` only when it is whole. Until then it has no name, if possible."""
    name = os.fsencode(target.name)
    # The target's name may be as long as the filesystem allows, which is 143 bytes or more.
    partial = target.with_name(f".{target.name if len(name) <= 128 else hashlib.sha256(name).hexdigest()}.partial")
    partial.unlink(missing_ok=True)
    unnamed = system.open_unnamed(target.parent)
    try:
        with open(partial if unnamed is None else unnamed, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            system.drop_cache(file.fileno(), 0, 0, dirty=False)
            if unnamed is not None:
                system.link(unnamed, partial)
        partial.replace(target)
    except OSError as error:
        raise OSError(
            error.errno,
            f"Can't save the checkpoint, and any earlier one is unchanged: {error.strerror or error}",
            str(target),
        ) from error
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(target.parent)


def _sync_folder(folder: Path) -> None:
    """Make a rename outlast a power cut, before the caller deletes the checkpoint that this one supersedes."""
    try:
        fd = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
    except OSError as error:
        # A folder may be closed to reading, and not every filesystem syncs one.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise


@contextmanager
def _uploading(filesystem: fsspec.AbstractFileSystem, target: str) -> Iterator[IO[bytes]]:
    with filesystem.transaction, filesystem.open(target, "wb") as file:
        yield file


def _is_archive(file: IO[bytes], name: str, size: int) -> bool:
    """Tell whether the file has torch's zip format, and raise if it is only the start of such a file."""
    if zipfile.is_zipfile(file):
        return True
    file.seek(0)
    if b"PK\x03\x04".startswith(file.read(4)):
        raise ValueError(
            f"The checkpoint {name!r} is truncated: it ends after {size} bytes, without its index. Copy it again, or"
            " resume from an earlier one."
        )
    return False


def _copy_piece(source: IO[bytes], copy: IO[bytes], local: bool) -> int:
    """Append the next piece of `source` to `copy`, and return its size."""
    start, count = copy.tell(), 0
    if local:
        # The kernel shares the blocks where the filesystem can. It refuses between two filesystems, or copies nothing.
        with suppress(OSError, AttributeError):
            count = os.copy_file_range(source.fileno(), copy.fileno(), 4 * _PIECE, start, start)
    if not count:
        source.seek(start)
        count = copy.write(source.read(_PIECE))
        copy.flush()
    copy.seek(start + count)
    return count


def _map(copy: IO[bytes], weights_only: bool | None) -> dict[str, Any]:
    """Load tensors that lie in the file, which lives as long as any of them."""
    large: list[UntypedStorage] = []

    def keep(storage: Any, location: str) -> Any:
        if storage.nbytes() < _SMALLEST_MAPPED:
            return storage.clone()
        large.append(storage)
        return storage

    checkpoint = torch.load(f"/proc/self/fd/{copy.fileno()}", map_location=keep, weights_only=weights_only, mmap=True)
    mapped.borrow(large)
    return checkpoint
