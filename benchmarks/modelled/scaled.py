"""Makes this process a small-scale copy of a machine."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

from lightning_offload.planning import tuning
from lightning_offload.planning.machine import Machine
from lightning_offload.runtime.device import Device
from lightning_offload.storage import region, system, threads
from tests import sim
from tests.sim.build import native
from tests.sim.turns import untimed


def ram_held() -> int:
    """Return the bytes of all tensors in RAM. The resident set would be mostly Python and the simulated device."""
    with untimed():
        return native().sim_host_bytes() + sum(each.nbytes for each in region.all_regions() if each.home == "cpu")


def _slowed(machine: Machine, shrink: int) -> Machine:
    """Return the speeds at which the small model takes as long as the large one, for the planner."""
    names = ("device_bandwidth", "stock_update", "ram_bandwidth", "link", "disk_read", "disk_write")
    speeds = {name: getattr(machine, name) / shrink**2 for name in names}
    return replace(machine, flops={kind: rate / shrink**3 for kind, rate in machine.flops.items()}, **speeds)


@contextmanager
def scaled(machine: sim.Machine, shrink: int, device_memory: int) -> Iterator[sim.Clock]:
    """Run under the clock and CUDA's allocator, with every size divided by the square of `shrink`."""
    scale, clock, populate = shrink**2, sim.Clock(machine, shrink), system.populate
    sizes = {name: size for name, size in vars(tuning).items() if name.isupper() and isinstance(size, int)}
    nominal = Device.machine.func
    replacements = [
        *((tuning, name, -(-size // scale)) for name, size in sizes.items()),
        (os, "preadv", partial(clock.on_disk, "read", os.preadv)),
        (os, "pwritev", partial(clock.on_disk, "written", os.pwritev)),
        (system, "populate", lambda address, nbytes: clock.on_disk("read", populate, address, nbytes, nbytes=nbytes)),
        (system, "memory_usage", lambda: system.Usage(*[ram_held()] * 2)),
        (Device, "machine", property(lambda device: _slowed(nominal(device), shrink))),
        (threads, "cores", lambda: machine.cores),
    ]
    sim.reset()
    sim.use_caching_allocator(scale)
    sim.set_capacity(0, device_memory // scale)
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield stack.enter_context(clock)
