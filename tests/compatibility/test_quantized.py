"""Adapters on the quantized bases of torchao and bitsandbytes."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_offload.runtime import quantized
from tests import parity
from tests.compatibility.quantized import FORMATS, TORCHAO, WIDTH, Adapted, Tuned, frozen_linear
from tests.compatibility.support import on
from tests.parity import Placement, assert_close, check, engine_of

pytestmark = pytest.mark.slow
ONE_OF_EACH_KIND = ["int8", "nf4", "bnb-4bit-nested", "bnb-int8"]


@pytest.fixture(autouse=True)
def uncompiled():
    """bitsandbytes would compile its kernels for the simulator, which takes a minute."""
    with torch.compiler.set_stance("force_eager"):
        yield


def base_bytes(module):
    return sum(
        part.nbytes for each in module.parameters() if not each.requires_grad for part in quantized.parts_or_whole(each)
    )


@pytest.mark.parametrize("name", FORMATS)
def test_parity(name, placement):
    trainer, _ = check(partial(Tuned, name), placement, limit_val_batches=1)
    assert engine_of(trainer).meter.shortcuts["unpacked_weight"] or (name not in TORCHAO and not placement.accelerated)


@pytest.mark.parametrize("name", FORMATS)
def test_the_base_is_prefetched_and_crosses_the_link_packed(name):
    make, sizes = partial(Tuned, name, depth=6, batches=2), []
    callbacks = [on(on_train_start=lambda _, module: sizes.append(base_bytes(module)))]
    homes = {"": "cpu"} | {f"net.{index}.adapter": 0 for index in range(6)}
    trainer = Placement(True, {"device_map": homes}).offloaded(callbacks=callbacks, limit_val_batches=0)
    trainer.fit(make())
    meter = engine_of(trainer).meter
    assert sizes[0] < 12 * WIDTH**2 * (0.62 if "4" in name else 1.1) + 12 * 2048
    assert 2 * sizes[0] < meter.to_device < 2 * 2 * 1.1 * sizes[0]  # Two steps, with two passes each.
    assert meter.shortcuts["prefetch"] > 12
    assert meter.to_host == 0


@pytest.mark.parametrize("name", FORMATS)
def test_backward_keeps_none_of_the_base_on_the_device(name):
    peaks = []
    for depth in (4, 10):
        parity.reset_devices()
        module = Tuned(name, depth=depth, batches=1)
        Placement.named("device", activations="keep").offloaded(limit_val_batches=0).fit(module)
        peaks.append(parity.device_peak(0))
    assert peaks[1] - peaks[0] < 0.9 * base_bytes(module.net[:6])  # The activations are some of that.


class Checkpointed(Adapted):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Reentrant(Adapted):
    def forward(self, x):
        return checkpoint(super().forward, x.requires_grad_() if x.is_leaf else x, use_reentrant=True)


class Twice(Adapted):
    def forward(self, x):
        with torch.no_grad():
            reference = self.first(x)
        return super().forward(super().forward(x)) - reference


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(
    accelerated=st.booleans(),
    block=st.sampled_from([Adapted, Checkpointed, Reentrant, Twice]),
    homes=st.lists(st.sampled_from([0, "cpu", "disk"]), min_size=2, max_size=2),
    activations=st.sampled_from(["auto", "recompute", "offload"]),
    precision=st.sampled_from(["32-true", "bf16-mixed"]),
    accumulate=st.integers(1, 2),
)
def test_any_placement_and_policy(name, accelerated, block, homes, activations, precision, accumulate):
    homes = ["cpu" if home == 0 and not accelerated else home for home in homes]
    device_map = {"": "disk", "net.0": homes[0], "net.2.second": homes[1]}
    placement = Placement(accelerated, {"device_map": device_map, "activations": activations})
    flags = {"precision": precision, "accumulate_grad_batches": accumulate, "limit_val_batches": 0}
    check(partial(Tuned, name, block, batches=4), placement, **flags)


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
@pytest.mark.parametrize("accelerated", [False, True])
def test_a_base_that_fits(name, accelerated):
    check(partial(Tuned, name, batches=5), Placement(accelerated), offloads=False, limit_val_batches=0)


@pytest.mark.parametrize("home", [0, "cpu"])
def test_a_replay_reads_the_base_again_and_keeps_no_copy(home):
    placement = Placement(True, {"device_map": {"": home}, "activations": "recompute"})
    trainer, _ = check(partial(Tuned, "int8"), placement, offloads=False, limit_val_batches=0)
    engine = engine_of(trainer)
    assert engine.meter.shortcuts["replay"]
    assert home == 0 or engine._executor.activations.recorder.snapshots.peak[0] < WIDTH**2


@pytest.mark.parametrize("name", ["int8", "float8"])
@pytest.mark.parametrize("where", ["disk", "device"])
def test_a_base_that_is_edited_before_backward(name, where):
    """Autograd has saved the unpacked weight, so it doesn't see the edit."""

    def edit(trainer, module):
        module.net[1].first.weight.qdata.data.zero_()

    check(partial(Tuned, name), Placement.named(where), callbacks=lambda: [on(on_before_backward=edit)])


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
@pytest.mark.parametrize("where", ["disk", "device"])
def test_resuming_from_the_adapters(name, where):
    def run(trainer, module):
        first = Placement.named(where).offloaded(limit_val_batches=0)
        torch.manual_seed(0)
        first.fit(Tuned(name))
        first.save_checkpoint("adapters.ckpt")
        trainer.fit(module, ckpt_path="adapters.ckpt")

    _, resumed = check(partial(Tuned, name), Placement.named(where), run=run, max_epochs=2, limit_val_batches=0)
    torch.manual_seed(0)
    Placement.named(where).stock(max_epochs=2, limit_val_batches=0).fit(uninterrupted := Tuned(name))
    assert_close(resumed.state_dict(), uninterrupted.state_dict())


