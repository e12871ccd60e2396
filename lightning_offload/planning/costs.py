"""Count the bytes of each tensor's weight, gradient and optimizer state."""

import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS, Optimizer, SparseAdam

from lightning_offload.compat.torch import buffers_of, sparse_parts
from lightning_offload.planning import tuning
from lightning_offload.planning.blocks import Block, Layout
from lightning_offload.planning.optimizers import Traits, bare_step, is_streamed, traits_of, twin_of

_AUTOCAST_FORWARDS = (nn.Linear.forward, nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)


class Cost(NamedTuple):
    """The bytes that one tensor needs. A frozen one has no gradient and no state."""

    weight: int
    grad: int
    state: int
    buffer: bool = False
    widening: int = 0  # What the gradient takes beyond `grad` where autograd keeps it, in full width.
    whole: int = 0  # What the host needs for its update, if the optimizer can't take it in pieces.
    unstreamed: bool = False  # Whether its optimizer takes one plain step over all the tensors.
    narrow: int = 0  # The size of autocast's copy of the weight, if nothing else computes with all of it.
    prefers_device: bool = False  # Whether an accelerator does all of its update, and not a share.
    borrowed: bool = False  # Whether another rank is expected to hold it for the node, once it is offloaded.

    def crossing(self, narrow: bool) -> int:
        """The size in which the weight goes to a device."""
        return self.narrow if narrow and self.narrow else self.weight

    @property
    def total(self) -> int:
        return self.weight + self.grad + self.state

    @property
    def resident(self) -> int:
        """The bytes that it takes where nothing of it is offloaded."""
        return self.total + self.widening


def tensor_bytes(tensor: Tensor) -> int:
    """Return the bytes that hold `tensor`'s values. A wrapper, such as a quantized weight, counts what it wraps."""
    if is_lazy(tensor):
        return 0
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return sum(tensor_bytes(part) for part in inner if isinstance(part, Tensor))
    if tensor.is_sparse:
        return sum(map(tensor_bytes, sparse_parts(tensor)))
    return tensor.numel() * tensor.element_size()


def count_costs(
    layout: Layout,
    optimizers: Sequence[Optimizer],
    *,
    training: bool,
    cast: Container[str] = (),
    compact: Container[str] = (),
    on_cpu: bool = False,
) -> dict[str, Cost]:
    """Return the cost of each tensor in `layout`.

    Autocast uses the keys in `cast` in 16 bits, and those in `compact` have 16-bit gradients while offloaded.
    """
    state = _state_bytes(optimizers) if training else Counter()
    steppers = {
        id(param): traits
        for optimizer, traits in zip(optimizers, map(traits_of, optimizers), strict=True)
        for group in optimizer.param_groups
        for param in group["params"]
    }
    buffers = {m.key for block in layout.blocks for m in block.members if m.attr in buffers_of(m.module)}
    costs = {}
    for key, tensor in layout.tensors.items():
        if training and tensor.requires_grad and key not in buffers and not is_lazy(tensor):
            wide = tensor.numel() * tensor.element_size()
            grad = 2 * tensor.numel() if key in compact and not (on_cpu and wide < tuning.SMALL) else wide
            costs[key] = Cost(tensor_bytes(tensor), grad, state[id(tensor)], widening=wide - grad)
            if id(tensor) in steppers:
                costs[key] = _with_update(costs[key], steppers[id(tensor)])
        else:
            costs[key] = Cost(tensor_bytes(tensor), 0, 0, key in buffers)
        if key in cast:
            costs[key] = costs[key]._replace(narrow=2 * tensor.numel())
    return costs


def _with_update(cost: Cost, traits: Traits | None) -> Cost:
    if traits is None:
        return cost._replace(unstreamed=True)
    # One more for the gradient in full width.
    whole = 0 if traits.elementwise or traits.block else cost.total + (1 + traits.temporaries) * cost.weight
    return cost._replace(whole=whole, prefers_device=not traits.elementwise)


def compact_gradients(layout: Layout, cast: set[str], optimizers: Sequence[Optimizer]) -> set[str]:
    """Return those of autocast's weights whose gradients can stay in 16 bits. A tied weight's is a sum, with 32."""
    return {key for key in cast if len(layout.names[key]) == 1} if all(map(is_streamed, optimizers)) else set()


