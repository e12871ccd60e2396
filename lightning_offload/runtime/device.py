"""What the parameter groups that compute in one place share."""

import threading
from collections import deque
from collections.abc import Callable, Container
from typing import Any

import torch

from lightning_offload.storage.host import Host
from lightning_offload.storage.pool import Pool
from lightning_offload.storage.staging import StagingBuffer
from lightning_offload.storage.streams import Copy, CopyStreams


class Device:
    """An accelerator, or the CPU where that computes. Any thread may run a block, so each has a lock."""

    def __init__(self, device: torch.device, host: Host, has_ram: Callable[[int], bool]) -> None:
        self.device, self.host, self.has_ram = device, host, has_ram
        self.lock = threading.RLock()
        self.streams = None if device.type == "cpu" else CopyStreams(device, host.meter)
        self._staging: dict[str, StagingBuffer] = {}
        self.casts = Pool(host.pinner.buffer)  # On the CPU, where fresh memory would be faulted in for each.
        self.unsent: dict[Any, None] = {}  # Each `GradientSender` that is gathering, oldest first.
        self.arrived: Any = None  # See Note [Arrivals].
        self.wants_norms = True
        self._leaving: deque[Copy] = deque()

    @property
    def weights(self) -> StagingBuffer:
        return self._staging["weights"]

    @property
    def gradients(self) -> StagingBuffer:
        return self._staging["gradients"]

    @property
    def staging_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._staging.values())

    def reserve(self, rewinding: Container[str] = (), **sizes: int) -> None:
        """Make new staging buffers. Nothing may be lent from the old ones."""
        self.release_sources()
        for buffer in self._staging.values():
            buffer.close()
        self.casts.clear()
        streams = self.streams
        self._staging = {
            name: StagingBuffer(streams, size, name in rewinding) for name, size in sizes.items() if streams
        }

    def close(self) -> None:
        self.reserve()
        self.unsent.clear()
        self.arrived = None
        if self.streams is not None:
            self.streams.close()

    def hold_source(self, download: Copy) -> None:
        """Keep a tensor of torch's allocator until the next download, by when this one has had time to finish."""
        self.release_sources()
        self._leaving.append(download)

    def release_sources(self) -> None:
        while self._leaving:
            self._before_reuse(self._leaving.popleft())

    def _before_reuse(self, download: Copy) -> None:
        assert self.streams is not None
        self.streams.kernels_wait(download.event)  # The allocator gives the memory to the next kernel.
