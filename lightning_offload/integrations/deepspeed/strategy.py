"""The real DeepSpeed engine under Lightning, driven by the same config rules as this package's engine."""

import argparse
import atexit
import os
import shutil
import tempfile
from collections.abc import Generator
from contextlib import contextmanager
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import psutil
import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, Strategy
from lightning.pytorch.strategies.deepspeed import remove_module_hooks
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.rank_zero import rank_zero_info
from lightning.pytorch.utilities.types import LRSchedulerConfig
from lightning_utilities.core.imports import RequirementCache
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_offload.compat import lightning as compat
from lightning_offload.compat.deepspeed import load_nvme_checkpoint
from lightning_offload.integrations.common.import_name import repr_with_remedy
from lightning_offload.integrations.deepspeed import sizing
from lightning_offload.integrations.deepspeed.bridge import ConfigBridge
from lightning_offload.integrations.deepspeed.gathering import Gatherer
from lightning_offload.integrations.deepspeed.keys import AUTO
from lightning_offload.integrations.deepspeed.native import (
    as_cpu_optimizer,
    is_elementwise,
    muon_section,
    native_config,
)
from lightning_offload.integrations.deepspeed.precision import EnginePrecision, engine_precision
from lightning_offload.integrations.deepspeed.schedulers import point_at
from lightning_offload.planning.budgets import default_budgets
from lightning_offload.planning.sizes import Place, parse_max_memory
from lightning_offload.shadow import shadow

# The subfolder that the parent class has DeepSpeed write.
_TAG = "checkpoint"


