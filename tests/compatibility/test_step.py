"""The user's optimizer behaves as it would alone, whatever is in its groups and its state."""

from functools import partial, wraps

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.compatibility.support import cases, on, regressor, snapshot
from tests.compatibility.test_optimizers import configured
from tests.models import ADAMW, WIDTH, Regressor, loader, stack
from tests.parity import Placement, check

PLACES = pytest.mark.parametrize("where", ["disk", "device"])
MOMENTUM = configured(optim.SGD, momentum=0.9)
STATEFUL = {
    "momentum": MOMENTUM,
    "momentum_foreach": partial(MOMENTUM, foreach=True),
    "dampened": partial(MOMENTUM, dampening=0.5),
    **{kind.__name__: configured(kind) for kind in (optim.AdamW, optim.NAdam, optim.RMSprop, optim.Adagrad)},
}
# Its weights are large and its biases small, and the two may be stepped in different ways.
MIXED = {"net": partial(stack, 2, hidden=1500), "data": loader}


def train(placement, base=Regressor, optimizer=ADAMW, hooks=None, **flags):
    make = regressor(base=base, optimizer=optimizer, **MIXED)
    return check(make, placement, callbacks=lambda: [on(**hooks or {})], limit_val_batches=0, **flags)


class Thawing(Regressor):
    def on_train_batch_start(self, batch, index):
        self.net[0].requires_grad_(index >= 3)


class Routing(Regressor):
    def forward(self, x):
        return self.net[2](self.net[self.global_step in (3, 5)](x))


@pytest.mark.parametrize("homes", [{}, {"net.0": "cpu", "net.1": "cpu"}, {"net.0.up": "cpu"}], ids=str)
@pytest.mark.parametrize("optimizer", **cases(STATEFUL))
@pytest.mark.parametrize("base", [Thawing, Routing])
def test_a_first_gradient_that_comes_late(base, optimizer, homes):
    train(Placement(False, {"device_map": {"": "disk", **homes}}), base, optimizer)


@pytest.mark.parametrize("homes", [{}, {"net.0": 0, "net.1": 0}], ids=str)
@pytest.mark.parametrize("base", [Thawing, Routing])
def test_a_first_gradient_that_comes_late_on_an_accelerator(base, homes):
    train(Placement(True, {"device_map": {"": "cpu", **homes}}), base, MOMENTUM)


@PLACES
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate parameters")
@pytest.mark.parametrize("clip", [None, 0.1])
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("make", **cases({"sgd": configured(optim.SGD), "momentum": MOMENTUM, "adamw": ADAMW}))
def test_a_weight_that_is_listed_twice(where, make, foreach, clip):
    def optimizer(params):
        return make([*params, *params[2:4]], foreach=foreach)

    train(Placement.named(where), optimizer=optimizer, gradient_clip_val=clip)


class LearnedScale(Regressor):
    """Optimizes a tensor that the model doesn't register."""

    def configure_optimizers(self):
        self.scale = torch.ones(WIDTH, device=self.device, requires_grad=True)
        return self.make_optimizer([*self.parameters(), self.scale])

    def forward(self, x):
        return self.net(x) * self.scale


GROUPS = {
    "empty_group": lambda params: ADAMW([{"params": []}, {"params": params}]),
    "named": lambda params: ADAMW([(f"number_{index}", param) for index, param in enumerate(params)]),
    "own_keys": lambda params: ADAMW([{"params": params, "name": "all", "schedule": lambda step: step}]),
    "one_for_each": lambda params: ADAMW([{"params": [each], "lr": 0.01 / len(each.shape)} for each in params]),
    "without_a_rate": lambda params: ADAMW([{"params": params[:4], "lr": 0.0}, {"params": params[4:]}]),
}


@PLACES
@pytest.mark.parametrize("optimizer", **cases(GROUPS))
def test_odd_groups(where, optimizer):
    train(Placement.named(where), optimizer=optimizer)


def test_a_tensor_that_is_not_the_models(placement):
    train(placement, LearnedScale)


