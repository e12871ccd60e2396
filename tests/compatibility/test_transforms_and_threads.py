"""`torch.func`, tracing, other threads and autocast work as under the stock Trainer, also inside a block."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import count

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from tests.compatibility.support import Around, between, cases, on, regressor, snapshot
from tests.faults import children
from tests.fuzz import zero_tensors
from tests.models import WIDTH, Regressor, Residual, loader, stack
from tests.parity import Placement, check

# Its steps are exact, so that no weight comes out differently once it is rounded to 16 bits.
SGD = partial(torch.optim.SGD, lr=2**-4)
PRECISIONS = pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
PLACEMENTS = {
    "all_fits": Placement(False),
    "all_fits_the_device": Placement(True),
    "disk": Placement.named("disk"),
    "device": Placement.named("device"),
    **{
        f"{where}-{policy}": Placement.named(where, activations=policy)
        for where in ("disk", "device")
        for policy in ("offload", "recompute")
    },
}


def smooth():
    return nn.Sequential(nn.Linear(WIDTH, 32), nn.Tanh(), nn.Linear(32, WIDTH))


def jvp(layer, x):
    return sum(torch.func.jvp(layer, (x,), (x.flip(0),)))


def dual_numbers(layer, x):
    with forward_ad.dual_level():
        return sum(forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.flip(0)))))


def vjp(layer, x):
    y, pull_back = torch.func.vjp(layer, x)
    return y + pull_back(y)[0]


def jvp_of_the_weights(layer, x):
    weights = dict(layer.named_parameters())
    tangents = {name: torch.full_like(weight, 0.125) for name, weight in weights.items()}
    return sum(torch.func.jvp(lambda weights: torch.func.functional_call(layer, weights, x), (weights,), (tangents,)))


TRANSFORMS = {
    **{each.__name__: each for each in (jvp, dual_numbers, vjp, jvp_of_the_weights)},
    "vmap": lambda layer, x: torch.vmap(layer)(x),
    "grad": lambda layer, x: x + torch.func.grad(lambda x: layer(x).square().sum())(x),
    "jacfwd": lambda layer, x: layer(x) + torch.func.jacfwd(layer)(x[0]).sum(0),
}


def _transform(name, where, precision):
    zero_tensors.register()

    def net():
        return nn.Sequential(*(Around(smooth(), lambda layer, x: TRANSFORMS[name](layer, x.float())) for _ in range(2)))

    make = regressor(net, optimizer=SGD, data=partial(loader, batches=3, size=64))
    flags = {"precision": precision, "tolerance": 1e-5 if precision == "32-true" else 1e-3, "limit_val_batches": 0}
    for block in ("Linear", "Around"):
        options = PLACEMENTS[where].options | {"no_split_module_classes": [block]}
        check(make, replace(PLACEMENTS[where], options=options), offloads="fits" not in where, **flags)


def test_a_transform_that_a_block_begins_to_use_late_is_explained():
    calls = count()

    def late(layer, x):
        return TRANSFORMS["grad"](layer, x) if next(calls) > 1 else layer(x)

    trainer = Placement.named("disk", no_split_module_classes=["Around"]).offloaded()
    with pytest.raises(RuntimeError, match="'net.0' uses .* no_split_module_classes"):
        trainer.fit(regressor(lambda: nn.Sequential(Around(smooth(), late)))())


@PRECISIONS
@pytest.mark.parametrize("where", ["disk-offload", "device"])
def test_jvp_as_the_first_thing_in_a_process(where, precision):
    """torch sets up forward-mode derivatives on their first use, in the middle of that forward."""
    children.run(_transform, "jvp", where, precision)


@PRECISIONS
@pytest.mark.parametrize("where", PLACEMENTS)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_around_a_block_and_inside_one(name, where, precision):
    _transform(name, where, precision)


def sample(module):
    with torch.no_grad():
        return module(torch.ones(2, WIDTH, device=module.device))


class PausedOperator(torch.overrides.TorchFunctionMode):
    """Stops in an ordinary layer's matrix product."""

    def __init__(self, barrier):
        super().__init__()
        self.barrier = barrier

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            self.barrier.wait()
            self.barrier.wait()
        return function(*args, **kwargs or {})


