"""Let the engine be late without anybody noticing.

Note [Guards]
A gradient may be held in compact form, and an update may run behind the next forward. Both are safe because the
tensor's class is swapped for a subclass that catches up first: reading `.grad` makes the real gradient, and any use of
a tensor that awaits an update finishes that update. The object, its memory and its place in autograd stay the same.
Another tensor on the same memory has no guard, so the stepper updates aliased tensors at once.
"""

import inspect
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lightning_offload.engine.modes import METADATA, LastingMode, operands


class GradientKeeper(Protocol):
    def reveal(self, param: Tensor) -> None:
        """Make the real `.grad` current."""

    def replace(self, param: Tensor, grad: Tensor | None) -> None:
        """Drop what is held, because the user sets `.grad`."""


# By id: every entry's owner holds the tensor, and removes the entry before it lets go.
_KEEPERS: dict[int, GradientKeeper] = {}
_UPDATES: dict[int, Callable[[], None]] = {}

_GRAD: Any = torch._C.TensorBase.grad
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

    @property  # type: ignore[override]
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

    _grad = grad  # type: ignore[assignment]


def _catch_up_first(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if func not in METADATA and catch_up(torch.utils._pytree.tree_leaves((args, kwargs))):
        return func(*args, **kwargs)
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


class _LateParameter(OffloadedParameter):
    __torch_function__ = classmethod(_catch_up_first)  # type: ignore[assignment]


class _LateTensor(Tensor):
    __torch_function__ = classmethod(_catch_up_first)  # type: ignore[assignment]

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
        _UPDATES[id(tensor)] = finish
        tensor.__class__ = _LateParameter if isinstance(tensor, nn.Parameter) else _LateTensor


def updated(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if _UPDATES.pop(id(tensor), None):
            tensor.__class__ = OffloadedParameter if isinstance(tensor, nn.Parameter) else Tensor


def is_late(tensor: Tensor) -> bool:
    return id(tensor) in _UPDATES


def catch_up(tensors: Iterable[Any]) -> bool:
    """Finish the updates that `tensors` await, and tell whether there were any."""
    found = False
    for tensor in tensors if _UPDATES else ():
        if finish := _UPDATES.get(id(tensor)):
            finish()
            found = True
    return found


# These copy or alias their argument without asking its class.
_BLIND = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.data.__set__}  # type: ignore[attr-defined]


class Readers(LastingMode):
    """Guards the few functions that bypass a tensor's class, and lets late updates go on between operators."""

    def __init__(self, make_progress: Callable[[], None]) -> None:
        super().__init__()
        self._make_progress = make_progress

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and _UPDATES:
            if func in _BLIND:
                catch_up(operands((*args, *kwargs.values())))
            self._make_progress()
        return func(*args, **kwargs)


def _catch_up_all() -> None:
    for finish in list(_UPDATES.values()):
        finish()


if hasattr(os, "register_at_fork"):
    # A DataLoader worker has none of the threads that an update waits for.
    os.register_at_fork(before=_catch_up_all)
