"""The pipeline that updates offloaded parameters piece by piece: read ahead, compute, write behind."""

import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_offload.engine import guards, twins
from lightning_offload.engine.gradients import Held
from lightning_offload.engine.signals import uninterrupted
from lightning_offload.storage.disk import Job
from lightning_offload.storage.host import Home, Host, home_of, is_direct
from lightning_offload.storage.pool import Pool
from lightning_offload.storage.tensors import flat, is_aliased, plain_torch

# Keys beside those of the optimizer's state.
_WEIGHTS, _GRAD = "(weights)", "(grad)"


@dataclass(eq=False)
class Update:
    """One parameter's share of a step."""

    optimizer: Optimizer
    options: Mapping[str, Any]
    param: Tensor
    grad: Held
    state: dict[str, Any]
    state_home: Home
    guarded: list[Tensor] = field(default_factory=list)
    arrays: dict[str, Tensor] = field(default_factory=dict)
    made: dict[str, Tensor] = field(default_factory=dict)
    on_disk: set[str] = field(default_factory=set)
    mapped: set[str] = field(default_factory=set)
    to_compute: int = 0
    to_write: int = 0


@dataclass(eq=False)
class _Piece:
    update: Update
    part: slice
    nbytes: int  # Of the buffers that it needs.
    buffers: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # Each with the part that it stands for.
    jobs: list[Job] = field(default_factory=list)

    @property
    def ready(self) -> bool:
        return all(job.done() for job in self.jobs)


