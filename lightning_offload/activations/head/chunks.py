"""The part of cross-entropy that is as large as the logits, a range of classes at a time.

Chunks are ranges of classes, not of tokens, so that each row of the weight's gradient comes from one matmul, as in
stock. Only the input's gradient, which is far smaller, is summed over chunks. Forward and backward use the same
chunks: a kernel chosen for another shape may round a logit the other way, and the softmax wouldn't sum to one.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_offload.activations.head.family import Family
from lightning_offload.activations.head.recipe import Layer, Recipe, as_written

# Matmuls reach their speed on multiples of this.
_ALIGNMENT = 64


@dataclass(frozen=True)
class Softmax:
    """What is to be computed, apart from the tensors."""

    family: Family
    recipe: Recipe
    dtype: torch.dtype  # To which stock rounds the log-probabilities.
    loss_dtype: torch.dtype
    smoothed: bool

    @property
    def sum_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def chunks(self, layer: Layer) -> list[slice]:
        (rows, features), steps = layer.input.shape, self.recipe.steps
        itemsize = max(self.sum_dtype.itemsize, layer.input.itemsize, *(step.dtype.itemsize for step in steps))
        # At most three matrices are being worked on, beside each tanh's result, and the weight's cast and gradient.
        matrices = 3 + sum(step.operator is torch.tanh for step in steps)
        width = self.family.chunk_bytes // (rows * matrices * itemsize + 2 * features * layer.input.itemsize)
        width = max(1, width if width < _ALIGNMENT else width - width % _ALIGNMENT)
        classes = len(layer.weight)
        return [slice(start, min(start + width, classes)) for start in range(0, classes, width)]

    def rounded(self, values: Tensor) -> Tensor:
        return values.to(self.dtype).to(self.sum_dtype)


class Rows(NamedTuple):
    """Columns with an entry for each position. A log-probability is `logit - peak - log_sum`."""

    target: Tensor
    peak: Tensor
    log_sum: Tensor


def _locate(target: Tensor, classes: slice) -> tuple[Tensor, Tensor]:
    """Give each target's column in a chunk, and whether it is in that chunk at all."""
    column = target - classes.start
    clamped = column.clamp(0, classes.stop - classes.start - 1)
    return clamped, clamped == column


def _forward(softmax: Softmax, layer: Layer, target: Tensor, weights: Tensor) -> tuple[Rows, Tensor, Tensor]:
    # A finite start keeps NaN out of a chunk whose classes are all masked with -inf.
    peak = torch.full_like(target, torch.finfo(softmax.sum_dtype).min, dtype=softmax.sum_dtype)
    exp_sum, picked, total = (torch.zeros_like(peak) for _ in range(3))
    for classes in softmax.chunks(layer):
        logits = softmax.rounded(softmax.recipe.chunk(layer, classes))
        column, inside = _locate(target, classes)
        picked = torch.where(inside, logits.gather(1, column), picked)
        if softmax.smoothed:
            total += (logits * weights[classes]).sum(1, keepdim=True)
        previous, peak = peak, torch.maximum(peak, logits.amax(1, keepdim=True))
        exp_sum = exp_sum * (previous - peak).exp() + logits.sub_(peak).exp_().sum(1, keepdim=True)
        del logits
    log_sum = exp_sum.log()
    total = total - (peak + log_sum) * weights.sum()
    return Rows(target, peak, log_sum), softmax.rounded(picked - peak - log_sum), total


