"""Lightning's private names. Each is here because Lightning has no public route to what it does."""

import atexit
import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from lightning.fabric import wrappers
from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.strategies.launchers import _SubprocessScriptLauncher as FabricScriptLauncher
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from lightning.fabric.utilities import cloud_io, distributed
from lightning.fabric.utilities.init import _EmptyInit
from lightning.fabric.utilities.optimizer import _optimizer_to_device
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.optimizer import _MockOptimizer
from lightning.pytorch.plugins import AsyncCheckpointIO, LayerSync, Precision
from lightning.pytorch.strategies import DeepSpeedStrategy, ParallelStrategy, Strategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from torch import Tensor, nn
from torch.optim import Optimizer

# The model


def empty_init(enabled: bool | None) -> AbstractContextManager[Any]:
    """Return the context in which `torch.nn.init` does nothing, as `init_module(empty_init=True)` asks."""
    return _EmptyInit(bool(enabled))


@contextmanager
def reporting_device(module: LightningModule, device: torch.device) -> Iterator[None]:
    """Have `module.device` give `device` for a while, without moving a tensor."""
    former, module._device = module._device, device
    try:
        yield
    finally:
        module._device = former


def setup_model(strategy: Strategy, model: nn.Module) -> nn.Module:
    """Return the model as the strategy wraps it, which is a step of `Strategy.setup`."""
    return strategy._setup_model(model)


def layer_sync(strategy: ParallelStrategy) -> LayerSync | None:
    """Return the plugin that `Trainer(sync_batchnorm=True)` or `plugins=` gave the strategy."""
    return strategy._layer_sync


# The step


def is_accumulating(trainer: Trainer) -> bool:
    """Tell whether the running batch only adds to the gradients, with no optimizer step after it."""
    return trainer.fit_loop._should_accumulate()


def before_optimizer_step(plugin: Precision, module: LightningModule, optimizer: Optimizer) -> None:
    """Run the `on_before_optimizer_step` hooks, and then clip the gradients."""
    plugin._after_closure(module, optimizer)


def is_placeholder(optimizer: Optimizer) -> bool:
    """Tell whether this is what Lightning steps when `configure_optimizers` returns None."""
    return isinstance(optimizer, _MockOptimizer)


def should_log(trainer: Trainer) -> bool:
    """Tell whether Lightning writes the running batch's metrics to the loggers."""
    return trainer._logger_connector.should_update_logs


def logged_step(trainer: Trainer) -> int:
    """Return the step under which Lightning logs the running batch. Unlike `global_step`, it counts batches."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


# Checkpoints

#: What Lightning passes to `torch.load` unless told otherwise: False before 2.6, and torch's own default from then on.
WEIGHTS_ONLY: bool | None = inspect.signature(cloud_io._load).parameters["weights_only"].default
#: Before Lightning 2.5.4, the plugin writes tensors while training changes them, and `teardown` ends it for good.
ASYNC_IO_TAKES_SNAPSHOTS = hasattr(inspect.getmodule(AsyncCheckpointIO), "_clone_tensor")


def download_checkpoint(url: str, weights_only: bool | None) -> dict[str, Any]:
    return cloud_io._load(url, lambda storage, _: storage, weights_only)


# Processes


def use_subprocess_launcher(strategy: Any, processes: int, nodes: int) -> None:
    """Have the strategy start a node's other processes by running the script again, as DDP does."""
    assert strategy.cluster_environment is not None
    launcher: Any = _SubprocessScriptLauncher if isinstance(strategy, Strategy) else FabricScriptLauncher
    strategy._launcher = launcher(strategy.cluster_environment, processes, nodes)


def init_process_group(environment: ClusterEnvironment, backend: str, **options: Any) -> None:
    """Join the default process group unless there is one, and leave it at exit. The options are torch's."""
    distributed._init_dist_connection(environment, backend, **options)
    # gloo's threads abort the process if they outlive the interpreter. Lightning sees to NCCL's alone.
    atexit.unregister(distributed._destroy_dist_connection)
    atexit.register(distributed._destroy_dist_connection)


def all_reduce(tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
    """Reduce in place by any `reduce_op` that `self.log` takes. Without a process group, do nothing."""
    return distributed._sync_ddp_if_available(tensor, group, reduce_op)


# Fabric

BackwardSyncControl = _BackwardSyncControl


def control_backward_sync(strategy: Any, control: BackwardSyncControl) -> None:
    """Have `fabric.no_backward_sync` call `control`."""
    strategy._backward_sync_control = control


def is_backward_check(hook: object) -> bool:
    """Tell the hook that Fabric puts on a model's outputs. It checks who calls backward, and reads no gradient."""
    return getattr(hook, "func", None) is wrappers._backward_hook


def optimizer_to_host(optimizer: Optimizer) -> None:
    _optimizer_to_device(optimizer, torch.device("cpu"))


# Lightning's DeepSpeed strategy


def init_deepspeed_process_group(strategy: DeepSpeedStrategy) -> None:
    """Join the default process group through DeepSpeed, which keeps a record of its own."""
    strategy._init_deepspeed_distributed()


def expire_deepspeed_config(strategy: DeepSpeedStrategy) -> None:
    """Have the next run call `_format_config` again, which Lightning does only once."""
    strategy._config_initialized = False


def configure_deepspeed_checkpointing(strategy: DeepSpeedStrategy) -> None:
    """Hand the config's `activation_checkpointing` section to DeepSpeed."""
    strategy._set_deepspeed_activation_checkpointing()
