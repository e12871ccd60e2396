"""Make deferred logits, and keep them right when their weight is about to change."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_offload.activations.head.family import Family, Memory, Source
from lightning_offload.activations.head.graph import Product
from lightning_offload.activations.head.recipe import Layer, Recipe, is_dense
from lightning_offload.activations.head.tensor import DeferredLogits, State, following, is_deferred
from lightning_offload.compat import torch as compat

_FAMILIES: WeakSet[Family] = WeakSet()


def _product_dtype(input: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """Give the dtype of `F.linear`'s result, or None unless this is a valid call on ordinary tensors."""
    tensors = [input, weight] if bias is None else [input, weight, bias]
    if not all(is_dense(each) and each.is_floating_point() and each.device == input.device for each in tensors):
        return None
    if input.dim() < 2 or not input.numel() or weight.shape[1:] != input.shape[-1:] or len(weight) < 2:
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    dtypes = {each.dtype for each in tensors}
    if torch.is_autocast_enabled(input.device.type) and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(input.device.type)
    return input.dtype if len(dtypes) == 1 else None


def deferred_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    chunk_bytes: int,
    notify: Callable[[bool], None] = lambda chunked: None,
    context: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Tensor:
    """Give `F.linear(input, weight, bias)`, computed only if something other than cross-entropy needs it.

    Args:
        chunk_bytes: Bounds a chunk's temporaries, down to a chunk of one class. Beside them there are a few tensors
            of the input's size, and the weight's gradient.
        notify: Called with True before a loss is computed in chunks, and with False before the whole logits are.
        context: Entered around what is computed or saved for backward after this call has returned.
    """
    dtype = None
    if not (torch.compiler.is_compiling() or torch.jit.is_tracing() or compat.in_transform()):
        with compat.no_torch_function():
            dtype = _product_dtype(input, weight, bias)
    if dtype is None:
        return F.linear(input, weight, bias)
    family = Family(chunk_bytes, notify, context)
    _FAMILIES.add(family)
    with following(family):
        # Copies, since their owners may edit them. The weight is too large for that, and is cast a chunk at a time.
        # A view of it stays on these values when the parameter is given other memory, as by `module.cpu()`.
        matrix = input.to(dtype, copy=True, memory_format=torch.contiguous_format).flatten(0, -2)
        layer = Layer(matrix, weight.view_as(weight), None if bias is None else bias.to(dtype, copy=True))
        rows = torch.arange(len(matrix), device=input.device).view(*input.shape[:-1], 1)
        recipe = Recipe(rows, class_dim=input.dim() - 1)
        layout = torch.empty(*input.shape[:-1], len(weight), dtype=dtype, device="meta")
        state = State(family, Memory(Source(layer), recipe, layout), recipe, layout)
        logits = Product.apply(lambda: DeferredLogits.make(state), *layer)
        state.node = logits.grad_fn
    return logits


def preserve_deferred(written: Iterable[Tensor] | None = None) -> None:
    """Make live deferred logits independent of their weight, before it is written to or its memory is reused.

    They are computed, or get a copy of the weight if that is smaller. `written` limits this to the weights that share
    their storage with one of these tensors.
    """
    waiting: dict[Source, dict[Memory, Any]] = {}
    for family in list(_FAMILIES):
        for tensor in filter(is_deferred, list(family.members.values())):
            memory = tensor._state.memory  # type: ignore[attr-defined]
            waiting.setdefault(memory.source, {})[memory] = tensor
    if not waiting:
        return
    with compat.no_torch_function():
        storages = None if written is None else {each.untyped_storage() for each in written if is_dense(each)}
        for source, tensors in waiting.items():
            weight = source.shared_weight
            if weight is None or source.is_stale() or not (storages is None or weight.untyped_storage() in storages):
                continue
            if weight.nbytes < sum(memory.layout.nbytes for memory in tensors):
                source.copy_weight()
            else:
                for tensor in tensors.values():
                    tensor._fill()
