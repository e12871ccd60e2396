import gc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import sim

# Sizes are in the MiB of the model that is stood for.
SCALE = 1024
MIB = (1 << 20) // SCALE


class Device:
    """sim:1 under the caching allocator, less whatever other tests have left on it."""

    def __init__(self, capacity=1024, expandable=False):
        gc.collect()
        sim.use_caching_allocator(SCALE, expandable)
        self.base = torch.accelerator.memory_allocated(1)
        sim.set_capacity(1, self.base + capacity * MIB)

    def take(self, mib):
        return torch.empty(int(mib * MIB), dtype=torch.uint8, device="sim:1")

    @property
    def allocated(self):
        return (torch.accelerator.memory_allocated(1) - self.base) / MIB

    @property
    def reserved(self):
        return (torch.accelerator.memory_reserved(1) - self.base) / MIB


@pytest.mark.parametrize(
    ("size", "allocated", "reserved"),
    [(0.25, 0.25, 2), (1, 1, 2), (1.5, 1.5, 20), (9, 9, 20), (10, 10, 10), (10.5, 10.5, 12), (11, 12, 12)],
)
def test_segment_sizes_and_remainders_too_small_to_split_off(size, allocated, reserved):
    device = Device()
    held = device.take(size)
    assert (device.allocated, device.reserved) == (allocated, reserved)
    del held
    assert (device.allocated, device.reserved) == (0, reserved)
    assert torch.accelerator.get_memory_info(1)[0] == (1024 - reserved) * MIB
    torch.accelerator.empty_cache()
    assert device.reserved == 0
    assert sim.peak_reserved(1) == torch.accelerator.max_memory_reserved(1) == device.base + reserved * MIB


def test_without_a_scale_a_byte_takes_512_of_a_small_segment_until_reset():
    base = torch.accelerator.memory_allocated(1)
    sim.use_caching_allocator()
    held = torch.empty(1, dtype=torch.uint8, device="sim:1")
    assert (sim.peak(1), sim.peak_reserved(1)) == (base + 512, base + (2 << 20))
    sim.reset()
    assert sim.peak_reserved(1) == base + 512
    del held
    assert torch.accelerator.memory_allocated(1) == base


def test_pools_are_apart_by_stream_and_by_size():
    device = Device()
    device.take(30)
    device.take(30)
    assert device.reserved == 30
    device.take(0.5)
    assert device.reserved == 32
    with torch.Stream("sim:1"):
        device.take(30)
    assert device.reserved == 62


def test_the_best_fit_is_taken():
    device = Device()
    held = [device.take(40), device.take(12)]
    held.clear()
    held += [device.take(12), device.take(40)]
    assert device.reserved == 52


def test_a_split_segment_is_kept_until_its_parts_have_merged():
    device = Device(capacity=60)
    device.take(60)
    parts = [device.take(20) for _ in range(3)]
    del parts[::2]
    torch.accelerator.empty_cache()
    assert (device.allocated, device.reserved) == (20, 60)
    with pytest.raises(torch.OutOfMemoryError):
        device.take(30)
    parts.clear()
    device.take(60)


def test_the_cache_is_released_before_running_out_and_that_waits_for_the_device():
    device = Device(capacity=50)
    device.take(30)
    with sim.trace() as events:
        device.take(40)
    assert device.reserved == 40
    assert [event[:2] for event in events] == [("sync", "device")]
    stats = torch.accelerator.memory_stats(1)
    assert (stats["num_alloc_retries"], stats["num_ooms"]) == (1, 0)


def test_record_stream_withholds_a_block_until_the_host_has_waited():
    device, side = Device(), torch.Stream("sim:1")
    used = device.take(30)
    with side:
        used.zero_()
    used.record_stream(side)
    del used
    second = device.take(30)
    assert (device.allocated, device.reserved) == (30, 60)
    side.synchronize()
    third = device.take(30)
    assert (device.allocated, device.reserved) == (60, 60)
    del second, third


def test_any_block_in_the_place_of_one_freed_too_early_is_unsafe():
    device = Device()
    used = device.take(30)
    with torch.Stream("sim:1"):
        used.zero_()
    del used
    device.take(40).zero_()
    with pytest.raises(RuntimeError, match="freed too early"):
        device.take(12).zero_()


def test_an_expandable_segment_grows_by_pages():
    device = Device(expandable=True)
    for size, reserved in [(30, 40), (50, 60), (11, 60)]:
        device.take(size)
        assert device.reserved == reserved
    device.take(0.5)
    assert device.reserved == 62


def test_an_expandable_segment_gives_back_the_pages_of_a_hole():
    device = Device(capacity=120, expandable=True)
    parts = [device.take(size) for size in (10, 60, 10)]
    del parts[1]
    parts.append(device.take(80))
    assert (device.allocated, device.reserved) == (100, 120)
    parts.pop()
    torch.accelerator.empty_cache()
    assert device.reserved == 40
    parts.append(device.take(60))
    assert device.reserved == 80


@pytest.mark.parametrize("expandable", [False, True])
@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.lists(st.tuples(st.integers(1, 64 * MIB), st.integers(0, 7), st.booleans()), min_size=10, max_size=60))
def test_all_that_was_reserved_comes_back(expandable, program):
    device, slots = Device(capacity=4096, expandable=expandable), {}
    for size, slot, release in program:
        slots[slot] = device.take(size / MIB)
        if release:
            torch.accelerator.empty_cache()
        assert sum(held.nbytes for held in slots.values()) / MIB <= device.allocated <= device.reserved
    slots.clear()
    torch.accelerator.empty_cache()
    assert device.reserved == 0
