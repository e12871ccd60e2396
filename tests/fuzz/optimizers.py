"""Optimizers and schedulers that take sizeable steps and don't amplify rounding."""

from functools import partial

import torch
from torch import optim

# An epsilon of the size of the gradients keeps noise in a small one from becoming a full step.
_ADAPTIVE = {"lr": 2**-6, "eps": 1e-2}
_RATE = 2**-3


class Normalised(optim.Optimizer):
    """A class that nobody knows, whose update of each tensor depends on all the others."""

    def __init__(self, params, foreach=None):
        super().__init__(params, {"lr": _RATE})

    def step(self, closure=None):
        loss = closure and closure()
        pairs = [(group, param) for group in self.param_groups for param in group["params"] if param.grad is not None]
        norm = sum(float(param.grad.square().sum()) for _, param in pairs) ** 0.5
        for group, param in pairs:
            average = self.state[param].setdefault("average", torch.zeros_like(param))
            param.data.sub_(average.lerp_(param.grad, 0.5), alpha=group["lr"] / (0.5 + norm))
        return loss


class Shrinking(optim.AdamW):
    """A subclass of a known class, which reads the new weights as soon as it has stepped."""

    def step(self, closure=None):
        loss = super().step(closure)
        for param in self.param_groups[0]["params"]:
            param.data.mul_(0.984375)
        return loss


OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=_RATE),
    "momentum": partial(optim.SGD, lr=_RATE / 2, momentum=0.5, weight_decay=2**-4),
    "nesterov": partial(optim.SGD, lr=_RATE / 2, momentum=0.5, nesterov=True),
    "adamw": partial(optim.AdamW, weight_decay=0.5, **_ADAPTIVE),
    "fused_adamw": partial(optim.AdamW, fused=True, **_ADAPTIVE),
    "amsgrad": partial(optim.Adam, amsgrad=True, weight_decay=0.01, **_ADAPTIVE),
    "nadam": partial(optim.NAdam, **_ADAPTIVE),
    "adamax": partial(optim.Adamax, **_ADAPTIVE),
    "adagrad": partial(optim.Adagrad, **_ADAPTIVE),
    "rmsprop": partial(optim.RMSprop, lr=2**-8, eps=1e-2, momentum=0.5),
    "unknown_class": Normalised,
    "unknown_subclass": partial(Shrinking, **_ADAPTIVE),
}
# Their state needs no more digits than 16-bit weights have.
SGDS = ["sgd", "momentum", "nesterov"]
GROUPINGS = ["groups", "duplicate", "reversed", "leaves_out", "adds_group"]
SCHEDULERS = {
    "step_lr": partial(optim.lr_scheduler.StepLR, step_size=2, gamma=0.75),
    "cosine": partial(optim.lr_scheduler.CosineAnnealingWarmRestarts, T_0=3),
    "exponential": partial(optim.lr_scheduler.ExponentialLR, gamma=0.875),
}


def build(scenario, params):
    make, options = OPTIMIZERS[scenario.optimizer], {}
    if scenario.foreach != "default":
        options["foreach"] = scenario.foreach == "foreach"
    match scenario.grouping:
        case "groups":
            vectors = {"params": [param for param in params if param.dim() < 2], "lr": 2**-6, "weight_decay": 0}
            params = [{"params": [param for param in params if param.dim() >= 2]}, vectors]
        case "duplicate":
            params = [*params, params[0], params[-2]]
        case "reversed":
            params = params[::-1]
        case "leaves_out":  # Nobody zeroes that gradient, so it grows through the whole run.
            params = params[1:]
    return make(params, **options)
