"""Working memory: what the engine needs in each place to move the state that doesn't live there.

Every list has one number of bytes for each block, in order, and zero for a block with nothing to move.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lightning_offload.planning import tuning
from lightning_offload.planning.costs import Cost

STEP_SLOTS = 6
# Beside an accelerator, a piece of the update that lies in RAM has this many chunks: each costs Python, and so the GIL.
LARGE_PIECE = 4
# One piece goes up to the device while another is updated and a third comes down.
_DEVICE_SLOTS = 3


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


def update_on_device(streamed: Iterable[Cost], pace: Pace) -> int:
    """On an accelerator, for the tensors that it doesn't keep: the buffer in which it does its share of the update."""
    trained = [cost for cost in streamed if cost.grad and cost.weight and not cost.unstreamed and pace.lookahead]
    cut, piece = [cost for cost in trained if not cost.whole], LARGE_PIECE * pace.chunk
    size = 0
    if sum(cost.weight for cost in cut) > 4 * _DEVICE_SLOTS * piece:  # The host is soon done with less.
        size = int(_DEVICE_SLOTS * piece * max(_on_device(cost) / cost.weight for cost in cut))
    # Two whole tensors at a time, but for an outsized one such as an embedding.
    wholes = [whole_on_device(cost, pace) for cost in trained]
    return max([size, *(2 * each if 8 * each <= _whole_limit(pace) else each for each in wholes)])


def whole_on_device(cost: Cost, pace: Pace) -> int:
    """Return what an accelerator needs to update a tensor that can't be cut, or 0 if that is left to the host."""
    return _on_device(cost) if cost.whole and pace.lookahead and _on_device(cost) <= _whole_limit(pace) else 0


def whole_on_host(cost: Cost, pace: Pace) -> int:
    """The same for the host, where 0 means that the tensor is updated where it lies, with its temporaries on disk."""
    return cost.whole if cost.whole <= _whole_limit(pace) else 0


def whole_tensors(offloaded: Iterable[Cost], pace: Pace, accelerator: bool, on_disk: bool) -> int:
    """On the host: the update of the largest tensor that can't be cut, or its way from the disk to the device."""
    sizes = (
        on_disk * cost.total if accelerator and whole_on_device(cost, pace) else whole_on_host(cost, pace)
        for cost in offloaded
        if cost.whole
    )
    return max(sizes, default=0)


def _on_device(cost: Cost) -> int:
    return cost.total + cost.weight  # The gradient goes up as it is stored, and is widened there.


def _whole_limit(pace: Pace) -> int:
    """Return the most that one whole tensor's update may take: from 8 GiB at the fastest pace, down to 32 MiB."""
    return (1024 if pace.lookahead else 256) * pace.chunk * pace.chunk**2 // tuning.CHUNK**2


def largest_run(sizes: Sequence[int], length: int) -> int:
    """The largest sum over consecutive blocks, so that one huge block counts once."""
    sizes = [size for size in sizes if size]
    return max((sum(sizes[start : start + length]) for start in range(len(sizes))), default=0)
