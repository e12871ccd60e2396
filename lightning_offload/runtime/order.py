"""Guess which blocks run next from the order in which they ran last time. A wrong guess only costs time."""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

Block = TypeVar("Block", bound=Hashable)

# A generation loop can go on for ever within one step, and its first rounds say all there is to know.
_LONGEST = 1 << 16


class CallOrder(Generic[Block]):
    def __init__(self, expected: Sequence[Block]) -> None:
        self._seen = list(expected)
        self.expected: list[Block] = []
        self._positions: dict[Block, list[int]] = {}
        self.restart()

    def restart(self) -> None:
        """Begin a pass, and expect it to go like the last one."""
        if self._seen:
            self.expected, self._seen = self._seen, []
            self._positions = defaultdict(list)
            for position, block in enumerate(self.expected):
                self._positions[block].append(position)
        self._cursor = -1

    def reach(self, block: Block, count: int) -> list[Block]:
        """Record a block, and return the `count` that should follow. After the last, the next pass begins."""
        if len(self._seen) < _LONGEST:
            self._seen.append(block)
        if positions := self._positions.get(block):
            self._cursor = positions[bisect.bisect_right(positions, self._cursor) % len(positions)]
        total = len(self.expected)
        return [self.expected[(self._cursor + ahead) % total] for ahead in range(1, min(count, total) + 1)]
