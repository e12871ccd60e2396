"""Decide, block by block, what becomes of the tensors that autograd saves: kept, recomputed or offloaded."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import torch
from torch import Tensor, UntypedStorage, nn

from lightning_offload.activations.offload import ByteCounts, Entry, Stash
from lightning_offload.activations.recording import Recorder
from lightning_offload.activations.saved import Saved, SavedWeight
from lightning_offload.activations.transforms import Transforms
from lightning_offload.compat import torch as compat
from lightning_offload.planning import tuning
from lightning_offload.planning.sizes import Place
from lightning_offload.runtime import guards
from lightning_offload.runtime.access import Access
from lightning_offload.runtime.blocks import Block
from lightning_offload.runtime.device import Device
from lightning_offload.runtime.param_group import Slot
from lightning_offload.runtime.prefetch import Prefetcher
from lightning_offload.runtime.settings import Policy
from lightning_offload.runtime.stand_ins import Origin, former_origin_of, origin_of
from lightning_offload.storage.host import Host
from lightning_offload.storage.pool import Pool
from lightning_offload.storage.tensors import Geometry, has_storage, leaves, place_of


@dataclass(eq=False)
class Call:
    """One call of a block."""

    block: Block
    previous: "ref[Call] | None"
    outer: tuple[Callable[..., Any], Callable[..., Any]] | None  # The user's own hooks, such as a checkpoint's.
    stashes: list[ref[Stash]] = field(default_factory=list)
    nbytes: int = 0
    uses_weights: bool = False  # In backward. An embedding, for one, doesn't.
    unpacking: bool = False

    def live_stashes(self) -> list[Stash]:
        return [stash for reference in self.stashes if (stash := reference()) is not None]


class Activations:
    """`kept` counts the saved bytes that are in memory, and `needed` those that would be if all were kept."""

    def __init__(self, policy: Policy, host: Host, prefetchers: Mapping[Device, Prefetcher]) -> None:
        self.policy, self._host, self._prefetchers = policy, host, prefetchers
        self._devices = {device.device: device for device in prefetchers}
        self._lock = threading.RLock()
        self.allowance: dict[Place, int] = {}
        self.offloaded = self._owed = 0.0  # The share of the blocks that are offloaded rather than recomputed.
        self.kept, self.needed = ByteCounts(), ByteCounts()
        self.largest: Counter[Place] = Counter()
        self._sizes: dict[Block, int] = {}
        self._disk = Pool(lambda nbytes: host.disk.allocate(nbytes).storage())
        self._stashes: WeakValueDictionary[int, Stash] = WeakValueDictionary()  # By storage, while it is in place.
        self._oldest_first: WeakKeyDictionary[Stash, None] = WeakKeyDictionary()
        self._leaving: list[ref[Stash]] = []
        self._leaves: list[Tensor] = []
        self._state: dict[int, Tensor] = {}  # The same, by storage.
        self._last: ref[Call] | None = None
        self._transforms = Transforms()
        self.recorder = Recorder(host.meter, self._stash, self._owner_of)

    def follow(self, state: Iterable[Tensor]) -> None:
        """Learn which memory is the model's own, and so no activation."""
        self._leaves = [leaf for tensor in state for leaf in leaves(tensor)]
        self.refresh()

    def refresh(self) -> None:
        """Before a batch, since any of it may have been given new `.data`."""
        self._state = dict(zip(map(compat.storage_id, self._leaves), self._leaves, strict=True))

    def is_idle(self) -> bool:
        """Tell whether everything is kept anyway."""
        return self.policy == "keep" or all(map(self._fits_whole, self.allowance))

    def largest_block(self) -> str | None:
        return max(self._sizes, key=self._sizes.__getitem__).name if self._sizes else None

    def close(self) -> None:
        self.recorder.close()
        self._transforms = Transforms()
        self._sizes, self._leaves, self._state = {}, [], {}
        self._disk.clear()

    def expect(self, growth: float) -> None:
        """Prepare for a batch that is `growth` times the largest so far."""
        self._sizes = {block: int(size * growth) for block, size in self._sizes.items()}
        for sizes in (self.largest, self.recorder.snapshots.peak):
            for place in sizes:
                sizes[place] = int(sizes[place] * growth)

    def shrink(self, place: Place, nbytes: int) -> int:
        """Free memory now and keep it free. Return the bytes that were asked for and couldn't be found."""
        kept = self.kept.now[place]
        self.allowance[place] = max(0, min(self.allowance[place], kept) - nbytes)
        self.enforce(place)
        return nbytes - (kept - self.kept.now[place])

    def run(self, block: Block, func: Callable[..., Any], args: Any, kwargs: Any, whole: bool) -> Any:
        """Run `func` as a block's forward, or a part of it."""
        if not torch.is_grad_enabled() or not compat.saved_tensor_hooks_are_allowed() or compat.is_traced():
            return func(*args, **kwargs)
        call = Call(block, self._last, outer_hooks())
        if self._last is None or self._last() is None:  # Each pass makes the same choices, and so has the same peak.
            self._owed = 0.0
        if call.outer and not whole:
            # A checkpoint counts the tensors that it is given, and may have had them all the first time.
            return func(*args, **kwargs)
        # What a checkpoint inside the block saves, we don't see.
        call.uses_weights = bool(compat.children_of(block.module))
        self._last, place, forward = ref(call), place_of(block.device.device), not compat.in_backward()
        watch = None if call.outer else self._transforms.watch(block, partial(self._hooks, call))
        with watch or self.saving(call):
            if whole and forward and watch is None and self._should_recompute(call, place):
                result, replayed = self.recorder.record(block, call, func, args, kwargs)
                for stash in replayed:
                    self._stashes.pop(stash.key, None)
                del replayed
            else:
                result = func(*args, **kwargs)
        if whole:
            self._sizes[block] = max(self._sizes.get(block, 0), call.nbytes)  # A long batch may follow a short one.
        self.largest[place] = max(self.largest[place], call.nbytes)
        if forward:
            self.enforce(place)
        return result

    def _hooks(self, call: Call) -> AbstractContextManager[None]:
        return torch.autograd.graph.saved_tensors_hooks(partial(self._pack, call), self._unpack)

    @contextmanager
    def saving(self, call: Call) -> Iterator[None]:
        try:
            with self._hooks(call):
                yield
        except RuntimeError as error:
            if call.outer is None and "don't yet support saved tensor hooks" in str(error):
                raise RuntimeError(
                    f"The forward of {call.block.name!r} uses torch.func.grad, vjp, jacrev or hessian, and the first"
                    " call of such a block didn't. Use it from the first call on, or use torch.autograd.grad, or make"
                    ' the layers in it the blocks, for example with no_split_module_classes=["Linear"].'
                ) from error
            raise

    def _fits_whole(self, place: Place) -> bool:
        return self.policy == "auto" and max(self.needed.peak[place], self.kept.now[place]) <= self.allowance[place]

    def _should_recompute(self, call: Call, place: Place) -> bool:
        block = call.block
        # A single layer saves little but its input.
        if call.outer or block.encloses or not compat.children_of(block.module) or not self.recorder.may_record(block):
            return False
        if self.policy != "auto":
            return self.policy == "recompute"
        if not self._lacks_room(block, place):
            return False
        self._owed += self.offloaded
        offloads = self._owed >= 1
        self._owed -= offloads
        return not offloads

    def _lacks_room(self, block: Block, place: Place) -> bool:
        snapshots = self.recorder.snapshots
        size = self._sizes.get(block, self.largest[place])
        if block in self._sizes and self._fits_whole(place):
            return self.kept.now[place] + size > self.allowance[place]
        # Leave room for one block to run, and for the inputs of the blocks that will be recomputed.
        reserve = self.largest[place] + snapshots.peak[place] - snapshots.now[place]
        return self.kept.now[place] + size + reserve > self.allowance[place]

    def enforce(self, place: Place) -> None:
        """Offload the oldest activations until those left fit their allowance."""
        if self.policy == "keep":
            return
        limit = self.allowance[place] - (0 if self._fits_whole(place) else self.largest[place])
        limit = 0 if self.policy == "offload" else limit
        if self.kept.now[place] <= limit and not self._leaving:
            return
        with self._lock, compat.plain_torch():
            # The last block's copies have had this block's time to finish.
            self._free_sources()
            before = self.kept.now[place]
            self._send_away(place, limit)
            if not self._has_room(place, before - self.kept.now[place], self.largest[place]):
                self._free_sources()
            if place != "cpu":
                self._send_away("cpu", self.allowance["cpu"])

    def _free_sources(self) -> None:
        while self._leaving:
            if stash := self._leaving.pop()():
                stash.free_source()

    def _has_room(self, place: Place, moving: int, running: int) -> bool:
        """Tell whether activations may be on their way while a block runs. A block's inputs always may."""
        return moving <= max(self.largest[place] // 4, self.allowance[place] - self.kept.now[place] - running)

    def _send_away(self, place: Place, limit: int) -> None:
        for stash in list(self._oldest_first) if self.kept.now[place] > limit else ():
            if stash.place == place and self.kept.now[place] > limit and not stash.is_held_elsewhere():
                if self._stashes.get(stash.key) is stash:
                    del self._stashes[stash.key]
                stash.send_away(self._disk)
                if stash.place == "disk":
                    del self._oldest_first[stash]
                else:
                    self._leaving.append(ref(stash))

    def _stash(self, storage: UntypedStorage, call: Call | None = None) -> Stash:
        device = storage.device
        stash = Stash(storage, place_of(device), self._host, self._devices.get(device), self.kept)
        if call is not None:
            call.stashes.append(ref(stash))
        if stash.nbytes >= tuning.SMALLEST_ACTIVATION:
            self._oldest_first[stash] = None
        return stash

    def keep_weight(self, copy: UntypedStorage) -> Stash:
        stash = self._stash(copy)
        self.enforce(stash.place)
        return stash

    def _owner_of(self, storage: UntypedStorage) -> Tensor | None:
        """Return the parameter or buffer that lies on a storage."""
        tensor = self._state.get(key := compat.id_of_storage(storage))
        return tensor if tensor is not None and has_storage(tensor) and compat.storage_id(tensor) == key else None

    def _pack(self, call: Call, tensor: Tensor) -> tuple[Call, Any]:
        with compat.internal():
            storage = tensor.untyped_storage() if has_storage(tensor) else None
            origin = None if storage is None else origin_of(storage) or self._lent(call, tensor)
            owner = None if storage is None or origin else self._owner_of(storage)
            call.uses_weights |= storage is None or origin is not None or owner is not None
            if origin is not None:
                weight = self._save_weight(tensor, origin.slot.param, origin)
                if call.outer is None:
                    return call, weight
                # A checkpoint must use the weight as it is at the second run, and must not hold on to its copy.
                token = torch.empty(1, dtype=torch.uint8, device="cpu")
                token.untyped_storage().weight = weight  # type: ignore[attr-defined]
                return call, partial(self._load_token, call.outer[1], call.outer[0](token), weight)
            if call.outer is None:
                saved = self._save(call, tensor, storage, owner)
                if storage is None or (former := former_origin_of(storage)) is None:
                    return call, saved
                call.uses_weights = True
                memory = compat.storage_id(former.slot.param)
                return call, partial(self._load_exposed, call, saved, former, memory, Geometry.of(tensor))
        return call, partial(call.outer[1], call.outer[0](tensor))

    def _load_exposed(self, call: Call, saved: Saved, origin: Origin, memory: int, geometry: Geometry) -> Tensor:
        """Once its edits are home, a stand-in gives way to the weight, which has any later ones too."""
        slot = origin.slot
        with compat.internal():
            is_same = slot.is_regular and compat.storage_id(slot.param) == memory
        if is_same and not slot.group.router.is_running(slot.group):
            slot.group.router.end_earlier_loan()
            return self._load(Saved.from_source(origin, geometry))
        return self._unpack((call, saved))

    def _load_token(self, unpack: Callable[[Any], Tensor], packed: Any, first: Saved) -> Tensor:
        token = unpack(packed)
        with compat.internal():
            weight = vars(token.untyped_storage()).get("weight", first)
        return self._load(weight)

    def _lent(self, call: Call, tensor: Tensor) -> Origin | None:
        """A custom function saves the parameter's own object, behind which it had found a stand-in."""
        slot = guards.owner_of(tensor) if guards.is_guarded(tensor) else None
        if not isinstance(slot, Slot) or slot.group.device.streams is None:
            return None
        return slot.group.router.origin(slot, None)

    def _save_weight(self, tensor: Tensor, param: Tensor, origin: Origin | None) -> Saved:
        weight = SavedWeight(param, origin, self.keep_weight)
        if origin is not None and origin.dtype is not None:
            weight.keep_before(Access.WRITE)
        elif origin is not None and compat.base_of(tensor) is not None:
            weight.keep_before(Access.REPLACE)
        geometry = Geometry.of(tensor)
        return Saved.from_source(weight, geometry._replace(offset=0) if origin and tensor is param else geometry)

    def _save(self, call: Call, tensor: Tensor, storage: UntypedStorage | None, owner: Tensor | None) -> Saved:
        if owner is not None and compat.base_of(tensor) is owner:
            return self._save_weight(tensor, owner, None)
        if (tensor is owner or (type(tensor) is not Tensor and isinstance(tensor, nn.Parameter))) and tensor.is_leaf:
            return Saved(tensor, is_state=True)
        if compat.in_dispatch_mode():
            with compat.plain_torch():
                saved = Saved(tensor)
        else:
            saved = Saved(tensor)
        if storage is None or owner is not None or _is_small_part(tensor, storage):
            return saved
        if (stash := self._stashes.get(compat.id_of_storage(storage))) is None:
            stash = self._stashes[compat.id_of_storage(storage)] = self._stash(storage, call)
            stash.counted = Entry(self.needed, stash.place, stash.nbytes)
            call.nbytes += stash.nbytes
        stash.views.append(ref(saved))
        saved.keeps = stash
        return saved

    def _unpack(self, packed: tuple[Call, Any]) -> Tensor:
        call, saved = packed
        if call.uses_weights and (prefetcher := self._prefetchers[call.block.device]).current is not call.block:
            prefetcher.visit(call.block)
        if type(saved) is not Saved:
            return saved()
        if not call.unpacking:
            call.unpacking, previous = True, call.previous and call.previous()
            with self._lock, compat.plain_torch():
                for stash in call.live_stashes():
                    stash.start_back()
                for stash in previous.live_stashes() if previous and self._has_room_beside(call, previous) else ():
                    stash.start_back()
        with compat.internal():
            if (tensor := saved.in_place()) is not None:
                return tensor
        return self._load(saved)

    def _has_room_beside(self, call: Call, previous: Call) -> bool:
        """Tell whether the block before may come back while this one runs backward."""
        place = place_of(previous.block.device.device)
        away = sum(stash.nbytes for stash in previous.live_stashes() if stash.place != place)
        to_replay = max(0, call.nbytes - sum(stash.nbytes for stash in call.live_stashes()))
        return self._has_room(place, away, to_replay)

    def _load(self, saved: Saved) -> Tensor:
        builds_graph = torch.is_grad_enabled()
        with self._lock, compat.plain_torch():
            tensor = saved.load()
            # Under create_graph=True autograd saves the copy again, and this time without our hooks.
            if builds_graph and (origin := origin_of(tensor.untyped_storage())) and origin.dtype is None:
                origin.slot.keep_up_to_date(tensor.untyped_storage())
        return tensor


def _is_small_part(tensor: Tensor, storage: UntypedStorage) -> bool:
    """Tell whether a tensor is a small view of something big, such as a whole data set."""
    return storage.nbytes() > tuning.SMALL and storage.nbytes() > 8 * tensor.nbytes


def outer_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    hooks = compat.top_saved_tensor_hooks()
    if hooks and isinstance(hooks[0], partial) and hooks[0].args and isinstance(hooks[0].args[0], Call):
        return hooks[0].args[0].outer
    return hooks or None
