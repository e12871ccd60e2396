"""What belongs to the user stays as it was, and the first error is the one that the user sees."""

import random
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests import parity
from tests.compatibility.support import on, regressor
from tests.models import Regressor, loader, stack
from tests.parity import Placement, check


def wrap(owner, name, calls):
    """Put a wrapper on the instance that notes each call's arguments, and return it."""
    inner = getattr(owner, name)

    def wrapper(*args, **kwargs):
        calls.append(args)
        return inner(*args, **kwargs)

    setattr(owner, name, wrapper)
    return wrapper


@pytest.mark.parametrize("when", ["before_fit", "on_train_start"])
def test_a_wrapper_on_save_checkpoint_gets_every_save(placement, when):
    saves, wrappers = [], []

    def install(trainer, *_):
        wrappers.append(wrap(trainer, "save_checkpoint", saves))

    callbacks = [ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)]
    callbacks += [on(on_train_start=install)] if when == "on_train_start" else []
    trainer = placement.offloaded(callbacks=callbacks, enable_checkpointing=True)
    if when == "before_fit":
        install(trainer)
    trainer.fit(regressor()())
    trainer.save_checkpoint("after.ckpt")
    assert [trainer.save_checkpoint] == wrappers
    assert [Path(path).name for path, *_ in saves] == ["step=2.ckpt", "step=4.ckpt", "after.ckpt"]
    assert all(Path(path).exists() for path, *_ in saves)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *(("strategy", name) for name in ("training_step", "validation_step", "setup_optimizers", "teardown")),
        *(("precision_plugin", name) for name in ("backward", "optimizer_step", "clip_gradients")),
    ],
)
def test_other_wrappers_are_called_and_kept(placement, owner, name):
    def run(trainer, module):
        calls = []
        wrapper = wrap(getattr(trainer, owner), name, calls)
        trainer.fit(module)
        assert calls and getattr(getattr(trainer, owner), name) is wrapper
        module.seen.append(len(calls))

    check(regressor(), placement, run=run, gradient_clip_val=0.1)


def test_a_wrapper_on_a_blocks_forward_is_called_and_kept(placement):
    def run(trainer, module):
        calls = []
        wrapper = wrap(module.net[1], "forward", calls)
        trainer.fit(module)
        assert module.net[1].forward is wrapper
        module.seen.append(len(calls))

    check(regressor(), placement, run=run)


@pytest.mark.parametrize("options", [{}, {"device_map": {"": "cpu"}}], ids=["all_fits", "offloaded"])
@pytest.mark.parametrize("callback", [False, True])
def test_the_devices_peak_statistics_are_not_reset(callback, options):
    def peaks():
        return torch.accelerator.max_memory_allocated(0), torch.accelerator.max_memory_reserved(0)

    torch.empty(64 << 20, dtype=torch.uint8, device=parity.DEVICE)
    history = [peaks()]
    hooks = on(on_train_batch_end=lambda *_: history.append(peaks()))
    Placement(True, options, callback).offloaded(callbacks=[hooks]).fit(Regressor())
    history.append(peaks())
    for series in zip(*history, strict=True):
        assert series[0] >= 64 << 20 and list(series) == sorted(series)


@pytest.mark.skipif(parity.ON_CUDA, reason="the model is smaller than CUDA's own needs")
@pytest.mark.parametrize("user", ["resets_them", "had_a_higher_peak"])
def test_the_budget_does_not_depend_on_those_statistics(user):
    module = Regressor(partial(stack, 12, 256), data=partial(loader, size=256, width=256))
    budget = 8 * sum(param.numel() for param in module.parameters())
    peaks = []

    def reset(*_):
        peaks.append(torch.accelerator.max_memory_allocated(0))
        torch.accelerator.reset_peak_memory_stats(0)

    if user == "had_a_higher_peak":
        torch.empty(10 * budget, dtype=torch.uint8, device=parity.DEVICE)
        hooks = on(on_before_backward=lambda *_: peaks.append(torch.accelerator.memory_allocated(0)))
    else:
        hooks = on(on_before_backward=reset, on_train_batch_end=reset)
    Placement(True, {"max_memory": {0: budget}}).offloaded(callbacks=[hooks]).fit(module)
    assert 0 < max(peaks) <= budget


def test_generators_and_settings_are_left_alone(placement):
    def run(trainer, module):
        random.seed(0)
        np.random.seed(0)
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGUSR1)]
        trainer.fit(module)
        module.seen += [random.random(), np.random.rand(), torch.rand(1), torch.get_num_threads()]
        assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGUSR1)]

    check(regressor(), placement, run=run)


@pytest.mark.parametrize("stage", ["fit", "validate"])
def test_the_advice_on_meta_weights_is_what_the_user_sees(placement, stage):
    with torch.device("meta"):
        module = Regressor()
    with pytest.raises(ValueError, match="is on the meta device"):
        getattr(placement.offloaded(), stage)(module)


class Mistake(Exception):
    pass


def _in_forward(module, fail):
    module.net[1].up.register_forward_hook(fail)


def _in_backward(module, fail):
    module.net[1].up.weight.register_hook(fail)


def _in_the_step(module, fail):
    module.trainer.optimizers[0].register_step_post_hook(fail)


def _between_steps(module, fail):
    fail()


@pytest.mark.parametrize("arm", [_in_forward, _in_backward, _in_the_step, _between_steps])
def test_the_users_error_is_raised_and_leaves_the_stock_model(placement, arm):
    def fail(*_):
        raise Mistake

    def run(trainer, module):
        with pytest.raises(Mistake):
            trainer.fit(module)

    hooks = on(on_train_batch_end=lambda trainer, module: trainer.global_step == 4 and arm(module, fail))
    check(regressor(data=loader), placement, run=run, callbacks=lambda: [hooks])


def test_an_error_in_teardown_does_not_hide_the_first(placement):
    def fail(trainer, module):
        # Teardown can't bring this to the host.
        module.net[1].register_buffer("unfinished", torch.empty(3, device="meta"))
        raise Mistake

    with pytest.raises(Mistake):
        placement.offloaded(callbacks=[on(on_train_batch_end=fail)]).fit(Regressor())
