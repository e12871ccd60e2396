"""Stand-ins that the model has kept beyond their call, such as a cached `weight.t()`, follow their weight."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import Tensor, UntypedStorage

from lightning_offload.compat.torch import plain_torch
from lightning_offload.storage import system
from lightning_offload.storage.extent import Cell
from lightning_offload.storage.tensors import flat, flat_over


class KeptCopies:
    """Those of one weight. Nearly always they die with their call, and this is empty."""

    def __init__(self) -> None:
        # With a digest of the values that each had when it last agreed with the weight. None means the weight's own.
        self.storages: WeakKeyDictionary[UntypedStorage, bytes | None] = WeakKeyDictionary()

    def add(self, copy: UntypedStorage, param: Tensor, cell: Cell, is_exclusive: bool) -> None:
        """The copy has the weight's values. Unless that `is_exclusive`, it can change before we next hear of it."""
        if is_exclusive:
            self.storages[copy] = None
            return
        with plain_torch():
            if param.is_cpu and cell.fits(param):
                self.storages[copy] = _digest(param)

    def synchronize(self, param: Tensor, cell: Cell, before_write: Callable[[], None]) -> None:
        """Pass on what was written on either side. Call it under `plain_torch()`."""
        if not cell.fits(param):
            return
        weight = flat(param.data).view(torch.uint8)
        before = _digest(weight)
        copies = {each: flat_over(each).cpu() for each in self.storages if each.nbytes() == len(weight)}
        written = [each for each, values in copies.items() if _digest(values) != (self.storages[each] or before)]
        if written:
            if len(written) > 1 or self.storages[written[0]] not in (None, before):
                self.storages.clear()
                raise RuntimeError(
                    f"An offloaded weight of shape {tuple(param.shape)} was written both through memory that was kept"
                    " from inside its block, which is a copy on the device, and through another alias. Write to the"
                    " parameter itself, or keep it on the device with `device_map`."
                )
            before_write()
            weight.copy_(copies[written[0]])
        now = _digest(weight) if written else before
        for storage, values in copies.items():
            if storage not in written and (self.storages[storage] or before) != now:
                flat_over(storage).copy_(values.copy_(weight))
            self.storages[storage] = now


def _digest(dense: Tensor) -> bytes:
    return xxhash.xxh3_128_digest(system.bytes_at(dense.data_ptr(), dense.nbytes)) if dense.nbytes else b"empty"
