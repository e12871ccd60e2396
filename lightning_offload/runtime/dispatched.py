"""Take over a model that Accelerate has dispatched, as `from_pretrained(device_map=...)` does.

Such a model has empty tensors on the meta device, and hooks that fetch their values for each forward. It can't train.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_offload.compat.accelerate import hook_of


def is_dispatched(model: nn.Module) -> bool:
    return any(hook_of(module) is not None for module in model.modules())


def take_over(model: nn.Module) -> None:
    """Give each empty tensor its values, and remove the hooks. The copies are new tensors, which a mode can spill."""
    from accelerate.hooks import remove_hook_from_module

    for module in model.modules():
        if hook_of(module) is None:
            continue
        for hook in _placing(hook_of(module)):
            if hook.offload:
                _load(module, hook.weights_map, hook.place_submodules)
            hook.offload = False  # Or it would empty the tensors again as it is removed.
        remove_hook_from_module(module)
        # Accelerate leaves the bound method on the instance, where it would hide a later change to the class.
        if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
            del module.forward
    for module in model.modules():
        vars(module).pop("hf_device_map", None)
        _tie_again(module)


def _placing(hook: Any) -> Iterator[Any]:
    """Yield the hooks that place weights. One hook may hold several."""
    if hasattr(hook, "weights_map"):
        yield hook
    for inner in getattr(hook, "hooks", ()):
        yield from _placing(inner)


def _load(module: nn.Module, weights: Mapping[str, Tensor], recurse: bool) -> None:
    for name, tensor in (*module.named_parameters(recurse=recurse), *module.named_buffers(recurse=recurse)):
        if tensor.is_meta:
            with torch.no_grad():
                values = weights[name].to("cpu", tensor.dtype, copy=True)
            if isinstance(tensor, nn.Parameter):
                values = nn.Parameter(values, tensor.requires_grad)
            vars(values).update(vars(tensor))
            # The object stays, and so do its ties and whoever holds it.
            torch.utils.swap_tensors(tensor, values)


def _tie_again(model: nn.Module) -> None:
    """A forward under Accelerate's hooks unties the weights of a transformers model."""
    for name, source in getattr(model, "all_tied_weights_keys", {}).items():
        owner, _, attribute = name.rpartition(".")
        with suppress(AttributeError):  # An adapter has taken the layer's place.
            own, tied = model.get_parameter(name), model.get_parameter(source)
            if own is not tied and own.device == tied.device and torch.equal(own, tied):
                setattr(model.get_submodule(owner), attribute, tied)
