"""Put a trace, the budgets and a machine's speeds together into a forecast."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_offload.planning import tuning
from lightning_offload.planning.activations import Estimate, TraceError, estimate
from lightning_offload.planning.blocks import Layout
from lightning_offload.planning.budgets import enough_for
from lightning_offload.planning.choosing import Goal
from lightning_offload.planning.costs import Cost, tensor_bytes
from lightning_offload.planning.forecast import AMPLE, Make, Problem, Sizes
from lightning_offload.planning.guessing import count_tokens, guess_workload
from lightning_offload.planning.machine import MACHINES, Machine, cores, measure_machine, nominal_cpu, nominal_machine
from lightning_offload.planning.recipes import is_vocabulary, update_work
from lightning_offload.planning.report import Forecast
from lightning_offload.planning.sizes import MIB, BudgetError, Place, format_size
from lightning_offload.planning.timing import Workload, step_time
from lightning_offload.planning.work import Work

# An assumption: what the driver, its context and the libraries' workspaces take on a device.
CONTEXT = 768 * MIB


class Run(NamedTuple):
    """What is to be trained, and how."""

    layout: Layout
    costs: Mapping[str, Cost]
    optimizers: Sequence[Optimizer]
    devices: Sequence[int]
    autocast: torch.dtype | None
    packed: set[str]  # The keys of the weights that only count as quantized.
    accumulate: int
    opaque: frozenset[str] = frozenset()  # The packed weights whose blocks can't be replayed.


def machine_budgets(memory: int, devices: Sequence[int], given: Sizes) -> Sizes:
    """A named machine has all of its devices' memory, and no limit on RAM."""
    for device in devices:
        if given.get(device, 0) > memory:
            raise ValueError(
                f"max_memory[{device}] is {format_size(given[device])}, but that machine's device has "
                f"{format_size(memory)}. Lower it, or leave it out."
            )
    budgets: Sizes = dict.fromkeys(devices, memory)
    return budgets | given


def process_overhead(model: nn.Module, devices: Sequence[int], measured: bool) -> Sizes:
    """Return what a training process holds whatever its model, taking this one as the example.

    Args:
        measured: Whether the devices' budgets are what is free on them now, beside the context.
    """
    weights = sum(tensor_bytes(each) for each in chain(model.parameters(), model.buffers()) if each.is_cpu)
    memory = psutil.Process().memory_info()
    # Weights that are mapped from a file may not be resident yet.
    process = memory.rss - weights if weights < memory.rss else memory.rss
    overhead: Sizes = dict.fromkeys(devices, 0 if measured else CONTEXT)
    return overhead | {"cpu": process + (tuning.CUDA_WARM_UP if devices else tuning.WARM_UP)}


def trace(run: Run, real: Layout, step: Callable[[], Tensor]) -> Estimate:
    """Trace `step` with the dtypes of `run.layout`, and the integer buffers of `real`, on which models branch."""
    tensors = {key: run.layout.tensors[key] if each.is_floating_point() else each for key, each in real.tensors.items()}
    try:
        batch = estimate(step, replace(real, tensors=tensors), autocast=run.autocast, accelerator=bool(run.devices))
    except TraceError as error:
        remedy = "Check that the model takes this batch, or leave it out and give the size of the activations instead."
        raise TraceError(f"{error} {remedy}") from error.__cause__
    # A quantized weight is unpacked for each use, and no copy of it is kept.
    quantized = _quantized(run)
    casts = {key: size for key, size in batch.casts.items() if key not in quantized}
    refused = {name for key in _opaque(run) for name in run.layout.users[key]}
    return replace(
        batch, casts=casts, inputs={name: size for name, size in batch.inputs.items() if name not in refused}
    )


def _quantized(run: Run) -> set[str]:
    return run.packed | {key for key, each in run.layout.tensors.items() if hasattr(each, "__tensor_flatten__")}


def _opaque(run: Run) -> frozenset[str]:
    return run.opaque | {key for key, each in run.layout.tensors.items() if type(each).__name__ == "NF4Tensor"}


