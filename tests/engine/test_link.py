"""What crosses the link: 16-bit weights, copies that stay on the device, sums of gradients, rows of embeddings."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from lightning_offload.planning import tuning
from tests.compatibility.support import cases, on
from tests.fuzz import routes
from tests.models import WIDTH, Regressor, loader, stack
from tests.parity import Placement, added_peak, check, engine_of, keeping_copies

SGD = partial(torch.optim.SGD, lr=2**-4, momentum=0.5)
MIXED = {"precision": "bf16-mixed", "tolerance": 2e-3, "limit_val_batches": 0}
WIDE, DEPTH = 128, 12
WEIGHTS = DEPTH * WIDE**2


def layers(frozen=False):
    net = nn.Sequential(*(nn.Linear(WIDE, WIDE, bias=False) for _ in range(DEPTH))).requires_grad_(not frozen)
    return nn.Sequential(nn.LayerNorm(WIDE, bias=False), *net)


def bytes_a_step(net, placement, steps=7, **flags):
    """Return what the last step has sent up and down, for each weight."""
    seen = []

    def look(trainer, module):
        seen.append((engine_of(trainer).meter.to_device, engine_of(trainer).meter.to_host))

    data = partial(loader, batches=steps * flags.get("accumulate_grad_batches", 1), width=WIDE)
    hooks = on(on_before_optimizer_step=lambda *both: hasattr(both[0].strategy, "plan") and look(*both))
    check(partial(Regressor, net, SGD, data), placement, callbacks=lambda: [hooks], **MIXED, **flags)
    return [(now - before) / WEIGHTS for before, now in zip(*seen[-2:], strict=True)]


@pytest.mark.parametrize("where", ["device", "device_disk"])
@pytest.mark.parametrize(("frozen", "down"), [(False, 2), (True, 0)])
def test_autocast_weights_go_up_in_16_bits(where, frozen, down):
    up_and_down = bytes_a_step(partial(layers, frozen), Placement.named(where))
    assert 3 < up_and_down[0] <= 4.05 and up_and_down[1] == pytest.approx(down, abs=0.05)


@pytest.mark.parametrize("accumulate", [2, 4])
def test_copies_and_sums_on_the_device_make_accumulation_free(accumulate):
    with keeping_copies(cached=True, summed=True):
        up, down = bytes_a_step(layers, Placement.named("device"), accumulate_grad_batches=accumulate)
    assert 0 < up <= 2.05 and 0 < down <= 4.05


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("route", ["itself", "data", "numpy", "address", "rebind"])
@pytest.mark.parametrize("cached", [False, True])
def test_an_edit_is_seen_in_every_copy(frozen, route, cached):
    def edit(trainer, module):
        if trainer.global_step in (2, 4):
            with torch.no_grad():
                routes.WRITES[route](module.net[2].weight, 0.5)

    make = partial(Regressor, partial(layers, frozen), SGD, partial(loader, width=WIDE))
    with keeping_copies(cached=cached):
        check(make, Placement.named("device"), callbacks=lambda: [on(on_train_batch_start=edit)], **MIXED)


def test_an_edit_through_a_state_dict_that_is_dropped_again_is_seen():
    def edit(trainer, module):
        trainer.strategy.lightning_module_state_dict()["net.2.weight"].mul_(0.5)

    make = partial(Regressor, partial(layers, True), SGD, partial(loader, width=WIDE))
    with keeping_copies(cached=True):
        check(make, Placement.named("device"), callbacks=lambda: [on(on_train_batch_end=edit)], **MIXED)


@pytest.mark.parametrize("look", [None, "on_after_backward", "on_train_batch_end"])
def test_sums_on_the_device_are_what_grad_shows(look):
    def record(trainer, module):
        module.seen.append(module.net[1].up.weight.grad.cpu().clone())

    make = partial(Regressor, stack, SGD, partial(loader, batches=11))
    with keeping_copies(summed=True):
        trainer, _ = check(
            make,
            Placement.named("device"),
            callbacks=lambda: [on(**{look: record})] if look else [],
            accumulate_grad_batches=3,
            gradient_clip_val=0.1,
            max_epochs=2,
        )
    assert look or engine_of(trainer).meter.shortcuts["summed_gradient"]


class Lookup(nn.Module):
    def __init__(self, rows=40, width=WIDTH, tied=False, **options):
        super().__init__()
        self.table, self.body = nn.Embedding(rows, width, **options), stack(1)
        self.head = nn.Linear(width, rows, bias=False) if tied else None
        if tied:
            self.head.weight = self.table.weight

    def forward(self, x):
        indices = (8 * x[:, :5].abs()).long() % len(self.table.weight)
        y = self.body(x + self.table(indices).mean(1)[:, :WIDTH])
        return y if self.head is None else self.head(y)[:, :WIDTH] / 4


TABLES = {
    "plain": {},
    "tied": {"tied": True},
    "padding": {"padding_idx": 2},
    "by_frequency": {"scale_grad_by_freq": True},
    "many_pieces": {"rows": 300, "width": 50},
}


@pytest.mark.parametrize("flags", **cases({"one": {}, "accumulated": {"accumulate_grad_batches": 2}, "bf16": MIXED}))
@pytest.mark.parametrize("where", ["device", "device_disk"])
@pytest.mark.parametrize("table", **cases(TABLES))
def test_embeddings_are_looked_up_on_the_host(table, where, flags):
    with mock.patch.multiple(tuning, SMALL=256, TINY=64, CHUNK=16 << 10):
        make = partial(Regressor, partial(Lookup, **table), SGD)
        trainer, _ = check(make, Placement.named(where), gradient_clip_val=0.1, **flags)
    assert engine_of(trainer).meter.shortcuts["host_lookup"]


@pytest.mark.slow
def test_a_huge_table_takes_no_room_on_the_device():
    module = Regressor(partial(Lookup, 1 << 18, 64), SGD)
    with added_peak() as added:
        Placement(True, {"device_map": {"": 0, "net.table": "cpu"}}).offloaded(max_steps=3).fit(module)
    assert added[0] < module.net.table.weight.nbytes / 64
