"""The device's share of an update, beside the host's."""

import threading
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn, optim

from lightning_offload.optim import twin
from lightning_offload.optim.workspaces import DeviceWorkspace
from lightning_offload.planning import tuning, working
from lightning_offload.planning.machine import MACHINES
from lightning_offload.planning.timing import device_share
from lightning_offload.storage import threads
from tests import parity, sim
from tests.faults.workload import on_call
from tests.models import ADAMW, Regressor, loader
from tests.optim.support import WIDTH, Block, matrices, shortcuts
from tests.parity import Placement, check, engine_of

OPTIMIZERS = {
    "AdamW": ADAMW,
    "unfused": partial(ADAMW, fused=False, amsgrad=True),
    "SGD": partial(optim.SGD, lr=0.1),
    "NAdam": partial(optim.NAdam, eps=1e-3),
}


def deep():
    return nn.Sequential(*(Block(68) for _ in range(6)))


def module(optimizer=ADAMW, net=deep):
    return partial(Regressor, net, optimizer, partial(loader, batches=4, width=WIDTH))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(tuning, "CHUNK", 4096)
    monkeypatch.setattr(threads, "cores", lambda: 8)
    monkeypatch.setattr(tuning, "LARGE_DEVICE", 1 << 50)  # A large card would leave the host no share.


@pytest.fixture
def calls(monkeypatch):
    """The kind of device and the thread of each call of a twin."""
    seen, step = set(), twin.step_twin

    def noting(optimizer, groups, *rest):
        seen.add((groups[0]["params"][0].device.type, threading.current_thread().name.rpartition("_")[0]))
        step(optimizer, groups, *rest)

    monkeypatch.setattr(twin, "step_twin", noting)
    return seen


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_host_and_the_device_each_take_a_share_on_a_thread_of_their_own(name, calls):
    trainer, _ = check(module(OPTIMIZERS[name]), Placement.named("device"), limit_val_batches=0)
    assert calls == {("cpu", "offload-host"), (parity.DEVICE, "offload-update")}
    assert shortcuts(trainer)["late_update"]


@pytest.mark.parametrize(
    "flags",
    [
        {"precision": "bf16-mixed", "gradient_clip_val": 0.05},
        {"precision": "16-mixed", "gradient_clip_val": 0.05},
        {"precision": "bf16-mixed", "gradient_clip_val": 0.001, "gradient_clip_algorithm": "value"},
        {"gradient_clip_val": 0.05, "accumulate_grad_batches": 2, "max_epochs": 2},
    ],
    ids=["norm", "scaler", "value", "accumulated"],
)
def test_clipping_and_unscaling_reach_both_shares(flags):
    tolerance = 1e-3 if "precision" in flags else 1e-5
    trainer, _ = check(module(), Placement.named("device"), tolerance=tolerance, limit_val_batches=0, **flags)
    assert shortcuts(trainer)["device_update"]


def test_state_on_disk_is_left_to_the_host():
    trainer, _ = check(module(), Placement.named("device_disk"), limit_val_batches=0)
    assert not shortcuts(trainer)["device_update"]


@pytest.mark.skipif(parity.ON_CUDA, reason="needs the simulator's limit")
def test_state_that_cannot_be_pinned_is_left_to_the_host():
    sim.limit_pinned(0)
    trainer, _ = check(module(), Placement.named("device"), limit_val_batches=0)
    assert not shortcuts(trainer)["device_update"]


@pytest.mark.parametrize("optimizer", [ADAMW, optim.Adafactor])
def test_the_planner_counts_the_buffer_and_the_pieces_fit_in_it(monkeypatch, optimizer):
    buffers, inside, empty = set(), set(), DeviceWorkspace.empty

    def noting(self, *args):
        tensor = empty(self, *args)
        buffers.add(self.nbytes)
        inside.add(0 <= tensor.data_ptr() - self._memory.data_ptr() <= self.nbytes - tensor.nbytes)
        return tensor

    def planned():
        trainer = Placement.named("device").offloaded("bf16-mixed", limit_val_batches=0)
        trainer.fit(module(optimizer)())
        return engine_of(trainer).plan.working[0]

    monkeypatch.setattr(DeviceWorkspace, "empty", noting)
    total = planned()
    (size,) = buffers
    assert inside == {True}
    monkeypatch.setattr(working, "update_on_device", lambda *args: 0)
    assert total - planned() == size


def test_a_piece_that_outgrows_the_buffer_takes_memory_from_the_allocator(monkeypatch):
    monkeypatch.setattr(working, "update_on_device", lambda *args: 20_000)
    trainer, _ = check(module(optim.Adafactor), Placement.named("device"), limit_val_batches=0)
    assert shortcuts(trainer)["device_update"]


@pytest.mark.parametrize("where", ["disk", "device"])
def test_a_tensor_too_large_for_the_plan_is_stepped_where_it_lies(monkeypatch, where):
    monkeypatch.setattr(working, "_whole_limit", lambda pace: 0)
    trainer, _ = check(module(optim.Adafactor, matrices), Placement.named(where), limit_val_batches=0)
    assert not shortcuts(trainer)["device_update"] and not shortcuts(trainer)["late_update"]


def test_a_failure_on_the_device_reaches_the_training_thread(monkeypatch):
    def fail():
        raise torch.OutOfMemoryError("halfway")

    monkeypatch.setattr(twin, "step_twin", on_call(14, fail, twin.step_twin))
    trainer = Placement.named("device").offloaded(limit_val_batches=0)
    with pytest.raises(torch.OutOfMemoryError, match="halfway"):
        trainer.fit(module(optim.Adafactor, matrices)())


def test_the_share_follows_the_machine_and_the_kernel():
    machine = MACHINES["4090"]
    share = device_share(machine, 2, fused=True)
    assert (1 - share) * 46 / machine.ram_bandwidth == pytest.approx(share * 16 / machine.link)
    assert device_share(replace(machine, ram_bandwidth=400e9), 2, True) < share < device_share(machine, 2, False) == 1
