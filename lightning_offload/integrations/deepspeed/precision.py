"""Reconcile a config's `fp16` and `bf16` with the Trainer's precision."""

from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import DeepSpeedPrecision, MixedPrecision, Precision
from torch import Tensor

from lightning_offload.compat import lightning as compat
from lightning_offload.integrations.deepspeed.schema import Config, Fp16
from lightning_offload.integrations.trainer.precision import OffloadPrecision, StockScaler
from lightning_offload.scaler import BaseGradScaler, ConstantGradScaler, DynamicGradScaler


class ConsecutiveGradScaler(DynamicGradScaler):
    """Backs off only after `hysteresis` overflows in a row."""

    def update(self, overflow: bool) -> None:
        super().update(overflow)
        if not overflow:
            self._overflows = 0


class EnginePrecision(DeepSpeedPrecision):
    """Lets Lightning say where an accumulation window ends.

    Left to itself, DeepSpeed counts batches, and carries the short last window of an epoch into the next.
    """

    skipped_steps = 0

    def backward(self, tensor: Tensor, model: LightningModule, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        engine: Any = model.trainer.model
        engine.set_gradient_accumulation_boundary(not compat.is_accumulating(model.trainer))
        super().backward(tensor, model, *args, scale_wrt_gas=False, **kwargs)  # Lightning has divided the loss

    def optimizer_step(self, optimizer: Any, model: LightningModule, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        engine: Any = model.trainer.model
        before = engine.skipped_steps
        result = super().optimizer_step(optimizer, model, *args, **kwargs)
        self.skipped_steps += engine.skipped_steps - before
        return result


def _agreed_precision(config: Config, precision: str) -> str:
    """Return the precision to run in. "32-true" is the Trainer's default, so it gives way to the config."""
    agreed = precision
    for key, prefix, enabled in (("fp16", "16-", config.fp16.enabled), ("bf16", "bf16-", config.bf16.enabled)):
        if enabled and precision == "32-true":
            agreed = f"{prefix}mixed"
        elif enabled is not None and enabled != precision.startswith(prefix):
            on_cpu = " (On the CPU, Lightning turns '16-mixed' into that.)" if precision == "bf16-mixed" else ""
            raise ValueError(
                f"The DeepSpeed config has '{key}.enabled': {str(enabled).lower()}, but the Trainer has "
                f'precision={precision!r}.{on_cpu} Leave precision out of the Trainer, or write "auto" in the config.'
            )
    return agreed


def _autocast_precision(config: Config, precision: str) -> str:
    """DeepSpeed computes in the type of `torch_autocast`, whatever `fp16` or `bf16` cast the weights to."""
    wanted = "bf16-mixed" if config.torch_autocast.dtype == "bfloat16" else "16-mixed"
    if precision not in ("32-true", wanted):
        raise ValueError(
            f"The DeepSpeed config has 'torch_autocast' in {config.torch_autocast.dtype}, but the Trainer has "
            f"precision={precision!r}. Leave precision out of the Trainer."
        )
    return wanted


def engine_precision(config: Config, precision: str) -> str:
    """Return the precision for DeepSpeed's engine, which does the autocasting itself and casts only if told to."""
    if config.torch_autocast.enabled:
        _autocast_precision(config, precision if precision.endswith("-mixed") else "32-true")
        precision = "32-true" if precision.endswith("-mixed") else precision
    return _agreed_precision(config, precision)


def offload_plugin(config: Config, plugin: Precision) -> Precision:
    """Return the plugin for this package's engine, given the Trainer's."""
    precision = (_autocast_precision if config.torch_autocast.enabled else _agreed_precision)(config, plugin.precision)
    if precision == "16-true" and config.fp16.enabled:
        raise ValueError(
            "The DeepSpeed config has 'fp16.enabled': true, which scales the loss and keeps float32 weights, but the "
            "Trainer's precision='16-true' does neither. Leave precision out of the Trainer."
        )
    if precision != "16-mixed":
        return plugin if precision == plugin.precision else OffloadPrecision("bf16-mixed")
    scaler = _scaler(config.fp16)
    if _has_default_scaler(plugin):
        return OffloadPrecision("16-mixed", scaler)
    _check_scaler(config.fp16, scaler, getattr(plugin, "scaler", None))
    return plugin


def _scaler(fp16: Fp16) -> BaseGradScaler:
    if fp16.loss_scale:
        return ConstantGradScaler(fp16.loss_scale)
    initial = 2.0**fp16.initial_scale_power
    return (ConsecutiveGradScaler if fp16.consecutive_hysteresis else DynamicGradScaler)(
        initial_scale=initial,
        growth_interval=fp16.loss_scale_window,
        min_scale=min(fp16.min_loss_scale, initial),
        hysteresis=max(1, fp16.hysteresis),
    )


def _has_default_scaler(plugin: Precision) -> bool:
    if type(plugin) is not OffloadPrecision:
        return type(plugin) is MixedPrecision or plugin.precision == "32-true"
    return isinstance(plugin.scaler, StockScaler) or vars(plugin.scaler) == vars(DynamicGradScaler())


def _check_scaler(fp16: Fp16, wanted: BaseGradScaler, given: object) -> None:
    """The user chose a scaler. It stays, unless a key that the config spells out says otherwise."""
    attributes = {
        "loss_scale": "scale" if fp16.loss_scale else "growth_factor",
        "initial_scale_power": "scale",
        "loss_scale_window": "growth_interval",
        "hysteresis": "hysteresis",
        "min_loss_scale": "min_scale",
    }
    for key, attribute in attributes.items():
        found = getattr(given, attribute, None)
        if key in fp16.model_fields_set and found != getattr(wanted, attribute, None):
            raise ValueError(
                f"The DeepSpeed config has 'fp16.{key}': {getattr(fp16, key):g}, but the Trainer's "
                f"{type(given).__name__} has {attribute}={found!r}. Set the loss scale in one place only."
            )
