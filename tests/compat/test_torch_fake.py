"""What the private names for tensors without values are taken to do."""

import logging
from contextlib import nullcontext

import pytest
import torch

from lightning_offload.compat import torch as compat


def fake(*shape):
    with compat.FakeTensorMode(allow_non_fake_inputs=True):
        return torch.empty(shape)


def test_a_fake_tensor_has_a_size_and_works_outside_its_mode():
    result = fake(1 << 40) * torch.ones(1)
    assert isinstance(result, compat.FakeTensor) and result.is_cpu and result.untyped_storage().nbytes() == 4 << 40


@pytest.mark.parametrize("question", [torch.Tensor.item, torch.nonzero])
def test_asking_for_values_raises(question):
    with pytest.raises(compat.NEEDS_VALUES):
        question(fake(1))


def test_a_dispatch_mode_hears_an_operator_before_the_fake_tensor_does():
    class Answering(compat.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return 7.0 if func is torch.ops.aten._local_scalar_dense.default else func(*args, **kwargs or {})

    tensor = fake(1)
    with Answering():
        assert tensor.item() == 7


@pytest.mark.parametrize(("context", "logs"), [(compat.fake_failures_unlogged, False), (nullcontext, True)])
def test_a_failure_is_logged_unless_silenced(context, logs, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger(compat.FakeTensor.__module__), "handlers", [caplog.handler])
    with context(), pytest.raises(RuntimeError):
        fake(2, 3) @ torch.ones(2, 3)
    assert bool(caplog.records) == logs
