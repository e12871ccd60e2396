"""Signals and exceptions at awkward moments leave a whole number of steps, and the original error."""

import itertools
import os
import random
import signal
import sys
from contextlib import contextmanager, suppress
from functools import partial
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

import lightning_offload
from lightning_offload.optim import pipeline
from lightning_offload.storage.disk import Disk
from tests import parity, sim
from tests.faults import children, workload

PLACES = ["disk", "device_disk", "disk-callback"]
IN_THE_ENGINE = ["first_update", "late_update", "write"]


@contextmanager
def at(moment, module, action):
    """Run `action` once, in the run's third step or in an update before it."""
    once = workload.on_call(2, action, lambda *args: None)
    if moment == "forward":
        module.net[0].register_forward_hook(once)
    if moment == "backward":
        module.net[0].register_forward_hook(lambda block, args, output: output.register_hook(once) and None)
    owner, name, applies = {
        "first_update": (pipeline, "step_piece", lambda piece, space: True),
        "late_update": (pipeline, "step_piece", lambda piece, space: piece.update.is_late),
        "write": (Disk, "write", lambda *args: module.global_step == 2),
    }.get(moment, (Disk, "write", lambda *args: False))
    original, second = getattr(owner, name), workload.on_call(1, action, lambda: None)

    def replacement(*args):
        if applies(*args):
            second()
        return original(*args)

    with mock.patch.object(owner, name, replacement):
        yield


def assert_resumes(path, build=workload.offloaded):
    """Require a whole step that agrees with the checkpoint's counter and leads to the uninterrupted run's end."""
    steps = workload.assert_whole_checkpoint(path)
    assert steps == torch.load(path)["global_step"]
    workload.assert_trains(build(), ckpt_path=path)
    return steps


def _fail():
    raise ZeroDivisionError("the user's own")


def _exhaust_ram():
    torch.empty(1 << 60, dtype=torch.uint8)


FAULTS = {
    "ctrl_c": (partial(signal.raise_signal, signal.SIGINT), SystemExit, "1"),
    "sigterm": (partial(signal.raise_signal, signal.SIGTERM), SIGTERMException, None),
    "exception": (_fail, ZeroDivisionError, "the user's own"),
    "out_of_ram": (_exhaust_ram, RuntimeError, "allocate"),
}


def _interrupt(where, fault, moment):
    action, kind, words = FAULTS[fault]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    module = workload.Large()
    trainer = workload.offloaded(where, callbacks=[OnExceptionCheckpoint(".", "rescue")], enable_checkpointing=True)
    with at(moment, module, action), pytest.raises(kind, match=words):
        trainer.fit(module)
    steps = workload.assert_whole(*workload.state(trainer, module))
    assert 0 < steps < workload.STEPS
    assert assert_resumes("rescue.ckpt") == steps
    assert all(type(param) is torch.nn.Parameter for param in module.parameters())
    workload.assert_nothing_left()


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("moment", ["forward", "backward"])
@pytest.mark.parametrize("fault", FAULTS)
def test_in_the_models_code(where, fault, moment):
    children.run(_interrupt, where, fault, moment)


@pytest.mark.parametrize("moment", IN_THE_ENGINE)
@pytest.mark.parametrize("fault", ["ctrl_c", "sigterm"])
def test_signal_in_the_engines_code(fault, moment):
    children.run(_interrupt, "disk", fault, moment)


def _exhaust_device():
    def shrink(trainer, *args):
        if trainer.global_step == 2:
            sim.set_capacity(0, torch.accelerator.memory_allocated(0))

    module = workload.Large()
    trainer = workload.offloaded("device_disk", callbacks=[LambdaCallback(on_train_batch_start=shrink)])
    with pytest.raises(torch.OutOfMemoryError):
        trainer.fit(module)
    assert workload.assert_whole(*workload.state(trainer, module)) == 2
    workload.assert_nothing_left()


@pytest.mark.skipif(parity.ON_CUDA, reason="sets the simulator's capacity")
def test_device_runs_out_of_memory():
    children.run(_exhaust_device)


