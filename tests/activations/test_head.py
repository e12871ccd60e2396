"""Cross-entropy on deferred logits runs in chunks, and gives what it gives on `F.linear`'s."""

import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lightning_offload.activations.head import deferred_linear, is_deferred
from lightning_offload.activations.head import loss as head_loss
from lightning_offload.compat.torch import no_torch_function
from tests import parity, sim

BATCH, TIME, WIDTH, CLASSES = 3, 6, 8, 37
DEVICES = ["cpu", parity.DEVICE]


def operands(device="cpu", dtype=torch.float32, bias=True, shape=(BATCH, TIME, WIDTH), classes=CLASSES):
    torch.manual_seed(0)
    tensors = [torch.randn(shape), torch.randn(classes, shape[-1]) * 2 / shape[-1] ** 0.5, torch.randn(classes)]
    return [tensor.to(device, dtype).requires_grad_() for tensor in tensors[: 2 + bias]]


def targets(logits):
    target = torch.randint(logits.shape[1], (logits.shape[0], *logits.shape[2:]))
    return target.to(logits.device)


def flat_loss(logits, **options):
    logits = logits.flatten(0, -2)
    return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device) % logits.shape[1], **options)


def compare(use, make=operands, chunk_bytes=2000, tolerance=1e-5):
    """Check what `use(linear, *operands)` returns, and the gradients that it leaves. Give the notifications."""
    events, outcomes = [], []
    for linear in (F.linear, partial(deferred_linear, chunk_bytes=chunk_bytes, notify=events.append)):
        tensors = make()
        result = use(linear, *tensors)
        outcomes.append([*(result if isinstance(result, tuple) else [result]), *(each.grad for each in tensors)])
    for expected, actual in zip(*outcomes, strict=True):
        if not isinstance(expected, torch.Tensor):
            assert actual == expected
            continue
        scale = expected.detach().nan_to_num(0, 0, 0).abs().max().item()
        assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=tolerance * scale, equal_nan=True)
    return events


def per_class(logits):
    return torch.linspace(-1, 1, logits.shape[-1]).to(logits.device)


