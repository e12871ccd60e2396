"""The arithmetic between backward and the step: norms, scaling, clamping and the overflow check."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_offload.compat.torch import foreach_clamp_max_, foreach_clamp_min_, foreach_mul_, foreach_norm


class GradientMath:
    """Works on the `.grad` of parameters, in any mix of devices and dtypes, and skips parameters that have none.

    `norms`, `scale`, `clamp` and `finite` are the only methods that touch a gradient, so a subclass that stores
    gradients in another form overrides those four.
    """

    holds_any = False  # Whether any gradient may be in another form.

    @torch.no_grad()
    def norms(self, params: Sequence[Tensor]) -> list[Tensor]:
        """Return the 2-norm of each gradient, on its own device, in the order of `params`."""
        grads = _dense_values(params)
        norms: dict[int, Tensor] = {}
        for group in _groups(grads):
            norms.update(zip(map(id, group), foreach_norm(group, 2.0), strict=True))
        return [norms[id(grad)] for grad in grads]

    @torch.no_grad()
    def scale(self, params: Sequence[Tensor], factor: float | Tensor) -> None:
        """Multiply the gradients in place by a number or a 0-d tensor."""
        for group in _groups(_dense_values(params)):
            foreach_mul_(group, factor.to(group[0].device) if isinstance(factor, Tensor) else factor)

    @torch.no_grad()
    def clamp(self, params: Sequence[Tensor], limit: float) -> None:
        """Bring every element of the gradients into [-limit, limit]."""
        for group in _groups(_dense_values(params)):
            foreach_clamp_min_(group, -float(limit))
            foreach_clamp_max_(group, float(limit))

    @torch.no_grad()
    def finite(self, params: Sequence[Tensor]) -> bool:
        """Tell whether the gradients are free of inf and NaN."""
        return all(_finite(group) for group in _groups(_dense_values(params)))

    @torch.no_grad()
    def clip_norm(self, params: Sequence[Tensor], max_norm: float, error_if_nonfinite: bool = False) -> Tensor:
        """Clip the joint 2-norm as `torch.nn.utils.clip_grad_norm_` does, and return the norm before clipping."""
        norms = self.norms(params)
        if not norms:
            return torch.tensor(0.0)
        # One copy for each place, since a copy from the host waits for the device.
        total = torch.linalg.vector_norm(
            torch.cat([torch.stack(each).to(norms[0].device) for each in _groups(norms)]), 2.0
        )
        if error_if_nonfinite and not total.isfinite():
            raise RuntimeError(
                "The total norm of the gradients is non-finite, so they can't be clipped. To scale them by it anyway,"
                " pass error_if_nonfinite=False."
            )
        # Multiplying by 1 is cheaper than making the host wait to learn that nothing needs clipping.
        self.scale(params, torch.clamp(float(max_norm) / (total + 1e-6), max=1.0))
        return total


def _dense_values(params: Sequence[Tensor]) -> list[Tensor]:
    """Return, for each gradient, a dense tensor that shares its elements."""
    values = []
    for param in params:
        grad = param.grad
        if grad is None:
            continue
        if grad.is_sparse:
            # Entries that repeat an index count as their sum.
            grad = param.grad = grad.coalesce()
            grad = grad.values()
        values.append(grad)
    return values


def _groups(tensors: list[Tensor]) -> list[list[Tensor]]:
    """Split by device and dtype, which the fast path of a foreach kernel requires."""
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor)
    return list(groups.values())


def _finite(group: list[Tensor]) -> bool:
    # A finite norm proves finite elements in one read-only pass. The converse fails when only the squares overflow.
    if torch.stack(foreach_norm(group, 2.0)).isfinite().all():
        return True
    return all(tensor.isfinite().all() for tensor in group)
