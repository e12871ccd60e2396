"""The core's whole surface. It knows nothing of Lightning."""

from lightning_offload.engine.engine import Engine
from lightning_offload.runtime.settings import Settings
from lightning_offload.runtime.signals import uninterrupted

__all__ = ["Engine", "Settings", "uninterrupted"]
