"""Runs the process's threads one at a time, in the order of a schedule's time.

A thread runs ahead and only queues what it does, up to a point where the order of threads matters: a future or a
poll. There it sleeps until the schedule has worked through its queue. So what a thread sees of the others depends on
modelled time, and not on how the operating system happens to run them.
"""

import itertools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from tests.sim.build import native
from tests.sim.schedule import Gate, Queue, Schedule

# After this many seconds in which nothing was issued, the running thread is taken to wait for a sleeping one.
PATIENCE = 5.0

_submit, _shutdown, _done = ThreadPoolExecutor.submit, ThreadPoolExecutor.shutdown, Future.done


class untimed:
    """Keeps a block out of this thread's CPU time."""

    def __enter__(self) -> None:
        native().sim_pause()

    def __exit__(self, *_: object) -> None:
        native().sim_resume()


def _swap_initializer(executor: ThreadPoolExecutor, new: Callable[[], object] | None) -> Callable[[], object] | None:
    """Return the one that it had, with its arguments."""
    if sys.version_info >= (3, 14):
        context = executor._create_worker_context()
        old, arguments = context.initializer, context.initargs
        executor._create_worker_context, _ = executor.prepare_context(new, ())
    else:
        old, arguments = executor._initializer, executor._initargs
        executor._initializer, executor._initargs = new, ()
    return old and partial(old, *arguments)


@dataclass
class _Pool:
    free: int
    initializer: Callable[[], object] | None
    waiting: deque[Gate] = field(default_factory=deque)
    jobs: dict[Future, Gate] = field(default_factory=dict)


class Turns:
    """`collect` moves what the threads have issued into `queues`, and says whether there was anything."""

    def __init__(self, schedule: Schedule, collect: Callable[[], bool]) -> None:
        self._schedule, self._collect = schedule, collect
        # By job. Number 0 is the training thread together with autograd's, which run while it waits.
        self.queues = {0: Queue()}
        self.unseen_waits = 0
        self._numbers = itertools.count(1)
        self._here = threading.local()
        self._mutex = threading.RLock()
        self._awake, self._progress = 1, 0
        self._asleep: set[threading.Event] = set()
        self._pools: dict[ThreadPoolExecutor, _Pool] = {}
        self._gates: WeakKeyDictionary[Future, Gate] = WeakKeyDictionary()

    @contextmanager
    def editing(self) -> Iterator[Queue]:
        """Yield this thread's queue, complete up to now."""
        with untimed(), self._mutex:
            self._progress += self._collect()
            yield self.queues[getattr(self._here, "job", None) or 0]

    def catch_up(self, *gates: Gate) -> None:
        """Sleep until the schedule has reached this point of this thread, and the gates are open."""
        with untimed():
            with self.editing() as queue:
                turn = self._turn_after(queue, *gates)
                self._pass_on()
            self._sleep(turn)

    def finish(self) -> None:
        """Wait for every job, and leave the executors as they were."""
        while ends := [end for pool in self._pools.values() for end in pool.jobs.values()]:
            self.catch_up(*ends)
        for executor, pool in self._pools.items():
            _swap_initializer(executor, pool.initializer)

    def replacements(self) -> list[tuple[type, str, Callable]]:
        def settling(original):
            def settle(future, *args):
                if getattr(self._here, "job", 0) is None:  # The executor's own future, which nobody waits for.
                    return original(future, *args)
                self.catch_up()
                outcome = original(future, *args)
                with untimed(), self._mutex:
                    if _done(future) and future in self._gates:
                        self._schedule.open(self._gates.pop(future))
                return outcome

            return settle

        def waiting(original):
            def wait(future, timeout=None):
                with untimed(), self._mutex:
                    # A future is only ever done at the schedule's present, which no thread is behind.
                    gate = None if _done(future) else self._gates.setdefault(future, Gate())
                if gate:
                    self.catch_up(*([] if timeout == 0 else [gate]))
                return original(future, timeout)

            return wait

        def done(future):
            if not _done(future):
                self.catch_up()
            return _done(future)

        def submit(executor, function, /, *args, **kwargs):
            return self._submit(executor, [partial(function, *args, **kwargs)])

        def shutdown(executor, wait=True, *, cancel_futures=False):
            jobs = dict(self._pools[executor].jobs) if executor in self._pools else {}
            for future in jobs if cancel_futures else ():
                future.cancel()
            if wait:
                self.catch_up(*jobs.values())
            _shutdown(executor, wait)

        return [
            *((Future, name, settling(getattr(Future, name))) for name in ("set_result", "set_exception", "cancel")),
            *((Future, name, waiting(getattr(Future, name))) for name in ("result", "exception")),
            (Future, "done", done),
            (ThreadPoolExecutor, "submit", submit),
            (ThreadPoolExecutor, "shutdown", shutdown),
        ]

    def _submit(self, executor: ThreadPoolExecutor, call: list[Callable]) -> Future:
        future, number, turn = Future(), next(self._numbers), threading.Event()
        if executor not in self._pools:
            # The executor would run it out of turn, so a thread's first job does.
            self._pools[executor] = _Pool(executor._max_workers, _swap_initializer(executor, None))
        pool = self._pools[executor]
        self._asleep.add(turn)
        _submit(executor, self._work, pool, future, number, turn, call)
        with untimed(), self.editing() as submitter:
            submitted, worker, pool.jobs[future] = Gate(), Gate(), Gate()
            self._schedule.push(submitter, partial(self._schedule.open, submitted))
            pool.waiting.append(worker)
            self._employ(pool)
            self.queues[number] = Queue()
            self._turn_after(self.queues[number], submitted, worker, turn=turn)
        return future

    def _employ(self, pool: _Pool) -> None:
        if pool.free and pool.waiting:
            pool.free -= 1
            self._schedule.open(pool.waiting.popleft())

    def _work(self, pool: _Pool, future: Future, number: int, turn: threading.Event, call: list[Callable]) -> None:
        with untimed():
            self._sleep(turn)
            self._here.job = number
            native().sim_set_job(number)
        try:
            if pool.initializer and not hasattr(self._here, "initialized"):
                self._here.initialized = True
                pool.initializer()
            if future.set_running_or_notify_cancel():
                future.set_result(call.pop()())  # Popped, so that its arguments are let go before others run.
        except BaseException as error:
            future.set_exception(error)
        with self.editing():
            self._schedule.open(pool.jobs.pop(future))
            pool.free += 1
            self._employ(pool)
            del self.queues[number], future
            self._here.job = None
            native().sim_set_job(0)
            self._pass_on()

    def _turn_after(self, queue: Queue, *gates: Gate, turn: threading.Event | None = None) -> threading.Event:
        turn = turn or threading.Event()
        self._asleep.add(turn)
        for step in (*gates, partial(self._wake, turn)):
            self._schedule.push(queue, step)
        return turn

    def _wake(self, turn: threading.Event) -> None:
        if turn in self._asleep:
            self._asleep.remove(turn)
            self._awake += 1
            self._progress += 1
            turn.set()

    def _pass_on(self) -> None:
        self._awake -= 1
        if not self._awake:
            self._schedule.run(stop=lambda: self._awake)

    def _sleep(self, turn: threading.Event) -> None:
        seen = self._progress
        while not turn.wait(PATIENCE):
            with self.editing():
                # Going on loses none of its waits, which are in its queue, but its polls are answered too early.
                if seen == self._progress and turn in self._asleep:
                    self.unseen_waits += 1
                    self._wake(turn)
                seen = self._progress
