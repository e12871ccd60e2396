"""Have the cost model choose what the room is used for: whole tensors, copies of others, or activations."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from lightning_offload.planning.copies import Choice
from lightning_offload.planning.machine import Machine
from lightning_offload.planning.result import Plan
from lightning_offload.planning.sizes import Place
from lightning_offload.planning.timing import Workload, step_time

# Returns the plan for a choice and the share of the activations that comes first, or None if that doesn't fit.
Attempt = Callable[[Choice, float], Plan | None]

# The shares of cached weights and of summed gradients.
_FOR_ONE_BATCH = ((0, 0), (0.25, 0), (0.5, 0), (1, 0))
_FOR_SEVERAL = ((0, 0), (0.5, 0), (1, 0), (1, 0.5), (1, 1), (0.5, 1), (0, 1))
# Even if every block is recomputed, their inputs have to be kept.
_KEPT = (1, 0.5, 0.125)
_OFFLOADED = (0, 0.125, 0.25, 0.5, 0.75, 1)
# Overlap is never perfect, so of two plans that take equally long, the one that works less is better.
_SECONDS_PER_BUSY_SECOND = 0.03


class Goal(NamedTuple):
    """What a plan should be fastest for. The workload's `recompute` is that of all blocks, or empty if none can be."""

    workload: Workload
    machine: Machine
    #: Whether the activations that a plan is asked to set aside are known, and so may give way.
    is_measured: bool = False


def fastest(plain: Plan, attempt: Attempt, goal: Goal, wish: Mapping[Place, int], may_copy: bool) -> Plan:
    """Return the best of `plain` and some other plans. Without `may_copy`, a device holds only what is mapped to it."""
    computes = set(plain.runs_on.values())
    wanted = goal.is_measured * sum(wish.get(place, 0) for place in computes)

    def missing(plan: Plan) -> int:
        return max(0, wanted - sum(plan.activations[place] for place in computes))

    def seconds(plan: Plan) -> float:
        time = step_time(plan, workload_under(plan, goal.workload, missing(plan), wanted), goal.machine)
        return time.seconds + _SECONDS_PER_BUSY_SECOND * sum(time.busy.values())

    def best(plans: Iterable[Plan | None]) -> Plan:
        return min(filter(None, plans), key=seconds)

    plan = plain
    if plain.offloads and "cpu" not in computes:
        shares = (_FOR_SEVERAL if goal.workload.accumulate > 1 else _FOR_ONE_BATCH) if may_copy else ((0, 0),)
        narrow = any(cost.narrow for cost in goal.workload.costs.values())
        if narrow:  # It costs RAM, which only matters where that is short.
            other = best([plain, *(attempt(Choice(True, *each), 1) for each in dict.fromkeys([shares[0], shares[-1]]))])
            plan, narrow = other, other is not plain
        if may_copy:
            kept = _KEPT if wanted else _KEPT[:1]
            plan = best([plan, *(attempt(Choice(narrow, *each), share) for each in shares for share in kept)])
    # Activations go to the disk by choice only in a run that needs one anyway.
    room = missing(plan) * (plan.resident["disk"] > 0) if "cpu" in computes else plan.left("cpu")
    if missing(plan) and goal.workload.recompute.kernels:
        plan = best(replace(plan, offloaded=share) for share in _OFFLOADED if share * missing(plan) <= room)
    return plan


def workload_under(plan: Plan, workload: Workload, missing: int, wanted: int) -> Workload:
    """Say what becomes of the `missing` bytes of activations, out of `wanted`, that a plan has no room for."""
    share = plan.offloaded if workload.recompute.kernels else 1
    leaving = int(share * missing)
    to_host = 0 if "cpu" in plan.runs_on.values() else leaving
    return replace(
        workload,
        recompute=workload.recompute * ((missing - leaving) / max(wanted, 1)),
        activations_to_host=to_host,
        activations_to_disk=max(0, leaving - plan.left("cpu")) if to_host else leaving,
    )
