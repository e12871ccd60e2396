"""What an update consists of, and how it is cut into the pieces that are read, stepped and written one by one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_offload.planning import working
from lightning_offload.planning.optimizers import Traits
from lightning_offload.runtime.gradient_store import Edit
from lightning_offload.runtime.optimizer_state import Entry, OwnExtent, Source, sources_of
from lightning_offload.runtime.param_group import ParamGroup, Slot
from lightning_offload.storage.disk import Job, Transfer
from lightning_offload.storage.extent import Extent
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

    @property
    def sources(self) -> list[Source]:
        return [self.weights, self.grad, *sources_of(self.state.values())]

    @property
    def is_first(self) -> bool:
        return not sources_of(self.state.values())


@dataclass(eq=False)
class Update:
    optimizer: Optimizer  # A twin, with the attributes that the optimizer had when the step was called.
    traits: Traits
    group: ParamGroup
    parts: list[Part]
    narrow: Extent | None = None  # Gets the new weights in 16 bits, the form in which they cross the link.
    is_late: bool = False
    on_device: bool = False
    to_compute: int = 0
    to_write: int = 0

    def extents(self, parts: Sequence[Part]) -> set[Extent]:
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
    follows: "Piece | None" = None  # It shares a page with this one, which must be written before it is read.
    nbytes: int = 0  # Of the buffers that it needs.
    is_written: bool = False
    buffers: dict[Extent, Transfer] = field(default_factory=dict)
    jobs: list[Job] = field(default_factory=list)
    download: torch.Event | None = None

    @property
    def ready(self) -> bool:
        return all(job.done() for job in self.jobs)

    def span(self, part: Part) -> tuple[int, int]:
        return max(part.slot.cell.start, self.start), min(part.slot.cell.stop, self.stop)

    def length(self, extent: Extent) -> int:
        return len(extent.flat) if isinstance(extent, OwnExtent) else self.stop - self.start

    def size(self, part: Part, source: Source) -> int:
        """Count the `elements`."""
        low, high = self.span(part)
        if isinstance(source, OwnExtent):
            return len(source.flat)
        return high - low if isinstance(source, Extent) or self.update.traits.elementwise else source.numel()

    def add_buffer(self, host: Host, extent: Extent) -> None:
        start = 0 if isinstance(extent, OwnExtent) else self.start * extent.dtype.itemsize
        self.buffers[extent] = Transfer(host.buffers.take(self.length(extent), extent.dtype), extent.region, start)

    def elements(self, part: Part, source: Source) -> Tensor:
        """Return, flat and on the host, what a parameter has of `source` in this piece."""
        low, high = self.span(part)
        if not isinstance(source, Extent):
            first = part.slot.cell.start
            return flat(source)[low - first : high - first] if self.update.traits.elementwise else flat(source)
        transfer = self.buffers.get(source)
        if isinstance(source, OwnExtent):
            return source.flat if transfer is None else transfer.buffer
        return source.flat[low:high] if transfer is None else transfer.buffer[low - self.start : high - self.start]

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
    in_ram = all(extent.region.home == "cpu" for extent in update.extents(update.parts))
    nbytes = working.LARGE_PIECE * host.chunk if host.worker is not None and in_ram else 4 * host.piece_length
    return max(PAGE, nbytes // update.group.dtype.itemsize // PAGE * PAGE)


def cut(update: Update, host: Host) -> list[Piece]:
    pieces: list[Piece] = []
    end = update.group.cells[-1].stop
    for parts, spans in (_across if update.traits.elementwise else _between)(update, piece_length(update, host)):
        low = min(part.slot.cell.start for part in parts) // PAGE * PAGE
        high = min(round_up(max(part.slot.cell.stop for part in parts), PAGE), end)
        extents = {extent for extent in update.extents(parts) if extent.region.home == "disk"}
        for start, stop in spans or [(low, high)]:
            piece = Piece(update, max(start, low), min(stop, high), parts, extents)
            if pieces and pieces[-1].stop > piece.start and not all(isinstance(each, OwnExtent) for each in extents):
                piece.follows = pieces[-1]
            sizes = (host.buffers.size_for(piece.length(each) * each.dtype.itemsize) for each in extents)
            # Small buffers count for more than they take, or thousands would be in flight at once.
            piece.nbytes = sum(max(size, host.chunk // 2) for size in sizes)
            pieces.append(piece)
    return pieces


def _across(update: Update, length: int) -> Iterator[tuple[list[Part], list[tuple[int, int]]]]:
    """Cut at every multiple of `length`. Yield runs of pieces with the same parts: most lie within one tensor."""
    by_piece: dict[int, list[Part]] = defaultdict(list)
    for part in update.parts:
        for number in range(part.slot.cell.start // length, (part.slot.cell.stop - 1) // length + 1):
            by_piece[number].append(part)
    for parts, run in groupby(sorted(by_piece), by_piece.__getitem__):
        yield parts, [(number * length, (number + 1) * length) for number in run]


def _between(update: Update, length: int) -> Iterator[tuple[list[Part], list[tuple[int, int]]]]:
    """Cut only between tensors. Those that fit in `length` together share a piece."""
    parts: list[Part] = []
    for part in sorted(update.parts, key=lambda part: part.slot.index):
        if parts and part.slot.cell.stop - parts[0].slot.cell.start > length:
            yield parts, []
            parts = []
        parts.append(part)
    yield parts, []
