"""The autograd nodes of deferred logits. A gradient reaches them only when the shortcut is not taken."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_offload.activations.head.recipe import ALL_CLASSES, Layer, Recipe, as_written


class Product(torch.autograd.Function):
    """The output layer, whose result `make` gives without computing it."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Tensor], *layer: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*layer)
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        layer = Layer(*ctx.saved_tensors)
        _, for_input, for_weight, for_bias = ctx.needs_input_grad
        with as_written(grad.device):
            grad = grad.reshape(len(layer.input), -1)
            return (
                None,
                grad @ layer.weight_of(ALL_CLASSES) if for_input else None,
                grad.T @ layer.input if for_weight else None,
                grad.sum(0) if for_bias else None,
            )


class Anchor(torch.autograd.Function):
    """Zeros that take no memory, and pass their gradient to the logits.

    A node that holds these doesn't keep the weight alive, as it would by holding the logits. Adding them to
    recomputed values puts those in the logits' place in the graph, which a second derivative needs.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return torch.zeros((), dtype=logits.dtype, device=logits.device).expand(logits.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return grad


class Tanh(torch.autograd.Function):
    """The soft cap's tanh. Torch's own node would save its result, which is as large as the logits."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Tensor], recipe: Recipe, anchor: Tensor, *layer: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*layer)
        ctx.recipe, ctx.anchor = recipe, anchor
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is not None:
            layer = Layer(*ctx.saved_tensors)
            with as_written(grad.device):
                grad = torch.ops.aten.tanh_backward(grad, (ctx.recipe.values(layer) + ctx.anchor).tanh_())
        return None, None, grad, None, None, None
