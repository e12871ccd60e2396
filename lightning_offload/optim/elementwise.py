"""Run the user's optimizer on a part of its parameters, through a twin that shares nothing mutable with it."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

# Each element's update depends on that element's weight, gradient and state alone, so a tensor may be cut anywhere.
_ELEMENTWISE = {
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.Adamax,
    optim.AdamW,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
}


def is_elementwise(optimizer: Optimizer) -> bool:
    """Tell whether the step is exactly that of a known class. A subclass or a patch may have changed anything."""
    if type(optimizer) not in _ELEMENTWISE or any(group.get("differentiable") for group in optimizer.param_groups):
        return False
    step: Any = type(optimizer).step
    while step is not None:
        # A wrapper takes over a function's name, but not its globals.
        if not getattr(step, "__globals__", {}).get("__name__", "").startswith("torch.optim."):
            return False
        step = getattr(step, "__wrapped__", None)
    return True


def makes_state(optimizer: Optimizer, group: Mapping[str, Any]) -> bool:
    return type(optimizer) is not optim.SGD or group["momentum"] != 0


def host_options(group: Mapping[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """Freeze a group's settings, which a scheduler changes next, and pick the best kernel for one CPU tensor."""
    options = {name: _snapshot(value) for name, value in group.items() if name != "params"}
    options |= {"foreach": False, "capturable": False}
    # In 16 bits the fused kernels round differently from the others, so there the user's choice stands.
    # So it does in 64, where they count their steps in another dtype.
    if "fused" in group and group["fused"] is None and dtype == torch.float32:
        options["fused"] = True
    return options


def _snapshot(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.item()
    return tuple(map(_snapshot, value)) if isinstance(value, list | tuple) else value


def step_twin(optimizer: Optimizer, groups: list[dict[str, Any]], state: dict[Tensor, Any]) -> None:
    """Step these parameter groups as `optimizer` would, but without its hooks. New state appears in `state`."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), state=state, param_groups=groups)
    # A stock GradScaler hands these to a fused optimizer. They are dealt with before any twin steps.
    for name in ("grad_scale", "found_inf"):
        vars(twin).pop(name, None)
    with torch.no_grad():
        inspect.unwrap(type(optimizer).step)(twin)
