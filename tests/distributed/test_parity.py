"""Every case, in every placement, on two real ranks. One launch runs them all."""

import traceback
from unittest import mock

import pytest
import torch

from lightning_offload.planning import tuning
from tests import parity
from tests.distributed import ranks
from tests.distributed.cases import CASES

PLACES = [where for where in ranks.MAPS if parity.DEVICE_COUNT > 1 or not where.startswith("device")]
# The simulated accelerator has no sparse tensors.
RUNS = [(case, where) for case in CASES for where in PLACES if case != "sparse" or not where.startswith("device")]
# Their gradients are stepped as they are, outside the pipeline.
APART = {"sparse"}


def _train(rank, case, where):
    # The ranks start from different weights, so that a missing broadcast shows.
    torch.manual_seed(rank)
    module, flags = CASES[case](where)
    trainer = ranks.trainer(where, **flags)
    with mock.patch.object(tuning, "REDUCE_BATCH", 2 << 20 if case == "large" else 2000):
        trainer.fit(module)
    if where != "stock":
        meter = trainer.strategy.engine.meter
        assert trainer.strategy.plan.offloads == ("resident" not in where)
        assert "resident" in where or (meter.to_device if where == "device" else meter.disk_read)
        assert "resident" in where or meter.shortcuts["joint_update"] or case in APART
    if where.startswith("device"):
        assert trainer.strategy.root_device.index == rank
    outcome = parity.outcome(trainer, module)
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.detach().cpu().clone(), outcome)


def _train_all(rank):
    for case, where in [(case, "stock") for case in CASES] + RUNS:
        try:
            result = _train(rank, case, where)
        except Exception:
            result = traceback.format_exc()
        torch.save(result, f"{case}-{where}-{rank}.pt")


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with ranks.inside(folder):
        ranks.launch(2, _train_all)

    def load(case, where, rank):
        loaded = torch.load(folder / f"{case}-{where}-{rank}.pt")
        if isinstance(loaded, str):
            pytest.fail(loaded, pytrace=False)
        return loaded

    return load


@pytest.mark.parametrize(("case", "where"), RUNS)
def test_equals_ddp(result, case, where):
    for rank in range(2):
        parity.assert_close(result(case, where, rank), result(case, "stock", rank))


@pytest.mark.parametrize("where", PLACES)
def test_overflow_on_one_rank_skips_the_step_on_both(result, where):
    for rank in range(2):
        assert result("overflow", where, rank)["seen"] == [False, True, False, False, False, False]


@pytest.mark.parametrize("where", PLACES)
def test_replicas_stay_bitwise_equal(result, where):
    parity.assert_close(result("large", where, 0)["weights"], result("large", where, 1)["weights"], tolerance=0)
