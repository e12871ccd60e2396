"""The one line: `Fabric(strategy=FabricOffloadStrategy())`."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.plugins import Precision
from lightning.fabric.strategies import STRATEGY_REGISTRY, ParallelStrategy, SingleDeviceStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_offload.compat.lightning import BackwardSyncControl, control_backward_sync
from lightning_offload.engine import Engine, Settings
from lightning_offload.integrations.common import building
from lightning_offload.integrations.common.processes import Processes
from lightning_offload.integrations.fabric.models import Replica
from lightning_offload.integrations.fabric.precision_hooks import PrecisionHooks
from lightning_offload.integrations.fabric.run import Run
from lightning_offload.shadow import shadow


class FabricOffloadStrategy(Processes, ParallelStrategy):
    """Runs a Fabric loop whose models don't fit, by spreading them over devices, RAM and disk.

    The arguments are those of `OffloadStrategy`, and the budgets hold for all the models together. A name in
    `device_map` or `no_split_module_classes` applies to each model that has it. The default `offload_folder` lies in
    the working directory.
    """

    def __init__(
        self,
        device_map: str | int | Mapping[str, int | str] = "auto",
        max_memory: Mapping[int | str, int | float | str] | None = None,
        offload_folder: str | Path | None = None,
        no_split_module_classes: list[str] | None = None,
        devices_per_replica: int | None = None,
        activations: str = "auto",
        timeout: timedelta = timedelta(hours=2),
    ) -> None:
        settings = Settings.parse(device_map, max_memory, offload_folder, no_split_module_classes, activations)
        super().__init__(settings, devices_per_replica, timeout)
        control_backward_sync(self, _SyncControl())
        self.run: Run | None = None
        self._defers_placing = False

    @property
    def precision(self) -> Precision:
        return super().precision

    @precision.setter
    def precision(self, plugin: Precision | None) -> None:
        if isinstance(plugin, pl.plugins.Precision):
            raise TypeError(
                f"{type(plugin).__name__} is a plugin for the Trainer. Pass Fabric(precision=...), or a plugin from"
                " lightning.fabric.plugins."
            )
        ParallelStrategy.precision.fset(self, plugin)  # type: ignore[attr-defined]
        self._hooks = None if plugin is None else PrecisionHooks(self, plugin)

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        if type(self) in (FabricOffloadStrategy, _OneProcess):  # Only now is the number of ranks known.
            self.__class__ = FabricOffloadStrategy if self.is_distributed else _OneProcess

    def any_engine(self) -> AbstractContextManager[Engine]:
        """Return the run's engine, or one for a while."""
        if self.run is None or self.engine is None:
            return self._engine_before_run(self.is_global_zero)
        return nullcontext(self.engine)

    # Setting up

    @contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with (
            self._placing_afterwards(),
            self.any_engine() as engine,
            building.building(engine, self.precision.module_init_context, empty_init, self.is_global_zero),
        ):
            yield

    def module_to_device(self, module: nn.Module) -> None:
        """The plan decides where the tensors of a model go. `fabric.to_device` moves any other module."""
        is_arriving = self._hooks is not None and module is self._hooks.arriving
        if not is_arriving and not (self.run is not None and self.run.owns(module)):
            module.to(self.root_device)

    def setup_module_and_optimizers(self, *args: Any, **kwargs: Any) -> Any:
        with self._placing_afterwards():
            return super().setup_module_and_optimizers(*args, **kwargs)

    def setup_module(self, module: nn.Module) -> nn.Module:
        assert self._hooks is not None
        self._hooks.arriving = None
        with self._placing_afterwards():
            run = self._started()
            module = run.add_model(module)
            self.engine = run.engine
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        with self._placing_afterwards():
            self._started().add_optimizer(optimizer)
        return optimizer

    def _started(self) -> Run:
        if self.run is None:
            make_engine = partial(
                building.make_engine,
                devices=self.replicas[self.local_rank],
                local_ranks=self.num_processes,
                show_progress=self.is_global_zero,
            )
            device = self.collective_device if self.is_distributed else None
            self.run = Run(self, self._own_settings(), make_engine, self.precision, device, self._timeout)
        return self.run

    @contextmanager
    def _placing_afterwards(self) -> Iterator[None]:
        """Make one plan for all that the code inside sets up."""
        with shadow(self, "_defers_placing", True):
            yield
        if self.run is not None and not self._defers_placing:
            self.run.place()

    # Running

    def backward(self, *args: Any, **kwargs: Any) -> None:
        """Because this is overridden, Fabric refuses a bare `loss.backward()`, which would average nothing."""
        super().backward(*args, **kwargs)

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        if self.engine is None or not self.engine.gradients.holds_any or norm_type != 2:
            return super().clip_gradients_norm(module, optimizer, max_norm, norm_type, error_if_nonfinite)
        total = self.engine.gradients.clip_norm(self._unscaled(optimizer), max_norm, error_if_nonfinite)
        return total.to(self.root_device, non_blocking=total.is_cpu)

    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        if self.engine is None or not self.engine.gradients.holds_any:
            return super().clip_gradients_value(module, optimizer, clip_val)
        return self.engine.gradients.clamp(self._unscaled(optimizer), clip_val)

    def _unscaled(self, optimizer: Optimizer) -> list[Tensor]:
        self.precision.unscale_gradients(optimizer)
        return list(self.precision.main_params(optimizer))

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        stock = partial(super().optimizer_step, optimizer, **kwargs)
        return stock() if self.run is None else self.run.step(optimizer, stock)

    # Saving, loading and ending

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return super().get_module_state_dict(_unwrapped(module))

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Never save a model that a failed read or write has torn, least of all over a good checkpoint."""
        with self.any_engine() as engine, self._streaming(engine), engine.save():
            if self.engine is not None and self.engine.failure is not None:
                raise self.engine.failure
            super().save_checkpoint(*args, **kwargs)

    def load_checkpoint(self, path: Any, state: Any = None, *args: Any, **kwargs: Any) -> dict[str, Any]:
        with self.any_engine() as engine, self._streaming(engine), ExitStack() as patches:
            # A strategy has no method for loading an optimizer.
            for each in state.values() if isinstance(state, dict) else [state]:
                if isinstance(each, Optimizer):
                    load = partial(building.load_optimizer, engine, each.load_state_dict)
                    patches.enter_context(shadow(each, "load_state_dict", load))
            return super().load_checkpoint(path, state, *args, **kwargs)

    def load_module_state_dict(self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        module = _unwrapped(module)
        with (
            self.any_engine() as engine,
            building.loading_weights(engine, module, state_dict, self.is_global_zero) as state_dict,
        ):
            super().load_module_state_dict(module, state_dict, strict)

    @contextmanager
    def _streaming(self, engine: Engine) -> Iterator[None]:
        stock = self.checkpoint_io
        self.checkpoint_io = building.checkpoint_io(stock, engine, self.is_global_zero)
        try:
            yield
        finally:
            self.checkpoint_io = stock

    def teardown(self) -> None:
        """End the offloading, and leave ordinary models on the CPU. Fabric itself never calls this."""
        run, self.run = self.run, None
        if run is not None:
            run.close(to_host=self.root_device.type != "cpu")
        super().teardown()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"engine": None, "run": None}


class _OneProcess(FabricOffloadStrategy):
    """Counts as a single-device strategy, for which Fabric demands neither `launch()` nor `fabric.backward`."""

    backward = ParallelStrategy.backward


class _SyncControl(BackwardSyncControl):
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return shadow(module, "syncs_gradients", False) if enabled and isinstance(module, Replica) else nullcontext()


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, Replica) else module


SingleDeviceStrategy.register(_OneProcess)
STRATEGY_REGISTRY.register("offload", FabricOffloadStrategy, description="Offloading to RAM and disk", override=True)
