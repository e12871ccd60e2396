"""The Trainer of `pytorch_lightning`, whose classes are copies of `lightning`'s."""

import pickle

import pytest
import pytorch_lightning as pl
import torch

import lightning_offload
from lightning_offload import GradientFlush, OffloadCallback, OffloadMonitor
from tests import parity
from tests.models import Regressor

_METHODS = {name: value for name, value in vars(Regressor).items() if not name.startswith("__")}


class Module(type("Methods", (pl.LightningModule,), _METHODS)):
    def __init__(self):
        super().__init__()
        source = Regressor()
        self.net, self.make_optimizer, self.data = source.net, source.make_optimizer, source.data


def fit(*callbacks, ckpt_path=None, **flags):
    torch.manual_seed(0)
    flags = {"accelerator": "cpu", "max_epochs": 1, **parity.QUIET, "callbacks": list(callbacks), **flags}
    trainer, module = pl.Trainer(**flags), Module()
    trainer.fit(module, ckpt_path=ckpt_path)
    return trainer, {"weights": module.state_dict(), "state": trainer.optimizers[0].state_dict()["state"]}


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "64-true"])
def test_the_callbacks_train_as_its_stock_trainer_does_with_the_same_shortcuts(precision):
    flags = {"precision": precision, "gradient_clip_val": 0.1}
    callback, monitor = OffloadCallback({"": "disk"}), OffloadMonitor()
    parity.assert_close(fit(callback, monitor, GradientFlush(), **flags)[1], fit(**flags)[1])
    assert monitor.metrics["offload/disk_read_gib"] > 0

    ours = parity.Placement.named("disk-callback").offloaded(**flags, logger=False, num_sanity_val_steps=2)
    ours.fit(Regressor())
    assert callback.engine.meter.shortcuts == parity.engine_of(ours).meter.shortcuts
    assert callback.plan.resident == parity.engine_of(ours).plan.resident


def test_checkpoints_resume_in_both_directions():
    expected = fit(max_epochs=2)[1]
    for first, second in (([OffloadCallback({"": "disk"})], []), ([], [OffloadCallback({"": "disk"})])):
        fit(*first)[0].save_checkpoint("last.ckpt")
        parity.assert_close(fit(*second, max_epochs=2, ckpt_path="last.ckpt")[1], expected)


def test_the_callback_is_one_of_either_name_and_pickles():
    assert isinstance(pickle.loads(pickle.dumps(OffloadCallback())), pl.Callback)


def test_the_callback_refuses_its_other_strategies():
    with pytest.raises(ValueError, match="stock single-device strategy"):
        OffloadCallback().setup(pl.Trainer(accelerator="cpu", strategy="ddp", **parity.QUIET), Module(), "fit")


@pytest.mark.parametrize(
    ("argument", "name"),
    [
        ("strategy", "OffloadStrategy"),
        pytest.param("strategy", "DeepSpeedOffloadStrategy", marks=pytest.mark.needs("deepspeed")),
        ("plugins", "OffloadPrecision"),
    ],
)
def test_for_the_rest_the_error_says_which_import_to_change(argument, name):
    given = getattr(lightning_offload, name)()
    with pytest.raises(Exception, match=f"{name}.*replace `pytorch_lightning` with `lightning.pytorch`"):
        fit(**{argument: given if argument == "strategy" else [given]})
