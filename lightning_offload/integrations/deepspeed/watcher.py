"""What a config needs to know that shows only once training runs."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_warn


class ConfigWatcher(Callback):
    """Compares the dataloader's batch size with the config's, and notices checkpoints and skipped optimizer steps."""

    def __init__(self) -> None:
        self.batch_size: int | None = None
        self.on_resume: Callable[[Trainer, dict[str, Any]], None] | None = None
        self._skipped_before = 0

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.on_resume is not None:
            self.on_resume(trainer, checkpoint)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        found = getattr(getattr(trainer.train_dataloader, "batch_sampler", None), "batch_size", None)
        # Not an error: DeepSpeed doesn't check this either, and configs often hold a stand-in.
        if found and self.batch_size and found != self.batch_size:
            rank_zero_warn(
                f"The DeepSpeed config means a 'train_micro_batch_size_per_gpu' of {self.batch_size}, but the "
                f'dataloader has batch_size={found}, and that is what trains. Make them agree, or write "auto".'
            )

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        self._skipped_before = _skipped_steps(trainer)

    def skipped(self, trainer: Trainer) -> bool:
        """Whether this batch's optimizer step was skipped for an overflow."""
        return _skipped_steps(trainer) != self._skipped_before


def _skipped_steps(trainer: Trainer) -> int:
    return getattr(trainer.precision_plugin, "skipped_steps", 0)
