"""Host memory that an accelerator can copy from and to while the host goes on."""

from contextlib import suppress
from functools import partial

import torch
from torch import UntypedStorage

from lightning_offload.storage import system
from lightning_offload.storage.region import Region

_PORTABLE = 1  # Pinned for every device.


class Pinner:
    """torch's pinned allocator rounds each size up to a power of two, so this one registers its own mappings."""

    def __init__(self, accelerator: torch.device | None) -> None:
        module = torch.get_device_module(accelerator) if accelerator else None
        self._device = accelerator
        self._runtime = module.cudart() if module and hasattr(module, "cudart") else None
        self._refused = 1 << 62  # The smallest size that the driver has refused.

    def pin(self, region: Region) -> bool:
        """Pin a region in RAM if the driver allows it, and tell whether it is pinned."""
        if region.common is not None:  # Pinning a private view would copy it. Its extent's `flat` is on the range.
            return not region.has_own_pages and self.pin(region.common)
        if region.unpin is None and self._runtime and region.home == "cpu" and region.nbytes < self._refused:
            if int(self._runtime.cudaHostRegister(region.address, region.nbytes, _PORTABLE)) == 0:
                region.unpin = partial(self._runtime.cudaHostUnregister, region.address)
            else:
                self._refused = region.nbytes
                self._clear_error()
        return region.unpin is not None

    def buffer(self, nbytes: int) -> UntypedStorage:
        """Return a storage for bytes on their way, which direct I/O and an accelerator's copies can both use."""
        region = Region(nbytes, None)
        # A fork copies pinned private pages at once, and may leave the data of a running direct read in the child.
        system.hide_from_forks(region.address, region.nbytes)
        if self._device is not None and not self.pin(region):
            # Some systems refuse to register memory, and still allocate it pinned. Otherwise copies block the host.
            with suppress(RuntimeError):
                storage = torch.empty(nbytes + system.PAGE, dtype=torch.uint8, pin_memory=True).untyped_storage()
                start = -storage.data_ptr() % system.PAGE
                return storage[start : start + nbytes]
            self._clear_error()
        return region.storage()

    def _clear_error(self) -> None:
        """CUDA keeps a failed call's error for this thread's next kernel to report, and Python can't ask for it."""
        with suppress(RuntimeError):
            torch.ones(1, device=self._device)