class Updates:
    """Only the I/O runs on other threads. The arithmetic runs on whichever thread needs or offers progress, because
    a second team of OpenMP threads would fight the model's for the cores.
    """

    def __init__(self, host: Host, lock: threading.RLock) -> None:
        self._host, self._lock = host, lock
        self.buffer_limit = 0
        self._scratch = Pool(host.arena.buffer, lambda nbytes: host.chunk)
        self._buffered = 0
        self._queued: deque[_Piece] = deque()
        self._reading: deque[_Piece] = deque()
        self._writing: deque[_Piece] = deque()
        self._unfinished: set[Update] = set()
        self.failure: BaseException | None = None

    def add(self, update: Update) -> None:
        """Queue an update. If it has `guarded` tensors, their first use finishes it."""
        tensors = {_WEIGHTS: update.param, _GRAD: update.grad.values}
        tensors |= {name: value for name, value in update.state.items() if isinstance(value, Tensor) and value.dim()}
        for name, tensor in tensors.items():
            # Two parameters on the same memory must see each other's update, which the mapping provides.
            if is_direct(tensor) and (name == _GRAD or not is_aliased(tensor)):
                update.on_disk.add(name)
            elif home_of(tensor) == "disk":
                update.mapped.add(name)
            update.arrays[name] = flat(tensor.data)
        numel, length = update.param.numel(), self._host.chunk // update.param.element_size()
        for start in range(0, numel, length):
            stop = min(start + length, numel)
            sizes = ((stop - start) * update.arrays[name].element_size() for name in update.on_disk)
            # Small buffers count for more than they take, or thousands would be in flight at once.
            nbytes = sum(max(self._host.buffers.size_for(size), self._host.chunk // 2) for size in sizes)
            self._queued.append(_Piece(update, slice(start, stop), nbytes))
            update.to_compute += 1
        update.to_write = update.to_compute
        if update.guarded:
            # The pipeline must not meet its own guards, nor other tensors that the user puts in the optimizer's state.
            update.state = {name: value.detach() for name, value in update.state.items() if name not in update.arrays}
        self._unfinished.add(update)
        guards.await_update(update.guarded, partial(self.finish, update))

    @torch._disable_dynamo
    def finish(self, update: Update | None = None) -> None:
        """Complete one update, or all."""
        while self._unfinished if update is None else update.to_write:
            with self._working():
                computed = update is not None and not update.to_compute
                if self._reading and not computed:
                    self._compute_next()
                elif self._writing:
                    self._host.disk.wait(self._writing[0].jobs)

    def make_progress(self) -> None:
        """Keep the disk busy, without waiting for it."""
        while self._buffered and any(stage and stage[0].ready for stage in (self._reading, self._writing)):
            with self._working():
                if self._reading and self._reading[0].ready:
                    self._compute_next()

    def start(self) -> None:
        with self._working():
            pass

    def abandon(self) -> None:
        """Lift the guards of updates that a failure keeps from finishing."""
        for update in self._unfinished:
            guards.updated(update.guarded)
            update.to_write = 0
        for pending in (self._unfinished, self._queued, self._reading, self._writing):
            pending.clear()
        self._buffered = 0
        self._scratch.clear()

    @contextmanager
    def _working(self) -> Iterator[None]:
        with uninterrupted(), self._lock, plain_torch():
            if self.failure is not None:
                raise self.failure
            try:
                self._refill()
                yield
                self._refill()
            except Exception as error:
                self.failure = error  # A piece is lost, so nobody may take the weights for good ones.
                raise

    def _refill(self) -> None:
        """Retire the pieces that are written, and start reading as many as their buffers allow."""
        while self._writing and self._writing[0].ready:
            self._retire(self._writing.popleft())
        while self._queued and (not self._buffered or self._buffered + self._queued[0].nbytes <= self.buffer_limit):
            piece = self._queued.popleft()
            homes = {name: piece.update.arrays[name][piece.part] for name in piece.update.on_disk}
            piece.buffers = {name: (home, self._host.buffers.take(home)) for name, home in homes.items()}
            piece.jobs = [self._host.disk.read(*piece.buffers.values())] if homes else []
            self._buffered += piece.nbytes
            self._reading.append(piece)

    def _retire(self, piece: _Piece) -> None:
        self._host.disk.wait(piece.jobs)
        self._buffered -= piece.nbytes
        update = piece.update
        update.to_write -= 1
        if not update.to_write:
            guards.updated(update.guarded)
            self._unfinished.remove(update)
            update.arrays, update.state = {}, {}

    def _compute_next(self) -> None:
        piece = self._reading.popleft()
        update = piece.update
        self._host.disk.wait(piece.jobs)
        with self._host.meter.timing("optimizer"):
            parts = {
                name: piece.buffers[name][1] if name in piece.buffers else array[piece.part]
                for name, array in update.arrays.items()
            }
            weights, grad = parts.pop(_WEIGHTS), parts.pop(_GRAD)
            # Always a copy: some kernels write to the gradient, and a buffer used over and over stays in the cache.
            grad = update.grad.expand(grad, self._scratch.take(weights))
            # Each piece starts from the counters as they were before the step.
            state = {name: _clone(value) for name, value in update.state.items() if name not in update.arrays} | parts
            state = twins.step_piece(update.optimizer, update.options, weights, grad, state)
        update.to_compute -= 1
        self._keep_state(piece, state)

        for name in update.mapped:
            self._host.evict(update.arrays[name][piece.part])
        piece.buffers.pop(_GRAD, None)
        piece.jobs = [self._host.disk.write(*piece.buffers.values())] if piece.buffers else []
        piece.buffers.clear()
        if piece.jobs:
            self._writing.append(piece)
        else:
            self._retire(piece)

    def _keep_state(self, piece: _Piece, state: dict[str, Any]) -> None:
        """Store the state that the first step makes, and after the last piece the counters."""
        update = piece.update
        for name, value in state.items():
            if name in update.arrays:
                continue
            if isinstance(value, Tensor) and value.dim():
                if name not in update.made:
                    update.made[name] = self._host.empty_like(update.param, update.state_home, value.dtype)
                with self._host.writing(flat(update.made[name])[piece.part]) as out:
                    out.copy_(value)
                value = update.made[name]
            if update.to_compute:
                continue
            if isinstance(update.state.get(name), Tensor):
                update.state[name].copy_(value)
            else:
                update.state[name] = value


def _clone(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value
