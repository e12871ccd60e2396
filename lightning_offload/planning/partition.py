"""Split a sequence of loads into contiguous runs, one for each device.

Each function returns the index of the device that takes each load, or None if the loads don't fit in `rooms`.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate


def sequential(loads: Sequence[int], rooms: Sequence[int]) -> list[int] | None:
    """Fill each device in turn."""
    ends = _fill(_sums(loads), rooms)
    return _owners(ends) if ends[-1] == len(loads) else None


def balanced(loads: Sequence[int], rooms: Sequence[int]) -> list[int] | None:
    """Make the largest load on a device as small as it can be."""
    sums = _sums(loads)

    def fits(limit: int) -> bool:
        return _fill(sums, [min(room, limit) for room in rooms])[-1] == len(loads)

    limit = bisect_left(range(sums[-1] + 1), True, key=fits)
    if limit > sums[-1]:
        return None
    # Filling up to the limit would be optimal too, but could leave the last devices idle.
    rooms = [min(room, limit) for room in rooms]
    ends, start = [], 0
    for index, room in enumerate(rooms):
        later = rooms[index + 1 :]
        share = (sums[-1] - sums[start]) * room // max(room + sum(later), 1)
        even = bisect_left(sums, sums[start] + share) if later else len(loads)
        start = max(start, _left_over(loads, later), min(even, bisect_right(sums, sums[start] + room) - 1))
        ends.append(start)
    return _owners(ends)


def balanced_low_0(loads: Sequence[int], rooms: Sequence[int]) -> list[int] | None:
    """Give the first device only what the others can't hold, and balance the others."""
    first = _left_over(loads, rooms[1:])
    if sum(loads[:first]) > rooms[0]:
        return None
    rest = balanced(loads[first:], rooms[1:]) if first < len(loads) else []
    return None if rest is None else [0] * first + [index + 1 for index in rest]


def proportional(loads: Sequence[int], rooms: Sequence[int]) -> list[int]:
    """Give each device a share in proportion to its room, whether it fits or not."""
    sums, edges = _sums(loads), list(accumulate(max(room, 1) for room in rooms))
    middles = (sums[index] + load // 2 for index, load in enumerate(loads))
    return [min(bisect_right(edges, middle * edges[-1] // max(sums[-1], 1)), len(rooms) - 1) for middle in middles]


def _sums(loads: Sequence[int]) -> list[int]:
    return list(accumulate(loads, initial=0))


def _fill(sums: Sequence[int], rooms: Sequence[int]) -> list[int]:
    """Return where each device's run ends when each takes all that it can."""
    ends, start = [], 0
    for room in rooms:
        start = bisect_right(sums, sums[start] + room) - 1
        ends.append(start)
    return ends


def _left_over(loads: Sequence[int], rooms: Sequence[int]) -> int:
    """Return how many of the first loads remain when `rooms` are filled from the back."""
    return len(loads) - (_fill(_sums(loads[::-1]), rooms[::-1])[-1] if rooms else 0)


def _owners(ends: Sequence[int]) -> list[int]:
    return [bisect_right(ends, position) for position in range(ends[-1])]
