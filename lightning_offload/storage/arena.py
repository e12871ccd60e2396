"""Host memory in exactly the sizes asked for, pinned where an accelerator copies from it."""

import itertools
import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import UntypedStorage

from lightning_offload.storage import system
from lightning_offload.storage.tensors import storage_over

_ALIGNMENT = 64
# From this size on a tensor gets its own mapping, since rounding up to a page then wastes under 2%.
_ALONE = 64 * system.PAGE


class Arena:
    """torch's pinned allocator rounds each size up to a power of two, so this one registers its own mappings."""

    def __init__(self, accelerator: torch.device | None) -> None:
        module = torch.get_device_module(accelerator) if accelerator else None
        self._runtime = module.cudart() if module and hasattr(module, "cudart") else None
        self.pins = self._runtime is not None
        self.requested = self.mapped = 0

    def allocate(self, sizes: Sequence[int]) -> list[UntypedStorage]:
        """Return a storage for each size. The small ones share a mapping, which lives until the last is gone."""
        small = iter(self._slab([size for size in sizes if size < _ALONE]))
        return [next(small) if size < _ALONE else self._slab([size])[0] for size in sizes]

    def buffer(self, nbytes: int) -> UntypedStorage:
        """Return a storage fit for direct I/O."""
        return storage_over(self._pin(system.anonymous_memory(nbytes, inherited=False)))

    def _slab(self, sizes: Sequence[int]) -> list[UntypedStorage]:
        if not sizes:
            return []
        *offsets, total = itertools.accumulate((system.round_up(size, _ALIGNMENT) for size in sizes), initial=0)
        slab = self._pin(system.anonymous_memory(system.round_up(total, system.PAGE)))
        self.requested += sum(sizes)
        self.mapped += slab.nbytes
        return [storage_over(slab[offset : offset + size]) for offset, size in zip(offsets, sizes, strict=True)]

    def _pin(self, memory: mmap.mmap) -> np.ndarray:
        array = np.frombuffer(memory, np.uint8)
        portable = 1  # Pinned for every device. Where the driver refuses, copies go through a bounce buffer.
        if self._runtime and int(self._runtime.cudaHostRegister(array.ctypes.data, array.nbytes, portable)) == 0:
            weakref.finalize(array, _unpin, self._runtime, memory, os.getpid()).atexit = False
        return array


def _unpin(runtime: Any, memory: mmap.mmap, pid: int) -> None:
    if os.getpid() == pid:
        runtime.cudaHostUnregister(system.address_of(memory))
