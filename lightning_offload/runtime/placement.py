"""Bring weights, gradients and optimizer state to the homes that a plan gives them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_offload.compat import bitsandbytes
from lightning_offload.compat.torch import parameters_of, tree_leaves
from lightning_offload.planning import tuning
from lightning_offload.planning.blocks import Layout
from lightning_offload.planning.costs import Cost
from lightning_offload.planning.optimizers import Traits, traits_of
from lightning_offload.planning.result import Plan
from lightning_offload.planning.sizes import Place
from lightning_offload.runtime import guards, quantized
from lightning_offload.runtime.access import Watcher
from lightning_offload.runtime.device import Device
from lightning_offload.runtime.gradients import GradientState
from lightning_offload.runtime.param_group import ParamGroup, Router, Slot
from lightning_offload.storage import mapped
from lightning_offload.storage.heap import trim_heap
from lightning_offload.storage.host import Host, has_dependent_aliases, home_of
from lightning_offload.storage.region import region_at
from lightning_offload.storage.tensors import CPU, has_own_kernels, has_storage, is_dense, leaves, place_of

# Wraps a loop over (bytes, item) pairs, to show how far it has come.
Progress = Callable[[str, Sequence[tuple[int, Any]]], Iterable[Any]]
_RESIZER = Watcher()


class Inputs(NamedTuple):
    """What a plan was made for."""

    layout: Layout
    costs: Mapping[str, Cost]
    optimizers: Sequence[Optimizer]
    streamed: Sequence[Optimizer]  # Those whose state lies in the groups' extents.
    cast: Container[str]  # The weights that autocast only uses in 16 bits, if it is on.
    compact: Container[str]  # Those among them whose gradients stay in 16 bits.
    training: bool


class _Part(NamedTuple):
    """A tensor of the model's state, under the parameter or buffer that it belongs to."""

    key: str
    kind: str  # A field of Homes.
    tensor: Tensor
    in_group: bool


class _Member(NamedTuple):
    """A tensor of a group: a parameter, or a part of a quantized one."""

    key: str
    tensor: Tensor


