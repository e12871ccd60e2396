import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_offload import AsyncGradientBucket


def push_late(bucket, grad, param):
    """Push a buffer that holds NaN until somebody waits for it."""
    buffer = torch.full_like(grad, torch.nan)
    bucket.push(SimpleNamespace(wait=lambda: buffer.copy_(grad)), buffer, param)
    return buffer


class LateProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bucket):
        ctx.x, ctx.weight, ctx.bucket = x, weight, bucket
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        push_late(ctx.bucket, (grad * ctx.x).sum(0), ctx.weight)
        return grad * ctx.weight, None, None


@pytest.fixture
def bucket():
    return AsyncGradientBucket()


@pytest.fixture
def param():
    return nn.Parameter(torch.ones(2))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(-9, 9), st.booleans()), max_size=12))
def test_every_push_reaches_its_own_parameter_once(events):
    bucket, params, totals = AsyncGradientBucket(), [nn.Parameter(torch.ones(2)) for _ in range(3)], {}
    for index, value, flush in events:
        push_late(bucket, torch.full((2,), float(value)), params[index])
        totals[index] = totals.get(index, 0) + value
        if flush:
            bucket.synchronize(params)
    bucket.synchronize(params)
    assert len(bucket) == 0
    assert {i: p.grad[0].item() for i, p in enumerate(params) if p.grad is not None} == totals


def test_pop_waits_sums_and_forgets(bucket, param):
    first = push_late(bucket, torch.ones(2), param)
    bucket.push(None, torch.ones(2), param)
    assert (len(bucket), param in bucket, param in AsyncGradientBucket()) == (1, True, False)
    assert bucket.pop(param).tolist() == [2, 2]
    assert first.tolist() == [1, 1]
    assert bucket.pop(param) is None
    assert param.grad is None


def test_grad_takes_the_parameters_form_and_shares_no_memory(bucket):
    params = [nn.Parameter(torch.ones(2, 3).t()), nn.Parameter(torch.ones(3, 2).double())]
    grad = torch.ones(3, 2).double()
    for param in params:
        bucket.push(None, grad, param)
    bucket.synchronize(params)
    grad.zero_()
    for param in params:
        torch.testing.assert_close(param.grad, param.detach(), check_stride=True)


@pytest.mark.parametrize("layouts", ["ss", "sd", "ds"])
def test_sparse_and_dense_add_up(bucket, param, layouts):
    for layout in layouts:
        bucket.push(None, torch.ones(2).to_sparse() if layout == "s" else torch.ones(2), param)
        bucket.synchronize([param])
    assert param.grad.to_dense().tolist() == [2, 2]


def test_uncollected_gradients_are_named(bucket, param):
    model = nn.Linear(2, 2)
    bucket.push(None, torch.ones(2), model.bias)
    bucket.push(None, torch.ones(2), param)
    with pytest.raises(RuntimeError, match=r"uncollected in the bucket: bias, a torch.float32 Parameter of shape \(2,"):
        bucket.synchronize([model.weight], model)


def test_bad_pushes_are_explained(bucket, param):
    with pytest.raises(TypeError, match="order of arguments"):
        bucket.push(torch.ones(2), param, None)
    with pytest.raises(TypeError, match="must be tensors"):
        bucket.push(None, None, param)
    bucket.push(None, torch.ones(1), param)
    with pytest.raises(ValueError, match="parameter's shape"):
        bucket.synchronize([param])


@pytest.mark.parametrize("also_used_plainly", [False, True])
def test_hook_collects_during_backward(bucket, param, also_used_plainly):
    bucket.register_hook(param)
    x = torch.ones(1, 2)
    loss = LateProduct.apply(LateProduct.apply(x, param, bucket), param, bucket).sum()
    (loss + param.sum() if also_used_plainly else loss).backward()
    assert len(bucket) == 0
    assert param.grad.tolist() == [2 + also_used_plainly] * 2


def test_a_failed_wait_does_not_abandon_other_work(bucket, param, caplog):
    def push_both():
        bucket.push(SimpleNamespace(wait=lambda: 1 / 0), torch.ones(2), param)
        return push_late(bucket, torch.ones(2), param)

    buffer = push_both()
    with pytest.raises(ZeroDivisionError):
        bucket.pop(param)
    assert buffer.isfinite().all()
    buffer = push_both()
    bucket.clear()
    assert buffer.isfinite().all() and len(bucket) == 0 and param.grad is None
    assert "ZeroDivisionError" in caplog.text


def test_threads_can_push_while_another_waits(bucket, param):
    other, waiting, pushed = nn.Parameter(torch.ones(2)), threading.Event(), threading.Event()
    outcome = []
    bucket.push(SimpleNamespace(wait=lambda: (waiting.set(), outcome.append(pushed.wait(30)))), torch.ones(2), other)
    with ThreadPoolExecutor(4) as pool:
        pool.submit(bucket.pop, other)
        waiting.wait(30)
        list(pool.map(lambda _: bucket.push(None, torch.ones(2), param), range(200)))
        pushed.set()
    assert outcome == [True]
    assert bucket.pop(param).tolist() == [200, 200]


def test_copies_start_empty(bucket, param):
    push_late(bucket, torch.ones(2), param)
    assert (len(copy.deepcopy(bucket)), len(pickle.loads(pickle.dumps(bucket))), len(bucket)) == (0, 0, 1)
