"""Share out one step of an elementwise optimizer: offloaded parameters through the pipeline, the others at once."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_offload.compat.torch import in_backward, plain_torch
from lightning_offload.optim import elementwise
from lightning_offload.optim.pipeline import Part, Pipeline, Source, Update
from lightning_offload.runtime import guards
from lightning_offload.runtime.access import Access
from lightning_offload.runtime.gradients import GradientState
from lightning_offload.runtime.param_group import ParamGroup, Slot
from lightning_offload.storage.extent import Extent
from lightning_offload.storage.host import Host
from lightning_offload.storage.tensors import has_storage, same_order


class Stepper:
    def __init__(self, host: Host, pipeline: Pipeline) -> None:
        self._host, self._pipeline = host, pipeline
        self.batch_bytes = 0

    def step(self, optimizer: Optimizer, slots: Mapping[Tensor, Slot], order: Sequence[ParamGroup]) -> None:
        """`order` is that in which the next forward will need the groups."""
        self._pipeline.finish_all()
        with plain_torch():
            # What happens to a parameter that is listed twice depends on the kernel, so it gets the user's own.
            counts = Counter(param for group in optimizer.param_groups for param in group["params"])
            involved = {slots[param].group for param in counts if param in slots}
            for group in involved:
                group.gradients.settle()
            parts, whole = self._divide(optimizer, slots, counts)
            # Making one gradient real does so for its whole group, which changes where the others lie.
            for group in {slots[param].group for _, params in whole for param in params if param in slots}:
                group.gradients.reveal()
            with self._host.all_or_nothing():
                for options, params in whole:
                    self._step_whole(optimizer, options, params, slots, counts)
                self._step_offloaded(optimizer, parts, order)

    def _divide(
        self, optimizer: Optimizer, slots: Mapping[Tensor, Slot], counts: Counter[Tensor]
    ) -> tuple[dict[ParamGroup, list[Part]], list[tuple[dict[str, Any], list[Tensor]]]]:
        parts: dict[ParamGroup, list[Part]] = defaultdict(list)
        whole: list[tuple[dict[str, Any], list[Tensor]]] = []
        for group in optimizer.param_groups:
            options: dict[torch.dtype, dict[str, Any]] = {}
            whole.append((group, []))
            for param in group["params"]:
                if param.grad is None:
                    continue
                slot = slots.get(param)
                state = None if slot is None or counts[param] > 1 else _state_in_pieces(optimizer, slot)
                if slot is None or state is None:
                    whole[-1][1].append(param)
                    continue
                if (dtype := slot.group.dtype) not in options:
                    options[dtype] = elementwise.host_options(group, dtype)
                parts[slot.group].append(Part(slot, options[dtype], param, param, (), state))
        return parts, whole

    def _step_offloaded(
        self, optimizer: Optimizer, parts: dict[ParamGroup, list[Part]], order: Sequence[ParamGroup]
    ) -> None:
        updates = [_prepare(optimizer, group, parts[group]) for group in order if group in parts]
        first_steps = [part for update in updates for part in update.parts if not part.state]
        self._host.meter.shortcuts["late_update"] += sum(update.is_late for update in updates)
        # First the updates that must be done before this returns, then the others as the next forward needs them.
        self._pipeline.run(sorted(updates, key=lambda update: update.is_late))
        for part in first_steps:
            if part.made:
                index, state = part.slot.index, optimizer.state[part.slot.param]
                state |= {
                    name: each.tensor(index) if isinstance(each, Extent) else each for name, each in part.made.items()
                }
                part.slot.group.state.adopt((id(optimizer), index), state)

    def _step_whole(
        self,
        optimizer: Optimizer,
        group: dict[str, Any],
        params: list[Tensor],
        slots: Mapping[Tensor, Slot],
        counts: Counter[Tensor],
    ) -> None:
        """Step real tensors, a few at a time, since a foreach kernel makes temporaries the size of all it gets."""
        batches: dict[Any, list[Tensor]] = defaultdict(list)
        total = 0
        for param in params:
            state = optimizer.state.get(param, {})
            if (slot := slots.get(param)) is not None:
                slot.before(param, Access.WRITE)
                slot.group.state.forget((id(optimizer), slot.index))
            total += param.nbytes
            has_state = any(value is not None for value in state.values())
            fuses = param.is_cpu and counts[param] == 1 and _can_fuse(param, state)
            number = total // max(self.batch_bytes, 1) if counts[param] == 1 else None
            batches[param.is_cpu, param.dtype, fuses, has_state and number is not None, number].append(param)
        with self._host.meter.timing("optimizer"), guards.lifted(params):
            for (_, dtype, fuses, *_), batch in batches.items():
                options = elementwise.host_options(group, dtype) if fuses else group
                elementwise.step_twin(optimizer, [{**options, "params": batch}], optimizer.state)


def _state_in_pieces(optimizer: Optimizer, slot: Slot) -> dict[str, Source] | None:
    """Return where a parameter's state lies, or None unless all that its update touches can be cut in pieces."""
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
    state = group.state.adopt((id(optimizer), slot.index), optimizer.state.get(param, {}))
    return state if state or state is None or group.state.has_room_for(slot.index) else None


def _prepare(optimizer: Optimizer, group: ParamGroup, parts: list[Part]) -> Update:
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
        late = late and bool(part.state or not elementwise.makes_state(optimizer, part.options))
        torch.autograd.graph.increment_version(param)
    narrow = group.weights.begin_update(part.slot.index for part in parts)
    for extent in group.extents() if group.device.streams is None else ():
        if extent.region.is_inherited:  # See Note [Forks].
            group.device.host.relocate_if_possible(extent.region)
    return Update(optimizer, group, parts, narrow, is_late=late and group.may_be_late())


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
