"""Defer an output layer's logits when they would take too much of a budget: see Note [Deferred logits]."""

import functools
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_offload.activations.head import deferred_linear
from lightning_offload.activations.policy import outer_hooks
from lightning_offload.compat import torch as compat
from lightning_offload.runtime import guards
from lightning_offload.runtime.budget import BYTES_PER_LOGIT
from lightning_offload.runtime.stand_ins import origin_of
from lightning_offload.storage.meter import Meter
from lightning_offload.storage.tensors import has_storage


class DeferLargeLogits(TorchFunctionMode):
    """On only during batches that are large enough."""

    def __init__(self, classes: int, limit: int, chunk_bytes: int, meter: Meter) -> None:
        super().__init__()
        self._classes, self._limit = classes, limit

        def notify(chunked: bool) -> None:
            meter.shortcuts["chunked_logits"] += chunked

        @functools.wraps(F.linear)  # The guards know it by that name, and give it a stand-in.
        def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            hooks = compat.top_saved_tensor_hooks()
            context = functools.partial(torch.autograd.graph.saved_tensors_hooks, *hooks) if hooks else nullcontext
            return deferred_linear(
                input, _private(weight), bias, chunk_bytes=chunk_bytes, notify=notify, context=context
            )

        self._linear = linear

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear or kwargs or torch.compiler.is_compiling() or not self._is_large(*args):
            return func(*args, **kwargs) if kwargs else func(*args)
        return guards.call("linear", self._linear, args, {})

    def _is_large(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
        if weight.shape[:-1] != (self._classes,) or not input.numel():
            return False
        # A checkpoint or a tape would have to see the same operators again.
        plain = not (compat.in_dispatch_mode() or compat.is_traced() or outer_hooks())
        with compat.internal():
            plain = plain and has_storage(input) and has_storage(weight)
        return plain and BYTES_PER_LOGIT * self._classes * (input.numel() // input.shape[-1]) > self._limit


def _private(weight: Tensor) -> Tensor:
    """Return the weight as the product would use it, in a copy that no later write can reach."""
    with compat.internal():
        origin, kind = origin_of(weight.untyped_storage()), weight.device.type
    if origin is not None and origin.dtype is not None:
        return weight
    autocasts = torch.is_autocast_enabled(kind) and weight.dtype != torch.float64
    return weight.to(torch.get_autocast_dtype(kind) if autocasts else weight.dtype, copy=True)
