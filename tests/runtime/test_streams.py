"""The order of copies and kernels, as the simulated accelerator records it."""

from contextlib import ExitStack
from functools import partial

import lightning as L
import pytest

from tests import parity, sim
from tests.models import Regressor, loader, stack
from tests.parity import Placement

pytestmark = pytest.mark.skipif(parity.ON_CUDA, reason="needs the simulator's record and its strictness")

DEPTH = 6


class Tracer(L.Callback):
    """Records the sixth step, which comes after the engine has settled on a plan."""

    def __init__(self):
        self._stack = ExitStack()

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 5:
            for param in module.parameters():
                param.sum()  # It waits for a late update, until which the weight is not sent ahead.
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


def padded_bytes(params, itemsize=4):
    """Count the bytes of a group, in which each tensor begins at a multiple of 64 elements."""
    *others, last = (param.numel() for param in params)
    return itemsize * (sum(-(-numel // 64) * 64 for numel in others) + last)


def sizes(events, direction):
    return sorted(copy.nbytes for copy in side_copies(events, direction))


def test_a_block_goes_up_at_most_twice_and_its_gradients_come_down_once_each_in_one_copy():
    module = make()
    events, blocks = steady_step(module), [padded_bytes(block.parameters()) for block in module.net]
    assert sizes(events, "d2h") == sorted(blocks)
    assert set(sizes(events, "h2d")) == set(blocks) and len(blocks) < len(sizes(events, "h2d")) <= 2 * len(blocks)


def test_autocast_gradients_come_down_in_16_bits():
    module = make()
    groups = []
    for block in module.net:
        groups.append(padded_bytes([param for param in block.parameters() if param.dim() == 1]))
        groups.append(padded_bytes([param for param in block.parameters() if param.dim() == 2], itemsize=2))
    assert sizes(steady_step(module, precision="bf16-mixed"), "d2h") == sorted(groups)


def test_frozen_weights_never_come_down():
    module = make()
    module.net[1:].requires_grad_(False)
    assert sizes(steady_step(module), "d2h") == [padded_bytes(module.net[0].parameters())]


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
