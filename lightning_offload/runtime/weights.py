"""A group's weights: their home on the host, and their way from there to where they compute."""

import ctypes
from collections.abc import Iterable, Sequence
from enum import Enum
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from lightning_offload.compat.torch import plain_torch
from lightning_offload.runtime.device import Device
from lightning_offload.storage import mapped
from lightning_offload.storage.disk import Job, Transfer
from lightning_offload.storage.extent import Cell, Extent
from lightning_offload.storage.host import Host, home_of
from lightning_offload.storage.region import Home
from lightning_offload.storage.staging import Lease
from lightning_offload.storage.tensors import flat_over, is_aliased, leaves, view_of


class Fetch(Enum):
    HOME = 1
    READING = 2  # From the disk, or into a pinned buffer.
    UPLOADED = 3  # The copy to the device has been started.


class MappedPages:
    """The pages of mapped tensors, in RAM while their block computes."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._spans: list[mapped.Span] = []
        self._jobs: list[Job] = []
        self.nbytes = 0

    def fetch(self, tensors: Iterable[Tensor]) -> None:
        if not self._spans:
            hosted = (leaf for tensor in tensors if tensor.is_cpu for leaf in leaves(tensor))
            self._spans = [span for leaf in hosted if (span := mapped.locate(leaf))]
            self._jobs = [self._host.disk.fetch(*half) for half in (self._spans[::2], self._spans[1::2]) if half]
            self.nbytes = sum(span.nbytes for span in self._spans)

    def wait(self) -> None:
        self._host.disk.wait(self._jobs)

    def evict(self) -> None:
        spans, self._spans, self.nbytes = self._spans, [], 0
        if spans:
            self.wait()
            self._host.disk.evict(*spans)


class Weights:
    """They lie in one extent, but for those that can't be moved and frozen ones that stay in the user's own file."""

    def __init__(self, params: Sequence[Tensor], cells: Sequence[Cell], device: Device) -> None:
        self._params, self._cells, self._device, self._host = params, cells, device, device.host
        self._dtype, self._home = params[0].dtype, "cpu"
        self.extent = Extent.around(self._host, cells, params)
        self._outside = set(range(len(params)))
        self._originals: list[Tensor] = []  # Where frozen weights lay in the user's file.
        self.state = Fetch.HOME
        self.pages = MappedPages(self._host)
        self._jobs: list[Job] = []
        self._source: Tensor | None = None
        self._lease: Lease | None = None
        self.casts: dict[tuple[int, torch.dtype], UntypedStorage] = {}  # Backward needs one again after recomputing.
        self._reader: torch.Event | None = None  # Of the last upload straight from the extent.

    # The home

    @property
    def are_attached(self) -> bool:
        return not self._outside

    def is_attached(self, index: int) -> bool:
        return index not in self._outside

    def place(self, home: Home, trains: bool, leave_aliases: bool) -> None:
        self._home, params = home, self._params
        if not trains and all(map(_lies_in_file, params)):
            if home == "disk":
                _separate(params)
                return
            self._originals = [param.data for param in params]
        elif home == "disk" and not trains and self._return_to_file():
            return
        if self.extent is None:
            self.extent = Extent(self._host, self._cells, self._dtype, home)
        self.extent.move(home)
        for index in range(len(params)):
            self.attach(index, leave_aliases)

    def examine(self, index: int) -> None:
        held = self.extent is not None and self.extent.holds(index, self._params[index])
        (self._outside.discard if held else self._outside.add)(index)

    def attach(self, index: int, leave_aliases: bool = False) -> None:
        if index not in self._outside or self.extent is None:
            return
        param = self._params[index]
        if self._device.streams is None and mapped.is_foreign(param):
            return
        if self.extent.attach(index, param, leave_aliases):
            self._outside.discard(index)
        elif param.is_cpu and self._home == "disk" != home_of(param):
            self._host.move(param, "disk")

    def _return_to_file(self) -> bool:
        """Put frozen weights back where they lay in the user's file, if they have not changed since they left."""
        originals, self._originals = self._originals, []
        if not originals or any(map(is_aliased, self._params)):
            return False
        for param, original in zip(self._params, originals, strict=True):
            with self._host.reading(original):
                if original.dtype != param.dtype or not torch.equal(original, param):
                    return False
        for param, original in zip(self._params, originals, strict=True):
            param.data = original
        self.extent, self._outside = None, set(range(len(originals)))
        _separate(self._params)
        return True

    # The way to the computation. These take the device's lock, since any thread may use a weight.

    def fetch(self, exclusive: bool) -> None:
        """Start bringing the weights into RAM, and for an accelerator into pinned memory."""
        if self.state is not Fetch.HOME:
            return
        extent, host = self.extent if self.are_attached else None, self._host
        if self._device.streams is None:
            self.pages.fetch(
                self._params if extent is None else extent.flat.chunk(1 + (extent.nbytes > 2 * host.chunk))
            )
        elif extent is not None and exclusive and host.pinner.pin(extent.region):
            self._source = extent.flat
        else:
            # Also for weights that have aliases: the user could write to those while a copy still reads them.
            self._source = host.buffers.take(self._cells[-1].stop, self._dtype)
            self._jobs = [self._gather(self._source)] if extent is None else self._read(extent, self._source)
        self.state = Fetch.READING

    def _read(self, extent: Extent, buffer: Tensor) -> list[Job]:
        step, disk = 8 * self._host.piece_length, self._host.disk
        parts = [
            Transfer(buffer[at : at + step], extent.region, at * buffer.itemsize) for at in range(0, len(buffer), step)
        ]
        if extent.region.home == "disk":
            return [disk.read(part) for part in parts]
        return [disk.submit("copy", [partial(part.run, write=False)]) for part in parts]

    def _gather(self, buffer: Tensor) -> Job:
        actions = []
        for param, cell in zip(self._params, self._cells, strict=True):
            if param.is_cpu and param.dtype == self._dtype and cell.fits(param):
                span = mapped.locate(param)
                self._host.meter.disk_read += 0 if span is None else span.nbytes
                actions.append(partial(_copy_in, cell.within(buffer), param.data, span))
        return self._host.disk.submit("fetch", actions)  # type: ignore[arg-type]

    def upload(self, needed: bool) -> None:
        """Start the copy to the device. Unless it is `needed` now, only if that means no waiting."""
        streams = self._device.streams
        if self.state is not Fetch.READING or not (needed or all(job.done() for job in self._jobs)):
            return
        if streams is None:
            if needed:
                self.pages.wait()
            return
        self._host.disk.wait(self._jobs)
        source, staging = self._source, self._device.weights
        assert source is not None
        if (lease := staging.demand(source.nbytes) if needed else staging.take(source.nbytes)) is None:
            return
        copy = streams.upload(source, flat_over(lease.storage, self._dtype), lease.after)
        if self._jobs:
            streams.hold_buffer(copy)
        else:
            self._reader = copy.event
        self._host.meter.shortcuts["prefetch"] += not needed
        lease.after, self._lease, self._source, self._jobs, self.state = [copy.event], lease, None, [], Fetch.UPLOADED

    def on_device(self, index: int) -> UntypedStorage:
        """Return a new storage over one uploaded weight, which kernels on the current stream may use."""
        assert self._lease is not None
        self._kernels_wait_for_upload(self._lease)
        cell, size = self._cells[index], self._dtype.itemsize
        return self._lease.storage[cell.start * size : cell.stop * size]

    def _kernels_wait_for_upload(self, lease: Lease) -> None:
        assert self._device.streams is not None
        self._device.streams.kernels_wait(lease.after[0])

    def release(self) -> None:
        """Let go of the pages and the copy. Stand-ins that are still on the copy keep it."""
        self.casts = {}
        if self.state is not Fetch.HOME:
            lease, jobs = self._lease, self._jobs
            self._lease, self._source, self._jobs, self.state = None, None, [], Fetch.HOME
            if lease is not None:
                self._device.weights.give_back(lease)
            self.pages.evict()
            self._host.disk.wait(jobs)

    def begin_update(self, indices: Iterable[int]) -> Extent | None:
        """Let go of the copies of weights that an update is about to change.

        Return the extent in which the update must leave their new values in 16 bits, if there is one.
        """
        with self._device.lock:
            self.release()
        return None

    def drop(self) -> None:
        """Prepare for a change: no copy may outlive it, and none may still be reading."""
        self.casts = {}
        if self._device.streams is not None:
            with self._device.lock, plain_torch():
                self.release()
            self.wait_for_upload()

    def wait_for_upload(self) -> None:
        if (event := self._reader) is not None:
            assert self._device.streams is not None
            self._device.streams.host_waits(event)
            self._reader = None


def _lies_in_file(param: Tensor) -> bool:
    return param.is_cpu and mapped.is_borrowed(param) and not mapped.is_written(param)


def _separate(params: Sequence[Tensor]) -> None:
    """Give each tensor of a weights file a storage of its own, so that its aliases can be counted."""
    for param in params:
        storage, start = param.untyped_storage(), int(param.storage_offset()) * param.element_size()
        if storage.nbytes() != param.nbytes:
            part = mapped.borrow_part(storage, start, start + param.nbytes)
            param.data = view_of(part, param.dtype, param.shape, param.stride())


def _copy_in(target: Tensor, source: Tensor, span: mapped.Span | None) -> None:
    """Run on a disk thread, and so without an operator, which would start a team of threads."""
    if span is not None:
        span.populate()
    ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
    if span is not None:
        span.unmap()
        span.drop_cache()
