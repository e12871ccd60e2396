"""Measure the running model and plan for it. `runtime.schedule` says when, and `runtime.budget` has the arithmetic."""

import gc
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch.optim import Optimizer

from lightning_offload.activations.logits import DeferLargeLogits
from lightning_offload.compat.torch import in_backward, plain_torch
from lightning_offload.distributed.node import Node
from lightning_offload.engine.executor import Executor
from lightning_offload.engine.overrun import Overrun
from lightning_offload.engine.planner import Job, Planner
from lightning_offload.planning import tuning
from lightning_offload.planning.blocks import Layout
from lightning_offload.planning.budgets import default_budgets, margin
from lightning_offload.planning.optimizers import is_streamed
from lightning_offload.planning.placement import Plan
from lightning_offload.planning.sizes import BudgetError, Place
from lightning_offload.runtime.batch_size import BatchSize
from lightning_offload.runtime.budget import BYTES_PER_LOGIT, Budget, Held, Make, Needs, Sizes
from lightning_offload.runtime.placement import Inputs, Progress
from lightning_offload.runtime.schedule import Schedule
from lightning_offload.runtime.settings import Settings
from lightning_offload.runtime.signals import uninterrupted
from lightning_offload.storage.gauge import DeviceGauge, HostGauge
from lightning_offload.storage.heap import keeping_free_pages, trim_heap
from lightning_offload.storage.host import Host
from lightning_offload.storage.spill import SpillInHooks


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
        self._settings, self._devices, self._meter = settings, devices, host.meter
        self._optimizers, self._on_plan = optimizers, on_plan
        self._indices = [device.index for device in devices if device.type != "cpu"]
        self.budget = Budget(
            default_budgets(self._indices, local_ranks) | settings.max_memory, self._indices or ["cpu"]
        )
        self.schedule = Schedule(training=False)
        self.host_gauge = HostGauge(self.budget.ceiling("cpu"))
        self._device_gauges = {index: DeviceGauge(index) for index in self._indices}
        self.gauges: dict[Place, HostGauge | DeviceGauge] = {"cpu": self.host_gauge}
        self.gauges.update(self._device_gauges.items())
        self.executor = Executor(host, devices, settings.activations, progress, self._has_ram, self._relieve)
        self._planner = Planner(settings, self.executor, self.budget, local_ranks, optimizers)
        self.in_hooks = SpillInHooks(host, self.host_gauge, self._room_for_hooks, self._relieve_device)
        self.node: Node | None = None  # Set where the ranks of a node share their state.
        self.plan: Plan | None = None
        self.inputs: Inputs | None = None
        self._job: Job | None = None
        self._signature: object = None  # Of the model that the plan was made for.
        self._unallocated = 0  # The state that the plan puts in RAM, and the first step has yet to make.
        self._left_by_hooks: Sizes = {}  # As much of that as the base has.
        self._error: BudgetError | None = None  # Met under an earlier plan, and kept until the run may stop.
        #: Between two steps, turns this rank's error into the one that all ranks raise now.
        self.agree: Callable[[BudgetError | None], BudgetError | None] = lambda error: error
        self._heap = ExitStack()
        # An earlier run's model lies in reference cycles, and some only come apart in a second pass.
        for _ in range(2):
            if 2 * self.host_gauge.held() > self.budget.limits["cpu"]:
                gc.collect()
                trim_heap()

    @property
    def is_tight(self) -> bool:
        return self.plan is not None and self.budget.is_tight(self.plan)

    @property
    def _has_chunked(self) -> bool:
        return self._meter.shortcuts["chunked_logits"] > 0

    # Planning

    def start(self, job: Job, provisional: bool) -> None:
        self._job, self.schedule = job, Schedule(job.training)
        self.executor.quiesce()
        warm_up = tuning.CUDA_WARM_UP if self._devices[0].type == "cuda" else tuning.WARM_UP
        self.budget.start(self._measure_base(self._planner.layout(job)), warm_up)
        self._replan(keep_devices=False, announce=not provisional)

    def _sign(self) -> object:
        assert self._job is not None and self.inputs is not None
        return self._planner.signature(self._job, self.inputs.layout)

    def _replan(self, keep_devices: bool = True, announce: bool = True) -> None:
        executor = self.executor
        with uninterrupted():
            executor.quiesce()
            with plain_torch():
                plan, inputs = self._next_plan(self.plan if keep_devices else None)
                executor.placement.require_disk(plan, inputs)
            self.schedule.planned()
            self._apply(plan, inputs)
            assert self.plan is not None
            self._unallocated = max(0, self.plan.resident["cpu"] - self._resident(inputs.layout)["cpu"])
            self._signature = self._sign()
            self._reset_gauges()
            executor.forget_peaks()
        if announce:
            self._on_plan(self.plan)

    def _next_plan(self, earlier: Plan | None, may_rebalance: bool = True) -> tuple[Plan, Inputs]:
        make, inputs = self._solve(keep_devices=earlier is not None and (earlier.offloads or not may_rebalance))
        plan = self.budget.plan(make, self.schedule.size)
        kept = plan if earlier is None else self.executor.placement.keep_aliased(plan, earlier, inputs)
        if earlier is not None and may_rebalance and kept is not plan and plan.runs_on != earlier.runs_on:
            return self._next_plan(earlier, may_rebalance=False)  # A block stays with a weight that can't move.
        return kept, inputs

    def _solve(self, keep_devices: bool) -> tuple[Make, Inputs]:
        assert self._job is not None
        return self._planner.pose(self._job, self.schedule.size, self.node, self.plan if keep_devices else None)

    def _apply(self, plan: Plan, inputs: Inputs) -> None:
        earlier, self.plan, self.inputs = self.plan, plan, inputs
        on_trial = self.schedule.trials > 0
        self.host_gauge.watch(self.is_tight or on_trial, alert=self.is_tight and on_trial)
        self._reset_gauges()  # State that moves in must not land between blocks that the allocator has cached.
        try:
            self.executor.apply(plan, inputs, self.budget.allowance(plan, self.schedule.size), on_trial)
        except torch.OutOfMemoryError:
            if earlier is None or earlier.homes.keys() != plan.homes.keys():
                raise
            self.plan = earlier
            self.schedule.settle()
            self.executor.apply(earlier, inputs, self.executor.activations.allowance, False)
        self._heap.close()
        if self.plan.offloads and not self._indices and not self.budget.is_leanest(self.plan, "cpu"):
            self._heap.enter_context(keeping_free_pages())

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
        return self.inputs._replace(optimizers=optimizers, streamed=list(filter(is_streamed, optimizers)))

    # Running

    @contextmanager
    def batch(self, batch: object, training: bool, continues: bool) -> Iterator[None]:
        assert self._job is not None
        size, is_main = BatchSize.of(batch), training == self._job.training
        if not continues:
            # Without a backward, a batch needs what a training batch of half its size does, or less.
            planned = size if is_main else size.halved()
            self._count_other_tensors(anew=training and not self.schedule.has_begun)
            self._review(planned, may_stop=is_main and self.schedule.is_between_steps)
            self.schedule.begin(planned, training)
        with ExitStack() as stack:
            if self.executor.is_intercepting:
                stack.enter_context(self.host_gauge.in_step())
                stack.enter_context(self.executor.batch(training, continues))
            assert self.plan is not None
            classes, room = self.budget.model.classes, self.budget.logits_room(self.plan, self._has_chunked)
            if BYTES_PER_LOGIT * classes * size.elements > room.limit:  # No batch has more tokens than elements.
                stack.enter_context(DeferLargeLogits(classes, *room, self._meter))
            yield

    def _review(self, size: BatchSize, may_stop: bool) -> None:
        assert self.plan is not None and self._job is not None
        schedule, idle = self.schedule, not self.executor.is_intercepting
        looks, earlier = schedule.looks(idle), schedule.size
        error = self.overrun() if may_stop and (looks or self._error) else None
        if may_stop and (error := self.agree(error) if self._job.training else error):
            self._start_over()
            raise error
        pressed = [place for place in self.gauges if looks and self._is_pressed(place)]
        unprepared = not earlier.elements and size.elements > 0 and self.budget.is_unprepared(self.plan, size)
        changed = unprepared or self._sign() != self._signature
        decision = schedule.review(size, changed=changed, pressed=bool(pressed), idle=idle)
        if decision.measure:
            peaks = {place: self._peak(place) for place in self.gauges}
            self.budget.record(schedule.seen, self._measure(pressed), peaks, replace=not pressed)
        elif decision.plan and schedule.has_begun and not self.budget.needs and not idle:
            self.budget.correct(schedule.seen, self._measure())
        if decision.plan:
            self._error = self.overrun()  # The new plan starts with new peaks.
            self.executor.activations.expect(schedule.size.linear_growth(earlier))
            self._replan()
        elif size.growth(schedule.seen) > 1:
            self._empty_caches()  # The allocator can't cut larger tensors from what it has cached for smaller batches.

    def before_step(self) -> None:
        self.executor.count_step()
        if not self.schedule.has_stepped:
            self._empty_caches()  # The state that it makes must not land between blocks that the allocator has cached.

    def _empty_caches(self) -> None:
        for gauge in self._device_gauges.values():
            gauge.empty_cache()

    def idle_limit(self, place: Place, share: float) -> int:
        """Return the most that a place may hold between two blocks, and still have `share` of what a batch needs."""
        needs = self.budget.expected(self.schedule.size).get(place)
        coming = self.budget.guess(self.schedule.size) if needs is None else needs.transient + needs.running
        coming = int(share * coming)
        if place == "cpu":
            coming += self.executor.peak_mapped_bytes + (0 if self.schedule.has_stepped else self._unallocated)
        return self.budget.ceiling(place) - coming

    def _has_ram(self, nbytes: int) -> bool:
        return self.host_gauge.held() + 4 * nbytes < self.host_gauge.ceiling

    def _relieve(self) -> None:
        """Before a block's forward on the CPU: if RAM is running out, make room now."""
        if self._indices or self.plan is None or in_backward():
            return
        gauge, executor = self.host_gauge, self.executor
        coming = executor.peak_mapped_bytes + (0 if self.schedule.has_stepped else self._unallocated)
        if gauge.held() + coming <= gauge.ceiling:
            return
        trim_heap()
        excess = gauge.held() + coming - gauge.ceiling
        if excess > 0:
            excess = executor.activations.shrink("cpu", excess)
        if excess > 0:
            self._unallocated = max(0, self._unallocated - executor.evict(2 * excess))
            if not self.budget.is_leanest(self.plan, "cpu"):
                self.schedule.doubt()

    def _relieve_device(self, index: int, nbytes: int) -> None:
        """Before a hook makes a tensor on a device: if it may not fit, give it the room of the engine's buffers."""
        gauge = self._device_gauges.get(index)
        if gauge is None or not gauge.lacks_room(nbytes, ceiling := self.budget.ceiling(index)):
            return
        gauge.empty_cache()
        if gauge.held() + nbytes > ceiling and self.executor.buffer_bytes(index):
            with uninterrupted():
                self.executor.release_buffers()
            gauge.empty_cache()
            self.schedule.doubt()
            self._signature = None  # The next batch needs them again.

    # Measuring

    def _count_other_tensors(self, anew: bool) -> None:
        """Add to the base what hooks have made and kept, such as a copy of the model, and have the plan follow."""
        assert self.inputs is not None
        base = self.budget.base
        if anew:  # The hooks at the start of a fit may have made anything.
            now = self._measure_base(self.inputs.layout)
        else:
            now = {place: base[place] + self.in_hooks.live(place) - self._left_by_hooks[place] for place in base}
        for place in base:
            if abs(now[place] - base[place]) > margin(place, self.budget.limits[place]) // 2:
                base[place], self._signature = now[place], None
                self._left_by_hooks[place] = self.in_hooks.live(place)

    def _room_for_hooks(self) -> int:
        assert self.plan is not None
        taken = self.budget.base["cpu"] - self._left_by_hooks["cpu"] + self.plan.resident["cpu"]
        return self.host_gauge.ceiling - taken - self.plan.working["cpu"] - self.executor.activations.kept.now["cpu"]

    def _resident(self, layout: Layout) -> Counter[Place]:
        with plain_torch():
            return self.executor.placement.resident(layout, self._optimizers())

    def _measure_base(self, layout: Layout) -> Sizes:
        ours = self._resident(layout)
        ours.update({index: self.executor.buffer_bytes(index) for index in self._indices})
        trim_heap()
        self.host_gauge.calibrate()
        self._reset_gauges()
        self._left_by_hooks = {place: self.in_hooks.live(place) for place in self.gauges}
        return {place: max(0, gauge.held() - ours[place]) for place, gauge in self.gauges.items()}

    def _reset_gauges(self) -> None:
        for gauge in self.gauges.values():
            gauge.reset()

    def _peak(self, place: Place) -> int:
        """Return the most that a place may have needed under this plan: the two peaks in RAM need not coincide."""
        return self.gauges[place].peak_held() + (self.executor.peak_mapped_bytes if place == "cpu" else 0)

    def _is_pressed(self, place: Place) -> bool:
        assert self.plan is not None
        return self._peak(place) > self.budget.ceiling(place) and not self.budget.is_leanest(self.plan, place)

    def _measure(self, pressed: Container[Place] = ()) -> dict[Place, Needs]:
        """Explain the peaks under this plan. Add some where `pressed`, or a creeping peak costs a plan each step."""
        assert self.inputs is not None and self.plan is not None
        executor, budget = self.executor, self.budget
        executor.quiesce()
        self.host_gauge.calibrate()
        resident = self._resident(self.inputs.layout)
        # A device's gradients tend to come after its peak, and the plan that follows a guess may hold other things.
        for key, homes in () if budget.needs else self.plan.homes.items():
            resident[homes.grad] -= self.inputs.costs[key].grad * isinstance(homes.grad, int)
        activations, needs, policy = executor.activations, {}, self._settings.activations
        for place in self.gauges:
            held = Held(
                self._peak(place), max(0, resident[place]), executor.working_bytes(place), activations.kept.peak[place]
            )
            needed = activations.needed.peak[place]
            running = needed if policy == "keep" else min(needed, activations.largest[place])
            transient = budget.transient(self.plan, place, held, running)
            transient += (place in pressed) * margin(place, budget.limits[place]) // 4
            needs[place] = Needs(transient, running, needed - running if policy == "auto" else 0)
        return needs

    def overrun(self) -> BudgetError | None:
        """Return an error if a budget that the user gave was seen to be passed, with nothing left to give up."""
        for place, gauge in self.gauges.items() if self.plan and self.inputs else ():
            assert self.plan is not None
            passed = min(self._peak(place), gauge.peak_resident()) > self.budget.limits[place]
            if passed and place in self._settings.max_memory and self.budget.is_leanest(self.plan, place):
                errors = filter(None, (self._explain(self.plan, place), self._error))
                return max(errors, key=lambda error: error.smallest if error.place == place else 0)
        return self._error

    def _explain(self, plan: Plan, place: Place) -> BudgetError:
        budget, activations, size = self.budget, self.executor.activations, self.schedule.seen
        needs, peak = self._measure()[place], self._peak(place)
        logits, chunked = BYTES_PER_LOGIT * budget.model.classes * size.tokens, self._has_chunked
        with plain_torch():
            smallest = budget.smallest(
                self._solve(plan.offloads)[0],
                plan,
                place,
                peak,
                needs,
                size,
                logits if chunked else 0,
                self.in_hooks.copies_in_ram,
            )
        return Overrun(
            place,
            budget.limits[place],
            peak,
            budget.base[place],
            state=plan.resident[place] + plan.working[place],
            saved=activations.kept.peak[place],
            block=activations.largest_block(),
            keeps=self._settings.activations == "keep",
            whole_logits=not chunked and 2 * logits > needs.transient and place in budget.computes,
        ).error(smallest)

    def _start_over(self) -> None:
        """A search for the batch size goes on after an error, with smaller batches that this one says nothing of."""
        assert self._job is not None
        self._reset_gauges()
        self.budget.forget()
        self.schedule, self._signature, self._error = Schedule(self._job.training), None, None

    def close(self) -> None:
        self._job = self.inputs = None
        self._planner.close()
        self.host_gauge.watch(self.is_tight)
        with self._heap:
            self.executor.close()
