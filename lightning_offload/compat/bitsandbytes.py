"""Where bitsandbytes keeps the tensors of a quantized weight. The package is never imported.

Its weights are parameters with the packed values. Their scales are in plain attributes, which torch knows nothing of.
"""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor, nn

from lightning_offload.compat.torch import custom_function_of


@cache
def _class_name(cls: Any) -> str | None:
    return next((base.__name__ for base in cls.__mro__ if base.__module__.startswith("bitsandbytes.")), None)


def is_state(value: Any) -> bool:
    """Tell whether a layer's attribute is one that holds scales, or an alias of the weight."""
    return _class_name(value.__class__) in ("QuantState", "MatmulLtState")


def is_packed(weight: Any) -> bool:
    kind = _class_name(weight.__class__)
    if kind == "Params4bit":
        return weight.quant_state is not None
    return kind == "Int8Params" and not weight.has_fp16_weights and not weight.is_floating_point()


def packs_when_moved(weight: Any) -> bool:
    """Tell whether the next `weight.to(device)` quantizes it, in place."""
    kind = _class_name(weight.__class__)
    if kind == "Params4bit":
        return not weight.bnb_quantized and not weight.is_meta
    return kind == "Int8Params" and not weight.has_fp16_weights and weight.is_floating_point() and weight.is_cpu


def has_own_forward(layer: nn.Module) -> bool:
    """Tell whether calling a layer runs the code of bitsandbytes and nothing else."""
    return type(layer).forward.__module__.startswith("bitsandbytes.") and "forward" not in vars(layer)


def is_own_node(node: Any) -> bool:
    return getattr(custom_function_of(node), "__module__", "").startswith("bitsandbytes.")


def scales_of(weight: Any) -> list[Tensor]:
    """Return the tensors that a packed weight needs besides itself."""
    found: list[Tensor] = []
    attributes_with(weight, found.append)
    return found


def attributes_with(weight: Any, convert: Callable[[Tensor], Any]) -> dict[str, Any]:
    """Return the attributes of a packed weight that hold its scales, with each tensor converted."""
    if _class_name(weight.__class__) == "Params4bit":
        return {"quant_state": _converted(weight.quant_state, convert)}
    return {"CB": None, "SCB": None if weight.SCB is None else convert(weight.SCB)}


def _converted(state: Any, convert: Callable[[Tensor], Any]) -> Any:
    twin = copy.copy(state)
    for name, value in vars(state).items():
        if isinstance(value, Tensor):
            setattr(twin, name, convert(value))
        elif type(value) is type(state):  # The scales are quantized too.
            setattr(twin, name, _converted(value, convert))
    return twin


def _is_int8_linear(layer: Any) -> bool:
    return _class_name(layer.__class__) == "Linear8bitLt" and is_packed(layer.weight)


def layer_attributes(layer: Any, weight: Any) -> dict[str, Any]:
    """Return the attributes by which a layer would compute with `weight`, a copy of its own."""
    if not _is_int8_linear(layer):
        return {}
    state = copy.copy(layer.state)
    state.CB, state.SCB = weight.data, weight.SCB
    return {"state": state}


def drop_alias(layer: Any) -> None:
    """An int8 layer computes with an alias of its weight, which would stay behind when that moves.

    Give it the weight itself, where its first forward would put the alias.
    """
    if _is_int8_linear(layer):
        weight, state = layer.weight, layer.state
        if weight.CB is not None:
            state.SCB = weight.SCB
        state.CB, weight.CB, weight.SCB = weight, None, state.SCB


def restore_alias(layer: Any) -> None:
    if _is_int8_linear(layer) and layer.state.CB is layer.weight:
        layer.state.CB = layer.weight.data
