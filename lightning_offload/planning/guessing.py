"""Guess a batch's work from the weights and its size, for a run that has not been traced. It only steers choices."""

from collections import Counter
from collections.abc import Iterable, Mapping

import torch

from lightning_offload.planning.blocks import Layout
from lightning_offload.planning.costs import Cost, looked_up
from lightning_offload.planning.timing import Workload
from lightning_offload.planning.work import Arithmetic, Work

# As in a decoder: the bytes that are saved for each output of a matrix, and the passes that kernels make over them.
_SAVED_PER_OUTPUT, _PASSES = 5, 3
_KERNELS_PER_TENSOR = 8


def count_tokens(batch: Iterable[torch.Tensor]) -> int:
    """Return the size of the largest tensor that looks like a batch of indices."""
    indices = (each for each in batch if each.dtype in (torch.int64, torch.int32) and each.ndim < 3)
    return max((each.numel() for each in indices), default=0)


def guess_workload(
    layout: Layout, costs: Mapping[str, Cost], tokens: int, saved: int, accumulate: int, may_recompute: bool
) -> Workload:
    """`saved` is the bytes of a batch's activations, and either it or `tokens` may be 0 if it is unknown."""
    keys = (key for block in layout.blocks for key in block.keys if key not in looked_up(block))
    matrices = [(layout.tensors[key], costs[key]) for key in keys if costs[key].weight and layout.tensors[key].ndim > 1]
    per_row = _SAVED_PER_OUTPUT * sum(len(matrix) for matrix, _ in matrices)
    # Labels look like tokens too, and say nothing about the size of an image.
    rows = tokens if 8 * tokens * per_row >= saved else saved // max(per_row, 1)
    forward, again = Counter[Arithmetic](), Counter[Arithmetic]()
    for matrix, cost in matrices:
        kind: Arithmetic = "matmul16" if cost.narrow or matrix.element_size() < 4 else "matmul32"
        forward[kind] += 2 * rows * matrix.numel()
        again[kind] += 2 * rows * matrix.numel() * bool(cost.grad)
    work = Work(forward, _PASSES * per_row * rows, _KERNELS_PER_TENSOR * len(costs))
    if not any(cost.grad for cost in costs.values()):
        return Workload(costs, work)
    backward = work + Work(again, work.traffic, work.kernels)
    return Workload(costs, work, backward, work if may_recompute else Work(), accumulate=accumulate)
