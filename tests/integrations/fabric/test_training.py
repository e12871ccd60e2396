"""Loops under Fabric give what they give under its stock strategy."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_offload.engine.controller import Controller
from tests import parity
from tests.engine.test_logits import BUDGET, CLASSES, network, tokens
from tests.integrations.fabric.support import adversarial, batches, check, fabric_for, outcome, set_up, train
from tests.models import ADAMW, WIDTH, Regressor, stack

ON_DISK = parity.Placement.named("disk")


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed", "bf16-true", "64-true"])
def test_precisions(placement, precision):
    def loop(fabric):
        model, optimizer = set_up(fabric)
        dtype = torch.float64 if precision == "64-true" else torch.float32
        for x, y in batches(fabric):
            fabric.backward(nn.functional.mse_loss(model(x).to(dtype), y.to(dtype)))
            fabric.clip_gradients(model, optimizer, max_norm=0.5)
            optimizer.step()
            optimizer.zero_grad()
        return outcome(model, optimizer)

    engine = check(
        loop, placement, {"bf16-true": 2e-2}.get(precision, 2e-3 if "16" in precision else 1e-5), precision=precision
    )
    assert engine.meter.shortcuts["late_update"] and engine.meter.shortcuts["held_gradient"]


@pytest.mark.parametrize("clipping", [{"max_norm": 0.1}, {"max_norm": 0.1, "norm_type": "inf"}, {"clip_val": 0.01}])
def test_clipping_with_accumulation(placement, clipping):
    check(lambda fabric: train(fabric, *set_up(fabric), accumulate=2, **clipping), placement)


def test_a_norm_that_is_not_finite_raises_unless_told_not_to(placement):
    with fabric_for(placement) as fabric:
        model, optimizer = set_up(fabric)
        fabric.backward(model(torch.ones(1, WIDTH, device=fabric.device)).sum() * torch.inf)
        with pytest.raises(RuntimeError, match="non-finite"):
            fabric.clip_gradients(model, optimizer, max_norm=1)
        assert not fabric.clip_gradients(model, optimizer, max_norm=1, error_if_nonfinite=False).isfinite()


@pytest.mark.parametrize("optimizer", [ADAMW, partial(torch.optim.Adagrad, lr=0.01, eps=1e-3)])
def test_the_optimizer_is_set_up_after_the_model(placement, optimizer):
    def loop(fabric):
        model = fabric.setup_module(stack())
        return train(fabric, model, fabric.setup_optimizers(optimizer(model.parameters())))

    check(loop, placement)


def test_an_optimizer_that_fabric_does_not_know_and_a_bare_backward(placement):
    def loop(fabric):
        model = fabric.setup(stack())
        optimizer = ADAMW(model.parameters())
        for x, _ in batches(fabric):
            x.requires_grad_()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            slope.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return outcome(model, optimizer)

    check(loop, placement)


def test_a_closure(placement):
    def loop(fabric):
        model, optimizer = set_up(fabric, optimizer=partial(torch.optim.LBFGS, max_iter=2, lr=0.1))

        def closure(x, y):
            optimizer.zero_grad()
            fabric.backward(loss := nn.functional.mse_loss(model(x), y))
            return loss

        return [optimizer.step(partial(closure, *batch)) for batch in batches(fabric, 3)], model.state_dict()

    check(loop, placement, 1e-4)


@pytest.fixture
def reviews(monkeypatch):
    """Make a new plan at every chance, and count the chances."""
    count = []
    monkeypatch.setattr(Controller, "_review", lambda self, *args, **kwargs: count.append(self._replan()))
    return count


def test_the_plan_changes_once_a_round_in_adversarial_training(placement, reviews):
    check(adversarial, placement)
    assert len(reviews) == 6


def test_a_graph_that_is_retained_or_waits_keeps_the_plan(placement, reviews):
    def loop(fabric):
        model, optimizer = set_up(fabric)
        for x, y in batches(fabric, 3):
            first = model(x).view(-1).mul_(2).square().mean()
            with torch.no_grad():
                target = model(y)
            fabric.backward(first, retain_graph=True)
            fabric.backward(first + nn.functional.mse_loss(model(x), target))
            optimizer.step()
        return outcome(model, optimizer)

    check(loop, placement)
    assert len(reviews) == 3


def test_a_graph_that_is_never_used_does_not_keep_the_plan_for_ever(reviews):
    with fabric_for(ON_DISK) as fabric:
        model, optimizer = set_up(fabric)
        forgotten = model(torch.ones(1, WIDTH))
        train(fabric, model, optimizer, count=4, accumulate=2)
    assert forgotten.requires_grad and len(reviews) == 3  # Its own, and those after the first step.


def test_a_forward_on_another_thread_keeps_the_plan(reviews):
    with fabric_for(ON_DISK) as fabric, ThreadPoolExecutor(1) as other:
        model, _ = set_up(fabric)
        x = torch.ones(1, WIDTH)
        assert torch.equal(other.submit(lambda: model(x).detach()).result(), model(x)) and len(reviews) == 1


@pytest.mark.slow
@pytest.mark.parametrize("before_setup", [True, False])
def test_a_compiled_model(before_setup):
    def loop(fabric):
        torch.compiler.reset()
        compiled = partial(torch.compile, backend="eager")
        model, optimizer = set_up(fabric, (lambda: compiled(stack())) if before_setup else stack)
        return train(fabric, model if before_setup else compiled(model), optimizer)

    check(loop, ON_DISK)


def test_a_loop_that_calls_a_method_is_reviewed_after_each_step(placement, reviews):
    def loop(fabric):
        model, optimizer = set_up(fabric, Regressor)
        for batch in batches(fabric):
            fabric.backward(model.loss(batch))
            optimizer.step()
        return outcome(model, optimizer)

    check(loop, placement)
    assert len(reviews) == 6


def test_a_frozen_teacher_set_up_in_mid_run_and_an_average_that_is_a_copy(placement):
    def loop(fabric):
        model, optimizer = set_up(fabric)
        train(fabric, model, optimizer, count=2)
        fabric.backward(model(torch.ones(2, WIDTH, device=fabric.device)).sum())
        teacher, kept = fabric.setup(stack().requires_grad_(False).eval()), copy.deepcopy(model)
        for x, _ in batches(fabric, 3):
            fabric.backward(nn.functional.mse_loss(model(x), teacher(x)))
            optimizer.step()
            optimizer.zero_grad()
        return outcome(model, optimizer), kept.state_dict(), pickle.loads(pickle.dumps(model)).state_dict()

    check(loop, placement)


def test_inference_and_then_training(placement):
    def loop(fabric):
        model = fabric.setup(stack().eval())
        with torch.inference_mode():
            outputs = [model(x) for x, _ in batches(fabric, 3)]
        return outputs, train(fabric, model.train(), fabric.setup_optimizers(ADAMW(model.parameters())))

    check(loop, placement)


def test_a_validation_before_the_first_step(placement):
    def loop(fabric):
        model, optimizer = set_up(fabric)
        with torch.inference_mode():
            outputs = [model(x) for x, _ in batches(fabric, 2)]
        return outputs, train(fabric, model, optimizer)

    check(loop, placement)


def test_a_model_on_two_devices():
    placement = parity.Placement(True, {"device_map": {"0": 0, "1": "cpu", "2": 1, "3": "cpu"}}, devices=2)
    if parity.DEVICE_COUNT < 2:
        pytest.skip("needs two devices")
    check(lambda fabric: train(fabric, *set_up(fabric), max_norm=0.1), placement)


@pytest.mark.skipif(parity.ON_CUDA, reason="a real device's own needs are larger than these logits")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_logits_that_the_model_returns_run_in_chunks(precision, reviews):
    placement = parity.Placement.named("device", max_memory={0: BUDGET})

    def loop(fabric):
        model, optimizer = set_up(fabric, partial(network, tied=False), partial(torch.optim.SGD, lr=0.1))
        for (ids,) in fabric.setup_dataloaders(tokens(4)):
            logits = model(ids)
            fabric.backward(nn.functional.cross_entropy(logits.view(-1, CLASSES), ids.view(-1)))
            assert "register_hook" not in vars(logits)
        optimizer.step()
        return outcome(model, optimizer)

    engine = check(loop, placement, 1e-5 if precision == "32-true" else 1e-3, precision=precision)
    assert engine.meter.shortcuts["chunked_logits"] == len(reviews) == 4


ACTIONS = st.lists(st.sampled_from(["train", "hold", "evaluate", "step", "clip", "zero", "save", "load"]), max_size=12)


@pytest.mark.slow
@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(ACTIONS)
def test_any_order_of_calls(actions):
    def loop(fabric):
        model, optimizer = set_up(fabric)
        state, held, seen = {"model": model, "optimizer": optimizer}, [], []
        fabric.save("last.ckpt", state)
        for action, (x, _) in zip(["train", *actions, "train", "step"], batches(fabric, 15), strict=False):
            if action in ("train", "hold"):
                held.append(model(x).square().mean())
            if action in ("train", "step", "load") and held:
                fabric.backward(sum(held))
                held.clear()
            with torch.no_grad():
                seen.append(
                    {
                        "evaluate": partial(model, x),
                        "step": optimizer.step,
                        "clip": partial(fabric.clip_gradients, model, optimizer, max_norm=0.05),
                        "zero": optimizer.zero_grad,
                        "save": partial(fabric.save, "last.ckpt", state),
                        "load": partial(fabric.load, "last.ckpt", state),
                    }.get(action, list)()
                )
        return outcome(model, optimizer), seen

    check(loop, ON_DISK)
