"""A checkpoint that release 0.1.0 wrote, by running this file as a script, still resumes."""

import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback

from lightning_offload import OffloadMonitor, OffloadStrategy
from tests.integrations.deepspeed.support import Net, fit, two_groups

RELEASED = Path(__file__).with_name("release-0.1.0.pt")
CONFIG = {
    "fp16": {"enabled": True, "initial_scale_power": 6, "loss_scale_window": 4, "hysteresis": 2},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "eps": 1e-2, "weight_decay": "auto"}},
    "scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 3, "total_num_steps": 20}},
}


class Watched(Net):
    def __init__(self):
        # The checkpoint comes between the last two overflows, so the scale falls only if it has kept the first.
        super().__init__(two_groups, width=4, overflow_at=(8, 10))

    def on_train_epoch_end(self):
        self.log("worse", 1.0 + self.current_epoch)


def run(folder, epochs, *first, **options):
    callbacks = [*first, EarlyStopping("worse", patience=5), stock.EMAWeightAveraging(decay=0.9), OffloadMonitor()]
    strategy = OffloadStrategy({"": "disk"}, deepspeed_config=CONFIG)
    return fit(folder, strategy, Watched(), max_epochs=epochs, callbacks=callbacks, **options)


def outcome(module):
    trainer = module.trainer
    exact = {
        "rates": module.rates[-10:],
        "scaler": trainer.precision_plugin.state_dict(),
        "steps": trainer.global_step,
        "waited": trainer.early_stopping_callback.wait_count,
    }
    return exact, {"weights": module.state_dict(), "moments": trainer.optimizers[0].state_dict()["state"]}


@pytest.mark.skipif(not hasattr(stock, "EMAWeightAveraging"), reason="Lightning has weight averaging from 2.6 on")
@pytest.mark.filterwarnings("ignore:You're resuming")
def test_it_resumes_to_the_result_of_an_uninterrupted_run(tmp_path):
    assert b"lightning_offload" not in RELEASED.read_bytes()
    exact, tensors = outcome(run(tmp_path, 2, ckpt_path=RELEASED))
    expected, expected_tensors = outcome(run(tmp_path, 2))
    torch.testing.assert_close(exact, expected, rtol=1e-9, atol=0)
    assert (exact["steps"], exact["waited"], exact["scaler"]["skipped_steps"]) == (20, 1, 2)
    # Another CPU may have rounded the first epoch's float16 differently.
    torch.testing.assert_close(tensors, expected_tensors, rtol=1e-2, atol=5e-4)


if __name__ == "__main__":
    # Before the average replaces the weights.
    run(Path(sys.argv[1]), 1, LambdaCallback(on_train_end=lambda trainer, _: trainer.save_checkpoint(RELEASED)))