def predict(
    run: Run,
    batch: Estimate,
    inputs: Sequence[Tensor],
    make: Make,
    budgets: Sizes,
    base: Sizes,
    machine: Machine | None,
    folder: Path,
) -> Forecast:
    """Return the forecast for a traced batch, or raise `BudgetError` with the largest batch that fits."""
    budgets = budgets | {"cpu": budgets.get("cpu", AMPLE)}
    runs_on: Mapping[str, Place] = dict.fromkeys((block.name for block in run.layout.blocks), "cpu")
    if len(run.devices) > 1:
        runs_on = make(budgets, base, {}, None).runs_on
    elif run.devices:
        runs_on = dict.fromkeys(runs_on, run.devices[0])
    unpacked = max((2 * run.layout.tensors[key].numel() for key in _quantized(run)), default=0)
    base = {place: size + (unpacked if place in runs_on.values() else 0) for place, size in base.items()}
    base = {place: size for place, size in base.items() if place in budgets and place != "disk"}
    stepped = [cost.weight for cost in run.costs.values() if cost.state]
    goal = _goal(run, batch, count_tokens(inputs), machine or _nominal(run.devices, budgets))
    problem = Problem(make, goal, budgets, base, runs_on, batch, run.layout.users, stepped, _head_weight(run, batch))
    samples = next((len(each) for each in inputs if each.ndim), 1)
    try:
        fitted = problem.fit()
    except BudgetError as error:
        largest = problem.largest_batch(samples)
        verdict = f"The largest batch that fits is {largest}." if largest else "No smaller batch fits either."
        raise BudgetError(f"{error} {verdict}", error.place, error.smallest) from None
    ram = problem.ram_without_disk()
    if budgets["cpu"] == AMPLE:  # Show the RAM that is needed.
        fitted = replace(
            problem, budgets=budgets | {"cpu": max(ram or 0, enough_for("cpu", fitted.peaks["cpu"]))}
        ).fit()

    plan = fitted.plan
    if machine is None and (device := _own_device(run.devices)) is not None:
        machine = measure_machine(device, folder if plan.resident["disk"] or fitted.to_disk else None)
    workload = _workload(run, batch)
    workload = replace(
        workload, recompute=fitted.recompute, activations_to_host=fitted.to_host, activations_to_disk=fitted.to_disk
    )
    # The bytes that move are the same on any machine.
    time = step_time(plan, workload, machine or MACHINES["4090"])
    plan = replace(plan, traffic=time.traffic)
    return Forecast(
        **{each.name: getattr(plan, each.name) for each in fields(plan)},
        batch_size=samples,
        estimate=batch,
        process=base,
        peaks=fitted.peaks,
        largest_batch=max(samples, problem.largest_batch(samples)),
        recomputed=fitted.recomputed,
        logits_in_chunks=fitted.chunked,
        offloaded_activations=max(fitted.to_host, fitted.to_disk),
        ram_without_disk=ram,
        machine=machine.name if machine else None,
        time=time if machine else None,
    )


def _goal(run: Run, batch: Estimate, tokens: int, machine: Machine) -> Goal:
    """A run has no trace and no clock. So choose by its guess of the work, as it will, and time by the trace."""
    saved, may_recompute = sum(batch.saved.values()), bool(batch.inputs) and not _opaque(run)
    workload = guess_workload(run.layout, run.costs, tokens, saved, run.accumulate, may_recompute)
    return Goal(workload, machine, is_measured=True)


def _nominal(devices: Sequence[int], budgets: Sizes) -> Machine:
    if not devices:
        return nominal_cpu(torch.get_num_threads())
    is_here = _own_device(devices) is not None
    return nominal_machine(
        torch.accelerator.get_memory_info(devices[0])[1] if is_here else budgets[devices[0]], cores()
    )


def _head_weight(run: Run, batch: Estimate) -> int | None:
    for block in run.layout.blocks:
        for _, attr, key in block.members if block.name == batch.head else ():
            if attr == "weight" and is_vocabulary(weight := run.layout.tensors[key]):
                return weight.numel() * (run.autocast or weight.dtype).itemsize
    return None


def _own_device(devices: Sequence[int]) -> torch.device | None:
    if not devices:
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or max(devices) >= torch.accelerator.device_count():
        return None
    return torch.device(accelerator.type, devices[0])


def _workload(run: Run, batch: Estimate) -> Workload:
    quantized, tensors = _quantized(run), run.layout.tensors
    unpacking = Work(traffic=sum(run.costs[key].weight + 2 * tensors[key].numel() for key in quantized))
    trains = batch.backward.kernels > 0
    return Workload(
        run.costs,
        forward=sum(batch.forward.values(), unpacking),
        backward=batch.backward + unpacking if trains else Work(),
        update=update_work(run.optimizers),
        accumulate=run.accumulate if trains else 1,
    )
