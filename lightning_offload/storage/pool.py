"""Buffers that are used again and again."""

import threading
from collections.abc import Callable
from operator import itemgetter

import torch
from torch import Tensor, UntypedStorage

from lightning_offload.compat.torch import storage_users
from lightning_offload.planning import tuning
from lightning_offload.storage import system
from lightning_offload.storage.tensors import view_of


def whole_pages(nbytes: int) -> int:
    return system.round_up(nbytes, system.PAGE)


def few_sizes(nbytes: int) -> int:
    """Round pieces up to a power of two, so that those of any tensor can share buffers."""
    return whole_pages(1 << (nbytes - 1).bit_length() if nbytes < 2 * tuning.CHUNK else nbytes)


class Pool:
    """Lends buffers. One is free again when no tensor is on it, so none is ever reused while somebody holds it."""

    def __init__(self, allocate: Callable[[int], UntypedStorage], size_for: Callable[[int], int] = whole_pages) -> None:
        """A buffer serves requests for its own size, and for any that is more than half of it."""
        self._allocate, self.size_for = allocate, size_for
        self._lock = threading.RLock()
        self._buffers: dict[int, list[UntypedStorage]] = {}
        self.nbytes = self._high_water = 0

    def take(self, numel: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        """Return an uninitialised flat tensor at the start of a buffer. Any thread may call it."""
        with self._lock:
            return view_of(self._find(self.size_for(max(numel, 1) * dtype.itemsize)), dtype, (numel,), (1,))

    def _find(self, nbytes: int) -> UntypedStorage:
        for buffer in self._buffers.get(nbytes, ()):
            if not storage_users(buffer):
                return buffer
        idle = [(size, each) for size, buffers in self._buffers.items() for each in buffers if not storage_users(each)]
        if larger := [pair for pair in idle if nbytes < pair[0] < 2 * nbytes]:
            return min(larger, key=itemgetter(0))[1]
        self._make_room(nbytes, idle)
        buffer = self._allocate(nbytes)
        self._buffers.setdefault(nbytes, []).append(buffer)
        self.nbytes += nbytes
        return buffer

    def _make_room(self, nbytes: int, idle: list[tuple[int, UntypedStorage]]) -> None:
        """Free idle buffers of other sizes, once they are more than a quarter of the most that was ever in use."""
        spare = sum(size for size, _ in idle)
        self._high_water = max(self._high_water, self.nbytes - spare + nbytes)
        while idle and spare > self._high_water // 4:
            size, buffer = idle.pop(0)
            spare, self.nbytes = spare - size, self.nbytes - size
            self._buffers[size].remove(buffer)
            if not self._buffers[size]:
                del self._buffers[size]

    def clear(self) -> None:
        with self._lock:
            self._buffers = {}
            self.nbytes = self._high_water = 0
