"""Run PyTorch code on tensors that have no values, and record what it would allocate and compute.

Models branch on masks, positions and counters: transformers, for one, builds an attention mask that it doesn't need
unless it can look at them. So integer tensors and a few floats that don't depend on the weights are computed for real.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from weakref import finalize

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_offload.compat.torch import (
    FakeTensor,
    FakeTensorMode,
    TorchDispatchMode,
    operator_schema,
    tree_leaves,
    tree_map_only,
)
from lightning_offload.planning.work import Work

# The most bytes of a tensor that is computed for real.
_REAL_INTEGERS, _REAL_FLOATS = 32 << 20, 4 << 10
# A gradient comes to its parameter through these: a cast, a copy, or the sum over a tied weight's uses.
_PASS_GRADIENTS = {"_to_copy", "clone", "add"}


@dataclass(eq=False)
class Allocation:
    """One storage. Its times count operators. `owner` and `in_head` say what ran when it was made."""

    nbytes: int
    born: int
    owner: str | None
    in_head: bool
    sources: Sequence["Allocation"] = ()
    kind: Literal["activation", "cast", "gradient"] = "activation"
    weight: str | None = None  # That it is a cast of.
    freed: int | None = None

    def mark_as_gradient(self) -> None:
        self.kind = "gradient"
        for source in self.sources:
            source.mark_as_gradient()


@dataclass
class Record:
    allocations: list[Allocation] = field(default_factory=list)
    operators: set[str] = field(default_factory=set)
    time: int = 0
    guesses: int = 0  # Conditions on values that were taken as false.


class Tracer(TorchDispatchMode):
    """Its user keeps `owner`, `in_head` and `work` up to date as the model runs."""

    def __init__(self) -> None:
        super().__init__()
        self.record, self.work = Record(), Work()
        self.owner: str | None = None
        self.in_head = False
        self._fakes = FakeTensorMode(allow_non_fake_inputs=True)
        self._live: dict[int, Allocation] = {}
        self._weights: dict[int, str] = {}

    def fake(self, tensor: Tensor, weight: str | None = None) -> Tensor:
        """Return a dense CPU tensor like `tensor`, without values. Its casts count as those of `weight`."""
        with self._fakes:
            fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        if weight is not None:
            self._weights[id(fake.untyped_storage())] = weight
        return fake

    def allocation_of(self, tensor: Tensor) -> Allocation | None:
        return self._live.get(id(tensor.untyped_storage()))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # A question about a tensor, such as its device.
            return func(*args, **kwargs)
        if kwargs.get("device") is not None:
            kwargs = kwargs | {"device": torch.device("cpu")}
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if not all(isinstance(each, FakeTensor) or each.is_cpu for each in inputs):
            args, kwargs = tree_map_only(Tensor, lambda each: each if each.is_cpu else self.fake(each), (args, kwargs))
            inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        name = func.overloadpacket.__name__
        result = self._run(name, func, args, kwargs, inputs)
        if name == "lift_fresh":  # What torch.tensor() has just made.
            self._note(name, (), result)
        elif not func.is_view and name != "_unsafe_view":
            self.record.time += 1
            self.record.operators.add(name)
            self.work.count(func, args, kwargs, inputs, result)
            self._note(name, inputs, result)
        return result

    def _run(self, name: str, func: Any, args: Any, kwargs: Any, inputs: Sequence[Tensor]) -> Any:
        is_mutable = operator_schema(func).is_mutable
        if any(isinstance(each, FakeTensor) for each in inputs):
            if name == "_local_scalar_dense" and args[0].is_floating_point():
                return 1.0  # A loss on its way to a logger.
            if name == "_local_scalar_dense" and args[0].dtype == torch.bool:
                self.record.guesses += 1  # Such checks are for overflows and bad input.
                return False
            if name == "_grouped_mm":  # The experts' product, whose shape torch works out only in bfloat16.
                return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
            return func(*args, **kwargs)
        if func.is_view:
            return func(*args, **kwargs)
        if is_mutable and self.allocation_of(written := kwargs.get("out", inputs[0])) is None:
            return written  # It is the user's, and stays as it is.
        if not is_mutable and not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            with self._fakes:
                result = func(*args, **kwargs)
            if not all(is_worth_computing(each) for each in tree_leaves(result) if isinstance(each, Tensor)):
                return result
        return func(*args, **kwargs)

    def _note(self, name: str, inputs: Sequence[Tensor], result: Any) -> None:
        known = [id(each.untyped_storage()) for each in inputs]
        sources = [self._live[key] for key in known if key in self._live] if name in _PASS_GRADIENTS else []
        weight = self._weights.get(known[0]) if name == "_to_copy" else None
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, Tensor)):
            if id(storage) not in known and id(storage) not in self._live:
                made = Allocation(storage.nbytes(), self.record.time, self.owner, self.in_head, sources)
                if weight is not None:
                    made.kind, made.weight = "cast", weight
                self._live[id(storage)] = made
                self.record.allocations.append(made)
                finalize(storage, self._free, id(storage))

    def _free(self, key: int) -> None:
        self._live.pop(key).freed = self.record.time


def is_worth_computing(tensor: Tensor) -> bool:
    is_float = tensor.is_floating_point() or tensor.is_complex()
    return tensor.numel() * tensor.element_size() <= (_REAL_FLOATS if is_float else _REAL_INTEGERS)


class AcceleratorKernels(TorchFunctionMode):
    """The trace runs on the CPU. This makes it save what a GPU does, where the two differ most."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:  # With dropout, only the CPU stores the matrix of scores.
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
            kwargs = {name: value for name, value in kwargs.items() if name != "dropout_p"}
        elif func is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:  # A GPU's mask has one byte an element.
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        elif func in (F.layer_norm, F.group_norm, F.softmax, F.log_softmax) and torch.is_autocast_enabled("cpu"):
            args = (args[0].float(), *args[1:])  # A GPU's autocast runs these in float32.
        return func(*args, **kwargs)
