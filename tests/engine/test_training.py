"""Parity with the stock Trainer across its flags."""

from functools import partial

import pytest
import torch

from lightning_offload.planning import tuning
from tests.models import Regressor, loader, stack
from tests.parity import Placement, assert_close, check, outcome

FLAGS = {
    "plain": {},
    "clip_norm": {"gradient_clip_val": 0.1},
    "clip_value": {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    "accumulate": {"accumulate_grad_batches": 4, "gradient_clip_val": 0.1},
    "mid_epoch_validation": {"val_check_interval": 2, "num_sanity_val_steps": 2},
}


@pytest.mark.parametrize("flags", FLAGS.values(), ids=FLAGS)
def test_flags(placement, flags):
    check(partial(Regressor, data=partial(loader, batches=10)), placement, max_epochs=2, **flags)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true", "16-true", "64-true"])
def test_precisions(placement, precision, accumulate):
    # SGD's fused kernel rounds as the plain one does, so not even one 16-bit weight can come out differently.
    optimizer = partial(torch.optim.SGD, lr=0.125, momentum=0.5)
    flags = {"precision": precision, "accumulate_grad_batches": accumulate, "gradient_clip_val": 0.1}
    check(partial(Regressor, optimizer=optimizer), placement, **flags)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_an_accelerator_over_the_disk(precision):
    check(Regressor, Placement.named("device_disk"), precision=precision, gradient_clip_val=0.1, tolerance=1e-4)


@pytest.mark.parametrize("where", ["disk", "device", "device_disk"])
@pytest.mark.parametrize("flags", [{}, {"accumulate_grad_batches": 2}, {"precision": "bf16-mixed"}], ids=str)
def test_tensors_of_several_pieces(where, flags, monkeypatch):
    """These are large enough for direct I/O, and end in a piece that is no whole number of pages."""
    monkeypatch.setattr(tuning, "CHUNK", 2 << 20)
    make = partial(Regressor, partial(stack, 2, 301, hidden=4001), data=partial(loader, width=301))
    check(
        make, Placement.named(where), gradient_clip_val=0.1, tolerance=1e-3 if "precision" in flags else 2e-5, **flags
    )


def test_resume_equals_the_uninterrupted_run(placement):
    def run(build, epochs, **arguments):
        torch.manual_seed(0)
        module = Regressor(partial(stack, 2, 160), data=partial(loader, width=160))
        trainer = build(max_epochs=epochs, gradient_clip_val=0.1, accumulate_grad_batches=2)
        trainer.fit(module, **arguments)
        trainer.save_checkpoint(f"{epochs}.ckpt")
        return {**outcome(trainer, module), "logged": None}

    expected = run(placement.stock, 2)
    for first, second in [
        (placement.offloaded,) * 2,
        (placement.stock, placement.offloaded),
        (placement.offloaded, placement.stock),
    ]:
        run(first, 1)
        assert_close(run(second, 2, ckpt_path="1.ckpt"), expected)
