"""Train an unchanged LightningModule that does not fit in memory."""

from lightning_offload.adapters.flush import GradientFlush
from lightning_offload.adapters.precision import OffloadPrecision
from lightning_offload.bucket import AsyncGradientBucket
from lightning_offload.scaler import BaseGradScaler, ConstantGradScaler, DynamicGradScaler

__all__ = [
    "AsyncGradientBucket",
    "BaseGradScaler",
    "ConstantGradScaler",
    "DynamicGradScaler",
    "GradientFlush",
    "OffloadPrecision",
]
