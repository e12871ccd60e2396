"""What the engine's modes and guards have in common."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

_PROPERTIES = (
    "shape dtype device layout ndim requires_grad is_leaf grad_fn names itemsize nbytes"
    " is_cpu is_cuda is_meta is_sparse is_nested is_quantized _backward_hooks _post_accumulate_grad_hooks"
)
_METHODS = (
    "size dim numel nelement stride storage_offset element_size __len__ requires_grad_"
    " is_floating_point is_complex is_contiguous is_conj is_neg"
)
# Functions that neither read nor hand out a tensor's values.
METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in _PROPERTIES.split() if hasattr(Tensor, name)]
    + [getattr(Tensor, name) for name in _METHODS.split()]
    + [Tensor.requires_grad.__set__, torch.is_floating_point, torch.is_complex, torch.numel]  # type: ignore[attr-defined]
)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def operands(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yield the tensors among the arguments of a torch function."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from operands(value)