def add_own_entries(optimizer, weight):
    state = optimizer.state[weight]
    state |= {"visits": state.get("visits", 0) + 1, "rows": torch.ones(len(weight)), "before": weight.detach().clone()}


def transpose_a_moment(optimizer, weight):
    optimizer.state[weight]["exp_avg"] = optimizer.state[weight]["exp_avg"].t().contiguous().t()


def take_out_of_the_group(optimizer, weight):
    group = optimizer.param_groups[0]
    group["params"] = [param for param in group["params"] if param is not weight]
    optimizer.state.pop(weight, None)


def reverse_the_group(optimizer, weight):
    optimizer.param_groups[0]["params"].reverse()


def change_the_options(optimizer, weight):
    group = optimizer.param_groups[0]
    group |= {"betas": (0.5, 0.9), "maximize": not group["maximize"], "weight_decay": 0.5}


def add_an_entry_for_no_parameter(optimizer, weight):
    optimizer.state["totals"] = {"steps": 3}


@PLACES
@pytest.mark.parametrize(
    "edit",
    [
        *(add_own_entries, transpose_a_moment, add_an_entry_for_no_parameter),
        *(take_out_of_the_group, reverse_the_group, change_the_options),
    ],
)
def test_editing_the_optimizer_between_steps(where, edit):
    def after_step(trainer, module):
        if trainer.global_step in (3, 4):
            edit(trainer.optimizers[0], module.net[1].up.weight)

    train(Placement.named(where), hooks={"on_train_batch_end": after_step})


def halving(step):
    """Wrap a `step` so that it halves one weight afterwards."""

    @wraps(step)
    def wrapper(optimizer, *args, **kwargs):
        loss = step(optimizer, *args, **kwargs)
        optimizer.param_groups[0]["params"][2].data.mul_(0.5)
        return loss

    return wrapper


@pytest.mark.parametrize("hook", ["setup", "on_train_start", "on_train_epoch_end"])
def test_a_patch_of_the_class(placement, hook, monkeypatch):
    def run(trainer, module):
        with monkeypatch.context() as patches:

            def patch(*_):
                patches.setattr(optim.AdamW, "step", halving(optim.AdamW.step))

            trainer.callbacks.append(on(**{hook: patch}))
            trainer.fit(module)

    ADAMW([torch.zeros(1)])  # The first instance of a class wraps its `step`, and this must outlast the patch.
    train(placement, run=run, max_epochs=2)


def test_a_patch_of_the_instance(placement):
    def optimizer(params):
        made = ADAMW(params)
        made.step = halving(type(made).step).__get__(made)
        return made

    train(placement, optimizer=optimizer)


def test_a_hook_on_all_optimizers_runs_once_a_step(placement):
    def run(trainer, module):
        def hook(optimizer, args, kwargs):
            module.seen.append([optimizer is trainer.optimizers[0], snapshot(module.net[1].up.weight)])

        with register_optimizer_step_post_hook(hook):
            trainer.fit(module)

    train(placement, run=run)


def _update(weight, grad, average):
    weight.sub_(average.lerp_(grad, 0.5), alpha=0.01)


class Compiled(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})
        self.update = torch.compile(_update, backend="aot_eager", fullgraph=True, dynamic=False)

    def step(self, closure):
        loss = closure()
        with torch.no_grad():
            for param in self.param_groups[0]["params"]:
                self.update(param, param.grad, self.state[param].setdefault("average", torch.zeros_like(param)))
        return loss


class CompilesTheStep(Regressor):
    def optimizer_step(self, epoch, index, optimizer, closure):
        closure()
        torch.compile(optimizer.optimizer.step, backend="aot_eager")()


def squares():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3)))


@pytest.mark.parametrize("where", ["disk", "disk-callback", "device"])
def test_an_optimizer_with_a_compiled_update(where):
    torch.compiler.reset()
    check(regressor(squares, optimizer=Compiled), Placement.named(where))


def test_a_compiled_step_of_a_stock_optimizer():
    torch.compiler.reset()
    check(regressor(squares, CompilesTheStep), Placement.named("disk"))
