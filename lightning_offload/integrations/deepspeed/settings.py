"""Reconcile a config's clipping and batch sizes with the Trainer's."""

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import GradClipAlgorithmType
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.rank_zero import rank_zero_info

from lightning_offload.integrations.deepspeed.schema import Config

DEFAULT_CLIPPING = 1.0


def apply_clipping(trainer: Trainer, limit: float | None, *, omitted: bool) -> None:
    """Set the Trainer's clipping to `limit`. If that is None, the key is "auto" or `omitted`."""
    module, given = trainer.lightning_module, trainer.gradient_clip_val
    by_value = trainer.gradient_clip_algorithm == GradClipAlgorithmType.VALUE
    if limit is None:
        module_decides = not module.automatic_optimization or is_overridden(
            "configure_gradient_clipping", module, LightningModule
        )
        if omitted and given is None and not by_value and not module_decides:
            rank_zero_info(
                f"The DeepSpeed config has no 'gradient_clipping', so DeepSpeed's default of {DEFAULT_CLIPPING} "
                "applies. Set it to 0 to turn clipping off."
            )
            trainer.gradient_clip_val = DEFAULT_CLIPPING
        return
    setting = f"'gradient_clipping': {limit}"
    if given is not None and given != limit:
        raise _contradiction(setting, f"gradient_clip_val={given}")
    if limit:
        if by_value:
            raise _contradiction(f"{setting}, which limits the norm", "gradient_clip_algorithm='value'")
        _require_automatic(module, setting)
        trainer.gradient_clip_val = limit


def apply_batch_sizes(trainer: Trainer, config: Config, replicas: int) -> int | None:
    """Set the Trainer's accumulation. Return the dataloader's batch size that the config implies, if any."""
    total, micro = config.train_batch_size, config.train_micro_batch_size_per_gpu
    steps, setting = config.gradient_accumulation_steps, "'gradient_accumulation_steps':"
    if steps is None and total and micro:
        steps = max(1, total // (micro * replicas))
        setting = f"'train_batch_size': {total} and 'train_micro_batch_size_per_gpu': {micro}, so accumulation over"
    given = trainer.accumulate_grad_batches
    steps = steps or given
    if total:
        micro = micro or max(1, total // (steps * replicas))
        if total != micro * steps * replicas:
            raise ValueError(
                f"The DeepSpeed config has 'train_batch_size': {total}, but 'train_micro_batch_size_per_gpu' ({micro}) "
                f"x accumulate_grad_batches ({steps}) x the Trainer's data-parallel processes ({replicas}) is "
                f"{micro * steps * replicas}. Change one of them, or write \"auto\" for 'train_batch_size'."
            )
    if steps != given:
        if given != 1:  # the Trainer's default, which gives way
            raise _contradiction(f"{setting} {steps}", f"accumulate_grad_batches={given}")
        _require_automatic(trainer.lightning_module, f"{setting} {steps}")
        trainer.accumulate_grad_batches = steps
    return micro


def _contradiction(setting: str, argument: str) -> ValueError:
    return ValueError(
        f"The DeepSpeed config has {setting}, but the Trainer has {argument}. "
        'Make them agree, or write "auto" in the config.'
    )


def _require_automatic(module: LightningModule, setting: str) -> None:
    if not module.automatic_optimization:
        raise ValueError(
            f"The DeepSpeed config has {setting}, but {type(module).__name__} has automatic_optimization=False. "
            "Remove the key and do that in training_step."
        )
