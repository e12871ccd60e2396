"""The order of copies and kernels, as the simulated accelerator records it."""

from contextlib import ExitStack
from functools import partial

import lightning as L
import pytest
from lightning_offload.storage.link import Link, Transfer

from tests import parity, sim
from tests.models import Regressor, loader, stack
from tests.parity import Placement, check

pytestmark = pytest.mark.skipif(parity.ON_CUDA, reason="needs the simulator's record and its strictness")

DEPTH = 6


class Tracer(L.Callback):
    """Records the sixth step, which comes after the engine has settled on a plan."""

    def __init__(self):
        self._stack = ExitStack()

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 5:
            self.events = self._stack.enter_context(sim.trace())
        if index == 6:
            self._stack.close()


def steady_step(module, **flags):
    tracer = Tracer()
    Placement.named("device").offloaded(callbacks=[tracer], gradient_clip_val=1.0, **flags).fit(module)
    return tracer.events


def make():
    return Regressor(partial(stack, DEPTH), data=partial(loader, batches=8))


def side_copies(events, direction):
    return [event for event in events if event.kind == "copy" and event.name == direction and event.stream]


def weight_bytes(module):
    return sum(param.nbytes for param in module.parameters())


@pytest.mark.parametrize(
    ("owner", "wait", "nothing"),
    [
        (Link, "arrive", lambda self, transfer: transfer.target),
        (Link, "_after_compute", lambda self, stream: None),
        (Transfer, "wait", lambda self: None),
    ],
    ids=["kernels_for_uploads", "copies_for_kernels", "host_for_downloads"],
)
def test_removing_a_wait_is_noticed(monkeypatch, owner, wait, nothing):
    monkeypatch.setattr(owner, wait, nothing)
    with pytest.raises((RuntimeError, AssertionError), match="Missing wait|not close"):
        check(make, Placement.named("device"))


def test_weights_go_up_at_most_twice_and_gradients_come_down_once():
    module = make()
    events = steady_step(module)
    up, down = (sum(copy.nbytes for copy in side_copies(events, direction)) for direction in ("h2d", "d2h"))
    assert weight_bytes(module) < up <= 2.2 * weight_bytes(module)
    assert down == weight_bytes(module)


def test_autocast_gradients_come_down_in_16_bits():
    module = make()
    down = sum(copy.nbytes for copy in side_copies(steady_step(module, precision="bf16-mixed"), "d2h"))
    matrices = sum(param.nbytes for param in module.parameters() if param.dim() == 2)
    assert down == weight_bytes(module) - matrices // 2


def test_frozen_weights_never_come_down():
    module = make()
    module.net[1:].requires_grad_(False)
    assert sum(copy.nbytes for copy in side_copies(steady_step(module), "d2h")) == weight_bytes(module.net[0])


def test_the_next_block_is_on_its_way_before_this_one_computes():
    module, uploaded, blocks_run = make(), 0, 0
    for event in steady_step(module):
        uploaded += event.nbytes if side_copies([event], "h2d") else 0
        if event.kind == "kernel" and event.name == "native_layer_norm":
            blocks_run += 1
            assert uploaded >= weight_bytes(module.net[: blocks_run + 1])
    assert blocks_run == DEPTH


def test_gradients_leave_while_backward_goes_on_and_nothing_waits_for_the_whole_device():
    events = steady_step(make())
    names = [event.name for event in events]
    first_download = events.index(side_copies(events, "d2h")[0])
    assert names[first_download:].count("native_layer_norm_backward") == DEPTH
    assert not any(copy.blocking for direction in ("h2d", "d2h") for copy in side_copies(events, direction))
    assert not [event for event in events if event.kind == "sync" and event.name == "device"]
