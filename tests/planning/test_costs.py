from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing._internal.two_tensor import TwoTensor

from lightning_offload.planning.blocks import split_model
from lightning_offload.planning.costs import Cost, autocast_weights, count_costs, tensor_bytes

OPTIMIZERS = [
    *(optim.Adadelta, optim.Adafactor, optim.Adagrad, optim.Adam, optim.Adamax, optim.ASGD, optim.Muon),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD, optim.SparseAdam),
    partial(optim.AdamW, amsgrad=True, fused=True),
    partial(optim.RMSprop, centered=True, momentum=0.9),
    partial(optim.SGD, momentum=0.9),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("build", OPTIMIZERS)
def test_predicted_state_is_what_a_step_makes(build, dtype):
    """Also fails if torch changes how `step` is wrapped, or what it needs from its optimizer."""
    model = nn.Linear(7, 5, bias=False, dtype=dtype)
    layout, optimizer = split_model(model), build(model.parameters())
    predicted = count_costs(layout, [optimizer], training=True)["weight"]
    grad = torch.ones_like(model.weight)
    model.weight.grad = grad.to_sparse() if build is optim.SparseAdam else grad
    optimizer.step()
    state = optimizer.state[model.weight].values()
    assert predicted.state == sum(part.nbytes for part in state if torch.is_tensor(part) and part.ndim)
    assert predicted == count_costs(layout, [optimizer], training=True)["weight"]


def test_probing_leaves_no_trace():
    model, calls = nn.Linear(4, 4), []
    optimizer = optim.AdamW(model.parameters())
    optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.register_step_post_hook(lambda *args: calls.append(args))
    before, rng = optimizer.state_dict(), torch.get_rng_state()
    with register_optimizer_step_pre_hook(lambda *args: calls.append(args)), torch.inference_mode():
        count_costs(split_model(model), [optimizer], training=True)
    assert not calls and optimizer.state_dict() == before and torch.equal(rng, torch.get_rng_state())


def test_groups_frozen_tensors_buffers_and_compact_gradients():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LazyLinear(4))
    model[1].weight.requires_grad_(False)
    model[0].scale = nn.Parameter(torch.tensor(1.0))
    groups = [
        {"params": [model[0].weight, model[0].scale, model[1].weight], "momentum": 0.9},
        {"params": model[0].bias},
    ]
    layout = split_model(model)
    costs = count_costs(layout, [optim.SGD(groups)], training=True, compact={"0.weight"})
    assert costs["0.weight"] == Cost(64, 32, 64, widening=32)
    assert costs["0.bias"] == costs["1.bias"] == Cost(16, 16, 0)
    assert costs["1.weight"] == Cost(16, 0, 0)
    assert costs["1.running_mean"] == Cost(16, 0, 0, buffer=True)
    assert costs["2.weight"].total == 0
    assert count_costs(layout, [], training=False)["0.weight"] == Cost(64, 0, 0)


def test_an_unknown_optimizer_is_guessed_until_it_has_state():
    class Custom(optim.Optimizer):
        def step(self):
            raise AssertionError("must not be probed")

    model = nn.Linear(4, 4, bias=False)
    optimizer, layout = Custom(model.parameters(), {}), split_model(model)
    assert count_costs(layout, [optimizer], training=True)["weight"].state == 128
    optimizer.state[model.weight]["moments"] = [torch.zeros(16, dtype=torch.int8)]
    assert count_costs(layout, [optimizer], training=True)["weight"].state == 16


def test_a_wrapper_counts_its_inner_tensors():
    assert tensor_bytes(TwoTensor(torch.zeros(4), torch.zeros(4))) == 32


def test_autocast_weights():
    class Scaled(nn.Linear):
        def forward(self, x):
            return x @ (2 * self.weight)

    convs = nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 1, padding_mode="reflect")
    others = Scaled(4, 4), nn.Linear(4, 4).double(), nn.Embedding(4, 4), nn.Linear(4, 4)
    model = nn.Sequential(nn.Linear(4, 4), *convs, *others)
    model[-1].weight = model[-2].weight
    assert autocast_weights(split_model(model)) == {"0.weight", "1.weight", "5.weight"}  # It is only looked up.
