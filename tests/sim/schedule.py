"""A discrete-event simulation of queues that wait for each other and share resources. It knows nothing of torch."""

from collections import Counter, deque
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

# The share of each resource that a piece of work takes when it has the machine to itself.
Loads = tuple[tuple[str, float], ...]


class Work(NamedTuple):
    seconds: float
    loads: Loads


class Gate:
    """Holds up the queues that reach it until it is opened."""

    __slots__ = ("is_open", "waiting")

    def __init__(self) -> None:
        self.is_open = False
        self.waiting: list[Queue] = []


# A callable takes no time.
Step = Work | Gate | Callable[[], None]


class Queue:
    """A thread or a stream: it takes its steps in order."""

    __slots__ = ("idle", "steps")

    def __init__(self) -> None:
        self.idle = True
        self.steps: deque[Step] = deque()


@cache
def speeds(running: tuple[Loads, ...]) -> tuple[float, ...]:
    """Speed all work up together from nothing, and hold each where one of its resources is full."""
    result: dict[int, float] = {}
    room: dict[str, float] = {}
    while rising := [index for index in range(len(running)) if index not in result]:
        demand: Counter[str] = Counter()
        for index in rising:
            demand.update(dict(running[index]))
        level, full = min((room.get(name, 1.0) / load, name) for name, load in demand.items())
        for index in rising:
            if level >= 1 or full in dict(running[index]):
                result[index] = min(level, 1.0)
                for name, load in running[index]:
                    room[name] = room.get(name, 1.0) - load * result[index]
    return tuple(result[index] for index in range(len(running)))


class Schedule:
    def __init__(self) -> None:
        self.now = 0.0
        self._ready: deque[Queue] = deque()
        self._queues: list[Queue] = []
        self._loads: list[Loads] = []
        self._left: list[float] = []
        self._begun: Counter[Loads] = Counter()

    def push(self, queue: Queue, step: Step) -> None:
        queue.steps.append(step)
        if queue.idle:
            queue.idle = False
            self._ready.append(queue)

    def open(self, gate: Gate) -> None:
        gate.is_open = True
        self._ready.extend(gate.waiting)
        gate.waiting.clear()

    def busy(self) -> Counter[str]:
        """Return, for each resource, the seconds that its work so far takes at full use."""
        totals: Counter[str] = Counter()
        unfinished = ((loads, -left) for loads, left in zip(self._loads, self._left, strict=True))
        for loads, seconds in (*self._begun.items(), *unfinished):
            totals.update({name: load * seconds for name, load in loads})
        return totals

    def run(self, stop: Callable[[], object]) -> None:
        """Go on until a callable step has made `stop` true, or until nothing can move."""
        while self._ready or self._pass_time():
            queue = self._ready.popleft()
            if not queue.steps:
                queue.idle = True
                continue
            step = queue.steps.popleft()
            if type(step) is Work:
                self._queues.append(queue)
                self._loads.append(step.loads)
                self._left.append(step.seconds)
                self._begun[step.loads] += step.seconds
            elif type(step) is Gate:
                (self._ready if step.is_open else step.waiting).append(queue)
            else:
                step()
                self._ready.append(queue)
                if stop():
                    return

    def _pass_time(self) -> bool:
        """Move to the moment when the next piece of work ends."""
        if not self._queues:
            return False
        pairs = list(zip(self._left, speeds(tuple(self._loads)), strict=True))
        ends = [left / speed for left, speed in pairs]
        passed = min(ends)
        self.now += passed
        self._left = [left - passed * speed for left, speed in pairs]
        first = ends.index(passed)
        del self._left[first], self._loads[first]
        self._ready.append(self._queues.pop(first))
        return True
