"""While a model generates, keep weights in the room that training has for activations and sums of gradients.

An evaluation batch that calls a block a second time will probably do so for each token. From then until the batch ends,
what would be fetched or cast for each call stays where it computes. It is evicted as the key-value cache grows.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from lightning_offload.compat.torch import children_of, plain_torch
from lightning_offload.engine.controller import Controller
from lightning_offload.runtime.blocks import Block
from lightning_offload.runtime.device import Device
from lightning_offload.runtime.param_group import ParamGroup
from lightning_offload.runtime.weights import Kept
from lightning_offload.storage.gauge import DeviceGauge, HostGauge
from lightning_offload.storage.tensors import place_of

# This share of the room stays free, so that the allocator's cache need not be emptied for each token.
_HEADROOM = 0.05
# A look at an allocator takes as long as a block's kernels. A block's own needs cover the keys and values of this many.
_BLOCKS_PER_LOOK = 8


class _Entry(NamedTuple):
    nbytes: int
    form: Kept | None  # None on an accelerator, which keeps what crosses the link.


class _WeightCache:
    """The weights that one place keeps, while it holds less than `limit`."""

    def __init__(self, device: Device, gauge: HostGauge | DeviceGauge, limit: int) -> None:
        self._device, self._gauge, self._limit = device, gauge, limit
        self._kept: dict[ParamGroup, _Entry] = {}  # The last is evicted first.
        self._headroom = 0
        self._unmeasured = ExitStack()

    @contextmanager
    def holding(self, blocks: Sequence[Block]) -> Iterator[None]:
        groups = dict.fromkeys(group for block in blocks for group in block.fetched)
        with ExitStack() as stack:
            for sender in (group.gradients.sender for group in groups):
                if sender.summing_bytes and sender.is_empty:
                    stack.callback(self._locked, sender.set_summing, True)
                    self._locked(sender.set_summing, False)
            stack.callback(self._evict, math.inf)
            self._fill(sorted(groups, key=lambda group: group.homes.weight != "disk"))
            yield

    def make_room(self) -> None:
        if self._kept and self._room() < 0:
            self._gauge.empty_cache()
            self._evict(self._headroom - self._room())
            self._gauge.empty_cache()

    def _locked(self, function: Callable[..., None], *args: object) -> None:
        with self._device.lock, plain_torch():
            function(*args)

    def _room(self) -> int:
        mapped = sum(size for size, form in self._kept.values() if form is Kept.PAGES)  # The gauge leaves them out.
        return self._limit - self._gauge.held() - mapped

    def _fill(self, groups: Sequence[ParamGroup]) -> None:
        if not (entries := {group: entry for group in groups if (entry := _entry_for(group))}):
            return
        self._gauge.empty_cache()
        self._headroom = max(0, int(_HEADROOM * self._room()))
        room = self._room() - self._headroom
        for group, entry in entries.items():
            if entry.nbytes <= room:
                if not self._kept:  # The next plan must not take the cache for something that a batch needs.
                    self._unmeasured.enter_context(self._gauge.ignoring_peaks())
                self._kept[group], room = entry, room - entry.nbytes
                self._locked(self._keep, group, entry.form)
                self._device.host.meter.shortcuts["kept_for_generation"] += 1

    def _keep(self, group: ParamGroup, form: Kept | None) -> None:
        if self._device.streams is None:
            group.weights.kept = form
        else:
            group.weights.set_cached(True)

    def _evict(self, nbytes: float) -> None:
        while self._kept and nbytes > 0:
            group, entry = self._kept.popitem()
            nbytes -= entry.nbytes
            self._locked(self._release, group)
        self._device.casts.clear()
        if not self._kept:
            self._unmeasured.close()

    def _release(self, group: ParamGroup) -> None:
        if self._device.streams is None:
            group.weights.kept = None
            group.weights.release()
        else:
            group.weights.set_cached(False)


def _entry_for(group: ParamGroup) -> _Entry | None:
    """Return what to keep of a group, if that gains anything. Pages are never stale, and copies may be."""
    if group.device.streams is not None:
        is_new = not group.weights.cached_bytes and group.is_exclusive()
        return _Entry(group.weights.link_bytes, None) if is_new else None
    on_disk = group.homes.weight == "disk"
    cast = sum(slot.cell.stop - slot.cell.start for slot in group.slots if slot.is_cast_by_us)
    # What isn't cast is still read where it lies. Biases and norms are a few pages.
    if torch.is_autocast_enabled("cpu") and cast * group.dtype.itemsize > 0.9 * on_disk * group.nbytes:
        return _Entry(2 * cast, Kept.CASTS)
    return _Entry(group.nbytes, Kept.PAGES) if on_disk else None


class _Passes:
    """Hears of each call of a block in one batch."""

    def __init__(self, controller: Controller, stack: ExitStack) -> None:
        self._controller, self._stack, self._thread = controller, stack, threading.get_ident()
        self._seen: set[Block] = set()
        self._caches: list[_WeightCache] = []
        self._calls = 0

    def before(self, block: Block) -> None:
        if threading.get_ident() != self._thread:
            return
        self._calls += 1
        for cache in () if self._calls % _BLOCKS_PER_LOOK else self._caches:
            cache.make_room()
        if not self._caches and block in self._seen and not torch.is_grad_enabled():
            self._start_caching()
        elif children_of(block.module):  # A single layer, such as an embedding, may well run twice in one pass.
            self._seen.add(block)

    def _start_caching(self) -> None:
        controller = self._controller
        blocks = [each for each in controller.executor.blocks if each.groups]
        for device in dict.fromkeys(each.device for each in blocks):
            place = place_of(device.device)
            self._caches.append(cache := _WeightCache(device, controller.gauges[place], controller.idle_limit(place)))
            self._stack.enter_context(cache.holding([each for each in blocks if each.device is device]))


@contextmanager
def caching_weights(controller: Controller) -> Iterator[None]:
    """Surround an evaluation batch."""
    executor = controller.executor
    with ExitStack() as stack:
        if executor.groups and executor.on_block is None:
            executor.on_block = _Passes(controller, stack).before
            stack.callback(setattr, executor, "on_block", None)
        yield
