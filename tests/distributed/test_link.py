"""What ranks with an accelerator each send over the link, and how long they wait for each other."""

from datetime import timedelta
from functools import partial

import lightning as L
import pytest
import torch
from torch import nn

from lightning_offload import OffloadStrategy
from lightning_offload.distributed.replicas import Replicas
from lightning_offload.planning import tuning
from tests import parity
from tests.distributed import ranks
from tests.models import Regressor, Residual, loader

WIDTH = 128


class Reversed(nn.Module):
    """Runs its blocks against the order in which they are registered."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Residual(WIDTH) for _ in range(6))

    def forward(self, x):
        for block in reversed(self.blocks):
            x = block(x)
        return x


def _count_early(rank):
    tuning.REDUCE_BATCH, divert, early = 8 * WIDTH * WIDTH, Replicas._divert, []

    def counting(replicas, param, grad):
        taken = divert(replicas, param, grad)
        early[-1] += taken * grad.numel()
        return taken

    class Counting(Regressor):
        def on_train_batch_start(self, *_):
            early.append(0)

    Replicas._divert = counting
    module = Counting(Reversed, data=partial(loader, batches=12, width=WIDTH))
    ranks.trainer("device", max_epochs=1, limit_val_batches=0).fit(module)
    share = early[-1] / sum(param.numel() for param in module.parameters())
    assert share > 0.9, share


@pytest.mark.skipif(parity.DEVICE_COUNT < 2, reason="needs two devices")
def test_gradients_are_reduced_before_they_go_home_whatever_the_order_of_the_blocks():
    assert ranks.launch(2, _count_early) == [0, 0]


def test_the_process_group_gets_the_timeout(monkeypatch):
    def refuse(*_, timeout, **__):
        raise InterruptedError(timeout)

    monkeypatch.setattr(torch.distributed, "init_process_group", refuse)
    monkeypatch.setattr("os.environ", {"LOCAL_RANK": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"})
    strategy = OffloadStrategy(timeout=timedelta(minutes=7))
    L.Trainer(strategy=strategy, accelerator="cpu", devices=2, **parity.QUIET)
    with pytest.raises(InterruptedError, match="0:07:00"):
        strategy.setup_environment()
