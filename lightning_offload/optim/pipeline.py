"""Update offloaded parameters piece by piece: read ahead, compute, write behind."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, TypeGuard

from torch import Tensor
from torch.optim import Optimizer

from lightning_offload.compat.torch import never_compiled, plain_torch
from lightning_offload.optim import elementwise
from lightning_offload.runtime.gradient_store import Edit, expand
from lightning_offload.runtime.param_group import ParamGroup, Slot
from lightning_offload.runtime.signals import uninterrupted
from lightning_offload.storage.disk import Job, Transfer
from lightning_offload.storage.extent import Extent
from lightning_offload.storage.host import Host
from lightning_offload.storage.pool import Pool
from lightning_offload.storage.system import PAGE, round_up
from lightning_offload.storage.tensors import flat

# Where a parameter's elements lie: in its cell of an extent, or in a tensor of their own.
Source = Extent | Tensor


@dataclass(eq=False)
class Part:
    """One parameter's share of a step. It holds no tensor that is guarded, so any thread may work on it."""

    slot: Slot
    options: Mapping[str, Any]
    weights: Source
    grad: Source
    edits: Sequence[Edit]
    state: dict[str, Source]  # A tensor without dimensions is a counter.
    made: dict[str, Source] = field(default_factory=dict)  # The state that a first step makes.


@dataclass(eq=False)
class Update:
    optimizer: Optimizer
    group: ParamGroup
    parts: list[Part]
    narrow: Extent | None = None  # Gets the new weights in 16 bits, the form in which they cross the link.
    is_late: bool = False
    to_compute: int = 0
    to_write: int = 0


@dataclass(eq=False)
class _Piece:
    update: Update
    start: int
    stop: int
    parts: list[Part]
    nbytes: int  # Of the buffers that it needs.
    extents: set[Extent]  # Those on disk.
    buffers: dict[Extent, Transfer] = field(default_factory=dict)
    jobs: list[Job] = field(default_factory=list)

    @property
    def ready(self) -> bool:
        return all(job.done() for job in self.jobs)


