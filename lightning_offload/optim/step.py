"""Share out one step of a streamed optimizer: offloaded parameters through the pipeline, the others at once."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_offload.compat.torch import in_backward, plain_torch
from lightning_offload.optim import twin
from lightning_offload.optim.pieces import Part, Update, piece_length
from lightning_offload.optim.pipeline import Pipeline
from lightning_offload.optim.shares import Shares
from lightning_offload.planning.optimizers import Traits, traits_of, twin_of
from lightning_offload.runtime import guards
from lightning_offload.runtime.access import Access
from lightning_offload.runtime.gradients import GradientState
from lightning_offload.runtime.optimizer_state import Constant, Entry, sources_of
from lightning_offload.runtime.param_group import ParamGroup, Slot
from lightning_offload.storage.extent import Extent
from lightning_offload.storage.host import Host
from lightning_offload.storage.tensors import has_storage, same_order

# Gives a context in which new tensors go to the disk once RAM runs short.
Spill = Callable[[], AbstractContextManager[object]]


class Owners(Protocol):
    """Has one rank do an update for its node: see Note [Joint updates]."""

    def agree(self, updates: Sequence[Update]) -> None: ...
    def share_new_state(self) -> None: ...


class Stepper:
    """Takes the place of a streamed optimizer's step."""

    def __init__(self, host: Host, pipeline: Pipeline) -> None:
        self._host, self._pipeline = host, pipeline
        self.shares = Shares(host, pipeline)
        self.batch_bytes = 0
        self.owners: Owners | None = None
        self._last_steps: WeakKeyDictionary[ParamGroup, dict[int, object]] = WeakKeyDictionary()

    def step(
        self,
        optimizer: Optimizer,
        slots: Mapping[Tensor, Slot],
        order: Sequence[ParamGroup],
        spill: Spill = nullcontext,
    ) -> None:
        """`order` is that in which the next forward will need the groups."""
        self._pipeline.finish_all()
        traits = traits_of(optimizer)
        assert traits is not None
        with plain_torch():
            # What happens to a parameter that is listed twice depends on the kernel, so it gets the user's own.
            counts = Counter(param for group in optimizer.param_groups for param in group["params"])
            if counts.total() > len(counts):
                counts.update(list(_newcomers_beside_repeats(optimizer, counts)))
            involved = {slots[param].group for param in counts if param in slots}
            for group in involved:
                group.gradients.settle()
            parts, whole = self._divide(optimizer, traits, slots, counts)
            # Making one gradient real does so for its whole group, which changes where the others lie.
            for group in {slots[param].group for _, params in whole for param in params if param in slots}:
                group.gradients.reveal()
            with self._host.all_or_nothing():
                for options, params in whole:
                    self._step_real(optimizer, traits, options, params, slots, counts, spill)
                self._step_offloaded(optimizer, traits, parts, order)

    def share_frozen(self) -> None:
        """After a step that isn't streamed."""
        if self.owners is not None:
            with plain_torch(), self._host.all_or_nothing():
                self.owners.agree([])

    def _divide(
        self, optimizer: Optimizer, traits: Traits, slots: Mapping[Tensor, Slot], counts: Counter[Tensor]
    ) -> tuple[dict[ParamGroup, list[Part]], list[tuple[dict[str, Any], list[Tensor]]]]:
        parts: dict[ParamGroup, list[Part]] = defaultdict(list)
        whole: list[tuple[dict[str, Any], list[Tensor]]] = []
        for group in optimizer.param_groups:
            options: dict[torch.dtype, dict[str, Any]] = {}
            whole.append((group, []))
            for param in group["params"]:
                if param.grad is None and not traits.steps_unused:
                    continue
                slot, state = slots.get(param), None
                if slot is not None and counts[param] == 1 and param.grad is not None and self.shares.has_room(slot):
                    state = _streamed_state(optimizer, traits, group, slot)
                if slot is None or state is None:
                    whole[-1][1].append(param)
                    continue
                if (dtype := slot.group.dtype) not in options:
                    options[dtype] = twin.frozen_options(group, dtype, traits)
                parts[slot.group].append(Part(slot, options[dtype], param, param, (), state))
        return parts, whole

    def _step_offloaded(
        self, optimizer: Optimizer, traits: Traits, parts: dict[ParamGroup, list[Part]], order: Sequence[ParamGroup]
    ) -> None:
        frozen = twin_of(optimizer, [], {})
        updates = [_prepare(frozen, traits, group, parts[group]) for group in order if group in parts]
        if self.owners is not None:
            self.owners.agree(updates)
        alone = [update for update in updates if update.report is None and update.wait_for_owner is None]
        for update in alone:
            _take_own_pages(update)
        # Apart, so that an update that every rank does runs in the same place on each.
        self.shares.assign(alone)
        self.shares.assign([update for update in updates if update.report])
        for update in updates:
            update.is_late &= self._is_as_before(optimizer, update)
            for part in update.parts if update.is_late and traits.counts_in_state else ():
                optimizer.state[part.slot.param]["step"] += 1  # No guard can keep a reader from a Python number.
        prompt = [part for update in updates if not update.is_late for part in update.parts]
        self._host.meter.shortcuts["late_update"] += sum(update.is_late for update in updates)
        # First the updates that must be done before this returns, then the others as the next forward needs them.
        self._pipeline.run(sorted(updates, key=lambda update: update.is_late))
        if self.owners is not None:
            self.owners.share_new_state()
        for part in prompt:
            if part.made:
                index, state = part.slot.index, optimizer.state[part.slot.param]
                state |= {
                    name: each.tensor(index) if isinstance(each, Extent) else each for name, each in part.made.items()
                }
                part.slot.group.state.adopt((id(optimizer), index), state, traits)

    def _is_as_before(self, optimizer: Optimizer, update: Update) -> bool:
        """Tell whether an update has nothing new to compile: see `Traits.compiles`. Any but torch's own might."""
        if update.traits.is_torchs:
            return True
        settings = [
            [value for value in part.options.values() if not isinstance(value, Tensor) and update.traits.compiles]
            for part in update.parts
        ]
        earlier = self._last_steps.setdefault(update.group, {})
        shapes = piece_length(update, self._host), update.group.homes
        now = update.on_device, shapes, [part.slot.index for part in update.parts], repr(settings)
        before, earlier[id(optimizer)] = earlier.get(id(optimizer)), now
        return before == now

    def _step_real(
        self,
        optimizer: Optimizer,
        traits: Traits,
        group: dict[str, Any],
        params: list[Tensor],
        slots: Mapping[Tensor, Slot],
        counts: Counter[Tensor],
        spill: Spill,
    ) -> None:
        """Step real tensors, a few at a time, since a foreach kernel makes temporaries the size of all it gets."""
        batches: dict[Any, list[Tensor]] = defaultdict(list)
        total = 0
        for param in params:
            state = optimizer.state.get(param, {})
            if (slot := slots.get(param)) is not None:
                slot.before(param, Access.WRITE)
                slot.group.state.forget((id(optimizer), slot.index))
                # `load_state_dict` inside a block puts the state where the weight then seems to be.
                state |= {name: each.cpu() for name, each in state.items() if isinstance(each, Tensor) and param.is_cpu}
            total += param.nbytes
            has_state = any(value is not None for value in state.values())
            fuses = traits.is_torchs and param.is_cpu and counts[param] == 1 and _can_fuse(param, state)
            spills = slot is not None and not traits.elementwise
            number = total // max(self.batch_bytes, 1) if counts[param] == 1 else None
            batches[param.dtype, fuses, spills, param.is_cpu, has_state and number is not None, number].append(param)
        with self._host.meter.timing("optimizer"), guards.lifted(params):
            for (dtype, fuses, spills, *_), batch in batches.items():
                options = twin.frozen_options(group, dtype, traits) if fuses else group
                with spill() if spills else nullcontext():
                    twin.step_twin(optimizer, [{**options, "params": batch}], optimizer.state)
                for slot in map(slots.__getitem__, batch if spills else ()):
                    slot.group.state.adopt((id(optimizer), slot.index), optimizer.state[slot.param], traits)


