"""Tell what a call does to a guarded tensor, and let its owner act first."""

from enum import Enum
from typing import Any

import torch
from torch import Tensor

from lightning_offload.compat import torch as compat
from lightning_offload.runtime import guards
from lightning_offload.storage.tensors import flat_over, has_storage, operands

Guarded = list[tuple[Tensor, "Watcher"]]

DEVICE_QUERIES = frozenset({"device", "is_cpu", "is_cuda", "is_xpu", "get_device"})
GRADIENT_SETTERS = frozenset({"set grad", "set _grad", "del grad"})
_RESIZING = frozenset({"resize_", "resize_as_"})
REPLACING = _RESIZING | frozenset({"set data", "set_", "as_strided_", "share_memory_"})
_AUGMENTED = frozenset(
    f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul".split()
)
# Their names don't say that they may write to an argument.
_NORMS = frozenset({"batch_norm", "native_batch_norm", "cudnn_batch_norm", "instance_norm"})
HIDDEN_WRITERS = _NORMS | {"embedding", "embedding_bag", "fused_moving_avg_obs_fake_quant", "backward", "autograd.grad"}
ADDRESSES = frozenset({"data_ptr", "const_data_ptr", "__cuda_array_interface__"})
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


class Access(Enum):
    """What a call may do to a tensor, from the least to the most."""

    READ = 1
    WRITE = 2  # Or anything that isn't recognised.
    REPLACE = 3  # The tensor may get other memory, or another shape or dtype.


class Watcher:
    """An owner of guarded tensors. This one only keeps them resizable; subclasses have shortcuts to hide."""

    def before(self, tensor: Tensor, access: Access) -> None:
        """Make the tensor's values current. Unless it is only read, let go of all that was derived from them."""

    def before_write(self, tensor: Tensor) -> None:
        """After `before`: the call is certain to write to the tensor's memory."""

    def after_write(self, tensor: Tensor) -> None:
        """Notice whether the tensor still lies where it did."""

    def handed_out(self, tensor: Tensor, address: bool) -> None:
        """The caller now has an alias of the tensor, or else its address."""

    def give_up(self, tensor: Tensor) -> None:
        """Leave the tensor unguarded for the rest of the run."""
        guards.unguard(tensor)

    def redirect(self, name: str, func: Any, args: Any, kwargs: Any, guarded: Guarded) -> Any:
        """Run a call on something else than the tensor itself, or return NotImplemented."""
        return NotImplemented

    def unknown_use(self, tensor: Tensor) -> None:
        self.before(tensor, Access.WRITE)
        if compat.is_being_compiled():
            # Compiled code is bound to its inputs' classes, and can't trace a guard.
            self.give_up(tensor)

    def call(self, name: str, func: Any, args: Any, kwargs: Any, guarded: Guarded) -> Any:
        if name in GRADIENT_SETTERS:
            return _set_gradient(func, args, guarded)
        for _, owner in guarded:
            if (result := owner.redirect(name, func, args, kwargs, guarded)) is not NotImplemented:
                return result
        return call_on_host(name, func, args, kwargs, guarded)


def _set_gradient(func: Any, args: Any, guarded: Guarded) -> None:
    for tensor, owner in guarded:
        if tensor is not args[0]:
            owner.before(tensor, Access.WRITE)
    with compat.internal():
        func(args[0], *(grad.to(args[0].device) if isinstance(grad, Tensor) else grad for grad in args[1:]))


