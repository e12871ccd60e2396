"""Hear of every use of a tensor before it happens.

Note [Guards]
A guarded tensor is the same object, on the same memory and in the same place in autograd. Only its class is swapped,
for one that first tells the tensor's owner. Methods and properties do so themselves, and torch's functions ask a class
for `__torch_function__`. Other C++ code, such as an extension, `autograd.Function` or DLPack, only checks
`isinstance(x, Tensor)`. So the guard's class has no `Tensor` in its MRO, which makes Python ask the object for its
`__class__`, and that tells the owner too. The call itself runs with the tensor's own class back in place.

Nothing guards another tensor on the same memory, so owners count those. Where `work()` finds that this Python or torch
behaves otherwise, nothing is guarded, and no shortcut that needs a guard is taken.
"""

import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lightning_offload.compat import torch as compat


class Owner(Protocol):
    def call(self, name: str, func: Any, args: Any, kwargs: Any, guarded: list[tuple[Tensor, Any]]) -> Any:
        """Run a function, or "set name" for a property. `guarded` lists its guarded arguments with their owners."""

    def unknown_use(self, tensor: Tensor) -> None:
        """Prepare for code that may do anything with the tensor."""


# These concern the object and not its values, so they never reach an owner.
METADATA = frozenset(
    """shape dtype layout ndim requires_grad is_leaf grad_fn names itemsize nbytes is_meta is_sparse is_nested
    is_quantized size dim ndimension numel nelement element_size __len__ is_floating_point is_complex is_conj is_neg
    requires_grad_ grad _grad register_hook register_post_accumulate_grad_hook retain_grad retains_grad""".split()
) | {"set requires_grad", *compat.GRADIENT_HOOKS}
_LEFT_ALONE = frozenset(
    """__new__ __init__ __init_subclass__ __hash__ __class__ __dict__ __weakref__ __slots__ __torch_function__
    __torch_dispatch__ __getattr__ __getattribute__ __setattr__ __delattr__ __del__""".split()
)
_CLASS: Any = vars(object)["__class__"]
_OWNERS: dict[int, Owner] = {}  # By the id of a tensor. An owner unguards or forgets a tensor before it dies.
_REAL: dict[type, type] = {}
_AS_SUBCLASS: Any = Tensor.as_subclass
# Each is called, once, before the next use of any guarded tensor.
before_next_use: list[Callable[[], None]] = []


def guard(tensor: Tensor, owner: Owner) -> None:
    if not _OWNERS and "as_subclass" not in vars(Tensor):
        Tensor.as_subclass = _as_subclass  # type: ignore[method-assign, assignment]
    if type(tensor) not in _REAL:
        _CLASS.__set__(tensor, _guard_class(type(tensor)))
    _OWNERS[id(tensor)] = owner


def unguard(tensor: Tensor) -> None:
    forget(id(tensor))
    if real := _REAL.get(type(tensor)):
        _CLASS.__set__(tensor, real)


def forget(identity: int) -> None:
    if _OWNERS.pop(identity, None) is not None and not _OWNERS and vars(Tensor).get("as_subclass") is _as_subclass:
        del Tensor.as_subclass


def _as_subclass(self: Tensor, cls: Any) -> Any:
    """`Tensor.as_subclass(x, cls)` is the one public call that asks nothing of the class of `x`."""
    return call("as_subclass", _AS_SUBCLASS, (self, cls), {}) if type(self) in _REAL else _AS_SUBCLASS(self, cls)


def owner_of(tensor: Tensor) -> Any:
    return _OWNERS.get(id(tensor))


def is_guarded(tensor: Tensor) -> bool:
    return type(tensor) in _REAL


def class_of(tensor: Tensor) -> type:
    return _REAL.get(type(tensor), type(tensor))


def imitate(alias: Tensor, tensor: Tensor) -> None:
    """Give `alias` the guard's class of `tensor` until its first use. `nn.Parameter(x)` insists that `detach` does."""
    if type(tensor) in _REAL and class_of(tensor) in (Tensor, nn.Parameter):
        _CLASS.__set__(alias, type(tensor))


