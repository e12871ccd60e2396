"""The norms of held gradients, which are summed piece by piece, against float64."""

import pytest
import torch

from lightning_offload.compat.torch import plain_torch
from lightning_offload.planning import tuning
from lightning_offload.runtime.gradient_store import GradientStore, host_norm
from lightning_offload.storage.extent import lay_out
from tests.runtime.support import PIECE, bench

FP32, BF16 = torch.float32, torch.bfloat16
# Of the gradient, and of its parameter, in which the norm is given.
DTYPES = pytest.mark.parametrize(("dtype", "wide"), [(FP32, FP32), (BF16, FP32), (BF16, BF16)], ids=str)


def gradient(numel, dtype, seed=0):
    """Return values of many magnitudes."""
    normal, exponent = torch.randn(2, numel, generator=torch.Generator().manual_seed(seed))
    return (normal * exponent.exp()).to(dtype)


def assert_norm(norm, values, dtype):
    """Require the precision of `dtype`, or over millions of elements at least that of torch's own kernel."""
    exact = values.double().norm().item()
    stock_error = abs(torch.linalg.vector_norm(values.to(dtype)).item() - exact) if values.numel() > 1 << 20 else 0
    assert norm.dtype == dtype
    assert norm.item() == pytest.approx(exact, rel=1e-5 if dtype == FP32 else 2**-8, abs=stock_error)


@DTYPES
@pytest.mark.parametrize(("length", "pieces"), [(PIECE, 0.001), (PIECE, 1), (PIECE, 40.3), (tuning.CHUNK // 4, 1.3)])
def test_the_norm_of_a_fresh_gradient(dtype, wide, length, pieces):
    values = gradient(int(pieces * length), dtype)
    assert_norm(host_norm(values, wide, lambda n, dtype: torch.empty(n, dtype=dtype), length), values, wide)


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_one_element_that_is_not_finite_shows(bad):
    values = torch.ones(3 * PIECE)
    values[PIECE + 1] = bad
    assert not host_norm(values, FP32, None, PIECE).isfinite()


@DTYPES
@pytest.mark.parametrize("home", ["cpu", "disk"])
@pytest.mark.parametrize("source", ["cpu", "device"])
@pytest.mark.parametrize("wants_norms", [True, False], ids=["on_the_way", "afterwards"])
def test_the_norm_after_accumulation_and_edits(dtype, wide, home, source, wants_norms):
    cells = lay_out([torch.empty(numel) for numel in (5, 3 * PIECE + 7, PIECE)])
    with bench(source == "device") as made, plain_torch():
        made.device.wants_norms = wants_norms
        store = GradientStore(cells, wide, made.device)
        store.place(home, compact=dtype != wide)
        total, sources = torch.zeros(cells[-1].stop, dtype=wide), []
        for seed in range(3):
            values = gradient(len(total), dtype, seed)
            sources.append(values.to(made.device.device))
            store.add(sources[-1], 0, dict.fromkeys(range(len(cells))), is_buffer=False)
            total += values
        for index, cell in enumerate(cells):
            assert_norm(store.norm(index), cell.within(total), wide)
            store.note(index, lambda piece: piece.mul_(0.25), 0.25)
            assert_norm(store.norm(index), cell.within(total).mul_(0.25), wide)
            store.note(index, lambda piece: piece.clamp_(-0.5, 0.5), None)
            assert_norm(store.norm(index), cell.within(total).clamp_(-0.5, 0.5), wide)
            store.read(index, out := torch.empty(cell.shape, dtype=wide))
            assert torch.equal(out, cell.within(total))