class Pipeline:
    """With an accelerator the arithmetic runs on the host's own thread. When the CPU computes, it runs on whichever
    thread needs or offers progress. Reads and writes always run on the disk's threads.
    """

    def __init__(self, host: Host) -> None:
        self._host = host
        self._lock = threading.RLock()
        self.buffer_limit = 0
        self._scratch = Pool(lambda nbytes: host.allocate(nbytes, "cpu").storage())
        self._buffered = 0
        self._queued: deque[_Piece] = deque()
        self._reading: deque[_Piece] = deque()
        self._writing: deque[_Piece] = deque()
        self._unfinished: dict[Update, Job | None] = {}

    def run(self, updates: Sequence[Update]) -> None:
        """Start updates in this order, and finish those that may not be late. Call it with no other unfinished."""
        for update in updates:
            self._cut(update)
            self._unfinished[update] = None
            update.group.pending_update = partial(self.finish, update)
        if self._host.worker is None:
            with self._working():
                pass
        else:
            self._unfinished = {update: self._host.submit(partial(self._complete, update)) for update in updates}
        for update in updates:
            if not update.is_late:
                self.finish(update)

    @never_compiled
    def finish(self, update: Update) -> None:
        if (job := self._unfinished.get(update)) is not None:
            if not job.done():
                with self._host.meter.timing("optimizer"):
                    job.result()
            self._host.wait(())
        else:
            self._complete(update)

    def finish_all(self) -> None:
        for update in list(self._unfinished):
            self.finish(update)
        self._unfinished = {}

    def make_progress(self) -> None:
        """Keep the disk busy, without waiting for it."""
        stages = (self._reading, self._writing)
        while self._host.worker is None and self._buffered and any(stage and stage[0].ready for stage in stages):
            with self._working():
                if self._reading and self._reading[0].ready:
                    self._compute_next()

    def abandon(self) -> None:
        """Drop the updates that a failure keeps from finishing. No other thread may be at work."""
        for pending in (self._unfinished, self._queued, self._reading, self._writing):
            pending.clear()
        self._buffered = 0
        self._scratch.clear()

    def _cut(self, update: Update) -> None:
        group = update.group
        length = max(PAGE, self._host.piece_length * 4 // group.dtype.itemsize // PAGE * PAGE)
        by_piece: dict[int, list[Part]] = defaultdict(list)
        for part in update.parts:
            for number in range(part.slot.cell.start // length, (part.slot.cell.stop - 1) // length + 1):
                by_piece[number].append(part)
        for parts, run in groupby(sorted(by_piece), by_piece.__getitem__):  # Most lie within one large tensor.
            low = min(part.slot.cell.start for part in parts) // PAGE * PAGE
            high = min(round_up(max(part.slot.cell.stop for part in parts), PAGE), group.cells[-1].stop)
            sources = {each for part in parts for each in (part.weights, part.grad, *part.state.values())}
            sources |= set(filter(None, [update.narrow]))
            # State that a first step makes shares its pages with that of other parameters.
            sources |= set() if all(part.state for part in parts) else set(group.state.extents.values())
            extents = {each for each in sources if isinstance(each, Extent) and each.region.home == "disk"}
            for number in run:
                start, stop = max(number * length, low), min((number + 1) * length, high)
                nbytes = self._buffer_bytes(stop - start, extents) if extents else 0
                self._queued.append(_Piece(update, start, stop, parts, nbytes, extents))
        update.to_compute = update.to_write = len(by_piece)

    def _buffer_bytes(self, length: int, extents: set[Extent]) -> int:
        # Small buffers count for more than they take, or thousands would be in flight at once.
        sizes = (self._host.buffers.size_for(length * each.dtype.itemsize) for each in extents)
        return sum(max(size, self._host.chunk // 2) for size in sizes)

    def _complete(self, update: Update) -> None:
        while update.to_write:
            with self._working():
                if self._reading and update.to_compute:
                    self._compute_next()
                elif self._writing:
                    self._host.disk.wait(self._writing[0].jobs)

    @contextmanager
    def _working(self) -> Iterator[None]:
        with uninterrupted(), self._lock, plain_torch(), self._host.all_or_nothing():
            self._refill()
            yield
            self._refill()

    def _refill(self) -> None:
        """Retire the pieces that are written, and start reading as many as their buffers allow."""
        while self._writing and self._writing[0].ready:
            self._retire(self._writing.popleft())
        while self._queued and (not self._buffered or self._buffered + self._queued[0].nbytes <= self.buffer_limit):
            piece = self._queued.popleft()
            piece.buffers = {extent: self._buffer(piece, extent) for extent in piece.extents}
            piece.jobs = [self._host.disk.read(*piece.buffers.values())] if piece.buffers else []
            self._buffered += piece.nbytes
            self._reading.append(piece)

    def _buffer(self, piece: _Piece, extent: Extent) -> Transfer:
        buffer = self._host.buffers.take(piece.stop - piece.start, extent.dtype)
        return Transfer(buffer, extent.region, piece.start * extent.dtype.itemsize)

    def _retire(self, piece: _Piece) -> None:
        self._host.disk.wait(piece.jobs)
        self._buffered -= piece.nbytes
        update = piece.update
        update.to_write -= 1
        if not update.to_write:
            update.parts, piece.parts, update.group.pending_update = [], [], None

    def _compute_next(self) -> None:
        piece = self._reading.popleft()
        self._host.disk.wait(piece.jobs)
        piece.update.group.weights.wait_for_upload()
        with self._host.meter.timing("optimizer"):
            self._step_piece(piece)
        piece.update.to_compute -= 1
        gradients = {part.grad for part in piece.parts}
        changed = [transfer for extent, transfer in piece.buffers.items() if extent not in gradients]
        piece.buffers, piece.jobs = {}, [self._host.disk.write(*changed)] if changed else []
        if piece.jobs:
            self._writing.append(piece)
        else:
            self._retire(piece)

    def _step_piece(self, piece: _Piece) -> None:
        """Make one call of the optimizer, for all the parameters that have elements in the piece."""
        # The gradient is always copied: some kernels write to it, and a buffer used over and over stays in the cache.
        scratch = self._scratch.take(
            self._host.piece_length * 4 // piece.update.group.dtype.itemsize + PAGE, piece.update.group.dtype
        )
        groups: dict[Any, dict[str, Any]] = {}
        states: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        stepped = []
        for part in piece.parts:
            cell = part.slot.cell
            low, high = max(cell.start, piece.start), min(cell.stop, piece.stop)
            elements = partial(_elements, piece, cell.start, low, high)
            weights = elements(part.weights)
            weights.grad = expand(elements(part.grad), part.edits, scratch[low - piece.start : high - piece.start])
            # Each piece starts from the counters as they were before the step, so only the last gets the real ones.
            states[weights] = {
                name: (each if high == cell.stop else each.clone()) if _is_counter(each) else elements(each)
                for name, each in part.state.items()
            }
            # A kernel for several tensors may need all of them to have state, or none.
            key = id(part.options), bool(part.state)
            (groups.get(key) or groups.setdefault(key, {**part.options, "params": []}))["params"].append(weights)
            stepped.append((part, elements, weights))
        elementwise.step_twin(piece.update.optimizer, list(groups.values()), states)
        for part, elements, weights in stepped:
            if piece.update.narrow is not None:
                elements(piece.update.narrow).copy_(weights)
            if not part.state:
                self._keep_new_state(piece, part, elements, states[weights])
            for source in (part.weights, part.grad, *part.state.values()):
                if not isinstance(source, Extent) and source.dim():
                    self._host.evict(elements(source))

    def _keep_new_state(self, piece: _Piece, part: Part, elements: Any, state: dict[str, Any]) -> None:
        for name, value in state.items():
            if not isinstance(value, Tensor) or not value.dim():
                part.made[name] = value
                continue
            extent = part.made[name] = piece.update.group.state.extent(name)
            if extent.region.home == "disk" and extent not in piece.buffers:
                piece.buffers[extent] = self._buffer(piece, extent)
            elements(extent).copy_(value)


def _is_counter(source: Any) -> TypeGuard[Tensor]:
    return not isinstance(source, Extent) and not source.dim()


def _elements(piece: _Piece, first: int, low: int, high: int, source: Source) -> Tensor:
    """Return the elements from `low` to `high` of the extents, for a parameter whose cell begins at `first`."""
    if not isinstance(source, Extent):
        return flat(source)[low - first : high - first]
    if (transfer := piece.buffers.get(source)) is not None:
        return transfer.buffer[low - piece.start : high - piece.start]
    return source.flat[low:high]