@contextmanager
def lifted(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Give tensors their own classes for a while."""
    classes = [(tensor, cls) for tensor in tensors if (cls := type(tensor)) in _REAL]
    for tensor, cls in classes:
        _CLASS.__set__(tensor, _REAL[cls])
    try:
        yield
    finally:
        for tensor, _ in classes:
            if (owner := _OWNERS.get(id(tensor))) is not None:
                guard(tensor, owner)


def _owner_for_use(tensor: Tensor) -> Owner | None:
    owner = _OWNERS.get(id(tensor))
    if owner is None:  # See `imitate`.
        _CLASS.__set__(tensor, Tensor)
        if compat.is_marked_as_parameter(vars(tensor)):
            _CLASS.__set__(tensor, nn.Parameter)
    return owner


def _collect(values: Iterable[Any], guarded: list[tuple[Tensor, Any]]) -> None:
    for value in values:
        if type(value) in _REAL:
            if (owner := _owner_for_use(value)) is not None:
                guarded.append((value, owner))
        elif issubclass(type(value), (list, tuple)):
            _collect(value, guarded)


def _dispatch(name: str, func: Any, args: Any, kwargs: Any) -> Any:
    while before_next_use:
        before_next_use.pop()()
    if compat.thread.depth:
        return func(*args, **kwargs)
    if name in METADATA:
        with compat.internal():
            return func(*args, **kwargs)
    guarded: list[tuple[Tensor, Any]] = []
    _collect((*args, *kwargs.values()), guarded)
    return guarded[0][1].call(name, func, args, kwargs, guarded) if guarded else func(*args, **kwargs)


# The compiler would otherwise trace these frames, wherever compiled code falls back to Python.
_dispatch_uncompiled = compat.never_compiled(_dispatch)


def call(name: str, func: Any, args: Any, kwargs: Any) -> Any:
    """Run a function through the owners of the guarded tensors among its arguments."""
    if compat.compiler_is_watching():
        return _dispatch_uncompiled(name, func, args, kwargs)
    return _dispatch(name, func, args, kwargs)


def _torch_function(cls: type, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        name = "set " * (name == "__set__") + getattr(func.__self__, "__name__", "")
    elif name == "grad":
        name = "autograd.grad"
    return call(name, func, args, kwargs or {})


def _forwarding(name: str, func: Any) -> Any:
    def forward(*args: Any, **kwargs: Any) -> Any:
        if compat.thread.depth and not before_next_use:  # The engine's own calls are most of all.
            return func(*args, **kwargs)
        return call(name, func, args, kwargs)

    return forward


def _get_class(tensor: Tensor) -> type:
    if not compat.thread.depth and (owner := _owner_for_use(tensor)) is not None:
        owner.unknown_use(tensor)
    # Python ignores a `__class__` that is the object's type, which it is if the guard has just been lifted.
    return _REAL.get(type(tensor)) or _subclass(type(tensor))


@cache
def _subclass(real: Any) -> type:
    return type(real)(real.__name__, (real,), {})


def _set_class(tensor: Tensor, cls: type) -> None:
    _CLASS.__set__(tensor, _guard_class(cls) if id(tensor) in _OWNERS else cls)


def _get_attributes(tensor: Tensor) -> dict[str, Any]:
    with lifted([tensor]):
        return vars(tensor)


@cache
def _guard_class(real: Any) -> type:
    class Unrelated(type(real)):  # type: ignore[misc]
        def mro(cls) -> list[type]:
            return [cls, compat.TensorBase, object] if cls in _REAL else super().mro()

    members: dict[str, Any] = {}
    for name, value in {name: value for base in real.__mro__[-2::-1] for name, value in vars(base).items()}.items():
        if name in _LEFT_ALONE or isinstance(value, types.WrapperDescriptorType):  # Indexing asks for the hook.
            continue
        if isinstance(value, types.FunctionType | types.MethodDescriptorType):
            members[name] = _forwarding(name, value)
        elif isinstance(value, property | types.GetSetDescriptorType):
            getter, setter = _forwarding(name, value.__get__), _forwarding(f"set {name}", value.__set__)
            members[name] = property(getter, setter, _forwarding(f"del {name}", value.__delete__))
        else:
            members[name] = staticmethod(getattr(real, name)) if isinstance(value, classmethod) else value
    members |= {name: getattr(real, name) for name in ("__getattr__", "__torch_dispatch__") if hasattr(real, name)}
    members |= {
        "__new__": lambda cls, *args, **kwargs: real(*args, **kwargs),  # Copies are made with type(self).
        **({"as_subclass": _as_subclass} if real.as_subclass in (_as_subclass, _AS_SUBCLASS) else {}),
        "__hash__": object.__hash__ if real.__hash__ is not Tensor.__hash__ else lambda self: id(self),
        "__torch_function__": classmethod(_torch_function),
        "__class__": property(_get_class, _set_class),
        "__dict__": property(_get_attributes),
    }
    cls = Unrelated(real.__name__, (real,), members)
    # torch checks the MRO of a new class, and Python works it out again when the bases are set.
    _REAL[cls] = real
    cls.__bases__ = cls.__bases__
    return cls


@cache
def work() -> bool:
    """Try guards out on this Python and torch."""
    heard: list[str] = []

    class Listener:
        def call(self, name: str, func: Any, args: Any, kwargs: Any, guarded: Any) -> Any:
            heard.append(name)
            with lifted([param]):
                return func(*args, **kwargs)

        def unknown_use(self, tensor: Tensor) -> None:
            heard.append("unknown")

    with compat.unmarked():
        param, other = (nn.Parameter(torch.ones(2, device="cpu")) for _ in range(2))
        try:
            guard(param, Listener())
            results = torch.sum(param).item(), param.mean().item(), param.shape, isinstance(param, nn.Parameter)
            count = len(heard)
            torch.to_dlpack(param)
            works = results == (2, 1, (2,), True) and heard[:2] == ["sum", "mean"] and "unknown" in heard[count:]
            unguard(param)
            return works and _swap_keeps_counts(param, other)
        except Exception:
            return False
        finally:
            forget(id(param))


def _swap_keeps_counts(first: Tensor, second: Tensor) -> bool:
    views = first.view(-1), second.view(-1)
    counts = sys.getrefcount(first), sys.getrefcount(second)
    compat.swap_contents(first, second)
    swapped = first.data_ptr() == views[1].data_ptr()
    compat.swap_contents(first, second)
    return swapped and counts == (sys.getrefcount(first), sys.getrefcount(second))
