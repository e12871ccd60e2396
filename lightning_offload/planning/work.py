"""Count what operators do: floating-point operations, bytes through memory, and kernels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

#: The kinds of arithmetic whose speeds differ, by the width of their operands in bits.
Arithmetic = Literal["matmul16", "matmul32", "attention16", "attention32"]

# For each attention kernel: its matrix products, and the positions of the query and of `is_causal`.
_ATTENTION = {
    "_scaled_dot_product_flash_attention_for_cpu": (2, 0, 4),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (5, 1, 7),
}
# These read no more of their input than they return.
_GATHERS = {"embedding", "gather", "index", "index_select", "nll_loss_forward"}
# A matrix product with fewer operations than this for each byte, such as an adapter's, also waits for memory.
_COMPUTE_BOUND = 32


@dataclass
class Work:
    """`traffic` is the bytes that the kernels which wait for memory read and write."""

    flops: Counter[Arithmetic] = field(default_factory=Counter)
    traffic: int = 0
    kernels: int = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.flops + other.flops, self.traffic + other.traffic, self.kernels + other.kernels)

    def __mul__(self, factor: float) -> "Work":
        flops = Counter({kind: int(count * factor) for kind, count in self.flops.items()})
        return Work(flops, int(self.traffic * factor), int(self.kernels * factor))

    def count(self, func: Any, args: Any, kwargs: Any, inputs: Sequence[Tensor], result: Any) -> None:
        """Add one call of an operator that isn't a view."""
        name = func.overloadpacket.__name__
        outputs = [
            each for each in (result if isinstance(result, list | tuple) else [result]) if isinstance(each, Tensor)
        ]
        if "empty" in name or not outputs:
            return
        self.kernels += 1
        reads = outputs if name in _GATHERS else () if name.endswith("_like") else inputs
        traffic = sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in (*reads, *outputs))
        flops, narrow = _flops(name, func, args, kwargs, result), outputs[0].element_size() <= 2
        if name in _ATTENTION:
            self.flops["attention16" if narrow else "attention32"] += flops
        elif flops:
            self.flops["matmul16" if narrow else "matmul32"] += flops
        if flops < _COMPUTE_BOUND * traffic:
            self.traffic += traffic


def _flops(name: str, func: Any, args: Any, kwargs: Any, result: Any) -> int:
    from torch.utils.flop_counter import flop_registry  # On demand, since it imports Triton.

    if name in _ATTENTION:
        products, query, causal = _ATTENTION[name]
        flops = 2 * products * args[query].numel() * args[query + 1].shape[-2]
        return flops // 2 if len(args) > causal and args[causal] else flops
    if name == "_grouped_mm":  # Each row meets one expert, however the rows are divided.
        return 2 * args[0].numel() * args[1].shape[-1]
    formula = flop_registry.get(func.overloadpacket)
    return 0 if formula is None else int(formula(*args, **kwargs, out_val=result))
