"""Every optimizer of torch.optim, people's own, and schedulers."""

import inspect
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from lightning_offload.planning import tuning
from lightning_offload.storage.host import home_of
from tests.compatibility.support import cases, regressor, snapshot
from tests.models import ADAMW, WIDTH, Regressor
from tests.parity import Placement, check

# SparseAdam needs sparse gradients, and is tested with the embeddings.
CLASSES = [
    each
    for _, each in inspect.getmembers(optim, inspect.isclass)
    if issubclass(each, optim.Optimizer) and each not in (optim.Optimizer, optim.SparseAdam)
]
KERNELS = [
    (each, flag) for each in CLASSES for flag in ("foreach", "fused") if flag in inspect.signature(each).parameters
]


def configured(kind, **options):
    steady = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1, "max_iter": 3}
    accepted = inspect.signature(kind).parameters
    steady = {
        name: value
        for name, value in steady.items()
        if isinstance(getattr(accepted.get(name), "default", None), int | float)
    }
    return partial(kind, **steady | options)


def matrices():
    return nn.Sequential(nn.Linear(WIDTH, 7, bias=False), nn.Tanh(), nn.Linear(7, WIDTH, bias=False))


class Normalised(optim.Optimizer):
    """Depends on each tensor's shape, and on a norm over all of them."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    def step(self, closure):
        loss = closure()
        params = self.param_groups[0]["params"]
        norm = torch.stack([param.grad.norm() for param in params]).norm()
        for param in params:
            rows = self.state[param].setdefault("rows", torch.ones(len(param), device=param.device))
            rows.add_(param.grad.reshape(len(param), -1).square().sum(1))
            param.data -= 0.1 * (param.grad.t() / rows).t() / norm
        return loss


class Projected(optim.AdamW):
    def step(self, closure):
        loss = super().step(closure)
        for param in self.param_groups[0]["params"]:
            param.data = param.data.clamp(-0.2, 0.2)
        return loss


class SharpnessAware(optim.SGD):
    def step(self, closure):
        closure()
        shifts = {param: 0.5 * param.grad for param in self.param_groups[0]["params"]}
        for param, shift in shifts.items():
            param.data.add_(shift)
        loss = closure()
        for param, shift in shifts.items():
            param.data.sub_(shift)
        super().step()
        return loss


OTHERS = {
    "nesterov": configured(optim.SGD, momentum=0.9, nesterov=True),
    "dampened": configured(optim.SGD, momentum=0.9, dampening=0.5, maximize=True),
    "amsgrad": configured(optim.Adam, amsgrad=True),
    "tensor_rate": lambda params: ADAMW(params, lr=torch.tensor(0.01), foreach=False),
    "centered": configured(optim.RMSprop, centered=True, momentum=0.5),
    "averaging": configured(optim.ASGD, t0=1),
    "groups": lambda params: ADAMW([{"params": params[:3], "lr": 0.1}, {"params": params[5:], "weight_decay": 0.5}]),
    "own_class": Normalised,
    "subclass": partial(Projected, lr=0.01, eps=1e-3),
    "two_closures": partial(SharpnessAware, lr=0.1),
    "line_search": partial(optim.LBFGS, max_iter=2, line_search_fn="strong_wolfe"),
}

SCHEDULERS = {
    "one_cycle": partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=12),
    "plateau": partial(lr_scheduler.ReduceLROnPlateau, mode="max", patience=0),
    "lambda": partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: step % 3),
}


@pytest.mark.parametrize("kind", CLASSES)
def test_every_class(placement, kind):
    # Muon rounds to bfloat16, which magnifies the smallest difference.
    tolerance = 1e-3 if kind.__name__ == "Muon" else 1e-5
    check(regressor(matrices, optimizer=configured(kind)), placement, tolerance=tolerance)


@pytest.mark.parametrize("where", ["disk", "device-callback"])
@pytest.mark.parametrize(("kind", "flag"), KERNELS)
def test_fused_and_foreach(where, kind, flag):
    check(regressor(matrices, optimizer=configured(kind, **{flag: True})), Placement.named(where))


@pytest.mark.parametrize("kind", [each for each in CLASSES if each.__name__ not in ("LBFGS", "Muon", "Rprop")])
def test_every_class_on_a_tensor_of_several_pieces(kind, monkeypatch):
    def net():
        return nn.Sequential(nn.Linear(WIDTH, 50_001, bias=False), nn.Linear(50_001, WIDTH, bias=False))

    monkeypatch.setattr(tuning, "CHUNK", 2 << 20)
    check(regressor(net, optimizer=configured(kind, lr=1e-5)), Placement.named("disk"), limit_val_batches=0)


@pytest.mark.parametrize("optimizer", **cases(OTHERS))
def test_options_groups_and_own_classes(placement, optimizer):
    check(regressor(optimizer=optimizer), placement, tolerance=1e-4)


def test_an_optimizer_built_in_the_constructor(placement):
    class Early(Regressor):
        def __init__(self, **options):
            super().__init__(**options)
            self.optimizer = ADAMW(self.parameters())

        def configure_optimizers(self):
            return self.optimizer

    check(regressor(base=Early), placement)


def test_step_hooks(placement):
    class Hooked(Regressor):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
                register(lambda *_: self.seen.append(snapshot(self.net[-1].weight)))
            return optimizer

    check(regressor(base=Hooked), placement)


def test_stepping_inside_backward(placement):
    class Eager(Regressor):
        def on_train_start(self):
            def step(param):
                optimizers[param].step()
                optimizers[param].zero_grad()

            optimizers = self.eager = {param: ADAMW([param]) for param in self.parameters()}
            for param in optimizers:
                param.register_post_accumulate_grad_hook(step)

        def on_train_end(self):
            moments = [optimizer.state[param]["exp_avg"] for param, optimizer in self.eager.items()]
            self.homes = {home_of(moment) if moment.is_cpu else "device" for moment in moments}
            self.seen += [moment.cpu().clone() for moment in moments]

    _, module = check(regressor(base=Eager), placement)
    assert module.homes == {"cpu" if placement.accelerated else "disk"}


@pytest.mark.parametrize("scheduler", **cases(SCHEDULERS))
def test_schedulers(placement, scheduler):
    class Scheduled(Regressor):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            interval = "epoch" if scheduler is SCHEDULERS["plateau"] else "step"
            return [optimizer], [{"scheduler": scheduler(optimizer), "interval": interval, "monitor": "val_loss"}]

        def on_train_batch_start(self, batch, index):
            self.seen.append(self.trainer.optimizers[0].param_groups[0]["lr"])

    _, module = check(regressor(base=Scheduled), placement, max_epochs=3)
    assert len(set(module.seen)) > 1
