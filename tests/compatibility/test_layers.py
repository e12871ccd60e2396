"""The layers of torch.nn, and the ways in which a forward can reach or change its own state."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize, prune, rnn

from tests.compatibility.support import Around, between, cases, on, regressor
from tests.models import WIDTH, Residual
from tests.parity import DEVICE, Placement, assert_close, assert_offloaded, check, outcome


def linear():
    return nn.Linear(WIDTH, WIDTH)


def shaped(layer, *shape):
    return Around(layer, lambda layer, x: layer(x.view(len(x), *shape)).reshape(len(x), -1))


def tokens(x):
    return (x.detach().abs() * 7).long() % 20


def packed(layer, x):
    sequences = rnn.pack_padded_sequence(x.view(4, 3, 4), [2, 3, 1, 3], batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(layer(sequences)[0], batch_first=True)[0].flatten(1)


def attend(layer, x):
    return layer(*[x.view(4, 3, 4)] * 3)[0].flatten(1)


def padded_encoder(layer, x):
    padding = torch.arange(3, device=x.device) >= torch.tensor([[3], [2], [3], [1]], device=x.device)
    return layer(x.view(4, 3, 4), src_key_padding_mask=padding).flatten(1)


def encoder_layer():
    return nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)


LAYERS = {
    "lstm_packed": lambda: Around(nn.LSTM(4, 2, 2, bidirectional=True, dropout=0.2), packed),
    "gru_packed": lambda: Around(nn.GRU(4, 4), packed),
    "rnn_packed": lambda: Around(nn.RNN(4, 4), packed),
    "lstm_cell": lambda: Around(nn.LSTMCell(WIDTH, WIDTH), lambda cell, x: cell(x, cell(x))[0]),
    "embedding_max_norm": lambda: Around(
        nn.Embedding(20, WIDTH, padding_idx=0, max_norm=1.0), lambda layer, x: x + layer(tokens(x)).mean(1)
    ),
    "embedding_bag": lambda: Around(
        nn.EmbeddingBag(20, WIDTH, mode="sum", max_norm=2.0), lambda layer, x: layer(tokens(x), per_sample_weights=x)
    ),
    "conv1d": lambda: shaped(nn.Conv1d(4, 4, 3, padding=1, groups=2), 4, 3),
    "conv_transpose": lambda: shaped(nn.ConvTranspose2d(3, 3, 3, padding=1), 3, 2, 2),
    "channels_last": lambda: shaped(
        nn.Sequential(nn.Conv2d(3, 5, 3, padding=1), nn.BatchNorm2d(5), nn.Conv2d(5, 3, 1)), 3, 2, 2
    ).to(memory_format=torch.channels_last),
    "batch_norm": lambda: nn.Sequential(Residual(norm=nn.BatchNorm1d), nn.BatchNorm1d(WIDTH, momentum=None)),
    "instance_norm": lambda: shaped(nn.InstanceNorm1d(3, affine=True, track_running_stats=True), 3, 4),
    "other_norms": lambda: nn.Sequential(nn.GroupNorm(3, WIDTH), nn.RMSNorm(WIDTH), nn.PReLU(), nn.RReLU()),
    "bilinear": lambda: Around(nn.Bilinear(WIDTH, WIDTH, WIDTH), lambda layer, x: layer(x, x)),
    "adaptive_softmax": lambda: Around(
        nn.AdaptiveLogSoftmaxWithLoss(WIDTH, WIDTH, [4, 8], div_value=2), lambda layer, x: layer.log_prob(x)
    ),
    "attention": lambda: Around(nn.MultiheadAttention(4, 2, add_bias_kv=True, batch_first=True), attend),
    "encoder": lambda: Around(nn.TransformerEncoder(encoder_layer(), 2, enable_nested_tensor=False), padded_encoder),
    "transformer": lambda: Around(
        nn.Transformer(4, 2, 1, 1, 8, batch_first=True), lambda layer, x: layer(*[x.view(4, 3, 4)] * 2).flatten(1)
    ),
    "parameter_list": lambda: Around(
        nn.ParameterList([torch.randn(WIDTH), torch.tensor(0.5)]), lambda params, x: x * params[0] + params[1]
    ),
    "complex": lambda: Around(nn.Linear(WIDTH, WIDTH, dtype=torch.cfloat), lambda layer, x: layer(x + 0j).abs()),
    "scripted": lambda: torch.jit.script(nn.Sequential(linear(), nn.Tanh())),
}


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


def cached(layer, x):
    with parametrize.cached():
        return layer(layer(x))


REPARAMETRISED = {
    "custom_cached": lambda: Around(parametrize.register_parametrization(linear(), "weight", Symmetric()), cached),
    "orthogonal": lambda: parametrizations.orthogonal(linear()),
    "weight_norm": lambda: parametrizations.weight_norm(linear()),
    "spectral_norm": lambda: Around(parametrizations.spectral_norm(linear()), lambda layer, x: layer(layer(x))),
    "weight_norm_hook": lambda: nn.utils.weight_norm(linear()),
    "spectral_norm_hook": lambda: nn.utils.spectral_norm(linear()),
    "pruned": lambda: prune.l1_unstructured(linear(), "weight", 0.5),
    "recurrent_weight_norm": lambda: Around(parametrizations.weight_norm(nn.GRU(4, 4), "weight_hh_l0"), packed),
}


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x


class ProductOnContext(Product):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.weight, grad.T @ ctx.x


class Stateful(nn.Linear):
    """A linear layer with a mask and a running mean, whose forward is `call(self, x)`."""

    def __init__(self, call):
        super().__init__(WIDTH, WIDTH)
        self.call = call
        self.register_buffer("mask", torch.ones(WIDTH, WIDTH).tril())
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        return self.call(self, x)

    def plain(self, x):
        return F.linear(x, self.weight, self.bias)


def mask_in_place(self, x):
    self.weight.data *= self.mask
    return self.plain(x)


def mask_by_assignment(self, x):
    self.weight.data = self.weight.data * self.mask
    return self.plain(x)


def clamp_without_grad(self, x):
    with torch.no_grad():
        self.weight.clamp_(-0.1, 0.1)
    return self.plain(x)


def clamp_through_parameters(self, x):
    for param in self.parameters():
        param.data.clamp_(-0.1, 0.1)
    return self.plain(x)


def binarise_and_restore(self, x):
    real = self.weight.data.clone()
    self.weight.data.sign_().mul_(0.1)
    y = self.plain(x)
    self.weight.data.copy_(real)
    return y


def reassign_buffer(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
    return self.plain(x - self.mean)


def grow_buffer(self, x):
    self.register_buffer("mean", torch.cat([self.mean, x.detach().mean(0)]))
    return self.plain(x - self.mean.mean())


def assign_buffer_data(self, x):
    self.mean.data = self.mean + x.detach().mean(0)
    return self.plain(x * self.mean)


def read_gradient(self, x):
    return self.plain(x) + (0 if self.weight.grad is None else self.weight.grad.sum(0))


def freeze_itself(self, x):
    self.bias.requires_grad = not self.bias.requires_grad
    return self.plain(x)


def inner_gradient(self, x):
    if not torch.is_grad_enabled():
        return x
    (grad,) = torch.autograd.grad(self.plain(x).square().mean(), self.weight, create_graph=True)
    return F.linear(x, self.weight - 0.1 * grad, self.bias)


def inner_gradient_of_parameters(self, x):
    if not torch.is_grad_enabled():
        return x
    weight, bias = torch.autograd.grad(self.plain(x).square().mean(), list(self.parameters()), create_graph=True)
    return F.linear(x, self.weight - 0.1 * weight, self.bias - 0.1 * bias)


FORWARDS = {
    "function": lambda self, x: Product.apply(x, self.weight),
    "function_on_context": lambda self, x: ProductOnContext.apply(x, self.weight),
    "made_like_the_weight": lambda self, x: self.plain(x.to(self.weight)) + self.weight.new_ones(WIDTH),
    "moved_to_first_parameter": lambda self, x: self.plain(x.to(next(self.parameters()).device)),
    "vmap": lambda self, x: torch.vmap(self.plain)(x),
    **{
        call.__name__: call
        for call in (
            mask_in_place,
            mask_by_assignment,
            clamp_without_grad,
            clamp_through_parameters,
            binarise_and_restore,
            reassign_buffer,
            grow_buffer,
            assign_buffer_data,
            read_gradient,
            freeze_itself,
            inner_gradient,
            inner_gradient_of_parameters,
        )
    },
}


@pytest.mark.parametrize("layer", **cases(LAYERS))
def test_layers(placement, layer):
    check(regressor(lambda: between(layer())), placement, val_check_interval=2)


@pytest.mark.parametrize("layer", **cases(REPARAMETRISED))
def test_reparametrised_weights(placement, layer):
    check(regressor(lambda: between(layer())), placement, val_check_interval=2)


@pytest.mark.parametrize("call", **cases(FORWARDS))
def test_a_forward_that_reaches_its_own_state(placement, call):
    check(regressor(lambda: between(Stateful(call))), placement)


def test_lazy_modules(placement):
    outcomes = []
    for build in (placement.stock, placement.offloaded):
        torch.manual_seed(0)
        module = regressor(lambda: between(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.LazyLinear(WIDTH)))()
        trainer = build()
        trainer.fit(module)
        outcomes.append(outcome(trainer, module))
    assert_close(outcomes[1], outcomes[0])
    assert_offloaded(trainer, placement)


@pytest.mark.parametrize("optimizer", [torch.optim.SparseAdam, torch.optim.Adagrad, torch.optim.SGD])
@pytest.mark.parametrize("where", ["disk", "disk-callback"] + ["device"] * (DEVICE == "cuda"))
def test_sparse_gradients(where, optimizer):
    def net():
        return Around(nn.Embedding(20, WIDTH, sparse=True), lambda layer, x: layer(tokens(x)).mean(1))

    make = regressor(net, optimizer=lambda params: optimizer(params, lr=0.1))
    check(make, Placement.named(where), accumulate_grad_batches=2)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_recurrent_layer_can_be_copied_in_mid_run(placement, clone):
    def look(trainer, module):
        module.seen.append(clone(module.net).state_dict())

    make = regressor(lambda: between(LAYERS["gru_packed"]()))
    check(make, placement, callbacks=lambda: [on(on_train_batch_end=look)])
