"""Offloading as a callback, for a Trainer that keeps its stock strategy."""

from collections.abc import Mapping
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_offload.engine.engine import Engine
from lightning_offload.engine.settings import Settings
from lightning_offload.integrations.trainer.attachment import Attachment
from lightning_offload.integrations.trainer.import_name import require_lightning
from lightning_offload.planning.placement import Plan


class OffloadCallback(Callback):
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

    @property
    def plan(self) -> Plan | None:
        """The plan in force, or that of the last run."""
        return None if self.engine is None else self.engine.plan

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_lightning(self, trainer)
        strategy = trainer.strategy
        if "model_to_device" in vars(strategy):
            raise ValueError(
                "This Trainer offloads already. Use either OffloadStrategy or one OffloadCallback, not both."
            )
        if SingleDeviceStrategy not in type(strategy).__mro__ or type(strategy).setup is not SingleDeviceStrategy.setup:
            raise ValueError(
                f"OffloadCallback works under the stock single-device strategy, but this Trainer uses"
                f" {type(strategy).__name__}. Pass Trainer(strategy=OffloadStrategy(...)) instead, or devices=1."
            )
        device = strategy.root_device
        indices = [] if device.type == "cpu" else [device.index]
        # The attachment undoes itself in the strategy's teardown, which Lightning runs after an exception too.
        attachment = Attachment(trainer, self._settings.for_replica(indices, indices), [device])
        self.engine = attachment.engine
        attachment.before_setup_hooks()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "engine": None}
