"""Running totals of what offloading moves and costs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch


@dataclass
class Meter:
    """Bytes on each link, and seconds that the training thread spent on offloading, since the run began."""

    disk_read: int = 0
    disk_written: int = 0
    to_device: int = 0
    to_host: int = 0
    reused: int = 0  # Results that a checkpointed block did not have to compute again.
    disk_stall: float = 0.0
    link_stall: float = 0.0
    optimizer: float = 0.0
    recompute: float = 0.0

    @contextmanager
    def timing(self, total: str) -> Iterator[None]:
        """Add the time inside to the named total, and show it in profiler traces."""
        start = time.perf_counter()
        try:
            with labelled(total):
                yield
        finally:
            setattr(self, total, getattr(self, total) + time.perf_counter() - start)


@contextmanager
def labelled(name: str) -> Iterator[None]:
    # Unlike record_function this runs no operator, so it costs nothing outside a profile and no mode sees it.
    label = torch._C._profiler._RecordFunctionFast(f"offload::{name}")
    label.__enter__()
    try:
        yield
    finally:
        with suppress(RuntimeError):  # A profile that has begun meanwhile knows nothing of the label.
            label.__exit__(None, None, None)
