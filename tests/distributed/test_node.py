"""What the ranks of a node hold and write between them, their budgets, and a rank that fails while others wait."""

import os
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from lightning_offload import OffloadStrategy
from lightning_offload.optim import pipeline
from tests import parity
from tests.distributed import ranks
from tests.faults import children
from tests.models import Regressor, loader, stack

MIB = 1 << 20


def _bytes_in_files():
    """Return the space that each file of this process takes, on disk or in RAM."""
    sizes = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if "lightning-offload" in os.readlink(link):
                status = link.stat()
                sizes[status.st_dev, status.st_ino] = 512 * status.st_blocks
    return sizes


class Measured(Regressor):
    def __init__(self, depth, width):
        super().__init__(partial(stack, depth, width, hidden=width), data=partial(loader, batches=24, width=width))
        self.written = []

    def on_after_backward(self):
        self.written.append(self.trainer.strategy.engine.meter.disk_written)
        self.files = _bytes_in_files()


def _fit(module, where, count, **flags):
    trainer = ranks.trainer(where, count, max_steps=6, limit_val_batches=0, gradient_clip_val=1.0, **flags)
    trainer.fit(module)
    everyone = [None] * count
    dist.all_gather_object(everyone, (module.files, module.written[-1] - module.written[-2]))
    held = sum({name: size for files, _ in everyone for name, size in files.items()}.values())
    return trainer, held, sum(written for _, written in everyone)


def _hold_and_write(rank, where, count):
    _, *totals = _fit(Measured(8, 128), where, count)
    if rank == 0:
        torch.save(totals, f"{count}.pt")


@pytest.mark.parametrize(("where", "count"), [("disk", 2), ("disk", 4)] + [("device", 2)] * (parity.DEVICE_COUNT > 1))
def test_ranks_hold_and_write_what_one_does(where, count):
    for each in (1, count):
        assert not any(ranks.launch(each, _hold_and_write, where, each))
    (held, written), (held_by_one, written_by_one) = torch.load(f"{count}.pt"), torch.load("1.pt")
    assert 0.9 * held_by_one < held < 1.15 * held_by_one
    assert 0.9 * written_by_one <= written <= 1.15 * written_by_one


def _within_half_each(rank):
    module = Measured(12, 1024)  # 100 MiB of weights, and 400 of state in all.
    budget = psutil.Process().memory_info().rss + 500 * MIB
    strategy = OffloadStrategy({"": "cpu", "net.12": "disk"}, {"cpu": budget})
    trainer, held, written = _fit(module, "disk", 2, strategy=strategy)
    assert written < trainer.strategy.plan.resident["disk"], "together they write less than one would alone"
    assert 380 * MIB < held < 440 * MIB
    assert trainer.strategy.engine.peaks()["cpu"] <= budget


def test_shared_ram_counts_for_its_owner_alone():
    assert ranks.launch(2, _within_half_each) == [0, 0]


def _lose_an_owner(rank, victim, killed):
    module, step_piece = Regressor(), pipeline.step_piece

    def failing(*args):
        if rank == victim and module.global_step >= 2:
            os.kill(os.getpid(), signal.SIGKILL) if killed else 1 / 0
        step_piece(*args)

    children.send_output_to(f"{rank}.log")
    trainer = ranks.trainer("disk", limit_val_batches=0)
    module.on_train_batch_end = lambda *_: module.state_dict() and None
    try:
        with mock.patch.object(pipeline, "step_piece", failing):
            trainer.fit(module)
    finally:
        assert trainer.strategy.engine.failure is not None, "a torn model could be saved"


@pytest.mark.parametrize(("victim", "killed"), [(0, True), (1, False)])
def test_the_others_end_with_an_error_when_an_owner_fails_in_an_update(victim, killed):
    codes = ranks.launch(2, _lose_an_owner, victim, killed)
    assert (codes[victim], codes[1 - victim]) == (-signal.SIGKILL if killed else 1, 1)
    output = Path(f"{1 - victim}.log").read_text()
    assert f"Local rank {victim}, with which this one shares" in output
    assert "torn model" not in output
    assert not list(Path("lightning-offload").iterdir())
