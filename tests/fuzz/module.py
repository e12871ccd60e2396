"""The LightningModule that a scenario describes."""

import lightning as L
import torch
from torch.nn import functional as F

from tests.fuzz import optimizers
from tests.fuzz.actions import UserCode
from tests.fuzz.networks import PURE_KINDS, Network

LOSSES = ["two_forwards", "no_grad_forward", "weight_penalty", "gradient_penalty", "jvp", "skips_batch"]
AUTOMATIC_LOOPS = ["own_backward", "zeroes_in_place"]
MANUAL_LOOPS = ["manual", "two_backwards", "retained_graph", "two_optimizers", "forward_after_step"]
# The batch before which blocks thaw or freeze, and the one that is skipped, overflows or is larger.
TURNING_POINT = 4


class Fuzzed(L.LightningModule):
    """`seen` maps a label to the kind and the value of everything that user code has looked at."""

    def __init__(self, scenario):
        super().__init__()
        self.scenario, self.batches, self.seen, self.own_optimizers = scenario, 0, {}, []
        self.automatic_optimization = scenario.loop not in MANUAL_LOOPS
        self.user = UserCode(self, scenario.actions)
        self.net = Network(scenario, self.user.at, lambda: self.batches)
        self.user.start()

    def see(self, label, kind, value):
        is_tensor = isinstance(value, torch.Tensor)
        self.seen[label] = kind, value.detach().to("cpu", copy=True) if is_tensor else value

    def _data(self, count):
        scenario, generator = self.scenario, torch.Generator().manual_seed(count + 100 * self.global_rank)
        sizes = [scenario.rows * (3 if scenario.grows and index >= TURNING_POINT else 1) for index in range(count)]
        inputs = [torch.randn(size, scenario.width, generator=generator) for size in sizes]
        return torch.utils.data.DataLoader([(x, x.roll(1, 1).sin()) for x in inputs], batch_size=None)

    def train_dataloader(self):
        return self._data(self.scenario.batches // self.scenario.epochs)

    def val_dataloader(self):
        return self._data(1)

    def configure_optimizers(self):
        scenario, params = self.scenario, list(self.parameters())
        if scenario.grouping == "adds_group":
            params = [param for param in params if param.requires_grad]
        half = len(params) // 2
        shares = [params[:half], params[half:]] if scenario.loop == "two_optimizers" else [params]
        self.own_optimizers = [optimizers.build(scenario, share) for share in shares]
        make = optimizers.SCHEDULERS.get(scenario.scheduler)
        schedulers = [{"scheduler": make(self.own_optimizers[0]), "interval": "step"}] if make else []
        return self.own_optimizers, schedulers

    def _error(self, x, y):
        dtype = torch.promote_types(x.dtype, torch.float32)
        return F.mse_loss(self.net(x).to(dtype), y.to(dtype))

    def _loss(self, x, y):
        kind = self.scenario.loss
        self.user.at("before_forward")
        if kind == "no_grad_forward":
            with torch.no_grad():
                y = (y + self.net(x.flip(0))) / 2
        loss = self._error(x, y)
        if kind == "two_forwards":
            loss = (loss + self._error(y, x)) / 2
        elif kind == "weight_penalty":
            loss = loss + sum(block.up.weight.square().mean() for block in self.net.blocks)
        elif kind in ("gradient_penalty", "jvp"):
            loss = loss + self._slope(x)
        self.user.at("after_forward")
        self.see(f"batch {self.batches}, loss {sum(', loss' in label for label in self.seen)}", "loss", loss)
        return loss * torch.inf if self.scenario.overflows and self.batches == TURNING_POINT else loss

    def _slope(self, x):
        block = next((block for block in self.net.blocks if block.kind in PURE_KINDS), self.net.head)
        self.user.muted = True  # torch refuses most of the actions inside a transform.
        if self.scenario.loss == "jvp":
            slope = torch.func.jvp(block, (x,), (x.flip(0),))[1]
        else:
            x = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad(block(x).square().sum() / 4, x, create_graph=True)
        self.user.muted = False
        return slope.square().mean().to(self.device)

    def training_step(self, batch, index):
        loss = self._loss(*batch)
        self.log("loss", loss.detach().float(), batch_size=1)
        if self.scenario.loss == "skips_batch" and self.batches == TURNING_POINT:
            return None
        return loss if self.automatic_optimization else self._optimize(loss, *batch)

    def _optimize(self, loss, x, y):
        scenario = self.scenario
        self.manual_backward(loss, retain_graph=scenario.loop == "retained_graph")
        if scenario.loop == "retained_graph":
            self.manual_backward(loss / 2)
        elif scenario.loop == "two_backwards":
            self.manual_backward(self._loss(y, x) / 2)
        if (self.batches + 1) % scenario.accumulate:
            return
        for optimizer in self.optimizers() if scenario.loop == "two_optimizers" else [self.optimizers()]:
            if scenario.clip:
                self.clip_gradients(optimizer, *scenario.clipping)
            optimizer.step()
            optimizer.zero_grad()
        if scenario.scheduler:
            self.lr_schedulers().step()
        if scenario.loop == "forward_after_step":
            self.see(f"batch {self.batches}, after the step", "loss", self._error(x, y))

    def validation_step(self, batch, index):
        self.see(f"batch {self.batches}, validation", "loss", self._error(*batch))

    def on_train_batch_start(self, batch, index):
        if self.batches == TURNING_POINT:
            self._change_what_trains()
        self.user.update_hooks()
        self.user.at("on_train_batch_start")

    def _change_what_trains(self):
        for block in self.net.having("freezes"):
            block.requires_grad_(False)
        for block in self.net.having("thaws"):
            block.requires_grad_(True)
            groups = [group for optimizer in self.own_optimizers for group in optimizer.param_groups]
            known = {param for group in groups for param in group["params"]}
            if new := [param for param in block.parameters() if param not in known]:
                self.own_optimizers[-1].add_param_group({"params": new})

    def on_train_batch_end(self, *_):
        self.user.at("on_train_batch_end")
        self.batches += 1


def _own_backward(self, loss):
    loss.backward()
    self.see(f"batch {self.batches}, in backward", "grad", self.net.stem.weight.grad)
    if (grad := self.net.head.weight.grad) is not None:
        grad.mul_(0.5)


def _zero_in_place(self, epoch, index, optimizer):
    optimizer.zero_grad(set_to_none=False)


def build(scenario):
    """Return a module that overrides only the hooks it needs, since an override may rule a shortcut out."""
    moments = {action.moment for action in scenario.actions if action.moment.startswith("on_")} - set(vars(Fuzzed))
    hooks = {moment: lambda self, *_, moment=moment: self.user.at(moment) for moment in moments}
    if scenario.loop == "own_backward":
        hooks["backward"] = _own_backward
    elif scenario.loop == "zeroes_in_place":
        hooks["optimizer_zero_grad"] = _zero_in_place
    return type("Fuzzed", (Fuzzed,), hooks)(scenario)
