"""Let the engine be late without anybody noticing.

Note [Guards]
A gradient may be held in compact form, and an update may run behind the next forward. Both are safe because the
tensor's class is swapped for a subclass that catches up first: reading `.grad` makes the real gradient, and any use of
a tensor that awaits an update finishes that update. The object, its memory and its place in autograd stay the same.
A dispatch mode covers what bypasses the class. Another tensor on the same memory may be read without either, through
NumPy for one, so the stepper updates aliased tensors at once.
"""

import inspect
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_offload.engine.modes import METADATA, operands
from lightning_offload.memory.tensors import storage_id


class GradientKeeper(Protocol):
    def reveal(self, param: Tensor) -> None:
        """Make the real `.grad` current."""

    def replace(self, param: Tensor, grad: Tensor | None) -> None:
        """Drop what is held, because the user sets `.grad`."""

    def rehome(self, param: Tensor) -> None:
        """Bring a parameter whose `.data` the user has set back to its home."""


# By the id of a parameter, and of a storage. Each entry's owner holds the tensor for as long as the entry stands.
_KEEPERS: dict[int, GradientKeeper] = {}
_UPDATES: dict[int, Callable[[], None]] = {}

_GRAD: Any = torch._C.TensorBase.grad
DATA: Any = torch._C.TensorBase.data
_ZERO_GRADS = {inspect.unwrap(owner.zero_grad).__code__ for owner in (nn.Module, torch.optim.Optimizer)}


def real_grad(param: Tensor) -> Tensor | None:
    with torch._C.DisableTorchFunction():
        return _GRAD.__get__(param)


def set_real_grad(param: Tensor, grad: Tensor | None) -> None:
    with torch._C.DisableTorchFunction():
        _GRAD.__set__(param, grad)


class OffloadedParameter(nn.Parameter):
    """A parameter whose gradient the engine keeps."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)  # Copies are made with type(self), and nobody keeps their gradients.

    @property
    def grad(self) -> Tensor | None:
        if keeper := _KEEPERS.get(id(self)):
            caller = sys._getframe(1)
            # zero_grad() reads each gradient only to drop it. Making it first would cost a pass over the disk.
            if caller.f_code in _ZERO_GRADS and caller.f_locals["set_to_none"]:
                keeper.replace(self, None)
            else:
                catch_up([self])
                keeper.reveal(self)
        return real_grad(self)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if keeper := _KEEPERS.get(id(self)):
            keeper.replace(self, grad)
        else:
            set_real_grad(self, grad)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad

    @property
    def data(self) -> Tensor:
        return DATA.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        catch_up([value])
        DATA.__set__(self, value)
        # Torch functions are off while the engine itself moves tensors.
        if (keeper := _KEEPERS.get(id(self))) and not torch._C._is_torch_function_all_disabled():
            keeper.rehome(self)

    def detach(self) -> Tensor:
        detached = super().detach()
        # Parameter(p) insists that a subclass survives this call.
        if sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
            return Tensor._make_subclass(OffloadedParameter, detached)
        return detached


@torch._disable_dynamo
def _catch_up_first(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if func not in METADATA and catch_up(torch.utils._pytree.tree_leaves((args, kwargs))):
        return func(*args, **kwargs)
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


class _LateParameter(OffloadedParameter):
    __torch_function__: Any = classmethod(_catch_up_first)


class _LateTensor(Tensor):
    __torch_function__: Any = classmethod(_catch_up_first)

    # Both of these look at type(self) before they call anything that would catch up.
    def __deepcopy__(self, memo: Any) -> Any:
        catch_up([self])
        return Tensor.__deepcopy__(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        catch_up([self])
        return Tensor.__reduce_ex__(self, protocol)


def can_guard(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter, OffloadedParameter)


def keep_gradient(param: Tensor, keeper: GradientKeeper | None) -> None:
    """Send reads and writes of `param.grad` to `keeper`, or stop doing so."""
    if keeper is None:
        del _KEEPERS[id(param)]
    else:
        _KEEPERS[id(param)] = keeper
    param.__class__ = nn.Parameter if keeper is None else OffloadedParameter


def await_update(tensors: Iterable[Tensor], finish: Callable[[], None]) -> None:
    """Have `finish` called before anybody uses one of `tensors`. It must call `updated`."""
    for tensor in tensors:
        _UPDATES[storage_id(tensor)] = finish
        tensor.__class__ = _LateParameter if isinstance(tensor, nn.Parameter) else _LateTensor


def updated(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if _UPDATES.pop(storage_id(tensor), None):
            tensor.__class__ = OffloadedParameter if isinstance(tensor, nn.Parameter) else Tensor


def _update_of(value: object) -> Callable[[], None] | None:
    return _UPDATES.get(storage_id(value)) if isinstance(value, Tensor) and torch._C._has_storage(value) else None


def is_late(tensor: Tensor) -> bool:
    return bool(_UPDATES) and _update_of(tensor) is not None


def catch_up(values: Iterable[Any]) -> bool:
    """Finish the updates that the tensors among `values` await, and tell whether there were any."""
    found = False
    for value in values if _UPDATES else ():
        if finish := _update_of(value):
            finish()
            found = True
    return found


class Readers(TorchDispatchMode):
    """Guards against the C++ entry points that don't ask a tensor's class: `torch.tensor(p)`, TorchScript, vmap."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        catch_up(operands((*args, *kwargs.values())))
        return func(*args, **kwargs)

    def switch(self, on: bool) -> bool:
        """Go on or off, wherever in the stack, and return the former state."""
        depth = torch._C._len_torch_dispatch_stack()
        was_on = any(torch._C._get_dispatch_stack_at(index) is self for index in range(depth))
        if on != was_on:
            others = [
                mode for mode in [torch._C._pop_torch_dispatch_stack(None) for _ in range(depth)] if mode is not self
            ]
            for mode in [self] * on + others[::-1]:
                torch._C._push_on_torch_dispatch_stack(mode)
        return was_on


def _catch_up_all() -> None:
    for finish in list(_UPDATES.values()):
        finish()


if hasattr(os, "register_at_fork"):
    # A DataLoader worker has none of the threads that an update waits for.
    os.register_at_fork(before=_catch_up_all)
