"""Decide, block by block, what becomes of the tensors that autograd saves: kept, recomputed or offloaded."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary, ref

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves

from lightning_offload.engine.modes import in_backward
from lightning_offload.engine.reuse import Reuse
from lightning_offload.engine.settings import Policy
from lightning_offload.engine.staging import StandIn
from lightning_offload.engine.stash import Entry, Ledger, Saved, Stash, check_version, place_of
from lightning_offload.engine.tape import Outside, Tape
from lightning_offload.engine.window import Origin, Station, Window
from lightning_offload.planning.sizes import Place
from lightning_offload.storage.host import Host
from lightning_offload.storage.link import Link
from lightning_offload.storage.pool import Pool
from lightning_offload.storage.tensors import bytes_of, has_storage, leaves, plain_torch, storage_id

# Below this a trip costs more than the memory is worth.
_SMALLEST_SENT = 1 << 10


class _Weight:
    """A saved copy of a weight. It is dropped, and made again for backward."""

    def __init__(self, window: Window, origin: Origin) -> None:
        self._window, self._origin, self._version = window, origin, origin.param._version
        self._pinned: Tensor | None = None

    def storage(self) -> UntypedStorage:
        if self._pinned is not None:
            return self._pinned.untyped_storage()
        check_version(self._origin.param, self._version)
        return self._window.copy_of(self._origin).untyped_storage()

    def pin(self) -> None:
        """Keep a cast through the coming step, as autocast's own would outlive it."""
        if self._origin.dtype is not None and self._origin.param._version == self._version:
            self._pinned = self._window.copy_of(self._origin)


@dataclass(eq=False)
class _Call:
    """One call of a block."""

    station: Station
    previous: "ref[_Call] | None"
    outer: tuple[Callable[..., Any], Callable[..., Any]] | None  # The user's own hooks, such as a checkpoint's.
    stashes: WeakSet[Stash] = field(default_factory=WeakSet)
    nbytes: int = 0
    uses_weights: bool = False  # In backward. An embedding, for one, doesn't.
    unpacking: bool = False


