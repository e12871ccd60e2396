"""The one line: `Trainer(strategy=OffloadStrategy())`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import ParallelStrategy, SingleDeviceStrategy, Strategy, StrategyRegistry
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.rank_zero import rank_zero_only
from torch import Tensor
from torch.optim import Optimizer

from lightning_offload.bucket import AsyncGradientBucket
from lightning_offload.compat.lightning import layer_sync
from lightning_offload.engine import Settings, uninterrupted
from lightning_offload.integrations.common import building
from lightning_offload.integrations.common.import_name import repr_with_remedy
from lightning_offload.integrations.common.processes import Processes
from lightning_offload.integrations.trainer.flush import flush
from lightning_offload.integrations.trainer.precision import upgrade
from lightning_offload.integrations.trainer.run import Run
from lightning_offload.shadow import shadow

if TYPE_CHECKING:
    from lightning_offload.integrations.deepspeed.bridge import ConfigBridge


class OffloadStrategy(Processes, ParallelStrategy):  # type: ignore[misc]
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
        timeout: How long a rank waits for the others, as it must while rank 0 saves a checkpoint.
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
        timeout: timedelta = timedelta(hours=2),
    ) -> None:
        settings = Settings.parse(device_map, max_memory, offload_folder, no_split_module_classes, activations)
        super().__init__(settings, devices_per_replica, timeout)
        self._bridge: ConfigBridge | None = None
        if deepspeed_config is not None:
            from lightning_offload.integrations.deepspeed import bridge

            self._bridge = bridge.ConfigBridge(deepspeed_config)
            self._settings = _follow(self._bridge, self._settings)
        #: Gradients that the model's own backward functions push here are collected as each backward ends.
        self.bucket = AsyncGradientBucket()
        self._run: Run | None = None
        self._cleanup = ExitStack()
        self._syncs_gradients = self._buffers_due = True

    @property
    def precision_plugin(self) -> Precision:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        # Here and not in the constructor, where a plugin would silently override Trainer(precision=...).
        Strategy.precision_plugin.fset(self, plugin and upgrade(plugin))  # type: ignore[attr-defined]

    reduce = Processes.all_reduce

    def _through_run(self, method: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return stock(*args, **kwargs) if self._run is None else getattr(self._run, method)(stock, *args, **kwargs)

    # Setting up

    def setup_environment(self) -> None:
        if self.is_distributed:
            reset_seed()
        super().setup_environment()
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        if self._bridge is not None:
            self.precision_plugin = self._bridge.precision(self.precision_plugin)
            self._bridge.configure(trainer)
        self._run = Run(trainer, self._own_settings(), self.replicas[self.local_rank], self.num_processes)
        self.engine = self._run.engine
        callbacks, listener = trainer.callbacks, _BatchEnd(self._run)  # type: ignore[attr-defined]
        callbacks.insert(0, listener)
        self._cleanup.callback(_remove_callback, trainer, listener)
        self._cleanup.callback(self.bucket.clear)

    def barrier(self, name: str | None = None) -> None:
        super().barrier(name)
        # Lightning calls nothing else of a strategy between setting the module's device and the setup hooks.
        if name == "pre_setup" and self._run is not None:
            self._run.before_setup_hooks()

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        if self._run is not None:
            with self._run.tensor_init_context(None, empty_init):
                yield
            return
        # This is `trainer.init_module()`, which comes before any run. A strategy has no link to its Trainer yet.
        show, precision = getattr(rank_zero_only, "rank", 0) == 0, self.precision_plugin.tensor_init_context
        with self._engine_before_run(show) as engine, building.building(engine, precision, empty_init, show):
            yield

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._through_run("load_model_state_dict", super().load_model_state_dict, checkpoint, strict)

    def setup(self, trainer: Trainer) -> None:
        self._through_run("setup", super().setup, trainer)

    def model_to_device(self) -> None:
        """Do nothing: the plan decides where each tensor goes."""

    def _setup_model(self, model: Any) -> Any:
        if self.is_distributed:
            assert self.lightning_module is not None and self.engine is not None
            if (sync := layer_sync(self)) and self.lightning_module.trainer.state.fn == TrainerFn.FITTING:
                model = sync.apply(model)
                self._cleanup.callback(sync.revert, model)
            self.engine.replicate(model, self.collective_device, self._timeout)
        return model

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        if self._bridge is not None:
            self.optimizers, self.lr_scheduler_configs = self._bridge.optimizers(
                trainer, self.optimizers, self.lr_scheduler_configs
            )

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._through_run("load_optimizer_state_dict", super().load_optimizer_state_dict, checkpoint)

    # Running

    def on_train_start(self) -> None:
        self.bucket.clear()  # The Tuner starts over after running out of memory in mid-backward.

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with shadow(self, "_syncs_gradients", False):
            yield

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._sync_buffers(training=True)
        return self._through_run("training_step", super().training_step, *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        self._sync_buffers(training=False)
        return self._through_run("evaluation_step", super().validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._through_run("evaluation_step", super().test_step, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._through_run("evaluation_step", super().predict_step, *args, **kwargs)

    def _sync_buffers(self, training: bool) -> None:
        """Take rank 0's buffers when DistributedDataParallel would: in the step after one that reduced gradients."""
        module, replicas = self.lightning_module, self.engine.replicas if self.engine else None
        if replicas is not None and module is not None and module.trainer.state.fn == TrainerFn.FITTING:
            if self._buffers_due:
                replicas.broadcast(list(module.buffers()))
            self._buffers_due = training and self._syncs_gradients and module.automatic_optimization

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        """As `Strategy.backward`, but gradients are whole before `post_backward` calls the user's hooks."""
        module, plugin = self.lightning_module, self.precision_plugin
        assert module is not None and self.engine is not None
        self.pre_backward(closure_loss)
        loss = plugin.pre_backward(closure_loss, module)
        with self.engine.backward(
            loss, list(module.parameters()) if self.is_distributed and self._syncs_gradients else ()
        ):
            plugin.backward(loss, module, optimizer, *args, **kwargs)
        flush(self.bucket, module)
        loss = plugin.post_backward(loss, module)
        self.post_backward(loss)
        return loss

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._through_run("optimizer_step", super().optimizer_step, *args, **kwargs)

    # Saving and ending

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._through_run("state_dict", super().lightning_module_state_dict)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        return self._through_run("state_dict", super().optimizer_state, optimizer)

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self._run is None and self.engine is not None and self.engine.failure is not None:
            raise self.engine.failure
        self._through_run("save_checkpoint", super().save_checkpoint, *args, **kwargs)

    def teardown(self) -> None:
        self._buffers_due = True
        # After an earlier Ctrl-C the run is still here, and Lightning calls this again.
        with uninterrupted(), self._cleanup:
            self._cleanup.callback(setattr, self, "_run", None)
            self._through_run("teardown", super().teardown)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"engine": None, "_run": None, "_cleanup": ExitStack()}


class _BatchEnd(Callback):
    """Lightning tells a strategy when a training batch starts, but not when it ends."""

    def __init__(self, run: Run | None) -> None:
        self._run = run

    def on_train_batch_end(self, *args: Any) -> None:
        if self._run is not None:
            self._run.on_train_batch_end()

    def __reduce__(self) -> tuple[type, tuple[None]]:
        return type(self), (None,)


def _remove_callback(trainer: Any, callback: Callback) -> None:
    trainer.callbacks = [each for each in trainer.callbacks if each is not callback]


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
