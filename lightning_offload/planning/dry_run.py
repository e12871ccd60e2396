"""Plan a run without starting it: for a meta-device model, and for devices that this machine doesn't have."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_offload.planning.blocks import Layout, split_model
from lightning_offload.planning.budgets import default_budgets
from lightning_offload.planning.costs import count_costs
from lightning_offload.planning.placement import Plan, make_plan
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
_SHORT_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}


def plan(
    model: nn.Module,
    device_map: object = "auto",
    max_memory: Mapping[Any, Any] | None = None,
    optimizer: Callable[..., Optimizer] | Optimizer | None = torch.optim.AdamW,
    precision: str | int = "32-true",
    no_split_module_classes: Iterable[str | type] | None = None,
    activations: Mapping[Any, Any] | str | int | None = None,
    overhead: Mapping[Any, Any] | None = None,
) -> Plan:
    """Return where the state of `model` would live. The model is not changed, and no memory is allocated for it.

    Args:
        max_memory: Its device numbers are the devices to plan for; without any, this machine's are used.
        optimizer: An optimizer, its class, or a function from parameters to one. None plans inference.
        precision: As the Trainer takes it.
        activations: The memory to set aside for activations: one size for each place that computes, or a dict
            like `max_memory`. A real run measures this.
        overhead: What the process holds apart from the model, as a dict like `max_memory`. A real run measures this.

    Raises:
        BudgetError: If a budget is too small. It names the smallest that works.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"plan() takes a torch.nn.Module, not {model!r}. Build one under `with torch.device('meta')`.")
    budgets = parse_max_memory(max_memory)
    devices = sorted(place for place in budgets if isinstance(place, int))
    if devices:
        budgets = default_budgets([]) | budgets
    else:
        devices = list(range(torch.accelerator.device_count())) if torch.accelerator.is_available() else []
        budgets = default_budgets(devices) | budgets
    if activations is not None and not isinstance(activations, Mapping):
        activations = dict.fromkeys(devices, activations) if devices else {"cpu": activations}

    layout = split_model(model, no_split_module_classes, device_map)
    layout, optimizers = _prepare(layout, optimizer, _dtype(precision))
    return make_plan(
        layout,
        count_costs(layout, optimizers, training=optimizer is not None),
        devices=devices,
        budgets=budgets,
        overhead=parse_max_memory(overhead, "overhead"),
        activations=parse_max_memory(activations, "activations"),
        device_map=device_map,
    )


def _dtype(precision: str | int) -> torch.dtype | None:
    name = str(precision).strip().lower()
    name = _SHORT_PRECISIONS.get(name, name)
    if name not in PRECISIONS:
        raise ValueError(f"precision={precision!r} is unknown. Use one of {', '.join(map(repr, PRECISIONS))}.")
    return PRECISIONS[name]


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
