"""Route the optimizer's step, and the unscaling and clipping before it, through the engine."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from lightning.pytorch.plugins import Precision
from torch import Tensor
from torch.optim import Optimizer

from lightning_offload.engine import twins
from lightning_offload.engine.engine import Engine
from lightning_offload.integrations.trainer.precision import OffloadPrecision
from lightning_offload.shadow import shadow


def stepping(engine: Engine, optimizer: Optimizer, may_lag: Callable[[], bool]) -> AbstractContextManager[None]:
    stock = optimizer.step
    # A scheduler wraps the step only to note the call. What any other wrapper does, we can't know.
    plain = inspect.unwrap(stock) is inspect.unwrap(type(optimizer).step) and (
        "step" not in vars(optimizer) or hasattr(stock, "_wrapped_by_lr_sched")
    )

    @Optimizer.profile_hook_step
    def step_elementwise(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        engine.step_elementwise(optimizer, may_lag())
        return loss

    @functools.wraps(getattr(stock, "__func__", stock))
    @torch._disable_dynamo
    def step(optimizer: Optimizer, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        if not plain or args or kwargs or not twins.is_elementwise(optimizer):
            return engine.step_opaque(functools.partial(stock, *args, **kwargs), closure)
        optimizer._opt_called = True  # type: ignore[attr-defined]
        return step_elementwise(optimizer) if closure is None else step_elementwise(optimizer, closure=closure)

    # A method, since a scheduler that is made later unbinds it.
    return shadow(optimizer, "step", MethodType(step, optimizer))


@contextmanager
def using_gradients_of(engine: Engine, precision: Precision) -> Iterator[None]:
    """Keep a precision plugin from reading every `.grad`, which would be right but cost passes over the disk."""
    gradients = engine.parts.gradients
    scaler = getattr(precision, "scaler", None)

    def clip(how: Callable[..., object], optimizer: Optimizer, clip_val: float) -> None:
        how(list(precision.main_params(optimizer)), clip_val)

    def unscale(optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool) -> dict[Any, Tensor]:
        params = list(precision.main_params(optimizer))
        if not gradients.rooms or any(param.dtype == torch.float16 for param in params):
            return torch.amp.GradScaler._unscale_grads_(scaler, optimizer, inv_scale, found_inf, allow_fp16)  # type: ignore[arg-type]
        found_inf.fill_(not gradients.finite(params))
        gradients.scale(params, float(inv_scale))
        return {found_inf.device: found_inf}

    with ExitStack() as stack:
        if isinstance(precision, OffloadPrecision):
            stack.enter_context(shadow(precision, "gradients", gradients))
        for name, how in (("clip_grad_by_norm", gradients.clip_norm), ("clip_grad_by_value", gradients.clamp)):
            if getattr(type(precision), name) is getattr(Precision, name):
                stack.enter_context(shadow(precision, name, functools.partial(clip, how)))
        if type(scaler) is torch.amp.GradScaler:
            stack.enter_context(shadow(scaler, "_unscale_grads_", unscale))
        yield
