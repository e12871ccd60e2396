"""What an update consists of, and how it is cut into the pieces that are read, stepped and written one by one."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_offload.planning import working
from lightning_offload.planning.optimizers import Traits
from lightning_offload.runtime.gradient_store import Edit
from lightning_offload.runtime.optimizer_state import Entry, OwnExtent, Source, is_counter, sources_of
from lightning_offload.runtime.param_group import ParamGroup, Slot
from lightning_offload.storage.disk import Job, Transfer
from lightning_offload.storage.extent import Cell, Extent
from lightning_offload.storage.host import Host
from lightning_offload.storage.system import PAGE, round_up
from lightning_offload.storage.tensors import flat


@dataclass(eq=False)
class Part:
    """One parameter's share of a step. It holds no tensor that is guarded, so any thread may work on it."""

    slot: Slot
    options: Mapping[str, Any]
    weights: Source
    grad: Source
    edits: Sequence[Edit]
    state: dict[str, Entry]
    made: dict[str, Any] = field(default_factory=dict)  # What the step adds to the state, or replaces in it.

    def __post_init__(self) -> None:
        self.state_sources = sources_of(self.state.values())
        self.is_first = not self.state_sources

    @property
    def sources(self) -> list[Source]:
        return [self.weights, self.grad, *self.state_sources]


@dataclass(eq=False)
class Update:
    """One group's share of a step, from when it is queued until its last piece is written."""

    optimizer: Optimizer  # A twin, with the attributes that the optimizer had when the step was called.
    traits: Traits
    group: ParamGroup
    parts: list[Part]
    narrow: Extent | None = None  # Gets the new weights in 16 bits, the form in which they cross the link.
    is_late: bool = False
    on_device: bool = False
    # Of an update that one rank does for its node: the owner's way to tell how it ended, and the others' to wait.
    report: Callable[[bool], None] | None = None
    wait_for_owner: Callable[[], None] | None = None
    to_compute: int = 0
    to_write: int = 0

    @cached_property
    def extents(self) -> set[Extent]:
        return self.extents_of(self.parts)

    @cached_property
    def is_in_ram(self) -> bool:
        return all(extent.region.home == "cpu" for extent in self.extents)

    def extents_of(self, parts: Sequence[Part]) -> set[Extent]:
        sources = {each for part in parts for each in (*part.sources, self.narrow)}
        # State that a first step makes shares its pages with that of other parameters.
        if self.traits.elementwise and any(part.is_first for part in parts):
            sources |= set(self.group.state.shared)
        return {each for each in sources if isinstance(each, Extent)}


@dataclass(eq=False)
class Piece:
    """The elements from `start` to `stop` of a group's extents, in whole pages."""

    update: Update
    start: int
    stop: int
    parts: list[Part]
    extents: set[Extent]  # Those on disk.
    blocks: tuple[int, int] | None = None  # The elements that are stepped, if they are some blocks of one tensor.
    follows: "Piece | None" = None  # It shares a page with this one, which must be written before it is read.
    nbytes: int = 0  # Of the buffers that it needs.
    is_written: bool = False
    buffers: dict[Extent, Transfer] = field(default_factory=dict)
    jobs: list[Job] = field(default_factory=list)
    download: torch.Event | None = None

    @property
    def ready(self) -> bool:
        return all(job.done() for job in self.jobs)

    @property
    def is_flat(self) -> bool:
        """Whether the optimizer gets runs of elements, and not tensors in their own shapes."""
        return self.update.traits.elementwise or self.blocks is not None

    def span(self, part: Part) -> tuple[int, int]:
        return self.blocks or (max(part.slot.cell.start, self.start), min(part.slot.cell.stop, self.stop))

    def bounds(self, part: Part, source: Source) -> tuple[int, int]:
        """Return which of the elements of `source` a parameter has in this piece."""
        (low, high), cell = self.span(part), part.slot.cell
        if isinstance(source, Extent) and not isinstance(source, OwnExtent):
            return low, high
        if not self.is_flat:
            return 0, _length(source)
        step = _elements_per_value(source, cell, self.update.traits.block)
        return (low - cell.start) // step, math.ceil((high - cell.start) / step)

    def window(self, extent: Extent) -> tuple[int, int]:
        """Return the elements that go to and from the disk."""
        if not isinstance(extent, OwnExtent):
            return self.start, self.stop
        return self.bounds(self.parts[0], extent) if self.is_flat else (0, len(extent.flat))

    def add_buffer(self, host: Host, extent: Extent) -> None:
        start, stop = self.window(extent)
        buffer = host.buffers.take(stop - start, extent.dtype)
        self.buffers[extent] = Transfer(buffer, extent.region, start * extent.dtype.itemsize)

    def elements(self, part: Part, source: Source) -> Tensor:
        """Return, flat and on the host, what a parameter has of `source` in this piece."""
        low, high = self.bounds(part, source)
        if not isinstance(source, Extent):
            return flat(source)[low:high]
        if (transfer := self.buffers.get(source)) is None:
            return source.flat[low:high]
        start = transfer.start // source.dtype.itemsize
        return transfer.buffer[low - start : high - start]

    def to_read(self) -> list[Transfer]:
        """The copy in 16 bits is only written, so it is read just for what the piece leaves as it is."""
        gradients = {part.grad for part in self.parts}
        is_full = sum(high - low for low, high in map(self.span, self.parts)) == self.stop - self.start
        is_full = is_full and self.stop % PAGE == 0
        unread = self.update.narrow if is_full and self.update.narrow not in gradients else None
        return [transfer for extent, transfer in self.buffers.items() if extent is not unread]

    def to_write(self) -> list[Transfer]:
        gradients = {part.grad for part in self.parts} - {self.update.narrow}
        return [transfer for extent, transfer in self.buffers.items() if extent not in gradients]


