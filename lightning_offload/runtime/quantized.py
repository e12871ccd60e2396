"""Frozen quantized weights, as the plain tensors that they consist of.

Note [Parts]
A weight of torchao is a wrapper around its packed values and scales, and one of bitsandbytes has its scales in
attributes. These tensors are its parts. They join parameter groups like any frozen weight, so they are guarded,
budgeted and prefetched alike. On a device, a forward gets a weight of the library's class around their stand-ins.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_offload.compat import bitsandbytes
from lightning_offload.compat import torch as compat
from lightning_offload.runtime import guards
from lightning_offload.shadow import shadow
from lightning_offload.storage.tensors import CPU, Geometry, has_storage

Convert = Callable[[Tensor], Any]


class Wrapped(NamedTuple):
    """A wrapper, taken apart. Each part may be replaced by anything from which it can be made again."""

    cls: Any
    inner: dict[str, Any]
    context: Any
    shape: torch.Size
    strides: tuple[int, ...]

    @classmethod
    def of(cls, wrapper: Any, convert: Convert) -> "Wrapped":
        names, context = wrapper.__tensor_flatten__()
        values = ((name, getattr(wrapper, name)) for name in names)
        inner = {name: cls.of(each, convert) if _is_wrapper(each) else convert(each) for name, each in values}
        return cls(type(wrapper), inner, context, wrapper.shape, wrapper.stride())

    def build(self, device: torch.device, convert: Callable[[Any], Tensor] = lambda part: part) -> Tensor:
        """Return a wrapper around parts that are on `device`."""
        inner = {
            name: each.build(device, convert) if type(each) is Wrapped else convert(each)
            for name, each in self.inner.items()
        }
        wrapper = self.cls.__tensor_unflatten__(inner, self.context, self.shape, self.strides)
        if wrapper.device == device:
            return wrapper
        with compat.unmarked():  # NF4 takes its device from the context, and moves by its `__torch_function__`.
            return wrapper.to(device)


def _is_wrapper(tensor: Tensor) -> bool:
    return not guards.is_guarded(tensor) and compat.is_wrapper(tensor)


def parts(tensor: Tensor) -> list[Tensor]:
    """Return the parts of a frozen quantized weight, and none for any other tensor. Call it under `internal()`."""
    found: list[Tensor] = []
    if guards.class_of(tensor) in (Tensor, nn.Parameter) or tensor.requires_grad:
        return found
    if _is_wrapper(tensor):
        Wrapped.of(tensor, found.append)
    elif bitsandbytes.is_packed(tensor):
        found = [tensor, *bitsandbytes.scales_of(tensor)]
    return found if all(isinstance(each, Tensor) and has_storage(each) for each in found) else []


def parts_or_whole(tensor: Tensor) -> list[Tensor]:
    return parts(tensor) or [tensor]


def follow_parts(weight: Tensor) -> None:
    """Put a wrapper on the device to which its parts have moved. They stay the same objects."""
    if _is_wrapper(weight) and (found := parts(weight)) and weight.device != found[0].device:
        moved, attributes = Wrapped.of(weight, lambda part: part).build(found[0].device), vars(weight)
        torch.utils.swap_tensors(weight, moved)
        weight.__dict__ = attributes | vars(weight)


def copy_of(weight: Tensor, device: torch.device, convert: Convert) -> Tensor:
    """Return a weight of the same class whose parts are the converted ones. Call it under `plain_torch()`."""
    if _is_wrapper(weight):
        copy = Wrapped.of(weight, convert).build(device)
        copy.__dict__ = vars(weight) | vars(copy)
        return copy
    values = convert(weight)
    copy = Geometry.of(values).over(values.untyped_storage())
    copy.__dict__ = vars(weight) | bitsandbytes.attributes_with(weight, convert)
    copy.__class__ = guards.class_of(weight)
    return copy


@contextmanager
def computing_with(layer: nn.Module, name: str, copy: Tensor) -> Iterator[None]:
    """Hide a layer's quantized weight behind a copy."""
    with ExitStack() as stack:
        with compat.internal():
            attributes = bitsandbytes.layer_attributes(layer, copy) if name == "weight" else {}
        for each in (attributes | {name: copy}).items():
            stack.enter_context(shadow(layer, *each))
        yield


@contextmanager
def unregistered(model: nn.Module) -> Iterator[None]:
    """Hide the wrappers from `Module._apply`, which gives them new parts even if it has nothing to change."""
    with ExitStack() as stack:
        for registry in map(compat.parameters_of, model.modules()):
            for name, weight in list(registry.items()):
                if weight is not None and _is_wrapper(weight):
                    stack.callback(registry.__setitem__, name, weight)
                    registry[name] = None
        yield


def pack(model: nn.Module, device: torch.device, within_budget: Callable[[], AbstractContextManager[None]]) -> None:
    """Do to the weights of bitsandbytes what `model.to(device)` would, one at a time, and leave them on the host."""
    with compat.internal():
        waiting: list[Any] = list(filter(bitsandbytes.packs_when_moved, model.parameters()))
    with within_budget() if waiting else nullcontext():
        for weight in waiting:
            weight.to(device)
            for part in parts(weight):
                part.data = part.data.to(CPU)
            if hasattr(weight, "CB"):
                weight.CB = weight.data
