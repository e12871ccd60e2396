"""A tensor-parallel MLP whose gradient all-reduce runs behind the rest of backward.

Run `python examples/tensor_parallel.py`. It trains on two CPU processes.

Each rank holds a slice of every block's hidden units and sees the whole batch. The per-feature gain at a block's input
is replicated, so its gradient is a sum over the ranks. Nothing needs that sum until backward ends, so the layer starts
the all-reduce, leaves it in the bucket and moves on.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_offload import AsyncGradientBucket, GradientFlush

RANKS, WIDTH, HIDDEN = 2, 8, 16


class ApplyGain(torch.autograd.Function):
    """Computes `x * gain` at the entry to the split region, where each rank gets only its share of the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, bucket: AsyncGradientBucket) -> Tensor:
        ctx.save_for_backward(x)
        # The bucket knows a parameter by identity, which save_for_backward does not promise to keep.
        ctx.gain, ctx.bucket = gain, bucket
        return x * gain

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        # The block below needs this one at once.
        grad_x = grad * ctx.gain
        dist.all_reduce(grad_x)
        grad_gain = (grad * x).sum(0)
        ctx.bucket.push(dist.all_reduce(grad_gain, async_op=True), grad_gain, ctx.gain)
        return grad_x, None, None


class SumOverRanks(torch.autograd.Function):
    """Leaves the split region."""

    @staticmethod
    def forward(ctx: Any, partial: Tensor) -> Tensor:
        total = partial.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class Block(nn.Module):
    """The ordinary residual MLP."""

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.up = nn.Parameter(torch.randn(WIDTH, HIDDEN) / WIDTH)
        self.down = nn.Parameter(torch.randn(HIDDEN, WIDTH) / HIDDEN)

    def forward(self, x: Tensor) -> Tensor:
        return x + torch.tanh((x * self.gain) @ self.up) @ self.down


class ParallelBlock(nn.Module):
    """This rank's slice of a Block."""

    def __init__(self, whole: Block, bucket: AsyncGradientBucket) -> None:
        super().__init__()
        rank, ranks = dist.get_rank(), dist.get_world_size()
        self.bucket = bucket
        self.gain = whole.gain
        self.up = nn.Parameter(whole.up.detach().chunk(ranks, dim=1)[rank].clone())
        self.down = nn.Parameter(whole.down.detach().chunk(ranks, dim=0)[rank].clone())

    def forward(self, x: Tensor) -> Tensor:
        hidden = torch.tanh(ApplyGain.apply(x, self.gain, self.bucket) @ self.up)
        return x + SumOverRanks.apply(hidden @ self.down)


class Regression(LightningModule):
    """Split over the ranks if given a bucket, whole otherwise."""

    def __init__(self, bucket: AsyncGradientBucket | None = None) -> None:
        super().__init__()
        torch.manual_seed(0)
        blocks = [Block() for _ in range(3)]
        self.blocks = nn.Sequential(*(block if bucket is None else ParallelBlock(block, bucket) for block in blocks))

    def training_step(self, batch: Tensor) -> Tensor:
        loss = nn.functional.mse_loss(self.blocks(batch), batch.sin())
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    def train_dataloader(self) -> DataLoader:
        samples: Any = torch.randn(64, WIDTH, generator=torch.Generator().manual_seed(1))
        return DataLoader(samples, batch_size=8)


class TensorParallelStrategy(DDPStrategy):
    """DDP's processes without its wrapper, which would average the ranks' different slices."""

    def configure_ddp(self) -> None:
        pass


def train(**trainer_options: Any) -> Regression:
    """Train this rank's slice."""
    flush = GradientFlush()
    model = Regression(flush.bucket)
    Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy=TensorParallelStrategy(),
        callbacks=[flush],
        use_distributed_sampler=False,
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
        **trainer_options,
    ).fit(model)
    return model


def launch(function: Callable[[], object]) -> None:
    """Run `function` on every rank. The ranks meet through a file and talk over loopback."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_run_rank, (function, Path(folder, "store").as_uri()), nprocs=RANKS)


def _run_rank(rank: int, function: Callable[[], object], store: str) -> None:
    # LOCAL_RANK tells Lightning that the processes exist already.
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    function()
    dist.destroy_process_group()


if __name__ == "__main__":
    launch(train)
