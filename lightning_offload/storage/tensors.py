"""Facts about a tensor's memory."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass

CPU = torch.device("cpu")
_VERSIONING = torch._C.DispatchKey.ADInplaceOrView


class plain_torch:
    """Run our own tensor code free of whatever the user's code around it has turned on.

    It is entered thousands of times a step, so it undoes only what is on.
    """

    def __enter__(self) -> None:
        self._had_grad = torch.is_grad_enabled()
        self._guards: list[Any] = [torch._C.DisableTorchFunction()]
        if torch._C._len_torch_dispatch_stack():
            self._guards.append(_disable_current_modes())
        if torch.is_inference_mode_enabled():
            self._guards.append(torch.inference_mode(False))
        if torch._C._is_any_autocast_enabled():
            self._guards.append(torch._C._DisableAutocast())
        if torch._C._are_functorch_transforms_active():
            self._guards.append(torch._C._DisableFuncTorch())
        if torch._C._dispatch_tls_is_dispatch_key_excluded(_VERSIONING):
            # Inside a dispatch mode this is off, and a detached tensor would lose its version counter.
            self._guards.append(torch._C._SetExcludeDispatchKeyGuard(_VERSIONING, False))
        for guard in self._guards:
            guard.__enter__()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
        torch._C._set_grad_enabled(self._had_grad)


def leaves(tensor: Tensor) -> list[Tensor]:
    """Return the tensors that hold the bytes: itself, or the inner ones of a wrapper such as a quantised weight."""
    if is_traceable_wrapper_subclass(tensor):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [leaf for part in inner if isinstance(part, Tensor) for leaf in leaves(part)]
    return [tensor] if has_storage(tensor) and tensor.numel() else []


def has_storage(tensor: Tensor) -> bool:
    """Tell whether a storage, a shape and strides say all there is to say about the values."""
    return (
        not torch.nn.parameter.is_lazy(tensor)
        and torch._C._has_storage(tensor)
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_conj() or tensor.is_neg())
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def storage_id(tensor: Tensor) -> int:
    return torch._C._storage_id(tensor)  # type: ignore[attr-defined]


def users(storage: UntypedStorage) -> int:
    """Count the tensors on a storage, among them views, `.data` aliases and those behind NumPy arrays."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def is_aliased(tensor: Tensor) -> bool:
    return users(tensor.untyped_storage()) > 1


def is_private(tensor: Tensor) -> bool:
    """Tell whether this tensor is the only way to its memory: there is no alias, and nobody holds the storage."""
    return not is_aliased(tensor) and _storage_references(tensor) <= _UNHELD


def _storage_references(tensor: Tensor) -> int:
    return sys.getrefcount(tensor.untyped_storage())


_UNHELD = _storage_references(torch.empty(1, device=CPU))


def is_dense(tensor: Tensor) -> bool:
    """Tell whether the elements fill one stretch of memory, in whatever order."""
    return tensor.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense(tensor)


def reach(tensor: Tensor) -> int:
    """Count the bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def flat(tensor: Tensor) -> Tensor:
    """View a dense tensor's elements in the order of memory."""
    return tensor.as_strided((tensor.numel(),), (1,))


def same_order(first: Tensor, second: Tensor) -> bool:
    """Tell whether two tensors of one shape have their elements at the same offsets."""
    return all(size == 1 or a == b for size, a, b in zip(first.shape, first.stride(), second.stride(), strict=True))


def in_order_of(like: Tensor, tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy of it, with the strides of the dense tensor `like`."""
    if same_order(like, tensor):
        return tensor
    return torch.empty_strided(like.shape, like.stride(), dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def view_of(storage: UntypedStorage, dtype: torch.dtype, shape: Any, strides: Any, offset: int = 0) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def shaped_like(storage: UntypedStorage, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Lay a dense tensor with the shape and element order of `like` over `storage`."""
    strides = like.stride() if is_dense(like) else torch.empty(like.shape, device="meta").stride()
    return view_of(storage, dtype or like.dtype, like.shape, strides)


def storage_over(buffer: Any) -> UntypedStorage:
    """Wrap an object that exposes memory. The storage keeps it alive."""
    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def bytes_of(storage: UntypedStorage) -> Tensor:
    return view_of(storage, torch.uint8, (storage.nbytes(),), (1,))


class Geometry(NamedTuple):
    """How a tensor lies in its storage."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def over(self, storage: UntypedStorage) -> Tensor:
        return view_of(storage, *self)
