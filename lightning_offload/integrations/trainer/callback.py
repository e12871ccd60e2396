"""Offloading as a callback, for a Trainer that keeps its stock strategy."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from torch import Tensor

from lightning_offload.engine import Engine, Settings, uninterrupted
from lightning_offload.integrations.common.import_name import EitherCallback, either, inherits
from lightning_offload.integrations.trainer.run import Run
from lightning_offload.integrations.trainer.strategy import OffloadStrategy
from lightning_offload.planning.result import Plan
from lightning_offload.shadow import shadow

# The strategy's methods that would move or touch every parameter, and the method of `Run` that takes each one's place.
_PATCHED = {
    **{name: name for name in ("tensor_init_context", "load_model_state_dict", "setup", "load_optimizer_state_dict")},
    **{name: name for name in ("training_step", "optimizer_step", "save_checkpoint")},
    **dict.fromkeys(("validation_step", "test_step", "predict_step"), "evaluation_step"),
    **dict.fromkeys(("lightning_module_state_dict", "optimizer_state"), "state_dict"),
}


class OffloadCallback(EitherCallback):
    """Offloads what doesn't fit to RAM and disk, under the stock single-device strategy.

    List it before any callback that copies the model, such as WeightAveraging.

    Args:
        device_map: "auto" places the model by the budgets. A dict such as {"encoder": 0, "": "disk"} names the home of
            each module: the device, "cpu" or "disk".
        max_memory: The most that the process may hold in each place, such as {0: "10GiB", "cpu": "32GiB"}. By
            default, what is free.
        offload_folder: Where state goes that doesn't fit in RAM. By default, under the Trainer's root folder.
        no_split_module_classes: Names of the classes that move as one block. By default the model's own list, else
            its repeated blocks.
        activations: What becomes of the tensors saved for backward: "keep", "offload", "recompute", or "auto" for
            whichever the budgets call for.
    """

    def __init__(
        self,
        device_map: str | int | Mapping[str, int | str] = "auto",
        max_memory: Mapping[int | str, int | float | str] | None = None,
        offload_folder: str | Path | None = None,
        no_split_module_classes: list[str] | None = None,
        activations: str = "auto",
    ) -> None:
        self._settings = Settings.parse(device_map, max_memory, offload_folder, no_split_module_classes, activations)
        self.engine: Engine | None = None
        self._run: Run | None = None

    @property
    def plan(self) -> Plan | None:
        """The plan in force, or that of the last run."""
        return None if self.engine is None else self.engine.plan

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        if "model_to_device" in vars(strategy) or isinstance(strategy, OffloadStrategy):
            raise ValueError(
                "This Trainer offloads already. Use either OffloadStrategy or one OffloadCallback, not both."
            )
        is_single = any(cls in type(strategy).__mro__ for cls in either(SingleDeviceStrategy))
        if not is_single or not inherits(strategy, "setup", SingleDeviceStrategy):
            raise ValueError(
                f"OffloadCallback works under the stock single-device strategy, but this Trainer uses"
                f" {type(strategy).__name__}. Pass Trainer(strategy=OffloadStrategy(...)) instead, or devices=1."
            )
        device = strategy.root_device
        indices = [] if device.type == "cpu" else [device.index]
        self._run = Run(trainer, self._settings.for_replica(indices, indices), [device])
        self.engine = self._run.engine
        self._patch(strategy, self._run)
        self._run.before_setup_hooks()

    def _patch(self, strategy: Strategy, run: Run) -> None:
        """Shadow methods on the instances alone, until the teardown that Lightning runs after an exception too."""
        patches, plugin = ExitStack(), strategy.precision_plugin
        if isinstance(vars(strategy).get("save_checkpoint"), _Refusal):
            del strategy.save_checkpoint

        def backward(stock: Callable[..., None], loss: Tensor, *args: Any, **kwargs: Any) -> None:
            with run.engine.backward(loss):
                stock(loss, *args, **kwargs)

        def teardown(stock: Callable[[], None]) -> None:
            # After an earlier Ctrl-C the patches are still here, and Lightning calls this again.
            with uninterrupted(), patches:
                self._run = None
                run.teardown(stock)
            if run.engine.failure is not None:
                vars(strategy)["save_checkpoint"] = _Refusal(run.save_checkpoint, strategy.save_checkpoint)

        wrappers = {name: getattr(run, method) for name, method in _PATCHED.items()} | {"teardown": teardown}
        for name, wrapper in wrappers.items():
            patches.enter_context(shadow(strategy, name, partial(wrapper, getattr(strategy, name))))
        patches.enter_context(shadow(strategy, "model_to_device", lambda: None))
        patches.enter_context(shadow(plugin, "backward", partial(backward, plugin.backward)))

    def on_train_batch_end(self, *args: Any) -> None:
        if self._run is not None:
            self._run.on_train_batch_end()

    def on_after_setup(self, **_: object) -> None:
        """Of the hooks that Fabric calls, this comes first. `setup_module` calls none."""
        raise TypeError(
            "OffloadCallback works under the Trainer only. Pass Fabric(strategy=FabricOffloadStrategy(...)) instead."
        )

    def on_after_optimizer_step(self, **_: object) -> None:
        self.on_after_setup()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "engine": None, "_run": None}


class _Refusal(partial[None]):
    """Stays on the strategy after a run that has left the model's state incomplete."""
