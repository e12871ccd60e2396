"""Updates in pieces, against the optimizer's own step over whole tensors."""

import errno
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn, optim

from lightning_offload.compat.torch import plain_torch
from lightning_offload.optim import twin
from lightning_offload.optim.pipeline import Pipeline
from lightning_offload.optim.step import Stepper
from lightning_offload.storage.disk import OffloadFolderError
from tests import parity
from tests.faults.workload import on_call
from tests.runtime.support import PIECE, bench

# Three small tensors share the first piece with a large one, which ends in the fourth beside another.
SHAPES = [(5,), (3, 7), (64,), (3, PIECE), (10,)]
OPTIMIZERS = {
    "AdamW": partial(optim.AdamW, lr=0.1, amsgrad=True),
    "SGD": partial(optim.SGD, lr=0.1),
    "momentum": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    **{name: getattr(optim, name) for name in "Adadelta Adagrad Adamax ASGD NAdam RAdam RMSprop Rprop".split()},
}


class Twins:
    """The same parameters twice: stepped through the pipeline, and by the optimizer itself."""

    def __init__(self, made, home, make):
        torch.manual_seed(0)
        self.host, self.plain = made.host, [nn.Parameter(torch.randn(shape)) for shape in SHAPES]
        self.params = [nn.Parameter(param.detach().clone()) for param in self.plain]
        self.optimizer, self.reference = (
            make([{"params": each[:1], "lr": 0.5}, {"params": each[1:]}]) for each in (self.params, self.plain)
        )
        self.group, self.pipeline = made.group(self.params, home), Pipeline(made.host)

    def step(self, unused=()):
        self.optimizer.zero_grad()
        self.reference.zero_grad()
        for index, param in enumerate(self.plain):
            if index not in unused:
                param.grad = torch.randn(param.shape)
                with plain_torch():
                    assert self.group.gradients.give(index, param.grad.clone())
        self.reference.step()
        slots = {slot.param: slot for slot in self.group.slots}
        Stepper(self.host, self.pipeline).step(self.optimizer, slots, [self.group])

    def assert_same(self):
        def state(optimizer, params):
            return [(param.clone(), {k: v.clone() for k, v in optimizer.state[param].items()}) for param in params]

        parity.assert_close(state(self.optimizer, self.params), state(self.reference, self.plain), 1e-6)


@contextmanager
def twins(where, make=optim.AdamW):
    with bench(where.startswith("device")) as made:
        yield Twins(made, "disk" if where.endswith("disk") else "cpu", make)


@pytest.mark.parametrize("where", ["disk", "device"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_pieces_give_the_optimizers_own_result(where, name):
    """A parameter that has no gradient shares pages with others, and gets its state in a later step."""
    with twins(where, OPTIMIZERS[name]) as both:
        for unused in ([1, 4], [], [0, 3], []):
            both.step(unused)
        both.assert_same()


def test_each_piece_is_one_call_for_all_its_parameters(monkeypatch):
    calls, step = [], twin.step_twin

    def noting(optimizer, groups, *rest):
        calls.append([[param.numel() for param in group["params"]] for group in groups])
        step(optimizer, groups, *rest)

    monkeypatch.setattr(twin, "step_twin", noting)
    with twins("disk") as both:
        both.step()
    assert calls == [[[5], [21, 64, PIECE - 192]], [[PIECE]], [[PIECE]], [[192, 10]]]


@pytest.mark.parametrize("buffer_limit", [0, 1 << 20], ids=["one_at_a_time", "reading_ahead"])
def test_a_late_update_reads_each_byte_once_and_ends_when_a_weight_is_used(buffer_limit):
    with twins("disk") as both:
        meter, nbytes, both.pipeline.buffer_limit = both.host.meter, both.group.nbytes, buffer_limit
        both.step()
        assert not parity.is_late(both.params[0])  # The user's optimizer must have its state on return.
        read, written = meter.disk_read, meter.disk_written
        both.step()
        assert parity.is_late(both.params[0])
        assert meter.disk_read - read == (4 * nbytes if buffer_limit else 4 * 4 * PIECE)
        both.optimizer.param_groups[0]["lr"] = 100  # As a scheduler does.
        both.assert_same()
        assert not parity.is_late(both.params[0])
        assert meter.disk_read - read == meter.disk_written - written == 4 * nbytes


def test_an_update_is_not_late_once_an_alias_exists():
    with twins("disk") as both:
        both.step()
        alias = both.params[3].data
        both.step()
        assert not parity.is_late(both.params[3])
        parity.assert_close(alias, both.plain[3].data, 1e-6)


def _raise(error):
    raise error


@pytest.mark.parametrize("where", ["disk", "device_disk"])
@pytest.mark.parametrize("part", ["arithmetic", "transfer"])
def test_after_a_failure_in_mid_update_nobody_gets_the_torn_weights(monkeypatch, where, part):
    with twins(where) as both:
        both.step()
        if part == "arithmetic":
            kind, fail = MemoryError, partial(_raise, MemoryError("halfway"))
            monkeypatch.setattr(twin, "step_twin", on_call(2, fail, twin.step_twin))
        else:
            kind, fail = OffloadFolderError, partial(_raise, OSError(errno.EIO, "halfway"))
            weights = both.group.weights.extent.region  # Each piece is read and then written.
            monkeypatch.setattr(weights, "transfer", on_call(3, fail, weights.transfer))
        with pytest.raises(kind, match="halfway"):
            both.step()
            both.pipeline.finish_all()
        assert isinstance(both.host.failure, kind)
        for use in (both.params[0].sum, both.step):
            with pytest.raises(kind, match="halfway"):
                use()