def piece_length(update: Update, host: Host) -> int:
    """Pieces are small where the disk moves them, or where they stay in the cache of the CPU that computes."""
    is_large = host.worker is not None and update.is_in_ram
    nbytes = working.LARGE_PIECE * host.chunk if is_large else 4 * host.piece_length
    return max(PAGE, nbytes // update.group.dtype.itemsize // PAGE * PAGE)


def cut(update: Update, host: Host) -> list[Piece]:
    pieces = list((_across if update.traits.elementwise else _between)(update, piece_length(update, host)))
    for before, piece in zip([None, *pieces], pieces, strict=False):
        if before and before.stop > piece.start and not all(isinstance(each, OwnExtent) for each in piece.extents):
            piece.follows = before
        for extent in piece.extents:
            start, stop = piece.window(extent)
            # Small buffers count for more than they take, or thousands would be in flight at once.
            piece.nbytes += max(host.buffers.size_for((stop - start) * extent.dtype.itemsize), host.chunk // 2)
    return pieces


def _across(update: Update, length: int) -> Iterator[Piece]:
    """Cut at every multiple of `length`."""
    by_piece: dict[int, list[Part]] = defaultdict(list)
    for part in update.parts:
        for number in range(part.slot.cell.start // length, (part.slot.cell.stop - 1) // length + 1):
            by_piece[number].append(part)
    for parts, run in groupby(sorted(by_piece), by_piece.__getitem__):  # Most lie within one large tensor.
        whole = _around(update, parts)
        for number in run:
            yield Piece(
                update, max(number * length, whole.start), min((number + 1) * length, whole.stop), parts, whole.extents
            )


def _between(update: Update, length: int) -> Iterator[Piece]:
    """Cut between tensors, and between blocks where there are any. Tensors that fit in `length` share a piece."""
    runs: list[list[Part]] = []
    for part in sorted(update.parts, key=lambda part: part.slot.index):
        if runs and part.slot.cell.stop - runs[-1][0].slot.cell.start <= length:
            runs[-1].append(part)
        else:
            runs.append([part])
    for parts in runs:
        whole, cell, block = _around(update, parts), parts[0].slot.cell, update.traits.block
        if len(parts) > 1 or not _has_blocks(parts[0], block):
            yield whole
            continue
        # On disk, the arrays with a value for each block have to be cut between pages too.
        unit = block * PAGE // 4 if any(isinstance(each, OwnExtent) for each in whole.extents) else block
        step = max(unit, length // unit * unit)
        for low in range(cell.start, cell.stop, step):
            high = min(low + step, cell.stop)
            yield Piece(
                update, low // PAGE * PAGE, min(round_up(high, PAGE), whole.stop), parts, whole.extents, (low, high)
            )


def _around(update: Update, parts: list[Part]) -> Piece:
    start = min(part.slot.cell.start for part in parts) // PAGE * PAGE
    stop = min(round_up(max(part.slot.cell.stop for part in parts), PAGE), update.group.cells[-1].stop)
    extents = () if update.is_in_ram else update.extents_of(parts)
    return Piece(update, start, stop, parts, {each for each in extents if each.region.home == "disk"})


def _has_blocks(part: Part, block: int) -> bool:
    """Tell whether the state is as `Traits.block` says. That from a checkpoint of another version may not be."""
    if not block or part.is_first or not part.slot.param.is_contiguous():
        return False
    arrays = (each for each in part.state_sources if not is_counter(each))
    return all(_elements_per_value(each, part.slot.cell, block) for each in arrays)


def _elements_per_value(source: Source, cell: Cell, block: int) -> int:
    """Return how many weights each value of an array stands for, or 0 if it is none of those in `Traits.block`."""
    steps = (1, 2, block) if block and source.dtype.itemsize == 4 else (1, 2)
    return next((step for step in steps if _length(source) == math.ceil((cell.stop - cell.start) / step)), 0)


def _length(source: Source) -> int:
    return len(source.flat) if isinstance(source, Extent) else source.numel()
