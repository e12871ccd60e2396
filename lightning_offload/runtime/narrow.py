"""A group's float32 weights in autocast's 16 bits, on the host: the form in which they cross the link.

Note [16-bit copies]
A copy stands for its weights only while no write can get past their guards. Each write makes it stale, and so does each
spell in which the weights have aliases. An update writes it along with the weights. A stale one is made again from the
weights when it is next needed, so a frozen weight is cast once.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from lightning_offload.storage.disk import Job, Transfer
from lightning_offload.storage.extent import Cell, Extent
from lightning_offload.storage.host import Host
from lightning_offload.storage.region import Home
from lightning_offload.storage.tensors import flat


class NarrowCopy:
    """Call it under `plain_torch()`."""

    def __init__(self, cells: Sequence[Cell], host: Host, home: Home | None) -> None:
        """Without a `home` nothing is stored, which suits weights that go up once and stay."""
        self._cells, self._host, self.home = cells, host, home
        self.extent: Extent | None = None
        self.is_current = False

    def stored(self, dtype: torch.dtype) -> Extent | None:
        return self.extent if self.is_current and self.extent is not None and self.extent.dtype == dtype else None

    def make(self, dtype: torch.dtype, params: Sequence[Tensor], weights: Extent | None) -> tuple[Tensor, Job]:
        """Start casting the weights, which lie in an extent or else anywhere. Return where the job leaves them."""
        host, self.is_current = self._host, True
        if self.home is not None and (self.extent is None or self.extent.dtype != dtype or self.extent.is_shared):
            self.extent = None
            self.extent = Extent(host, self._cells, dtype, self.home)
        direct = self.extent is not None and host.pinner.pin(self.extent.region)
        target = self.extent.flat if self.extent and direct else host.buffers.take(self._cells[-1].stop, dtype)
        source = weights or [flat(param.data) for param in params]
        return target, host.submit(partial(self._cast, source, target, None if direct else self.extent))

    def _cast(self, source: Extent | list[Tensor], target: Tensor, store: Extent | None) -> None:
        host = self._host
        if isinstance(source, Extent):
            for first, piece in host.pieces(source.region, source.dtype, 0, len(target), read=True):
                target[first : first + len(piece)] = piece
        else:
            for cell, weights in zip(self._cells, source, strict=True):
                length = 4 * host.piece_length
                for part, piece in zip(
                    target[cell.start : cell.stop].split(length), weights.split(length), strict=True
                ):
                    with host.reading(piece):
                        part.copy_(piece)
        if store is not None and store.region.home == "disk":
            host.wait([host.disk.write(Transfer(target, store.region, 0))])
        elif store is not None:
            store.flat.copy_(target)
