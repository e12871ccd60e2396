"""User code that runs during backward sees the `.grad` that the stock Trainer shows it at that moment."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.compatibility.support import cases, on, regressor, snapshot
from tests.fuzz import routes
from tests.models import WIDTH, Regressor, loader, stack
from tests.parity import Placement, check

# Large enough that a gradient is worth holding, and run for long enough that the plan has settled.
WIDE = {"net": partial(stack, 2, hidden=1500), "data": partial(loader, batches=8)}


class Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, action):
        ctx.action = action
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.action()
        return grad, None


def after_each_forward(block, hook):
    block.register_forward_hook(lambda _, inputs, output: hook(output) if output.requires_grad else None)


def on_an_activation(net, action):
    after_each_forward(net[0], lambda output: output.register_hook(lambda _: action()) and None)


def on_a_node(net, action):
    after_each_forward(net[0], lambda output: output.grad_fn.register_prehook(lambda _: action()) and None)


def at_the_end_of_backward(net, action):
    on_an_activation(net, lambda: torch.autograd.Variable._execution_engine.queue_callback(action))


# Each has `action` called in backward. The gradient that it touches is that of `net[1].up.weight`.
MOMENTS = {
    "before_its_block": lambda net, action: net[1].register_full_backward_pre_hook(lambda *_: action()),
    "before_it_accumulates": lambda net, action: net[1].up.weight.register_hook(lambda _: action()),
    "once_accumulated": lambda net, action: net[1].up.weight.register_post_accumulate_grad_hook(lambda _: action()),
    "another_weight": lambda net, action: net[0].up.weight.register_post_accumulate_grad_hook(lambda _: action()),
    "module_hook": lambda net, action: net[0].down.register_full_backward_hook(lambda *_: action()),
    "custom_function": lambda net, action: after_each_forward(net[0], lambda output: Tap.apply(output, action)),
    **{hook.__name__: hook for hook in (on_an_activation, on_a_node, at_the_end_of_backward)},
}


def read(module, weight):
    module.seen.append(snapshot(weight.grad))


def halve(module, weight):
    weight.grad.mul_(0.5)


def replace(module, weight):
    weight.grad = weight.grad.clamp(-0.01, 0.01)


def drop(module, weight):
    weight.grad = None


def hooked(register, touch):
    module = Regressor(**WIDE)
    weight = module.net[1].up.weight

    def action():
        module.seen.append(weight.grad is None)
        if weight.grad is not None:
            touch(module, weight)

    register(module.net, action)
    return module


@pytest.mark.parametrize("touch", [read, halve, replace, drop])
@pytest.mark.parametrize("register", **cases(MOMENTS))
@pytest.mark.parametrize("where", ["disk", "device"])
def test_hooks_with_accumulation(where, register, touch):
    check(partial(hooked, register, touch), Placement.named(where), accumulate_grad_batches=2, limit_val_batches=0)


@pytest.mark.parametrize("register", **cases(MOMENTS))
@pytest.mark.parametrize("where", ["disk", "device"])
def test_hooks_under_autocast_see_full_precision(where, register):
    def make():
        module = hooked(register, read)
        module.make_optimizer = partial(torch.optim.SGD, lr=2**-6)
        return module

    check(make, Placement.named(where), precision="bf16-mixed", limit_val_batches=0)


class ClipsInBackward(Regressor):
    def backward(self, loss):
        loss.backward()
        self.seen.append(snapshot(nn.utils.clip_grad_norm_(self.parameters(), 0.1)))


class BackwardInHalves(Regressor):
    def backward(self, loss):
        for last in (False, True):
            (loss / 2).backward(retain_graph=not last)
            read(self, self.net[1].up.weight)


class BackwardInTheStep(Regressor):
    """Calls autograd itself, where the Trainer doesn't know of it."""

    def training_step(self, batch, index):
        self.loss(batch[::-1]).backward()
        read(self, self.net[1].up.weight)
        return self.loss(batch)


class KeepsTheTensor(Regressor):
    """Autograd accumulates in place, so the tensor from the first micro-batch shows the sum."""

    def on_after_backward(self):
        if self.trainer.fit_loop.epoch_loop.batch_idx % 2 == 0:
            self.kept = self.net[1].up.weight.grad
        self.seen += [snapshot(self.kept), self.kept is self.net[1].up.weight.grad]


class HookedLate(Regressor):
    def on_train_batch_start(self, batch, index):
        if index == 5:
            self.net[1].up.weight.register_post_accumulate_grad_hook(partial(read, self))


@pytest.mark.parametrize("base", [ClipsInBackward, BackwardInHalves, BackwardInTheStep, KeepsTheTensor, HookedLate])
def test_modules_that_take_part_in_backward(placement, base):
    check(regressor(base=base, **WIDE), placement, accumulate_grad_batches=2, limit_val_batches=0)


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("route", ["data", "numpy"])
def test_a_write_through_an_alias_is_seen_in_the_middle_of_its_block(placement, when, route):
    class Editing(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.aliases = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), []

        def forward(self, x):
            if when == "forward":
                self.edit()
            hidden = self.first(x)
            if when == "backward":
                hidden.register_hook(self.edit)
            return self.second(hidden)

        def edit(self, *_):
            self.aliases[0].mul_(0.9)

    def keep(trainer, module):
        for block in module.net:
            block.aliases.append(routes.READS[route](block.first.weight))

    make = partial(Regressor, lambda: nn.Sequential(Editing(), Editing()))
    check(make, placement, callbacks=lambda: [on(on_train_start=keep)], limit_val_batches=0)
