"""A group's gradients on the host, in the form in which they were computed.

Note [Held gradients]
Under autocast a gradient has 16 bits, and widening it later loses nothing. Its norm is taken on the way out. Unscaling
and clipping are only noted, and applied to each piece as the step reads it, so they cost no pass over the disk.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_offload.runtime.device import Device
from lightning_offload.storage.disk import Job, Transfer
from lightning_offload.storage.extent import Cell, Extent
from lightning_offload.storage.region import Home
from lightning_offload.storage.streams import Copy
from lightning_offload.storage.tensors import flat

Edit = Callable[[Tensor], object]
# BLAS may add a dot product up in a few float32 registers, which over millions of elements lose the small terms.
_LONGEST_DOT = 1 << 18


@dataclass(eq=False)
class Held:
    """What is known of a held gradient without reading it."""

    norm: Tensor | None = None
    edits: tuple[Edit, ...] = ()
    factor: float | None = 1.0  # By which the edits since `norm` was taken have changed it, if that is known.


class Rows(NamedTuple):
    """The gradient of a matrix that is zero but in some distinct rows."""

    indices: Tensor  # On the host.
    values: Tensor


Gradient = Tensor | Rows


def on_host(grad: Gradient, cell: Cell) -> Tensor:
    if not isinstance(grad, Rows):
        return grad.to("cpu")
    values = grad.values.to("cpu")
    return values.new_zeros(cell.shape).index_add_(0, grad.indices, values)


def expand(values: Tensor, edits: Sequence[Edit], out: Tensor) -> Tensor:
    """Write the gradient that stored values stand for to `out`, which may be the same memory."""
    out.copy_(values)
    for edit in edits:
        edit(out)
    return out


def overlaps(cells: Mapping[int, Cell], first: int, piece: Tensor) -> Iterator[tuple[int, int, Tensor]]:
    """For each cell that has elements in a piece, yield its index, the first of those elements, and their part."""
    for index, cell in cells.items():
        low, high = max(cell.start, first), min(cell.stop, first + len(piece))
        if low < high:
            yield index, low, piece[low - first : high - first]


class GradientStore:
    """Call it under `plain_torch()` and the device's lock. With an accelerator it computes on the host's thread."""

    def __init__(self, cells: Sequence[Cell], dtype: torch.dtype, device: Device) -> None:
        self._cells, self.dtype, self._device, self._host = cells, dtype, device, device.host
        self.home: Home = "cpu"
        self.compact = False  # Whether the plan counts on 16 bits.
        self.extent: Extent | None = None
        self._is_read_only = False  # Whether the extent is one that the node's ranks all read.
        self.held: dict[int, Held] = {}
        self._jobs: list[Job] = []
        self._download: torch.Event | None = None  # Of a copy straight into the extent.

    def place(self, home: Home, compact: bool) -> None:
        self.wait()
        self.home, self.compact = home, compact
        if not self.held and self.extent is not None and self.extent.is_empty():
            self.extent = None
        elif self.extent is not None and not self._is_read_only:
            self.extent.move(home)

    def adopt(self, extent: Extent, held: dict[int, Held]) -> None:
        """Hold gradients that lie in somebody else's extent, in place of none. Any change goes to a copy."""
        self.wait()
        self.extent, self.held, self._is_read_only = extent, held, True

    def wait(self) -> None:
        """Wait until all that was added lies in the extent."""
        self._wait_for_download(self._download)
        jobs, self._jobs, self._download = self._jobs, [], None
        self._host.wait(jobs)

    def _wait_for_download(self, event: torch.Event | None) -> None:
        if event is not None:
            assert self._device.streams is not None
            self._device.streams.host_waits(event)

    def add(self, source: Tensor, start: int, norms: Mapping[int, Tensor | None], is_buffer: bool) -> Copy | None:
        """Add gradients to those that are held. Return the download, if they lay on a device.

        Args:
            source: Flat, with the cells from element `start` on. If it `is_buffer`, it is ours to keep for a while.
            norms: For the index of each gradient in it, its norm if that is known.
        """
        alone, later = not self.held, norms.keys() & self.held.keys()
        extent = self._extent_for(source.dtype, later)
        self.held |= {index: Held(None if index in later else norm) for index, norm in norms.items()}
        whole = alone and source.dtype == extent.dtype and source.numel() == extent.flat.numel()
        streams, copy = self._device.streams, None
        if streams is not None and not source.is_cpu:
            if whole and self._host.pinner.pin(extent.region):
                copy = streams.download(source, extent.flat)
                self._download = copy.event
                return copy
            copy = streams.download(source, self._host.buffers.take(source.numel(), source.dtype))
            source, is_buffer = copy.target, True
        held = {index: self.held[index] for index in norms}
        keep = bool(later or self.held.keys() - norms.keys())
        normed = later if self._device.wants_norms and self._device.is_last_backward else set()
        self._run(partial(self._write, extent, source, start, held, later, normed, keep, whole and is_buffer), copy)
        if self._jobs:
            self._host.limit_backlog(self._jobs[-1], source.nbytes)
        return copy

    def add_rows(self, index: int, rows: Rows, norm: Tensor | None) -> Copy:
        """Add a gradient that lies on a device, and return its download."""
        assert self._device.streams is not None
        later = self.held.keys() & {index}
        extent = self._extent_for(self.dtype, later)
        held = self.held[index] = Held(None if later else norm)
        values = rows.values.contiguous()
        copy = self._device.streams.download(
            values, self._host.buffers.take(values.numel(), self.dtype).view_as(values)
        )
        normed = bool(later) and self._device.wants_norms and self._device.is_last_backward
        rows = Rows(rows.indices, copy.target)
        self._run(partial(self._write_rows, extent, self._cells[index], rows, held, bool(later), normed), copy)
        self._host.limit_backlog(self._jobs[-1], values.nbytes)
        return copy

    def _run(self, write: Callable[[], list[Job]], download: Copy | None) -> None:
        if download is None:
            self.wait()
            self._jobs = write()
        else:
            events = [self._download, download.event]
            self._jobs.append(self._host.submit(partial(self._write_after, events, self._jobs[-1:], write)))

    def _write_rows(self, extent: Extent, cell: Cell, rows: Rows, held: Held, adds: bool, normed: bool) -> list[Job]:
        writes, squares, width = list[Job](), [], cell.shape[1]
        if extent.region.home == "cpu":
            whole = extent.flat[cell.start : cell.stop]
            (whole if adds else whole.zero_()).view(-1, width).index_add_(0, *rows)
            squares += [_square(whole)] if normed else []
        else:
            starts = cell.start + rows.indices * width
            for first, piece in self._host.pieces(
                extent.region, extent.dtype, cell.start, cell.stop, read=adds, writes=writes
            ):
                near = (starts > first - width) & (starts < first + len(piece))
                at = starts[near, None] - first + torch.arange(width)
                inside = (at >= 0) & (at < len(piece))
                (piece if adds else piece.zero_()).index_add_(0, at[inside], rows.values[near][inside])
                squares += [_square(piece)] if normed else []
        if normed:
            held.norm = _root(squares, self.dtype)
        return writes

    def _extent_for(self, dtype: torch.dtype, later: set[int]) -> Extent:
        if not self.held:
            self.wait()  # For gradients that were dropped on their way.
            dtype = dtype if self.compact else self.dtype
            # The user may have kept a gradient of an earlier step, which lies in the old extent.
            if self.extent is None or self.extent.dtype != dtype or not self.extent.is_empty() or self._is_read_only:
                self.extent = None
                self.extent = self._allocate(dtype)
            return self.extent
        assert self.extent is not None
        if self._is_read_only or ((later or dtype != self.extent.dtype) and self.extent.dtype != self.dtype):
            return self.widen()
        return self.widen() if any(self.held[index].edits for index in later) else self.extent

    def _allocate(self, dtype: torch.dtype) -> Extent:
        if self.compact and dtype == self.dtype:  # The plan has room for half of that. The next one will know.
            self.compact = False
            if not self._device.has_ram(self._cells[-1].stop * dtype.itemsize):
                self.home = "disk"
        extent, self._is_read_only = Extent(self._host, self._cells, dtype, self.home), False
        return extent

    def _write_after(self, events: list[torch.Event | None], jobs: list[Job], write: Callable[[], list[Job]]) -> None:
        for event in events:
            self._wait_for_download(event)
        self._host.wait(jobs)
        self._host.wait(write())

    def _write(
        self,
        extent: Extent,
        source: Tensor,
        start: int,
        held: dict[int, Held],
        later: set[int],
        normed: set[int],
        keep: bool,
        whole: bool,
    ) -> list[Job]:
        if whole and extent.region.home == "disk":
            return [self._host.disk.write(Transfer(source, extent.region, 0))]
        cells, writes = {index: self._cells[index] for index in held}, list[Job]()
        squares: dict[int, list[Tensor]] = {index: [] for index in normed}
        low, high = min(cell.start for cell in cells.values()), max(cell.stop for cell in cells.values())
        for first, piece in self._host.pieces(extent.region, extent.dtype, low, high, read=keep, writes=writes):
            for index, at, part in overlaps(cells, first, piece):
                values = source[at - start : at - start + len(part)]
                (part.add_ if index in later else part.copy_)(values)
                if index in squares:
                    squares[index].append(_square(part))
        for index, parts in squares.items():
            held[index].norm = _root(parts, self.dtype)
        return writes

    def widen(self) -> Extent:
        """Apply the noted edits, and store every gradient in the parameters' own dtype."""
        self.wait()
        old = self.extent
        stays = old is not None and old.dtype == self.dtype and not self._is_read_only
        if old is None or not (self.held or stays):
            self.extent = self._allocate(self.dtype)
            return self.extent
        new = old if stays else self._allocate(self.dtype)
        if new is not old or any(held.edits for held in self.held.values()):
            cells, writes, stop = {index: self._cells[index] for index in self.held}, list[Job](), len(old.flat)
            targets = self._host.pieces(new.region, new.dtype, 0, stop, read=new is old, writes=writes)
            sources = None if new is old else self._host.pieces(old.region, old.dtype, 0, stop, read=True)
            with self._host.all_or_nothing():
                for first, target in targets:
                    source = target if sources is None else next(sources)[1]
                    for index, at, part in overlaps(cells, first, target):
                        expand(source[at - first : at - first + len(part)], self.held[index].edits, part)
                self._host.wait(writes)
            self.held = {index: replace(held, edits=()) for index, held in self.held.items()}
        self.extent = new
        return new

    def pieces(self, index: int) -> Iterator[tuple[int, Tensor]]:
        """Yield one gradient in full width, as flat pieces that each come with their offset in it."""
        self.wait()
        assert self.extent is not None
        cell, edits = self._cells[index], self.held[index].edits
        for first, piece in self._host.pieces(self.extent.region, self.extent.dtype, cell.start, cell.stop, read=True):
            if edits or piece.dtype != self.dtype:
                piece = expand(piece, edits, self._host.buffers.take(len(piece), self.dtype))
            yield first - cell.start, piece

    def read(self, index: int, out: Tensor) -> None:
        """Write one gradient to a tensor that fits its cell."""
        for offset, piece in self.pieces(index):
            flat(out)[offset : offset + len(piece)] = piece

    def note(self, index: int, edit: Edit, factor: float | None) -> None:
        """Note an edit, which multiplies the norm by `factor` if that is known."""
        held = self.held[index]
        if held.norm is None:
            self.wait()  # A sum that is on its way will set the norm of the values before this edit.
        held.edits += (edit,)
        held.factor = None if factor is None or held.factor is None else held.factor * factor

    def norm(self, index: int) -> Tensor:
        held = self.held[index]
        if held.norm is None:
            self.wait()
        if held.norm is None or held.factor is None:
            held.norm, held.factor = _root([_square(piece) for _, piece in self.pieces(index)], self.dtype), 1.0
        return held.norm if held.factor == 1 else held.norm * held.factor


def host_norm(values: Tensor, dtype: torch.dtype, scratch: Callable[[int, torch.dtype], Tensor], length: int) -> Tensor:
    """Return the norm of a flat CPU tensor as it would be in `dtype`.

    torch's own kernel would widen the whole tensor into fresh memory, and then use one core.
    """
    squares = []
    for piece in values.split(length):
        squares.append(_square(piece if piece.dtype == dtype else scratch(len(piece), dtype).copy_(piece)))
    return _root(squares, dtype)


def _square(piece: Tensor) -> Tensor:
    if piece.itemsize <= 2:
        return torch.linalg.vector_norm(piece, dtype=torch.float32) ** 2
    if len(piece) <= _LONGEST_DOT:
        return torch.dot(piece, piece)
    return torch.stack([torch.dot(part, part) for part in piece.split(_LONGEST_DOT)]).sum()


def _root(squares: list[Tensor], dtype: torch.dtype) -> Tensor:
    return (squares[0] if len(squares) == 1 else torch.stack(squares).sum()).sqrt().to(dtype)
