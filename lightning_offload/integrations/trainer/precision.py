"""Mixed precision whose unscaling, overflow check and clipping work wherever the gradients live."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from lightning_offload.compat.lightning import before_optimizer_step
from lightning_offload.integrations.common.import_name import repr_with_remedy
from lightning_offload.integrations.trainer.clipping import ClipsThroughEngine, with_clipping_through_engine
from lightning_offload.scaler import BaseGradScaler, DynamicGradScaler, OverflowStreak

# Lightning files a plugin's state under the name of its class.
_STOCK_KEY = MixedPrecision.__qualname__
_STOCK_SETTINGS: dict[str, Any] = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 2000}

# Note [Which scale a gradient has]
# Gradients are made with `_grad_scale`, the scaler's value at the last backward. In manual optimization the step of
# one optimizer can change the scaler while another's gradients still wait, two optimizers can share a parameter, and
# clipping can come before the step. So what has been unscaled is tracked by parameter, and each backward first brings
# the gradients that no step has used yet to the scale that it is about to add to them.


class OffloadPrecision(ClipsThroughEngine, MixedPrecision):
    """Automatic mixed precision on any accelerator, with a choice of loss scaler.

    Args:
        precision: "16-mixed" computes in float16 with loss scaling, also on the CPU. "bf16-mixed" computes in
            bfloat16, which needs no scaling.
        scaler: The policy for the loss scale under "16-mixed". A DynamicGradScaler by default.
    """

    scaler: BaseGradScaler | None  # type: ignore[assignment]
    __repr__ = repr_with_remedy

    def __init__(
        self, precision: Literal["16-mixed", "bf16-mixed"] = "16-mixed", scaler: BaseGradScaler | None = None
    ) -> None:
        # MixedPrecision.__init__ is left out: it would build a torch GradScaler for a device that is not yet known.
        if precision not in ("16-mixed", "bf16-mixed"):
            raise ValueError(
                f"precision must be '16-mixed' or 'bf16-mixed', but it is {precision!r}."
                " For any other, pass Trainer(precision=...) instead of this plugin."
            )
        if scaler is not None and not isinstance(scaler, BaseGradScaler):
            raise TypeError(f"scaler must be a BaseGradScaler, such as DynamicGradScaler(), but it is {scaler!r}.")
        if scaler is not None and precision == "bf16-mixed":
            raise ValueError("precision='bf16-mixed' does not scale the loss. Leave out the scaler or use '16-mixed'.")
        self.precision = precision
        self.scaler = DynamicGradScaler() if scaler is None and precision == "16-mixed" else scaler
        self.device = "cpu"
        self.skipped_steps = 0
        # See Note [Which scale a gradient has].
        self._grad_scale = 1.0
        self._unscaled: set[Tensor] = set()
        self._overflowed: set[Tensor] = set()
        self._used: set[Tensor] = set()
        # One for each optimizer, or the clean steps of one would hide the endless overflows of another.
        self._streaks: defaultdict[int, OverflowStreak] = defaultdict(OverflowStreak)

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        # The strategy may have wrapped the module by now.
        module = next(module for module in model.modules() if isinstance(module, LightningModule))
        self.device = module.trainer.strategy.root_device.type
        return super().connect(model, optimizers, lr_schedulers)

    def teardown(self) -> None:
        self._unscaled, self._overflowed, self._used = set(), set(), set()
        self._streaks.clear()

    def pre_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        if self.scaler is not None:
            self._rescale(module.trainer.optimizers, self.scaler.scale)
            # A tensor rather than a number, so that a float16 loss is promoted.
            tensor = tensor * torch.full((), self._grad_scale, dtype=torch.float32, device=tensor.device)
        return Precision.pre_backward(self, tensor, module)

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Optimizer, model: LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        if self.scaler is None:
            return Precision.optimizer_step(self, optimizer, model, closure, **kwargs)
        if isinstance(optimizer, LBFGS):
            raise ValueError("LBFGS reruns backward inside its step, which loss scaling can't follow. Use bf16-mixed.")
        loss = closure()
        params = list(self.main_params(optimizer))
        self._unscale(params)
        before_optimizer_step(self, model, optimizer)
        self._used.update(params)
        if loss is None and model.automatic_optimization:
            return None

        overflow = not self._overflowed.isdisjoint(params)
        overflow = model.trainer.strategy.reduce_boolean_decision(overflow, all=False)
        result = None if overflow else optimizer.step(**kwargs)
        self.skipped_steps += overflow
        self._streaks[id(optimizer)].record(overflow, self.scaler)
        self.scaler.update(overflow)
        return result

    def clip_gradients(
        self,
        optimizer: Optimizer,
        clip_val: int | float = 0.0,
        gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
    ) -> None:
        if self.scaler is not None and clip_val > 0:
            # Manual optimization clips before it steps, and the limit is meant for true gradients.
            self._unscale(list(self.main_params(optimizer)))
        # Fused optimizers get unscaled gradients like any other, so MixedPrecision's refusal does not apply.
        Precision.clip_gradients(self, optimizer, clip_val, gradient_clip_algorithm)

    def state_dict(self) -> dict[str, Any]:
        if self.scaler is None:
            return {}
        return self.scaler.state_dict() | {"skipped_steps": self.skipped_steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.scaler is None:
            return
        # Another kind of scaler may have written the state. What it lacks keeps its present value.
        state = self.state_dict() | state_dict
        self.skipped_steps = state.pop("skipped_steps")
        self.scaler.load_state_dict(state)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.scaler is not None:
            state = self.scaler.state_dict()
            defaults = _STOCK_SETTINGS | {"_growth_tracker": 0}
            checkpoint[_STOCK_KEY] = {key: state.get(key, default) for key, default in defaults.items()}
            checkpoint[_STOCK_KEY]["scale"] = self.scaler.scale

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if _STOCK_KEY in checkpoint and type(self).__qualname__ not in checkpoint:
            self.load_state_dict(checkpoint[_STOCK_KEY])

    def _unscale(self, params: Sequence[Tensor]) -> None:
        params = [param for param in dict.fromkeys(params) if param not in self._unscaled]
        if not params:
            return
        half = [param for param in params if param.dtype == torch.float16]
        if half and self.gradients.norms(half):
            raise ValueError(
                "Gradients of float16 parameters would underflow when unscaled."
                " Keep trainable parameters in float32, or use precision='16-true'."
            )
        if not self.gradients.finite(params):
            self._overflowed.update(params)
        self.gradients.scale(params, 1.0 / self._grad_scale)
        self._unscaled.update(params)

    def _rescale(self, optimizers: list[Optimizer], scale: float) -> None:
        """See Note [Which scale a gradient has]."""
        if scale != self._grad_scale:
            waiting = {param for optimizer in optimizers for param in self.main_params(optimizer)} - self._unscaled
            self.gradients.scale(list(waiting), scale / self._grad_scale)
        if clipped_early := self._unscaled - self._used:
            self.gradients.scale(list(clipped_early), scale)
        # Clipping by value erases an inf, so that verdict has to last until the step.
        self._overflowed -= self._used
        self._unscaled, self._used = set(), set()
        self._grad_scale = scale


class StockScaler(DynamicGradScaler):
    """Stands in for `torch.amp.GradScaler`, which also takes its settings from a checkpoint."""

    def __init__(self) -> None:
        super().__init__(hysteresis=1, **_STOCK_SETTINGS)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for name in _STOCK_SETTINGS.keys() & state_dict.keys():
            setattr(self, name, state_dict[name])


def upgrade(plugin: Precision) -> Precision:
    """Return the plugin of ours that trains as one of Lightning's does, and any other unchanged."""
    if type(plugin) is not MixedPrecision:
        return with_clipping_through_engine(plugin)
    scaler = None
    if plugin.scaler is not None:
        if type(plugin.scaler) is not torch.amp.GradScaler:
            return plugin
        scaler = StockScaler()
        if plugin.scaler.is_enabled():
            scaler.load_state_dict(plugin.scaler.state_dict())
        # Lightning asks for a CUDA scaler on every accelerator it does not know, and without CUDA that one disables
        # itself. Any other disabled scaler is the user's choice.
        elif plugin.device != "cuda" or torch.cuda.is_available():
            return plugin
    upgraded = OffloadPrecision("bf16-mixed" if scaler is None else "16-mixed", scaler)
    upgraded.device = plugin.device
    return upgraded
