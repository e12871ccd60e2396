"""torch.compile around the blocks. The compatibility tests cover compiled blocks."""

import pytest
import torch

from tests.models import Regressor, stack
from tests.parity import Placement, check


class Unlogged(Regressor):
    """torch can't compile Lightning's `self.log`."""

    def training_step(self, batch, index):
        return self.loss(batch)

    def validation_step(self, batch, index):
        self.seen.append(self.loss(batch))


@pytest.mark.parametrize("where", ["disk", "device"])
@pytest.mark.parametrize("whole", [False, True], ids=["network", "lightning_module"])
def test_a_compiled_model(where, whole):
    def make():
        torch.compiler.reset()
        return Unlogged() if whole else Regressor(lambda: torch.compile(stack(), backend="eager"))

    def run(trainer, module):
        trainer.fit(torch.compile(module, backend="eager") if whole else module)

    check(make, Placement.named(where), run=run, gradient_clip_val=0.1)