# Each takes and gives logits whose last dimension is the classes.
STEPS = {
    "shift": lambda x: x[..., :-1, :] if x.shape[-2] > 1 else x,
    "stride": lambda x: x[::2],
    "narrow": lambda x: x.narrow(0, len(x) // 2, len(x) - len(x) // 2),
    "select": lambda x: x[:, -1] if x.dim() > 2 else x,
    "mask": lambda x: x.contiguous()[(torch.arange(len(x)) % 3 != 1).to(x.device)],
    "repeat": lambda x: x.contiguous()[torch.tensor([0, -1, 0]).to(x.device)],
    "contiguous": lambda x: x.contiguous(),
    "clone": lambda x: x.clone(),
    "view": lambda x: x.contiguous().view(-1, x.size(-1)),
    "reshape": lambda x: x.reshape(1, -1, x.shape[-1]),
    "flatten": lambda x: torch.flatten(x, 0, -2),
    "unsqueeze": lambda x: x[None] if x.dim() < 4 else x,
    "time first": lambda x: x.transpose(0, -2),
    "classes first": lambda x: (x.transpose(0, -1).contiguous() * 2).transpose(0, -1),
    "float": lambda x: x.float(),
    "to": lambda x: x.to(x.device, torch.float64),
    "type": lambda x: x.type(torch.float32),
    "multiply": lambda x: 0.7 * x,
    "divide": lambda x: x / 1.3,
    "temperature": lambda x: torch.tensor(0.9).to(x.device) * x / torch.tensor(1.1),
    "soft cap": lambda x: torch.tanh(x / 3) * 3,
    "tanh": lambda x: x.tanh(),
    "add": lambda x: x + per_class(x)[None],
    "scale classes": lambda x: per_class(x) * x,
}
TO_LOSS = {
    "matrix": lambda x: x.reshape(-1, x.shape[-1]),
    "transposed": lambda x: x.transpose(1, -1),
    "permuted": lambda x: x.permute(0, -1, *range(1, x.dim() - 1)).contiguous(),
}
PRECISIONS = {  # The operands' dtype, autocast's, and the tolerance.
    "32": (torch.float32, None, 2e-5),
    "64": (torch.float64, None, 2e-5),
    "bf16": (torch.bfloat16, None, 4e-2),
    "bf16-mixed": (torch.float32, torch.bfloat16, 2e-2),
    "16-mixed": (torch.float32, torch.float16, 4e-3),
}


@pytest.mark.slow
@settings(max_examples=400, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    steps=st.lists(st.sampled_from(list(STEPS)), max_size=5),
    to_loss=st.sampled_from(list(TO_LOSS)),
    precision=st.sampled_from(list(PRECISIONS)),
    device=st.sampled_from(DEVICES),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    smoothing=st.sampled_from([0.0, 0.1, 1.0]),
    ignore_index=st.sampled_from([-100, 0, 5]),
    chunk_bytes=st.sampled_from([1, 3000, 2**20]),
    mode=st.sampled_from([nullcontext, nullcontext, torch.no_grad, torch.inference_mode]),
    flags=st.fixed_dictionaries(dict.fromkeys(["bias", "class weights", "retained"], st.booleans())),
)
def test_any_chain(steps, to_loss, precision, device, reduction, smoothing, ignore_index, chunk_bytes, mode, flags):
    dtype, autocast, tolerance = PRECISIONS[precision]
    retained = flags["retained"] and mode is nullcontext

    def use(linear, *tensors):
        with mode(), torch.autocast(device, autocast, enabled=autocast is not None):
            logits = first = linear(*tensors)
            for step in steps:
                logits = STEPS[step](logits)
            logits = TO_LOSS[to_loss](logits)
            target = targets(logits)
            target.view(-1)[1::3] = ignore_index
            weight = (torch.rand(CLASSES) + 0.5).to(device, logits.dtype) if flags["class weights"] else None
            criterion = nn.CrossEntropyLoss(weight, None, ignore_index, None, reduction, smoothing)
            loss = criterion(logits, target)
        layout = logits.shape, logits.dtype, logits.device, logits.requires_grad, logits.is_contiguous()
        if retained:
            first.retain_grad()
        if mode is nullcontext:
            loss.backward(torch.rand(loss.shape).to(loss) + 0.5)
        return (loss, layout, first.grad, logits.detach()) if retained else (loss, layout)

    events = compare(use, partial(operands, device, dtype, flags["bias"]), chunk_bytes, tolerance)
    assert events[0] and (False in events) == retained


@pytest.mark.parametrize("frozen", [(0,), (1,), (2,), (1, 2), (0, 1)])
def test_frozen_operands(frozen):
    def make():
        return [tensor.requires_grad_(index not in frozen) for index, tensor in enumerate(operands())]

    assert compare(lambda linear, *tensors: flat_loss(linear(*tensors).tanh()).backward(), make) == [True]


@pytest.mark.parametrize("weight", [None, torch.ones(CLASSES)])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_every_target_ignored(weight, smoothing):
    def use(linear, *tensors):
        loss = F.cross_entropy(linear(*tensors)[0], torch.full([TIME], -100), weight, label_smoothing=smoothing)
        loss.backward()
        return loss

    assert compare(use) == [True]


def test_classes_masked_with_infinity():
    def use(linear, *tensors):
        mask = torch.zeros(CLASSES).masked_fill(torch.arange(CLASSES) < 20, -torch.inf)
        loss = F.cross_entropy(linear(*tensors)[0] + mask, torch.full([TIME], 25))
        loss.backward()
        return loss

    assert compare(use, chunk_bytes=1) == [True]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.cross_entropy(x, torch.full([TIME], CLASSES)),
        lambda x: F.cross_entropy(x, torch.full([TIME], -1)),
        lambda x: F.cross_entropy(x, torch.zeros(TIME + 1, dtype=torch.long)),
        lambda x: F.cross_entropy(x, torch.zeros(TIME, dtype=torch.int)),
        lambda x: flat_loss(x, weight=torch.ones(CLASSES, dtype=torch.float64)),
        lambda x: flat_loss(x, label_smoothing=2.0),
        lambda x: flat_loss(x, reduction="median"),
        lambda x: x.T.view(-1, CLASSES),
    ],
)
def test_what_stock_refuses_is_refused(call):
    with pytest.raises((RuntimeError, IndexError, ValueError)) as stock:
        call(F.linear(*operands())[0])
    with pytest.raises(stock.type):
        call(deferred_linear(*operands(), chunk_bytes=2000)[0])


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_in_bf16_are_as_accurate_as_stocks(device):
    def gradients(linear, dtype):
        tensors = operands(device, torch.bfloat16, shape=(512, 32), classes=1024)
        tensors = [tensor.detach().to(dtype).requires_grad_() for tensor in tensors]
        logits = linear(*tensors)
        flat_loss(logits.to(torch.promote_types(dtype, torch.float32))).backward()
        return [tensor.grad.double() for tensor in tensors]

    chunked = gradients(partial(deferred_linear, chunk_bytes=2**15), torch.bfloat16)
    stock, exact = gradients(F.linear, torch.bfloat16), gradients(F.linear, torch.float64)
    for ours, theirs, truth in zip(chunked, stock, exact, strict=True):
        assert (ours - truth).norm() < 1.5 * (theirs - truth).norm()
    assert (chunked[1] == stock[1]).float().mean() > 0.99


