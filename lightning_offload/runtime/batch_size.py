"""How large a batch is, whatever holds its tensors."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_offload.planning.guessing import count_tokens


class BatchSize(NamedTuple):
    """The measures that a batch's memory follows. One batch may be the larger in one, and the smaller in another."""

    elements: int = 0
    pairs: int = 0  # Each element times the length of its sequence, which is what attention may hold.
    tokens: int = 0  # Of the largest tensor that looks like a batch of indices.

    @classmethod
    def of(cls, batch: object) -> "BatchSize":
        tensors = [each for each in _tensors(batch) if not each.is_nested or each.layout == torch.jagged]
        dense = [each for each in tensors if each.ndim > 1 and not each.is_nested]
        return cls(
            sum(each.numel() for each in tensors),
            sum(each.numel() * each.shape[1] for each in dense),
            count_tokens(tensors),
        )

    def joined(self, other: "BatchSize") -> "BatchSize":
        return BatchSize(*map(max, self, other))

    def halved(self) -> "BatchSize":
        return BatchSize(*(-(-each // 2) for each in self))

    def growth(self, earlier: "BatchSize") -> float:
        """Return the factor by which the measure that has grown most exceeds the earlier one, and at least 1."""
        return max([1.0, *(new / old for new, old in zip(self, earlier, strict=True) if old)])

    def linear_growth(self, earlier: "BatchSize") -> float:
        return self._replace(pairs=0).growth(earlier)


def _tensors(batch: Any, depth: int = 8) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
        return
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif is_dataclass(batch) and not isinstance(batch, type):
        batch = [getattr(batch, each.name, None) for each in fields(batch)]
    elif not isinstance(batch, list | tuple):
        batch = list(getattr(batch, "__dict__", {}).values()) if depth > 5 and not hasattr(batch, "__next__") else ()
    for each in batch if depth else ():
        yield from _tensors(each, depth - 1)
