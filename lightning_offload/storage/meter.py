"""Running totals of what offloading moves and costs."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from lightning_offload.compat.torch import profiler_range


@dataclass
class Meter:
    """Bytes on each link, and seconds that the training threads spent on offloading, since the run began."""

    disk_read: int = 0
    disk_written: int = 0
    to_device: int = 0
    to_host: int = 0
    disk_stall: float = 0.0
    link_stall: float = 0.0
    optimizer: float = 0.0
    recompute: float = 0.0
    #: How often each shortcut was taken. docs/architecture.md lists them.
    shortcuts: Counter[str] = field(default_factory=Counter)

    @contextmanager
    def timing(self, total: str) -> Iterator[None]:
        """Add the time inside to the named total, and show it in profiler traces."""
        start = time.perf_counter()
        try:
            with labelled(total):
                yield
        finally:
            # The engine's own threads run beside training, so their time is no part of a step's.
            if not threading.current_thread().name.startswith("offload-"):
                setattr(self, total, getattr(self, total) + time.perf_counter() - start)


def labelled(name: str) -> AbstractContextManager[None]:
    """Return a context that shows in profiler traces under this name."""
    return profiler_range(f"offload::{name}")
