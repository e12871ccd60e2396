"""The private names of torchao. Its optimizers are only ever met as instances, so it isn't imported."""

from typing import Any

from torch import Tensor


def torchao_moment(optimizer: Any, like: Tensor, signed: bool) -> Any:
    """Return the zeros with which one of its Adams starts a moment: quantized, unless the tensor is small or odd."""
    return optimizer._new_buffer(like, signed)
