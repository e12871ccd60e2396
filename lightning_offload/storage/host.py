"""The homes on the host, and moving a tensor between them without changing its identity."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, UntypedStorage

from lightning_offload.storage import mapped, system
from lightning_offload.storage.arena import Arena
from lightning_offload.storage.disk import Disk, Job
from lightning_offload.storage.meter import Meter
from lightning_offload.storage.pool import Pool, few_sizes
from lightning_offload.storage.tensors import bytes_of, flat, in_order_of, is_aliased, shaped_like, storage_id

Home = Literal["cpu", "disk"]

_WRITES_BEHIND = 4


class Host:
    """Owns the arena, the offload folder and the buffers between them. Call it under `plain_torch()`."""

    def __init__(self, folder: Path, accelerator: torch.device | None = None) -> None:
        self.meter = Meter()
        self.disk = Disk(folder, self.meter)
        self.arena = Arena(accelerator)
        self.buffers = Pool(self.arena.buffer, few_sizes)
        self.chunk = 2 * system.HUGE_PAGE
        self._writes: deque[tuple[Job, int]] = deque()  # Each with the id of the storage that it fills.

    def allocate(self, sizes: Sequence[int], home: Home) -> list[UntypedStorage]:
        return self.arena.allocate(sizes) if home == "cpu" else [self.disk.allocate(size) for size in sizes]

    def empty_like(self, like: Tensor, home: Home, dtype: torch.dtype | None = None) -> Tensor:
        (storage,) = self.allocate([like.numel() * (dtype or like.dtype).itemsize], home)
        return shaped_like(storage, like, dtype)

    def pieces(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Cut dense tensors of one shape and order into flat pieces, each a whole number of huge pages."""
        length = self.chunk // min(tensor.element_size() for tensor in tensors)
        return zip(*(flat(tensor).split(length) for tensor in tensors), strict=True)

    @contextmanager
    def reading(self, tensor: Tensor) -> Iterator[Tensor]:
        """Have a tensor in RAM for a while, wherever it lives."""
        if span := mapped.locate(tensor):
            self.disk.fetch_now(span)
        yield tensor
        self.evict(tensor)

    @contextmanager
    def writing(self, piece: Tensor) -> Iterator[Tensor]:
        """Give a tensor to fill in place of a piece. One that lives on disk must not be touched before `flush`."""
        if mapped.locate(piece) is None:
            yield piece
            return
        while self._writes and (self._writes[0][0].done() or len(self._writes) >= _WRITES_BEHIND):
            self.disk.wait([self._writes.popleft()[0]])
        buffer = self.buffers.take(piece)
        yield buffer
        self._writes.append((self.disk.write((piece, buffer)), storage_id(piece)))

    def flush(self, tensor: Tensor | None = None) -> None:
        """Wait for the writes to one tensor, or to all."""
        self.disk.wait([job for job, target in self._writes if tensor is None or target == storage_id(tensor)])
        if tensor is None:
            self._writes.clear()

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        """Fill a tensor from `allocate` or `empty_like`, with only a piece of a mapped one in RAM at a time."""
        for to, piece in self.pieces(target, in_order_of(target, source)):
            with self.reading(piece), self.writing(to) as buffer:
                buffer.copy_(piece)
        self.flush()
        return target

    def evict(self, tensor: Tensor) -> None:
        if span := mapped.locate(tensor):
            self.disk.evict(span)

    def move(self, tensors: Sequence[Tensor], home: Home) -> None:
        """Give each tensor new memory in `home`. One whose aliases could not follow it stays where it is."""
        tensors = [tensor for tensor in tensors if _can_move(tensor)]
        storages = self.allocate([tensor.nbytes for tensor in tensors], home)
        for tensor, storage in zip(tensors, storages, strict=True):
            if not _aliases_must_follow(tensor):
                tensor.data = self.copy(shaped_like(storage, tensor), tensor.data)
            elif _can_move(tensor):  # It may have followed an earlier one.
                old = tensor.untyped_storage()
                (new,) = self.allocate([old.nbytes()], home)
                self.copy(bytes_of(new), bytes_of(old))
                old._swap_data_ptr_(new)  # type: ignore[attr-defined]

    def close(self) -> None:
        self.disk.close()
        self.buffers.clear()


def home_of(tensor: Tensor) -> Home:
    return "cpu" if mapped.locate(tensor) is None else "disk"


def is_borrowed(tensor: Tensor) -> bool:
    """Tell whether the tensor lies in a file that isn't ours, which we never write."""
    span = mapped.locate(tensor)
    return span is not None and not isinstance(span.file, mapped.OffloadFile)


def is_direct(tensor: Tensor) -> bool:
    """Tell whether `Disk.read` and `Disk.write` can serve the tensor: it fills a storage in an offload file."""
    span = mapped.locate(tensor)
    return span is not None and span.storage is None and span.nbytes == tensor.untyped_storage().nbytes()


def _aliases_must_follow(tensor: Tensor) -> bool:
    # The tensors of one weights file share its storage without sharing any element.
    return tensor.is_cpu and is_aliased(tensor) and not is_borrowed(tensor)


def _can_move(tensor: Tensor) -> bool:
    # torch marks a storage as fixed once NumPy holds its address. Swapping memory needs torch 2.12.
    storage = tensor.untyped_storage()
    return not _aliases_must_follow(tensor) or (storage.resizable() and hasattr(storage, "_swap_data_ptr_"))
