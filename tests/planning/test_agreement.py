"""A forecast beside the run that it is for, on the simulator."""

import gc
from functools import partial

import pytest
import torch

from lightning_offload import plan
from lightning_offload.planning import tuning
from lightning_offload.storage import threads
from tests import parity
from tests.models import ADAMW, Regressor, loader, stack
from tests.parity import Placement, engine_of

pytestmark = pytest.mark.skipif(parity.ON_CUDA, reason="the model is smaller than cuBLAS's workspace")

WIDTH, DEPTH, STEPS = 512, 8, 5
WEIGHTS = 4 * sum(param.numel() for param in stack(DEPTH, WIDTH).parameters())


def choices(result):
    kinds = ("narrow", "cached", "summed")
    return {kind: sum(getattr(each, kind) for each in result.copies.values()) for kind in kinds}


@pytest.mark.parametrize(("share", "accumulate"), [(0.8, 1), (2.2, 3)])
def test_it_makes_the_runs_choices_and_moves_its_bytes(share, accumulate, monkeypatch):
    for module in ("lightning_offload.planning.prediction", threads.__name__):
        monkeypatch.setattr(f"{module}.cores", lambda: 8)
    monkeypatch.setattr(tuning, "CHUNK", 128 << 10)  # So that the device takes its share of the update.
    monkeypatch.setattr("lightning_offload.planning.prediction.measure_machine", lambda *_: None)
    moved = []

    class Counting(Regressor):
        def on_before_optimizer_step(self, optimizer):
            meter = engine_of(self.trainer).meter
            moved.append((meter.to_device, meter.to_host))

    data = partial(loader, batches=STEPS * accumulate, size=128, width=WIDTH)
    module, budget = Counting(partial(stack, DEPTH, WIDTH), data=data), {0: int(share * WEIGHTS)}
    flags = {"precision": "bf16-mixed", "accumulate_grad_batches": accumulate}
    forecast = plan(module, max_memory=budget, optimizer=ADAMW, batch=next(iter(data())), overhead={0: 0}, **flags)
    gc.collect()
    parity.reset_devices()
    trainer = Placement(True, {"max_memory": budget}).offloaded(limit_val_batches=0, **flags)
    trainer.fit(module)

    real = trainer.strategy.plan  # At this size, what a run measures beside its tensors is a fifth of the budget.
    assert choices(forecast)["narrow"] and choices(forecast) == pytest.approx(choices(real), abs=4)
    last_step = [after - before for before, after in zip(*moved[-2:], strict=True)]
    assert forecast.traffic[:2] == pytest.approx(last_step, rel=0.3)
    assert forecast.peaks[0] == pytest.approx(torch.accelerator.max_memory_reserved(0), rel=0.3)
