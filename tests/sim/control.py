"""Installs the simulator, and lets tests set its limits and watch what it does."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch

from tests.sim import device_module
from tests.sim.build import native
from tests.sim.recurrent import register_cells


class TraceEvent(NamedTuple):
    """One thing that the host issued.

    ======== ================================== ==========================================
    kind     name                               stream
    ======== ================================== ==========================================
    kernel   the operator, such as ``addmm``    runs it
    copy     ``h2d``, ``d2h`` or ``d2d``        runs it
    record   ``event``                          the event is recorded on
    wait     ``event``                          waits
    sync     ``event``, ``stream``, ``device``  the host waits for
    ======== ================================== ==========================================

    ``stream`` is a ``stream_id``, 0 for the default stream. ``blocking`` says that the host waited.
    """

    kind: str
    name: str
    device: int
    stream: int
    nbytes: int
    blocking: bool


@cache
def _register() -> torch.library.Library:
    library = native()
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", device_module)
    library.sim_install()
    return register_cells()


def install() -> None:
    """Make "sim" this process's accelerator, for good.

    Call it before the first backward pass, when autograd counts the devices.
    """
    _register()
    # torch calls nothing pinned until it has initialised the backend, which CUDA does on its first use.
    torch.empty(1, pin_memory=True)


def _checked(index: int) -> int:
    if index not in range(device_module.device_count()):
        raise ValueError(f"There is no device sim:{index}. Use 0 or 1.")
    return index


def set_capacity(index: int, nbytes: int) -> None:
    """Limit a device's memory. Each allocation counts as a multiple of 512 bytes, as on CUDA."""
    native().sim_set_capacity(_checked(index), nbytes)


def peak(index: int) -> int:
    """Return the most bytes that a device has held since ``reset()``, whatever was reset through torch."""
    return native().sim_peak(_checked(index))


def peak_reserved(index: int) -> int:
    """Return the same for reserved bytes, which exceed the allocated ones under ``use_caching_allocator``."""
    return native().sim_peak_reserved(_checked(index))


def use_caching_allocator(scale: int = 1, expandable: bool = False) -> None:
    """Allocate by the rules of CUDA's caching allocator until ``reset()``, and restart the peaks.

    Each byte is treated as ``scale`` bytes, so that a small model fragments as one ``scale`` times its size does.
    Capacities and statistics stay in the small model's bytes. ``expandable`` is ``expandable_segments:True``.
    """
    if scale < 1:
        raise ValueError(f"scale={scale} would stand for a smaller model. Use 1 or more.")
    native().sim_use_caching_allocator(scale, expandable)


def limit_pinned(nbytes: int, allocator: bool = False) -> None:
    """Refuse each ``cudaHostRegister`` that would bring the registered bytes above ``nbytes``, until ``reset()``.

    As on CUDA, a refusal also makes the calling thread's next kernel raise ``torch.AcceleratorError``, and nothing
    else clears it. With ``allocator``, what ``pin_memory`` allocates counts too, and raises that error at once.
    """
    native().sim_limit_pinned(nbytes, allocator)


def pinned_bytes() -> int:
    """Return the bytes that are registered, plus those from ``pin_memory``, which torch rounds to a power of two."""
    return native().sim_pinned_bytes()


def reset() -> None:
    """Finish all copies, restart the peaks, undo all settings (16 GiB a device) and select sim:0's default stream."""
    install()
    native().sim_reset()
    device_type = torch.accelerator.current_stream().device_type
    for index in reversed(range(device_module.device_count())):
        torch.accelerator.set_stream(torch.Stream(stream_id=0, device_index=index, device_type=device_type))


@contextmanager
def trace() -> Iterator[list[TraceEvent]]:
    """Yield a list that, once the block ends, holds what all threads issued during it, in order."""
    events: list[TraceEvent] = []
    start = native().sim_trace_begin()
    try:
        yield events
    finally:
        for line in native().sim_trace_end(start).decode().splitlines():
            kind, name, device, stream, nbytes, blocking = line.split()
            events.append(TraceEvent(kind, name, int(device), int(stream), int(nbytes), blocking == "1"))
