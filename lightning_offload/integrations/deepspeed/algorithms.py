"""The optimizers that a DeepSpeed config can name and torch lacks, with DeepSpeed's arguments and defaults."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adam import adam

from lightning_offload.planning.optimizers import Traits, declare

Group = dict[str, Any]

# The quintic that Muon's authors chose. Five rounds of it take every singular value that isn't tiny to about 1.
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ROUNDS = 5


class _Base(Optimizer):
    """An optimizer that checks its settings, and calls `_update` for each parameter that has a gradient."""

    def add_param_group(self, group: Group) -> None:
        super().add_param_group(group)
        for key in ("lr", "eps", "weight_decay"):
            if group.get(key, 0) < 0:
                raise ValueError(f"{key} is {group[key]!r}, but can't be negative")
        betas = group.get("betas", (0, 0))
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas is {betas!r}, but must be two numbers from 0 to just under 1")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._update_all()
        return loss

    def _update_all(self) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                if (grad := param.grad) is not None:
                    self._update(param, grad, group)

    def _update(self, param: Tensor, grad: Tensor, group: Group) -> None:
        raise NotImplementedError

    def _state(self, param: Tensor, *names: str) -> list[Tensor]:
        """Return these entries of a parameter's state, which start as zeros."""
        state = self.state[param]
        for name in names:
            if name not in state:
                state[name] = torch.zeros((), device="cpu") if name == "step" else torch.zeros_like(param)
        return [state[name] for name in names]


class Lion(_Base):
    """Moves each weight by `lr` against the sign of a blend of its gradient and momentum. It is element-wise."""

    def __init__(
        self, params: Any, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def _update(self, param: Tensor, grad: Tensor, group: Group) -> None:
        (momentum,) = self._state(param, "exp_avg")
        # A blend of exactly 0 moves nothing. DeepSpeed's kernels move it down on the CPU, and up on a GPU.
        _descend(param, momentum.lerp(grad, 1 - group["betas"][0]).sign_(), group)
        momentum.lerp_(grad, 1 - group["betas"][1])


class Lamb(_Base):
    """Adam with each tensor's update scaled to the size of its weights, by a factor within the two coefficients."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
    ) -> None:
        moments = {"betas": betas, "eps": eps, "eps_inside_sqrt": eps_inside_sqrt, "bias_correction": bias_correction}
        trust = {"max_coeff": max_coeff, "min_coeff": min_coeff}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **moments, **trust})

    def _update(self, param: Tensor, grad: Tensor, group: Group) -> None:
        step, mean, square = self._state(param, "step", "exp_avg", "exp_avg_sq")
        (beta1, beta2), eps, steps = group["betas"], group["eps"], int(step.add_(1))
        mean.lerp_(grad, 1 - beta1)
        square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        root = square.add(eps).sqrt_() if group["eps_inside_sqrt"] else square.sqrt().add_(eps)
        update = torch.div(mean, root, out=root).add_(param, alpha=group["weight_decay"])
        size, length = torch.linalg.vector_norm(param), torch.linalg.vector_norm(update)
        trust = torch.where((size > 0) & (length > 0), (size / length).clamp(group["min_coeff"], group["max_coeff"]), 1)
        # Unlike the paper, DeepSpeed corrects the bias after taking the ratio, so the ratio doesn't cancel it.
        correction = math.sqrt(1 - beta2**steps) / (1 - beta1**steps) if group["bias_correction"] else 1
        param.addcmul_(update, trust, value=-group["lr"] * correction)


class Muon(_Base):
    """Steps the groups with `use_muon` along their orthogonalized momentum, and the others with Adam.

    Args:
        params: Groups that each have `use_muon`. As in DeepSpeed, a missing gradient counts as zeros.
        adam_w_mode: Whether Adam's weight decay is decoupled.
        max_update_norm: A limit on the global norm of the orthogonalized updates together with Adam's gradients, which
            is what ZeRO clips. With it, the step leaves those clipped values in `.grad`.
    """

    DEFAULTS: dict[bool, Group] = {
        True: {"lr": 0.02, "momentum": 0.95, "weight_decay": 0.0, "ns_method": "gram"},
        False: {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-10, "weight_decay": 0.0},
    }

    def __init__(self, params: Any, adam_w_mode: bool = True, max_update_norm: float | None = None) -> None:
        super().__init__(params, {"adam_w_mode": adam_w_mode, "max_update_norm": max_update_norm})

    def add_param_group(self, group: Group) -> None:
        # A group that a callback adds later, as fine-tuning does, goes to Adam.
        use_muon = group.get("use_muon", False)
        super().add_param_group(self.DEFAULTS[use_muon] | {"use_muon": use_muon} | group)

    def _update_all(self) -> None:
        if not (limit := self.defaults["max_update_norm"]):
            for param, direction, group in self._directions():
                self._update(param, direction, group)
            return
        # The directions wait for their norm in the gradients' memory, which saves a copy of the model.
        for param, direction, _ in self._directions():
            param.grad = direction if param.grad is None else param.grad.copy_(direction)
        torch.nn.utils.clip_grad_norm_([param for group in self.param_groups for param in group["params"]], limit)
        super()._update_all()

    def _directions(self) -> Iterator[tuple[Tensor, Tensor, Group]]:
        for group in self.param_groups:
            for param in group["params"]:
                direction = torch.zeros_like(param) if param.grad is None else param.grad
                if group["use_muon"]:
                    (momentum,) = self._state(param, "momentum_buffer")
                    momentum.lerp_(direction, 1 - group["momentum"])
                    direction = _orthogonalized(direction.lerp(momentum, group["momentum"]))
                yield param, direction, group

    def _update(self, param: Tensor, direction: Tensor, group: Group) -> None:
        if group["use_muon"]:
            _descend(param, direction, group)
            return
        step, mean, square = self._state(param, "step", "exp_avg", "exp_avg_sq")
        options = {key: group[key] for key in ("lr", "eps", "weight_decay")}
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        adam([param], [direction], [mean], [square], [], [step], decoupled_weight_decay=group["adam_w_mode"], **options)


declare(Lion, Traits(elementwise=True))
declare(Lamb, Traits())
# A limit on the norm of all updates together makes each tensor's depend on the others.
declare(Muon, Traits(steps_unused=True, holds_for=lambda optimizer: not optimizer.defaults["max_update_norm"]))


def _descend(param: Tensor, direction: Tensor, group: Group) -> None:
    param.mul_(1 - group["lr"] * group["weight_decay"]).add_(direction, alpha=-group["lr"])


def _orthogonalized(update: Tensor) -> Tensor:
    """Return the update with its singular values near 1, by Newton-Schulz iteration, and scaled up if it is tall."""
    # A convolution's filters are the rows of one matrix. Any other leading dimensions are a batch of matrices.
    x = update.flatten(1) if update.ndim == 4 else update
    rows, columns = x.shape[-2:]
    x = (x.mT if rows > columns else x).float()
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-7)
    x = x if x.is_cpu else x.bfloat16()  # The iteration corrects its own rounding, and many CPUs are slow in 16 bits.
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = _QUINTIC[0] * x + (_QUINTIC[1] * gram + _QUINTIC[2] * (gram @ gram)) @ x
    x = x.mT * math.sqrt(rows / columns) if rows > columns else x
    return x.reshape(update.shape).to(update.dtype)
