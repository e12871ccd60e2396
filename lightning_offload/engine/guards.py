"""Let the engine be late without anybody noticing.

Note [Guards]
A gradient may be held in compact form, and an update may run behind the next forward. Both are safe because the
tensor's class is swapped for one that catches up first: reading `.grad` makes the real gradient, and any use of a
tensor that awaits an update finishes that update. The object, its memory and its place in autograd stay the same.

Torch's functions ask a class for `__torch_function__`. Other C++ code, such as an extension, DLPack or TorchScript,
only checks `isinstance(x, Tensor)`. So a late tensor's class has no `Tensor` in its MRO, which makes Python ask the
object for its `__class__`, and that catches up too. Nothing guards another tensor on the same memory, so the stepper
updates aliased tensors at once.
"""

import inspect
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from lightning_offload.engine.modes import METADATA
from lightning_offload.storage.tensors import is_private


class GradientKeeper(Protocol):
    def reveal(self, param: Tensor) -> None:
        """Make the real `.grad` current."""

    def replace(self, param: Tensor, grad: Tensor | None) -> None:
        """Drop what is held, because the user sets `.grad`."""

    def rehome(self, param: Tensor) -> None:
        """Bring a parameter whose `.data` the user has set back to its home."""


# By the id of a tensor. Each entry's owner holds the tensor for as long as the entry stands.
_KEEPERS: dict[int, GradientKeeper] = {}
_UPDATES: dict[int, Callable[[], None]] = {}
_NEVER_LATE: set[int] = set()

_GRAD: Any = torch._C.TensorBase.grad
DATA: Any = torch._C.TensorBase.data
_CLASS = vars(object)["__class__"]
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

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(nn.Parameter(self.detach(), self.requires_grad))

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


def _caught_up(tensor: Any) -> Any:
    # Compiled code is bound to its inputs' classes, and would be compiled again for each late weight that it gets.
    if torch._guards.CompileContext.try_get():
        _NEVER_LATE.update(_KEEPERS)
        _catch_up_all()
    catch_up([tensor])
    return tensor


class _Unrelated(type(nn.Parameter)):  # type: ignore[misc]
    def mro(cls) -> list[type]:
        return [cls, torch._C.TensorBase, object] if "_on_time" in vars(cls) else super().mro()


def _late_class(real: Any) -> type:
    """Make a class that behaves as `real` and has its layout, but is not known as a subclass of it."""
    # Python ignores a `__class__` that is the object's type, which `real` is by then.
    answer = type(real.__name__, (real,), {})

    def get_class(self: Tensor) -> type:
        _caught_up(self)
        return answer

    members = {name: value for base in real.__mro__[-3::-1] for name, value in vars(base).items()}
    del members["__weakref__"]
    members |= {
        "__torch_function__": classmethod(_catch_up_first),
        "__class__": property(get_class),
        "__dict__": property(lambda self: vars(_caught_up(self))),
        "__getattr__": lambda self, name: object.__getattribute__(_caught_up(self), name),
        # This one checks nothing, and the next two look at type(self) before they call anything that would catch up.
        "as_subclass": lambda self, cls: real.as_subclass(_caught_up(self), cls),
        "__deepcopy__": lambda self, memo: real.__deepcopy__(_caught_up(self), memo),
        "__reduce_ex__": lambda self, protocol: real.__reduce_ex__(_caught_up(self), protocol),
    }
    late = _Unrelated(real.__name__, (real,), members)
    # torch checks the MRO of a new class, and Python works it out again when the bases are set.
    late._on_time, late.__bases__ = real, late.__bases__
    return late


_LATE = {real: _late_class(real) for real in (Tensor, OffloadedParameter)}


def can_guard(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter, OffloadedParameter)


def keep_gradient(param: Tensor, keeper: GradientKeeper | None) -> None:
    """Send reads and writes of `param.grad` to `keeper`, or stop doing so."""
    if keeper is None:
        del _KEEPERS[id(param)]
        _NEVER_LATE.discard(id(param))
    else:
        _KEEPERS[id(param)] = keeper
    param.__class__ = nn.Parameter if keeper is None else OffloadedParameter


def await_update(tensors: Iterable[Tensor], finish: Callable[[], None]) -> None:
    """Have `finish` called before anybody uses one of `tensors`. It must call `updated`."""
    for tensor in tensors:
        _UPDATES[id(tensor)] = finish
        _CLASS.__set__(tensor, _LATE[type(tensor)])


def updated(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if id(tensor) in _UPDATES:
            _CLASS.__set__(tensor, type(tensor)._on_time)  # type: ignore[attr-defined]
            del _UPDATES[id(tensor)]


def may_be_late(tensor: Tensor) -> bool:
    """Tell whether every way to the tensor's values passes its class."""
    if type(tensor) not in _LATE or id(tensor) in _NEVER_LATE or not is_private(tensor):
        return False
    # C++ may hold the tensor itself, as a TorchScript module does. Autograd's node does too, and never reads it.
    node = get_gradient_edge(tensor).node if tensor.requires_grad else None
    return tensor._use_count() == 1 + (node is not None)  # type: ignore[attr-defined]


def is_late(tensor: Tensor) -> bool:
    return id(tensor) in _UPDATES


def catch_up(values: Iterable[Any]) -> bool:
    """Finish the updates that the tensors among `values` await, and tell whether there were any."""
    found = False
    for value in values if _UPDATES else ():
        if finish := _UPDATES.get(id(value)):
            finish()
            found = True
    return found


def _catch_up_all() -> None:
    for finish in list(_UPDATES.values()):
        finish()


if hasattr(os, "register_at_fork"):
    # A DataLoader worker has none of the threads that an update waits for.
    os.register_at_fork(before=_catch_up_all)
