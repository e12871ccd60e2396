import pytest

import lightning_offload
from lightning_offload import GradientFlush

pl = pytest.importorskip("pytorch_lightning")
BoringModel = pytest.importorskip("pytorch_lightning.demos.boring_classes").BoringModel


def fit(**flags):
    trainer = pl.Trainer(max_steps=1, logger=False, enable_checkpointing=False, enable_progress_bar=False, **flags)
    trainer.fit(BoringModel())
    return trainer


@pytest.mark.parametrize(
    ("argument", "name"),
    [
        ("strategy", "OffloadStrategy"),
        ("strategy", "DeepSpeedOffloadStrategy"),
        ("plugins", "OffloadPrecision"),
        ("callbacks", "OffloadCallback"),
        ("callbacks", "OffloadMonitor"),
    ],
)
def test_the_error_says_which_import_to_change(argument, name):
    given = getattr(lightning_offload, name)()
    with pytest.raises(Exception, match=f"{name}.*replace `pytorch_lightning` with `lightning.pytorch`"):
        fit(**{argument: given if argument == "strategy" else [given]})


def test_the_flush_works_under_either_name():
    assert fit(callbacks=[GradientFlush()]).global_step == 1
