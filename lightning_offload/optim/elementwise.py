"""The name under which the controller asks which optimizers are streamed."""

from lightning_offload.planning.optimizers import is_streamed as is_elementwise

__all__ = ["is_elementwise"]
