"""Private names of Python's standard library."""

import _signal
import threading
from collections.abc import Callable

# `signal.getsignal` and `signal.signal` without their conversion to enums, which takes ten times as long.
get_handler, set_handler = _signal.getsignal, _signal.signal


def before_threads_end(function: Callable[[], None]) -> None:
    """Call a function at exit while thread pools still take work, which under `atexit` they no longer do."""
    threading._register_atexit(function)  # type: ignore[attr-defined]
