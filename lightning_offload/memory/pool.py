"""Buffers that are used again and again."""

from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage

from lightning_offload.memory import system
from lightning_offload.memory.tensors import shaped_like, users


def whole_pages(nbytes: int) -> int:
    return system.round_up(nbytes, system.PAGE)


def few_sizes(nbytes: int) -> int:
    """Round pieces up to a power of two, so that those of any tensor can share buffers."""
    return whole_pages(1 << (nbytes - 1).bit_length() if nbytes < 8 * system.HUGE_PAGE else nbytes)


class Pool:
    """Lends buffers. One is free again when no tensor is on it, so none is ever reused while somebody holds it."""

    def __init__(self, allocate: Callable[[int], UntypedStorage], size_for: Callable[[int], int] = whole_pages) -> None:
        self._allocate, self.size_for = allocate, size_for
        self._buffers: list[UntypedStorage] = []
        self._high_water = 0

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._buffers))

    def take(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return an uninitialised tensor with the shape and element order of `like`."""
        nbytes = self.size_for(max(like.numel(), 1) * (dtype or like.dtype).itemsize)
        idle = [buffer for buffer in self._buffers if not users(buffer)]
        buffer = min((each for each in idle if nbytes <= each.nbytes() < 2 * nbytes), key=len, default=None)
        if buffer is None:
            self._make_room(nbytes, idle)
            buffer = self._allocate(nbytes)
            self._buffers.append(buffer)
        return shaped_like(buffer, like, dtype)

    def _make_room(self, nbytes: int, idle: list[UntypedStorage]) -> None:
        """Free idle buffers of other sizes, once they are more than a quarter of the most that was ever in use."""
        spare = sum(map(len, idle))
        self._high_water = max(self._high_water, self.nbytes - spare + nbytes)
        while idle and spare > self._high_water // 4:
            spare -= len(idle[0])
            self._buffers.remove(idle.pop(0))

    def clear(self) -> None:
        self._buffers, self._high_water = [], 0
