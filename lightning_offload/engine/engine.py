"""The engine as its adapters see it: build, place, run batches, step, close."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_iter

from lightning_offload.engine import twins
from lightning_offload.engine.governor import Governor
from lightning_offload.engine.machinery import Machinery
from lightning_offload.engine.modes import in_backward
from lightning_offload.engine.residency import Progress
from lightning_offload.engine.settings import Settings
from lightning_offload.engine.signals import uninterrupted
from lightning_offload.planning.blocks import Layout, split_model
from lightning_offload.planning.costs import autocast_weights, count_costs
from lightning_offload.planning.placement import Plan, make_plan
from lightning_offload.planning.sizes import BudgetError, Place
from lightning_offload.storage import mapped, system
from lightning_offload.storage.heap import trim_heap
from lightning_offload.storage.host import Host
from lightning_offload.storage.spill import Spill
from lightning_offload.storage.tensors import leaves, plain_torch

# The first plan is a guess. One lesson replaces it, and a second checks the fuller plan that follows.
_LESSONS = 2
# When all is resident, the peak is looked at only this often.
_IDLE_BATCHES = 64
_LAZY = nn.UninitializedParameter  # `is_lazy` would wait for a late update: see Note [Guards].


class Engine:
    """Decides when to plan again. What a plan sets in motion is the `Machinery`'s."""

    def __init__(
        self,
        settings: Settings,
        devices: Sequence[torch.device],
        folder: Path,
        progress: Progress,
        local_ranks: int = 1,
    ) -> None:
        self.settings = settings
        self._indices = [device.index for device in devices if device.type != "cpu"]
        self.host = Host(settings.offload_folder or folder, devices[0] if self._indices else None)
        self.meter = self.host.meter
        self.governor = Governor(settings, self._indices, local_ranks)
        self.parts = Machinery(self.host, self.governor, settings.activations, devices, progress, self._check)
        self.plan: Plan | None = None
        self.on_plan: Callable[[Plan], None] = lambda plan: None
        self.reduces_gradients = False
        self._model: nn.Module | None = None
        self._optimizers: Sequence[Optimizer] = ()
        self._training = self._compact = self._warm = False
        self._layout = Layout({}, [], {})
        self._params: list[Tensor] = []
        self._signature: object = None
        self._lessons = self._measured = self._largest_batch = self._unallocated = self._watchers = 0

    @contextmanager
    def spilling(self, share: float, advance: Callable[[int], object] | None = None) -> Iterator[None]:
        """Keep the code inside under the RAM budget: once it has used `share` of the room, new tensors go to disk."""
        gauge = self.governor.host
        held = gauge.held()
        with self.watching(), Spill(self.host, gauge, held + int(share * (gauge.ceiling - held)), advance):
            yield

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

    # Planning

    def place(self, model: nn.Module, optimizers: Sequence[Optimizer], *, training: bool, compact: bool) -> Plan:
        """Plan a run and move the state. `compact` says that one autocast backward makes each step's gradients."""
        self._model, self._optimizers, self._training, self._compact = model, optimizers, training, compact
        self._warm = not training
        self._survey()
        with plain_torch():
            self.find_mapped_weights(model)
            self.governor.measure_base(self.parts.residency.resident(self._layout, optimizers))
        return self._replan(_LESSONS, keep_devices=False)

    def place_provisionally(self, model: nn.Module) -> None:
        """Move a model that is about to get its optimizers to where it will probably stay."""
        guess = [torch.optim.AdamW(params)] if (params := list(model.parameters())) else []
        with suppress(BudgetError):
            self.place(model, guess, training=True, compact=False)

    def find_mapped_weights(self, model: nn.Module) -> None:
        """Note which tensors lie in the user's weight files, if memory is short enough for that to matter."""
        if not self.fits_easily(model):
            with plain_torch():
                tensors = (*model.parameters(), *model.buffers())
                mapped.borrow(leaf.untyped_storage() for tensor in tensors for leaf in leaves(tensor))

    def fits_easily(self, model: nn.Module) -> bool:
        """Tell, before there is a plan, whether a few copies of the model fit where it computes."""
        size = sum(param.nbytes for param in model.parameters() if not nn.parameter.is_lazy(param))
        room = min(
            self.governor.budgets[place] - self.governor.gauges[place].held() for place in self.governor.computes
        )
        return isinstance(self.settings.device_map, str) and len(self._indices) < 2 and 8 * size < room

    def use_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers

    def _survey(self) -> None:
        assert self._model is not None
        self._layout = split_model(self._model, self.settings.no_split_module_classes, self.settings.device_map)
        self._params = [tensor for tensor in self._layout.tensors.values() if isinstance(tensor, nn.Parameter)]
        self._signature = self._sign()

    def _sign(self) -> object:
        """Sum up what a plan depends on and the user's code may change between batches."""
        groups = [len(group["params"]) for optimizer in self._optimizers for group in optimizer.param_groups]
        with torch._C.DisableTorchFunction():
            trainable = [(param.requires_grad, issubclass(type(param), _LAZY)) for param in self._params]
        return list(map(id, self._optimizers)), groups, trainable, len(self.parts.gradients.widened)

    def _replan(self, lessons: int, keep_devices: bool = True) -> Plan:
        self.parts.quiesce()
        with plain_torch():
            self._survey()
            layout, optimizers = self._layout, self._optimizers
            cast = autocast_weights(layout)
            compact = self._compact_keys(cast)
            plan = self._solve(compact, keep_devices)
            # Only a gradient that the engine keeps can be compact.
            if compact and (kept := compact & self.parts.kept_gradients(plan, layout)) != compact:
                plan = self._solve(compact := kept, keep_devices)
            self.parts.residency.require_disk(plan, layout, optimizers)
        self.plan, self._lessons, self._measured = plan, lessons, 0
        self._set_watch()
        self.parts.arrange(plan, layout, optimizers, cast, compact, self._training, watch=bool(lessons))
        with plain_torch():
            self._unallocated = max(0, plan.resident["cpu"] - self.parts.residency.resident(layout, optimizers)["cpu"])
        self.governor.restart(self.parts.activations, self.parts.window)
        self.on_plan(plan)
        return plan

    def _compact_keys(self, cast: set[str]) -> set[str]:
        if not self._compact or self.reduces_gradients or not all(map(twins.is_elementwise, self._optimizers)):
            return set()
        layout, widened = self._layout, self.parts.gradients.widened
        return {key for key in cast if len(layout.names[key]) == 1 and layout.tensors[key] not in widened}

    def _solve(self, compact: set[str], keep_devices: bool) -> Plan:
        costs = count_costs(self._layout, self._optimizers, training=self._training, compact=compact)
        self.parts.residency.costs = costs

        def make(overhead: dict[Place, int], activations: dict[Place, int]) -> Plan:
            return make_plan(
                self._layout,
                costs,
                devices=self._indices,
                budgets=self.governor.budgets,
                overhead=overhead,
                activations=activations,
                device_map=self.settings.device_map,
                runs_on=self.plan.runs_on if self.plan and keep_devices and self.plan.offloads else None,
                state_on_disk=self.settings.state_on_disk,
            )

        return self.governor.plan(make, max((cost.weight for cost in costs.values()), default=0))

    @property
    def is_tight(self) -> bool:
        return self.plan is not None and self.governor.is_tight(self.plan)

    def _set_watch(self) -> None:
        """Run the gauge's threads only while something may need them."""
        gauge = self.governor.host
        gauge.alert = self.is_tight and self._lessons > 0
        if self.is_tight or self._lessons or self._watchers:
            gauge.start()
        else:
            gauge.stop()

    def _review(self, batch: object) -> None:
        """Before a batch: plan again if something was learned, has changed or is about to."""
        assert self.plan is not None
        governor, parts = self.governor, self.parts
        size = sum(leaf.numel() for leaf in tree_iter(batch) if isinstance(leaf, Tensor))
        grows = 0 < 1.02 * self._largest_batch < size
        changed = self._sign() != self._signature
        due = self._measured > 0 and self._lessons > 0
        looks = self._measured > 0 and (parts.intercepting or self._measured % _IDLE_BATCHES == 0)
        pressed = looks and not due and self._can_give_way() and governor.pressed(parts.window)
        if due or pressed or grows or changed:
            lessons = self._lessons
            if (due or pressed) and parts.intercepting:
                parts.quiesce()
                with plain_torch():
                    resident = parts.residency.resident(self._layout, self._optimizers)
                governor.learn(self.plan, resident, parts.activations, parts.window, grow_only=pressed)
                lessons = max(0, lessons - 1)
            if grows:
                governor.expect(size / self._largest_batch)
                parts.activations.expect(size / self._largest_batch)
            if grows or changed or not parts.intercepting:
                lessons = max(lessons, 1)
            self._replan(lessons)
        if grows or not self._largest_batch:
            self._largest_batch = size

    def _can_give_way(self) -> bool:
        """Pressure is a reason to plan again, but not over and over when the last plan was already the leanest."""
        assert self.plan is not None
        return self.plan.lookahead > 0 or not self.plan.offloads or self._measured % _IDLE_BATCHES == 0

    def _check(self) -> None:
        """Before a block's forward on the CPU: if RAM is running out in mid-step, make room now."""
        if self._indices or self.plan is None or in_backward():
            return
        gauge, activations = self.governor.host, self.parts.activations
        coming = self.parts.window.peak_mapped_bytes + (0 if self._warm else self._unallocated)
        if gauge.held() + coming <= gauge.ceiling:
            return
        trim_heap()
        excess = gauge.held() + coming - gauge.ceiling
        if excess > 0:
            excess = activations.shrink("cpu", excess)
        if excess > 0 and self.plan.resident["cpu"] > system.HUGE_PAGE:
            self.governor.squeeze(2 * excess)
            self._replan(max(self._lessons, 1))

    # Running

    @contextmanager
    def batch(self, batch: object, *, training: bool) -> Iterator[None]:
        """Surround the user's step for one batch."""
        self._review(batch)
        counts = self._warm and training == self._training
        with self.parts.running(training) if self.parts.intercepting else nullcontext():
            yield
        self._measured += counts

    def backward(self) -> AbstractContextManager[None]:
        return self.parts.backward() if self.parts.intercepting else nullcontext()

    def step_elementwise(self, optimizer: Optimizer, may_lag: bool) -> None:
        """Step an optimizer for which `twins.is_elementwise` holds, without its hooks."""
        if self.parts.active:
            self.parts.step(optimizer, may_lag)
        else:
            with uninterrupted():
                twins.bare_step(optimizer)
        self._warm = True

    def step_opaque(self, step: Callable[..., Any], closure: Callable[[], Any] | None) -> Any:
        """Run any other optimizer's `step` once, over the real tensors and within the budget."""
        with ExitStack() as updating:

            def begin() -> None:
                updating.enter_context(uninterrupted())
                if self.parts.active:
                    updating.enter_context(self.parts.opaque_step())
                    updating.enter_context(self.spilling(0.8))

            def forward_and_backward() -> Any:
                assert closure is not None
                updating.close()
                loss = closure()
                begin()
                return loss

            begin()
            result = step() if closure is None else step(closure=forward_and_backward)
        self.place_state()
        self._warm = True
        return result

    def place_state(self, loaded: bool = False) -> None:
        """Bring optimizer state that was just made or loaded to its home."""
        if self.plan is not None and (self.parts.active or loaded):
            self.parts.quiesce()
            with plain_torch():
                self.parts.residency.apply(self.plan, self._layout, self._optimizers, kinds="state", counters=loaded)

    def release_model(self) -> None:
        """Leave an ordinary model behind. Its tensors stay where they are, and their files live as long as they do."""
        self._model, self._optimizers, self._params, self._lessons = None, (), [], 0
        self._layout = Layout({}, [], {})
        self.parts.close()

    def close(self) -> None:
        for place in self.governor.gauges:
            self.governor.peak(place, self.parts.window)
        self.governor.host.stop()
        self.host.close()
