"""What the parameter groups that compute in one place share."""

import threading
from collections import deque
from collections.abc import Callable, Container
from functools import cached_property
from typing import Any

import torch

from lightning_offload.planning.machine import Machine, nominal_cpu, nominal_machine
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
        self.may_keep_part = False
        self.passes = 0  # One for each batch.
        # Guesses, from what has happened so far.
        self.cast_dtype = torch.bfloat16
        self.is_last_backward = True  # Before a step.
        self.wants_norms = True
        self._leaving: deque[Copy] = deque()

    @cached_property
    def machine(self) -> Machine:
        """The speeds to plan with. A clock would give each run, and each replica, another plan."""
        if self.host.worker is None:
            return nominal_cpu(torch.get_num_threads())
        cores = self.host.worker.submit(torch.get_num_threads).result()
        return nominal_machine(torch.accelerator.get_memory_info(self.device.index)[1], cores)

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
        streams, self._staging = self.streams, {}
        if streams is not None:
            # What lasts must not be cut from a larger block that the allocator has cached, which could then never go.
            with torch.accelerator.device_index(self.device.index):
                torch.accelerator.empty_cache()
            self._staging = {name: StagingBuffer(streams, size, name in rewinding) for name, size in sizes.items()}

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
