"""Whatever else is done with deferred logits gives stock's values and gradients."""

import copy
import ctypes
import io
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.utils.dlpack import to_dlpack
from torch.utils.flop_counter import FlopCounterMode

from lightning_offload.activations.head import deferred_linear, is_deferred, preserve_deferred
from lightning_offload.compat.torch import no_torch_function
from tests.activations.test_head import CLASSES, DEVICES, STEPS, compare, flat_loss, operands


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward):
        return forward(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad, None


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


class Tagged(torch.Tensor):
    pass


def edit(function):
    def use(x):
        function(x)
        return x

    return use


def saved(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True).detach()


def without_grad(function):
    return torch.no_grad()(function)


def with_backward_hook(x):
    module = nn.Identity()
    module.register_full_backward_hook(lambda module, of_input, of_output: (of_input[0] * 3,))
    return module(x)


def by_address(x):
    return torch.tensor(ctypes.c_float.from_address(x.data_ptr()).value)


# Each gives logits that go on to the loss.
CHANGES = {
    "operator": lambda x: x.sin(),
    "itself": lambda x: x * x,
    "list": lambda x: torch.cat([x, x]),
    "keyword": lambda x: torch.clamp(input=x, max=1),
    "fewer classes": lambda x: x[..., :-2],
    "classes mixed": lambda x: x.reshape(CLASSES, -1).T,
    "divides": lambda x: torch.tensor(1.0) / (x.abs() + 1),
    "each token's scale": lambda x: x * torch.rand(*x.shape[:-1], 1).to(x.device),
    "learnt scale": lambda x: x * torch.ones((), requires_grad=True),
    "alpha": lambda x: x.add(torch.rand(CLASSES).to(x.device), alpha=2),
    "floor": lambda x: x.div(0.5, rounding_mode="floor"),
    "to integers": lambda x: x.long() * x,
    "in place": lambda x: x.clone().mul_(2),
    "in a view": lambda x: edit(lambda y: y[..., 1:, :].div_(2))(x.clone()),
    "assigned": lambda x: edit(lambda y: y.__setitem__((..., 3), 0))(x.clone()),
    "through data": lambda x: edit(lambda y: y.data.mul_(2))(x.clone()),
    "through detach": lambda x: edit(lambda y: y.detach().mul_(2))(x.clone()),
    "without grad": lambda x: edit(without_grad(lambda y: y.mul_(2)))(x.clone()),
    "data replaced": lambda x: edit(lambda y: setattr(y, "data", y.data * 2))(x.clone()),
    "reshaped in place": lambda x: x.clone().unsqueeze_(0),
    "Function that scales": lambda x: Reverse.apply(x, lambda y: y * 2),
    "Function that views": lambda x: Reverse.apply(x, lambda y: y.view(y.shape)),
    "Function that returns it": lambda x: Reverse.apply(x, lambda y: y),
    "Function that saves it": Square.apply,
    "module's hook": with_backward_hook,
    "vmap": torch.vmap(lambda x: x * 2),
    "func.grad": lambda x: torch.func.grad(lambda y: (y * y * x).sum())(torch.ones(x.shape).to(x.device)),
    "subclass": lambda x: (x + torch.ones(1).to(x.device).as_subclass(Tagged)).as_subclass(torch.Tensor),
}
# Each gives something to compare, and the logits go on to the loss as they are.
LOOKS = {
    "argmax": lambda x: x.argmax(-1),
    "detached": lambda x: x.detach().cpu(),
    "data": lambda x: x.data,
    "list": lambda x: torch.tensor(x.tolist()),
    "numpy": lambda x: torch.from_numpy(x.numpy(force=True)),
    "pickle": lambda x: pickle.loads(pickle.dumps(x.cpu())).detach(),
    "save": lambda x: saved(x.cpu()),
    "deepcopy": lambda x: copy.deepcopy({"logits": x.detach()})["logits"],
    "copy": lambda x: copy.copy(x).detach(),
    "as_subclass": lambda x: x.as_subclass(torch.Tensor),
    "like": torch.ones_like,
    "repr": lambda x: repr(x).startswith("tensor(["),
    "hook": lambda x: x.register_hook(lambda grad: grad * 2) and None,
    "node's hook": lambda x: x.grad_fn.register_prehook(lambda grads: (grads[0] * 2,)) and None,
    "another loss": lambda x: flat_loss(x, reduction="none"),
    "soft targets": lambda x: F.cross_entropy(x.flatten(0, -2), x.flatten(0, -2).softmax(1)),
    "z-loss": lambda x: x.logsumexp(-1).square().mean(),
}


def finish(loss, look):
    if isinstance(look, torch.Tensor) and look.requires_grad:
        loss = loss + look.mean()
    loss.backward()
    return loss, look


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CHANGES)
def test_changed_on_the_way_to_the_loss(name, device):
    def use(linear, *tensors):
        logits = linear(*tensors)
        return finish(flat_loss(CHANGES[name](logits)), logits.detach())

    assert True not in compare(use, partial(operands, device))


