"""One DeepSpeed config, read once and applied to a Trainer. Both engines go through it."""

import math
import os
from functools import partial
from typing import Any, Literal

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import GradClipAlgorithmType
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim import Optimizer

from lightning_offload.compat.lightning import is_placeholder
from lightning_offload.integrations.deepspeed.keys import check_keys, ignored
from lightning_offload.integrations.deepspeed.optimizers import OptimizerRecipe, torch_muon_recipe
from lightning_offload.integrations.deepspeed.precision import offload_plugin
from lightning_offload.integrations.deepspeed.reading import ConfigSource, read_config
from lightning_offload.integrations.deepspeed.schedulers import SchedulerRecipe, move_scheduler
from lightning_offload.integrations.deepspeed.schema import OFFLOAD_STAGES, Config, parse
from lightning_offload.integrations.deepspeed.settings import apply_batch_sizes, apply_clipping
from lightning_offload.integrations.deepspeed.watcher import ConfigWatcher

Home = Literal["cpu", "disk"] | None
_HOMES: dict[str, Home] = {"none": None, "cpu": "cpu", "nvme": "disk"}


class ConfigBridge:
    """Reads and validates a DeepSpeed config, then brings the Trainer and the optimizers in line with it.

    Args:
        source: The path of a JSON file, or a dict, which is left unchanged.
    """

    def __init__(self, source: ConfigSource) -> None:
        try:
            self.values, self._findings = check_keys(read_config(source))
            self.config = parse(Config, self.values)
            self._optimizer = self.config.optimizer and OptimizerRecipe(self.config.optimizer)
            self._scheduler = self.config.scheduler and SchedulerRecipe(self.config.scheduler)
        except ValueError as error:
            name = f" {os.fspath(source)!r}" if isinstance(source, str | os.PathLike) else ""
            raise ValueError(f"DeepSpeed config{name}: {error}") from None
        self._check_offload_keys()
        for recipe in (self._optimizer, self._scheduler):
            self._findings.ignored += recipe.ignored if recipe else []
        #: The paths of the keys that only tune DeepSpeed.
        self.unused = self._findings.unused
        self._configured_optimizer = self._optimizer
        self._max_update_norm: float | None = None
        self._reported = False
        self._plugin: Precision | None = None
        self._watcher = ConfigWatcher()

    @property
    def offload_folder(self) -> str | None:
        """The `nvme_path` in force: the optimizer's, if the two differ."""
        offloads = self.config.zero_optimization.offloads.values()
        return next((to.nvme_path for to in offloads if to.device == "nvme" and to.nvme_path), None)

    @property
    def homes(self) -> tuple[Home, Home]:
        """Where the config puts the weights, and the gradients with the optimizer state."""
        homes = {key: _HOMES[to.device] for key, to in self.config.zero_optimization.offloads.items()}
        return homes.get("offload_param"), homes.get("offload_optimizer")

    def precision(self, plugin: Precision) -> Precision:
        """Return the precision plugin to use in place of the Trainer's."""
        if plugin is not self._plugin:  # a later run keeps the scaler and its state
            self._plugin = offload_plugin(self.config, plugin)
        return self._plugin

    @property
    def is_muon(self) -> bool:
        return isinstance(self._optimizer, OptimizerRecipe) and self._optimizer.is_muon

    def configure(self, trainer: Trainer) -> None:
        """Apply the config to a Trainer that runs this package's engine."""
        self.report(on_deepspeed=False)
        if trainer.state.fn != TrainerFn.FITTING:
            return
        trainer.gradient_clip_val = self._max_update_norm or trainer.gradient_clip_val  # as an earlier fit found it
        self._optimizer, self._watcher.on_resume = self._configured_optimizer, self._resume
        self.configure_fit(trainer)
        by_norm = trainer.gradient_clip_algorithm != GradClipAlgorithmType.VALUE
        if self.is_muon and self.config.zero_optimization.stage and by_norm:
            # ZeRO orthogonalizes first and clips what comes out, so here clipping is the optimizer's job.
            self._max_update_norm, trainer.gradient_clip_val = trainer.gradient_clip_val, None

    def _resume(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Go on with torch's Muon if the checkpoint was trained with it. The optimizers aren't built yet."""
        states = checkpoint.get("optimizer_states")
        if not (self.is_muon and self.config.optimizer and states):
            return
        # Converting the state would change the run midway: the two differ in step size, clipping and what they cover.
        if recipe := torch_muon_recipe(self.config.optimizer, states[0]):
            self._optimizer = recipe
            trainer.gradient_clip_val, self._max_update_norm = self._max_update_norm or trainer.gradient_clip_val, None
            rank_zero_info(
                "The checkpoint was trained with torch.optim.Muon, so this run goes on with that class and the "
                "checkpoint's settings. A new run with this DeepSpeed config gets DeepSpeed's Muon."
            )

    def report(self, *, on_deepspeed: bool) -> None:
        """Say once which keys have no effect on the engine that runs."""
        if self._reported:
            return
        self._reported = True
        if notes := self._findings.ignored + ([] if on_deepspeed else self._findings.lossy):
            rank_zero_warn("In the DeepSpeed config, " + "\n".join(notes))
        if self.unused and not on_deepspeed:
            rank_zero_info(f"These keys of the DeepSpeed config are unused by this engine: {', '.join(self.unused)}")

    def configure_fit(self, trainer: Trainer) -> None:
        """Set the Trainer's clipping and accumulation, if it is about to fit."""
        if trainer.state.fn != TrainerFn.FITTING:
            return
        replicas = (getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}).get("num_replicas", 1)
        self._watcher.batch_size = apply_batch_sizes(trainer, self.config, replicas)
        apply_clipping(trainer, self.config.gradient_clipping, omitted="gradient_clipping" not in self.values)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if self._watcher not in callbacks:
            callbacks.insert(0, self._watcher)

    def optimizers(
        self, trainer: Trainer, optimizers: list[Optimizer], scheduler_configs: list[LRSchedulerConfig]
    ) -> tuple[list[Optimizer], list[LRSchedulerConfig]]:
        """Return the optimizers and schedulers to train with, given those of the module."""
        if not self._optimizer and not self._scheduler:
            return optimizers, scheduler_configs
        module = trainer.lightning_module
        if len(optimizers) > 1:
            raise ValueError(
                f"A DeepSpeed config describes one optimizer, but configure_optimizers returned {len(optimizers)}. "
                "Remove 'optimizer' and 'scheduler' from the config."
            )
        optimizer = self.choose_optimizer(trainer, optimizers[0])
        if not self._scheduler:
            for config in scheduler_configs:
                move_scheduler(config.scheduler, optimizer)
            return [optimizer], scheduler_configs
        if not module.automatic_optimization and not scheduler_configs:
            raise ValueError(
                f"Nothing would step the DeepSpeed config's 'scheduler': {type(module).__name__} has "
                "automatic_optimization=False and no scheduler of its own. Remove 'scheduler' from the config."
            )
        for group in optimizer.param_groups:  # undo the first move of the scheduler that is being replaced
            group["lr"] = group.pop("initial_lr", group["lr"])
        skipped = partial(self._watcher.skipped, trainer)
        scheduler = self._scheduler.build(optimizer, partial(_run_length, trainer), skipped)
        return [optimizer], [LRSchedulerConfig(scheduler, interval="step")]

    def choose_optimizer(self, trainer: Trainer, own: Optimizer) -> Optimizer:
        """Return the config's optimizer over the parameter groups of the module's `own`, or else `own`."""
        module = trainer.lightning_module
        if not is_placeholder(own):
            return self._optimizer.build(own.param_groups, module, self._max_update_norm) if self._optimizer else own
        if not self._optimizer or self._optimizer.needs_module_lr:
            raise ValueError(
                "configure_optimizers returned no optimizer, so the DeepSpeed config needs an 'optimizer' whose 'lr' "
                "is a number."
            )
        trainable = [param for param in module.parameters() if param.requires_grad]
        return self._optimizer.build([{"params": trainable}], module, self._max_update_norm)

    def _check_offload_keys(self) -> None:
        zero = self.config.zero_optimization
        for key, stage in OFFLOAD_STAGES.items():
            to = getattr(zero, key)
            if to.device != "none" and key not in zero.offloads:
                found = f"it is {zero.stage}" if "stage" in zero.model_fields_set else "there is none"
                reason = f"As in DeepSpeed, it needs a 'stage' of {stage}{' or more' * (stage < 3)}, but {found}."
                self._findings.ignored.append(ignored(f"zero_optimization.{key}", reason))
            elif to.nvme_path not in (None, self.offload_folder):
                self._findings.unused.append(f"zero_optimization.{key}.nvme_path")


def _run_length(trainer: Trainer) -> int:
    steps = trainer.estimated_stepping_batches
    if math.isinf(steps) or steps < 0:
        raise ValueError(
            'The DeepSpeed config\'s scheduler has "auto" for the number of steps, but this run has no known length. '
            "Set Trainer(max_steps=...), or write a number."
        )
    return max(1, int(steps))
