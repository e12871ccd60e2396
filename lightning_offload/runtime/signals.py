"""Hold signals back, so that Ctrl-C or a handler that saves a checkpoint never meets half an update."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_offload.compat.python import get_handler, set_handler
from lightning_offload.storage import forks

_HELD = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM") if hasattr(signal, name)
]


class _State:
    """Of the main thread, which alone runs handlers."""

    def __init__(self) -> None:
        self.depth = 0
        self.handlers: dict[int, Any] = {}
        self.arrived: dict[int, Any] = {}

    def note(self, number: int, frame: Any) -> None:
        self.arrived.setdefault(number, frame)

    def begin(self) -> None:
        if not self.depth:
            self.handlers = {number: handler for number in _HELD if callable(handler := get_handler(number))}
            try:
                for number in self.handlers:
                    set_handler(number, self.note)
            except BaseException:  # From a handler that was not replaced yet.
                self.restore()
                raise
        self.depth += 1

    def end(self) -> None:
        self.depth = max(0, self.depth - 1)
        if not self.depth:
            handlers = self.restore()
            while self.arrived:
                number = next(iter(self.arrived))
                frame = self.arrived.pop(number)
                if number in handlers:
                    handlers[number](number, frame)

    def restore(self) -> dict[int, Any]:
        handlers, self.handlers, self.depth = self.handlers, {}, 0
        for number, handler in reversed(handlers.items()):  # Ctrl-C's comes last, since it may raise at once.
            if get_handler(number) == self.note:  # Otherwise the user has set another meanwhile.
                set_handler(number, handler)
        return handlers


_state = _State()


def _forget() -> None:
    _state.restore()
    _state.arrived.clear()


forks.on_fork(in_child=_forget)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Run the Python handlers of signals that arrive inside only afterwards."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _state.begin()
    try:
        yield
    finally:
        _state.end()