def _save_from_handler(where, moment):
    module, trainer = workload.Large(), workload.offloaded(where)
    signal.signal(signal.SIGUSR1, lambda *args: trainer.save_checkpoint("requeue.ckpt"))
    with at(moment, module, partial(signal.raise_signal, signal.SIGUSR1)):
        trainer.fit(module)
    assert workload.assert_whole(*workload.state(trainer, module)) == workload.STEPS
    steps = assert_resumes("requeue.ckpt", partial(workload.offloaded, where))
    assert moment not in ("forward", "backward") or steps == 2


@pytest.mark.parametrize("where", ["disk", "device_disk"])
@pytest.mark.parametrize("moment", ["forward", "backward", *IN_THE_ENGINE])
def test_checkpoint_from_a_signal_handler(where, moment):
    children.run(_save_from_handler, where, moment)


PACKAGE = os.path.dirname(lightning_offload.__file__)
# From which hook on calls count, and in which folders. Where all fits, the update is torch's own.
STRETCHES = {
    "steps": ("on_train_batch_start", (PACKAGE,)),
    "updates": ("on_before_optimizer_step", (PACKAGE, os.path.dirname(torch.optim.__file__))),
    "teardown": ("on_train_end", (PACKAGE,)),
}


def _fit_with(action, call, stretch, trainer, module):
    """Run `action` at a call within a stretch of the run, which begins in the third step. Return the count of calls."""
    calls, (hook, folders) = itertools.count(), STRETCHES[stretch]

    def profile(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(folders) and next(calls) == call:
            action()

    def start(*args):
        sys.setprofile(profile if module.global_step in (2, 3, workload.STEPS) else None)

    if stretch == "updates":
        module.on_train_batch_start = module.on_train_epoch_end = lambda *args: sys.setprofile(None)
    else:
        module.on_train_epoch_end = lambda: sys.setprofile(None)
    setattr(module, hook, start)
    try:
        trainer.fit(module)
    finally:
        sys.setprofile(None)
    return next(calls)


def _signal_anywhere(saves, where, stretch):
    def build():
        options = {"device_map": "auto"} if where == "fits" else {}
        flags = {"callbacks": [OnExceptionCheckpoint(".", "rescue")], "enable_checkpointing": True}
        return workload.offloaded("disk" if where == "fits" else where, options, **flags)

    total = _fit_with(None, None, stretch, trainer := build(), workload.Large())
    assert parity.engine_of(trainer).plan.offloads == (where != "fits")
    first_calls = [1, 4] if stretch == "teardown" else []  # Signals are not held back yet.
    for call in first_calls + random.Random(0).sample(range(int(0.9 * total)), 3):
        module, trainer = workload.Large(), build()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGUSR1, lambda *args, trainer=trainer: trainer.save_checkpoint("requeue.ckpt"))
        action = partial(signal.raise_signal, signal.SIGUSR1 if saves else signal.SIGINT)
        swallowed = []  # Python drops an exception that is raised in a finalizer, also Ctrl-C's.
        with suppress(SystemExit), mock.patch.object(sys, "unraisablehook", swallowed.append):
            _fit_with(action, call, stretch, trainer, module)
        assert trainer.interrupted == (not saves and not swallowed), call
        steps = workload.assert_whole(*workload.state(trainer, module))
        assert steps == trainer.global_step and (trainer.interrupted or steps == workload.STEPS), call
        assert all(type(param) is torch.nn.Parameter for param in module.parameters()), call
        assert not torch.overrides._get_current_function_mode_stack(), call
        workload.assert_nothing_left()
        if saves or trainer.interrupted:
            saved = assert_resumes(path := "requeue.ckpt" if saves else "rescue.ckpt")
            assert saved == steps or saves, call
            os.unlink(path)


@pytest.mark.parametrize("saves", [False, True], ids=["ctrl_c", "requeue"])
@pytest.mark.parametrize(
    ("where", "stretch"),
    [
        *itertools.product(["disk", "device"], STRETCHES),
        ("disk-callback", "updates"),
        ("disk-callback", "teardown"),
        ("fits", "updates"),
        ("fits", "teardown"),
    ],
)
def test_signal_at_random_calls(saves, where, stretch):
    children.run(_signal_anywhere, saves, where, stretch)
