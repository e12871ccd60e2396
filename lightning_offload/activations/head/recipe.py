"""How to compute deferred logits, whole or a range of classes at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from lightning_offload.compat.torch import no_torch_function

aten = torch.ops.aten
ALL_CLASSES = slice(None)


@contextmanager
def as_written(device: torch.device) -> Iterator[None]:
    """Keep autocast and torch function modes off operators whose dtypes are settled already."""
    with no_torch_function(), torch.autocast(device.type, enabled=False):
        yield


def is_dense(tensor: Tensor) -> bool:
    """Tell whether the tensor is its memory, and no more: a subclass that computes otherwise is not."""
    kind = type(tensor)
    return (
        kind.__torch_dispatch__ is Tensor.__torch_dispatch__
        and (kind is Tensor or kind.__torch_function__ is nn.Parameter.__torch_function__)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_meta)
        and unpack_dual(tensor).tangent is None
    )


def is_constant(value: object) -> bool:
    return isinstance(value, Tensor) and is_dense(value) and not value.requires_grad


class Layer(NamedTuple):
    """The operands of the output layer. `input` is a matrix, and it and `bias` have the dtype of the product."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None

    def weight_of(self, classes: slice) -> Tensor:
        return self.weight[classes].to(self.input.dtype)

    def product(self, classes: slice = ALL_CLASSES) -> Tensor:
        return F.linear(self.input, self.weight_of(classes), None if self.bias is None else self.bias[classes])


class Step(NamedTuple):
    """A pointwise operator. Its operand is a number, a tensor without dimensions, or a value for each class."""

    operator: Any
    operand: Any
    input_dtype: torch.dtype
    dtype: torch.dtype
    operand_first: bool = False  # A product in 16 bits rounds a first factor, but not a second that is a scalar.

    def _operand_of(self, classes: slice) -> Any:
        per_class = isinstance(self.operand, Tensor) and self.operand.dim() == 1
        return self.operand[classes] if per_class else self.operand

    def forward(self, values: Tensor, classes: slice) -> Tensor:
        if self.operator is torch.tanh:
            return values.tanh()
        if self.operator is Tensor.to:
            return values.to(self.dtype)
        operand = self._operand_of(classes)
        return self.operator(operand, values) if self.operand_first else self.operator(values, operand)

    def backward(self, grad: Tensor, classes: slice, tanh_results: list[Tensor]) -> Tensor:
        if self.operator is torch.tanh:
            return aten.tanh_backward(grad, tanh_results.pop())
        if self.operator in (torch.mul, torch.div):
            grad = self.operator(grad, self._operand_of(classes))
        return grad.to(self.input_dtype)


@dataclass(frozen=True, eq=False)
class Recipe:
    """`rows` has the logits' shape, but for size 1 at `class_dim`, and names the input's row behind each position."""

    rows: Tensor
    class_dim: int
    steps: tuple[Step, ...] = ()
    every_row: bool = True  # Once and in order, so that nothing has to be gathered.

    def then(self, step: Step) -> "Recipe":
        return replace(self, steps=(*self.steps, step))

    def rearranged(self, rows: Tensor, class_dim: int) -> "Recipe":
        every_row = self.every_row and rows.numel() == self.rows.numel() and rows.is_contiguous()
        return Recipe(rows, class_dim, self.steps, every_row)

    def gather(self, layer: Layer) -> Layer:
        return layer if self.every_row else layer._replace(input=layer.input.index_select(0, self.rows.flatten()))

    def scatter(self, grad: Tensor, input: Tensor) -> Tensor:
        return grad if self.every_row else torch.zeros_like(input).index_add_(0, self.rows.flatten(), grad)

    def chunk(self, gathered: Layer, classes: slice, tanh_results: list[Tensor] | None = None) -> Tensor:
        """Compute a matrix with a row for each position and a column for each of `classes`."""
        values = gathered.product(classes)
        for step in self.steps:
            values = step.forward(values, classes)
            if tanh_results is not None and step.operator is torch.tanh:
                tanh_results.append(values)
        return values

    def values(self, layer: Layer) -> Tensor:
        """Compute the whole logits, outside autograd."""
        with torch.no_grad():
            matrix = self.chunk(self.gather(layer), ALL_CLASSES)
            return matrix.view(*self.rows.squeeze(self.class_dim).shape, -1).movedim(-1, self.class_dim)


