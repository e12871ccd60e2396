"""A forked child reads right values, keeps its writes to itself, and neither waits for its parent nor disturbs it."""

import gc
import multiprocessing
from contextlib import contextmanager
from functools import partial

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.compatibility.support import cases, on, regressor, snapshot
from tests.models import WIDTH, Regressor, loader, stack
from tests.parity import Placement, assert_close, check

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

FORK = multiprocessing.get_context("fork")
PATIENCE = 30  # Seconds after which a child counts as hung.
# Under the stock Trainer a child can't use what lies on an accelerator, so only the CPU has a reference.
ON_THE_CPU = pytest.mark.parametrize("where", ["disk", "disk-callback"])
SIX_BATCHES = regressor(partial(stack, 2, hidden=2000), data=loader)


@contextmanager
def forked(function):
    """Fork now, and yield a function that has the child call `function` and returns the result."""
    ours, theirs = FORK.Pipe()

    def serve():
        while theirs.recv():
            result = function()
            theirs.send(result.tolist() if isinstance(result, torch.Tensor) else result)

    def ask():
        ours.send(True)
        assert ours.poll(PATIENCE), "the child hangs"
        return ours.recv()

    child = FORK.Process(target=serve)
    child.start()
    theirs.close()
    try:
        yield ask
        ours.send(False)
        child.join(PATIENCE)
        assert child.exitcode == 0
    finally:
        child.kill()
        child.join()


def in_child(function, *args):
    with forked(partial(function, *args)) as ask:
        return ask()


def weight(module):
    return module.net[1].up.weight


def moment(module):
    return module.trainer.optimizers[0].state[weight(module)]["exp_avg"]


def checkpoint_of_the_child(module):
    torch.save(module.state_dict(), "child.pt")
    return torch.load("child.pt")["net.1.up.weight"]


def drop_the_model(module):
    for param in module.parameters():
        param.data, param.grad = torch.empty(0), None
    module.trainer.optimizers[0].state.clear()
    gc.collect()


READERS = {
    "weight": weight,
    "gradient": lambda module: weight(module).grad,
    "moment": moment,
    "forward": lambda module: module(torch.ones(2, WIDTH)),
    "saved": checkpoint_of_the_child,
}
WRITERS = {
    "weight": lambda module: weight(module).data.fill_(7).mean(),
    "gradient": lambda module: weight(module).grad.fill_(7).mean(),
    "moment": lambda module: moment(module).fill_(7).mean(),
    "drop_the_model": drop_the_model,
}


@ON_THE_CPU
@pytest.mark.parametrize("read", **cases(READERS))
def test_a_child_forked_right_after_a_step_sees_that_step(where, read):
    hook = on(on_train_batch_end=lambda _, module: module.seen.append(torch.tensor(in_child(read, module))))
    check(SIX_BATCHES, Placement.named(where), callbacks=lambda: [hook])


@ON_THE_CPU
@pytest.mark.parametrize("hook", ["on_after_backward", "on_train_batch_end"])
@pytest.mark.parametrize("write", **cases(WRITERS))
def test_what_a_child_writes_stays_its_own(where, write, hook):
    def fork(trainer, module):
        if trainer.global_step in (2, 5):
            module.seen.append(in_child(write, module))

    check(SIX_BATCHES, Placement.named(where), callbacks=lambda: [on(**{hook: fork})])


@pytest.mark.parametrize("where", ["device", "device_disk"])
def test_a_child_can_read_and_write_weights_that_an_accelerator_has_offloaded(where):
    def fork(trainer, module):
        on_host = weight(module).is_cpu
        module.seen.append(torch.tensor(in_child(weight, module)) if on_host else snapshot(weight(module)))
        if on_host:
            in_child(WRITERS["weight"], module)

    check(SIX_BATCHES, Placement.named(where), callbacks=lambda: [on(on_train_batch_end=fork)])


@ON_THE_CPU
def test_a_child_can_step_its_copy(where):
    """It uses the parent's gradients, since torch refuses backward in the child of a process with an accelerator."""

    def step(module):
        module.trainer.optimizers[0].step()
        return weight(module)

    def fork(trainer, module):
        if trainer.global_step == 5:
            module.seen.append(torch.tensor(in_child(step, module)))

    check(SIX_BATCHES, Placement.named(where), callbacks=lambda: [on(on_train_batch_end=fork)])


def _replace(module, placement):
    weight(module).data = torch.ones_like(weight(module))


def _drop(module, placement):
    drop_the_model(module)


def _fit_in_ram(module, placement):
    Placement(False, {"device_map": {"": "cpu"}}, placement.callback).offloaded().fit(module)


def _fit_on_disk_again(module, placement):
    placement.offloaded().fit(module)


@ON_THE_CPU
@pytest.mark.parametrize("move", [_replace, _fit_in_ram, _fit_on_disk_again, _drop])
def test_a_child_keeps_a_frozen_weight_that_its_parent_moves_or_frees(where, move):
    placement, module = Placement.named(where), SIX_BATCHES()
    expected = weight(module).requires_grad_(False).tolist()
    placement.offloaded().fit(module)
    with forked(partial(weight, module)) as ask:
        move(module, placement)
        gc.collect()
        placement.offloaded().fit(SIX_BATCHES())  # It may be given the space that has come free.
        assert ask() == expected


@ON_THE_CPU
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_look_up_a_frozen_table_while_the_plan_changes(where, persistent):
    class LookingUp(Regressor):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(4096, 2 * WIDTH).requires_grad_(False)

        def train_dataloader(self):
            batches = [list(range(start, start + size)) for start, size in enumerate([2, 2, 2, 8, 8, 32, 32])]
            options = {"num_workers": 1, "prefetch_factor": 1, "multiprocessing_context": FORK}
            return DataLoader(batches, None, collate_fn=self.look_up, persistent_workers=persistent, **options)

        def look_up(self, rows):
            return self.table.weight[rows].chunk(2, 1)

        def on_train_batch_start(self, batch, index):
            self.net[0].requires_grad_(index != 4)

    check(LookingUp, Placement.named(where), max_epochs=2)


class EditedInPlace:
    def __init__(self):
        self.rows = torch.randn(8, 1 << 14)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index].mul_(2)
        return row[:WIDTH].clone(), row[-WIDTH:].clone()


@ON_THE_CPU
def test_a_worker_edits_its_own_copy_of_a_data_set_from_setup(where):
    class Preparing(Regressor):
        def setup(self, stage):
            # With this much in RAM, a tensor that a setup hook makes next is sent to disk.
            filler = [torch.ones(1 << 18) for _ in range(260)]
            self.samples = EditedInPlace()
            self.original = self.samples.rows.tolist()
            del filler

        def train_dataloader(self):
            return DataLoader(self.samples, 4, num_workers=1, multiprocessing_context=FORK)

    def run(trainer, module):
        trainer.fit(module)
        assert_close(module.samples.rows, torch.tensor(module.original), tolerance=0)

    gc.collect()
    budget = psutil.Process().memory_info().rss + (450 << 20)
    check(Preparing, Placement.named(where, max_memory={"cpu": budget}), run=run, max_epochs=2)