@PRECISIONS
@pytest.mark.parametrize("until", ["forward", "backward"])
@pytest.mark.parametrize("stop", ["in_the_forward", "in_the_operator"])
@pytest.mark.parametrize("where", ["all_fits", "disk", "device"])
def test_training_while_another_thread_is_inside_a_layer(where, stop, until, precision):
    barrier = threading.Barrier(2, timeout=30)

    class Pausing(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            if threading.current_thread() is not threading.main_thread():
                barrier.wait()
                barrier.wait()
            return y + super().forward(x)

    class Sampling(Regressor):
        def sample(self):
            autocast = torch.autocast(self.device.type, torch.bfloat16, enabled=precision != "32-true")
            with torch.no_grad(), autocast, PausedOperator(barrier) if stop == "in_the_operator" else nullcontext():
                return self.net[1](torch.ones(2, WIDTH, device=self.device))

        def training_step(self, batch, index):
            self.sampled = pool.submit(self.sample)
            barrier.wait()
            loss = self.loss(batch)
            self.resume("forward")
            return loss

        def on_after_backward(self):
            self.resume("backward")

        def resume(self, now):
            if now == until:
                barrier.wait()
                self.seen.append(snapshot(self.sampled.result()))

    layer = partial(nn.Linear if stop == "in_the_operator" else Pausing, WIDTH, WIDTH)
    with ThreadPoolExecutor(1) as pool:
        try:
            make = regressor(lambda: between(layer()), Sampling, optimizer=SGD)
            check(make, PLACEMENTS[where], precision=precision, offloads=where != "all_fits", limit_val_batches=0)
        finally:
            barrier.abort()


def on_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@pytest.mark.parametrize("hook", ["on_before_backward", "on_after_backward", "on_train_batch_end"])
def test_a_whole_forward_on_another_thread(placement, hook):
    hooks = on(**{hook: lambda _, module: module.seen.append(snapshot(on_a_thread(sample, module)))})
    check(regressor(data=loader), placement, callbacks=lambda: [hooks])


def test_a_part_of_the_training_forward_on_another_thread(placement):
    check(regressor(lambda: between(Around(Residual(), on_a_thread)), data=loader), placement)


def test_fit_on_another_thread(placement):
    check(regressor(), placement, run=lambda trainer, module: on_a_thread(trainer.fit, module))


CAPTURES = {
    "trace": lambda module, x: torch.jit.trace(module.net, x),
    "to_torchscript": lambda module, x: module.to_torchscript(method="trace", example_inputs=x),
    "script": lambda module, x: torch.jit.script(module.net),
    "fx": lambda module, x: torch.fx.symbolic_trace(module.net),
    "export": lambda module, x: torch.export.export(module.net, (x,)).module(),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("capture", **cases(CAPTURES))
@pytest.mark.parametrize("where", ["all_fits", "disk"])
@pytest.mark.parametrize("step", [1, 5])
def test_capturing_the_model_between_steps(step, where, capture):
    def after_step(trainer, module):
        if trainer.global_step == step:
            x = torch.ones(2, WIDTH)
            module.seen.append(snapshot(capture(module, x)(x * 2)))

    make = regressor(partial(stack, 2), data=loader)
    check(make, PLACEMENTS[where], callbacks=lambda: [on(on_train_batch_end=after_step)], offloads=where == "disk")


@pytest.mark.parametrize("where", PLACEMENTS)
@pytest.mark.parametrize("edit", **cases({"in_place": lambda weight: weight, "data": lambda weight: weight.data}))
def test_under_autocast_backward_has_the_weight_as_it_was(where, edit):
    class Editing(Regressor):
        def on_before_backward(self, loss):
            with torch.no_grad():
                edit(self.net[1].up.weight).mul_(0.5)

    make = regressor(base=Editing, optimizer=SGD, data=partial(loader, size=64))
    check(make, PLACEMENTS[where], precision="bf16-mixed", offloads="fits" not in where)


@pytest.mark.parametrize("where", PLACEMENTS)
def test_without_autocast_editing_a_saved_weight_is_still_refused(where):
    class Editing(Regressor):
        def on_before_backward(self, loss):
            with torch.no_grad():
                self.net[1].up.weight.mul_(0.5)

    for build in (PLACEMENTS[where].stock, PLACEMENTS[where].offloaded):
        with pytest.raises(RuntimeError, match="modified by an in-?place operation"):
            build().fit(Editing())
