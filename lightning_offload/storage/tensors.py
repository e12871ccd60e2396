"""Facts about a tensor's memory."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from lightning_offload.compat.torch import is_wrapper, owns_memory, storage_users
from lightning_offload.planning.sizes import Place

CPU = torch.device("cpu")


def place_of(device: torch.device) -> Place:
    return "cpu" if device.type == "cpu" else device.index


def operands(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yield the tensors among the arguments of a torch function."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from operands(value)


def leaves(tensor: Tensor) -> list[Tensor]:
    """Return the tensors that hold the bytes: itself, or the inner ones of a wrapper such as a quantized weight."""
    if is_wrapper(tensor):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [leaf for part in inner if isinstance(part, Tensor) for leaf in leaves(part)]
    return [tensor] if has_storage(tensor) and tensor.numel() else []


def has_storage(tensor: Tensor) -> bool:
    """Tell whether a storage, a shape and strides say all there is to say about the values."""
    return (
        (type(tensor) is Tensor or not (torch.nn.parameter.is_lazy(tensor) or has_own_kernels(tensor)))
        and owns_memory(tensor)
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_conj() or tensor.is_neg())
    )


def has_own_kernels(tensor: Tensor) -> bool:
    """Tell whether the tensor's class has a `__torch_dispatch__`, as a quantized weight's has."""
    return tensor.__class__.__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_aliased(tensor: Tensor) -> bool:
    """Tell whether another tensor, such as a view or `.data`, lies on the same storage."""
    return storage_users(tensor.untyped_storage()) > 1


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


def flat_over(storage: UntypedStorage, dtype: torch.dtype = torch.uint8) -> Tensor:
    """View a whole storage as a 1-d tensor."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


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
