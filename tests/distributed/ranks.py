"""Start gloo ranks that meet through a file, and build their Trainers."""

import os
import tempfile
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import lightning as L
import pytest
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy

from lightning_offload import OffloadStrategy
from tests import parity, sim
from tests.faults import children

MAPS = {"resident": "auto", "disk": {"": "disk"}, "device": {"": "cpu"}, "device_resident": "auto"}


def _rank(rank, count, store, function, args):
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), count, rank)
    function(rank, *args)
    dist.destroy_process_group()


@contextmanager
def inside(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield


def started(rank, count, folder, function, *args):
    return children.started(_rank, rank, count, f"{folder}/store", function, args)


def launch(count, function, *args):
    """Run `function(rank, *args)` on each rank, and return the exit codes."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        ranks = [stack.enter_context(started(rank, count, folder, function, *args)) for rank in range(count)]
        return [children.exit_code(process) for process in ranks]


def trainer(where, count=2, find_unused=False, max_memory=None, strategy=None, **flags):
    """`where` is a key of MAPS, or "stock" for DistributedDataParallel on the CPU."""
    accelerator = "cpu"
    if where == "stock":
        strategy = (
            DDPStrategy(
                find_unused_parameters=find_unused,
            )
            if count > 1
            else "auto"
        )
    else:
        strategy = strategy or OffloadStrategy(MAPS[where], max_memory, devices_per_replica=1)
        if where.startswith("device"):
            accelerator = "cuda" if parity.ON_CUDA else sim.SimAccelerator()
    defaults = {"logger": parity.Log(), "log_every_n_steps": 1, "num_sanity_val_steps": 0, "max_epochs": 2}
    return L.Trainer(accelerator=accelerator, devices=count, strategy=strategy, **parity.QUIET | defaults | flags)
