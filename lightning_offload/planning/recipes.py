"""The sizes of optimizers and quantized weights by name, so that planning needs none of their packages."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_offload.compat import bitsandbytes
from lightning_offload.planning.blocks import Layout
from lightning_offload.planning.costs import Cost, tensor_bytes
from lightning_offload.planning.optimizers import Traits, declare
from lightning_offload.planning.work import Work

# torchao and bitsandbytes keep the state of a smaller tensor in float32.
_SMALLEST_QUANTIZED = 4096
_NEWTON_SCHULZ_ROUNDS = 5


class SizedOptimizer(Optimizer):
    """Has state of another optimizer's size, on the meta device, and can't step."""

    def __init__(self, params: Iterable[Tensor], state_bytes: Callable[[Tensor], int]) -> None:
        super().__init__(params, {})
        self.state_bytes = state_bytes
        for param in self.param_groups[0]["params"]:
            self.state[param]["all"] = torch.empty(state_bytes(param), dtype=torch.uint8, device="meta")


class SizedElementwise(SizedOptimizer):
    """The same, for one whose tensors may be cut into pieces."""


class SizedInBlocks(SizedOptimizer):
    """The same, for one whose state is quantized in blocks."""


declare(SizedOptimizer, Traits())
declare(SizedInBlocks, Traits(block=256))
declare(SizedElementwise, Traits(elementwise=True))


def _moments(count: int) -> Callable[[Tensor], int]:
    return lambda param: count * param.numel() * param.element_size()


def _quantized_moments(count: int, bits: int, block: int) -> Callable[[Tensor], int]:
    def size(param: Tensor) -> int:
        length = param.numel()
        return count * (4 * length if length < _SMALLEST_QUANTIZED else length * bits // 8 + 4 * ceil(length / block))

    return size


def is_vocabulary(param: Tensor) -> bool:
    """Tell whether a weight has many times more rows than columns, as embeddings and output layers do."""
    return param.ndim == 2 and len(param) > 7 * param.shape[1]


def _is_hidden_matrix(param: Tensor) -> bool:
    """Muon's recipe leaves vectors, embeddings and output layers to Adam."""
    return param.ndim == 2 and not is_vocabulary(param)


def _muon(param: Tensor) -> int:
    return _moments(1 if _is_hidden_matrix(param) else 2)(param)


_WHOLE = {"muon": _muon, "lamb": _moments(2)}
_ELEMENTWISE = {"lion": _moments(1), "schedulefree": _moments(2)}
_IN_BLOCKS = {
    "adamw-8bit": _quantized_moments(2, 8, 256),
    "adamw-fp8": _quantized_moments(2, 8, 256),
    "adamw-4bit": _quantized_moments(2, 4, 128),
    "lion-8bit": _quantized_moments(1, 8, 256),
}
OPTIMIZERS: dict[str, Callable[..., Optimizer] | None] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "adafactor": torch.optim.Adafactor,
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
    "sgd": torch.optim.SGD,
    "sgd-momentum": partial(torch.optim.SGD, momentum=0.9),
    **{name: partial(SizedOptimizer, state_bytes=size) for name, size in _WHOLE.items()},
    **{name: partial(SizedElementwise, state_bytes=size) for name, size in _ELEMENTWISE.items()},
    **{name: partial(SizedInBlocks, state_bytes=size) for name, size in _IN_BLOCKS.items()},
    "none": None,
}

# The bytes of a weight with so many rows and elements, with each library's default settings.
QUANTIZATIONS: dict[str, Callable[[int, int], int]] = {
    "int8": lambda rows, size: size + 4 * rows,
    "float8": lambda rows, size: size + 4 * rows,
    "nf4": lambda rows, size: size // 2 + size // 64 + 4 * ceil(size / 64 / 256),
    "bnb-4bit": lambda rows, size: size // 2 + 4 * ceil(size / 64),
    "bnb-int8": lambda rows, size: size + 4 * rows,
}


# Other spellings, without their separators: the packages' classes, and the values of Hugging Face's `optim`.
_ALIASES = {
    **{f"adam{bits}": f"adamw{bits}" for bits in ("8bit", "4bit", "fp8")},
    **dict.fromkeys(("adamwschedulefree", "schedulefreeadamw"), "schedulefree"),
    "adamwbnb8bit": "adamw8bit",
    "adamw32bit": "adamw",
    "lion32bit": "lion",
    "fp8": "float8",
    "bnb8bit": "bnbint8",
}


def canonical(option: str, name: object, names: Iterable[str]) -> str:
    """Return which of `names` is meant, whatever the case and the separators."""
    known = {each.replace("-", ""): each for each in names}
    key = re.sub(r"^paged|torch(fused)?", "", re.sub(r"[-_\s]", "", str(name).lower()))  # These change no size.
    if (key := _ALIASES.get(key, key)) not in known:
        raise ValueError(f"{option}={name!r} is unknown. Use one of {', '.join(map(repr, known.values()))}.")
    return known[key]


def quantized_costs(layout: Layout, costs: Mapping[str, Cost], name: str, spared: Any) -> dict[str, Cost]:
    """Return the costs that change when the frozen linear layers are quantized, but for the module `spared`."""
    size = QUANTIZATIONS[name]
    linears = {
        key: layout.tensors[key]
        for block in layout.blocks
        for module, attr, key in block.members
        if attr == "weight" and isinstance(module, nn.Linear) and module is not spared and len(layout.names[key]) == 1
    }
    packed = {key: Cost(size(len(each), each.numel()), 0, 0) for key, each in linears.items() if not costs[key].grad}
    if not packed:
        raise ValueError(
            f"quantize={name!r} applies to frozen linear layers, and the model has none. Add LoRA, or plan inference."
        )
    return packed


def make_traceable(twin: nn.Module) -> dict[str, Cost]:
    """Turn the layers of bitsandbytes in a copy of a model into plain ones, and return the costs that they had."""
    costs = {}
    dtype = next((each.dtype for each in twin.parameters() if each.is_floating_point()), torch.float32)
    for name, layer in twin.named_modules():
        if isinstance(layer, nn.Linear) and bitsandbytes.is_packed(layer.weight):
            costs[f"{name}.weight".removeprefix(".")] = Cost(tensor_bytes(layer.weight), 0, 0)
            plain = torch.empty(layer.out_features, layer.in_features, dtype=dtype, device="meta")
            layer.__class__, layer.weight = nn.Linear, nn.Parameter(plain, requires_grad=False)
    return costs


def is_opaque(name: str) -> bool:
    """Tell whether a format computes in an `autograd.Function`, so that its blocks can't be replayed."""
    return name in ("nf4", "bnb-4bit", "bnb-int8")


def update_work(optimizers: Sequence[Optimizer]) -> Work:
    """Return the matrix products of one step, which only Muon has."""
    flops = 0
    for optimizer in optimizers:
        params = [param for group in optimizer.param_groups for param in group["params"] if param.ndim == 2]
        if isinstance(optimizer, SizedOptimizer):
            params = list(filter(_is_hidden_matrix, params)) if optimizer.state_bytes is _muon else []
        elif not isinstance(optimizer, torch.optim.Muon):
            continue
        for short, long in (sorted(param.shape) for param in params):
            flops += _NEWTON_SCHULZ_ROUNDS * 2 * short**2 * (2 * long + short)
    return Work(Counter({"matmul16": flops} if flops else {}))
