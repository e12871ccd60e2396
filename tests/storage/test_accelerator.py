"""What the host's side does for an accelerator: pinning, shared RAM and the thread for arithmetic."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_offload.optim import twin
from lightning_offload.storage import threads
from lightning_offload.storage.host import Host
from lightning_offload.storage.region import region_at
from tests import parity, sim
from tests.models import Regressor, loader
from tests.parity import DEVICE, Placement, check
from tests.storage.test_region import flags_at

make = partial(Regressor, data=partial(loader, batches=4))


@pytest.mark.skipif(parity.ON_CUDA, reason="sets the simulator's limit")
@pytest.mark.parametrize("where", ["device", "device_disk"])
@pytest.mark.parametrize("allocator", [False, True], ids=["registering", "all_pinning"])
@pytest.mark.parametrize("room", [0, 16 << 10], ids=["refused", "capped"])
def test_training_where_pinning_is_limited(where, allocator, room):
    def run(trainer, module):
        gc.collect()
        sim.limit_pinned(room and sim.pinned_bytes() + room, allocator)
        try:
            trainer.fit(module)
            assert torch.ones(1, device=DEVICE).item() == 1  # An error that was left pending would come out here.
        finally:
            sim.limit_pinned(1 << 60)

    check(make, Placement.named(where, activations="offload"), run=run, gradient_clip_val=1.0)


@pytest.mark.skipif(parity.ON_CUDA, reason="sets the simulator's limit")
def test_buffers_are_pinned_though_registering_is_refused(tmp_path):
    sim.limit_pinned(0)
    host = Host(tmp_path, torch.device(DEVICE, 0))
    assert not host.pinner.pin(host.allocate(1 << 20, "cpu"))
    assert torch.ones(1, device=DEVICE).item() == 1
    buffer = host.buffers.take(5000)
    assert buffer.is_pinned() and buffer.data_ptr() % 4096 == 0
    host.close()


def test_only_what_crosses_the_link_is_pinned_and_a_fork_would_copy_none_of_it():
    seen = []

    def look(trainer, module):
        weight = module.net[0].up.weight
        state = trainer.optimizers[0].state[weight]
        for tensor in (weight, weight.grad, state["exp_avg"], state["exp_avg_sq"]):
            address = tensor.data_ptr()
            seen.append((region_at(address).unpin is not None, "sh" in flags_at(address)))

    Placement.named("device").offloaded(callbacks=[LambdaCallback(on_train_end=look)], limit_val_batches=0).fit(make())
    assert seen == [(True, True), (True, True), (False, True), (False, True)]


def test_buffers_are_hidden_from_forks(host):
    buffer = host.buffers.take(5000)
    assert "dc" in flags_at(buffer.data_ptr())


def count_in_a_new_thread():
    with ThreadPoolExecutor(1) as other:
        return other.submit(torch.get_num_threads).result()


@pytest.mark.parametrize(("ranks", "expected"), [(1, 4), (2, 2), (8, 1)])
def test_the_arithmetic_thread_has_its_share_of_the_cores_and_leaves_other_threads_alone(monkeypatch, ranks, expected):
    monkeypatch.setattr(threads, "cores", lambda: 4)
    assert torch.get_num_threads() == count_in_a_new_thread() == 1
    with threads.arithmetic_thread(torch.device(DEVICE, 0), ranks) as worker:
        assert worker.submit(torch.get_num_threads).result() == expected
        assert torch.get_num_threads() == count_in_a_new_thread() == 1
        assert worker.submit(torch.get_num_threads).result() == expected


def test_updates_run_on_all_cores_though_torch_was_told_to_use_one(monkeypatch):
    counts, step = set(), twin.step_twin
    monkeypatch.setattr(threads, "cores", lambda: 2)
    monkeypatch.setattr(twin, "step_twin", lambda *args: counts.add(torch.get_num_threads()) or step(*args))
    Placement.named("device").offloaded(max_steps=2).fit(make())
    assert counts == {2} and torch.get_num_threads() == 1