def autocast_weights(layout: Layout) -> set[str]:
    """Return the float32 weights that autocast uses in 16 bits, and that are otherwise at most looked up."""
    cast, other = set(), set()
    for block in layout.blocks:
        for module, attr, key in block.members:
            tensor = layout.tensors[key]
            if (
                attr == "weight"
                and inspect.getattr_static(type(module), "forward") in _AUTOCAST_FORWARDS
                and getattr(module, "padding_mode", "zeros") == "zeros"
                and tensor.__class__.__torch_dispatch__ is Tensor.__torch_dispatch__
                and not is_lazy(tensor)
                and tensor.dtype == torch.float32
            ):
                cast.add(key)
            elif not _is_embedding(module, attr):
                other.add(key)
    return cast - other


def looked_up(block: Block) -> set[str]:
    """Return the weights that a block only has as embeddings."""
    others = {key for module, attr, key in block.members if not _is_embedding(module, attr)}
    return set(block.keys) - others


def _is_embedding(module: nn.Module, attr: str) -> bool:
    if attr != "weight" or not isinstance(module, nn.Embedding) or module.max_norm is not None or module.sparse:
        return False
    return isinstance(module.weight, nn.Parameter) and not hasattr(module.weight, "__tensor_flatten__")


def _state_bytes(optimizers: Sequence[Optimizer]) -> Counter[int]:
    """Return the state's bytes by the id of each trainable parameter. Step counters are left out."""
    sizes: Counter[int] = Counter()
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            probes: dict[tuple[torch.dtype, int], list[Tensor]] = {}
            for param in group["params"]:
                if param.requires_grad and not is_lazy(param):
                    sizes[id(param)] += _param_state_bytes(optimizer, group, param, probes)
    return sizes


def _param_state_bytes(
    optimizer: Optimizer, group: dict[str, Any], param: Tensor, probes: dict[tuple[torch.dtype, int], list[Tensor]]
) -> int:
    if isinstance(optimizer, LBFGS):
        # Its history grows for many steps, and is filed under the first parameter.
        return (2 * group["history_size"] + 2) * tensor_bytes(param)
    if state := optimizer.state.get(param):
        return _nested_bytes(state)
    traits, guess = traits_of(optimizer), 2 * tensor_bytes(param)
    if traits is not None and traits.state_bytes is not None:
        return traits.state_bytes(optimizer, group, param)
    is_torchs = inspect.unwrap(type(optimizer).step).__module__.startswith("torch.optim.")
    if traits is None and not is_torchs:
        return guess
    kind = (param.dtype, param.ndim)
    try:
        if kind not in probes:
            probes[kind] = _probe(optimizer, group, *kind)
        return sum(
            part.element_size() * math.prod(param.shape[length - 2] for length in part.shape if length > 1)
            for part in probes[kind]
        )
    except Exception:
        if is_torchs:
            raise
        return guess  # Its kernels need a device, or its state has other dimensions than the weights.


def _nested_bytes(value: object) -> int:
    if isinstance(value, Tensor):
        return tensor_bytes(value) if value.ndim else 0
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(_nested_bytes, value)) if isinstance(value, list | tuple) else 0


def _probe(optimizer: Optimizer, group: dict[str, Any], dtype: torch.dtype, ndim: int) -> list[Tensor]:
    """Step a twin of `optimizer` over one tiny parameter, and return the state that it makes.

    Dimension i has length i + 2, so the state's shapes tell which dimensions they follow, also when factored.
    """
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        param = nn.Parameter(torch.ones(tuple(range(2, ndim + 2)), dtype=dtype))
        grad = torch.ones_like(param)
        param.grad = grad.to_sparse() if isinstance(optimizer, SparseAdam) else grad
        plain = {"lr": 1e-3, "foreach": False, "fused": False, "capturable": False, "differentiable": False}
        twin = twin_of(optimizer, [group | plain | {"params": [param]}], defaultdict(dict))
        twin.defaults = optimizer.defaults | plain
        bare_step(type(optimizer))(twin)
    return [part for part in twin.state[param].values() if isinstance(part, Tensor) and part.ndim]