class DeepSpeedOffloadStrategy(DeepSpeedStrategy):
    """Trains with DeepSpeed itself, on GPUs or the CPU. Choose it to shard a model over many processes with ZeRO.

    Args:
        deepspeed_config: The path of a DeepSpeed JSON config, or a dict. It is read as OffloadStrategy reads it.
            Without one, a ZeRO-3 config is written from the model's sizes.
        max_memory: Budgets for each process, such as {0: "10GiB", "cpu": "32GiB"}, which decide what the written
            config offloads. They guide it and aren't enforced. By default, what is free. Not for use with
            deepspeed_config.
        offload_folder: Where DeepSpeed's swap files go. By default the config's nvme_path, else a folder under the
            Trainer's default_root_dir.
        process_group_backend: "nccl" or "gloo". By default, the one that suits the accelerator.
        timeout: How long a rank waits for the others.
    """

    strategy_name = "deepspeed_offload"
    __repr__ = repr_with_remedy
    config: dict[str, Any]

    def __init__(
        self,
        deepspeed_config: dict[str, Any] | str | Path | None = None,
        max_memory: dict[int | str, int | float | str] | None = None,
        offload_folder: str | Path | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta = timedelta(minutes=30),
    ) -> None:
        if find_spec("deepspeed") is None:
            raise ModuleNotFoundError(
                "DeepSpeedOffloadStrategy needs DeepSpeed. Run `pip install 'deepspeed>=0.20.4,<0.21' ninja`, "
                "or use OffloadStrategy, which runs the same config without it.",
                name="deepspeed",
            )
        if not RequirementCache("lightning>=2.6"):
            raise ImportError(
                "DeepSpeedOffloadStrategy needs Lightning 2.6. Upgrade it, or use OffloadStrategy, which runs the same"
                " config on Lightning 2.4 and later."
            )
        if deepspeed_config is not None and max_memory is not None:
            raise ValueError("max_memory is for writing a config, and deepspeed_config is one. Pass only one of them.")
        self._budgets = parse_max_memory(max_memory)
        self._writes_config = deepspeed_config is None
        self._bridge = ConfigBridge({"gradient_clipping": AUTO} if deepspeed_config is None else deepspeed_config)
        self._offload_folder = offload_folder or self._bridge.offload_folder
        self._groups: list[list[Tensor]] = []
        super().__init__(config={}, process_group_backend=process_group_backend, timeout=timeout)

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def handles_gradient_accumulation(self) -> bool:
        return False  # see EnginePrecision

    @contextmanager
    def block_backward_sync(self) -> Generator[None, None, None]:
        # The engine knows where the window ends, and its no_sync refuses sharded gradients.
        yield

    def setup_environment(self) -> None:
        from deepspeed.accelerator import get_accelerator

        found, wanted = get_accelerator().device_name(), self.root_device.type
        if found != wanted:
            raise RuntimeError(
                f"The Trainer runs on {wanted!r}, but DeepSpeed chose {found!r} when it was imported. "
                f"Set the environment variable DS_ACCELERATOR={wanted}."
            )
        precision = engine_precision(self._bridge.config, self.precision_plugin.precision)
        self.precision_plugin = EnginePrecision(cast(Any, precision))
        # The parent class admits only CUDA.
        DDPStrategy.setup_environment(self)
        self._bridge.report(on_deepspeed=True)
        self._bridge.configure_fit(self._module.trainer)
        compat.expire_deepspeed_config(self)
        self._groups = []

    def setup_distributed(self) -> None:
        if self.root_device.type != "cpu":
            return super().setup_distributed()
        # The parent class wants device indices, which CPUs lack.
        reset_seed()
        self.set_world_ranks()
        return compat.init_deepspeed_process_group(self)

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Generator[None, None, None]:
        # Lightning enters this before the config is settled, and ZeRO-3 must place the tensors itself.
        if self._writes_config or self._bridge.config.zero_optimization.stage == 3:
            yield
        else:
            with DDPStrategy.tensor_init_context(self, empty_init):
                yield

    def _format_config(self) -> None:
        if self._writes_config:
            self._bridge = ConfigBridge(self._bridge.values | {"zero_optimization": self._write_zero_section()})
            self._writes_config = False  # later runs find the model already sharded this way
        trainer = self._module.trainer
        swap_folder = self._make_swap_folder(trainer) if "disk" in self._bridge.homes else None
        self.config = native_config(self._bridge, trainer, swap_folder)

    def _write_zero_section(self) -> dict[str, Any]:
        device: Place = "cpu" if self.root_device.type == "cpu" else self.root_device.index
        budgets = default_budgets([] if device == "cpu" else [self.root_device.index], self.num_processes)
        section = sizing.zero_section(
            sizing.sizes_once_built(self._module),
            # Ranks that offloaded differently would hang, so all plan for the tightest.
            {place: self._least(self._budgets.get(place, free)) for place, free in budgets.items()}
            | ({"disk": self._budgets["disk"]} if "disk" in self._budgets else {}),
            device,
            weight_bytes=4 if self.precision_plugin.precision == "32-true" else 2,
            ranks=self.world_size,
            held=-self._least(-psutil.Process().memory_info().rss),
        )
        rank_zero_info(f"DeepSpeed runs with zero_optimization={section}")
        return section

    def _least(self, value: int) -> int:
        return int(self.all_gather(torch.tensor(value, device=self.root_device)).min())

    def _make_swap_folder(self, trainer: Trainer) -> str:
        # DeepSpeed empties the folder as it starts, weights of an earlier run included, so each run gets a new one.
        # The module's weights stay in it, so it lasts as long as the process.
        parent = Path(self._offload_folder or Path(trainer.default_root_dir) / "offload").expanduser().absolute()
        parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(prefix="deepspeed-", dir=parent)
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return folder

    def _module_optimizers(self) -> tuple[list[Optimizer], list[LRSchedulerConfig]]:
        """Return what `configure_optimizers` makes, checked by Lightning. The Trainer gets only the engine's."""
        Strategy.setup_optimizers(self, self._module.trainer)
        made = self.optimizers, self.lr_scheduler_configs
        self.optimizers, self.lr_scheduler_configs = [], []
        return made

    def _initialize_deepspeed_train(self, model: nn.Module) -> None:
        optimizers, schedulers = self._bridge.optimizers(self._module.trainer, *self._module_optimizers())
        engine = self._start_engine(optimizers)
        for config in schedulers:
            point_at(config.scheduler, engine.basic_optimizer)
        self.optimizers, self.lr_scheduler_configs = [engine.optimizer], schedulers

    def _start_engine(self, optimizers: list[Optimizer]) -> Any:
        import deepspeed

        if len(optimizers) != 1:
            raise ValueError(
                f"DeepSpeed takes one optimizer, but configure_optimizers returned {len(optimizers)}. "
                "Use OffloadStrategy, which takes any number."
            )
        optimizer, model = optimizers[0], self._module
        self.config["zero_allow_untested_optimizer"] |= is_elementwise(optimizer)
        if self._bridge.homes[1]:
            optimizer = as_cpu_optimizer(optimizer, self.config)
        self._fill_auto_buckets(model)
        self._groups = [list(group["params"]) for group in optimizer.param_groups if group["params"]]
        given: dict[str, Any] = {"optimizer": optimizer}
        if self._bridge.is_muon:
            self.config["optimizer"], given = muon_section(self._bridge), {"model_parameters": optimizer.param_groups}
        engine, *_ = deepspeed.initialize(
            args=self._engine_arguments(), config=self.config, model=model, dist_init_required=False, **given
        )
        if self._bridge.is_muon:  # DeepSpeed has made new groups, without what a scheduler keeps in them.
            for ours, theirs in zip(optimizer.param_groups, engine.basic_optimizer.param_groups, strict=True):
                theirs |= ours | theirs
        self.model = engine
        compat.configure_deepspeed_checkpointing(self)
        return engine

    def _fill_auto_buckets(self, model: nn.Module) -> None:
        written = self._bridge.values.get("zero_optimization")
        if isinstance(written, dict) and AUTO in written.values():
            settings = sizing.bucket_settings(sizing.ModelSizes.of(model))
            self.config["zero_optimization"] |= {
                key: size for key, size in settings.items() if written.get(key) == AUTO
            }

    def _initialize_deepspeed_inference(self, model: nn.Module) -> None:
        import deepspeed

        keys = ["train_micro_batch_size_per_gpu", "fp16", "bf16", "torch_autocast"]
        keys += ["zero_optimization", "aio"] * self.zero_stage_3
        remove_module_hooks(model)  # those of an earlier engine
        self.model, *_ = deepspeed.initialize(
            args=self._engine_arguments(),
            config={key: self.config[key] for key in keys if key in self.config},
            model=model,
            model_parameters=[],
            dist_init_required=False,
        )

    def _engine_arguments(self) -> argparse.Namespace:
        # The parent class passes the bare index, which is None on the CPU.
        return argparse.Namespace(device_rank=self.root_device.index or 0)

    def save_checkpoint(self, checkpoint: dict, filepath: Any, storage_options: Any = None) -> None:
        filepath = self.broadcast(filepath)
        if self.is_global_zero:
            # DeepSpeed won't overwrite its copy of the swap files, as a second "last.ckpt" requires.
            shutil.rmtree(Path(filepath) / _TAG / "offloaded_tensors", ignore_errors=True)
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        if not (Path(checkpoint_path) / _TAG).is_dir():
            raise ValueError(
                f"{str(checkpoint_path)!r} is not a checkpoint folder that DeepSpeed wrote, and it loads no other. "
                "For an ordinary .ckpt file, use OffloadStrategy, or take the weights with load_from_checkpoint."
            )
        if self.zero_stage_3 and not self._groups:
            # ZeRO-3 keeps the weights in the optimizer's shards, so an engine without an optimizer can't load them.
            remove_module_hooks(self._module)
            own, _ = self._module_optimizers()
            self._start_engine([self._bridge.choose_optimizer(self._module.trainer, optimizer) for optimizer in own])
        if self.zero_stage_3 and self._bridge.homes[1] == "disk":
            return load_nvme_checkpoint(self.model, str(checkpoint_path), _TAG, strict=self._module.strict_loading)
        return super().load_checkpoint(checkpoint_path, weights_only)

    def export_checkpoint(self, filepath: str | os.PathLike, weights_only: bool = False) -> None:
        """Write one ordinary checkpoint file, which stock Lightning and OffloadStrategy load. Call it on every rank.

        Args:
            filepath: Where rank zero writes the file.
            weights_only: Leave out the optimizer, the scheduler and the callbacks, as in Trainer.save_checkpoint.
        """
        if self.lightning_module is None or self.model is self.lightning_module:
            raise RuntimeError("There is nothing to export yet. Call export_checkpoint during or after trainer.fit.")
        if not weights_only and self._module.trainer.state.fn != TrainerFn.FITTING:
            raise RuntimeError(
                "The last run was not a fit, so DeepSpeed holds no optimizer. "
                "Export straight after trainer.fit, or pass weights_only=True."
            )
        if not weights_only and self._bridge.is_muon:
            raise ValueError("The state of DeepSpeed's Muon can't be gathered from its shards. Pass weights_only=True.")
        target = Path(filepath).expanduser()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as scratch:

            def write(checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
                if self.is_global_zero:
                    torch.save(checkpoint, Path(scratch) / "whole")
                    os.replace(Path(scratch) / "whole", target)

            # Going through the Trainer lets the module's and the callbacks' hooks see the whole tensors.
            gatherer = Gatherer(self.model, self._groups, Path(scratch) if self.is_global_zero else None)
            with (
                shadow(self, "lightning_module_state_dict", gatherer.weights),
                shadow(self, "optimizer_state", lambda _: gatherer.optimizer_state()),
                shadow(self, "save_checkpoint", write),
            ):
                self._module.trainer.save_checkpoint(target, weights_only=weights_only)
