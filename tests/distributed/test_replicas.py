"""When gradients travel, resuming on another number of ranks, and ranks that fail."""

import logging
import os
import resource
import signal
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback

from lightning_offload import OffloadStrategy
from lightning_offload.compat.torch import current_node
from lightning_offload.planning import tuning
from tests import parity
from tests.distributed import ranks
from tests.faults import children
from tests.models import Regressor, loader, stack


def _watch_reductions(rank, where):
    module, events = Regressor(data=partial(loader, batches=12)), []
    all_reduce = dist.all_reduce

    def noting(tensor, *args, **kwargs):
        if kwargs.get("async_op"):
            events[-1].append((tensor.nbytes, current_node() is not None))
        return all_reduce(tensor, *args, **kwargs)

    begin = LambdaCallback(on_train_batch_start=lambda *args: events.append([]))
    trainer = ranks.trainer(where, accumulate_grad_batches=3, max_epochs=1, limit_val_batches=0, callbacks=[begin])
    with mock.patch.object(tuning, "REDUCE_BATCH", 2000), mock.patch.object(dist, "all_reduce", noting):
        trainer.fit(module)
    assert [events[index] for index in (0, 1, 3, 4)] == [[]] * 4
    for last in (events[2], events[5]):
        sizes, in_a_node = zip(*last, strict=True)
        assert sum(in_a_node) >= 3, "no batch left while backward ran"
        assert max(sizes) < 2100
        assert 1 <= sum(sizes) / sum(param.nbytes for param in module.parameters()) < 1.05


@pytest.mark.parametrize("where", ["resident", "disk"] + ["device"] * (parity.DEVICE_COUNT > 1))
def test_bounded_batches_leave_during_the_last_backward_of_a_window(where):
    assert ranks.launch(2, _watch_reductions, where) == [0, 0]


def _train_within_budget(rank):
    module = Regressor(partial(stack, 12, 1024, hidden=1024), data=partial(loader, batches=8, width=1024))
    budget = psutil.Process().memory_info().rss + (200 << 20)  # Gradients and AdamW's state alone take 300 MiB.
    trainer = ranks.trainer("resident", max_memory={"cpu": budget}, max_epochs=1, gradient_clip_val=1.0)
    trainer.fit(module)
    assert trainer.strategy.engine.meter.disk_written
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10 <= budget


def test_each_rank_keeps_its_budget():
    assert ranks.launch(2, _train_within_budget) == [0, 0]


def _save(rank, count):
    trainer = ranks.trainer("disk", count, max_epochs=1)
    trainer.fit(Regressor())
    trainer.save_checkpoint("first.ckpt")


def _resume(rank, count):
    outcomes = []
    for where in ("stock", "disk"):
        trainer, module = ranks.trainer(where, count), Regressor()
        trainer.fit(module, ckpt_path="first.ckpt")
        outcomes.append(parity.outcome(trainer, module))
    parity.assert_close(*outcomes)
    assert trainer.global_step > torch.load("first.ckpt")["global_step"]


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2), (2, 3)])
def test_resumes_on_another_number_of_ranks(before, after):
    assert not any(ranks.launch(before, _save, before))
    assert not any(ranks.launch(after, _resume, after))


def _lose_a_rank(rank, victim):
    module = Regressor()

    def arm(block, args, output):
        if rank == victim and module.global_step == 2:
            output.register_hook(lambda grad: os.kill(os.getpid(), signal.SIGKILL))

    module.net[1].register_forward_hook(arm)
    children.send_output_to(f"{rank}.log")
    with mock.patch.object(tuning, "REDUCE_BATCH", 2000):
        ranks.trainer("disk").fit(module)


@pytest.mark.parametrize("victim", [0, 1])
def test_the_others_end_with_an_error_when_a_rank_dies_in_backward(victim):
    codes = ranks.launch(2, _lose_a_rank, victim)
    assert (codes[victim], codes[1 - victim]) == (-signal.SIGKILL, 1)
    assert "by peer" in Path(f"{1 - victim}.log").read_text()


def _differ(rank):
    with pytest.raises(ValueError, match=r"ranks \[1\] differ"):
        ranks.trainer("disk").fit(Regressor(partial(stack, depth=2 + rank)))


def test_different_models_are_refused_on_every_rank():
    assert ranks.launch(2, _differ) == [0, 0]


def _talk(rank):
    children.send_output_to(f"{rank}.log")
    logging.getLogger("lightning.pytorch").setLevel(logging.INFO)
    trainer = ranks.trainer("disk", enable_progress_bar=True, enable_checkpointing=True, enable_model_summary=True)
    trainer.fit(Regressor())


def test_only_rank_zero_prints():
    assert ranks.launch(2, _talk) == [0, 0]
    assert "Offloading plan" in Path("0.log").read_text()
    assert not Path("1.log").read_text().strip()


@pytest.mark.parametrize("size", [0, -1, 1.5, "2", True])
def test_devices_per_replica_must_be_a_count(size):
    with pytest.raises(ValueError, match="positive whole number"):
        OffloadStrategy(devices_per_replica=size)


def test_devices_per_replica_must_divide_the_devices():
    with pytest.raises(ValueError, match="doesn't divide the 3 devices"):
        parity.Placement(False, {"devices_per_replica": 2}, devices=3).offloaded()
