"""Keep torch's GradScaler from reading every `.grad`, which would be right but cost passes over the disk."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.fabric.plugins import Precision
from torch import Tensor
from torch.optim import Optimizer

from lightning_offload.compat.torch import UNSCALE_METHOD
from lightning_offload.gradient_math import GradientMath
from lightning_offload.shadow import shadow


def unscaling_through(gradients: GradientMath, plugin: Precision) -> AbstractContextManager[None]:
    """Return a context in which the plugin's scaler, if it is torch's own, unscales through `gradients`."""
    scaler = getattr(plugin, "scaler", None)

    def unscale(optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool) -> dict[Any, Tensor]:
        params = list(plugin.main_params(optimizer))
        if not gradients.holds_any or any(param.dtype == torch.float16 for param in params):
            return getattr(torch.amp.GradScaler, UNSCALE_METHOD)(scaler, optimizer, inv_scale, found_inf, allow_fp16)
        found_inf.fill_(not gradients.finite(params))
        gradients.scale(params, float(inv_scale))
        return {found_inf.device: found_inf}

    return shadow(scaler, UNSCALE_METHOD, unscale) if type(scaler) is torch.amp.GradScaler else nullcontext()
