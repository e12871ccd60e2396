"""Fabric on two real ranks, against its DDP. One launch runs every case."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_offload import FabricOffloadStrategy
from tests import parity, sim
from tests.distributed import ranks
from tests.integrations.fabric.support import adversarial, set_up, snapshot, train
from tests.models import WIDTH, stack


def _accumulating(fabric):
    model, optimizer = set_up(fabric, lambda: stack(norm=nn.BatchNorm1d))
    first = snapshot(train(fabric, model, optimizer, count=12, accumulate=2, max_norm=0.1))
    fabric.save(path := f"{type(fabric.strategy).__name__}.ckpt", state := {"model": model, "optimizer": optimizer})
    fabric.load(path, state)
    reduced = (
        fabric.all_reduce(torch.tensor(float(fabric.global_rank))),
        fabric.all_gather(torch.tensor(fabric.global_rank)),
    )
    return first, train(fabric, model, optimizer), reduced, [len(name) for name, _ in model.named_parameters()]


def _without_sync(fabric):
    model, _ = set_up(fabric)
    with fabric.no_backward_sync(model):
        fabric.backward(model(torch.full((1, WIDTH), 1.0 + fabric.global_rank, device=fabric.device)).sum())
    return [param.grad for param in model.parameters()]


CASES = {"accumulating": _accumulating, "without_sync": _without_sync, "adversarial": adversarial}
PLACES = ["disk", "device"] if parity.DEVICE_COUNT > 1 else ["disk"]


def _fabric(where):
    accelerator = "cpu" if where != "device" else "cuda" if parity.ON_CUDA else sim.SimAccelerator()
    strategy = "ddp" if where == "stock" else FabricOffloadStrategy(ranks.MAPS[where], devices_per_replica=1)
    fabric = L.Fabric(accelerator=accelerator, devices=2, strategy=strategy)
    fabric.launch()
    return fabric


def _run_all(rank):
    for case, loop in CASES.items():
        for where in ("stock", *PLACES):
            torch.manual_seed(rank)  # The ranks start from different weights, so that a missing broadcast shows.
            fabric = _fabric(where)
            torch.save(snapshot(loop(fabric)), f"{case}-{where}-{rank}.pt")
            if where != "stock":
                meter = fabric.strategy.engine.meter
                assert meter.to_device if where == "device" else meter.disk_read
                assert meter.shortcuts["joint_update"] or case == "without_sync"
                assert fabric.strategy.engine.replicas._overlaps, "Fabric's own hooks were taken for the user's"
                with pytest.raises(RuntimeError, match="fabric.backward"):
                    set_up(fabric)[0](torch.ones(1, WIDTH, device=fabric.device)).sum().backward()
                fabric.strategy.run.close()
            dist.barrier()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with ranks.inside(folder := tmp_path_factory.mktemp("ranks")):
        assert ranks.launch(2, _run_all) == [0, 0]
    return folder


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("case", CASES)
def test_equals_ddp(folder, case, where):
    for rank in range(2):
        parity.assert_close(*(torch.load(folder / f"{case}-{each}-{rank}.pt") for each in (where, "stock")))
