"""`F.cross_entropy` on deferred logits: which calls it takes, and the arithmetic that is one number a token."""

from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_offload.activations.head.chunks import LogProbabilities, Softmax
from lightning_offload.activations.head.family import Family
from lightning_offload.activations.head.recipe import Layer, Recipe, as_written, is_constant
from lightning_offload.compat.torch import no_torch_dispatch


@cache
def _stock_dtypes(device: torch.device, dtype: torch.dtype, autocast: bool) -> tuple[torch.dtype, torch.dtype]:
    """Find the dtypes of stock's log-probabilities and loss. The CPU's autocast upcasts before the softmax, CUDA's
    after it, and the first tensor that is saved is the softmax's result.
    """
    saved: list[torch.dtype] = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.dtype), lambda packed: packed)
    with no_torch_dispatch(), torch.inference_mode(False), torch.enable_grad(), hooks:
        logits = torch.zeros(1, 2, dtype=dtype, device=device, requires_grad=True)
        loss = F.cross_entropy(logits, torch.zeros(1, dtype=torch.long, device=device))
    return saved[0], loss.dtype


@dataclass
class CrossEntropy:
    """A call of `F.cross_entropy`, with the same parameters."""

    input: Tensor
    target: Tensor
    weight: Tensor | None = None
    size_average: bool | None = None
    ignore_index: int = -100
    reduce: bool | None = None
    reduction: str = "mean"
    label_smoothing: float = 0.0

    def is_recognised(self, recipe: Recipe) -> bool:
        """Calls that stock refuses are not, so that the error is stock's too."""
        logits, target, weight = self.input, self.target, self.weight
        if weight is not None:
            if not is_constant(weight) or (weight.shape, weight.device) != (logits.shape[1:2], logits.device):
                return False
            upcast = torch.is_autocast_enabled(logits.device.type) and weight.is_floating_point()
            if weight.dtype != logits.dtype and not (upcast and torch.float64 not in (weight.dtype, logits.dtype)):
                return False
        return (
            recipe.class_dim == 1
            and is_constant(target)
            and (target.dtype, target.device) == (torch.long, logits.device)
            and target.shape == recipe.rows.squeeze(1).shape
            and (self.size_average, self.reduce) == (None, None)
            and self.reduction in ("none", "sum", "mean")
            and type(self.ignore_index) is int
            and type(self.label_smoothing) in (int, float)
            and 0 <= self.label_smoothing <= 1
        )

    def in_chunks(self, family: Family, recipe: Recipe, layer: Layer, anchor: Tensor) -> Tensor:
        device, classes, smoothing = anchor.device, len(layer.weight), self.label_smoothing
        dtypes = _stock_dtypes(device, anchor.dtype, torch.is_autocast_enabled(device.type))
        softmax = Softmax(family, recipe, *dtypes, smoothed=smoothing > 0)
        with as_written(device), torch.set_grad_enabled(torch.is_grad_enabled() and anchor.requires_grad):
            ignored = self.target.flatten() == self.ignore_index
            target = self.target.flatten().masked_fill(ignored, 0)
            weights = torch.ones(classes, dtype=softmax.sum_dtype, device=device)
            if self.weight is not None:
                weights.copy_(self.weight)
            # This also refuses a target that is no class, without the host having to look.
            target_weights = weights.index_select(0, target).masked_fill_(ignored, 0)
            picked, total = LogProbabilities.apply(softmax, target[:, None], weights, anchor, *layer)
            if self.weight is None:
                loss = F.nll_loss(picked, ignored.long(), ignore_index=1, reduction=self.reduction)
            else:
                loss = self._reduce(-picked.flatten() * target_weights, ignored, target_weights).to(picked.dtype)
            if smoothing:
                spread = self._reduce(-total.flatten(), ignored, target_weights).to(picked.dtype)
                loss = (1 - smoothing) * loss + spread * (smoothing / classes)
            return loss.view(self.target.shape) if self.reduction == "none" else loss

    def _reduce(self, losses: Tensor, ignored: Tensor, target_weights: Tensor) -> Tensor:
        losses = losses.to(target_weights.dtype).masked_fill(ignored, 0)
        if self.reduction == "none":
            return losses
        return losses.sum() if self.reduction == "sum" else losses.sum() / target_weights.sum()
