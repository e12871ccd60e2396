"""Stand-ins that the model has kept beyond their call, such as a cached `weight.t()`, follow their weight."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from lightning_offload.storage.extent import Cell
from lightning_offload.storage.tensors import flat, flat_over

# For a weight with aliases, either side may have been written. The weight wins.
UNKNOWN = torch.empty(0, device="cpu")


class KeptCopies:
    """Those of one weight. Nearly always they die with their call, and this is empty."""

    def __init__(self) -> None:
        # With the values that each had when it last agreed with the weight. None means those that the weight has now.
        self.storages: WeakKeyDictionary[UntypedStorage, Tensor | None] = WeakKeyDictionary()

    def synchronize(self, param: Tensor, cell: Cell, before_write: Callable[[], None]) -> None:
        """Pass on what was written on either side. Call it under `plain_torch()`."""
        if not cell.fits(param):
            return
        weight = flat(param.data).view(torch.uint8)
        for storage, agreed in list(self.storages.items()):
            if storage.nbytes() != len(weight):
                continue
            values = flat_over(storage).cpu()
            if agreed is not UNKNOWN and not torch.equal(values, weight if agreed is None else agreed):
                before_write()
                weight.copy_(values)
            elif agreed is not None:
                flat_over(storage).copy_(values.copy_(weight))
            self.storages[storage] = values
