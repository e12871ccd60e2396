"""Plan a run without starting it: for a meta-device model, and for devices that this machine doesn't have."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_offload.planning import batches
from lightning_offload.planning.blocks import Layout, split_model
from lightning_offload.planning.budgets import default_budgets
from lightning_offload.planning.choosing import Goal
from lightning_offload.planning.costs import autocast_weights, compact_gradients, count_costs
from lightning_offload.planning.forecast import Sizes
from lightning_offload.planning.machine import Machine, named_machine
from lightning_offload.planning.placement import Plan, make_plan
from lightning_offload.planning.prediction import Run, machine_budgets, predict, process_overhead, trace
from lightning_offload.planning.recipes import (
    OPTIMIZERS,
    QUANTIZATIONS,
    canonical,
    is_opaque,
    make_traceable,
    quantized_costs,
)
from lightning_offload.planning.sizes import parse_max_memory

# The dtype to which each of the Trainer's precisions converts a model. The others leave it as it is.
PRECISIONS = {
    "32-true": None,
    "bf16-mixed": None,
    "16-mixed": None,
    "bf16-true": torch.bfloat16,
    "16-true": torch.float16,
    "64-true": torch.float64,
}
_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_SHORT_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}


def plan(
    model: nn.Module,
    device_map: object = "auto",
    max_memory: Mapping[Any, Any] | None = None,
    optimizer: Callable[..., Optimizer] | Optimizer | str | None = torch.optim.AdamW,
    precision: str | int = "32-true",
    no_split_module_classes: Iterable[str | type] | None = None,
    activations: Mapping[Any, Any] | str | int | None = None,
    overhead: Mapping[Any, Any] | None = None,
    *,
    batch_size: int | None = None,
    sequence_length: int | None = None,
    batch: Any = None,
    accumulate_grad_batches: int = 1,
    quantize: str | None = None,
    machine: str | Machine | None = None,
    offload_folder: str | Path | None = None,
) -> Plan:
    """Return where the state of `model` would live. The model is not changed, and no memory is allocated for it.

    Given a batch, it also works out the activations, counts the process itself, and returns a `Forecast`: a plan with
    the peak memory, the largest batch that fits and the time of a step.

    Args:
        max_memory: Its device numbers are the devices to plan for; without any, this machine's are used.
        optimizer: An optimizer, its class, a function from parameters to one, or a name such as "adamw-8bit" or
            "muon", which needs no package. None plans inference.
        precision: As the Trainer takes it.
        activations: The memory to set aside for activations: one size for each place that computes, or a dict
            like `max_memory`. A real run measures this.
        overhead: What the process holds apart from the model, as a dict like `max_memory`. A real run measures this.
        batch_size: With `sequence_length`, describes a batch of tokens for a Hugging Face model. The default is 1.
        batch: An example batch for any model, in place of those two. It may be on the meta device.
        quantize: Count the frozen linear layers as "int8", "nf4", "float8", "bnb-4bit" or "bnb-int8".
        machine: "4090" or "H100", for its speeds and its device. By default this machine is measured.
        offload_folder: Where to measure the disk, if the plan uses one. By default the working directory.

    Raises:
        BudgetError: If a budget is too small. It names the smallest that works.
        ValueError: If the batch can't be traced without running it, or an argument is wrong.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"plan() takes a torch.nn.Module, not {model!r}. Build one under `with torch.device('meta')`.")
    has_batch = _check_batch(batch_size, sequence_length, batch, accumulate_grad_batches, activations)
    if isinstance(optimizer, str):
        optimizer = OPTIMIZERS[canonical("optimizer", optimizer, OPTIMIZERS)]
    quantize = quantize and canonical("quantize", quantize, QUANTIZATIONS)
    name, training = _precision(precision), optimizer is not None
    chosen = machine if machine is None or isinstance(machine, Machine) else named_machine(machine)
    given = parse_max_memory(max_memory)
    devices = sorted(place for place in given if isinstance(place, int))
    if chosen is not None and chosen.device_memory is not None:
        devices = devices or [0]
        budgets = machine_budgets(chosen.device_memory, devices, given)
    elif devices or chosen is not None:
        budgets = default_budgets([]) | given
    else:
        devices = list(range(torch.accelerator.device_count())) if torch.accelerator.is_available() else []
        budgets = default_budgets(devices) | given
    if activations is not None and not isinstance(activations, Mapping):
        activations = dict.fromkeys(devices, activations) if devices else {"cpu": activations}
    held = parse_max_memory(overhead, "overhead")
    if has_batch:  # Before the trace and the measurements add to this process.
        held = process_overhead(model, devices, measured=chosen is None and not given.keys() & set(devices)) | held
        model = batches.twin_of(model)
    packed = make_traceable(model) if has_batch else {}
    opaque = frozenset(packed)

    real = split_model(model, no_split_module_classes, device_map)
    layout, optimizers = _prepare(real, optimizer, PRECISIONS[name])
    # Under autocast the engine keeps offloaded gradients in 16 bits, unless they are added to.
    cast = autocast_weights(layout) if has_batch and name in _AUTOCAST else set()
    compact = compact_gradients(layout, cast, optimizers) if accumulate_grad_batches == 1 else set()
    costs = count_costs(layout, optimizers, training=training, cast=cast, compact=compact, on_cpu=not devices)
    if quantize:
        packed = quantized_costs(layout, costs, quantize, batches.output_layer(model)) | packed
        opaque = frozenset(packed) if is_opaque(quantize) else opaque
    costs |= packed

    def make(budgets: Sizes, overhead: Sizes, activations: Sizes, goal: Goal | None = None) -> Plan:
        return make_plan(
            layout,
            costs,
            devices=devices,
            budgets=budgets,
            overhead=overhead,
            activations=activations,
            device_map=device_map,
            goal=goal,
        )

    if not has_batch:
        return make(budgets, held, parse_max_memory(activations, "activations"))
    if sequence_length is not None:
        batch = batches.token_batch(model, batch_size or 1, sequence_length, training)
    # The CPU has no float16 autocast under Lightning.
    autocast = torch.bfloat16 if name == "16-mixed" and not devices else _AUTOCAST.get(name)
    run = Run(layout, costs, optimizers, devices, autocast, set(packed), accumulate_grad_batches, opaque)
    estimate = trace(run, real, lambda: batches.run_batch(model, batch, training, PRECISIONS[name]))
    folder = Path(offload_folder or ".").expanduser().absolute()
    return predict(run, estimate, batches.tensors_in(batch), make, budgets, held, chosen, folder)