def _newcomers_beside_repeats(optimizer: Optimizer, counts: Counter[Tensor]) -> Iterator[Tensor]:
    """Yield one parameter without state for each group with a repeated one, which must be stepped in the same call.

    Any such parameter makes a foreach kernel take its loop, and that steps a repeated parameter differently.
    """
    for group in optimizer.param_groups:
        stepped = [param for param in group["params"] if param.grad is not None]
        if any(counts[param] > 1 for param in stepped):
            yield from [param for param in stepped if not optimizer.state.get(param)][:1]


def _streamed_state(
    optimizer: Optimizer, traits: Traits, options: dict[str, Any], slot: Slot
) -> dict[str, Entry] | None:
    """Return where a parameter's state lies, or None unless all that its update touches can go through the pipeline."""
    group, param = slot.group, slot.param
    if not group.is_guarded:
        slot.examine()
    cls: Any = guards.class_of(param)
    if not slot.is_regular or cls.__torch_function__ is not nn.Parameter.__torch_function__:
        return None
    if group.gradients.state(slot.index) is GradientState.REAL:
        grad = param.grad
        if type(grad) is not Tensor or not has_storage(grad) or not slot.cell.fits(grad) or grad.dtype != group.dtype:
            return None
    if traits.block and traits.first_state and not optimizer.state.get(param):  # Pieces would each make their own.
        first = traits.first_state(optimizer, options, param)
        optimizer.state[param] |= {name: group.state.materialize(each) for name, each in first.items()}
    state = group.state.adopt((id(optimizer), slot.index), optimizer.state.get(param, {}), traits)
    if state is None or not traits.elementwise or sources_of(state.values()):
        return state
    return state if group.state.has_room_for(slot.index) else None


