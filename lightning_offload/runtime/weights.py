"""A group's weights: their home on the host, and their way from there to where they compute."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from lightning_offload.compat.torch import plain_torch, storage_users
from lightning_offload.runtime.device import Device
from lightning_offload.runtime.narrow import NarrowCopy
from lightning_offload.storage import mapped
from lightning_offload.storage.disk import Job, Transfer
from lightning_offload.storage.extent import Cell, Extent
from lightning_offload.storage.host import Host, home_of
from lightning_offload.storage.region import Home
from lightning_offload.storage.staging import Lease
from lightning_offload.storage.tensors import flat, flat_over, is_aliased, leaves, view_of


class Fetch(Enum):
    """How far a group's weights are on their way to where they compute."""

    HOME = 1
    READING = 2  # From the disk, or into a pinned buffer.
    UPLOADED = 3  # The copy to the device has been started.


class Kept(Enum):
    """What stays in RAM between a block's calls, while the CPU generates."""

    PAGES = 1
    CASTS = 2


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

    def __init__(
        self, params: Sequence[Tensor], cells: Sequence[Cell], device: Device, is_exclusive: Callable[[], bool]
    ) -> None:
        self._is_exclusive = is_exclusive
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
        self._reader: torch.Event | None = None  # Of the last upload straight from an extent.
        self.narrow: NarrowCopy | None = None  # If they cross the link in 16 bits.
        self.form = self._dtype  # Of what is being read, or has been uploaded.
        self._wide_until = -1  # The last pass that is expected to need all 32 bits.
        self._cache: Lease | None = None  # Memory of their own on the device, where a copy stays until it is stale.
        self.kept: Kept | None = None
        self._is_stale = False
        self._waiting_stream: int | None = None  # The id of one that has waited for the upload.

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

    # Copies that last

    @property
    def link_bytes(self) -> int:
        """The size in which the plan has them cross the link."""
        return self._cells[-1].stop * (self._dtype.itemsize if self.narrow is None else 2)

    @property
    def cached_bytes(self) -> int:
        return 0 if self._cache is None else self._cache.stop

    def set_narrow(self, on: bool, home: Home | None) -> None:
        if (self.narrow and self.narrow.home, self.narrow is not None) != (home, on):
            self.drop()
            self.narrow = NarrowCopy(self._cells, self._host, home) if on else None

    def set_cached(self, on: bool) -> None:
        """Give the weights memory of their own on the device, or take it back."""
        if on or self._cache is not None:
            self._release()
        if self._cache is not None:
            self._device.weights.retire(self._cache)
        self._cache = self._device.weights.own(self.link_bytes) if on else None

    def make_stale(self) -> None:
        """Note that the weights may change without a guard hearing of it. It waits for nothing."""
        self._is_stale = True
        if self.narrow is not None:
            self.narrow.is_current = False

    # The way to the computation. Call these under the device's lock, since any thread may use a weight.

    @property
    def is_at_hand(self) -> bool:
        return self.state is Fetch.UPLOADED and not self._is_stale

    def expect_wide(self) -> None:
        """Have them at hand in full width, in this pass and the next."""
        self._wide_until = self._device.passes + 1
        if self.form != self._dtype:
            self._release()

    def fetch(self) -> None:
        """Start bringing the weights into RAM. For an accelerator they must be exclusive, and go to pinned memory."""
        if self._is_stale and self._device.streams is not None:
            self._release()
        if self.state is not Fetch.HOME:
            return
        extent, self.form, self._is_stale = self.extent if self.are_attached else None, self._dtype, False
        if self._device.streams is None:
            self.pages.fetch(
                self._params if extent is None else extent.flat.chunk(1 + (extent.nbytes > 2 * self._host.chunk))
            )
        elif self.narrow is not None and self._wide_until < self._device.passes:
            self.form = self._device.cast_dtype
            if (stored := self.narrow.stored(self.form)) is not None:
                self._fetch_from(stored)
            else:
                self.wait_for_upload()
                self._source, job = self.narrow.make(self.form, self._params, extent)
                self._jobs = [job]
        else:
            self._fetch_from(extent)
        self.state = Fetch.READING

    def _fetch_from(self, extent: Extent | None) -> None:
        if extent is not None and self._host.pinner.pin(extent.region):
            self._source = extent.flat
        else:
            self._source = self._host.buffers.take(self._cells[-1].stop, self.form)
            self._jobs = [self._gather(self._source)] if extent is None else self._read(extent, self._source)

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
        self._host.wait(self._jobs)
        source = self._source
        assert source is not None
        if (lease := self._lease_for(source.nbytes, needed)) is None:
            return
        copy = streams.upload(source, flat_over(lease.storage, self.form), lease.after)
        extents = self.extent, None if self.narrow is None else self.narrow.extent
        if any(each is not None and source is each.flat for each in extents):
            self._reader = copy.event
        else:
            streams.hold_buffer(copy)
        self._host.meter.shortcuts["prefetch"] += not needed
        self._host.meter.shortcuts["narrow_copy"] += self.form != self._dtype
        lease.after, self._lease, self._source, self._jobs, self.state = [copy.event], lease, None, [], Fetch.UPLOADED
        self._waiting_stream = None

    @property
    def lacks_room(self) -> bool:
        """Whether what has been fetched would have to go up into memory from torch's allocator."""
        if self._source is None or self.cached_bytes == self._source.nbytes:
            return False
        return not self._device.weights.has_room(self._source.nbytes)

    def _lease_for(self, nbytes: int, needed: bool) -> Lease | None:
        staging, cache = self._device.weights, self._cache
        # The model may have kept a stand-in, whose values must not change.
        if cache is not None and cache.stop == nbytes and not storage_users(cache.storage):
            self._upload_waits_for_kernels(cache)  # Only now, since a stand-in may have outlived the last copy.
            return cache
        return staging.demand(nbytes) if needed else staging.take(nbytes)

    def on_device(self, index: int) -> UntypedStorage:
        """Return a new storage over one uploaded weight, which kernels on the current stream may use."""
        assert self._lease is not None
        if (stream := torch.accelerator.current_stream(self._device.device.index).stream_id) != self._waiting_stream:
            self._kernels_wait_for_upload(self._lease)
            self._waiting_stream = stream
        cell, size = self._cells[index], self.form.itemsize
        return self._lease.storage[cell.start * size : cell.stop * size]

    def upload_one(self, index: int) -> UntypedStorage:
        """Like `on_device`, with the values that the weight has at this moment. The group needn't be at hand."""
        streams, param = self._device.streams, self._params[index]
        assert streams is not None
        with self._host.reading(param):
            source = self._host.buffers.take(param.numel(), self._dtype).copy_(flat(param))
        lease = self._device.weights.demand(source.nbytes)
        copy = streams.upload(source, flat_over(lease.storage, self._dtype), lease.after)
        streams.hold_buffer(copy)
        lease.after, storage = [copy.event], lease.storage[: source.nbytes]
        self._kernels_wait_for_upload(lease)
        self._device.weights.give_back(lease)
        return storage

    def _kernels_wait_for_upload(self, lease: Lease) -> None:
        assert self._device.streams is not None
        self._device.streams.kernels_wait(lease.after[0])

    def release(self) -> None:
        """Let go of the pages and of a copy that isn't cached. Stand-ins that are still on the copy keep it."""
        if self.kept is not None:
            if self.kept is Kept.CASTS:
                self.pages.evict()
        elif self._lease is None or self._lease is not self._cache or self._is_stale:
            self._release()
        else:
            self.casts = {}
            self._host.meter.shortcuts["cached_weight"] += 1

    def _release(self) -> None:
        self.casts, self.kept = {}, None
        if self.state is not Fetch.HOME:
            lease, jobs = self._lease, self._jobs
            self._lease, self._source, self._jobs, self.state = None, None, [], Fetch.HOME
            if lease is not None and lease is not self._cache:
                self._device.weights.give_back(lease)
            self.pages.evict()
            self._host.wait(jobs)

    def _upload_waits_for_kernels(self, cache: Lease) -> None:
        assert self._device.streams is not None
        cache.after.append(self._device.streams.now())

    def begin_update(self, indices: Iterable[int]) -> Extent | None:
        """Let go of the copies of weights that an update is about to change.

        Return the extent in which the update must leave their new values in 16 bits, if there is one.
        """
        with self._device.lock:
            self._release()
        if (narrow := self.narrow) is None:
            return None
        is_whole = len(set(indices)) == len(self._cells)
        narrow.is_current = narrow.extent is not None and (narrow.is_current or is_whole) and self._is_exclusive()
        return narrow.extent if narrow.is_current else None

    def drop(self) -> None:
        """Prepare for a change: no copy may outlive it, and none may still be reading."""
        self.casts, self.kept = {}, None
        if self._device.streams is not None:
            with self._device.lock, plain_torch():
                self.make_stale()
                self._release()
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
