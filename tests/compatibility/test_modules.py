"""What LightningModules do in their steps and hooks, and how they share their weights."""

import copy
import time
from functools import partial

import pytest
import torch
import torchmetrics
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.func import functional_call
from torch.nn import functional as F

from tests.compatibility.support import Around, between, cases, regressor, snapshot
from tests.models import ADAMW, WIDTH, Regressor, Residual, loader, stack
from tests.parity import Placement, check


class Manual(Regressor):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        optimizer = self.optimizers()
        for shift in range(3):
            self.manual_backward(self.loss([batch[0] + shift, batch[1]]))
            self.seen.append(snapshot(self.net[0].up.weight.grad))
        self.clip_gradients(optimizer, 0.1, "norm")
        optimizer.step()
        optimizer.zero_grad()


class RetainedGraph(Manual):
    def training_step(self, batch, index):
        output = self(batch[0])
        self.manual_backward(output.square().mean(), retain_graph=True)
        output.abs().mean().backward(inputs=list(self.net[0].parameters()))
        self.optimizers().step()
        self.optimizers().zero_grad(set_to_none=False)


class AssignedGradients(Manual):
    def training_step(self, batch, index):
        params = list(self.parameters())
        for param, grad in zip(params, torch.autograd.grad(self.loss(batch), params), strict=True):
            param.grad = grad
        self.optimizers().step()


class Gan(Manual):
    def __init__(self, **options):
        super().__init__(**options)
        self.critic = stack(1, norm=nn.BatchNorm1d)

    def configure_optimizers(self):
        return ADAMW(self.net.parameters()), torch.optim.RMSprop(self.critic.parameters(), eps=1e-2)

    def training_step(self, batch, index):
        losses = (
            lambda: F.softplus(-self.critic(self(batch[0]))).mean(),
            lambda: (F.softplus(self.critic(self(batch[0]).detach())) + F.softplus(-self.critic(batch[1]))).mean(),
        )
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            self.toggle_optimizer(optimizer)
            self.manual_backward(loss())
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)


class Distilled(Regressor):
    def __init__(self, **options):
        super().__init__(**options)
        self.teacher = copy.deepcopy(self.net).requires_grad_(False).eval()

    def loss(self, batch):
        return super().loss([batch[0], self.teacher(batch[1])])


class MovingTeacher(Distilled):
    def loss(self, batch):
        for slow, fast in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            slow.data = 0.9 * slow.data + 0.1 * fast.data
        return super().loss(batch)


class Skipping(Regressor):
    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        return None if index in (0, 2) else loss


class OwnClipping(Regressor):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.seen.append(snapshot(nn.utils.clip_grad_norm_(self.parameters(), 0.1, norm_type=1)))
        nn.utils.clip_grad_value_(self.parameters(), 1e-4)


class ReadingAndEditing(Regressor):
    def on_after_backward(self):
        self.net[0].up.weight.grad[0] = 0
        self.net[1].up.weight.grad = None

    def on_before_optimizer_step(self, optimizer):
        self.log_dict(grad_norm(self, 2))

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        for param in self.parameters():
            param.data.clamp_(-0.2, 0.2)


class TensorHooks(Regressor):
    def on_train_start(self):
        mask = torch.ones(WIDTH, WIDTH, device=self.device).tril()
        self.net[-1].weight.register_hook(lambda grad: grad * mask)
        self.net[0].up.bias.register_post_accumulate_grad_hook(lambda param: self.seen.append(snapshot(param.grad)))


class ModuleHooks(Regressor):
    def on_train_start(self):
        self.net[0].register_forward_pre_hook(lambda module, args: args[0] * module.norm.weight)
        self.net[1].up.register_forward_hook(lambda module, args, output: output + module.bias)
        self.net[1].register_full_backward_hook(lambda module, grads, _: self.seen.append(snapshot(grads[0])))
        self.net[2].register_full_backward_pre_hook(lambda module, grads: (grads[0] * module.norm.weight,))


class WeightPenalty(Regressor):
    def loss(self, batch):
        return super().loss(batch) + 0.01 * sum(param.abs().sum() for param in self.parameters())


class GradientPenalty(Regressor):
    def training_step(self, batch, index):
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
        return self.loss(batch) + slope.square().mean()


class MetaLearning(Regressor):
    def training_step(self, batch, index):
        params = dict(self.net.named_parameters())
        grads = torch.autograd.grad(self.loss(batch), list(params.values()), create_graph=True)
        adapted = {name: param - 0.1 * grad for (name, param), grad in zip(params.items(), grads, strict=True)}
        return F.mse_loss(functional_call(self.net, adapted, batch[1]), batch[0])


class PerSampleGradients(Regressor):
    def training_step(self, batch, index):
        params = {name: param.detach() for name, param in self.net.named_parameters()}
        each = torch.func.grad(lambda params, x: functional_call(self.net, params, x).square().mean())
        self.seen.append(snapshot(torch.vmap(each, (None, 0))(params, batch[0])["0.up.weight"]))
        return self.loss(batch)


class InputJacobian(Regressor):
    def training_step(self, batch, index):
        return self.loss(batch) + torch.func.jacrev(self.net)(batch[0][0]).square().mean()


class OtherMethod(Regressor):
    def forward(self, x):
        return F.linear(self.net[1].forward(self.net[0].down(self.net[0].up(x))), self.net[-1].weight.T)


