"""Know which forked children may still read what the process had mapped when they began.

Note [Forks]
Offload files and an accelerator's RAM are shared mappings, which a fork neither copies nor protects. So a child maps
them again privately, and its writes stay its own. The parent frees no range that a living child has, and where the CPU
computes it moves a range elsewhere before a step writes to it, so that the child keeps the values of the fork.
"""

import os
import select
import threading
from collections.abc import Callable

# Each child holds the writing end of a pipe, which closes when it and its own children have ended or called exec.
_children: dict[int, int] = {}  # The reading end, by the number of the fork.
_writer = -1
_count = 0
_lock = threading.RLock()


def count() -> int:
    """Return the number of forks so far, to be given to `children_since` later."""
    return _count


def children_since(earlier: int) -> bool:
    """Tell whether any child lives that began after `count()` returned `earlier`."""
    if earlier == _count:
        return False
    with _lock:
        _forget_ended()
        return any(number > earlier for number in _children)


def on_fork(before: Callable[[], None] = lambda: None, in_child: Callable[[], None] = lambda: None) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_child=in_child)


def _forget_ended() -> None:
    for number, reader in list(_children.items()):
        poll = select.poll()
        poll.register(reader)
        if poll.poll(0) and _children.pop(number, None) is not None:
            os.close(reader)


class Watch:
    """Children are only followed while one of these exists, so a process that offloads nothing pays nothing."""

    count = 0

    def __init__(self) -> None:
        Watch.count += 1

    def __del__(self) -> None:
        type(self).count -= 1


def _before() -> None:
    global _count, _writer
    _lock.acquire()
    _forget_ended()
    _writer = -1
    if Watch.count:
        _count += 1
        _children[_count], _writer = os.pipe()


def _in_parent() -> None:
    if _writer >= 0:
        os.close(_writer)
    _lock.release()


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()
    while _children:
        os.close(_children.popitem()[1])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
