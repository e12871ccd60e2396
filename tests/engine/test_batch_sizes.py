"""Batches that change in size, under a device's budget and the rules of CUDA's allocator."""

import gc
from collections import UserDict
from functools import partial

import pytest
import torch
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from lightning_offload import BudgetError
from tests import parity, sim
from tests.models import Regressor, loader, stack
from tests.parity import Placement, check

pytestmark = pytest.mark.skipif(parity.ON_CUDA, reason="the model is smaller than CUDA's own needs")

WIDTH = 128
make_net = partial(stack, 8, WIDTH)
# Half of the weights, gradients and two moments.
BUDGET = 8 * sum(param.numel() for param in make_net().parameters())


def measured(trainer, module):
    gc.collect()  # An earlier run's tensors.
    sim.reset()
    sim.use_caching_allocator(scale=4096)
    trainer.fit(module)


class Encoded(Regressor):
    """Its batch is a mapping but no dict, as a tokenizer's is."""

    def __init__(self, sizes):
        def data(batches=None):
            generator = torch.Generator().manual_seed(0)
            pairs = (torch.randn(2, size, WIDTH, generator=generator) for size in sizes[:batches])
            return (UserDict(input=input, target=target) for input, target in pairs)

        super().__init__(make_net, data=data)

    def loss(self, batch):
        return super().loss((batch["input"], batch["target"]))


def test_one_large_batch_among_small_ones_neither_passes_the_budget_nor_ends_the_run():
    placement = Placement(True, {"max_memory": {0: BUDGET}})
    trainer, _ = check(partial(Encoded, [4, 4, 4, 4, 4, 256, 4, 4]), placement, run=measured, limit_val_batches=0)
    assert trainer.global_step == 8 and BUDGET / 2 < sim.peak_reserved(0) <= BUDGET


class Tuned(Regressor):
    def __init__(self, batch_size):
        super().__init__(make_net)
        self.batch_size = batch_size

    def train_dataloader(self):
        return DataLoader(loader(batches=4, size=4096, width=WIDTH).dataset, self.batch_size)


def test_the_tuner_stops_at_the_largest_batch_that_fits():
    trainer = partial(
        Placement(True, {"max_memory": {0: BUDGET}}).offloaded, limit_train_batches=4, limit_val_batches=0
    )
    sim.use_caching_allocator(scale=4096)
    found = Tuner(trainer()).scale_batch_size(Tuned(128), init_val=128)
    measured(trainer(), Tuned(found))
    assert sim.peak_reserved(0) <= BUDGET
    with pytest.raises(BudgetError):
        measured(trainer(), Tuned(2 * found))
