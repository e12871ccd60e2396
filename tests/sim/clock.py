"""The time that what this process really issues would take on a stated machine. docs/simulator.md has the rules."""

import ctypes
import struct
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from unittest import mock

import torch

from tests.sim.build import native
from tests.sim.control import install
from tests.sim.schedule import Gate, Queue, Schedule, Step, Work
from tests.sim.turns import Turns, untimed

_Kind = IntEnum(
    "_Kind",
    "LAP KERNEL UPLOAD DOWNLOAD PAGEABLE_UPLOAD PAGEABLE_DOWNLOAD RECORD WAIT SYNC_EVENT SYNC_STREAM SYNC_DEVICE "
    "ARITHMETIC",
    start=0,
)
_ENTRY = struct.Struct("iiqdddq")
_STREAMS_PER_DEVICE = 33
_DEVICE = (("device", 1.0),)
_JOB = (("python", 1.0),)
_LAUNCHER = (*_JOB, ("launcher", 1.0))


@dataclass(frozen=True)
class Machine:
    """Sizes are in bytes, and speeds are a second's worth."""

    device_memory: int
    flops: float
    device_bandwidth: float
    link: float  # Each way.
    cores: int
    ram_bandwidth: float
    disk: float  # Reads and writes together.
    core_bandwidth: float = 15e9  # What one thread can move through RAM.


@dataclass
class Mark:
    """A moment, and for how long each resource had worked by then.

    They are "device", "up", "down", "ram", "disk" with its parts "read" and "written", and "python" with its part
    "launcher", which leaves out the jobs.
    """

    time: float = float("nan")
    busy: Counter[str] = field(default_factory=Counter)