class Placement:
    """Owns the parameter groups. Call it under `plain_torch()`, with no update or transfer on its way."""

    def __init__(self, host: Host, devices: Mapping[Place, Device], router: Router, progress: Progress) -> None:
        self._host, self._devices, self._router, self._progress = host, devices, router, progress
        self.groups: list[ParamGroup] = []
        self.slots: dict[Tensor, Slot] = {}
        self.uses_guards = guards.work()
        self._on_disk: list[Tensor] = []
        self._layers: set[nn.Module] = set()
        self._is_first = True

    def resident(self, layout: Layout, optimizers: Sequence[Optimizer]) -> Counter[Place]:
        """Count the bytes of the model's state that are in each place right now, but for other ranks'."""
        sizes: Counter[Place] = Counter()
        for part in self._parts(layout, optimizers, ()):
            for leaf in leaves(part.tensor):
                if not (leaf.is_cpu and (region := region_at(leaf.data_ptr())) and region.is_borrowed):
                    sizes[home_of(leaf) if leaf.is_cpu else place_of(leaf.device)] += leaf.nbytes
        for extent in (extent for group in self.groups for extent in group.gradients.extents() if extent.is_empty()):
            sizes[extent.region.home] += 0 if extent.region.is_borrowed else extent.nbytes
        for place, nbytes in (pair for group in self.groups for pair in group.copy_bytes()):
            sizes[place] += nbytes
        return sizes

    def require_disk(self, plan: Plan, what: Inputs) -> None:
        """Raise now unless the offload folder has room for all that the plan has yet to put there."""
        parts = self._parts(what.layout, what.optimizers, ())
        there = {(part.key, part.kind) for part in parts if part.tensor.is_cpu and not self._is_astray(part, "disk")}
        needed, size_for = 0, self._host.disk.space.size_for
        for key, homes in plan.homes.items():
            cost, slot = what.costs[key], self.slots.get(what.layout.tensors[key])
            if slot is not None and any(each.region.home == "disk" for each in slot.group.gradients.extents()):
                there.add((key, "grad"))
            # A gradient may be wanted in full width, and optimizer state comes in tensors the size of the weight.
            counts = {"weight": 1, "grad": bool(cost.grad), "state": cost.state / max(cost.weight, 1)}
            for kind, count in counts.items():
                is_borrowed = cost.borrowed and (kind != "weight" or slot is not None)
                if getattr(homes, kind) == "disk" and (key, kind) not in there and not is_borrowed:
                    needed += int(count * size_for(cost.weight))
        if needed:
            self._host.disk.require(needed)

    def keep_aliased(self, plan: Plan, earlier: Plan, what: Inputs) -> Plan:
        """Return the plan without the moves between devices that would part a tensor from its aliases."""

        def lies_as_in(each: Plan, part: _Part) -> bool:
            return part.tensor.device == self._device(getattr(each.homes[part.key], part.kind))

        def has_kept_stand_ins(tensor: Tensor) -> bool:
            return tensor in self.slots and bool(self.slots[tensor].kept.storages)

        kept = {
            part.key: earlier.homes[part.key]
            for part in self._parts(what.layout, what.optimizers, ())
            if part.key in earlier.homes and lies_as_in(earlier, part) and not lies_as_in(plan, part)
            if (has_storage(part.tensor) and has_dependent_aliases(part.tensor)) or has_kept_stand_ins(part.tensor)
        }
        if not kept:
            return plan
        offloads = plan.offloads or any(not isinstance(homes.weight, int) for homes in kept.values())
        return replace(plan, homes=plan.homes | kept, offloads=offloads)

    def apply(self, plan: Plan, what: Inputs, counters: bool = False) -> None:
        tensors = what.layout.tensors
        _require_values(tensors)
        self._layers = {member.module for block in what.layout.blocks for member in block.members}
        for layer in self._layers:
            bitsandbytes.drop_alias(layer)
        if plan.offloads:
            mapped.borrow(
                leaf.untyped_storage() for part in self._parts(what.layout, (), ()) for leaf in leaves(part.tensor)
            )
        wanted = {tuple(id(each.tensor) for each in members): members for members in _cut_groups(plan, what)}
        kept = {param: slot.kept for param, slot in self.slots.items() if slot.kept.storages}
        self._close([group for group in self.groups if not self._stays(group, wanted, plan, what)])
        grouped = {identity for identities in wanted for identity in identities}
        work: list[tuple[Place, int, Callable[[], object]]] = [
            (plan.homes[members[0].key].weight, _size(members, what), partial(self._place_group, members, plan, what))
            for members in wanted.values()
        ]
        work += self._loose_moves(plan, what, grouped)
        # A gradient must be on its parameter's device at all times, so it is set aside while both move.
        crossing = [each for key, each in tensors.items() if each.device != self._device(plan.homes[key].weight)]
        grads = {each: each.grad for each in crossing if each.is_leaf and each.grad is not None}
        for param in grads:
            param.grad = None
        try:
            # Make room before filling it: to the disk first, then off the devices, then onto them.
            work.sort(key=lambda each: (each[0] != "disk", each[0] != "cpu"))
            self._run(work)
        finally:
            for param in kept.keys() & self.slots.keys():  # A weight may be in a new group.
                self.slots[param].kept = kept[param]
            for param, grad in grads.items():
                param.grad = grad.to(param.device)
            for tensor in crossing:
                quantized.follow_parts(tensor)
            # A layer that runs on copies needs no alias, and with one its weight couldn't be prefetched.
            for layer in self._layers:
                params = parameters_of(layer)  # A scripted module's has no `get`.
                slot = self.slots.get(params["weight"]) if "weight" in params else None
                if slot is None or slot.group.device.streams is None:
                    bitsandbytes.restore_alias(layer)
        for optimizer in what.optimizers if crossing or counters else ():
            self._move_counters(optimizer)
        self.adopt_state(what)
        self._guard_loose(tensors.values())
        self._is_first = False

    def _run(self, work: list[tuple[Place, int, Callable[[], object]]]) -> None:
        freed = 0
        for nbytes, move in self._progress("Placing the model", [(nbytes, (nbytes, move)) for _, nbytes, move in work]):
            freed += nbytes if move() else 0
            # The next step would have to fault all its pages in again, so only where the heap has lost something.
            if freed > 8 * tuning.CHUNK:
                freed = 0
                trim_heap()

    def apply_to_state(self, plan: Plan, what: Inputs) -> None:
        """Bring home the state that an unknown optimizer has just made."""
        grouped = set(map(id, self.slots))
        self._run(self._loose_moves(plan, what, grouped, kinds=("state",)))

    def _stays(self, group: ParamGroup, wanted: Mapping[Any, list[_Member]], plan: Plan, what: Inputs) -> bool:
        for slot in group.slots:
            slot.examine()
        members = wanted.get(tuple(map(id, group.params)))
        return (
            members is not None
            and all(slot.is_regular for slot in group.slots)
            and group.device is self._runs(members[0].key, plan, what)
        )

    def _runs(self, key: str, plan: Plan, what: Inputs) -> Device:
        return self._devices[plan.runs_on[what.layout.users[key][0]]]

    def _place_group(self, members: list[_Member], plan: Plan, what: Inputs) -> bool:
        params, key = [each.tensor for each in members], members[0].key
        homes = plan.homes[key]
        if is_new := params[0] not in self.slots:
            group = ParamGroup(params, homes, self._runs(key, plan, what), self._router)
            self.groups.append(group)
            self.slots |= {slot.param: slot for slot in group.slots}
        group = self.slots[params[0]].group
        trains = what.training and params[0].requires_grad
        # Moving a model to an accelerator parts it from earlier aliases under the stock Trainer too.
        group.place(homes, trains, key in what.compact, self._is_first and group.device.streams is not None)
        if is_new and self.uses_guards:
            group.set_guards(True)
        return is_new

    def adopt_state(self, what: Inputs) -> None:
        for optimizer in what.streamed:
            traits = traits_of(optimizer) or Traits()  # A setting may have changed since the plan.
            for param, state in optimizer.state.items():
                slot = self.slots.get(param)
                if slot is not None and slot.group.state.adopt((id(optimizer), slot.index), state, traits) is None:
                    for value in tree_leaves(state):  # It doesn't fit its cell, but must still lie with its weight.
                        if isinstance(value, Tensor) and not value.is_cpu:
                            self._move(value, slot.group.homes.state)
        for group in self.groups:
            group.state.keep_only(set(map(id, what.streamed)))

    def _loose_moves(
        self, plan: Plan, what: Inputs, grouped: Container[int], kinds: Container[str] = ("weight", "grad", "state")
    ) -> list[tuple[Place, int, Callable[[], Any]]]:
        moves: list[tuple[Place, int, Callable[[], Any]]] = []
        for part in self._parts(what.layout, what.optimizers, grouped, what.streamed):
            place = getattr(plan.homes[part.key], part.kind)
            if part.in_group or part.kind not in kinds:
                continue
            # Outside RAM a tensor can't be resized, and a small one gains nothing from being there.
            if place == "disk" and what.costs[part.key].buffer and what.costs[part.key].weight < tuning.TINY:
                place = "cpu"
            # What the plan has no room for, such as the last run's gradients, is not brought in from the disk.
            unplanned = place == "cpu" and part.tensor.is_cpu and not getattr(what.costs[part.key], part.kind)
            is_tied = (
                part.kind == "weight" and "cpu" in self._devices and any(map(mapped.is_foreign, leaves(part.tensor)))
            )
            if not unplanned and not is_tied and self._is_astray(part, place):
                size = sum(leaf.nbytes for leaf in leaves(part.tensor))
                moves.append((place, size, partial(self._move, part.tensor, place)))
        return moves

    def _parts(
        self, layout: Layout, optimizers: Sequence[Optimizer], grouped: Container[int], streamed: Container[Any] = ()
    ) -> Iterator[_Part]:
        for key, tensor in layout.tensors.items():
            for each in quantized.parts_or_whole(tensor):
                yield _Part(key, "weight", each, id(each) in grouped)
            slot = self.slots.get(tensor)
            held = slot is not None and slot.group.gradients.state(slot.index) is GradientState.HELD
            if isinstance(tensor, nn.Parameter) and not held and tensor.is_leaf and tensor.grad is not None:
                yield _Part(key, "grad", tensor.grad, id(tensor) in grouped)
            for optimizer in optimizers:
                for value in tree_leaves(optimizer.state.get(tensor)):
                    if isinstance(value, Tensor) and value.dim():
                        yield _Part(key, "state", value, id(tensor) in grouped and optimizer in streamed)

    def _device(self, place: Place) -> torch.device:
        return self._devices[place].device if isinstance(place, int) else CPU

    def _is_astray(self, part: _Part, place: Place) -> bool:
        if part.tensor.device != self._device(place):
            return True
        return not isinstance(place, int) and any(_is_off_home(leaf, part, place) for leaf in leaves(part.tensor))

    def _move(self, tensor: Tensor, place: Place) -> bool:
        device = self._device(place)
        guards.unguard(tensor)
        if tensor.device != device:
            if not is_lazy(tensor) and has_own_kernels(tensor):
                moved = tensor.detach().to(device)
                is_param = isinstance(tensor, nn.Parameter)
                torch.utils.swap_tensors(tensor, nn.Parameter(moved, tensor.requires_grad) if is_param else moved)
            elif isinstance(place, int) or not has_storage(tensor) or not tensor.numel():
                source = tensor.data
                tensor.data = source.to(device)
                for leaf in leaves(source):
                    self._host.evict(leaf)
        if not isinstance(place, int):
            for leaf in leaves(tensor):
                self._host.move(leaf, place)
        return True

    def _move_counters(self, optimizer: Optimizer) -> None:
        """Put scalar state where torch expects it: with its parameter, but for the step count of a plain kernel."""
        for group in optimizer.param_groups:
            on_device = group.get("fused") or group.get("capturable")
            for param in group["params"]:
                state = optimizer.state.get(param, {})
                for name, value in state.items():
                    if isinstance(value, Tensor) and not value.dim():
                        # A copy in any case, so that it doesn't keep a whole checkpoint mapped.
                        state[name] = value.to(param.device if on_device or name != "step" else CPU, copy=True)

    def _guard_loose(self, tensors: Iterable[Tensor]) -> None:
        """Buffers on disk get a guard, so that they can still be resized."""
        self._unguard_loose()
        if self.uses_guards:
            plain = (each for each in tensors if type(each) is Tensor and each.is_cpu and has_storage(each))
            self._on_disk = [each for each in plain if home_of(each) == "disk"]
        for tensor in self._on_disk:
            guards.guard(tensor, _RESIZER)

    def _unguard_loose(self) -> None:
        while self._on_disk:
            guards.unguard(self._on_disk.pop())

    def stop_guarding(self) -> None:
        self.uses_guards = False
        self._unguard_loose()
        for group in self.groups:
            group.set_guards(False)

    def _close(self, groups: Sequence[ParamGroup]) -> None:
        self.groups = [group for group in self.groups if group not in groups]
        self.slots = {slot.param: slot for group in self.groups for slot in group.slots}
        with ExitStack() as stack:
            for group in groups:
                stack.callback(group.close)

    def close(self) -> None:
        self._unguard_loose()
        try:
            self._close(self.groups)
        finally:
            while self._layers:
                bitsandbytes.restore_alias(self._layers.pop())


