"""Train an unchanged LightningModule that does not fit in memory."""

from typing import TYPE_CHECKING, Any

from lightning_offload.bucket import AsyncGradientBucket
from lightning_offload.integrations.fabric.strategy import FabricOffloadStrategy
from lightning_offload.integrations.trainer.callback import OffloadCallback
from lightning_offload.integrations.trainer.flush import GradientFlush
from lightning_offload.integrations.trainer.monitor import OffloadMonitor
from lightning_offload.integrations.trainer.precision import OffloadPrecision
from lightning_offload.integrations.trainer.strategy import OffloadStrategy
from lightning_offload.planning.dry_run import plan
from lightning_offload.planning.optimizers import register_optimizer
from lightning_offload.planning.result import Plan
from lightning_offload.planning.sizes import BudgetError
from lightning_offload.scaler import BaseGradScaler, ConstantGradScaler, DynamicGradScaler
from lightning_offload.storage.disk import OffloadFolderError

if TYPE_CHECKING:
    from lightning_offload.integrations.deepspeed.strategy import DeepSpeedOffloadStrategy

__all__ = [
    "AsyncGradientBucket",
    "BaseGradScaler",
    "BudgetError",
    "ConstantGradScaler",
    "DeepSpeedOffloadStrategy",
    "DynamicGradScaler",
    "FabricOffloadStrategy",
    "GradientFlush",
    "OffloadCallback",
    "OffloadFolderError",
    "OffloadMonitor",
    "OffloadPrecision",
    "OffloadStrategy",
    "Plan",
    "plan",
    "register_optimizer",
]


def __getattr__(name: str) -> Any:
    # On demand, since reading DeepSpeed configs takes libraries that are slow to import.
    if name == "DeepSpeedOffloadStrategy":
        from lightning_offload.integrations.deepspeed.strategy import DeepSpeedOffloadStrategy

        return DeepSpeedOffloadStrategy
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
