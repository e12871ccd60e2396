"""Measure the running model, and decide when to plan again. `runtime.budget` has the arithmetic."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_offload.activations.logits import BYTES_PER_LOGIT, DeferLargeLogits, classes_of
from lightning_offload.compat.torch import in_backward, internal, plain_torch
from lightning_offload.engine.executor import Executor
from lightning_offload.optim.elementwise import is_elementwise
from lightning_offload.planning import tuning
from lightning_offload.planning.blocks import Layout, split_model
from lightning_offload.planning.budgets import default_budgets
from lightning_offload.planning.costs import autocast_weights, count_costs
from lightning_offload.planning.placement import Plan, make_plan
from lightning_offload.planning.sizes import BudgetError, Place, format_budget, format_size
from lightning_offload.runtime.budget import Budget, Needs, Sizes, enough_for, margin
from lightning_offload.runtime.placement import Inputs, Progress
from lightning_offload.runtime.settings import Settings
from lightning_offload.runtime.signals import uninterrupted
from lightning_offload.storage.gauge import DeviceGauge, HostGauge
from lightning_offload.storage.heap import keeping_free_pages, trim_heap
from lightning_offload.storage.host import Host

# The first plan is a guess. One measurement replaces it, and a second checks the fuller plan that follows.
_MEASUREMENTS = 2
# When all is resident, the peak is looked at only this often.
_IDLE_BATCHES = 64


class Controller:
    """A plan takes effect only between batches. In the middle of one, pressure only evicts."""

    def __init__(
        self,
        settings: Settings,
        host: Host,
        devices: Sequence[torch.device],
        progress: Progress,
        local_ranks: int,
        optimizers: Callable[[], Sequence[Optimizer]],
        on_plan: Callable[[Plan], None],
    ) -> None:
        self._settings, self._devices, self._meter, self._classes = settings, devices, host.meter, 0
        self._indices = [device.index for device in devices if device.type != "cpu"]
        self.budget = Budget(
            default_budgets(self._indices, local_ranks) | settings.max_memory, self._indices or ["cpu"]
        )
        self.host_gauge = HostGauge(self.budget.ceiling("cpu"))
        self.gauges: dict[Place, HostGauge | DeviceGauge] = {"cpu": self.host_gauge}
        self.gauges |= {index: DeviceGauge(index) for index in self._indices}
        self.executor = Executor(host, devices, settings.activations, progress, self._has_ram, self._relieve)
        self.plan: Plan | None = None
        self.inputs: Inputs | None = None
        self._optimizers, self._on_plan = optimizers, on_plan
        self._model: nn.Module | None = None
        self._training = self._autocasts = self._compact = self.has_stepped = False
        self._params: list[Tensor] = []
        self._widened: set[Tensor] = set()  # Planned with 16-bit gradients, which were then read or added to.
        self._signature: object = None
        self._to_measure = self._batches = self._unallocated = self._watchers = 0
        self._planned_size = self._largest_size = 0  # Of a batch: the most that is planned for, and run under the plan.
        self._heap = ExitStack()
        # An earlier run's model lies in reference cycles, and some only come apart in a second pass.
        for _ in range(2):
            if 2 * self.host_gauge.held() > self.budget.limits["cpu"]:
                gc.collect()
                trim_heap()

    @property
    def is_tight(self) -> bool:
        return self.plan is not None and self.budget.is_tight(self.plan)

    def start(self, model: nn.Module, training: bool, autocasts: bool, compact: bool, provisional: bool) -> None:
        self._model, self._training, self._autocasts, self._compact = model, training, autocasts, compact
        self.has_stepped = not training
        self.executor.quiesce()
        with plain_torch():
            resident = self.executor.placement.resident(self._layout(), self._optimizers())
        base = self._measure_base(resident)
        self.budget.start(base, tuning.CUDA_WARM_UP if self._devices[0].type == "cuda" else tuning.WARM_UP)
        self._replan(_MEASUREMENTS, keep_devices=False, announce=not provisional)

    def _layout(self) -> Layout:
        assert self._model is not None
        return split_model(self._model, self._settings.no_split_module_classes, self._settings.device_map)

    def _sign(self) -> object:
        """Sum up what a plan depends on and the user's code may change between batches."""
        sizes = [len(group["params"]) for optimizer in self._optimizers() for group in optimizer.param_groups]
        groups = self.executor.groups
        with internal():
            trainable = [(param.requires_grad, type(param) is nn.UninitializedParameter) for param in self._params]
        changed = [group.gradients.is_wider_than_planned or not group.is_regular for group in groups]
        assert self._model is not None
        return sizes, trainable, any(changed), len(list(self._model.modules())) if groups else 0

    def _replan(self, measurements: int, keep_devices: bool = True, announce: bool = True) -> None:
        executor = self.executor
        with uninterrupted():
            executor.quiesce()
            with plain_torch():
                plan, inputs = self._solve(keep_devices)
                if keep_devices and self.plan is not None:
                    plan = executor.placement.keep_aliased(plan, self.plan, inputs)
                executor.placement.require_disk(plan, inputs)
            self._to_measure, self._batches, self._largest_size = measurements, 0, 0
            self._apply(plan, inputs)
            with plain_torch():
                resident = executor.placement.resident(inputs.layout, inputs.optimizers)
                self._params = [each for each in inputs.layout.tensors.values() if isinstance(each, nn.Parameter)]
                self._classes = classes_of(each for each in self._params if not nn.parameter.is_lazy(each))
            assert self.plan is not None
            self._unallocated = max(0, self.plan.resident["cpu"] - resident["cpu"])
            self._signature = self._sign()
            self._reset_gauges()
            executor.forget_peaks()
        if announce:
            self._on_plan(self.plan)

    def _apply(self, plan: Plan, inputs: Inputs) -> None:
        earlier, self.plan, self.inputs = self.plan, plan, inputs
        self._set_watch()
        self._reset_gauges()  # State that moves in must not land between blocks that the allocator has cached.
        try:
            self.executor.apply(plan, inputs, self.budget.allowance(plan, self._planned_size), self._to_measure > 0)
        except torch.OutOfMemoryError:
            if earlier is None or earlier.homes.keys() != plan.homes.keys():
                raise
            self.plan, self._to_measure = earlier, 0
            self.executor.apply(earlier, inputs, self.executor.activations.allowance, False)
        self._heap.close()
        if self.plan.offloads and not self._indices:
            self._heap.enter_context(keeping_free_pages())

    def _solve(self, keep_devices: bool) -> tuple[Plan, Inputs]:
        layout, optimizers = self._layout(), list(self._optimizers())
        streamed = list(filter(is_elementwise, optimizers))
        cast = autocast_weights(layout) if self._autocasts else set()
        for group in self.executor.groups:
            self._widened.update(group.params if group.gradients.is_wider_than_planned else ())
        compact = {key for key in cast if len(layout.names[key]) == 1 and layout.tensors[key] not in self._widened}
        if not (self._compact and streamed == optimizers and self.executor.placement.uses_guards):
            compact = set()
        costs = count_costs(layout, optimizers, training=self._training, compact=compact, on_cpu=not self._indices)

        def make(overhead: Sizes, activations: Sizes) -> Plan:
            return make_plan(
                layout,
                costs,
                devices=self._indices,
                budgets=self.budget.limits,
                overhead=overhead,
                activations=activations,
                device_map=self._settings.device_map,
                runs_on=self.plan.runs_on if self.plan and keep_devices and self.plan.offloads else None,
                state_on_disk=self._settings.state_on_disk,
            )

        plan = self.budget.plan(make, self._planned_size, max((cost.weight for cost in costs.values()), default=0))
        return plan, Inputs(layout, costs, optimizers, streamed, cast, compact, self._training)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Evict mapped pages as the code inside touches them."""
        self._watchers += 1
        self._set_watch()
        try:
            yield
        finally:
            self._watchers -= 1
            self._set_watch()

    def count_other_tensors(self) -> None:
        """Before the first batch: hooks may have made tensors since setup, such as a copy of the model."""
        assert self.inputs is not None
        with plain_torch():
            resident = self.executor.placement.resident(self.inputs.layout, self._optimizers())
        for place, base in self._measure_base(resident).items():
            if base > self.budget.base[place] + margin(place, self.budget.limits[place]) // 2:
                self.budget.base[place], self._signature = base, None

    def _measure_base(self, resident: Mapping[Place, int]) -> Sizes:
        trim_heap()
        self.host_gauge.calibrate()
        self._reset_gauges()
        staged: Sizes = {index: self.executor.devices[index].staging_bytes for index in self._indices}
        return {
            place: max(0, each.held() - resident[place] - staged.get(place, 0)) for place, each in self.gauges.items()
        }

    def place_loaded_state(self) -> None:
        if self.plan is not None and self.inputs is not None:
            self.executor.quiesce()
            with plain_torch():
                self.executor.placement.apply(self.plan, self._current_inputs(), counters=True)

    def place_new_state(self) -> None:
        if self.plan is not None and self.inputs is not None:
            with plain_torch():
                self.executor.placement.apply_to_state(self.plan, self._current_inputs())

    def _current_inputs(self) -> Inputs:
        assert self.inputs is not None
        optimizers = self._optimizers()
        return self.inputs._replace(optimizers=optimizers, streamed=list(filter(is_elementwise, optimizers)))

    def before_step(self) -> None:
        if not self.has_stepped:  # The state that it makes must not land between blocks that the allocator has cached.
            for index in self._indices:
                self.gauges[index].empty_cache()  # type: ignore[union-attr]

    def _set_watch(self) -> None:
        """Run the gauge's threads only while something may need them."""
        gauge = self.host_gauge
        gauge.alert = self.is_tight and self._to_measure > 0
        if self.is_tight or self._to_measure or self._watchers:
            gauge.start()
        else:
            gauge.stop()

    def _reset_gauges(self) -> None:
        for gauge in self.gauges.values():
            gauge.reset()

    def _peak(self, place: Place) -> int:
        return self.gauges[place].peak_held() + (self.executor.peak_mapped_bytes if place == "cpu" else 0)

    @contextmanager
    def batch(self, batch: object, training: bool) -> Iterator[None]:
        self._review(size := batch_size(batch))
        counts = self.has_stepped and training == self._training
        with ExitStack() as stack:
            if self.executor.is_intercepting:
                stack.enter_context(self.host_gauge.in_step())
                stack.enter_context(self.executor.batch(training))
            # Logits may take a quarter of the room. No batch has more tokens than elements.
            limit = min(self.budget.limits[place] - self.budget.base[place] for place in self.budget.computes) // 4
            if BYTES_PER_LOGIT * self._classes * size > limit:
                chunk = min(limit // 2, (32 if self._indices else 8) * tuning.CHUNK)
                stack.enter_context(DeferLargeLogits(self._classes, limit, chunk, self._meter))
            yield
        self._batches += counts

    def _review(self, size: int) -> None:
        """Plan again if something was learned, has changed or is about to."""
        assert self.plan is not None
        intercepting = self.executor.is_intercepting
        grows = 0 < 1.02 * self._planned_size < size
        changed = self._sign() != self._signature
        due = self._batches > 0 and self._to_measure > 0
        looks = self._batches > 0 and (intercepting or self._batches % _IDLE_BATCHES == 0)
        pressed = looks and self._is_pressed()
        if due or pressed or grows or changed:
            measurements = self._to_measure
            if (due or pressed) and intercepting:
                measurements = self._measure(replace=due and not pressed)
            if grows:
                self.executor.activations.expect(size / self._planned_size)
                self._planned_size = size
            self._replan(max(measurements, grows or changed or not intercepting))
        elif size > self._largest_size > 0 and self.plan.offloads:
            # The allocator can't cut larger tensors from what it has cached for smaller batches.
            for index in self._indices:
                self.gauges[index].empty_cache()  # type: ignore[union-attr]
        self._planned_size, self._largest_size = self._planned_size or size, max(size, self._largest_size)

    def _is_pressed(self) -> bool:
        """Pressure is a reason to plan again, unless there is nothing left to give up and the budget still holds."""
        assert self.plan is not None
        for place in self.gauges:
            peak = self._peak(place)
            if peak > self.budget.ceiling(place) and not self.budget.is_leanest(self.plan, place):
                return True
            if peak > self.budget.limits[place] and place in self._settings.max_memory:
                raise self._too_small(place, peak)
        return False

    def _measure(self, replace: bool) -> int:
        """Take the peaks since the last plan, and return how many measurements are still to come."""
        assert self.inputs is not None
        executor, budget = self.executor, self.budget
        executor.quiesce()
        self.host_gauge.calibrate()
        with plain_torch():
            resident = executor.placement.resident(self.inputs.layout, self.inputs.optimizers)
        activations, needs, policy = executor.activations, {}, self._settings.activations
        for place in self.gauges:
            explained = (
                budget.base[place] + resident[place] + executor.working_bytes(place) + activations.kept.peak[place]
            )
            # With something to spare under pressure, or a creeping peak would cost a plan each step.
            transient = max(0, self._peak(place) - explained) + (
                0 if replace else margin(place, budget.limits[place]) // 4
            )
            needed = activations.needed.peak[place]
            running = needed if policy == "keep" else min(needed, activations.largest[place])
            needs[place] = Needs(transient, running, needed - running if policy == "auto" else 0)
        budget.record(self._largest_size, needs, replace)
        return max(0, self._to_measure - 1)

    def _too_small(self, place: Place, peak: int) -> BudgetError:
        assert self.plan is not None
        activations, base, keeps = (
            self.executor.activations,
            self.budget.base[place],
            self._settings.activations == "keep",
        )
        state, saved = self.plan.resident[place] + self.plan.working[place], activations.kept.peak[place]
        block = activations.largest_block()
        rest = "the logits and other temporaries of the step" if self._classes else "temporaries of the step"
        holders = {
            ("the process itself and tensors that aren't the model's", "free what the run doesn't need"): base,
            ("weights, gradients and optimizer state", "name smaller blocks in no_split_module_classes"): state,
            (
                "saved activations" if keeps or block is None else f"the activations of {block!r}",
                'pass activations="auto"' if keeps else "use smaller batches with accumulate_grad_batches",
            ): saved,
            (rest, "use smaller batches with accumulate_grad_batches"): peak - base - state - saved,
        }
        ranked = sorted(((size, *names) for names, size in holders.items() if size > 0), reverse=True)
        smallest = enough_for(place, peak)
        # A search for the batch size goes on, with smaller batches that must not be judged by this one.
        self._reset_gauges()
        self.budget.start(self.budget.base, 0)
        self._planned_size, self._signature, self._to_measure, self._batches = 0, None, _MEASUREMENTS, 0
        return BudgetError(
            f"max_memory[{place!r}] is {format_size(self.budget.limits[place])}, which is too small: with all offloaded"
            f" that can be, a batch took {format_size(peak)}. That was "
            + ", ".join(f"{format_size(size)} for {name}" for size, name, _ in ranked)
            + f". The smallest budget that works is {format_budget(smallest)}. Raise it, or {ranked[0][2]}.",
            place,
            smallest,
        )

    def _has_ram(self, nbytes: int) -> bool:
        return self.host_gauge.held() + 4 * nbytes < self.host_gauge.ceiling

    def _relieve(self) -> None:
        """Before a block's forward on the CPU: if RAM is running out, make room now."""
        if self._indices or self.plan is None or in_backward():
            return
        gauge, executor = self.host_gauge, self.executor
        coming = executor.peak_mapped_bytes + (0 if self.has_stepped else self._unallocated)
        if gauge.held() + coming <= gauge.ceiling:
            return
        trim_heap()
        excess = gauge.held() + coming - gauge.ceiling
        if excess > 0:
            excess = executor.activations.shrink("cpu", excess)
        if excess > 0:
            self._unallocated = max(0, self._unallocated - executor.evict(2 * excess))
            self._to_measure = max(self._to_measure, 1)

    def close(self) -> None:
        self._model, self.inputs, self._params, self._widened, self._to_measure = None, None, [], set(), 0
        with self._heap:
            self.executor.close()


def batch_size(batch: Any, depth: int = 8) -> int:
    """Count the elements of the tensors in a batch, whatever holds them."""
    if isinstance(batch, Tensor):
        return batch.numel()
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif is_dataclass(batch) and not isinstance(batch, type):
        batch = [getattr(batch, each.name, None) for each in fields(batch)]
    elif not isinstance(batch, list | tuple):
        batch = list(getattr(batch, "__dict__", {}).values()) if depth > 5 and not hasattr(batch, "__next__") else ()
    return sum(batch_size(each, depth - 1) for each in batch) if depth else 0
