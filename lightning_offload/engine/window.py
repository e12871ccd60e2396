"""The sliding window of blocks whose weights are at hand: fetched from disk, and copied to their device."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from lightning_offload.engine import guards
from lightning_offload.engine.itinerary import Itinerary
from lightning_offload.engine.modes import in_backward
from lightning_offload.storage import mapped
from lightning_offload.storage.disk import Job
from lightning_offload.storage.host import Host
from lightning_offload.storage.link import Link, Transfer
from lightning_offload.storage.pool import Pool
from lightning_offload.storage.tensors import has_storage, leaves, plain_torch, storage_id


@dataclass(eq=False)
class Station:
    """A block, and where it runs. Its tensors are looked up on each use, since the user may replace them."""

    module: nn.Module
    owners: list[nn.Module]
    device: torch.device
    link: Link | None
    moves: bool  # Whether any weight lives away from `device`.
    encloses: bool  # Whether other blocks run inside it.

    def params(self) -> Iterator[tuple[nn.Module, str, Tensor]]:
        for owner in self.owners:
            for name, param in owner._parameters.items():
                if param is not None:
                    yield owner, name, param

    def buffers(self) -> Iterator[tuple[nn.Module, str, Tensor]]:
        for owner in self.owners:
            for name, buffer in owner._buffers.items():
                if buffer is not None:
                    yield owner, name, buffer


class Origin(NamedTuple):
    """What a buffer is a copy of, which is enough to make it again."""

    station: Station
    param: Tensor
    dtype: torch.dtype | None


@dataclass(eq=False)
class _Hold:
    spans: list[mapped.Span] | None = None
    fetches: list[Job] = field(default_factory=list)
    uploads: dict[Tensor, Transfer] = field(default_factory=dict)
    arrived: set[Tensor] = field(default_factory=set)


class Window:
    def __init__(self, host: Host, lock: threading.RLock, gradient_of: Callable[[Tensor], Tensor | None]) -> None:
        self._host, self._lock, self._gradient_of = host, lock, gradient_of
        self._host_casts = Pool(host.arena.buffer)
        self._origins: WeakKeyDictionary[UntypedStorage, Origin] = WeakKeyDictionary()
        self._holds: dict[Station, _Hold] = {}
        self._casts: dict[tuple[int, torch.dtype], Tensor] = {}
        self.current: Station | None = None
        self._itineraries: dict[bool, Itinerary[Station]] = {}
        self.first_seen: dict[Station, int] = {}
        self._links: set[Link] = set()
        self.lookahead = self.mapped_bytes = self.peak_mapped_bytes = 0
        self.arrange([], 0)

    def arrange(self, stations: Sequence[Station], lookahead: int) -> None:
        self.clear()
        self.lookahead = lookahead
        self._links = {station.link for station in stations if station.link}
        stops = [station for station in stations if station.moves]
        if set(stops) != set(self._itineraries[False].expected if self._itineraries else [None]):
            self._itineraries = {False: Itinerary(stops), True: Itinerary(stops + stops[-2::-1])}
        self._itinerary = self._itineraries[False]

    def begin_pass(self, training: bool) -> None:
        self.drop_copies()
        self._itinerary = self._itineraries[training]
        self._itinerary.restart()

    def visit(self, station: Station) -> None:
        """Make a block's weights ready, start on those expected next, and let go of the rest."""
        if station is self.current:
            return
        with self._lock:
            self._casts.clear()
            self.first_seen.setdefault(station, len(self.first_seen))
            if not station.moves:
                guards.catch_up(param for _, _, param in station.params())
            else:
                with plain_torch():
                    self._slide(station)
            self.current = station

    def _slide(self, station: Station) -> None:
        # With an accelerator the disk has to be one block ahead of the link.
        ahead = self._itinerary.reach(station, self.lookahead + bool(station.link and self.lookahead))
        for passed in [each for each in self._holds if each is not station and each not in ahead]:
            self._release(passed)
        self._fetch(station, wait=True)
        for distance, following in enumerate([station, *ahead]):
            if following.link and distance <= self.lookahead:
                self._fetch(following, wait=True)
                for _, _, param in following.params():
                    self._upload(following, param)
            else:
                self._fetch(following, wait=False)

    def _fetch(self, station: Station, wait: bool) -> None:
        hold = self._holds.setdefault(station, _Hold())
        params = [param for _, _, param in station.params()]
        if any(map(guards.is_late, params)):
            if not wait:
                return
            guards.catch_up(params)
        if hold.spans is None:
            tensors = params + [buffer for _, _, buffer in station.buffers()]
            if in_backward():  # Earlier gradients are about to be added to.
                tensors += [grad for param in params if (grad := self._gradient_of(param)) is not None]
            hosted = (leaf for tensor in tensors if tensor.is_cpu for leaf in leaves(tensor))
            hold.spans = [span for leaf in hosted if (span := mapped.locate(leaf))]
            hold.fetches = [self._host.disk.fetch(*half) for half in (hold.spans[::2], hold.spans[1::2]) if half]
            self.mapped_bytes += sum(span.extent for span in hold.spans)
            self.peak_mapped_bytes = max(self.peak_mapped_bytes, self.mapped_bytes)
        if wait:
            self._host.disk.wait(hold.fetches)

    def _upload(self, station: Station, param: Tensor) -> None:
        uploads = self._holds.setdefault(station, _Hold()).uploads
        if station.link and param not in uploads and param.is_cpu and has_storage(param):
            guards.catch_up([param])
            uploads[param] = station.link.upload(param)
            self._origins[uploads[param].target.untyped_storage()] = Origin(station, param, None)

    def _release(self, station: Station) -> None:
        hold = self._holds.pop(station)
        self._drop_uploads(station, hold)
        self._host.disk.wait(hold.fetches)
        if hold.spans:
            self._host.disk.evict(*hold.spans)
            self.mapped_bytes -= sum(span.extent for span in hold.spans)

    def _drop_uploads(self, station: Station, hold: _Hold) -> None:
        for param, transfer in hold.uploads.items():
            if station.link and param not in hold.arrived:
                station.link.arrive(transfer)  # Kernels may be the next to use its buffer.
        hold.uploads, hold.arrived = {}, set()

    def copy_of(self, origin: Origin) -> Tensor:
        """Return a weight on its block's device, in `origin.dtype` if that is set. It has no link to autograd."""
        station, param, dtype = origin
        with self._lock, plain_torch():
            guards.catch_up([param])
            if dtype is not None and (id(param), dtype) in self._casts:
                return self._casts[id(param), dtype]
            copy = param
            if station.link and param.is_cpu:
                self._upload(station, param)
                hold = self._holds[station]
                copy = hold.uploads[param].target
                if param not in hold.arrived:
                    hold.arrived.add(param)
                    station.link.arrive(hold.uploads[param])
            if dtype is None:
                return copy
            cast = (station.link.buffers if station.link else self._host_casts).take(copy, dtype).copy_(copy)
            self._origins[cast.untyped_storage()] = origin
            # Backward needs a weight again right after it has recomputed the block. Forward is done with it.
            if in_backward():
                self._casts[id(param), dtype] = cast
            return cast

    def buffer_bytes(self, place: int | str) -> int:
        """Count the working memory in a place that lies in buffers or mapped pages."""
        if place == "cpu":
            return self._host.buffers.nbytes + self.peak_mapped_bytes
        return sum(link.buffers.nbytes for link in self._links if link.device.index == place)

    def origin_of(self, tensor: Tensor) -> Origin | None:
        """Tell which weight a tensor is a copy of, or a view of a copy of."""
        return self._origins.get(tensor.untyped_storage())

    def before_host_use(self, touched: set[int]) -> None:
        """Let the host write to these storages: no upload may still read them, and no copy may outlive them."""
        with self._lock:
            if any(storage_id(param) in touched for hold in self._holds.values() for param in hold.uploads):
                self.drop_copies()
            self.drain()

    def drain(self) -> None:
        for link in self._links:
            link.drain()

    def drop_copies(self) -> None:
        """Forget the copies of all weights, which may change next."""
        with self._lock:
            for station, hold in self._holds.items():
                self._drop_uploads(station, hold)
            self._casts.clear()
            self.current = None
            self.drain()

    def clear(self) -> None:
        """Let go of everything, so that no read is on its way when weights are written or moved."""
        with self._lock:
            self.drop_copies()
            for station in list(self._holds):
                self._release(station)

    def forget(self) -> None:
        for pool in (self._host_casts, *(link.buffers for link in self._links)):
            pool.clear()
        for known in (self._holds, self._casts, self._origins, self.first_seen, self._itineraries):
            known.clear()
        self.arrange([], 0)
