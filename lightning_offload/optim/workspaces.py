"""Where the arithmetic on a piece runs: on the host's own tensors, or on copies of them on an accelerator."""

from collections import deque
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_offload.optim.pieces import Piece
from lightning_offload.planning import working
from lightning_offload.runtime.device import Device
from lightning_offload.runtime.optimizer_state import is_counter
from lightning_offload.storage.host import Host
from lightning_offload.storage.pool import Pool
from lightning_offload.storage.staging import ALIGNMENT
from lightning_offload.storage.streams import CopyStreams
from lightning_offload.storage.system import PAGE, round_up
from lightning_offload.storage.tensors import CPU, flat_over


class Workspace:
    """The host's. Between `begin` and `end`, tensors are loaded, stepped and stored. Then the piece is `finish`ed."""

    device = CPU

    def __init__(self, host: Host) -> None:
        self._host = host
        # Used over and over, so that it stays in the cache and is not faulted in again.
        self._pool = Pool(lambda nbytes: host.allocate(nbytes, "cpu").storage())
        self._scratch: Tensor | None = None

    def has_room(self, piece: Piece) -> bool:
        """Tell whether a piece can begin before the oldest one is finished."""
        return True

    def begin(self, piece: Piece) -> AbstractContextManager[object]:
        """Return the context in which its kernels run."""
        dtype, length = piece.update.group.dtype, piece.stop - piece.start
        sizes = (4 * self._host.piece_length, working.LARGE_PIECE * self._host.chunk)
        if fitting := [size // dtype.itemsize + PAGE for size in sizes if length * dtype.itemsize <= size]:
            self._scratch = self._pool.take(fitting[0], dtype)
        return nullcontext()

    def load(self, tensor: Tensor) -> Tensor:
        return tensor

    def wait_for_loads(self) -> None:
        pass

    def empty(self, length: int, dtype: torch.dtype) -> Tensor:
        if self._scratch is None or dtype != self._scratch.dtype or length > len(self._scratch):
            return torch.empty(length, dtype=dtype, device=self.device)
        taken, self._scratch = self._scratch[:length], self._scratch[round_up(length, 64) :]
        return taken

    def store(self, target: Tensor, values: Tensor) -> None:
        if values is not target:
            target.copy_(values)

    def end(self, piece: Piece) -> None:
        self._scratch = None

    def finish(self, piece: Piece) -> None:
        """Wait until the results are on the host."""

    def close(self) -> None:
        self._pool.clear()


@dataclass(eq=False)
class _Use:
    """The part of the buffer that one piece has, and all that has to live until its downloads are done."""

    start: int
    stop: int
    cursor: int
    held: list[Tensor] = field(default_factory=list)
    scalars: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # Each counter, and where its value arrives.


class DeviceWorkspace(Workspace):
    """Owns a ring on the device and three streams, so that one piece goes up while another comes down.

    A part of the ring is used again only after `finish`, in which the host has waited for all that used it.
    """

    def __init__(self, device: Device, nbytes: int) -> None:
        """Call it on the training thread: torch's allocator hands out memory that its kernels may still use."""
        super().__init__(device.host)
        self.device, self.nbytes = device.device, nbytes
        self._streams, self._kernels = CopyStreams(self.device, device.host.meter), torch.Stream(self.device)
        self._memory = torch.empty(nbytes, dtype=torch.uint8, device=self.device).untyped_storage()
        self._earlier_users = [self._streams.now()]
        self._uses: deque[_Use] = deque()
        self._upload: torch.Event | None = None
        self._download: torch.Event | None = None

    def has_room(self, piece: Piece) -> bool:
        return self._find(piece) is not None

    def _find(self, piece: Piece) -> _Use | None:
        size = min(_bytes_on_device(piece), self.nbytes)
        for start in (self._uses[-1].stop if self._uses else 0, 0):
            stop = start + size
            if stop <= self.nbytes and all(size and (stop <= use.start or use.stop <= start) for use in self._uses):
                return _Use(start, stop, start)
        return None

    def begin(self, piece: Piece) -> AbstractContextManager[object]:
        use = self._find(piece)
        assert use is not None
        self._uses.append(use)
        # Other libraries' kernels may run on the default stream whatever the current one is, as bitsandbytes' do.
        # And temporaries on a stream of our own would take a pool of their own in torch's allocator.
        is_fused = piece.update.traits.is_torchs and all(part.options.get("fused") for part in piece.parts)
        return self._kernels if is_fused else nullcontext()

    def load(self, tensor: Tensor) -> Tensor:
        if not tensor.dim():
            return torch.full((), tensor.item(), dtype=tensor.dtype, device=self.device)
        target, after = self.empty(len(tensor), tensor.dtype), self._earlier_users
        self._earlier_users, self._upload = [], self._streams.upload(tensor, target, after).event
        return target

    def wait_for_loads(self) -> None:
        assert self._upload is not None
        self._streams.kernels_wait(self._upload)

    def empty(self, length: int, dtype: torch.dtype) -> Tensor:
        use, nbytes = self._uses[-1], length * dtype.itemsize
        if use.cursor + nbytes > use.stop:
            use.held.append(torch.empty(length, dtype=dtype, device=self.device))
            self._earlier_users.append(self._streams.now())
            return use.held[-1]
        start, use.cursor = use.cursor, use.cursor + round_up(nbytes, ALIGNMENT)
        # With a storage of its own, since the compiler refuses arguments that are written to and share one.
        return flat_over(self._memory[start : start + nbytes], dtype)

    def store(self, target: Tensor, values: Tensor) -> None:
        use = self._uses[-1]
        if not target.dim():  # A copy to memory that isn't pinned would hold this thread until the kernels are done.
            use.scalars.append((target, self._host.buffers.take(1, target.dtype)[0]))
            target = use.scalars[-1][1]
        if values.dtype != target.dtype:
            values = self.empty(len(values), target.dtype).copy_(values)
        use.held.append(values)
        self._download = self._streams.download(values, target).event

    def end(self, piece: Piece) -> None:
        piece.download = self._download

    def finish(self, piece: Piece) -> None:
        assert piece.download is not None
        self._wait_for_download(piece.download)
        for counter, value in self._uses.popleft().scalars:
            counter.copy_(value)

    def _wait_for_download(self, event: torch.Event) -> None:
        self._streams.host_waits(event)

    def close(self) -> None:
        if self._uses:  # After a failure, copies may still be on their way.
            torch.accelerator.synchronize(self.device)
        self._uses.clear()


def _bytes_on_device(piece: Piece) -> int:
    total, update = 0, piece.update
    for part in piece.parts:
        low, high = piece.span(part)
        arrays = [each for each in part.sources if not is_counter(each)]
        sizes = [len(range(*piece.bounds(part, each))) * each.dtype.itemsize for each in arrays]
        # The copy in 16 bits takes the place of the gradient that has been widened.
        if part.grad.dtype != update.group.dtype:
            sizes.append((high - low) * update.group.dtype.itemsize)
        if update.narrow is not None and update.narrow.dtype != part.grad.dtype:
            sizes.append((high - low) * update.narrow.dtype.itemsize)
        total += sum(round_up(size, ALIGNMENT) for size in sizes)
    return total