def _prepare(optimizer: Optimizer, traits: Traits, group: ParamGroup, parts: list[Part]) -> Update:
    store, late = group.gradients.store, not in_backward()
    store.wait()
    for part in parts:
        slot, index, param = part.slot, part.slot.index, part.slot.param
        slot.before_change(Access.WRITE)
        group.router.withdraw(slot)
        part.weights = group.weights.extent if group.weights.is_attached(index) else param.data  # type: ignore[assignment]
        if (held := store.held.get(index)) is not None:
            part.grad, part.edits = store.extent, held.edits  # type: ignore[assignment]
        else:
            in_extent = store.extent is not None and store.extent.holds(index, param.grad)  # type: ignore[arg-type]
            part.grad, late = store.extent if in_extent else param.grad.data, False  # type: ignore[assignment, union-attr]
        late = late and not _has_unguarded_results(optimizer, traits, part)
        torch.autograd.graph.increment_version(param)
    narrow = group.weights.begin_update(part.slot.index for part in parts)
    return Update(optimizer, traits, group, parts, narrow, is_late=late and group.may_be_late())


def _take_own_pages(update: Update) -> None:
    """Keep an update from other ranks and from children: see Note [Shared regions] and Note [Forks]."""
    group = update.group
    for extent in filter(None, (*group.extents(), update.narrow)) if group.shared.may_exist else ():
        group.weights.wait_for_upload()
        extent.unshare()
    for extent in group.extents() if group.device.streams is None else ():
        if extent.region.is_inherited:
            group.device.host.relocate_if_possible(extent.region)


def _has_unguarded_results(optimizer: Optimizer, traits: Traits, part: Part) -> bool:
    """Tell whether the step may add to the state, or change a Python value in it that we can't foresee."""
    if part.is_first:
        return twin.makes_state(optimizer, part.options)
    values = {name for name, entry in part.state.items() if isinstance(entry, Constant)}
    return any(name not in traits.constants and not (name == "step" and traits.counts_in_state) for name in values)


def _can_fuse(param: Tensor, state: Mapping[str, Any]) -> bool:
    """Tell whether each element's gradient and state lie at the same offset as the element."""
    arrays = [param.grad, *(value for value in state.values() if isinstance(value, Tensor) and value.dim())]
    return (
        guards.class_of(param) is nn.Parameter
        and has_storage(param)
        and param.is_floating_point()
        and param.is_contiguous()
        and all(
            type(each) is Tensor
            and has_storage(each)
            and each.is_cpu
            and each.dtype == param.dtype
            and each.shape == param.shape
            and same_order(param, each)
            for each in arrays
        )
    )