@pytest.mark.parametrize("when", ["before the loss", "after the loss", "after backward"])
@pytest.mark.parametrize("name", LOOKS)
def test_looked_at(name, when):
    def use(linear, *tensors):
        logits = linear(*tensors)
        look = LOOKS[name](logits) if when == "before the loss" else None
        loss = flat_loss(logits)
        finish(loss, LOOKS[name](logits) if when == "after the loss" else look)
        return loss, LOOKS[name](logits) if when == "after backward" else look

    assert compare(use)


@pytest.mark.slow
@settings(max_examples=200, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    chain=st.lists(st.sampled_from([*STEPS.items(), *CHANGES.items()]), max_size=4),
    look=st.sampled_from(list(LOOKS)),
    at=st.integers(0, 4),
    late=st.booleans(),
)
def test_any_mix_of_uses(chain, look, at, late):
    def use(linear, *tensors):
        stages = [linear(*tensors)]
        for _, step in chain:
            stages.append(step(stages[-1]) if stages[-1].shape[-1] == CLASSES else stages[-1])
        looked_at = stages[at % len(stages)]
        early = None if late else LOOKS[look](looked_at)
        loss = flat_loss(stages[-1])
        return *finish(loss, LOOKS[look](looked_at) if late else early), *(stage.detach() for stage in stages)

    compare(use, partial(operands, dtype=torch.float64))


@pytest.mark.parametrize(
    "read",
    [by_address, torch.from_dlpack, lambda x: x.untyped_storage().nbytes()],
)
def test_raw_memory(read):
    assert compare(lambda linear, *tensors: read(linear(*tensors).detach()[1])) == [False]


def test_cpp_that_asks_for_a_size_first_finds_the_values():
    def use(linear, *tensors):
        logits = linear(*tensors).detach()[1]
        with no_torch_function():
            assert torch.Tensor.numel(logits)
        return torch.from_dlpack(to_dlpack(logits))

    assert compare(use) == [False]


def test_cpp_that_takes_the_address_first_gets_an_error_and_the_remedy_works():
    expected, logits = F.linear(*operands()).detach(), deferred_linear(*operands(), chunk_bytes=2000).detach()
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        to_dlpack(logits)
    logits.data_ptr()
    torch.testing.assert_close(torch.from_dlpack(to_dlpack(logits)), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "compiler", [partial(torch.compile, backend="aot_eager"), lambda f: torch.jit.trace(f, torch.ones(1))]
)
def test_given_to_compiled_code(compiler):
    def use(linear, *tensors):
        torch.compiler.reset()
        return finish(flat_loss(compiler(lambda x: x.sin() * 2)(linear(*tensors))), None)

    assert compare(use) == [False]


def test_a_compiled_loss():
    def use(linear, *tensors):
        torch.compiler.reset()
        return finish(torch.compile(lambda x: flat_loss(x.float()[:, 1:]), backend="aot_eager")(linear(*tensors)), None)

    assert compare(use)


def dual(linear, input, *rest):
    with forward_ad.dual_level():
        loss = flat_loss(linear(forward_ad.make_dual(input, torch.ones_like(input)), *rest))
        return forward_ad.unpack_dual(loss).tangent


@pytest.mark.parametrize(
    "use",
    [
        lambda linear, *tensors: torch.func.grad(lambda *each: flat_loss(linear(*each)))(*tensors),
        lambda linear, *tensors: torch.compile(linear, backend="eager")(*tensors),
        lambda linear, input, *rest: linear(input[0, 0], *rest),
        lambda linear, input, *rest: linear(input[:0], *rest).shape,
        lambda linear, input, *rest: linear(input.as_subclass(Tagged), *rest).as_subclass(torch.Tensor),
        dual,
    ],
)
def test_calls_that_are_not_deferred(use):
    assert compare(use) == []


def test_a_loss_inside_a_transform():
    def use(linear, *tensors):
        logits = linear(*tensors)
        return finish(torch.func.grad(lambda scale: flat_loss(logits) * scale**2)(torch.tensor(2.0)), None)

    assert True not in compare(use)


