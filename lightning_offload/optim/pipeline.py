"""Update offloaded parameters piece by piece: read ahead, compute, write behind."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch

from lightning_offload.compat.torch import never_compiled, plain_torch
from lightning_offload.optim.arithmetic import step_piece
from lightning_offload.optim.pieces import Piece, Update, cut
from lightning_offload.optim.workspaces import DeviceWorkspace, Workspace
from lightning_offload.runtime.device import Device
from lightning_offload.runtime.signals import uninterrupted
from lightning_offload.storage.disk import Job
from lightning_offload.storage.host import Host


class Pipeline:
    """With an accelerator the host's arithmetic runs on the host's own thread, and each device's share is launched from
    another. When the CPU computes, it runs on whichever thread needs or offers progress. Reads and writes always run
    on the disk's threads.

    What other ranks wait for never depends on the training thread, which may be waiting for them in a collective.
    """

    def __init__(self, host: Host) -> None:
        self._host = host
        self.buffer_limit = 0
        self._on_host = _Lane(host, Workspace(host))
        self._on_devices: dict[Device, _DeviceLane] = {}
        self._buffer_sizes: Mapping[Device, int] = {}
        self._unfinished: dict[Update, Job | None] = {}
        self._has_thread = host.worker is not None  # For the host's lane, in this step.
        self._threads: dict[str, ThreadPoolExecutor] = {}

    def reserve(self, sizes: Mapping[Device, int]) -> None:
        """Make the buffers in which devices do their shares. Call it with no update unfinished."""
        while self._on_devices:
            self._on_devices.popitem()[1].close()
        self._buffer_sizes = sizes
        self._on_devices = {device: _DeviceLane(device, size) for device, size in sizes.items() if size}

    def device_bytes(self, device: Device) -> int:
        return self._buffer_sizes.get(device, 0)

    def run(self, updates: Sequence[Update]) -> None:
        """Start updates in this order, and finish those that may not be late. Call it with no other unfinished."""
        lanes = {update: self._lane(update) for update in updates if update.wait_for_owner is None}
        reading = set()
        for update, lane in lanes.items():
            pieces = cut(update, self._host)
            lane.queued += pieces
            update.to_compute = update.to_write = len(pieces)
            update.group.pending_update = partial(self.finish, update)
            reading |= {lane for piece in pieces if piece.nbytes}
        for lane in reading:
            lane.buffer_limit = self.buffer_limit // len(reading)
        self._unfinished = dict.fromkeys(updates)
        self._has_thread = self._host.worker is not None or any(update.report for update in lanes)
        if self._has_thread:
            self._unfinished |= {update: self._submit(lane, update) for update, lane in lanes.items()}
        else:
            self._on_host.make_progress(computing=False)
        for update in updates:
            if update.wait_for_owner is not None:
                update.group.pending_update = partial(self.finish, update)
                self._unfinished[update] = self._thread("waiting").submit(self._wait_for_owner, update)
        for update in updates:
            if not update.is_late:
                self.finish(update)

    def _submit(self, lane: "_Lane", update: Update) -> Job:
        job = (lane if self._host.worker else self._thread("update")).submit(partial(lane.complete, update))
        if update.report is None:
            return job
        # From a thread of its own, since a failure keeps the host's later jobs from running at all.
        return self._thread("reporting").submit(_report, update.report, job)

    def _wait_for_owner(self, update: Update) -> None:
        assert update.wait_for_owner is not None
        with self._host.all_or_nothing():
            update.wait_for_owner()
        update.group.pending_update = None

    def _thread(self, name: str) -> ThreadPoolExecutor:
        if name not in self._threads:
            self._threads[name] = ThreadPoolExecutor(1, f"offload-{name}")
        return self._threads[name]

    def _lane(self, update: Update) -> "_Lane":
        device = update.group.device
        if update.on_device and device not in self._on_devices:  # Its kernels leave no choice.
            self._on_devices[device] = _DeviceLane(device, 0)
        return self._on_devices[device] if update.on_device else self._on_host

    @never_compiled
    def finish(self, update: Update) -> None:
        if (job := self._unfinished.get(update)) is not None:
            if not job.done():
                with self._host.meter.timing("optimizer"):
                    job.result()
            self._host.wait(())
        else:
            self._on_host.complete(update)

    def finish_all(self) -> None:
        for update in list(self._unfinished):
            self.finish(update)
        self._unfinished = {}

    def make_progress(self) -> None:
        """Keep the disk busy, without waiting for it."""
        while not self._has_thread and self._on_host.can_progress:
            self._on_host.make_progress(computing=True)

    def abandon(self) -> None:
        """Drop the updates that a failure keeps from finishing. The host's thread may not be at work."""
        self.reserve({})
        while self._threads:
            self._threads.popitem()[1].shutdown()
        self._on_host.close()
        self._unfinished = {}


