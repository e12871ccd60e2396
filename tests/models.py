"""Tiny models for parity tests."""

from functools import partial

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WIDTH = 12
# With a tiny epsilon, Adam turns rounding noise in a vanishing gradient into a full step.
ADAMW = partial(torch.optim.AdamW, lr=1e-2, eps=1e-3)


class Residual(nn.Module):
    def __init__(self, width=WIDTH, hidden=None, dropout=0.0, norm=nn.LayerNorm):
        super().__init__()
        hidden = hidden or 2 * width + 1
        self.norm, self.up, self.down = norm(width), nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.down(self.dropout(nn.functional.gelu(self.up(self.norm(x)))))


def stack(depth=3, width=WIDTH, **options):
    return nn.Sequential(*(Residual(width, **options) for _ in range(depth)), nn.Linear(width, width))


def loader(batches=6, size=4, width=WIDTH, **options):
    generator = torch.Generator().manual_seed(1)
    tensors = (torch.randn(batches * size, width, generator=generator) for _ in range(2))
    return DataLoader(TensorDataset(*tensors), batch_size=size, **options)


class Regressor(L.LightningModule):
    """Whatever a test appends to `seen` is compared too."""

    def __init__(self, net=stack, optimizer=ADAMW, data=loader):
        super().__init__()
        self.net, self.make_optimizer, self.data, self.seen = net(), optimizer, data, []

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, index):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, index):
        return self(batch[0])

    def configure_optimizers(self):
        return self.make_optimizer([param for param in self.parameters() if param.requires_grad])

    def train_dataloader(self):
        return self.data()

    def val_dataloader(self):
        return self.data(batches=2)

    test_dataloader = predict_dataloader = val_dataloader