def _reshaped(recipe: Recipe, old: Sequence[int], new: Sequence[int]) -> Recipe | None:
    """Follow a change of shape that leaves the classes a dimension of their own."""
    classes, before = old[recipe.class_dim], math.prod(old[: recipe.class_dim])
    for dim, size in enumerate(new):
        if size == classes and math.prod(new[:dim]) == before:
            return recipe.rearranged(recipe.rows.reshape(*new[:dim], 1, *new[dim + 1 :]), dim)
    return None


def _permuted(recipe: Recipe, operator: Any, args: Sequence[Any]) -> Recipe:
    # The one dimension of size 2 shows where the classes go.
    marker = torch.empty([1 + (dim == recipe.class_dim) for dim in range(recipe.rows.dim())], device="meta")
    return recipe.rearranged(operator(recipe.rows, *args), operator(marker, *args).shape.index(2))


_RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.alias.default, aten.detach.default}
_RESHAPES |= {aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim}
_PERMUTATIONS = {aten.transpose.int, aten.permute.default, aten.t.default}
VIEWS = _RESHAPES | _PERMUTATIONS | {aten.slice.Tensor, aten.select.int}
_ARITHMETIC = {aten.mul.Tensor: torch.mul, aten.div.Tensor: torch.div, aten.add.Tensor: torch.add}


def _view(recipe: Recipe, layout: Tensor, result: Tensor, operator: Any, args: Sequence[Any]) -> Recipe | None:
    if operator in _PERMUTATIONS:
        return _permuted(recipe, operator, args)
    if operator in _RESHAPES or result.shape == layout.shape:
        return _reshaped(recipe, layout.shape, result.shape)
    dim = args[0] % layout.dim()
    if dim == recipe.class_dim or result.numel() == 0:
        return None
    dropped = operator is aten.select.int and dim < recipe.class_dim
    return recipe.rearranged(operator(recipe.rows, *args), recipe.class_dim - dropped)


def _arithmetic(recipe: Recipe, layout: Tensor, operator: Any, operand: Any, operand_first: bool) -> Step | None:
    dtype = torch.result_type(layout, operand)
    if isinstance(operand, Tensor):
        on_host = operand.is_cpu and operand.dim() == 0
        per_class = recipe.class_dim == layout.dim() - 1 and 0 < operand.dim() <= layout.dim()
        per_class = per_class and operand.numel() == operand.shape[-1] == layout.shape[-1]
        if not (on_host or (operand.device == recipe.rows.device and (per_class or operand.dim() == 0))):
            return None
        operand = (operand.flatten() if per_class else operand).clone()
    return Step(operator, operand, layout.dtype, dtype, operand_first) if dtype.is_floating_point else None


def follow(
    recipe: Recipe, layout: Tensor, operator: Any, args: Sequence[Any], kwargs: dict[str, Any], reflected: bool
) -> tuple[Recipe, Tensor] | None:
    """Give the recipe and the layout, as a meta tensor, of `operator(logits, *args, **kwargs)` if it has a recipe.

    `reflected` says that the logits are the second of two operands.
    """
    if operator in VIEWS:
        result = operator(layout, *args, **kwargs)
        viewed = _view(recipe, layout, result, operator, args)
        return None if viewed is None else (viewed, result)
    if operator is aten.clone.default:
        return recipe, torch.empty_like(layout, **kwargs)
    if operator is aten._to_copy.default:
        dtype = kwargs.get("dtype") or layout.dtype
        stays = kwargs.get("device") in (None, recipe.rows.device) and not kwargs.get("pin_memory")
        if stays and dtype.is_floating_point:
            result = torch.empty_like(layout, dtype=dtype, memory_format=kwargs.get("memory_format"))
            return recipe.then(Step(Tensor.to, None, layout.dtype, dtype)), result
    if operator in _ARITHMETIC and not kwargs:
        step = _arithmetic(recipe, layout, _ARITHMETIC[operator], args[0], reflected)
        return None if step is None else (recipe.then(step), torch.empty_like(layout, dtype=step.dtype))
    if operator is aten.index.Tensor and recipe.class_dim == layout.dim() - 1 and layout.is_contiguous():
        # Only one index, such as a mask of the tokens that count, leaves no doubt about the result's strides.
        (indices,) = args
        if len(indices) == 1 and indices[0].is_contiguous() and indices[0].dim() <= recipe.class_dim:
            rows = recipe.rows[indices[0]]
            if rows.numel():
                result = layout.new_empty(*rows.shape[:-1], layout.shape[-1])
                return Recipe(rows, rows.dim() - 1, recipe.steps, every_row=False), result
    return None