def _cut_groups(plan: Plan, what: Inputs) -> Iterable[list[_Member]]:
    groups, seen, tables = defaultdict(list), set(), set().union(*plan.looked_up.values())
    for key, param in what.layout.tensors.items() if plan.offloads else ():
        homes, users = plan.homes[key], what.layout.users[key]
        if isinstance(homes.weight, int) or not isinstance(param, nn.Parameter):
            continue
        # On the CPU a small tensor in RAM is best left to torch.
        if plan.runs_on[users[0]] == "cpu" and what.costs[key].weight < tuning.SMALL and "disk" not in homes:
            continue
        for tensor in quantized.parts_or_whole(param):
            # Quantized weights may share a table, and a scalar parameter may meet tensors of any device.
            if id(tensor) not in seen and _is_regular(tensor) and (tensor.dim() or tensor is not param):
                seen.add(id(tensor))
                kind = tensor.dtype, tensor.requires_grad, key in what.cast, key in plan.small, key in tables
                groups[tuple(users), homes, kind].append(_Member(key, tensor))
    return groups.values()


def _size(members: list[_Member], what: Inputs) -> int:
    return sum(tensor.nbytes + what.costs[key].grad + what.costs[key].state for key, tensor in members)


def _is_regular(param: Tensor) -> bool:
    return has_storage(param) and param.is_leaf and not param.is_complex() and param.numel() > 0 and is_dense(param)


def _is_off_home(leaf: Tensor, part: _Part, home: Place) -> bool:
    if mapped.is_borrowed(leaf):
        # Somebody else's file can be the home of what never changes.
        return home == "cpu" or part.kind != "weight" or part.tensor.requires_grad or mapped.is_written(leaf)
    return home_of(leaf) != home


def _require_values(tensors: Mapping[str, Tensor]) -> None:
    for key, tensor in tensors.items():
        if tensor.is_meta:
            raise ValueError(
                f"{key!r} is on the meta device, so it has no values to train. Build or load the model in"
                " configure_model() or under trainer.init_module(): it is offloaded there as it grows."
            )
