"""A block is replayed only if the replay must give the same tensors. Otherwise its activations are offloaded."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

from tests.compatibility.support import between, cases, regressor
from tests.fuzz.routes import ALIASES, through_address
from tests.models import WIDTH, Regressor, loader
from tests.parity import Placement, check, engine_of

HIDDEN = 32
PLACES = pytest.mark.parametrize("where", ["disk", "device"])


class Block(nn.Module):
    """Backward needs the results of `middle`, but none of the shifts that it may read."""

    def __init__(self, middle):
        super().__init__()
        self.up, self.down, self.middle = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH), middle
        self.frozen = nn.Parameter(torch.zeros(HIDDEN), requires_grad=False)
        self.register_buffer("buffer", torch.zeros(HIDDEN))
        self.attribute, self.number, self.calls = torch.zeros(HIDDEN), 0.0, 0
        self.generator = torch.Generator().manual_seed(3)

    def forward(self, x):
        self.calls += 1
        return x + self.down(self.middle(self, self.up(x)).tanh().sin())


class Counting(Regressor):
    """Calls `change` on each block between forward and backward."""

    change = None

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        for block in self.net[1:3]:
            self.seen.append(block.calls)
            if self.change:
                self.change(block)
        return loss


def train(where, middle, change=None, **flags):
    def make():
        net = lambda: between(Block(middle), Block(middle))  # noqa: E731
        module = regressor(net, Counting, data=partial(loader, batches=4, size=64))()
        module.change = change
        return module

    placement = Placement.named(where, activations="recompute", no_split_module_classes=["Block"])
    return check(make, placement, limit_val_batches=0, **flags)[0]


def shifted(block, hidden):
    return hidden + block.frozen + block.buffer + block.attribute.to(hidden.device) + block.number


@PLACES
def test_a_plain_block_is_replayed(where):
    assert engine_of(train(where, lambda _, hidden: hidden)).meter.shortcuts["replay"]


def rebind(tensor):
    tensor.data = tensor.data + 0.5


EDITS = {
    **{name: lambda tensor, name=name: ALIASES[name](tensor).add_(0.5) for name in ("data", "numpy", "detach")},
    "address": lambda tensor: through_address(tensor).add_(0.5),
    "rebind": rebind,
}


@PLACES
@pytest.mark.parametrize("edit", **cases(EDITS))
@pytest.mark.parametrize("name", ["frozen", "buffer", "attribute", "bias"])
def test_a_tensor_that_changes_after_the_forward(where, name, edit):
    train(where, shifted, lambda block: edit(block.up.bias if name == "bias" else getattr(block, name)))


@PLACES
@pytest.mark.parametrize("name", ["buffer", "attribute", "number"])
def test_an_attribute_that_is_replaced_after_the_forward(where, name):
    train(where, shifted, lambda block: setattr(block, name, getattr(block, name) + 0.5))


@PLACES
def test_a_tensor_that_changes_through_an_alias_from_before_the_forward(where):
    def change(block):
        if not hasattr(block, "alias"):
            block.alias = block.frozen.data
        block.alias.add_(0.5)

    train(where, shifted, change)


@PLACES
@pytest.mark.parametrize("name", ["frozen", "buffer", "attribute"])
def test_a_tensor_that_the_forward_changes_once_it_has_used_it(where, name):
    def middle(block, hidden):
        hidden = shifted(block, hidden)
        getattr(block, name).data.add_(0.5)
        return hidden

    train(where, middle)


@PLACES
@pytest.mark.parametrize("reach", **cases({"address": through_address} | {n: ALIASES[n] for n in ("numpy", "dlpack")}))
@pytest.mark.parametrize("make", [torch.zeros_like, torch.empty_like, torch.cos])
def test_a_kernel_that_writes_past_torch(where, make, reach):
    def middle(block, hidden):
        gate = make(hidden.detach())
        reach(gate).copy_(hidden.detach().sigmoid())
        return hidden * gate

    train(where, middle)


_DRAWS = itertools.count()


@torch.library.custom_op("offload_tests::draw", mutates_args=())
def draw(like: torch.Tensor) -> torch.Tensor:
    """Has a state of its own, as a kernel with its own random numbers does."""
    return torch.full_like(like, next(_DRAWS) % 5 / 5)


@PLACES
def test_an_operator_that_gives_another_result_each_time(where, monkeypatch):
    def run(trainer, module):
        monkeypatch.setitem(globals(), "_DRAWS", itertools.count())
        trainer.fit(module)

    train(where, lambda _, hidden: hidden + draw(hidden.detach()), run=run)


def own_generator(block, hidden):
    return hidden + torch.rand(HIDDEN, generator=block.generator).to(hidden.device)


def reseeded(block, hidden):
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(block.calls)
        return hidden + torch.rand(HIDDEN).to(hidden.device)


def by_the_call(block, hidden):
    return hidden * 2 if block.calls % 2 else hidden.cos()


def in_lower_precision(block, hidden):
    with torch.autocast(hidden.device.type, torch.bfloat16):
        return hidden + (hidden.detach().sign() @ torch.eye(HIDDEN, device=hidden.device) / 3)


@PLACES
@pytest.mark.parametrize("middle", [own_generator, reseeded, by_the_call, in_lower_precision])
def test_a_forward_with_a_state_of_its_own(where, middle):
    train(where, middle)


def flexible(block, hidden):
    """On the CPU, `flex_attention` has no backward."""
    heads = hidden.detach().view(1, 2, -1, HIDDEN)
    return hidden * flex_attention(heads, heads, heads, lambda score, b, h, q, k: score + (q - k) / 8).view_as(hidden)


def conditional(block, hidden):
    return torch.cond(hidden.sum() > 0, torch.sin, torch.cos, (hidden,))


def looping(block, hidden):
    start = torch.zeros((), dtype=torch.long), hidden.detach()
    return hidden * torch.while_loop(lambda turn, _: turn < 2, lambda turn, x: (turn + 1, x.cos()), start)[1]


@pytest.mark.parametrize("middle", [flexible, conditional, looping])
def test_higher_order_operators(middle):
    torch.compiler.reset()
    train("disk", middle)
