"""Model-sized memory that the user's hooks or optimizers make is under the budget."""

import copy
import warnings
from contextlib import contextmanager
from functools import partial

import lightning as L
import psutil
import pytest
import torch

from lightning_offload.integrations.trainer.hooks import around_hooks
from lightning_offload.storage.gauge import HostGauge, peak_of_process
from lightning_offload.storage.host import Host, home_of
from lightning_offload.storage.spill import SpillInHooks
from tests.faults import children
from tests.models import Regressor, loader, stack
from tests.parity import QUIET, Placement, engine_of

MIB = 1 << 20
# The weights are 256 MiB.
big = partial(stack, 16, 1024, hidden=2048)
data = partial(loader, batches=3, width=1024)


def test_the_users_hooks_are_surrounded_and_the_step_is_not():
    depth, inside = [], {}

    @contextmanager
    def context():
        depth.append(None)
        yield
        depth.pop()

    def note(name):
        return lambda self, first=None, *_: (inside.update({name: bool(depth)}), first)[1]

    hooks = ("on_train_epoch_start", "on_before_optimizer_step", "on_after_batch_transfer")
    module = type("Noting", (Regressor,), {name: note(name) for name in hooks})()
    module.net.register_forward_hook(lambda *_: inside.update(step=bool(depth)))
    callback = type("Noting", (L.Callback,), {"on_train_batch_end": note("callback")})()
    trainer = L.Trainer(accelerator="cpu", max_steps=1, limit_val_batches=0, callbacks=[callback], **QUIET)
    with around_hooks(trainer, context):
        trainer.fit(module)
    assert inside == dict(zip(hooks, (True, True, False), strict=True), callback=True, step=False)
    assert "profile" not in vars(trainer.profiler)


def test_copies_that_stay_do_not_send_later_temporaries_to_the_disk(tmp_path):
    host, weight = Host(tmp_path), torch.rand(MIB // 4)
    with SpillInHooks(host, HostGauge(1 << 60), lambda: 25 * MIB, lambda device, nbytes: None) as mode:
        copies = [weight.clone() for _ in range(4)]
        assert [home_of(each + 1) for each in 5 * copies] == 20 * ["cpu"]
        results = [weight + 1 for _ in range(12)]
    host.close()
    assert [home_of(each) for each in copies] == 2 * ["cpu"] + 2 * ["disk"]
    assert [home_of(each) for each in results] == 10 * ["cpu"] + 2 * ["disk"]
    assert all(torch.equal(each, weight) for each in copies) and mode.live("cpu") == 12 * MIB
    del results
    assert mode.live("cpu") == 2 * MIB


class Copying(Regressor):
    """It is built in `setup`, and copies itself in a hook between batches, one inside a step and one of validation."""

    def __init__(self):
        super().__init__(lambda: None, partial(torch.optim.SGD, lr=0.1), data)
        self.copies = []

    def setup(self, stage):
        self.net = big()

    def on_train_batch_end(self, outputs, batch, index):
        if index == 1:
            self.copies.append(copy.deepcopy(self.net).state_dict())

    def on_before_optimizer_step(self, optimizer):
        if self.global_step == 2:
            self.copies.append([param.grad * 2 for param in self.parameters()])

    def on_validation_start(self):
        self.copies.append({name: each.clone() for name, each in self.net.state_dict().items()})


class ScheduleFree(Regressor):
    def __init__(self):
        super().__init__(lambda: None, self.make, data)

    def configure_model(self):
        self.net = big()

    def make(self, params):
        import schedulefree

        optimizer = schedulefree.AdamWScheduleFree(params)
        optimizer.train()
        return optimizer


class Tagged(torch.nn.Parameter):
    pass


class Subclassed(ScheduleFree):
    def configure_model(self):
        self.net = big()
        for param in self.parameters():
            param.__class__ = Tagged

    def make(self, params):
        return torch.optim.SGD(params, lr=0.1, momentum=0.9)


def _within_the_budget(make):
    torch.optim.AdamW([torch.zeros(1)])  # Imports the compiler.
    budget = psutil.Process().memory_info().rss + 300 * MIB
    trainer, module = Placement(False, {"max_memory": {"cpu": budget}}).offloaded(), make()
    trainer.fit(module)
    assert peak_of_process() <= budget and engine_of(trainer).meter.disk_read > 256 * MIB
    if make is Copying:
        assert len(module.copies) == 3
        assert all(torch.equal(module.copies[2][name], each) for name, each in module.net.state_dict().items())


@pytest.mark.parametrize("make", [Copying, ScheduleFree, Subclassed])
def test_the_budget_holds(make):
    if make is ScheduleFree:
        pytest.importorskip("schedulefree")
    children.run(_within_the_budget, make)


def _build_early():
    torch.optim.AdamW([torch.zeros(1)])
    budget = psutil.Process().memory_info().rss + 240 * MIB
    module = Regressor(big, data=data)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            Placement(False, {"max_memory": {"cpu": budget}}).offloaded().validate(module, verbose=False)
    assert sum("before the Trainer had the model" in str(each.message) for each in caught) == 1


def test_a_model_that_was_built_over_the_budget_is_told_once():
    children.run(_build_early)
