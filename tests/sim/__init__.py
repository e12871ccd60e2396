"""A simulated accelerator with two devices, "sim:0" and "sim:1", that runs CPU kernels under CUDA's rules.

Each device has its own memory with a capacity, and mixing devices raises. A missing wait shows in one of two ways:

- Two streams that touch the same bytes, with no wait between them, raise "Missing wait". So does a stream that uses
  memory which another has just allocated, and a host that changes the source of a copy it has not waited for.
- Fresh memory, memory freed too early and the host target of an unfinished copy hold NaN.

Sparse tensors, collectives and event timing are not simulated. docs/simulator.md has the rest.
"""

from tests.sim.accelerator import SimAccelerator, mixed_precision, single_device, stock
from tests.sim.clock import Clock, Machine
from tests.sim.control import (
    TraceEvent,
    install,
    limit_pinned,
    peak,
    peak_reserved,
    pinned_bytes,
    reset,
    set_capacity,
    trace,
    use_caching_allocator,
)

__all__ = [
    "Clock",
    "Machine",
    "SimAccelerator",
    "TraceEvent",
    "install",
    "limit_pinned",
    "mixed_precision",
    "peak",
    "peak_reserved",
    "pinned_bytes",
    "reset",
    "set_capacity",
    "single_device",
    "stock",
    "trace",
    "use_caching_allocator",
]