class Whole(Tuned):
    strict_loading, state_dict = True, nn.Module.state_dict


@pytest.mark.parametrize("name", TORCHAO)
@pytest.mark.parametrize("where", ["disk", "device"])
def test_resuming_with_a_base_of_torchao(name, where):
    placement, flags = Placement.named(where), {"limit_val_batches": 0}
    torch.manual_seed(0)
    placement.stock(max_epochs=2, **flags).fit(uninterrupted := Whole(name))
    torch.manual_seed(0)
    first = placement.offloaded(**flags)
    first.fit(Whole(name))
    first.save_checkpoint("whole.ckpt")
    # The stock Trainer can't open a checkpoint with wrappers, even its own.
    placement.offloaded(max_epochs=2, **flags).fit(resumed := Whole(name), ckpt_path="whole.ckpt")
    assert_close(resumed.net[2].adapter.state_dict(), uninterrupted.net[2].adapter.state_dict())
    Whole(name).load_state_dict(torch.load("whole.ckpt")["state_dict"])


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("where", ["disk", "device"])
def test_the_model_stays_ordinary(name, where):
    """It can be copied during the run, and both work on the CPU afterwards."""
    copies, x = [], torch.ones(2, WIDTH)
    callbacks = [on(on_train_end=lambda _, module: copies.append(copy.deepcopy(module.net[0])))]
    torch.manual_seed(0)
    Placement.named(where).offloaded(callbacks=callbacks, limit_val_batches=0).fit(module := Tuned(name, depth=2))
    torch.manual_seed(0)
    expected = frozen_linear(name).to("cpu")
    for layer in (module.net[0].first, copies[0].first):
        assert type(layer.weight) is type(expected.weight)
        assert not {"forward", "weight"} & vars(layer).keys()
        assert_close(layer(x), expected(x), 1e-2)
