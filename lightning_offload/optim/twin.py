"""Run the user's optimizer on a part of its parameters, through a twin that shares nothing mutable with it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from lightning_offload.planning.optimizers import Traits, run_twin, twin_of


def makes_state(optimizer: Optimizer, group: Mapping[str, Any]) -> bool:
    return not isinstance(optimizer, optim.SGD) or group["momentum"] != 0


def frozen_options(group: Mapping[str, Any], dtype: torch.dtype, traits: Traits) -> dict[str, Any]:
    """Freeze a group's settings, which a scheduler changes next, and pick the best kernel for one tensor."""
    options = {name: _snapshot(value, traits.is_torchs) for name, value in group.items() if name != "params"}
    if traits.is_torchs:
        options |= {"foreach": False, "capturable": False}
        # In 16 bits the fused kernels round differently from the others, so there the user's choice stands.
        # So it does in 64, where they count their steps in another dtype.
        if "fused" in group and group["fused"] is None and dtype == torch.float32:
            options["fused"] = True
    return options


def _snapshot(value: Any, as_number: bool) -> Any:
    if isinstance(value, Tensor):
        return value.item() if as_number else value.clone()
    return tuple(_snapshot(each, as_number) for each in value) if isinstance(value, list | tuple) else value


def is_fused_adam(optimizer: Optimizer, options: Mapping[str, Any]) -> bool:
    """Tell whether the kernel can scale the gradient as it reads it, and otherwise leaves it as it is."""
    return type(optimizer) in (optim.Adam, optim.AdamW) and bool(options.get("fused"))


def step_twin(
    optimizer: Optimizer, groups: list[dict[str, Any]], state: dict[Tensor, Any], grad_scale: Tensor | None = None
) -> None:
    """Step these parameter groups as `optimizer` would, but without its hooks. New state appears in `state`.

    Fused Adam divides the gradients by `grad_scale`, in place.
    """
    twin = twin_of(optimizer, groups, state)
    # A stock GradScaler hands these to a fused optimizer. Its own are dealt with before any twin steps.
    for name in ("grad_scale", "found_inf"):
        vars(twin).pop(name, None)
    if grad_scale is not None:
        vars(twin).update(grad_scale=grad_scale)
    run_twin(twin)
