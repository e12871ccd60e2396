"""Modules and Trainer flags on which data parallel with offloading must equal stock DDP."""

from functools import partial

import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchmetrics.utilities.distributed import gather_all_tensors

from tests.models import WIDTH, Regressor, Residual, loader, stack


class Branching(Regressor):
    """Block 0 runs on rank 0 only, block 1 now and then on rank 1, and block 2 nowhere."""

    def training_step(self, batch, index):
        x = batch[0]
        if self.global_rank == 0:
            x = self.net[0](x)
        elif index % 2 == 0:
            x = self.net[1](x)
        return nn.functional.mse_loss(self.net[3](x), batch[1])

    def on_before_optimizer_step(self, optimizer):
        self.seen.append([param.grad is None for param in self.parameters()])


class SharedBetweenCheckpoints(Regressor):
    def __init__(self, where):
        super().__init__()
        # DDP refuses this model, so its reference is the same arithmetic without checkpoints.
        self.call = (lambda block, x: block(x)) if where == "stock" else partial(checkpoint, use_reentrant=True)

    def forward(self, x):
        x = self.net[0](x)
        for block in (self.net[2], self.net[1], self.net[2]):
            x = self.call(block, x)
        return self.net[3](x)


class Manual(Regressor):
    def __init__(self):
        super().__init__(partial(stack, norm=nn.BatchNorm1d))
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [self.make_optimizer(part.parameters()) for part in (self.net[:2], self.net[2:])]

    def training_step(self, batch, index):
        optimizer = self.optimizers()[index % 2]
        with optimizer.toggle_model(sync_grad=False):
            self.manual_backward(self.loss(batch))
        with optimizer.toggle_model():
            self.manual_backward(self.loss(batch[::-1]))
            self.seen.append(optimizer.param_groups[0]["params"][0].grad.cpu().clone())
            self.clip_gradients(optimizer, 0.1)
            optimizer.step()
            optimizer.zero_grad()


class OverflowOnOneRank(Regressor):
    def training_step(self, batch, index):
        loss = self.loss(batch)
        return loss * 1e30 if (self.global_rank, self.global_step) == (1, 1) else loss

    def on_train_batch_end(self, *args):
        weight = self.net[0].up.weight.detach().cpu().clone()
        self.seen.append(torch.equal(weight, getattr(self, "last", -weight)))
        self.last = weight


def _gather_on_host(tensor, group):
    """The simulated accelerator has no collectives."""
    return [each.to(tensor.device) for each in gather_all_tensors(tensor.cpu(), group)]


class Logging(Regressor):
    def __init__(self):
        super().__init__(data=partial(loader, batches=5, size=3, shuffle=True))
        self.error = torchmetrics.MeanAbsoluteError(dist_sync_fn=_gather_on_host)

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.seen += [batch[0], self.all_gather(loss.detach())]
        self.log("mean", loss, sync_dist=True, on_epoch=True)
        self.log("most", loss, sync_dist=True, on_epoch=True, reduce_fx="max")
        return loss

    def validation_step(self, batch, index):
        self.error(self(batch[0]), batch[1])
        self.log("error", self.error)
        self.log("val_loss", self.loss(batch), sync_dist=True)


class KeepsGradients(Regressor):
    def optimizer_zero_grad(self, epoch, index, optimizer):
        optimizer.zero_grad(set_to_none=False)

    def on_after_backward(self):
        self.seen.append(self.net[1].up.weight.grad.cpu().clone())


class Sparse(Regressor):
    def __init__(self):
        super().__init__(optimizer=partial(torch.optim.SGD, lr=0.1))
        self.table = nn.Embedding(9, WIDTH, sparse=True)

    def forward(self, x):
        return self.net(x + self.table(x.argmax(1) % 9))


def _tied():
    net = stack()
    net[2].up.weight = net[0].up.weight
    net[1].down.weight.requires_grad_(False)
    return net


def _batch_norm():
    return Regressor(partial(stack, norm=nn.BatchNorm1d))


def _large():
    return Regressor(lambda: nn.Sequential(*(Residual(hidden=24_000) for _ in range(2))), _gentle)


def _gentle(params):
    return torch.optim.SGD(params, lr=1e-3, momentum=0.9)


def _fp16(where):
    device = "cpu" if not where.startswith("device") else torch.accelerator.current_accelerator().type
    return {"plugins": [MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, init_scale=64.0))]}


# Each takes the placement, and gives a module and the Trainer's flags.
CASES = {
    "plain": lambda where: (Regressor(), {}),
    "clip_norm": lambda where: (Regressor(), {"gradient_clip_val": 0.1}),
    "clip_value": lambda where: (Regressor(), {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}),
    "accumulation": lambda where: (Regressor(), {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}),
    "buffers": lambda where: (_batch_norm(), {}),
    "buffers_accumulation": lambda where: (_batch_norm(), {"accumulate_grad_batches": 2, "num_sanity_val_steps": 1}),
    "unused": lambda where: (Branching(), {"find_unused": True}),
    "unused_accumulation": lambda where: (Branching(), {"find_unused": True, "accumulate_grad_batches": 2}),
    "shared_between_checkpoints": lambda where: (SharedBetweenCheckpoints(where), {"gradient_clip_val": 0.1}),
    "tied_and_frozen": lambda where: (Regressor(_tied), {}),
    "manual": lambda where: (Manual(), {"find_unused": True}),
    "overflow": lambda where: (OverflowOnOneRank(optimizer=_gentle), _fp16(where)),
    "samplers_and_logging": lambda where: (Logging(), {"callbacks": [EarlyStopping("val_loss")]}),
    "kept_gradients": lambda where: (KeepsGradients(), {"accumulate_grad_batches": 2}),
    "sparse": lambda where: (Sparse(), {}),
    "large": lambda where: (_large(), {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}),
}