@pytest.mark.parametrize("step", STEPS)
def test_each_step_rounds_as_stock_does(step):
    def use(linear, *tensors):
        return STEPS[step](linear(*(tensor.round() for tensor in tensors)))

    assert compare(use, partial(operands, dtype=torch.bfloat16), tolerance=0) == [False]


def test_cudas_rounding_of_the_softmax_under_autocast(monkeypatch):
    """CUDA's autocast upcasts after the softmax. The CPU computes the same here."""
    monkeypatch.setattr(head_loss, "_stock_dtypes", lambda *_: (torch.bfloat16, torch.float32))

    def use(linear, *tensors):
        logits = linear(*tensors)[0]
        target = targets(logits)
        if is_deferred(logits):
            loss = F.cross_entropy(logits, target, reduction="none")
        else:
            loss = F.nll_loss(logits.log_softmax(1).float(), target, reduction="none")
        loss.sum().backward()
        return loss, loss.bfloat16().float().equal(loss)

    assert compare(use, partial(operands, dtype=torch.bfloat16), tolerance=1e-2) == [True]


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_the_models_checkpoint(reentrant):
    def use(linear, *tensors):
        loss = checkpoint(lambda *each: flat_loss(linear(*each).tanh()), *tensors, use_reentrant=reentrant)
        loss.backward()
        return loss

    assert set(compare(use)) == {True}


def test_backward_has_the_weight_only_through_the_contexts_hooks():
    input, param, _ = operands()
    expected = torch.autograd.grad(flat_loss(F.linear(input, param).tanh() * 2), [input, param])
    fetched = []

    def unpack(packed):
        fetched.append(packed is None)
        return param.detach().clone() if packed is None else packed

    def hooks():
        return torch.autograd.graph.saved_tensors_hooks(lambda t: None if t.shape == param.shape else t, unpack)

    weight = param.clone()
    alive = weakref.ref(weight.untyped_storage())
    with hooks():
        logits = deferred_linear(input, weight, chunk_bytes=2000, context=hooks)
    del weight
    loss = flat_loss(logits.tanh() * 2)
    assert alive() is not None
    del logits
    assert alive() is None
    assert_close(torch.autograd.grad(loss, [input, param]), expected)
    assert sum(fetched) == 1


@pytest.mark.parametrize("precision", ["32", "bf16", "bf16-mixed"])
@pytest.mark.parametrize("steps", [[], ["shift", "float"], ["soft cap", "add", "tanh", "float"]], ids=str)
def test_the_device_holds_one_chunk_and_the_gradients(precision, steps):
    dtype, autocast, _ = PRECISIONS[precision]
    input, weight = operands(parity.DEVICE, dtype, bias=False, shape=(2, 256, 16), classes=4096)
    chunk_bytes = 2**20
    with parity.added_peak() as added:
        with torch.autocast(parity.DEVICE, autocast, enabled=autocast is not None):
            logits = deferred_linear(input, weight, chunk_bytes=chunk_bytes)
            for step in steps:
                logits = STEPS[step](logits)
            loss = flat_loss(logits, label_smoothing=0.1)
        loss.backward()
    allowed = chunk_bytes + weight.nbytes + 6 * input.numel() * 4
    assert weight.nbytes < added[0] < allowed < logits.nbytes / 2


@pytest.mark.skipif(parity.ON_CUDA, reason="Reads the simulator's trace.")
def test_the_host_never_waits():
    tensors = operands("sim")
    weight, target = torch.rand(CLASSES).to("sim"), torch.randint(CLASSES, (BATCH, TIME - 1)).to("sim")
    with sim.trace() as events:
        logits = deferred_linear(*tensors, chunk_bytes=2000)[:, :-1].tanh().transpose(1, 2)
        (F.cross_entropy(logits, target, weight, label_smoothing=0.1) + F.cross_entropy(logits, target)).backward()
    assert events and not [event for event in events if event.blocking or event.kind == "sync"]


def test_questions_about_the_tensor_compute_nothing():
    def ask(x):
        sizes = x.shape, x.size(-1), x.dim(), x.ndim, len(x), x.numel(), torch.numel(x), x.nbytes, x.element_size()
        kind = x.dtype, x.device, x.layout, x.is_cuda, x.is_floating_point(), torch.is_tensor(x)
        return sizes, kind, x.stride(), x.storage_offset(), x.is_contiguous(), x.requires_grad, x.is_leaf

    def use(linear, *tensors):
        logits = linear(*tensors)
        with no_torch_function():
            answers = logits.shape, logits.nbytes, logits.device
        answers = answers, ask(logits), ask(logits[:, 1:]), ask(logits.detach()), ask(logits.mT.double())
        flat_loss(logits).backward()
        return answers

    assert compare(use) == [True]
