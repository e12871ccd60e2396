"""While a model generates, keep weights in the room that training has for activations and sums of gradients.

An evaluation batch that calls a block a second time will probably do so for each token. From then until the batch ends,
what would be fetched or cast for each call stays where it computes. It is evicted as the key-value cache grows,
and before a pass over many tokens, which may need as much room as one of training.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from lightning_offload.compat.torch import children_of, internal, plain_torch
from lightning_offload.engine.controller import Controller
from lightning_offload.planning.sizes import Place
from lightning_offload.runtime.blocks import Block
from lightning_offload.runtime.device import Device
from lightning_offload.runtime.param_group import ParamGroup
from lightning_offload.runtime.weights import Kept
from lightning_offload.storage.gauge import DeviceGauge, HostGauge

# This share of the room stays free, so that the allocator's cache need not be emptied for each token.
_HEADROOM = 0.05
# A look at an allocator takes as long as a block's kernels. A block's own needs cover the keys and values of this many.
_BLOCKS_PER_LOOK = 8
# A pass over at most the first share of a training batch's tokens gets the second share of that batch's room.
_FEW_TOKENS, _THEIR_ROOM = 1 / 16, 1 / 4


class _Entry(NamedTuple):
    nbytes: int
    form: Kept | None  # None on an accelerator, which keeps what crosses the link.


class _WeightCache:
    """The weights that one place keeps, while it holds less than a limit."""

    def __init__(self, device: Device, gauge: HostGauge | DeviceGauge, blocks: Sequence[Block]) -> None:
        self._device, self._gauge = device, gauge
        groups = dict.fromkeys(group for block in blocks if block.device is device for group in block.fetched)
        self._groups = sorted(groups, key=lambda group: group.homes.weight != "disk")
        self._kept: dict[ParamGroup, _Entry] = {}  # The last is evicted first.
        self._limit = self._headroom = 0
        self._unmeasured = ExitStack()

    @contextmanager
    def holding(self) -> Iterator[None]:
        with ExitStack() as stack:
            for sender in (group.gradients.sender for group in self._groups):
                if sender.summing_bytes and sender.is_empty:
                    stack.callback(self._locked, sender.set_summing, True)
                    self._locked(sender.set_summing, False)
            stack.callback(self._evict, math.inf)
            yield

    def resize(self, limit: int) -> None:
        earlier, self._limit = self._limit, limit
        if limit > earlier:
            self._fill()
        else:
            self.make_room()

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

    def _fill(self) -> None:
        groups = (group for group in self._groups if group not in self._kept)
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
        self._short: set[Block] = set()  # Those that have had few tokens, since one last had many.
        self._caches: dict[Place, _WeightCache] = {}
        self._calls, self._share = 0, 0.0

    def before(self, block: Block, inputs: Iterable[Any]) -> None:
        if threading.get_ident() != self._thread:
            return
        self._calls += 1
        for cache in () if self._calls % _BLOCKS_PER_LOOK else self._caches.values():
            cache.make_room()
        is_short = not torch.is_grad_enabled() and _rows(inputs) <= _FEW_TOKENS * self._controller.schedule.size.tokens
        if not is_short:
            self._short.clear()
        is_repeated = block in self._seen and not torch.is_grad_enabled()
        if block in self._short:
            self._leave_free(_THEIR_ROOM)
        elif (self._caches and not is_short) or (is_repeated and not self._caches):
            self._leave_free(1.0)
        if children_of(block.module):  # A single layer, such as an embedding, may well run twice in one pass.
            self._seen.add(block)
            self._short.update([block] * is_short)

    def _leave_free(self, share: float) -> None:
        """Keep as many weights as leave this share of what a training batch needs."""
        if share == self._share:
            return
        self._share, controller = share, self._controller
        for place, device in () if self._caches else controller.executor.devices.items():
            self._caches[place] = _WeightCache(device, controller.gauges[place], controller.executor.blocks)
            self._stack.enter_context(self._caches[place].holding())
        for place, cache in self._caches.items():
            cache.resize(controller.idle_limit(place, share))


def _rows(inputs: Iterable[Any]) -> float:
    """Return the tokens in a block's first tensor: its indices, or its vectors."""
    with internal():
        first = next((each for each in inputs if isinstance(each, torch.Tensor)), None)
        if first is None or first.is_nested:
            return math.inf
        return first.shape[:-1].numel() if first.is_floating_point() else first.numel()


@contextmanager
def caching_weights(controller: Controller) -> Iterator[None]:
    """Surround an evaluation batch."""
    executor = controller.executor
    with ExitStack() as stack:
        if executor.groups and executor.on_block is None:
            executor.on_block = _Passes(controller, stack).before
            stack.callback(setattr, executor, "on_block", None)
        yield
