"""Optimizers that their users declare, subclasses of known ones, and those that nobody knows."""

from functools import partial

import pytest
import torch
from torch import optim
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_offload import plan, register_optimizer
from lightning_offload.planning import tuning
from lightning_offload.planning.optimizers import is_streamed
from tests.models import Regressor, loader
from tests.optim.support import WIDTH, matrices, shortcuts
from tests.parity import Placement, check, engine_of

WHERE = ["disk", "device", "device_disk"]


class Own(optim.Optimizer):
    """Counts its steps in its groups and in an attribute."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "count": 0})
        self.decay = 0.5

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            group["count"] += 1
            for param in group["params"]:
                if param.requires_grad and param.grad is not None:
                    self.update(param, self.state[param], group["lr"] * self.decay / group["count"])
        self.decay *= 0.9
        return loss

    def update(self, param, state, rate):
        """Replaces its tensors, and has state of other shapes and dtypes."""
        state["rows"] = state.get("rows", 1) + param.grad.double().square().sum(1, keepdim=True)
        state.setdefault("norm", param.new_ones(())).lerp_(param.grad.norm(), 0.5)
        param.data = param - rate * param.grad / state["rows"].float() / state["norm"]


@register_optimizer
class PerTensor(Own):
    pass


class Elementwise(Own):
    def update(self, param, state, rate):
        state["average"] = state.get("average", torch.zeros_like(param)).lerp(param.grad, 0.5)
        param.sub_(state["average"], alpha=rate)


class Counting(Elementwise):
    def update(self, param, state, rate):
        state["step"] = state.get("step", 0) + 2
        super().update(param, state, rate / state["step"])


register_optimizer(Elementwise, elementwise=True)
register_optimizer(Counting, elementwise=True)


@register_optimizer
class Clamping(optim.AdamW):
    def step(self, closure=None):
        loss = super().step(closure)
        for param in self.param_groups[0]["params"]:
            param.data.clamp_(-0.1, 0.1)
        return loss


class Preset(optim.AdamW):
    def __init__(self, params):
        super().__init__(params, lr=0.01, eps=1e-3)

    def describe(self):
        return "a method of its own"


def train(optimizer, where, **flags):
    make = partial(Regressor, matrices, optimizer, partial(loader, batches=4, width=WIDTH))
    return check(make, Placement.named(where), limit_val_batches=0, **flags)[0]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(tuning, "CHUNK", 4096)


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("optimizer", [PerTensor, Elementwise, partial(Clamping, eps=1e-3), Preset])
def test_it_is_streamed_behind_the_next_forward(optimizer, where):
    trainer = train(optimizer, where, gradient_clip_val=0.1)
    assert shortcuts(trainer)["late_update"] and "slow way" not in str(engine_of(trainer).plan)


@pytest.mark.parametrize("where", WHERE)
def test_a_python_number_in_the_state_keeps_the_update_from_being_late(where):
    trainer = train(Counting, where)
    assert not shortcuts(trainer)["late_update"] and not engine_of(trainer).plan.unstreamed


def test_a_step_that_calls_its_parents_runs_the_hooks_on_an_optimizer_as_often_as_ever():
    def run(trainer, module):
        with register_optimizer_step_post_hook(lambda each, *_: module.seen.extend([1] * (each in trainer.optimizers))):
            trainer.fit(module)

    train(partial(Clamping, eps=1e-3), "disk", run=run)


@pytest.mark.parametrize("where", ["disk", "device"])
def test_an_unknown_optimizer_is_right_and_the_plan_says_that_it_is_slow(where):
    trainer = train(Own, where)
    assert not shortcuts(trainer)["late_update"] and "register_optimizer" in str(engine_of(trainer).plan)


def test_a_dry_run_says_so_too_unless_everything_fits():
    assert "slow way" in str(plan(matrices(), {"": "disk"}, optimizer=Own))
    assert "slow way" not in str(plan(matrices(), {"": "disk"}, optimizer=PerTensor))
    assert "slow way" not in str(plan(matrices(), optimizer=Own))


def test_a_subclass_that_changes_what_the_step_calls_is_unknown():
    class Other(optim.AdamW):
        def _init_group(self, *args):
            return super()._init_group(*args)

    class Changed(PerTensor):
        def update(self, param, state, rate):
            pass

    class Unchanged(PerTensor):
        pass

    params = [torch.zeros(1)]
    assert [is_streamed(kind(params)) for kind in (Other, Changed, Unchanged)] == [False, False, True]


@pytest.mark.parametrize("elementwise", [True, False])
def test_state_that_breaks_the_declaration_is_an_error(elementwise):
    class Growing(Own):
        def update(self, param, state, rate):
            state["history"] = torch.cat([state.get("history", param.new_ones(1)), param.new_ones(1)])

    register_optimizer(Growing, elementwise=elementwise)
    module = Regressor(matrices, Growing, partial(loader, width=WIDTH))
    with pytest.raises(RuntimeError, match="Growing can't be streamed, because of 'history'.*register_optimizer"):
        Placement.named("disk").offloaded(limit_val_batches=0).fit(module)


def test_an_instance_is_refused():
    with pytest.raises(TypeError, match="Pass the class itself"):
        register_optimizer(Own([torch.zeros(1)]))
