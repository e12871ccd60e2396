"""The host's side of a run: RAM, the offload folder, the buffers between them and the threads that work on them."""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from lightning_offload.compat.torch import CAN_SWAP_MEMORY, plain_torch, swap_memory
from lightning_offload.planning import tuning
from lightning_offload.storage import mapped, peers, system
from lightning_offload.storage.disk import Disk, Job, OffloadFolderError, Transfer
from lightning_offload.storage.files import FileSpace
from lightning_offload.storage.meter import Meter
from lightning_offload.storage.pinned import Pinner
from lightning_offload.storage.pool import Pool, few_sizes
from lightning_offload.storage.region import Home, Region, region_at
from lightning_offload.storage.tensors import Geometry, flat, flat_over, in_order_of, is_aliased, is_dense, shaped_like
from lightning_offload.storage.threads import arithmetic_thread

_PIECES_AHEAD = 2


class Host:
    """Call it under `plain_torch()`."""

    def __init__(self, folder: Path, accelerator: torch.device | None = None, local_ranks: int = 1) -> None:
        self.meter = Meter()
        self.disk = Disk(folder, self.meter)
        self.pinner = Pinner(accelerator)
        self.buffers = Pool(self.pinner.buffer, few_sizes)
        # When the CPU computes, a second team of OpenMP threads would only fight the model's for the cores.
        self.worker = arithmetic_thread(accelerator, local_ranks) if accelerator else None
        # A fork would copy private RAM at once if it is pinned, and otherwise as soon as a step writes to it.
        self._ram = FileSpace(None) if accelerator and system.LINUX else None
        self.shares = False  # Whether the other ranks of the node may borrow regions.
        self.last_touched: Callable[[], None] | None = None  # See `SharedExtents.touch`.
        self.chunk = tuning.CHUNK // 2
        self.backlog_limit = 0
        self._backlog: deque[tuple[Job, int]] = deque()
        self._lock = threading.Lock()
        self._failure: BaseException | None = None

    @property
    def failure(self) -> BaseException | None:
        """The error that has left the model's state incomplete, if there was one."""
        return self.disk.failure or self._failure

    @property
    def piece_length(self) -> int:
        """The elements in a piece, which is a whole number of pages in any dtype."""
        return system.round_up(self.chunk // 4, system.PAGE)

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Surround work that leaves the state torn if it stops halfway. After that, all such work raises."""
        if self.failure is not None:
            raise self.failure
        try:
            yield
        except BaseException as error:
            self._failure = self._failure or error
            raise

    def start_sharing(self) -> None:
        self.shares, self._ram = True, self._ram or FileSpace(None)

    def can_lend(self, home: Home) -> bool:
        """Other filesystems may lack locks, or show a process stale pages."""
        return home == "cpu" or self._has_direct_io

    @cached_property
    def _has_direct_io(self) -> bool:
        return system.has_direct_io(self.disk.folder)

    def allocate(self, nbytes: int, home: Home) -> Region:
        return self.disk.allocate(nbytes) if home == "disk" else Region(nbytes, self._ram)

    def empty_like(self, like: Tensor, home: Home) -> Tensor:
        """Return a tensor with memory of its own. In RAM it is an ordinary one."""
        if home == "cpu":
            return shaped_like(torch.UntypedStorage(like.nbytes), like)
        return shaped_like(self.disk.allocate(like.nbytes).storage(0, like.nbytes), like)

    def collect(self) -> None:
        """Free the space that was only kept for children who have ended, or for other ranks."""
        peers.collect()
        for space in filter(None, (self._ram, self.disk.space)):
            space.collect()

    # Background work

    def submit(self, work: Callable[[], object]) -> Job:
        """Run arithmetic on the host's own thread, after all that was submitted before."""
        assert self.worker is not None
        return self.worker.submit(self._run, [work])

    def _run(self, work: list[Callable[[], object]]) -> None:
        with self.all_or_nothing(), plain_torch():
            work.pop()()  # Popped, so that its tensors are let go before the job counts as done.

    def drain(self) -> None:
        """Wait until the host's thread has done or failed all that was submitted."""
        if self.worker is not None:
            self.worker.submit(int).result()

    def limit_backlog(self, job: Job, nbytes: int) -> None:
        """Note a job that holds buffers, and wait for the oldest ones while they all hold too much."""
        with self._lock:
            self._backlog.append((job, nbytes))
            while self._backlog and self._backlog[0][0].done():
                self._backlog.popleft()
            oldest = []
            while len(self._backlog) > 1 and sum(size for _, size in self._backlog) > self.backlog_limit:
                oldest.append(self._backlog.popleft()[0])
        self.wait(oldest)

    def wait(self, jobs: Iterable[Job]) -> None:
        """Wait for jobs of the disk or of the host's thread, and raise if any has ever failed."""
        self.disk.wait(jobs)
        if self.failure is not None:
            raise self.failure

    # Reading and writing

    @contextmanager
    def reading(self, tensor: Tensor) -> Iterator[Tensor]:
        """Have a tensor in RAM for a while, wherever it lives."""
        if span := mapped.locate(tensor):
            self.disk.fetch_now(span)
        yield tensor
        self.evict(tensor)

    def evict(self, tensor: Tensor) -> None:
        if span := mapped.locate(tensor):
            self.disk.evict(span)

    def pieces(
        self, region: Region, dtype: torch.dtype, start: int, stop: int, *, read: bool, writes: list[Job] | None = None
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield the elements from `start` to `stop` of a region, in pieces that each come with their first index.

        On disk a piece is a buffer. It has the region's values if `read`, and with `writes` it is written back by a job
        that is added there. Pieces of any dtype begin at the same indices.
        """
        length, size = self.piece_length, dtype.itemsize
        edges = [start, *range(start - start % length + length, stop, length), stop]
        spans = list(zip(edges, edges[1:], strict=False))
        if region.home == "cpu":
            whole = flat_over(region.storage(), dtype)
            yield from ((first, whole[first:last]) for first, last in spans)
            return
        ahead: deque[tuple[int, Tensor, Transfer, list[Job]]] = deque()
        while spans or ahead:
            while spans and len(ahead) <= _PIECES_AHEAD * read:
                first, last = spans.pop(0)
                # The pages at both ends may be shared with other tensors, whose values must come back.
                low, high = first * size - first * size % system.PAGE, system.round_up(last * size, system.PAGE)
                shared = writes is not None and (low < first * size or last * size < min(high, region.used))
                transfer = Transfer(self.buffers.take((high - low) // size, dtype), region, low)
                piece = transfer.buffer[first - low // size : last - low // size]
                ahead.append((first, piece, transfer, [self.disk.read(transfer)] if read or shared else []))
            first, piece, transfer, reads = ahead.popleft()
            self.disk.wait(reads)
            yield first, piece
            if writes is not None:
                writes.append(self.disk.write(transfer))
                self.disk.wait(writes[-2 * _PIECES_AHEAD - 1 : -2 * _PIECES_AHEAD])

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        """Fill a dense tensor, with only a piece of a mapped one in RAM at a time.

        No other thread may write to the pages that a target on disk shares with its neighbours.
        """
        source, region, writes = flat(in_order_of(target, source)), region_at(target.data_ptr()), list[Job]()
        if region is None:
            length = self.piece_length
            start, pieces = 0, zip(range(0, target.numel(), length), flat(target).split(length), strict=False)
        else:
            start = (target.data_ptr() - region.address) // target.element_size()
            pieces = self.pieces(region, target.dtype, start, start + target.numel(), read=False, writes=writes)  # type: ignore[assignment]
        for first, piece in pieces:
            with self.reading(source[first - start : first - start + len(piece)]) as values:
                piece.copy_(values)
        self.disk.wait(writes)
        return target

    # Moving

    def relocate(self, region: Region, home: Home) -> None:
        """Give a region new pages in `home`. Tensors, aliases and addresses on it stay as they are."""
        fresh = self.allocate(region.nbytes, home)
        if region.home == home:
            self.copy(flat_over(fresh.storage()), flat_over(region.storage()))
        else:
            in_ram, on_disk = (region, fresh) if home == "disk" else (fresh, region)
            memory, step = flat_over(in_ram.storage()), 32 * self.piece_length
            move = self.disk.write if home == "disk" else self.disk.read
            self.disk.wait([move(Transfer(memory[at : at + step], on_disk, at)) for at in range(0, len(memory), step)])
        region.take_pages_of(fresh)

    def relocate_if_possible(self, region: Region) -> None:
        """Give a region new pages in its present home, unless that is full."""
        try:
            self.disk.require(2 * region.nbytes)
        except OffloadFolderError:
            warnings.warn(
                "The offload folder has no room for a second copy of the state, so processes that were forked"
                " earlier, such as DataLoader workers, see the weights change.",
                stacklevel=1,
            )
        else:
            self.relocate(region, region.home)

    def move(self, tensor: Tensor, home: Home) -> None:
        """Give one tensor memory of its own in `home`, unless somebody could tell."""
        if not tensor.is_cpu or not has_dependent_aliases(tensor):
            if tensor.is_cpu and not (tensor.is_shared() or is_dense(tensor) or mapped.is_borrowed(tensor)):
                old = flat_over(tensor.untyped_storage())  # With the gaps between its elements.
                tensor.data = Geometry.of(tensor).over(self.copy(self.empty_like(old, home), old).untyped_storage())
            elif not tensor.is_shared() or not tensor.is_cpu:
                tensor.data = self.copy(self.empty_like(tensor, home), tensor.data)
        elif can_take_aliases_along(tensor):
            old = flat_over(tensor.untyped_storage())
            swap_memory(old.untyped_storage(), self.copy(self.empty_like(old, home), old).untyped_storage())

    def close(self) -> None:
        if self.worker is not None:
            self.worker.shutdown()
        self.last_touched = None
        self.disk.close()
        self.buffers.clear()


def home_of(tensor: Tensor) -> Home:
    return "cpu" if mapped.locate(tensor) is None else "disk"


def has_dependent_aliases(tensor: Tensor) -> bool:
    # The tensors of one weights file share its storage without sharing any element.
    return is_aliased(tensor) and not mapped.is_borrowed(tensor)


def can_take_aliases_along(tensor: Tensor) -> bool:
    # torch marks a storage as fixed once NumPy holds its address. Other processes read shared memory.
    return CAN_SWAP_MEMORY and tensor.untyped_storage().resizable() and not tensor.is_shared()
