import mmap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests import sim

PAGE = 4096


@pytest.fixture
def runtime():
    return torch.get_device_module("sim").cudart()


@pytest.fixture
def arena():
    return mmap.mmap(-1, 2 * PAGE)


def page(arena, index):
    return torch.frombuffer(arena, dtype=torch.float32, count=4, offset=index * PAGE)


def launch():
    return torch.ones(4, device="sim")


def test_a_registered_range_is_pinned_until_unregistered(runtime, arena):
    inside, outside = page(arena, 0), page(arena, 1)
    assert runtime.cudaHostRegister(inside.data_ptr(), PAGE, 0) == 0
    assert (inside.is_pinned(), outside.is_pinned()) == (True, False)
    inside.copy_(launch(), non_blocking=True)
    assert inside.isnan().all()
    assert runtime.cudaHostRegister(inside.data_ptr() + 64, 16, 0) == 712
    assert runtime.cudaHostUnregister(inside.data_ptr()) == 0
    assert inside.tolist() == [1] * 4
    assert not inside.is_pinned()
    assert runtime.cudaHostUnregister(inside.data_ptr()) == 713


def test_the_limit_is_on_the_total(runtime, arena):
    first, second, base = page(arena, 0), page(arena, 1), sim.pinned_bytes()
    sim.limit_pinned(base + PAGE, allocator=True)
    assert runtime.cudaHostRegister(first.data_ptr(), PAGE, 0) == 0
    assert runtime.cudaHostRegister(second.data_ptr(), PAGE, 0) == 2
    assert (sim.pinned_bytes(), second.is_pinned()) == (base + PAGE, False)
    runtime.cudaHostUnregister(first.data_ptr())
    assert runtime.cudaHostRegister(second.data_ptr(), PAGE, 0) == 0
    runtime.cudaHostUnregister(second.data_ptr())
    assert sim.pinned_bytes() == base


def test_a_refusal_fails_that_threads_next_kernel_and_no_other(runtime, arena):
    sim.limit_pinned(0)
    assert runtime.cudaHostRegister(page(arena, 0).data_ptr(), PAGE, 0) == 2
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(launch).result().tolist() == [1] * 4
    torch.accelerator.synchronize()
    assert torch.ones(()).to("sim").item() == 1
    with pytest.raises(torch.AcceleratorError, match="out of memory"):
        launch()
    assert launch().tolist() == [1] * 4


def test_torchs_allocator_has_its_own_switch():
    sim.limit_pinned(0)
    base = sim.pinned_bytes()
    held = torch.empty(3000, dtype=torch.uint8, pin_memory=True)
    assert sim.pinned_bytes() == base + 4096
    sim.limit_pinned(sim.pinned_bytes(), allocator=True)
    with pytest.raises(torch.AcceleratorError, match="out of memory"):
        torch.ones(1).pin_memory()
    launch()
    del held
    assert torch.ones(1).pin_memory().is_pinned()
