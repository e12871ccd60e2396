"""Several tensors side by side in one region, so that one copy or one disk job moves them all."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from lightning_offload.compat.torch import swap_memory
from lightning_offload.storage import system
from lightning_offload.storage.host import Host, can_take_aliases_along, has_dependent_aliases
from lightning_offload.storage.region import Home, Region, region_at
from lightning_offload.storage.tensors import flat_over, view_of

_ALIGNMENT = 64  # Elements. Matrix kernels are at their fastest from 128 bytes on.


class Cell(NamedTuple):
    """Where one dense tensor lies, in elements. Its weights, gradient and state have the same cell."""

    start: int
    stop: int
    shape: torch.Size
    strides: tuple[int, ...]

    def fits(self, tensor: Tensor) -> bool:
        return tensor.shape == self.shape and (
            tensor.stride() == self.strides
            or all(size == 1 or a == b for size, a, b in zip(self.shape, tensor.stride(), self.strides, strict=True))
        )

    def within(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + self.start)


def lay_out(tensors: Sequence[Tensor]) -> list[Cell]:
    cells: list[Cell] = []
    for tensor in tensors:
        start = system.round_up(cells[-1].stop, _ALIGNMENT) if cells else 0
        cells.append(Cell(start, start + tensor.numel(), tensor.shape, tensor.stride()))
    return cells


class Extent:
    """Each tensor has a storage of its own, so aliases can be told apart and `torch.save` sees ordinary tensors."""

    def __init__(
        self, host: Host, cells: Sequence[Cell], dtype: torch.dtype, home: Home, region: Region | None = None
    ) -> None:
        self._host, self.cells, self.dtype = host, cells, dtype
        self.home = home  # By the plan. Another rank's pages lie where that rank has put them.
        self.nbytes = cells[-1].stop * dtype.itemsize
        self.region = region or host.allocate(self.nbytes, home)
        self.flat = self._flat()
        self._storages: dict[int, weakref.ref[UntypedStorage]] = {}

    def _flat(self) -> Tensor:
        """Shared RAM is uploaded and updated in the range itself: see Note [Shared regions]."""
        region = self.region.common if self.region.common and self.region.home == "cpu" else self.region
        return flat_over(region.storage(0, self.nbytes), self.dtype)

    @classmethod
    def around(cls, host: Host, cells: Sequence[Cell], tensors: Sequence[Tensor]) -> "Extent | None":
        """Return the extent in which an earlier run has left these tensors, if it has."""
        region, size = region_at(tensors[0].data_ptr()) if tensors[0].is_cpu else None, tensors[0].element_size()
        if region is None or region.used != cells[-1].stop * size:
            return None
        if any(
            each.data_ptr() != region.address + cell.start * size for each, cell in zip(tensors, cells, strict=True)
        ):
            return None
        extent = cls(host, cells, tensors[0].dtype, region.home, region)
        extent._storages = {index: weakref.ref(each.untyped_storage()) for index, each in enumerate(tensors)}
        return extent

    def is_free(self, index: int) -> bool:
        """Tell whether no tensor lies in a cell, not even an alias that the user has kept."""
        return index not in self._storages or self._storages[index]() is None

    def is_empty(self) -> bool:
        return all(map(self.is_free, list(self._storages)))

    def count_tensors(self) -> int:
        return sum(not self.is_free(index) for index in list(self._storages))

    def holds(self, index: int, tensor: Tensor) -> bool:
        cell = self.cells[index]
        return (
            not self.is_free(index)
            and tensor.is_cpu
            and tensor.dtype == self.dtype
            and tensor.data_ptr() == self.region.address + cell.start * self.dtype.itemsize
            and cell.fits(tensor)
        )

    def tensor(self, index: int) -> Tensor:
        """Return a tensor on a free cell, with whatever values lie there."""
        cell, size = self.cells[index], self.dtype.itemsize
        storage = self.region.storage(cell.start * size, (cell.stop - cell.start) * size)
        self._storages[index] = weakref.ref(storage)
        return view_of(storage, self.dtype, cell.shape, cell.strides)

    def attach(self, index: int, tensor: Tensor, leave_aliases: bool = False) -> bool:
        """Move a tensor into its cell, unless somebody could tell. Return whether it lies there."""
        if self.holds(index, tensor):
            return True
        if not self.is_free(index) or tensor.dtype != self.dtype or not self.cells[index].fits(tensor):
            return False
        self.unshare()
        if leave_aliases or not tensor.is_cpu or not (has_dependent_aliases(tensor) or tensor.is_shared()):
            tensor.data = self._host.copy(self.tensor(index), tensor.data)
            return True
        storage = tensor.untyped_storage()
        if storage.nbytes() != tensor.nbytes or not can_take_aliases_along(tensor):
            return False
        swap_memory(storage, self._host.copy(self.tensor(index), tensor.data).untyped_storage())
        self._storages[index] = weakref.ref(storage)
        return True

    def move(self, home: Home) -> None:
        self.home, region = home, self.region
        stays = region.is_borrowed and (self._host.shares or region.home == "cpu")
        if home != region.home and system.LINUX and not stays:
            self.renew()

    def renew(self) -> None:
        """Take new pages in the planned home. No job may be at work on the old ones."""
        self._host.relocate(self.region, self.home)
        self.flat = self._flat()

    @property
    def is_shared(self) -> bool:
        return self.region.common is not None

    def share(self, borrowed: Region | None = None) -> None:
        self.region.share(borrowed)
        self.flat = self._flat()

    def unshare(self) -> None:
        if self.is_shared:
            self.renew()
