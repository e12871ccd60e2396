"""Write and read ordinary checkpoints without holding them in RAM."""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import fsspec
import numpy as np
import torch
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves

from lightning_offload.integrations.trainer.progress import byte_bar
from lightning_offload.storage import mapped, system

# Smaller tensors are read at once, so that a callback's best score doesn't keep a deleted checkpoint on disk.
_SMALLEST_MAPPED = 64 << 10
_PIECE = 8 * system.HUGE_PAGE


class StreamingCheckpointIO(TorchCheckpointIO):
    """Saves one tensor at a time, and loads by mapping the file. The format is `torch.save`'s."""

    def __init__(self) -> None:
        self.show_progress = False
        self.scratch_folder: Path | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)  # It explains why not.
        filesystem, target = fsspec.core.url_to_fs(str(path))
        filesystem.makedirs(os.path.dirname(target), exist_ok=True)
        total = sum(leaf.nbytes for leaf in tree_leaves(checkpoint) if isinstance(leaf, Tensor) and not leaf.is_sparse)
        local = isinstance(filesystem, LocalFileSystem)
        with (
            _replacing(Path(target)) if local else _uploading(filesystem, target) as file,
            byte_bar("Saving the checkpoint", total, self.show_progress) as bar,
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

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        filesystem, source = fsspec.core.url_to_fs(str(path))
        if str(path).startswith("http") or not filesystem.exists(source):
            return super().load_checkpoint(path, weights_only=weights_only)
        if isinstance(filesystem, LocalFileSystem):
            return _load(source, str(path), weights_only, mmap=system.LINUX)
        if self.scratch_folder is not None:
            self.scratch_folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self.scratch_folder) as copy, filesystem.open(source, "rb") as remote:
            shutil.copyfileobj(remote, copy, _PIECE)
            copy.flush()
            return _load(copy.name, str(path), weights_only, mmap=system.LINUX)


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
    partial = target.with_name(f".{target.name}.partial")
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


@contextmanager
def _uploading(filesystem: fsspec.AbstractFileSystem, target: str) -> Iterator[IO[bytes]]:
    with filesystem.transaction, filesystem.open(target, "wb") as file:
        yield file


def _load(file: str, name: str, weights_only: bool | None, mmap: bool) -> dict[str, Any]:
    if not zipfile.is_zipfile(file):
        with open(file, "rb") as stream:
            if b"PK\x03\x04".startswith(stream.read(4)):
                raise ValueError(
                    f"The checkpoint {name!r} is truncated: it ends after {os.path.getsize(file)} bytes, without its"
                    " index. Copy it again, or resume from an earlier one."
                )
        mmap = False  # torch's older format can't be mapped.
    large: list[UntypedStorage] = []

    def keep(storage: Any, location: str) -> Any:
        if storage.nbytes() < _SMALLEST_MAPPED:
            return storage.clone() if mmap else storage
        large.append(storage)
        return storage

    checkpoint = torch.load(file, map_location=keep, weights_only=weights_only, mmap=mmap)
    mapped.borrow(large)
    return checkpoint
