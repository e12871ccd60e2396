"""Describe the running model and its optimizers to `planning`, which knows only sizes."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_offload.compat.torch import internal
from lightning_offload.distributed.node import Node, describe_sharing
from lightning_offload.engine.executor import Executor
from lightning_offload.planning.blocks import Layout, split_model
from lightning_offload.planning.choosing import Goal
from lightning_offload.planning.costs import Cost, autocast_weights, compact_gradients, count_costs
from lightning_offload.planning.guessing import guess_workload
from lightning_offload.planning.optimizers import is_streamed
from lightning_offload.planning.placement import Plan, make_plan
from lightning_offload.runtime.batch_size import BatchSize
from lightning_offload.runtime.budget import Budget, Make, Proportions, Sizes
from lightning_offload.runtime.placement import Inputs
from lightning_offload.runtime.settings import Settings


class Job(NamedTuple):
    """What a run does."""

    model: nn.Module
    training: bool
    autocasts: bool
    compact: bool  # Whether gradients may stay in 16 bits.


class Planner:
    """Looks at the model afresh for each plan, since the user's code may have changed it."""

    def __init__(
        self,
        settings: Settings,
        executor: Executor,
        budget: Budget,
        local_ranks: int,
        optimizers: Callable[[], Sequence[Optimizer]],
    ) -> None:
        self._settings, self._executor, self._budget = settings, executor, budget
        self._local_ranks, self._optimizers = local_ranks, optimizers
        self._widened: set[Tensor] = set()  # Planned with 16-bit gradients, which were then read or added to.

    def layout(self, job: Job) -> Layout:
        return split_model(job.model, self._settings.no_split_module_classes, self._settings.device_map)

    def signature(self, job: Job, layout: Layout) -> object:
        """Sum up what a plan depends on and the user's code may change between batches."""
        sizes = [len(group["params"]) for optimizer in self._optimizers() for group in optimizer.param_groups]
        groups = self._executor.groups
        with internal():
            params = (each for each in layout.tensors.values() if isinstance(each, nn.Parameter))
            trainable = [(param.requires_grad, type(param) is nn.UninitializedParameter) for param in params]
        changed = [group.gradients.is_wider_than_planned or not group.is_regular for group in groups]
        return sizes, trainable, any(changed), len(list(job.model.modules())) if groups else 0

    def pose(self, job: Job, size: BatchSize, node: Node | None, earlier: Plan | None) -> tuple[Make, Inputs]:
        """Return the function that makes plans, and what they are for. Blocks keep the devices of an `earlier` one."""
        executor, layout, optimizers = self._executor, self.layout(job), list(self._optimizers())
        devices = [place for place in executor.devices if isinstance(place, int)]
        streamed = list(filter(is_streamed, optimizers))
        cast = autocast_weights(layout) if job.autocasts else set()
        for group in executor.groups:
            self._widened.update(group.params if group.gradients.is_wider_than_planned else ())
        narrow = {key for key in cast if layout.tensors[key] not in self._widened}
        may_hold = job.compact and executor.placement.uses_guards
        compact = compact_gradients(layout, narrow, optimizers) if may_hold else set()
        costs = count_costs(layout, optimizers, training=job.training, cast=cast, compact=compact, on_cpu=not devices)
        node = node if job.training else None
        costs = costs if node is None else node.assign(layout, costs, optimizers)
        goal = self._goal(layout, costs, size) if executor.placement.uses_guards else None
        self._budget.model = Proportions.of(layout, costs)

        def make(budgets: Sizes, overhead: Sizes, activations: Sizes) -> Plan:
            plan = make_plan(
                layout,
                costs,
                devices=devices,
                budgets=budgets,
                overhead=overhead,
                activations=activations,
                device_map=self._settings.device_map,
                runs_on=earlier.runs_on if earlier else None,
                state_on_disk=self._settings.state_on_disk,
                goal=goal,
            )
            return describe_sharing(plan, self._local_ranks, node, costs, optimizers) if job.training else plan

        return make, Inputs(layout, costs, optimizers, streamed, cast, compact, job.training)

    def _goal(self, layout: Layout, costs: Mapping[str, Cost], size: BatchSize) -> Goal:
        executor, needs = self._executor, self._budget.expected(size)
        saved = sum(each.running + each.saved for each in needs.values())
        may_recompute = not executor.activations.recorder.has_refused
        workload = guess_workload(layout, costs, size.tokens, saved, executor.backwards_per_step, may_recompute)
        return Goal(workload, next(iter(executor.devices.values())).machine, is_measured=bool(needs))

    def close(self) -> None:
        self._widened = set()