class Clock:
    """Times what all threads do on sim:0 inside its ``with`` block.

    With ``shrink``, the model stands for one whose width and tokens are both that many times larger: bytes count by
    its square, and matrix products by its cube. Without ``python``, the threads' own CPU time is left out.
    """

    def __init__(self, machine: Machine, shrink: int = 1, python: bool = True) -> None:
        self.machine, self._python = machine, python
        self._byte_scale, self._flop_scale = shrink**2, shrink**3
        self._schedule = Schedule()
        self._turns = Turns(self._schedule, self._collect)
        self._streams: defaultdict[int, Queue] = defaultdict(Queue)
        self._events: dict[int, Gate] = {}
        self._entries = ctypes.create_string_buffer(_ENTRY.size << 14)
        self._callback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int, ctypes.c_int64)(self._is_over)
        self._undo = ExitStack()
        self.end = Mark()

    @property
    def unseen_waits(self) -> int:
        """How often a thread waited for another by other means than a future. Unless 0, the times are too short."""
        return self._turns.unseen_waits

    def __enter__(self) -> "Clock":
        install()
        # CPU time is measured by thread, so all arithmetic really runs on the thread that calls it.
        self._undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        native().sim_set_threads(0)
        for owner, name, replacement in (
            *self._turns.replacements(),
            (torch, "set_num_threads", native().sim_set_threads),
            (torch, "get_num_threads", lambda: native().sim_threads() or self.machine.cores),
        ):
            self._undo.enter_context(mock.patch.object(owner, name, replacement))
        native().sim_set_clock(self._callback)
        self._undo.callback(native().sim_set_clock, None)
        self._turns.catch_up()
        return self

    def __exit__(self, *_: object) -> None:
        with self._undo:
            self._turns.finish()
            with self._turns.editing() as thread:
                self._synchronize(thread, *self._streams)
            self.end = self.mark()
            self._turns.catch_up()

    def mark(self, stream: torch.Stream | None = None) -> Mark:
        """Return the moment when this thread gets here, or the stream after it. It is filled in by the block's end."""
        mark = Mark()

        def fill() -> None:
            mark.time, mark.busy = self._schedule.now, self._schedule.busy()

        with self._turns.editing() as thread:
            self._schedule.push(thread, fill if stream is None else self._launch(stream.stream_id, fill))
        return mark

    def on_disk(self, direction: str, function, *args, nbytes: int | None = None):
        """Call `function` as a transfer that is "read" or "written", of `nbytes` or as many as it returns."""
        with untimed():
            result = function(*args)
        rates = {"disk": self.machine.disk, direction: self.machine.disk, "ram": self.machine.ram_bandwidth}
        with self._turns.editing() as thread:
            self._schedule.push(thread, self._move(result if nbytes is None else nbytes, **rates))
        return result

    def _move(self, nbytes: float, fastest: float = float("inf"), **rates: float) -> Work:
        rate = min(fastest, *rates.values())
        return Work(nbytes * self._byte_scale / rate, tuple((name, rate / full) for name, full in rates.items()))

    def _launch(self, lane: int, step: Step) -> Step:
        return partial(self._schedule.push, self._streams[lane], step)

    def _synchronize(self, thread: Queue, *lanes: int) -> None:
        gates = [Gate() for _ in lanes]
        for lane, gate in zip(lanes, gates, strict=True):
            self._schedule.push(thread, self._launch(lane, partial(self._schedule.open, gate)))
        for gate in gates:
            self._schedule.push(thread, gate)

    def _is_over(self, lane: int, event: int) -> bool:
        self._turns.catch_up()
        return event not in self._events if event else self._streams[lane].idle

    def _pass_event(self, number: int) -> None:
        self._schedule.open(self._events.pop(number))

    def _collect(self) -> bool:
        found = False
        while count := native().sim_take_entries(self._entries, len(self._entries) // _ENTRY.size):
            found = True
            for *what, cpu, job in _ENTRY.iter_unpack(memoryview(self._entries)[: count * _ENTRY.size]):
                if cpu and self._python:
                    self._schedule.push(self._turns.queues[job], Work(cpu, _JOB if job else _LAUNCHER))
                if step := self._translate(self._turns.queues[job], *what):
                    self._schedule.push(self._turns.queues[job], step)
        return found

    def _translate(self, thread: Queue, kind: int, lane: int, number: int, nbytes: float, flops: float) -> Step | None:
        machine = self.machine
        match kind:
            case _Kind.KERNEL:
                computing = flops * self._flop_scale / machine.flops
                seconds = max(computing, nbytes * self._byte_scale / machine.device_bandwidth)
                return self._launch(lane, Work(seconds, _DEVICE))
            case _Kind.ARITHMETIC:
                threads = min(number or machine.cores, machine.cores)
                return self._move(nbytes, threads * machine.core_bandwidth, ram=machine.ram_bandwidth)
            case _Kind.UPLOAD | _Kind.DOWNLOAD:
                way = "up" if kind == _Kind.UPLOAD else "down"
                return self._launch(lane, self._move(nbytes, ram=machine.ram_bandwidth, **{way: machine.link}))
            case _Kind.PAGEABLE_UPLOAD | _Kind.PAGEABLE_DOWNLOAD:
                # One thread of the driver copies it to or from a pinned buffer: two more passes through RAM.
                rates = {"up" if kind == _Kind.PAGEABLE_UPLOAD else "down": machine.link}
                work = self._move(nbytes, machine.core_bandwidth / 2, ram=machine.ram_bandwidth / 3, **rates)
                return self._launch(lane, work)
            case _Kind.RECORD:
                self._events[number] = Gate()
                return self._launch(lane, partial(self._pass_event, number))
            case _Kind.WAIT if number in self._events:
                return self._launch(lane, self._events[number])
            case _Kind.SYNC_EVENT:
                return self._events.get(number)
            case _Kind.SYNC_STREAM:
                self._synchronize(thread, lane)
            case _Kind.SYNC_DEVICE:
                self._synchronize(thread, *(each for each in self._streams if 0 <= each - lane < _STREAMS_PER_DEVICE))
        return None
