"""Deferred logits once they have their memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_offload.compat.torch import never_compiled, no_torch_dispatch, no_torch_function

_DATA: Any = Tensor.data


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to the tensors among a torch function's arguments."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return [map_tensors(function, item) for item in value]
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


class Logits(Tensor):
    """The object has to stay, since autograd and the user know it, and torch can't take a tensor's Python dispatch
    away. So operators run on an ordinary tensor on the same memory, and give ordinary tensors.
    """

    _plain: Tensor

    def _fill(self) -> Tensor:
        """Give the ordinary tensor, which is outside autograd."""
        return self._plain

    def _adopt(self, plain: Tensor) -> None:
        self._plain = plain
        with no_torch_function(), no_torch_dispatch():
            _DATA.__set__(self, plain)

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = []

        def unwrap(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, Logits):
                return tensor
            plain = tensor._fill()
            before.append((tensor, _geometry(plain)))
            return plain

        with no_torch_function():
            result = func(*map_tensors(unwrap, args), **map_tensors(unwrap, kwargs or {}))
            for tensor, geometry in before:
                if _geometry(tensor._plain) != geometry:  # As by squeeze_() or set_().
                    tensor._adopt(tensor._plain)
        return result

    # Torch refuses the rest to a subclass, or would put the subclass in its result.

    def _ordinary(self) -> Tensor:
        self._fill()
        if self.is_leaf:
            return self.detach().requires_grad_(self.requires_grad)
        with torch.enable_grad():
            return self.view_as(self)

    @property
    def data(self) -> Tensor:
        return self._fill().data

    @data.setter
    def data(self, value: Tensor) -> None:
        self._fill()
        self._adopt(value.data)

    def numpy(self, *, force: bool = False) -> Any:
        return self._ordinary().numpy(force=force)

    def tolist(self) -> Any:
        return self._fill().tolist()

    def as_subclass(self, cls: Any) -> Any:
        return self._ordinary().as_subclass(cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        # The memo goes by id, so it has to keep the original alive.
        ordinary = memo[id(self), "ordinary"] = self._ordinary()
        return ordinary.__deepcopy__(memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._ordinary())


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.untyped_storage()
