"""A config that DeepSpeed accepts trains here as it does on DeepSpeed without Lightning."""

import pytest
import torch

from lightning_offload import OffloadStrategy
from tests.integrations.deepspeed.config_runs import CONFIGS, EXACT, Shaped
from tests.integrations.deepspeed.support import NEEDS_DEEPSPEED, fit, run_on_deepspeed

pytestmark = NEEDS_DEEPSPEED


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    run_on_deepspeed("config_runs", folder)
    return torch.load(folder / "results.pt")


def tolerance(name):
    if name not in EXACT:
        return 2e-2
    # Where the CPU has fp16, DeepSpeed orthogonalizes in it.
    return 1e-2 if name.startswith("muon") and torch.ops.mkldnn._is_mkldnn_fp16_supported() else 1e-4


@pytest.mark.filterwarnings("ignore:In the DeepSpeed config")
@pytest.mark.parametrize("name", CONFIGS)
def test_both_strategies_train_as_deepspeed_alone(results, tmp_path, name):
    strategy = OffloadStrategy({"": "disk"}, deepspeed_config=CONFIGS[name])
    ours, theirs = fit(tmp_path, strategy, Shaped()), results[name]
    assert ours.losses == pytest.approx(theirs["alone"], rel=tolerance(name))
    assert theirs["losses"] == pytest.approx(theirs["alone"], rel=1e-5)
    limit = tolerance(name)
    torch.testing.assert_close(ours.state_dict(), theirs["weights"], rtol=limit, atol=limit, check_dtype=False)
    assert not torch.equal(ours.layers.experts, Shaped().layers.experts)
    assert strategy.engine.meter.disk_read > 0


def test_every_key_that_deepspeed_reads_has_a_meaning_here(results):
    assert results["unknown"] == set()
