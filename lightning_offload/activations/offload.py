"""Saved activations: the bytes that they take in each place, and their trips to the host and the disk."""

import weakref
from collections import Counter
from typing import TYPE_CHECKING

import torch
from torch import Tensor, UntypedStorage

from lightning_offload.compat.torch import id_of_storage, storage_users
from lightning_offload.planning.sizes import Place
from lightning_offload.runtime.device import Device
from lightning_offload.storage.disk import Job, Transfer
from lightning_offload.storage.host import Host
from lightning_offload.storage.pool import Pool
from lightning_offload.storage.region import region_at
from lightning_offload.storage.streams import Copy
from lightning_offload.storage.tensors import flat_over, place_of

if TYPE_CHECKING:
    from lightning_offload.activations.saved import Saved, Source


class ByteCounts:
    """Bytes in each place now, and the most there have been."""

    def __init__(self) -> None:
        self.now: Counter[Place] = Counter()
        self.peak: Counter[Place] = Counter()


class Entry:
    """Adds to the counts for as long as it exists."""

    __slots__ = ("_now", "_place", "_nbytes")

    def __init__(self, counts: ByteCounts, place: Place, nbytes: int) -> None:
        self._now, self._place, self._nbytes = counts.now, place, nbytes
        total = counts.now[place] = counts.now[place] + nbytes
        if total > counts.peak[place]:
            counts.peak[place] = total

    def __del__(self) -> None:
        self._now[self._place] -= self._nbytes


class Stash:
    """One storage of saved activations. It moves away in two hops: device to host, and host to disk."""

    _copy: Copy | None = None  # The last one over the link, until kernels have waited for it.
    _download: torch.Event | None = None  # Until the host has waited for it.
    _jobs: tuple[Job, ...] = ()
    counted: Entry | None = None

    def __init__(
        self, storage: UntypedStorage, place: Place, host: Host, device: Device | None, kept: ByteCounts
    ) -> None:
        self._host, self._streams, self._kept = host, device and device.streams, kept
        self.place, self.key, self.nbytes = place, id_of_storage(storage), storage.nbytes()
        self.views: list[weakref.ref[Saved]] = []
        self._data: UntypedStorage | Tensor = storage  # A tensor once it has moved, which keeps a pool's buffer.
        self._entry: Entry | None = Entry(kept, place, self.nbytes)

    @property
    def has_moved(self) -> bool:
        return isinstance(self._data, Tensor)

    def is_held_elsewhere(self) -> bool:
        """Tell whether the model still has a tensor on it. Then nothing is freed by letting go, and it may change."""
        if isinstance(self._data, Tensor):
            return False
        return storage_users(self._data) > sum(view() is not None for view in self.views)

    def release_views(self, source: "Source") -> None:
        views, self.views = self.views, []
        for reference in views:
            if (view := reference()) is not None:
                view.hand_over(source)
                view.keeps = self.counted

    def send_away(self, disk: Pool) -> None:
        self.release_views(self)
        data = self._data if isinstance(self._data, Tensor) else flat_over(self._data)
        self._host.meter.shortcuts["offloaded_activation"] += 1
        if self._streams and not data.is_cpu:
            self.free_source()
            self._copy = self._streams.download(data, self._host.buffers.take(self.nbytes))
            self._download = self._copy.event
            return self._settle(self._copy.target, "cpu")
        self._wait_on_host()
        home, step, jobs = disk.take(self.nbytes), 32 * self._host.piece_length, []
        region = region_at(home.data_ptr())
        assert region is not None
        for start in range(0, self.nbytes, step):
            piece = data[start : start + step]
            buffer = piece if isinstance(self._data, Tensor) else self._host.buffers.take(len(piece)).copy_(piece)
            jobs.append(self._host.disk.write(Transfer(buffer, region, start)))
            self._host.limit_backlog(jobs[-1], len(piece))
        self._jobs = tuple(jobs)
        return self._settle(home, "disk")

    def free_source(self) -> None:
        """Let kernels have the device's memory of the last copy, after the copy."""
        if self._copy is not None and self._streams:
            self._streams.kernels_wait(self._copy.event)
            self._copy = None

    def _wait_on_host(self) -> None:
        if self._download is not None and self._streams:
            self._streams.host_waits(self._download)
        self._host.disk.wait(self._jobs)
        self._download, self._jobs = None, ()

    def start_back(self) -> None:
        """Start one hop back, if it is away."""
        data, streams = self._data, self._streams
        if not isinstance(data, Tensor):
            return
        if self.place == "disk":
            self._wait_on_host()
            buffer, region = self._host.buffers.take(self.nbytes), region_at(data.data_ptr())
            assert region is not None
            self._jobs = (self._host.disk.read(Transfer(buffer, region, 0)),)
            self._home = data  # Until the read is done, the pool must not lend it again.
            self._settle(buffer, "cpu")
        elif streams and data.is_cpu:
            self.free_source()
            self._host.disk.wait(self._jobs)
            target = torch.empty(self.nbytes, dtype=torch.uint8, device=streams.device)
            # The kernels so far may have used the target, and have waited for the download.
            self._copy, self._download = streams.upload(data, target, [streams.now()]), None
            streams.hold_buffer(self._copy)
            self._settle(target, place_of(streams.device))

    def storage(self) -> UntypedStorage:
        if not isinstance(self._data, Tensor):
            return self._data
        for _hop in range(2):
            self.start_back()
        self._host.disk.wait(self._jobs)
        self.free_source()
        return self._data.untyped_storage()

    def _settle(self, data: Tensor, place: Place) -> None:
        self._data, self.place = data, place
        self._entry = None if place == "disk" else Entry(self._kept, place, self.nbytes)

    def __del__(self) -> None:
        # Both ends of a copy that is still on its way would be used again.
        if isinstance(self._data, Tensor) and self._host.failure is None:
            self.free_source()
            self._wait_on_host()
