"""Logits that don't fit a device's budget are computed in chunks, with the stock Trainer's results."""

import gc
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_offload import BudgetError
from tests import parity
from tests.models import Regressor, Residual
from tests.parity import Placement, check, engine_of

WIDTH, CLASSES, TOKENS = 16, 4096, 512
LOGITS = 4 * CLASSES * TOKENS
BUDGET = 2 * LOGITS + (128 << 20) * parity.ON_CUDA


def tokens(batches=5):
    ids = torch.randint(CLASSES, (batches * 2, TOKENS // 2), generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(ids), batch_size=2)


def network(tied):
    net = nn.Sequential(nn.Embedding(CLASSES, WIDTH), Residual(WIDTH), nn.Linear(WIDTH, CLASSES, bias=False))
    if tied:
        net[2].weight = net[0].weight
    return net


class Language(Regressor):
    def __init__(self, tied=False):
        super().__init__(partial(network, tied), partial(torch.optim.SGD, lr=0.1, momentum=0.9), tokens)

    def loss(self, batch):
        logits = self(batch[0]).float()
        return nn.functional.cross_entropy(logits.view(-1, CLASSES), batch[0].roll(1, 1).view(-1))


def measured(trainer, module):
    gc.collect()
    parity.reset_devices()
    trainer.fit(module)


@pytest.mark.skipif(parity.ON_CUDA, reason="a real device's own needs are larger than these logits")
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("home", ["auto", "cpu"])
def test_a_loss_over_many_classes_stays_in_the_budget(home, tied):
    placement = Placement(True, {"device_map": home, "max_memory": {0: BUDGET}})
    trainer, _ = check(partial(Language, tied), placement, run=measured, offloads=False, gradient_clip_val=0.5)
    assert engine_of(trainer).meter.shortcuts["chunked_logits"]
    assert parity.device_peak(0) <= BUDGET


@pytest.mark.skipif(parity.ON_CUDA, reason="a real device's own needs are larger than these logits")
def test_other_uses_of_the_logits_end_in_an_error_with_a_checkpoint_that_resumes(tmp_path):
    class Squared(Language):
        def loss(self, batch):
            return self(batch[0]).square().mean()

    def trainer(budget):
        saving = {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(tmp_path)], "limit_val_batches": 0}
        return Placement(True, {"max_memory": {0: budget}}).offloaded(**saving)

    with pytest.raises(BudgetError, match="the logits and .* Resume with ckpt_path=") as caught:
        measured(trainer(BUDGET), Squared())
    (path,) = tmp_path.glob("over-budget-*.ckpt")
    resumed = trainer(caught.value.smallest)
    resumed.fit(Squared(), ckpt_path=path)
    assert resumed.global_step == len(tokens())
