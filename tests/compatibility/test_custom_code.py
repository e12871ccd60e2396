"""Kernels and libraries get from an offloaded weight all that they get from a resident one."""

import gc
from functools import partial

import pytest
import torch
from torch import nn

from tests import parity
from tests.compatibility.support import Around, between, cases, regressor
from tests.models import WIDTH, Regressor, loader, stack
from tests.parity import Placement, check

HOMES = pytest.mark.parametrize("where", ["device", "device-callback", "device_disk"])


def require_one_device(*tensors):
    """Look as a kernel's launcher does, at the memory and without any operator."""
    assert len({tensor.untyped_storage().device for tensor in tensors} | {tensor.device for tensor in tensors}) == 1


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        require_one_device(x, weight)
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        require_one_device(grad, x, weight)
        return grad @ weight, grad.t() @ x if ctx.needs_input_grad[1] else None


class KeptOnTheContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        require_one_device(x, weight)
        ctx.x, ctx.weight = x, weight
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        require_one_device(grad, ctx.weight)
        return grad @ ctx.weight, grad.t() @ ctx.x


class WithSetupContext(Kernel):
    @staticmethod
    def forward(x, weight):
        require_one_device(x, weight)
        return x @ weight.t()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)


class FusedLoss(torch.autograd.Function):
    """Computes both gradients in the forward, into buffers made like the inputs."""

    @staticmethod
    def forward(ctx, x, weight):
        x_grad, weight_grad = torch.zeros_like(x), torch.zeros_like(weight)
        require_one_device(x, weight, weight_grad)
        y = x @ weight.t()
        ctx.save_for_backward(x_grad.addmm_(y, weight), weight_grad.addmm_(y.t(), x))
        return y.square().sum() / 2

    @staticmethod
    def backward(ctx, grad):
        return tuple(grad * each for each in ctx.saved_tensors)


@torch.library.custom_op("offload_tests::product", mutates_args=())
def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    require_one_device(x, weight)
    return x @ weight.t()


product.register_autograd(Kernel.backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))

USES = {
    "saved": Kernel.apply,
    "on_the_context": lambda x, weight: KeptOnTheContext.apply(x, weight),
    "setup_context": lambda x, weight: WithSetupContext.apply(x, weight),
    "fused_loss": lambda x, weight: x + FusedLoss.apply(x, weight) / 100,
    # A view that autograd doesn't record is one of the real weight, on the host.
    "view": lambda x, weight: Kernel.apply(x, weight.t() if weight.t().grad_fn else weight),
    "twice": lambda x, weight: Kernel.apply(Kernel.apply(x, weight), weight),
    "custom_operator": product,
}


@HOMES
@pytest.mark.parametrize("trainable", [True, False], ids=["trainable", "frozen"])
@pytest.mark.parametrize("use", **cases(USES))
def test_a_weight_handed_to_a_kernel_outside_its_block(where, use, trainable):
    class Headless(Regressor):
        def __init__(self, **options):
            super().__init__(**options)
            self.head = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(trainable)

        def forward(self, x):
            return use(self.net(x), self.head.weight)

    check(regressor(partial(stack, 1), Headless, data=loader), Placement.named(where))


@HOMES
def test_a_tied_weight_handed_to_a_kernel_from_inside_another_block(where):
    def net():
        first = nn.Linear(WIDTH, WIDTH)
        return between(first, Around(nn.Linear(WIDTH, WIDTH), lambda layer, x: Kernel.apply(layer(x), first.weight)))

    placement = Placement.named(where, no_split_module_classes=["Around"])
    check(regressor(net, data=loader), placement, accumulate_grad_batches=2)


class Packed(nn.Parameter):
    """Stands for a quantised weight, which carries what is needed to unpack it."""

    def unpack(self):
        return self * self.scale


class Unpacking(nn.Linear):
    def __init__(self, trainable):
        super().__init__(WIDTH, WIDTH)
        self.weight = Packed(self.weight.data, trainable)
        self.weight.scale, self.weight.calls, self.bias.shift = 0.5, 0, 0.25

    def forward(self, x):
        assert isinstance(self.weight, Packed) and isinstance(self.bias, nn.Parameter)
        assert self.weight.is_leaf and self.weight.device == x.device
        self.weight.calls += 1
        return nn.functional.linear(x, self.weight.unpack(), self.bias + self.bias.shift)


class Reregistering(Unpacking):
    def forward(self, x):
        self.weight = self.weight  # As a library does that repairs its weight when it is first used.
        return super().forward(x)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("trainable", [True, False], ids=["trainable", "frozen"])
@pytest.mark.parametrize("layer", [Unpacking, Reregistering])
def test_a_parameter_has_its_class_and_attributes_in_the_forward(placement, layer, trainable, precision):
    def run(trainer, module):
        before = module.net[1].weight
        trainer.fit(module)
        assert module.net[1].weight is before
        module.seen.append(before.calls)

    make = regressor(lambda: between(layer(trainable)), optimizer=partial(torch.optim.SGD, lr=2**-4))
    check(make, placement, run=run, precision=precision)


def test_a_forward_can_look_its_parameter_up_by_identity(placement):
    def net():
        layer = nn.Linear(WIDTH, WIDTH)
        scales = {layer.weight: 0.5}
        return between(Around(layer, lambda layer, x: layer(x) * scales[layer.weight]))

    placement.options["no_split_module_classes"] = ["Around"]
    check(regressor(net), placement)


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("where", ["disk", "device", "device-callback"])
def test_layerwise_casting_of_a_frozen_base(where, storage):
    hooks = pytest.importorskip("diffusers.hooks")

    def net():
        base = stack(2).requires_grad_(False)
        hooks.apply_layerwise_casting(base, storage, torch.float32, skip_modules_pattern=("norm",))
        return between(base)

    def run(trainer, module):
        trainer.fit(module)
        assert module.net[1][0].up.weight.dtype == storage
        module.float()  # torch compares no 8-bit floats with a tolerance.

    check(regressor(net, data=loader), Placement.named(where), run=run)


def test_hooks_that_change_a_weights_dtype_around_the_forward(placement):
    def net():
        layer = nn.Linear(WIDTH, WIDTH).requires_grad_(False).bfloat16()
        layer.register_forward_pre_hook(lambda layer, _: layer.float() and None)
        layer.register_forward_hook(lambda layer, *_: layer.bfloat16() and None)
        return between(layer)

    check(regressor(net, data=loader), placement)


@pytest.mark.skipif(parity.ON_CUDA, reason="the model is smaller than CUDA's own needs")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_leave_no_weights_on_the_device(kind):
    """They keep a list of their weights, which would hold on to each layer's device copies."""
    width = 128

    def net():
        return nn.Sequential(*(Around(kind(width, width), lambda cell, x: x + cell(x)[0] / 4) for _ in range(24)))

    def run(trainer, module):
        gc.collect()  # The stock run's tensors.
        parity.reset_devices()
        trainer.fit(module)

    budget = sum(param.nbytes for param in net().parameters()) * 2 // 3
    make = regressor(net, data=partial(loader, batches=4, size=2, width=width))
    check(make, Placement.named("device", max_memory={0: budget}), run=run, limit_val_batches=0, tolerance=1e-4)
    assert parity.device_peak(0) <= budget
