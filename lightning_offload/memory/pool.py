"""Buffers that are used again and again."""

from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage

from lightning_offload.memory import system
from lightning_offload.memory.tensors import shaped_like, users


class Pool:
    """Lends buffers. One is free again when no tensor is on it, so none is ever reused while somebody holds it."""

    def __init__(self, allocate: Callable[[int], UntypedStorage], unit: int = system.PAGE) -> None:
        self._allocate, self._unit = allocate, unit
        self._buffers: list[UntypedStorage] = []
        self._high_water = 0

    def take(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return an uninitialised tensor with the shape and element order of `like`."""
        nbytes = system.round_up(max(like.numel(), 1) * (dtype or like.dtype).itemsize, self._unit)
        idle = [buffer for buffer in self._buffers if not users(buffer)]
        buffer = min((each for each in idle if nbytes <= each.nbytes() <= 2 * nbytes), key=len, default=None)
        if buffer is None:
            self._make_room(nbytes, idle)
            buffer = self._allocate(nbytes)
            self._buffers.append(buffer)
        return shaped_like(buffer, like, dtype)

    def _make_room(self, nbytes: int, idle: list[UntypedStorage]) -> None:
        """Free idle buffers of other sizes, once they are more than half of the most that was ever in use."""
        spare = sum(map(len, idle))
        self._high_water = max(self._high_water, sum(map(len, self._buffers)) - spare + nbytes)
        while idle and spare > self._high_water // 2:
            spare -= len(idle[0])
            self._buffers.remove(idle.pop(0))

    def clear(self) -> None:
        self._buffers, self._high_water = [], 0