class ChangingPath(Regressor):
    def forward(self, x):
        for index in [(0, 1), (1, 0, 0), (1,)][self.global_step % 3]:
            x = self.net[index](x)
        return x

    def on_before_optimizer_step(self, optimizer):
        self.seen.append([param.grad is None for param in self.parameters()])


class NewHead(Regressor):
    def on_train_batch_start(self, batch, index):
        if index == 2:
            self.net.append(Residual().to(self.device))
            self.trainer.optimizers[0].add_param_group({"params": self.net[-1].parameters()})


class Measured(Regressor):
    def __init__(self, **options):
        super().__init__(**options)
        self.metrics = nn.ModuleDict({"error": torchmetrics.MeanSquaredError(), "all": torchmetrics.CatMetric()})

    def validation_step(self, batch, index):
        self.metrics["error"](self(batch[0]), batch[1])
        self.metrics["all"].update(batch[0].sum())
        self.log("error", self.metrics["error"])
        total = self.metrics["error"].sum_squared_error
        self.seen.append([total.device == self.device, total.dtype.itemsize, snapshot(self.metrics["all"].compute())])


class Slow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        time.sleep(0.01)
        return grad


def tied():
    net = stack()
    net.insert(0, nn.Linear(WIDTH, WIDTH))
    net[-1].weight = net[0].weight
    return net


def overlapping():
    net = stack()
    net[0].down.weight = nn.Parameter(net[1].up.weight.data.T)
    return net


def odd_sizes():
    return between(Around(nn.Sequential(nn.Linear(WIDTH, 0), nn.Linear(0, 1)), lambda layer, x: x + layer(x)))


STEPS = [Manual, RetainedGraph, AssignedGradients, Gan, Distilled, MovingTeacher, Skipping, OtherMethod, ChangingPath]
HOOKS = [OwnClipping, ReadingAndEditing, TensorHooks, ModuleHooks, NewHead]
AUTOGRAD = [WeightPenalty, GradientPenalty, MetaLearning, PerSampleGradients, InputJacobian]
NETS = {
    "called_twice": lambda: between(*[Residual(norm=nn.BatchNorm1d)] * 2),
    "odd_and_zero_sizes": odd_sizes,
    "slow_backward": lambda: between(Around(Residual(), lambda layer, x: Slow.apply(layer(x)))),
}
CLIPPING = {
    "norm": {"gradient_clip_val": 0.1},
    "value": {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
}


def mixed(placement, first, second):
    homes = {"": "disk", first: "cpu", second: 0 if placement.accelerated else "cpu"}
    return Placement(placement.accelerated, {"device_map": homes}, placement.callback)


@pytest.mark.parametrize("base", STEPS)
def test_steps(placement, base):
    check(regressor(base=base), placement)


@pytest.mark.parametrize("base", HOOKS)
def test_hooks(placement, base):
    check(regressor(base=base), placement, accumulate_grad_batches=2)


@pytest.mark.parametrize("base", AUTOGRAD)
def test_autograd(placement, base):
    check(regressor(base=base), placement)


@pytest.mark.parametrize("net", **cases(NETS))
def test_structures(placement, net):
    check(regressor(net), placement, gradient_clip_val=0.1)


def test_accumulation_with_leftover_batches(placement):
    trainer, _ = check(regressor(data=partial(loader, batches=10)), placement, accumulate_grad_batches=4)
    assert trainer.global_step == 3


@pytest.mark.parametrize("base", [Regressor, OwnClipping])
@pytest.mark.parametrize("flags", **cases(CLIPPING))
def test_clipping_over_mixed_homes(placement, flags, base):
    check(regressor(base=base), mixed(placement, "net.0", "net.1"), **flags)


@pytest.mark.parametrize("head", ["", "net.4"], ids=["default", "net.4"])
def test_tied_weights_in_different_homes(placement, head):
    placement = mixed(placement, "net.1", "net.0")
    placement.options["device_map"][head] = "disk"
    _, module = check(regressor(tied), placement)
    assert module.net[0].weight is module.net[-1].weight


@pytest.mark.parametrize("where", ["disk", "disk-callback"])
def test_two_parameters_on_one_memory(where):
    """Moving to an accelerator parts them under the stock Trainer too."""
    check(regressor(overlapping, optimizer=partial(torch.optim.SGD, lr=0.1)), Placement.named(where))


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_metrics(placement, precision):
    make = regressor(base=Measured, optimizer=partial(torch.optim.SGD, lr=0.125))
    check(make, mixed(placement, "net.0", "net.1"), precision=precision)


class Adapted(nn.Module):
    def __init__(self):
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        super().__init__()
        self.base = nn.Sequential(nn.Linear(WIDTH, WIDTH)).requires_grad_(False)
        quantize_(self.base, Int8WeightOnlyConfig())
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH))

    def forward(self, x):
        return self.base(x) + self.adapter(x)

    def state_dict(self, *args, destination, prefix, **kwargs):
        destination[prefix + "base"] = self.base[0].weight.dequantize()
        return self.adapter.state_dict(*args, destination=destination, prefix=prefix, **kwargs)


@pytest.mark.slow
def test_an_int8_base_with_lora(placement):
    check(regressor(lambda: between(Adapted(), Adapted())), placement)
