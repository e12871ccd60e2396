"""Models whose tensors are large enough for quantized state, and for several pieces."""

import torch
from torch import nn

from lightning_offload.storage.tensors import leaves
from tests.models import Regressor
from tests.parity import engine_of

WIDTH = 64


class Block(nn.Module):
    """Its matrices lie side by side: the first on pages of its own, and the others sharing one."""

    def __init__(self, hidden):
        super().__init__()
        sizes = [(WIDTH, WIDTH), (WIDTH, hidden), (hidden, WIDTH)]
        self.first, self.up, self.down = (nn.Linear(*size, bias=False) for size in sizes)

    @property
    def weight(self):
        return self.first.weight

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.first(x))))


def matrices():
    return nn.Sequential(Block(68), Block(7), Block(68))


class Comparable(Regressor):
    """Leaves the inner tensors of quantized state in their wrappers' place, since those can't be compared."""

    def on_fit_end(self):
        for state in self.trainer.optimizers[0].state.values():
            for name, value in state.items():
                if torch.is_tensor(value) and type(value) is not torch.Tensor:
                    state[name] = [leaf.float() for leaf in leaves(value)]


def shortcuts(trainer):
    return engine_of(trainer).meter.shortcuts
