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
from lightning_offload.engine import guards, twins
from lightning_offload.storage.disk import Disk
from tests import parity, sim
from tests.faults import children, workload

PLACES = ["disk", "device_disk", "disk-callback"]


@contextmanager
def at(moment, module, action):
    """Run `action` once, in the run's third step or in an update before it."""
    once = workload.on_call(2, action, lambda *args: None)
    if moment == "forward":
        module.net[0].register_forward_hook(once)
    if moment == "backward":
        module.net[0].register_forward_hook(lambda block, args, output: output.register_hook(once) and None)
    # A step has 15 pieces: the first step's are computed at once, and the second's behind the next forward.
    piece = {"first_update": 7, "late_update": 22}.get(moment)
    with (
        mock.patch.object(twins, "step_piece", workload.on_call(piece, action, twins.step_piece)),
        mock.patch.object(Disk, "write", workload.on_call(80 if moment == "write" else None, action, Disk.write)),
    ):
        yield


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
    assert workload.assert_whole_checkpoint("rescue.ckpt") == steps
    assert all(type(param) is torch.nn.Parameter for param in module.parameters())
    workload.assert_nothing_left()


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("moment", ["forward", "backward"])
@pytest.mark.parametrize("fault", FAULTS)
def test_in_the_models_code(where, fault, moment):
    children.run(_interrupt, where, fault, moment)


@pytest.mark.parametrize("moment", ["first_update", "late_update", "write"])
@pytest.mark.parametrize("fault", ["ctrl_c", "sigterm"])
def test_signal_in_the_engines_code(fault, moment):
    children.run(_interrupt, "disk", fault, moment)


def _exhaust_device():
    def shrink(trainer, *args):
        if trainer.global_step == 2:
            sim.set_capacity(0, 1 << 20)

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
    module, trainer, late = workload.Large(), workload.offloaded(where), []

    def requeue(number, frame):
        late.append(any(map(guards.is_late, module.parameters())))
        trainer.save_checkpoint("requeue.ckpt")

    signal.signal(signal.SIGUSR1, requeue)
    with at(moment, module, partial(signal.raise_signal, signal.SIGUSR1)):
        trainer.fit(module)
    assert workload.assert_whole(*workload.state(trainer, module)) == workload.STEPS
    steps = workload.assert_whole_checkpoint("requeue.ckpt")
    if moment in ("forward", "backward"):
        assert steps == torch.load("requeue.ckpt")["global_step"] == 2
        workload.assert_trains(workload.offloaded(where), ckpt_path="requeue.ckpt")
    assert moment != "late_update" or late == [True]


@pytest.mark.parametrize("where", ["disk", "device_disk"])
@pytest.mark.parametrize("moment", ["forward", "backward", "first_update", "late_update", "write"])
def test_checkpoint_from_a_signal_handler(where, moment):
    children.run(_save_from_handler, where, moment)


def _fit_with(action, call, trainer, module):
    """Run `action` as the engine makes that call, counted from the third step's start. Return the count of calls."""
    calls, package = itertools.count(), os.path.dirname(lightning_offload.__file__)

    def profile(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(package) and next(calls) == call:
            action()

    module.on_train_batch_start = lambda *args: sys.setprofile(profile if module.global_step in (2, 3) else None)
    try:
        trainer.fit(module)
    finally:
        sys.setprofile(None)
    return next(calls)


def _signal_anywhere(saves):
    total = _fit_with(None, None, workload.offloaded(), workload.Large())
    for call in random.Random(0).sample(range(int(0.8 * total)), 10):
        module, trainer = workload.Large(), workload.offloaded()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGUSR1, lambda *args, trainer=trainer: trainer.save_checkpoint("requeue.ckpt"))
        action = partial(signal.raise_signal, signal.SIGUSR1 if saves else signal.SIGINT)
        swallowed = []  # Python drops an exception that is raised in a finalizer, also Ctrl-C's.
        with suppress(SystemExit), mock.patch.object(sys, "unraisablehook", swallowed.append):
            _fit_with(action, call, trainer, module)
        assert trainer.interrupted == (not saves and not swallowed)
        steps = workload.assert_whole(*workload.state(trainer, module))
        if saves:
            assert workload.assert_whole_checkpoint("requeue.ckpt") < steps == workload.STEPS
            os.unlink("requeue.ckpt")
        workload.assert_nothing_left()
        assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize("saves", [False, True], ids=["ctrl_c", "requeue"])
def test_signal_at_random_calls_of_the_engine(saves):
    children.run(_signal_anywhere, saves)
