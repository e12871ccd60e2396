"""The tensor that stands for logits which have not been computed, and the functions that leave them so."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import isroutine
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_offload.activations.head.family import Family, Memory
from lightning_offload.activations.head.filled import Logits, map_tensors
from lightning_offload.activations.head.graph import Anchor, Tanh
from lightning_offload.activations.head.loss import CrossEntropy
from lightning_offload.activations.head.recipe import VIEWS, Recipe, Step, as_written, follow, is_constant
from lightning_offload.compat import torch as compat


def _functions(names: str) -> set[Any]:
    """Find the methods, the properties' getters and the functions of torch that have these names."""
    found = set()
    for name in names.split():
        member = getattr(Tensor, name)
        found.add(member if callable(member) else member.__get__)
        if not name.startswith("_") and isroutine(function := getattr(torch, name, None)):
            found.add(function)
    return found


_GEOMETRY = "shape ndim nbytes size dim ndimension numel nelement stride storage_offset is_contiguous __len__"
_METADATA = _functions(
    f"{_GEOMETRY} dtype device layout requires_grad is_leaf retains_grad itemsize element_size get_device is_cpu"
    " is_cuda is_mps is_xpu is_meta is_sparse is_nested is_quantized is_floating_point is_complex is_conj is_neg"
    " is_inference"
)
# These run as usual, with stock's autograd nodes, down to the operators that `follow` knows.
_FOLLOWED = _functions(
    "view view_as reshape flatten unflatten squeeze unsqueeze transpose swapaxes permute movedim t T mT __getitem__"
    " narrow select contiguous clone detach to type type_as cpu cuda float double half bfloat16"
    " mul __mul__ __rmul__ div true_divide __truediv__ add __add__ __radd__"
)
_TANH = _functions("tanh")
_GRAD_FN = _functions("grad_fn")


@dataclass(eq=False)
class State:
    family: Family
    memory: Memory
    recipe: Recipe
    layout: Tensor
    node: Any = None  # The `grad_fn` that a listed function gave the tensor.


@contextmanager
def following(family: Family) -> Iterator[None]:
    before, family.following = family.following, True
    try:
        with compat.no_torch_function():
            yield
    finally:
        family.following = before


class DeferredLogits(Logits):
    """See Note [Deferred logits]."""

    _state: State

    @staticmethod
    def make(state: State) -> "DeferredLogits":
        tensor = compat.without_memory(DeferredLogits, state.layout, state.recipe.rows.device)
        tensor._state = state
        state.family.members[id(tensor)] = tensor
        return tensor

    def _fill(self) -> Tensor:
        state = self._state
        with compat.no_torch_function(), compat.no_torch_dispatch(), compat.outside_transforms():
            device, layout = self.device, state.layout
            with torch.inference_mode(self.is_inference()), as_written(device):
                plain = torch.empty(0, dtype=layout.dtype, device=device)
                plain.set_(state.memory.fill(state.family), layout.storage_offset(), layout.shape, layout.stride())
                state.family.exposed |= self.requires_grad
                self.__class__ = Logits  # type: ignore[assignment]
                del self._state
                self._adopt(plain)
        return plain

    def _follows_recipe(self) -> bool:
        """Tell whether the recipe still gives both the values and the derivative."""
        state = self._state
        with following(state.family):
            return (
                state.memory.storage is None
                and not compat.in_transform()
                and self.is_inference() == torch.is_inference_mode_enabled()
                # A custom Function gives the tensors that it returns a node of its own.
                and self.grad_fn is state.node
                and self.requires_grad == (state.node is not None)
                and not (self.requires_grad and state.family.exposed)
            )

    @classmethod
    @compat.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors: list[Tensor] = []
        map_tensors(tensors.append, (args, kwargs))
        deferred = [tensor for tensor in tensors if isinstance(tensor, DeferredLogits)]
        if not deferred:  # They are in a container that we don't open, so the operators will have to fill them.
            with compat.no_torch_function():
                return func(*args, **kwargs)
        logits = deferred[0]
        family = logits._state.family
        if func in _METADATA or func in _GRAD_FN:
            with following(family):
                family.exposed |= func in _GRAD_FN and logits.requires_grad
                return func(*args, **kwargs)
        if len(deferred) == 1 and "out" not in kwargs and logits._follows_recipe():
            with following(family):
                constants = all(tensor is logits or is_constant(tensor) for tensor in tensors)
                result = logits._run_listed(func, args, kwargs) if constants else None
                if isinstance(result, DeferredLogits):
                    result._state.node = result.grad_fn
            if result is not None:
                return result
        for tensor in deferred:
            tensor._fill()
        return func(*args, **kwargs)

    def _run_listed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if func in _FOLLOWED:
            return func(*args, **kwargs)
        state = self._state
        family, recipe, source = state.family, state.recipe, state.memory.source
        assert source is not None
        if func in _TANH:
            capped = recipe.then(Step(torch.tanh, None, self.dtype, self.dtype))
            layout = torch.empty_like(state.layout)
            result = State(family, Memory(source, capped, layout), capped, layout)
            with family.context(), torch.set_grad_enabled(torch.is_grad_enabled() and self.requires_grad):
                return Tanh.apply(lambda: self.make(result), recipe, Anchor.apply(self), *source.layer)
        if func is F.cross_entropy:
            call = CrossEntropy(*args, **kwargs)
            if call.input is self and call.is_recognised(recipe):
                family.notify(True)
                with family.context():
                    return call.in_chunks(family, recipe, source.layer, Anchor.apply(self))
        return None

    @classmethod
    @compat.never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        reflected = func in _REFLECTABLE and isinstance(args[1], DeferredLogits)
        logits, *others = args[::-1] if reflected else args or [None]
        if isinstance(logits, DeferredLogits) and logits._state.family.following:
            result = logits._follow(func, others, kwargs, reflected)
            if result is not NotImplemented:
                return result
        return Logits.__torch_dispatch__(func, types, args, kwargs)

    def _follow(self, func: Any, args: Any, kwargs: dict[str, Any], reflected: bool) -> Any:
        state = self._state
        if func.overloadpacket.__name__ in _SIZE_QUERIES:
            return func(state.layout, *args, **kwargs)
        if state.memory.storage is not None:
            return NotImplemented
        if followed := follow(state.recipe, state.layout, func, args, kwargs, reflected):
            memory = state.memory if func in VIEWS else Memory(state.memory.source, *followed)
            return self.make(State(state.family, memory, *followed))
        # Without autograd, as in inference mode, operators such as reshape arrive whole.
        return func.decompose(self, *args, **kwargs)

    # Code that turns torch functions off still calls methods.

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._fill().untyped_storage()

    def data_ptr(self) -> int:
        return self._fill().data_ptr()


_REFLECTABLE = (torch.ops.aten.mul.Tensor, torch.ops.aten.add.Tensor)
_QUERIES = "size stride dim numel storage_offset is_contiguous is_strides_like_format is_non_overlapping_and_dense"
_SIZE_QUERIES = {prefix + name for name in _QUERIES.split() for prefix in ("", "sym_")}
# A question about sizes that reaches C++ counts as a use, since an extension asks it before it reads the memory.
for _name in _GEOMETRY.split():
    setattr(DeferredLogits, _name, property(lambda self, name=_name: getattr(self._state.layout, name)))  # type: ignore[misc]


def is_deferred(tensor: object) -> bool:
    """Tell whether these are logits that have no memory yet, and would be computed if they were touched."""
    return isinstance(tensor, DeferredLogits) and tensor._state.memory.storage is None
