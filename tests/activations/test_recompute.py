"""The tape by itself: see Note [Replay]."""

import ctypes
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from lightning_offload.activations.recompute import AddressWatch, Outside, Tape
from lightning_offload.compat.torch import EagerDispatchMode, plain_torch
from lightning_offload.storage.meter import Meter
from lightning_offload.storage.tensors import Geometry

aten = torch.ops.aten


def snapshot(tensor, is_snapshot=True):
    with plain_torch():
        copy = tensor.untyped_storage().clone()
    return Outside(SimpleNamespace(storage=lambda: copy), is_snapshot)


def record(function, *inputs, outside=snapshot):
    tape = Tape(outside, Meter())
    with AddressWatch(tape), tape:
        return tape, function(*inputs)


def dropped(tape, tensor):
    """Return a function that makes a recorded tensor again."""
    storage, geometry = tensor.untyped_storage(), Geometry.of(tensor)
    source = tape.source_for(tape.number_of(storage), storage.nbytes())
    return lambda: geometry.over(source.storage())


class Operators(EagerDispatchMode):
    def __init__(self):
        super().__init__()
        self.ran = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ran.append(func.overloadpacket)
        return func(*args, **kwargs or {})


def through_views(x):
    y = x.exp()
    y[1:, ::2].mul_(3)
    y.T[0].add_(x[:, 1])
    return y[1:]


def into_a_buffer(x):
    out = torch.empty_like(x)
    torch.sin(x, out=out)
    return out


def overwriting_after_a_read(x):
    y = x.exp()
    z = y * 2
    y.zero_()
    return z + y


REPLAYED = {
    "chain": lambda x: functional.gelu(x @ x.T).softmax(-1),
    "several_results": lambda x: torch.cat([*x.sort(1)[:1], *x.exp().chunk(2)]),
    "views": through_views,
    "out": into_a_buffer,
    "overwritten": overwriting_after_a_read,
    "input_edited": lambda x: x.add_(1).exp(),
    "dropout": lambda x: functional.dropout(x, 0.5) + torch.rand(6),
    "batch_norm": lambda x: functional.batch_norm(x[2:], x[0], x[1].abs_(), training=True) + x[0],
    "data_dependent_shape": lambda x: x[x > 0].exp(),
}


@pytest.mark.parametrize("name", REPLAYED)
def test_a_replay_gives_the_same_bytes_and_changes_nothing_else(name):
    torch.manual_seed(0)
    x = torch.randn(4, 6)
    tape, result = record(REPLAYED[name], x)
    storage, again = result.untyped_storage(), dropped(tape, result)
    x.fill_(7)
    random_state = torch.manual_seed(1).get_state()
    with plain_torch():
        assert tape.complete and tape.reproduces({tape.number_of(storage): storage})
    assert torch.equal(again(), result) and again().data_ptr() != result.data_ptr()
    assert (x == 7).all() and torch.equal(torch.get_rng_state(), random_state)


def test_autocast_is_replayed_as_it_was_recorded():
    x = torch.randn(4, 6)
    with torch.autocast("cpu"):
        tape, narrow = record(lambda: x @ x.T)
    other, wide = record(lambda: x @ x.T)
    assert torch.equal(dropped(tape, narrow)(), narrow) and narrow.dtype == torch.bfloat16
    with torch.autocast("cpu"):
        assert torch.equal(dropped(other, wide)(), wide)


def test_only_the_operators_that_lead_to_what_is_wanted_run():
    tape, (first, _, _) = record(lambda x: (y := x.exp().sin(), y.cos(), x.tanh()), torch.ones(3))
    storage = first.untyped_storage()
    with Operators() as mode:
        assert tape.reproduces({tape.number_of(storage): storage})
    assert [each for each in mode.ran if each in (aten.exp, aten.sin, aten.cos, aten.tanh)] == [aten.exp, aten.sin]


def test_one_replay_serves_all_of_a_blocks_tensors():
    tape = Tape(snapshot, meter := Meter())
    x = torch.ones(3)
    with tape:
        results = x.exp(), x.sin()
    for again, result in [(dropped(tape, each), each) for each in results]:
        assert torch.equal(again(), result)
    assert meter.shortcuts["replay"] == 1


def test_what_comes_from_outside_or_was_never_written_cannot_be_dropped():
    tape, results = record(lambda x: (x.add_(1), x[1:], torch.empty(3)), torch.ones(3))
    assert [tape.number_of(each.untyped_storage()) for each in results] == [None] * 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x.exp().data_ptr(), id="address"),
        pytest.param(lambda x: x.exp().numpy(), id="array"),
        pytest.param(lambda x: x.exp().resize_(9), id="resize"),
        pytest.param(lambda x: torch.empty(3) + x, id="unwritten_memory"),
        pytest.param(lambda x: torch.rand(3, generator=torch.Generator()), id="own_generator"),
        pytest.param(lambda x: x.to_sparse(), id="sparse"),
        pytest.param(lambda x: torch.ops.prims.sin(x), id="another_namespace"),
    ],
)
def test_a_tape_that_may_have_missed_a_write_is_incomplete(function):
    assert not record(function, torch.ones(3))[0].complete


def test_a_tape_is_incomplete_without_its_inputs_or_after_a_write_to_a_weight():
    assert not record(torch.exp, torch.ones(3), outside=lambda tensor: None)[0].complete
    for function, complete in ((torch.exp, True), (torch.exp_, False)):
        assert record(function, torch.ones(3), outside=lambda tensor: snapshot(tensor, False))[0].complete == complete


def test_a_write_by_native_code_shows_in_the_comparison():
    tape, result = record(torch.exp, torch.ones(3))
    ctypes.memset(result.data_ptr(), 0, 1)
    storage = result.untyped_storage()
    assert tape.complete and not tape.reproduces({tape.number_of(storage): storage})


def test_a_replay_of_another_size_raises():
    x = torch.ones(3)
    tape, result = record(
        torch.nonzero, x, outside=lambda t: Outside(SimpleNamespace(storage=t.untyped_storage), False)
    )
    x[0] = 0
    with pytest.raises(RuntimeError, match='Pass activations="offload"'):
        dropped(tape, result)()


def test_the_signature_tells_operators_apart_and_not_sizes():
    runs = ((torch.exp, 2), (torch.exp, 3), (torch.sin, 2))
    first, larger, other = (record(function, torch.ones(size))[0].signature for function, size in runs)
    assert first == larger != other