class _Backward:
    def __init__(self, softmax: Softmax, rows: Rows, weights: Tensor, of_picked: Tensor, of_total: Tensor) -> None:
        self.softmax, self.rows, self.weights = softmax, rows, weights
        self.of_picked, self.of_total = softmax.rounded(of_picked), softmax.rounded(of_total)
        self.row_sum = self.of_picked + self.of_total * weights.sum()

    def of_logits(self, logits: Tensor, classes: slice) -> Tensor:
        """Turn a chunk of the logits, which may be overwritten, into its gradient."""
        softmax, rows, dtype = self.softmax, self.rows, logits.dtype
        grad = softmax.rounded(softmax.rounded(logits).sub_(rows.peak).sub_(rows.log_sum))
        grad.exp_().mul_(-self.row_sum)
        if softmax.smoothed:
            grad.addcmul_(self.of_total, self.weights[classes])
        column, inside = _locate(rows.target, classes)
        grad.scatter_(1, column, grad.gather(1, column) + torch.where(inside, self.of_picked, 0))
        return grad.to(softmax.dtype).to(dtype)

    def of_product(self, layer: Layer, classes: slice) -> Tensor:
        recipe = self.softmax.recipe
        tanh_results: list[Tensor] = []
        grad = recipe.chunk(layer, classes, tanh_results)
        grad = self.of_logits(grad.clone() if tanh_results and tanh_results[-1] is grad else grad, classes)
        for step in reversed(recipe.steps):
            grad = step.backward(grad, classes, tanh_results)
        return grad

    def of_layer(self, whole: Layer, needed: tuple[bool, ...]) -> tuple[Tensor | None, ...]:
        layer = self.softmax.recipe.gather(whole)
        dtype = layer.input.dtype
        sum_dtype = torch.promote_types(dtype, torch.float32)
        of_input = torch.zeros_like(layer.input, dtype=sum_dtype) if needed[0] else None
        of_weight = torch.empty_like(layer.weight) if needed[1] else None
        of_bias = layer.input.new_empty(len(layer.weight)) if needed[2] else None
        for classes in self.softmax.chunks(layer):
            grad = self.of_product(layer, classes)
            if of_input is not None and dtype == sum_dtype:
                of_input.addmm_(grad, layer.weight_of(classes))
            elif of_input is not None:
                of_input += grad @ layer.weight_of(classes)
            if of_weight is not None:
                of_weight[classes] = grad.T @ layer.input
            if of_bias is not None:
                of_bias[classes] = grad.sum(0)
            del grad
        if of_input is not None:
            of_input = self.softmax.recipe.scatter(of_input.to(dtype), whole.input)
        return of_input, of_weight, of_bias

    def of_whole_logits(self, layer: Layer, anchor: Tensor) -> Tensor:
        """The plain path, in differentiable operators."""
        softmax, dim = self.softmax, self.softmax.recipe.class_dim
        softmax.family.notify(False)
        logits = (softmax.recipe.values(layer) + anchor).movedim(dim, -1)
        shape = logits.shape
        log_probs = logits.reshape(-1, shape[-1]).log_softmax(1, dtype=softmax.dtype)
        del logits
        grad = log_probs.to(softmax.sum_dtype).exp() * -self.row_sum
        del log_probs
        if softmax.smoothed:
            grad.addcmul_(self.of_total, self.weights)
        grad.scatter_add_(1, self.rows.target, self.of_picked)
        return grad.to(softmax.dtype).to(anchor.dtype).view(shape).movedim(-1, dim)


class LogProbabilities(torch.autograd.Function):
    """For each position, the target's log-probability, and the weighted sum over all classes that smoothing needs."""

    @staticmethod
    def forward(
        ctx: Any, softmax: Softmax, target: Tensor, weights: Tensor, anchor: Tensor, *operands: Any
    ) -> tuple[Tensor, Tensor]:
        with as_written(target.device):
            rows, picked, total = _forward(softmax, softmax.recipe.gather(Layer(*operands)), target, weights)
        ctx.softmax, ctx.anchor = softmax, anchor
        ctx.save_for_backward(*operands, weights, *rows)
        return picked.to(softmax.loss_dtype), total.to(softmax.loss_dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, bias, weights, *rows = ctx.saved_tensors
        layer = Layer(input, weight, bias)
        with as_written(input.device):
            backward = _Backward(ctx.softmax, Rows(*rows), weights, *grads)
            if ctx.softmax.family.gradient_is_private() and not torch.is_grad_enabled():
                return None, None, None, None, *backward.of_layer(layer, ctx.needs_input_grad[4:])
            return None, None, None, backward.of_whole_logits(layer, ctx.anchor), None, None, None
