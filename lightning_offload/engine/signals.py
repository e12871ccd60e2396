"""Hold signals back, so that Ctrl-C or a handler that saves a checkpoint never meets half an update."""

import _signal  # The same functions without the conversion to enums, which takes ten times as long.
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_HELD = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM") if hasattr(signal, name)
]


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Run the Python handlers of signals that arrive inside only afterwards."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: dict[int, Any] = {}
    handlers = {number: handler for number in _HELD if callable(handler := _signal.getsignal(number))}
    try:
        for number in handlers:
            _signal.signal(number, arrived.setdefault)
        yield
    finally:
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        for number, frame in arrived.items():
            handlers[number](number, frame)