def _report(report: Callable[[bool], None], job: Job) -> None:
    report(job.exception() is None)
    job.result()


class _Lane:
    """The pieces of one workspace, which pass through these queues in order."""

    def __init__(self, host: Host, space: Workspace) -> None:
        self._host, self._space = host, space
        self._lock = threading.RLock()
        self.buffer_limit = self._buffered = 0
        self.queued: deque[Piece] = deque()
        self._reading: deque[Piece] = deque()
        self._computing: deque[Piece] = deque()  # On a device.
        self._writing: deque[Piece] = deque()

    def submit(self, work: Callable[[], object]) -> Job:
        return self._host.submit(work)

    @property
    def can_progress(self) -> bool:
        return bool(self._buffered) and any(stage and stage[0].ready for stage in (self._reading, self._writing))

    def make_progress(self, computing: bool) -> None:
        with self._working():
            if computing and self._reading and self._reading[0].ready:
                self._compute_next()

    def complete(self, update: Update) -> None:
        while update.to_write:
            with self._working():
                piece = self._reading[0] if self._reading else None
                # A device goes on to the next update, or the link would rest while this one's last pieces come down.
                is_due = piece is not None and (piece.ready if self._computing else update.to_compute > 0)
                if piece is not None and is_due and self._space.has_room(piece):
                    self._compute_next()
                elif self._computing:
                    self._write(self._computing.popleft())
                elif self._writing:
                    self._host.disk.wait(self._writing[0].jobs)

    def close(self) -> None:
        self._space.close()
        for stage in (self.queued, self._reading, self._computing, self._writing):
            stage.clear()
        self._buffered = 0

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
        while self.queued and self._may_read(self.queued[0]):
            piece = self.queued.popleft()
            for extent in piece.extents:
                piece.add_buffer(self._host, extent)
            piece.jobs = [self._host.disk.read(*piece.to_read())] if piece.buffers else []
            piece.follows = None
            self._buffered += piece.nbytes
            self._reading.append(piece)

    def _may_read(self, piece: Piece) -> bool:
        if piece.follows is not None and not piece.follows.is_written:
            return False
        return not (self._buffered and piece.nbytes) or self._buffered + piece.nbytes <= self.buffer_limit

    def _compute_next(self) -> None:
        piece = self._reading.popleft()
        self._host.disk.wait(piece.jobs)
        piece.update.group.weights.wait_for_upload()
        with self._host.meter.timing("optimizer"):
            step_piece(piece, self._space)
        piece.update.to_compute -= 1
        if piece.download is None:
            self._write(piece)
        else:
            self._computing.append(piece)

    def _write(self, piece: Piece) -> None:
        self._space.finish(piece)
        changed = piece.to_write()
        piece.buffers, piece.jobs = {}, [self._host.disk.write(*changed)] if changed else []
        if piece.jobs:
            self._writing.append(piece)
        else:
            self._retire(piece)

    def _retire(self, piece: Piece) -> None:
        self._host.disk.wait(piece.jobs)
        self._buffered -= piece.nbytes
        update, piece.is_written, piece.parts = piece.update, True, []
        update.to_write -= 1
        if not update.to_write:
            update.parts, update.group.pending_update = [], None


class _DeviceLane(_Lane):
    """Owns the thread that launches a device's share."""

    def __init__(self, device: Device, nbytes: int) -> None:
        super().__init__(device.host, DeviceWorkspace(device, nbytes))
        self._thread = ThreadPoolExecutor(1, "offload-update", torch.accelerator.set_device_index, (device.device,))

    def submit(self, work: Callable[[], object]) -> Job:
        return self._thread.submit(work)

    def close(self) -> None:
        self._thread.shutdown()
        super().close()
