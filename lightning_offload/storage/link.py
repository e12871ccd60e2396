"""Copies between the host and one accelerator, beside its computation."""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_offload.storage.host import Host
from lightning_offload.storage.meter import Meter, labelled
from lightning_offload.storage.pool import Pool


class Transfer(NamedTuple):
    """A copy on its way. Holding both ends keeps their memory from being reused under it."""

    target: Tensor
    source: Tensor
    event: torch.Event
    meter: Meter

    def wait(self) -> None:
        """Block the host until the copy is done."""
        if not self.event.query():
            with self.meter.timing("link_stall"):
                self.event.synchronize()


class Link:
    """Owns a stream for each direction, since the link is full duplex, and the device buffers for staged weights."""

    def __init__(self, device: torch.device, host: Host) -> None:
        self.device, self._host = device, host
        self._up, self._down = torch.Stream(device), torch.Stream(device)
        # The device's allocator rounds by itself.
        self.buffers = Pool(lambda size: torch.empty(size, dtype=torch.uint8, device=device).untyped_storage(), int)
        self._sources: deque[tuple[torch.Event, Tensor]] = deque()
        self._bounced: deque[tuple[torch.Event, int]] = deque()
        self.bounce_limit = 0

    def upload(self, source: Tensor, target: Tensor | None = None) -> Transfer:
        """Start copying a host tensor to `target` or a reused buffer. It must `arrive` before it is used or dropped."""
        self._retire()
        bounced = not source.is_pinned()
        if bounced:
            source = self._bounce(source)
        transfer = self._copy("to_device", self._up, self.buffers.take(source) if target is None else target, source)
        self._sources.append((transfer.event, source))
        if bounced:
            self._bounced.append((transfer.event, source.nbytes))
        self._host.meter.to_device += source.nbytes
        return transfer

    def arrive(self, transfer: Transfer) -> Tensor:
        """Make the device's later kernels wait for an upload. The host goes on."""
        torch.accelerator.current_stream(self.device).wait_event(transfer.event)
        return transfer.target

    def download(self, source: Tensor, target: Tensor | None = None) -> Transfer:
        """Start copying a device tensor to pinned `target`, or to a reused buffer."""
        self._host.meter.to_host += source.nbytes
        return self._copy("to_host", self._down, self._host.buffers.take(source) if target is None else target, source)

    def drain(self) -> None:
        """Wait until no upload reads the host any more, so that the host may write again."""
        if self._sources:
            with self._host.meter.timing("link_stall"):
                self._sources[-1][0].synchronize()
        self._sources.clear()
        self._bounced.clear()

    def _retire(self) -> None:
        while self._sources and self._sources[0][0].query():
            self._sources.popleft()

    def _bounce(self, source: Tensor) -> Tensor:
        # The host can run any distance ahead of the device, and each copy on the way holds a buffer.
        while self._bounced and sum(nbytes for _, nbytes in self._bounced) + source.nbytes > self.bounce_limit:
            with self._host.meter.timing("link_stall"):
                self._bounced.popleft()[0].synchronize()
            self._retire()
        return self._host.buffers.take(source).copy_(source)

    def _copy(self, name: str, stream: torch.Stream, target: Tensor, source: Tensor) -> Transfer:
        self._after_compute(stream)
        with labelled(name), torch.accelerator.device_index(self.device.index), stream:
            target.copy_(source, non_blocking=True)
            return Transfer(target, source, stream.record_event(), self._host.meter)

    def _after_compute(self, stream: torch.Stream) -> None:
        """Order a copy after the kernels queued so far: they made its source, or last used its target."""
        stream.wait_stream(torch.accelerator.current_stream(self.device))
