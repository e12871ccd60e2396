"""A model whose weights are large enough for direct I/O and late updates, and its states under the stock Trainer."""

import copy
import itertools
import threading
from functools import cache, partial
from pathlib import Path

import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from tests import parity
from tests.models import Regressor, stack

WIDTH = 512  # A square float32 matrix of this width is 1 MiB.
STEPS = 5
FOLDER = "offload here"


class Large(Regressor):
    """Each batch follows from the step's number, so a run may resume anywhere."""

    def __init__(self, depth=2):
        torch.manual_seed(0)
        super().__init__(partial(stack, depth, WIDTH, hidden=WIDTH))

    def train_dataloader(self):
        return DataLoader(range(100_000))

    def loss(self, batch):
        generator = torch.Generator().manual_seed(self.global_step)
        return super().loss(torch.randn(2, 4, WIDTH, generator=generator).to(batch.device))


def offloaded(where="disk", options=(), **flags):
    placement = parity.Placement.named(where, **{"offload_folder": FOLDER, **dict(options)})
    return placement.offloaded(**_flags(flags))


def stock(**flags):
    return parity.Placement.named("disk").stock(**_flags(flags))


def _flags(flags):
    return {"max_steps": STEPS, "limit_val_batches": 0, "gradient_clip_val": 0.5, **flags}


def state(trainer, module):
    return module.state_dict(), trainer.optimizers[0].state_dict()["state"]


@cache
def history():
    """Return the stock Trainer's state after 0, 1, ... steps, and what it logs."""
    states = []

    def note(trainer, module, *args):
        states.append(copy.deepcopy(state(trainer, module)))

    trainer = stock(callbacks=[LambdaCallback(on_train_start=note, on_train_batch_end=note)])
    trainer.fit(Large())
    return states, trainer.logger.rows


def assert_whole(weights, optimizer_state):
    """Require the exact state after some number of steps, and return that number."""
    steps = int(optimizer_state[0]["step"]) if optimizer_state else 0
    parity.assert_close((weights, optimizer_state), history()[0][steps])
    return steps


def assert_whole_checkpoint(path):
    checkpoint = torch.load(path, map_location="cpu")
    return assert_whole(checkpoint["state_dict"], checkpoint["optimizer_states"][0]["state"])


def assert_losses_right(trainer):
    rows = trainer.logger.rows
    parity.assert_close(rows, history()[1][: len(rows)])


def assert_trains(trainer, **arguments):
    module = Large()
    trainer.fit(module, **arguments)
    assert assert_whole(*state(trainer, module)) == STEPS
    return module


def assert_nothing_left():
    assert not [thread.name for thread in threading.enumerate() if thread.name.startswith("offload")]
    assert not list(Path(FOLDER).glob("*"))


def on_call(number, action, function):
    """Return `function`, with `action()` run ahead of one of its calls. They count from 0."""
    calls = itertools.count()

    def wrapper(*args, **kwargs):
        if next(calls) == number:
            action()
        return function(*args, **kwargs)

    return wrapper
