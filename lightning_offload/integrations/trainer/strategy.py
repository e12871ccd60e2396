"""The one line: `Trainer(strategy=OffloadStrategy())`."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import SingleDeviceStrategy, StrategyRegistry
from lightning.pytorch.trainer.states import TrainerFn

from lightning_offload.bucket import AsyncGradientBucket
from lightning_offload.engine.engine import Engine
from lightning_offload.engine.replicas import Replicas
from lightning_offload.engine.settings import Settings
from lightning_offload.integrations.trainer import building, progress
from lightning_offload.integrations.trainer.attachment import Attachment, default_folder, shows_progress
from lightning_offload.integrations.trainer.flush import flushing
from lightning_offload.integrations.trainer.import_name import repr_with_remedy
from lightning_offload.integrations.trainer.precision import upgrade
from lightning_offload.integrations.trainer.processes import ReplicaStrategy
from lightning_offload.planning.placement import Plan
from lightning_offload.shadow import shadow
from lightning_offload.storage.tensors import CPU

if TYPE_CHECKING:
    from lightning_offload.integrations.deepspeed.bridge import ConfigBridge


class OffloadStrategy(ReplicaStrategy):
    """Trains an unchanged LightningModule that doesn't fit, by spreading it over devices, RAM and disk.

    Args:
        device_map: How to spread the model over a replica's devices: "auto" or "balanced", "balanced_low_0",
            "sequential", or a dict such as {"encoder": 0, "decoder.layers.3": "cpu", "": "disk"}.
        max_memory: The most that the process may hold in each place, such as {0: "10GiB", "cpu": "32GiB"}. By
            default, what is free.
        offload_folder: Where state goes that doesn't fit in RAM. By default, under the Trainer's root folder.
        no_split_module_classes: Names of the classes that move as one block. By default the model's own list, else
            its repeated blocks.
        devices_per_replica: How many devices hold one copy of the model. Each copy gets a process. By default all
            GPUs hold one copy, and on the CPU each device is a process.
        activations: What becomes of the tensors saved for backward: "keep", "offload", "recompute", or "auto" for
            whichever the budgets call for.
        deepspeed_config: A DeepSpeed config to follow, as a path or a dict. DeepSpeed itself is not needed.
    """

    strategy_name = "offload"
    __repr__ = repr_with_remedy

    def __init__(
        self,
        device_map: str | int | Mapping[str, int | str] = "auto",
        max_memory: Mapping[int | str, int | float | str] | None = None,
        offload_folder: str | Path | None = None,
        no_split_module_classes: list[str] | None = None,
        devices_per_replica: int | None = None,
        activations: str = "auto",
        deepspeed_config: dict[str, Any] | str | Path | None = None,
    ) -> None:
        super().__init__(devices_per_replica)
        self._settings = Settings.parse(device_map, max_memory, offload_folder, no_split_module_classes, activations)
        self._bridge: ConfigBridge | None = None
        if deepspeed_config is not None:
            from lightning_offload.integrations.deepspeed import bridge

            self._bridge = bridge.ConfigBridge(deepspeed_config)
            self._settings = _follow(self._bridge, self._settings)
        #: Gradients that the model's own backward functions push here are collected as each backward ends.
        self.bucket = AsyncGradientBucket()
        self.engine: Engine | None = None
        self._attachment: Attachment | None = None
        self._replicas: Replicas | None = None
        self._run = ExitStack()
        self._syncs_gradients = self._buffers_due = True

    @property
    def plan(self) -> Plan | None:
        """The plan in force, or that of the last run."""
        return None if self.engine is None else self.engine.plan

    @property
    def precision_plugin(self) -> Precision:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        # Here and not in the constructor, where a plugin would silently override Trainer(precision=...).
        self._precision_plugin = plugin and upgrade(plugin)

    def _own_settings(self) -> Settings:
        own, first = (
            [each.index for each in self.replicas[rank] if each.type != "cpu"] for rank in (self.local_rank, 0)
        )
        return self._settings.for_replica(own, first)

    # Setting up. What concerns offloading itself is the attachment's.

    def setup_environment(self) -> None:
        super().setup_environment()
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        if self._bridge is not None:
            self.precision_plugin = self._bridge.precision(self.precision_plugin)
            self._bridge.configure(trainer)
        self._run.enter_context(flushing(self.bucket, self.precision_plugin))
        self._attachment = Attachment(trainer, self._own_settings(), self.replicas[self.local_rank], self.num_processes)
        self.engine = self._attachment.engine
        self._replicas = None
        if self.is_distributed:
            self.engine.reduces_gradients = True
            self._replicas = Replicas(self.engine.parts, self.engine.host, self.collective_device)

    def barrier(self, name: str | None = None) -> None:
        super().barrier(name)
        # Lightning calls nothing else of a strategy between setting the module's device and the setup hooks.
        if name == "pre_setup" and self._attachment is not None:
            self._attachment.before_setup_hooks()

    def model_to_device(self) -> None:
        """Do nothing: the plan decides where each tensor goes."""

    def _setup_model(self, model: Any) -> Any:
        if self._replicas is not None:
            assert self.lightning_module is not None and self.engine is not None
            if self._layer_sync and self.lightning_module.trainer.state.fn == TrainerFn.FITTING:
                model = self._layer_sync.apply(model)
                self._run.callback(self._layer_sync.revert, model)
            self._replicas.require_same_model(model)
            with self.engine.watching():
                self.engine.find_mapped_weights(model)
                self._replicas.broadcast([*model.parameters(), *model.buffers()])
        return model

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        if self._bridge is not None:
            self.optimizers, self.lr_scheduler_configs = self._bridge.optimizers(
                trainer, self.optimizers, self.lr_scheduler_configs
            )

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Serve `trainer.init_module()`, which comes before any run."""
        trainer = _calling_trainer()
        show = trainer is not None and shows_progress(trainer)
        folder = default_folder(None if trainer is None else trainer.default_root_dir)
        engine = Engine(self._own_settings(), [CPU], folder, partial(progress.track, enabled=show), self.num_processes)
        with closing(engine), building.building(engine, self.precision_plugin, empty_init, show):
            yield

    # Running

    def on_train_start(self) -> None:
        self.bucket.clear()  # The Tuner starts over after running out of memory in mid-backward.

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with shadow(self, "_syncs_gradients", False):
            yield

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._sync_buffers(training=True)
        return super().training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        self._sync_buffers(training=False)
        return super().validation_step(*args, **kwargs)

    def _sync_buffers(self, training: bool) -> None:
        """Take rank 0's buffers when DistributedDataParallel would: in the step after one that reduced gradients."""
        module = self.lightning_module
        if self._replicas is not None and module is not None and module.trainer.state.fn == TrainerFn.FITTING:
            if self._buffers_due:
                self._replicas.broadcast(list(module.buffers()))
            self._buffers_due = training and self._syncs_gradients and module.automatic_optimization

    def setup_precision_plugin(self) -> None:
        super().setup_precision_plugin()
        if self._replicas is not None:
            plugin = self.precision_plugin
            self._run.enter_context(shadow(plugin, "backward", partial(self._average, plugin.backward)))

    def _average(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        assert self._replicas is not None and self.lightning_module is not None
        params = list(self.lightning_module.parameters())
        with self._replicas.averaging(params) if self._syncs_gradients else nullcontext():
            backward(*args, **kwargs)

    def teardown(self) -> None:
        self._attachment = self._replicas = None
        self._buffers_due = True
        with self._run:
            super().teardown()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"engine": None}


def _calling_trainer() -> Trainer | None:
    """Return the Trainer whose `init_module` is being entered. A strategy has no link to it yet."""
    frames = (
        frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "init_module"
    )
    return next((owner for owner in frames if isinstance(owner, Trainer)), None)


def _follow(bridge: "ConfigBridge", settings: Settings) -> Settings:
    """Take the homes and the folder from a DeepSpeed config, where the arguments leave them open."""
    weights, state = bridge.homes
    if settings.offload_folder is None and bridge.offload_folder is not None:
        settings = replace(settings, offload_folder=Path(bridge.offload_folder).expanduser().absolute())
    if settings.device_map != "auto" or not (weights or state):
        return settings
    # The step runs where the optimizer's state lives, so offloading that offloads the weights too.
    return replace(settings, device_map={"": weights or "cpu"}, state_on_disk=state == "disk")


# Lightning runs a compiled LightningModule only under a few strategies, and this is how it tells.
SingleDeviceStrategy.register(OffloadStrategy)
StrategyRegistry.register("offload", OffloadStrategy, description="Offloading to RAM and disk", override=True)
