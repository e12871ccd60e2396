"""A small file in RAM on which the ranks of a node meet, exchange messages and mark updates as done.

Unlike a collective it lets a rank find out that another won't come, and any thread may use it.
"""

import os
import pickle
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

with suppress(ImportError):
    import fcntl

T = TypeVar("T")
# How many reductions a rank has begun, and what it has done since. Ranks that stay in step pass the same ones.
Position = tuple[int, int]

_ROW = struct.Struct("5q")
_NUMBER = struct.Struct("q")
# The file is sparse. After the rows come the marks, and then two slots a rank: it can be one message ahead.
_MET, _ROWS, _MARKS, _SLOT = 0, 64, 1 << 16, 1 << 24
_SHORTEST_PAUSE, _LONGEST_PAUSE = 5e-5, 1e-3


class _Row(NamedTuple):
    reductions: int
    events: int
    is_waiting: int
    messages: int
    has_failed: int


class Board:
    """Byte 0 is locked around each access, and byte 1 + rank for as long as that rank takes part.

    These locks are the process's own, so a forked child doesn't keep a dead rank alive.
    """

    def __init__(self, fd: int, rank: int, size: int, timeout: float) -> None:
        """It takes over the descriptor, which must be this process's only one for the file."""
        self._fd, self.rank, self.size, self._timeout = fd, rank, size, timeout
        self._lock = threading.RLock()
        self._row = _Row(0, 0, 0, 0, 0)
        fcntl.lockf(fd, fcntl.LOCK_EX, 1, 1 + rank)

    def close(self) -> None:
        os.close(self._fd)

    def reach(self, position: Position) -> None:
        """Let those go on who wait at an earlier position."""
        self._post(reductions=position[0], events=position[1], is_waiting=0)

    def meet(self, position: Position, patience: float) -> bool:
        """Tell whether all ranks have come to a position, in time. They all get the same answer."""
        deadline, place = time.monotonic() + patience, struct.pack("2q", *position)
        self._post(reductions=position[0], events=position[1], is_waiting=1)

        def outcome() -> bool | None:
            rows = self._rows()
            if os.pread(self._fd, len(place), _MET) == place:
                return True
            if all(row[:3] == (*position, 1) for row in rows):
                os.pwrite(self._fd, place, _MET)
                return True
            if time.monotonic() < deadline and not any(row[:2] > position for row in rows) and not self._lost(rows):
                return None
            self.reach((position[0], position[1] + 1))  # Under the lock, so that nobody can still count on this rank.
            return False

        return self._poll(outcome)

    def exchange(self, topic: str, message: T) -> list[T]:
        """Return every rank's message. Each must be certain to call this."""
        number, data = self._row.messages + 1, pickle.dumps((topic, message))
        assert len(data) + _NUMBER.size <= _SLOT
        os.pwrite(self._fd, _NUMBER.pack(len(data)) + data, self._slot(self.rank, number))
        self._post(messages=number)
        self._wait(lambda rows: [rank for rank, row in enumerate(rows) if row.messages < number])
        found = [self._read(self._slot(rank, number)) for rank in range(self.size)]
        if len(topics := {each for each, _ in found}) > 1:
            raise RuntimeError(
                f"The ranks of this node are out of step: some are at {' and others at '.join(sorted(topics))}."
                " As under DistributedDataParallel, each must run every backward that reduces gradients to its end."
            )
        return [each for _, each in found]

    @property
    def ticket(self) -> int:
        """A number that the ranks agree on after an exchange, and that is new after the next."""
        return self._row.messages

    def mark(self, index: int, ticket: int, succeeded: bool) -> None:
        with self._locked():
            if succeeded:
                os.pwrite(self._fd, _NUMBER.pack(ticket), _MARKS + _NUMBER.size * index)
            else:
                self._post(has_failed=1)

    def wait_for_mark(self, index: int, ticket: int, rank: int) -> None:
        wanted = _NUMBER.pack(ticket)
        self._wait(
            lambda rows: [] if os.pread(self._fd, len(wanted), _MARKS + len(wanted) * index) == wanted else [rank]
        )

    def _wait(self, missing: Callable[[Sequence[_Row]], list[int]]) -> None:
        deadline = time.monotonic() + self._timeout

        def outcome() -> bool | None:
            if not (ranks := missing(rows := self._rows())):
                return True
            if lost := [rank for rank in self._lost(rows) if rank in ranks]:
                raise ConnectionError(
                    f"Local rank {lost[0]}, with which this one shares offloaded state, has failed or ended. Its own"
                    " output says why. Resume from the last checkpoint."
                )
            if time.monotonic() > deadline:
                raise TimeoutError(f"Local rank {ranks[0]} hasn't answered within the strategy's timeout.")
            return None

        self._poll(outcome)

    def _poll(self, outcome: Callable[[], bool | None]) -> bool:
        pause = _SHORTEST_PAUSE
        while True:
            with self._locked():
                if (result := outcome()) is not None:
                    return result
            time.sleep(pause)
            pause = min(1.2 * pause, _LONGEST_PAUSE)

    def _lost(self, rows: Sequence[_Row]) -> list[int]:
        return [rank for rank, row in enumerate(rows) if rank != self.rank and (row.has_failed or self._is_gone(rank))]

    def _is_gone(self, rank: int) -> bool:
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, 1 + rank)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _post(self, **changes: int) -> None:
        with self._locked():
            self._row = self._row._replace(**changes)
            os.pwrite(self._fd, _ROW.pack(*self._row), _ROWS + _ROW.size * self.rank)

    def _rows(self) -> list[_Row]:
        size = _ROW.size * self.size
        return [_Row(*each) for each in _ROW.iter_unpack(os.pread(self._fd, size, _ROWS).ljust(size, b"\0"))]

    def _slot(self, rank: int, number: int) -> int:
        return _SLOT * (1 + 2 * rank + number % 2)

    def _read(self, offset: int) -> Any:
        (size,) = _NUMBER.unpack(os.pread(self._fd, _NUMBER.size, offset))
        return pickle.loads(os.pread(self._fd, size, offset + _NUMBER.size))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            fcntl.lockf(self._fd, fcntl.LOCK_EX, 1, 0)
            try:
                yield
            finally:
                fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, 0)
