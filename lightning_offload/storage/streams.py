"""Copies between the host and one accelerator, beside its computation."""

import threading
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_offload.storage.meter import Meter, labelled


class Copy(NamedTuple):
    """A copy on its way. Holding both ends keeps their memory from being reused under it."""

    target: Tensor
    source: Tensor
    event: torch.Event


class CopyStreams:
    """Owns a stream for each direction, since the link is full duplex. Each wait has a method, and a test."""

    def __init__(self, device: torch.device, meter: Meter) -> None:
        self.device, self._meter = device, meter
        self._up, self._down = torch.Stream(device), torch.Stream(device)
        self._lock = threading.Lock()
        self._buffers: deque[tuple[torch.Event, Tensor]] = deque()
        self.buffer_limit = 0

    def now(self) -> torch.Event:
        """Return an event that follows the kernels queued so far."""
        return torch.accelerator.current_stream(self.device.index).record_event()

    def upload(self, source: Tensor, target: Tensor, after: Iterable[torch.Event]) -> Copy:
        """Start a copy once the earlier users of the target are done."""
        self._meter.to_device += source.nbytes
        self._upload_waits(after)
        return self._copy("to_device", self._up, target, source)

    def download(self, source: Tensor, target: Tensor) -> Copy:
        """Start a copy once the kernels that made the source are done."""
        self._meter.to_host += source.nbytes
        self._download_waits(self.now())
        return self._copy("to_host", self._down, target, source)

    def hold_buffer(self, upload: Copy) -> None:
        """Keep the host's buffer from its pool until the upload has read it."""
        with self._lock:
            self._buffers.append((upload.event, upload.source))
            # The host can run any distance ahead of the device, and each upload on the way holds a buffer.
            while self._buffers:
                event = self._buffers[0][0]
                if len(self._buffers) > 1 and sum(each.nbytes for _, each in self._buffers) > self.buffer_limit:
                    self.host_waits(event)
                elif not event.query():
                    return
                self._buffers.popleft()

    def kernels_wait(self, event: torch.Event) -> None:
        """Make the device's later kernels wait. The host goes on."""
        torch.accelerator.current_stream(self.device.index).wait_event(event)

    def host_waits(self, event: torch.Event) -> None:
        """Block this thread until the event is done."""
        if not event.query():
            with self._meter.timing("link_stall"):
                event.synchronize()

    def close(self) -> None:
        while self._buffers:
            self.host_waits(self._buffers.pop()[0])

    def _upload_waits(self, events: Iterable[torch.Event]) -> None:
        for event in events:
            self._up.wait_event(event)

    def _download_waits(self, event: torch.Event) -> None:
        self._down.wait_event(event)

    def _copy(self, name: str, stream: torch.Stream, target: Tensor, source: Tensor) -> Copy:
        with labelled(name), torch.accelerator.device_index(self.device.index), stream:
            target.copy_(source, non_blocking=True)
            return Copy(target, source, stream.record_event())