class Activations:
    """`kept` counts the saved bytes that are in memory, and `needed` those that would be if all were kept."""

    def __init__(self, policy: Policy, host: Host, window: Window, lock: threading.RLock) -> None:
        self.policy, self._host, self._window, self._lock = policy, host, window, lock
        self.links: Mapping[torch.device, Link] = {}
        self.allowance: dict[Place, int] = {}
        self.kept, self.needed, self._snapshots = Ledger(), Ledger(), Ledger()
        self.largest: Counter[Place] = Counter()
        self.reuse = Reuse(host.meter, window)
        self._sizes: dict[Station, int] = {}
        self._disk = Pool(host.disk.allocate)
        self._stashes: WeakValueDictionary[int, Stash] = WeakValueDictionary()  # By storage, while it is in place.
        self._oldest_first: WeakKeyDictionary[Stash, None] = WeakKeyDictionary()
        self._leaving: WeakSet[Stash] = WeakSet()
        self._copies: WeakKeyDictionary[UntypedStorage, tuple[int, ref[Stash]]] = WeakKeyDictionary()
        self._weights: WeakSet[_Weight] = WeakSet()
        self._state: set[int] = set()
        self._last: ref[_Call] | None = None
        self._recording = False

    def arrange(self, state: list[Tensor]) -> None:
        """Learn which memory is the model's own, and so no activation."""
        self._state = {storage_id(leaf) for tensor in state for leaf in leaves(tensor)}

    def forget_peaks(self) -> None:
        self.kept.peak.clear()

    def is_idle(self) -> bool:
        """Tell whether everything is kept anyway."""
        return self.policy == "keep" or all(map(self._fits_whole, self.allowance))

    def forget(self) -> None:
        self._sizes.clear()
        self._disk.clear()
        self.reuse.forget()

    def expect(self, growth: float) -> None:
        """Prepare for a batch that is `growth` times the largest so far."""
        self._sizes = {station: int(size * growth) for station, size in self._sizes.items()}
        for sizes in (self.largest, self._snapshots.peak):
            for place in sizes:
                sizes[place] = int(sizes[place] * growth)

    def shrink(self, place: Place, nbytes: int) -> int:
        """Free memory now and keep it free. Return the bytes that were asked for and couldn't be found."""
        nbytes -= self.reuse.nbytes
        self.reuse.limit_to(0)
        if nbytes <= 0:
            return nbytes
        kept = self.kept.now[place]
        self.allowance[place] = max(0, min(self.allowance[place], kept) - nbytes)
        self.enforce(place)
        return nbytes - (kept - self.kept.now[place])

    def before_step(self) -> None:
        for weight in list(self._weights):
            weight.pin()

    def run(self, station: Station, func: Callable[..., Any], args: Any, kwargs: Any, whole: bool) -> Any:
        """Run `func` as a block's forward, or a part of it."""
        if in_backward():
            self.reuse.notice_second_run()
        if not torch.is_grad_enabled() or not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
            return func(*args, **kwargs)
        call = _Call(station, self._last, _outer_hooks())
        if call.outer and not whole:
            # A checkpoint counts the tensors that it is given, and may have had them all the first time.
            return func(*args, **kwargs)
        # What a checkpoint inside the block saves, we don't see.
        call.uses_weights = bool(station.module._modules)
        self._last = ref(call)
        place = place_of(station.device)
        with torch.autograd.graph.saved_tensors_hooks(partial(self._pack, call), self._unpack):
            if whole and not in_backward() and self._should_recompute(call):
                result = self._run_recorded(call, func, args, kwargs)
            else:
                result = func(*args, **kwargs)
        if whole:
            self._sizes[station] = call.nbytes
        self.largest[place] = max(self.largest[place], call.nbytes)
        if not in_backward():
            self.enforce(place)
        return result

    def _fits_whole(self, place: Place) -> bool:
        return self.policy == "auto" and max(self.needed.peak[place], self.kept.now[place]) <= self.allowance[place]

    def _should_recompute(self, call: _Call) -> bool:
        station, place = call.station, place_of(call.station.device)
        # A single layer saves little but its input.
        if call.outer or self._recording or station.encloses or not station.module._modules:
            return False
        if self.policy != "auto":
            return self.policy == "recompute"
        size = self._sizes.get(station, self.largest[place])
        if station in self._sizes and self._fits_whole(place):
            return self.kept.now[place] + size > self.allowance[place]
        # Leave room for one block to run, and for the inputs of the blocks that will be recomputed.
        reserve = self.largest[place] + self._snapshots.peak[place] - self._snapshots.now[place]
        return self.kept.now[place] + size + reserve > self.allowance[place]

    def _run_recorded(self, call: _Call, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tape = Tape(self._weight, partial(self._snapshot, call), self._host.meter)
        first_node = torch.autograd._get_sequence_nr()
        self._recording = True
        try:
            with tape:
                result = func(*args, **kwargs)
        finally:
            self._recording = False
        if tape.complete and _only_known_nodes(result, first_node):
            with plain_torch():
                for stash in list(call.stashes):
                    if stash.key in self._stashes and (source := tape.source_for(stash.storage())):
                        del self._stashes[stash.key]
                        stash.release_views(source)
        return result

    def enforce(self, place: Place) -> None:
        """Offload the oldest activations until those left fit their allowance."""
        if self.policy == "keep":
            return
        limit = self.allowance[place] - (0 if self._fits_whole(place) else self.largest[place])
        limit = 0 if self.policy == "offload" else limit
        if self.kept.now[place] <= limit and not self._leaving:
            return
        with self._lock, plain_torch():
            # The last block's copies have had this block's time to finish.
            while self._leaving:
                self._leaving.pop().land()
            self._send_away(place, limit)
            if place != "cpu":
                self._send_away("cpu", self.allowance["cpu"])

    def _send_away(self, place: Place, limit: int) -> None:
        for stash in list(self._oldest_first) if self.kept.now[place] > limit else ():
            if stash.place == place and self.kept.now[place] > limit:
                self._stashes.pop(stash.key, None)
                stash.send_away(self._disk)
                if stash.place == "disk":
                    del self._oldest_first[stash]
                else:
                    self._leaving.add(stash)

    def _weight(self, tensor: Tensor) -> _Weight | None:
        if (origin := self._window.origin_of(tensor)) is None:
            return None
        weight = _Weight(self._window, origin)
        self._weights.add(weight)
        return weight

    def _stash(self, call: _Call, storage: UntypedStorage) -> Stash:
        stash = Stash(storage, self._host, self.links.get(storage.device), self.kept)
        call.stashes.add(stash)
        if stash.nbytes >= _SMALLEST_SENT:
            self._oldest_first[stash] = None
        return stash

    def _snapshot(self, call: _Call, tensor: Tensor) -> Outside:
        """Copy an input of a recorded block, because the parent may overwrite it before backward."""
        storage = tensor.untyped_storage()
        with plain_torch():
            if isinstance(tensor, torch.nn.Parameter) or self._is_too_large(tensor):
                return Outside(Saved(tensor), False)
            # Masks and position tables go to every block.
            version, copy = self._copies.get(storage, (None, lambda: None))
            stash = copy() if not tensor.is_inference() and version == tensor._version else None
            if stash is None:
                stash = self._stash(call, bytes_of(storage).clone().untyped_storage())
                stash.counted = Entry(self._snapshots, stash.place, stash.nbytes)
                if storage._cdata not in self._state and not tensor.is_inference():
                    self._copies[storage] = (tensor._version, ref(stash))
            return Outside(stash, True)

    def _is_too_large(self, tensor: Tensor) -> bool:
        """Tell whether a tensor lies in a weight, or is a small view of something big, such as a whole data set."""
        nbytes = tensor.untyped_storage().nbytes()
        return nbytes > 1 << 20 and (storage_id(tensor) in self._state or nbytes > 8 * tensor.nbytes)

    def _pack(self, call: _Call, tensor: Tensor) -> tuple[_Call, Any]:
        with torch._C.DisableTorchFunction():
            plain = has_storage(tensor)
            weight = self._weight(tensor) if plain else None
            is_state = not plain or storage_id(tensor) in self._state
        call.uses_weights |= weight is not None or is_state
        if weight is None and call.outer:
            return call, partial(call.outer[1], call.outer[0](tensor))
        with self._lock, plain_torch():
            saved = Saved(tensor)
            if weight is not None:
                saved.hand_over(weight)
            elif not is_state and not self._is_too_large(tensor):
                stash = self._stashes.get(storage_id(tensor))
                if stash is None:
                    stash = self._stashes[storage_id(tensor)] = self._stash(call, tensor.untyped_storage())
                    stash.counted = Entry(self.needed, stash.place, stash.nbytes)
                    call.nbytes += stash.nbytes
                stash.views.add(saved)
                saved.keeps = stash
        return call, saved

    def _unpack(self, packed: tuple[_Call, Any]) -> Tensor:
        call, saved = packed
        if call.uses_weights:
            self._window.visit(call.station)
        if not isinstance(saved, Saved):
            return saved()
        with self._lock, plain_torch():
            if not call.unpacking:
                call.unpacking = True
                previous = call.previous and call.previous()
                for stash in [*call.stashes, *(previous.stashes if previous else ())]:
                    stash.start_back()
            return saved.load()


def _outer_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks and isinstance(hooks[0], partial) and hooks[0].args and isinstance(hooks[0].args[0], _Call):
        return hooks[0].args[0].outer
    return hooks or None


def _only_known_nodes(result: Any, first_node: int) -> bool:
    """Tell whether a block's graph is free of custom functions, whose kernels may bypass the tape."""
    nodes = [leaf.grad_fn for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.grad_fn]
    seen = set(nodes)
    while nodes:
        node = nodes.pop()
        if node._sequence_nr() < first_node:
            continue
        if isinstance(node, BackwardCFunction) and node._forward_cls is not StandIn:
            return False
        following = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= following
        nodes += following
    return bool(seen)
