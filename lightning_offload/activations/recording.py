"""Run a block under a tape, and drop its activations if the replay must give them back: see Note [Replay]."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, UntypedStorage, nn

from lightning_offload.activations.offload import ByteCounts, Entry, Stash
from lightning_offload.activations.recompute import AddressWatch, Outside, Tape
from lightning_offload.activations.saved import ResidentWatcher, SavedWeight
from lightning_offload.compat import torch as compat
from lightning_offload.planning import tuning
from lightning_offload.runtime import guards
from lightning_offload.runtime.access import Access
from lightning_offload.runtime.blocks import Block
from lightning_offload.runtime.stand_ins import StandIn, origin_of
from lightning_offload.storage.meter import Meter
from lightning_offload.storage.tensors import flat_over, reach


class Recorder:
    """Knows which blocks' tapes have been verified, and which blocks can't be recomputed."""

    def __init__(
        self, meter: Meter, stash: Callable[..., Stash], owner_of: Callable[[UntypedStorage], Tensor | None]
    ) -> None:
        self._meter, self._stash, self._owner_of = meter, stash, owner_of
        self.snapshots, self.residents = ByteCounts(), ResidentWatcher()
        self._shared: WeakKeyDictionary[UntypedStorage, ref[Stash]] = WeakKeyDictionary()
        self._verified: set[tuple[Block, int]] = set()
        self._refused: set[Block] = set()
        self._is_recording = False
        self.quantized_parts: set[int] = set()  # By id. They are weights too, though no parameters.

    def may_record(self, block: Block) -> bool:
        return not self._is_recording and block not in self._refused

    @property
    def has_refused(self) -> bool:
        return bool(self._refused)

    def refuse(self, block: Block) -> None:
        self._refused.add(block)

    def record(self, block: Block, call: Any, func: Any, args: Any, kwargs: Any) -> tuple[Any, list[Stash]]:
        """Return the block's result, and the stashes that the tape has taken over."""
        weights: list[SavedWeight] = []
        tape = Tape(partial(self._take_outside, call, weights), self._meter)
        first_node, self._is_recording = compat.next_sequence_number(), True
        try:
            with AddressWatch(tape), tape:
                result = func(*args, **kwargs)
        finally:
            self._is_recording = False
        with compat.plain_torch():
            if not tape.complete or not _has_only_known_nodes(result, first_node):
                self._refused.add(block)
                return result, []
            made = {
                number: stash
                for stash in call.live_stashes()
                if stash.views and stash.nbytes >= tuning.SMALLEST_ACTIVATION and not stash.is_held_elsewhere()
                if (number := tape.number_of(stash.storage())) is not None
            }
            if made and not self._is_verified(block, tape, made):
                self._refused.add(block)
                return result, []
            for weight in weights if made else ():
                self.residents.offer(weight.param)
                weight.keep_before(Access.WRITE)
            weights.clear()
            for number, stash in made.items():
                stash.release_views(tape.source_for(number, stash.nbytes))
        return result, list(made.values())

    def _is_verified(self, block: Block, tape: Tape, made: dict[int, Stash]) -> bool:
        key = block, tape.signature
        if key not in self._verified and tape.reproduces({number: each.storage() for number, each in made.items()}):
            self._verified.add(key)
        return key in self._verified

    def _take_outside(self, call: Any, weights: list[SavedWeight], tensor: Tensor) -> Outside | None:
        """Weights are read again, and all else is copied, because the parent may overwrite it before backward."""
        storage = tensor.untyped_storage()
        origin, owner = origin_of(storage), self._owner_of(storage)
        param = origin.slot.param if origin else owner
        large = storage.nbytes() >= tuning.SMALL
        is_weight = isinstance(param, nn.Parameter) or id(param) in self.quantized_parts
        if param is not None and is_weight and (large or guards.owner_of(param) is not None):
            weights.append(SavedWeight(param, origin, self._stash))
            return Outside(weights[-1], False)
        with compat.plain_torch():
            memory = flat_over(storage)
            if large and storage.nbytes() > 8 * reach(tensor):
                start = int(tensor.storage_offset()) * tensor.itemsize
                return Outside(self._snapshot(call, memory[start : start + reach(tensor)]), False, start)
            # Masks and position tables go to every block. Comparing waits for the device, which only large ones repay.
            stash = self._shared.get(storage, lambda: None)() if large else None
            if stash is None or stash.has_moved or not torch.equal(flat_over(stash.storage()), memory):
                stash = self._snapshot(call, memory)
                self._shared[storage] = ref(stash)
            return Outside(stash, True)

    def _snapshot(self, call: Any, memory: Tensor) -> Stash:
        stash = self._stash(memory.clone().untyped_storage(), call)
        stash.counted = Entry(self.snapshots, stash.place, stash.nbytes)
        return stash

    def close(self) -> None:
        self.residents.release(only_unused=False)
        self._verified, self._refused = set(), set()


def _has_only_known_nodes(result: Any, first_node: int) -> bool:
    """Tell whether a block's graph is free of custom functions, whose kernels may bypass the tape."""
    return all(compat.custom_function_of(node) in (None, StandIn) for node in nodes_since(result, first_node))


def nodes_since(result: Any, first_node: int) -> Iterator[Any]:
    """Yield the nodes that lead to a result, from this sequence number on."""
    nodes = [leaf.grad_fn for leaf in compat.tree_leaves(result) if isinstance(leaf, Tensor) and leaf.grad_fn]
    seen = set(nodes)
    while nodes:
        node = nodes.pop()
        if compat.sequence_number(node) < first_node:
            continue
        yield node
        following = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= following
        nodes += following