def _check_batch(batch_size: Any, sequence_length: Any, batch: Any, accumulate: Any, activations: Any) -> bool:
    """Tell whether there is a batch to plan for."""
    counts = {"batch_size": batch_size, "sequence_length": sequence_length, "accumulate_grad_batches": accumulate}
    for name, count in counts.items():
        if count is not None and (isinstance(count, bool) or not isinstance(count, int) or count < 1):
            raise ValueError(f"{name}={count!r} is not a count. Give a whole number from 1 up.")
    if batch is not None and (batch_size or sequence_length):
        raise ValueError("An example batch has its own sizes. Leave out batch_size and sequence_length, or the batch.")
    if batch_size and not sequence_length:
        raise ValueError("batch_size needs a sequence_length. For a model that takes no tokens, pass an example batch.")
    has_batch = batch is not None or sequence_length is not None
    if has_batch and activations is not None:
        raise ValueError("The activations follow from the batch. Leave out their size, or the batch.")
    return has_batch


def _precision(precision: str | int) -> str:
    name = str(precision).strip().lower()
    name = _SHORT_PRECISIONS.get(name, name)
    if name not in PRECISIONS:
        raise ValueError(f"precision={precision!r} is unknown. Use one of {', '.join(map(repr, PRECISIONS))}.")
    return name


def _prepare(
    layout: Layout, optimizer: Callable[..., Optimizer] | Optimizer | None, dtype: torch.dtype | None
) -> tuple[Layout, list[Optimizer]]:
    """Return the layout as the run would have it, and its optimizers."""
    if isinstance(optimizer, Optimizer):
        if dtype and any(p.dtype != dtype for group in optimizer.param_groups for p in group["params"]):
            raise ValueError(f"The optimizer's parameters are not {dtype}. Convert the model, or pass the class.")
        return layout, [optimizer]
    if optimizer is not None and not callable(optimizer):
        raise TypeError(f"optimizer={optimizer!r} is not an optimizer. Pass one such as torch.optim.AdamW, or None.")
    # Stand-ins, because some optimizers allocate their state as they are built.
    layout = replace(layout, tensors={key: _stand_in(tensor, dtype) for key, tensor in layout.tensors.items()})
    trainable = [tensor for tensor in layout.tensors.values() if tensor.requires_grad]
    return layout, [optimizer(trainable)] if optimizer is not None and trainable else []


def _stand_in(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_sparse:  # lazy or quantized: only it knows its size
        return tensor
    dtype = dtype if dtype and tensor.is_floating_point() else tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype, device="meta", requires_grad=tensor.requires_grad)
