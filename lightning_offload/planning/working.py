"""Working memory: what the engine needs in each place to move the state that doesn't live there.

Every list has one number of bytes for each block, in order, and zero for a block with nothing to move.
"""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_offload.planning import tuning

STEP_SLOTS = 6


class Pace(NamedTuple):
    """How many blocks are fetched ahead, and the bytes in each buffer of the optimizer step."""

    lookahead: int
    chunk: int


def paces(lookahead: int) -> list[Pace]:
    """From the fastest to the leanest."""
    return [Pace(lookahead, tuning.CHUNK // divisor) for divisor in (1, 2, 4)]


def leanest() -> Pace:
    return paces(0)[-1]


def compute(weights: Sequence[int], grads: Sequence[int], pace: Pace, accelerator: bool = False) -> int:
    """Where blocks run: the weights of the running block and of those fetched ahead, and one block's gradients.

    On an accelerator the gradients of the block before are still leaving.
    """
    return largest_run(weights, 1 + pace.lookahead) + largest_run(grads, 1 + accelerator)


def relay(streamed: Sequence[int], on_disk: Sequence[int], pace: Pace) -> int:
    """On the host of an accelerator: pinned bounce buffers, and weights on their way from the disk."""
    return largest_run(streamed, 2) + largest_run(on_disk, 2 + pace.lookahead)


def step(state_ratio: float, pace: Pace) -> int:
    """On the host, when trainable state is on disk: each slot holds a chunk of weights, with gradients and state."""
    return int(STEP_SLOTS * pace.chunk * (2 + state_ratio))


def largest_run(sizes: Sequence[int], length: int) -> int:
    """The largest sum over consecutive blocks, so that one huge block counts once."""
    sizes = [size for size in sizes if size]
    return max((sum(sizes[start : start + length]) for start in range(len(sizes))), default=0)