@pytest.mark.parametrize("modes", [(torch.inference_mode, torch.no_grad), (torch.enable_grad, torch.inference_mode)])
def test_used_across_the_edge_of_inference_mode(modes):
    def use(linear, *tensors):
        with modes[0]():
            logits = linear(*tensors)
        with modes[1]():
            return flat_loss(logits[:, 1:]), logits[0].is_inference()

    assert compare(use)


def test_under_a_dispatch_mode():
    def use(linear, *tensors):
        with FlopCounterMode(display=False):
            return finish(flat_loss(linear(*tensors)[:, 1:] * 2), None)

    assert compare(use) == [True]


@pytest.mark.parametrize("how", ["retain_grad", "grad", "inputs"])
def test_the_logits_gradient_asked_for_after_the_loss(how):
    def use(linear, *tensors):
        logits = linear(*tensors)
        loss = flat_loss(logits[:, 1:].tanh())
        if how == "grad":
            return torch.autograd.grad(loss, logits)
        if how == "retain_grad":
            logits.retain_grad()
        torch.autograd.backward(loss, inputs=[logits] if how == "inputs" else None)
        return logits.grad

    assert compare(use)[:2] == [True, False]


def test_a_value_read_through_detach_leaves_backward_in_chunks():
    def use(linear, *tensors):
        logits = linear(*tensors)
        return finish(flat_loss(logits), logits.detach().argmax(-1))

    assert compare(use) == [True, False]


@pytest.mark.parametrize("cut", [torch.Tensor.detach, without_grad(lambda x: x * 1), without_grad(lambda x: x[:])])
def test_no_gradient_crosses_a_cut(cut):
    def use(linear, *tensors):
        logits = linear(*tensors)
        return finish(flat_loss(cut(logits).tanh()) * flat_loss(logits), None)

    assert compare(use)


@pytest.mark.parametrize("of_logits", [False, True])
def test_second_derivatives(of_logits):
    def use(linear, *tensors):
        logits = linear(*tensors)
        capped = STEPS["soft cap"](logits[:, 1:])
        loss = flat_loss(capped, weight=torch.rand(CLASSES), label_smoothing=0.1).square()
        grads = torch.autograd.grad(loss, tensors, create_graph=True)
        penalty = sum(grad.square().sum() for grad in grads)
        return torch.autograd.grad(penalty, [logits, capped] if of_logits else tensors)

    assert compare(use)[0]


def test_backward_twice():
    def use(linear, *tensors):
        loss = flat_loss(linear(*tensors))
        loss.backward(retain_graph=True)
        loss.backward()

    assert compare(use) == [True]


def test_operands_edited_before_the_logits_are_read():
    def use(linear, input, weight, bias):
        offset, scale = torch.rand(CLASSES), torch.tensor(2.0)
        with torch.no_grad():
            logits = linear(input, weight, bias) * scale + offset
            for tensor in (input, bias, offset, scale):
                tensor.zero_()
        weight.data = torch.zeros_like(weight)
        return flat_loss(logits), logits

    assert compare(use) == [True, False]


def test_copied_to_the_host():
    assert compare(lambda linear, *tensors: linear(*tensors).cpu(), partial(operands, DEVICES[1])) == [False]


def test_a_loss_after_the_weight_was_preserved_still_trains_it():
    def use(linear, *tensors):
        logits = linear(*tensors)
        with torch.no_grad():
            preserve_deferred()
        return finish(flat_loss(logits), None)

    assert compare(use) == [True]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("tokens", "computed"), [(4, True), (40, False)])
def test_preserving_keeps_the_smaller_of_logits_and_weight(tokens, computed, mode):
    def use(linear, *tensors):
        with mode():
            logits = linear(*tensors)
            view = logits[1:]
        if logits.requires_grad:
            flat_loss(logits).backward()
        was_deferred = is_deferred(logits)
        preserve_deferred([tensors[0]])
        assert is_deferred(logits) == was_deferred
        preserve_deferred([tensors[1]])
        assert is_deferred(logits) == (was_deferred and not computed)
        tensors[1].data.zero_()
        return logits, view

    assert compare(use, partial(operands, shape=(tokens, 8))).count(False) == 1


def test_dropped_logits_cost_nothing_to_preserve():
    def use(linear, *tensors):
        loss = flat_loss(linear(*tensors).tanh()[1:])
        preserve_deferred()
        loss.backward()

    assert compare(use, partial(operands, shape=(4, 8))) == [True]


def test_a_weight_changed_without_notice_is_an_error():
    input, weight, _ = operands()
    logits = deferred_linear(input, weight, chunk_bytes=2000)
    weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="weight was changed in place"):
        logits.sum()
