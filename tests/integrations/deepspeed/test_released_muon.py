"""Release 0.1.0 built torch's Muon for a config's "Muon". It wrote the checkpoint by running this file as a script."""

import sys
from pathlib import Path

import pytest
import torch

from lightning_offload import OffloadStrategy
from tests.integrations.deepspeed.support import Net, fit

RELEASED = Path(__file__).with_name("release-0.1.0-muon.pt")
OPTIONS = {"lr": 0.02, "momentum": 0.8, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}
CONFIG = {
    "gradient_clipping": 0.5,
    "optimizer": {"type": "Muon", "params": OPTIONS},
    "scheduler": {"type": "StepLR", "params": {"step_size": 3, "gamma": 0.8}},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
}
pytestmark = pytest.mark.filterwarnings("ignore:You're resuming", "ignore:In the DeepSpeed config")


def muon_on_matrices(module):
    optimizer = torch.optim.Muon([p for p in module.parameters() if p.ndim == 2], **OPTIONS)
    return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8), "interval": "step"}]


def run(folder, strategy, epochs, **options):
    return fit(folder, strategy, Net(muon_on_matrices, width=4), max_epochs=epochs, **options)


def test_it_resumes_as_the_stock_trainer_does_with_torchs_muon(tmp_path):
    checkpoint = RELEASED
    for epochs in (2, 3):  # The resumed run's own checkpoint goes on in the same way.
        resumed = run(tmp_path, OffloadStrategy(deepspeed_config=CONFIG), epochs, ckpt_path=checkpoint)
        stock = run(tmp_path, "auto", epochs, ckpt_path=RELEASED, gradient_clip_val=0.5)
        assert type(resumed.trainer.optimizers[0]) is torch.optim.Muon
        assert resumed.rates == stock.rates[-10:]
        torch.testing.assert_close(resumed.state_dict(), stock.state_dict(), rtol=0, atol=1e-3)
        momenta = (each.trainer.optimizers[0].state_dict()["state"] for each in (resumed, stock))
        torch.testing.assert_close(*momenta, rtol=0, atol=1e-3)
        resumed.trainer.save_checkpoint(checkpoint := tmp_path / "last.ckpt")


def test_a_new_run_of_the_same_strategy_gets_deepspeeds_muon_and_resumes_with_it(tmp_path):
    strategy = OffloadStrategy(deepspeed_config=CONFIG)
    trainer = run(tmp_path, strategy, 2, ckpt_path=RELEASED).trainer
    trainer.fit_loop.max_epochs = 3
    trainer.fit(Net(muon_on_matrices, width=4), trainer.train_dataloader)
    assert "use_muon" in trainer.optimizers[0].param_groups[0] and trainer.gradient_clip_val is None
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    resumed = run(tmp_path, OffloadStrategy(deepspeed_config=CONFIG), 4, ckpt_path=tmp_path / "last.ckpt")
    assert type(resumed.trainer.optimizers[0]) is type(trainer.optimizers[0])


if __name__ == "__main__":
    run(Path(sys.argv[1]), OffloadStrategy(deepspeed_config=CONFIG), 1).trainer.save_checkpoint(RELEASED)
