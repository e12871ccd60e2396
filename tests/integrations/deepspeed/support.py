"""A small module that records its run, and a Trainer for it."""

import os
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ROOT = Path(__file__).parents[3]
SHARED_CONFIGS = sorted((ROOT.parent / "shared" / "ds_configs").glob("*.json"))
NEEDS_DEEPSPEED = [pytest.mark.needs("deepspeed", "g++", "numactl"), pytest.mark.xdist_group("deepspeed")]


def run_on_deepspeed(script, *arguments):
    """Run a script of this folder in a process of its own, since DeepSpeed patches torch."""
    environment = os.environ | {
        "DS_ACCELERATOR": "cpu",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",  # DeepSpeed would compile Muon for each shape.
        # For ninja, which DeepSpeed's first run compiles with.
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    command = [sys.executable, "-m", f"{__package__}.{script}", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-5000:]


def adamw(module):
    return torch.optim.AdamW(module.parameters(), lr=0.01, weight_decay=0.1)


def two_groups(module):
    matrices = [p for name, p in module.named_parameters() if name.endswith("weight")]
    biases = [p for name, p in module.named_parameters() if name.endswith("bias")]
    groups = [{"params": matrices}, {"params": biases, "weight_decay": 0.0, "lr": 0.02}]
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)


def halving(module):
    optimizer = two_groups(module)
    return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), "interval": "step"}]


class Net(pl.LightningModule):
    def __init__(self, optimizers=adamw, width=16, overflow_at=(), late=False):
        super().__init__()
        self.make_optimizers, self.width, self.overflow_at = optimizers, width, overflow_at
        self.losses, self.rates = [], []
        self.layers = None
        self.register_buffer("batches", torch.zeros(()))
        if not late:
            self.configure_model()

    def configure_model(self):
        if self.layers is None:
            torch.manual_seed(0)
            sizes = [(8, self.width), (self.width, self.width), (self.width, 2)]
            self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(*size), nn.Tanh()) for size in sizes))

    def loss(self, batch):
        return nn.functional.mse_loss(self.layers(batch[0]).float(), 3 * batch[1].float())

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.batches += 1
        self.losses.append(self.trainer.strategy.reduce(loss.detach().clone(), reduce_op="mean").item())
        self.rates.append([group["lr"] for group in self.trainer.optimizers[0].param_groups])
        return loss * float("inf") if self.global_step in self.overflow_at else loss

    def test_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return self.make_optimizers(self)


def loader(rank=0, ranks=1):
    """Ten batches of four samples, which the ranks split between them."""
    inputs = torch.randn(40, 8, generator=torch.Generator().manual_seed(1))[rank::ranks]
    return DataLoader(TensorDataset(inputs, inputs[:, :2].tanh()), batch_size=4 // ranks)


def make_trainer(folder, strategy="auto", **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    defaults = quiet | {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "enable_model_summary": False}
    return pl.Trainer(strategy=strategy, default_root_dir=folder, **defaults | options)


def fit(folder, strategy="auto", module=None, ckpt_path=None, **options):
    module = module or Net()
    trainer = make_trainer(folder, strategy, use_distributed_sampler=False, **options)
    trainer.fit(module, loader(trainer.global_rank, trainer.world_size), ckpt_path=ckpt_path)
    return module
