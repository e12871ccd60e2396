import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_offload.gradient_math import GradientMath

math = GradientMath()


def with_grad(grad):
    param = nn.Parameter(torch.zeros(grad.shape, dtype=grad.dtype))
    param.grad = grad.clone()
    return param


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.sampled_from([torch.float32, torch.bfloat16, torch.float64])), max_size=5),
    st.floats(0.01, 10),
)
def test_clipping_matches_torch(specs, limit):
    torch.manual_seed(0)
    grads = [torch.randn(size, dtype=dtype) for size, dtype in specs]
    ours, theirs = ([with_grad(grad) for grad in grads] + [nn.Parameter(torch.ones(1))] for _ in range(2))
    torch.testing.assert_close(math.norms(ours), [grad.norm() for grad in grads])
    torch.testing.assert_close(math.clip_norm(ours, limit), nn.utils.clip_grad_norm_(theirs, limit))
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs])
    math.clamp(ours, limit / 4)
    if grads:
        nn.utils.clip_grad_value_(theirs, limit / 4)
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs])


@pytest.mark.parametrize(("value", "finite"), [(1.0, True), (3e38, True), (torch.inf, False), (torch.nan, False)])
def test_finite_judges_elements_not_their_squares(value, finite):
    params = [with_grad(torch.ones(2).double()), with_grad(torch.empty(0)), with_grad(torch.tensor([1.0, value]))]
    assert math.finite(params) is finite


def test_sparse_gradients_behave_as_their_dense_form():
    sparse = nn.Embedding(4, 2, sparse=True)
    dense = copy.deepcopy(sparse)
    dense.sparse = False
    for table in (sparse, dense):
        table(torch.tensor([1, 1, 3])).sum().backward()
        math.scale([table.weight], 3.0)
        math.clamp([table.weight], 4)
        math.clip_norm([table.weight], 1)
        assert math.finite([table.weight])
    assert sparse.weight.grad.is_sparse
    torch.testing.assert_close(sparse.weight.grad.to_dense(), dense.weight.grad)