def call_on_host(name: str, func: Any, args: Any, kwargs: Any, guarded: Guarded) -> Any:
    """Run a call on the tensors themselves."""
    if name in DEVICE_QUERIES:
        with compat.internal():
            return func(*args, **kwargs)
    written = may_write(name, func, args, kwargs, [tensor for tensor, _ in guarded])
    targets = set(map(id, _targets(name, args, kwargs))) if written and name not in REPLACING else ()
    for tensor, owner in guarded:
        if id(tensor) not in written:
            owner.before(tensor, Access.READ)
        else:
            owner.before(tensor, Access.REPLACE if name in REPLACING else Access.WRITE)
            if id(tensor) in targets:
                owner.before_write(tensor)
    with guards.lifted(tensor for tensor, _ in guarded):
        if name in _RESIZING and id(args[0]) in written and not args[0].untyped_storage().resizable():
            _make_resizable(args[0])  # A failed attempt would already have changed its shape.
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            if not written or "not resizable" not in str(error):
                raise
            for tensor, owner in guarded:
                if id(tensor) in written:
                    owner.before(tensor, Access.REPLACE)
                    _make_resizable(tensor)
            result = func(*args, **kwargs)
    with compat.internal():
        shared, opaque = _memory_in(result, {id(tensor) for tensor, _ in guarded})
        aliased = [has_storage(tensor) and compat.storage_id(tensor) in shared for tensor, _ in guarded]
    address = name in ADDRESSES or (opaque and name not in ("__reduce_ex__", "__iter__"))
    for (tensor, owner), alias in zip(guarded, aliased, strict=True):
        if id(tensor) in written:
            owner.after_write(tensor)
        if alias or opaque or address or (name in REPLACING and tensor is not args[0]):
            owner.before(tensor, Access.WRITE)
            owner.handed_out(tensor, address)
    if name == "detach" and type(result) is Tensor:
        guards.imitate(result, args[0])
    return result


def may_write(name: str, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> set[int]:
    """Return the ids of those among `tensors` that a call may change."""
    schema = compat.operator_schema(func)
    module = getattr(func, "__module__", None) or "torch"
    if schema is not None:
        known = not schema.is_mutable and name.partition(".")[0] not in HIDDEN_WRITERS
    elif name == "embedding" and not kwargs.get("max_norm") and (len(args) < 4 or not args[3]):
        known = True
    else:
        is_torchs = module.partition(".")[0] == "torch" and not module.startswith("torch._ops")
        known = is_torchs and name not in HIDDEN_WRITERS and not (name[:1] == "_" and name[-1:] == "_" != name[-2])
    if name in _NORMS and module.partition(".")[0] == "torch" and torch.is_grad_enabled():
        with compat.internal():  # They write only their running statistics, which autograd refuses to differentiate.
            return {id(tensor) for tensor in tensors if not tensor.requires_grad}
    if not known:
        return set(map(id, tensors))
    if not is_in_place(name, kwargs) and "out" not in kwargs:
        return set()
    return set(map(id, _targets(name, args, kwargs))) & set(map(id, tensors))


def _targets(name: str, args: Any, kwargs: Any) -> list[Tensor]:
    with compat.internal():
        return written_by(name, args, kwargs)


def is_in_place(name: str, kwargs: Any) -> bool:
    return (
        (name[-1:] == "_" and name[-2:] != "__")
        or name in _AUGMENTED
        or name in ("__setitem__", "__setstate__", "module_load")
        or name.startswith("set ")
        or bool(kwargs.get("inplace"))
    )


def written_by(name: str, args: Any, kwargs: Any) -> list[Tensor]:
    """Return the tensors that a function's name and arguments say it changes. `nn.init` passes its own by keyword."""
    first = (args or list(kwargs.values()))[:1] if is_in_place(name, kwargs) else ()
    return list(operands([kwargs.get("out"), first]))


def _memory_in(result: Any, own: set[int]) -> tuple[set[int], bool]:
    """Return the storages of the new tensors in a result, and whether it has anything else that could hold memory."""
    if isinstance(result, Tensor):
        if id(result) in own:
            return set(), False
        return ({compat.storage_id(result)}, False) if has_storage(result) else (set(), compat.is_transformed(result))
    if isinstance(result, list | tuple):
        parts = [_memory_in(each, own) for each in result] if result and not isinstance(result[0], float) else []
        return set().union(*(shared for shared, _ in parts)), any(opaque for _, opaque in parts)
    return set(), not isinstance(result, _PLAIN) and result is not NotImplemented


def _make_resizable(tensor: Tensor) -> None:
    """Move a tensor to memory of torch's own."""
    with compat.plain_torch():
        fresh = flat_over(tensor.untyped_storage()).clone().untyped_storage()
        if compat.CAN_SWAP_MEMORY and compat.storage_users(tensor.untyped_storage()) > 1:
            # The aliases follow. An array or an address may still point to the old memory, so that stays.
            compat.swap_memory(tensor.untyped_storage(), fresh)
            tensor.untyped_storage().former_memory = fresh  # type: ignore[attr-defined]
        else:
            tensor.data = tensor.data.set_(fresh, tensor.storage_offset(), tensor.shape, tensor.stride())
