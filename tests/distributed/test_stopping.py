"""One rank passes its budget."""

from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_offload import BudgetError
from tests import parity
from tests.distributed import ranks
from tests.models import Regressor, loader

BUDGET = 1 << 20


class Greedy(Regressor):
    def loss(self, batch):
        torch.zeros(BUDGET * self.global_rank, device=self.device)
        return super().loss(batch)


def _stop_together(rank):
    saving = {"enable_checkpointing": True, "callbacks": [ModelCheckpoint("saved")], "max_epochs": 1}
    trainer, module = (
        ranks.trainer("device", max_memory={0: BUDGET}, **saving),
        Greedy(data=partial(loader, batches=24)),
    )
    with pytest.raises(BudgetError, match=r"max_memory\[1\].*Resume with ckpt_path") as caught:
        trainer.fit(module)
    assert caught.value.smallest > 4 * BUDGET
    (path,) = Path("saved").glob(f"over-budget-step={trainer.global_step}.ckpt")
    parity.assert_close(torch.load(path)["state_dict"], module.state_dict())


@pytest.mark.skipif(parity.ON_CUDA, reason="the budget is smaller than CUDA's own needs")
def test_all_ranks_stop_at_one_step_with_a_checkpoint():
    assert ranks.launch(2, _stop_together) == [0, 0]
