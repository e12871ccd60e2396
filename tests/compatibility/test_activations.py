"""Each policy for saved activations, alone and under the user's own checkpointing."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.compatibility.architectures import bert_lora, gpt2, resnet, t5, unet
from tests.compatibility.support import Around, between, cases, regressor
from tests.compatibility.test_layers import FORWARDS, LAYERS, REPARAMETRISED, Stateful
from tests.compatibility.test_modules import GradientPenalty, MetaLearning, RetainedGraph
from tests.models import WIDTH, Regressor, Residual, loader, stack
from tests.parity import Placement, check, engine_of

POLICIES = ["auto", "keep", "offload", "recompute"]
# Small activations are never sent away.
ROOMY = partial(loader, batches=4, size=64)


def lora():
    base = Residual(dropout=0.3).requires_grad_(False)
    adapter = nn.Sequential(nn.Dropout(0.2), nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH))
    return Around(nn.ModuleList([base, adapter]), lambda parts, x: parts[0](x) + parts[1](x))


def edited_outside_torch(layer, x):
    scale = torch.ones(WIDTH)
    scale.numpy()[::2] = 3
    return layer((x * scale.to(x.device)).tanh())


def own_generator(layer, x):
    return layer(x * torch.rand(WIDTH, generator=torch.Generator().manual_seed(2)).to(x.device))


def routed(layer, x):
    chosen = (x[:, 0] > 0).nonzero()[:, 0]
    return x.index_add(0, chosen, layer(x[chosen]))


def quantised(layer, x):
    y = layer(x)
    y.data = y.data.round()
    return layer(y)


TRICKY = {
    **{
        call.__name__: lambda call=call: Around(Residual(), call)
        for call in (edited_outside_torch, own_generator, routed, quantised)
    },
    "in_place": lambda: nn.Sequential(nn.ReLU(inplace=True), Residual(), nn.Dropout(inplace=True)),
    **LAYERS,
    **REPARAMETRISED,
    **{name: lambda call=call: nn.Sequential(Stateful(call), nn.Tanh()) for name, call in FORWARDS.items()},
}


def as_one_block(layer):
    """Repeated modules become the blocks, and only a block with layers in it is recomputed."""
    return between(nn.Sequential(*(Around(layer(), lambda layer, x: layer(x).sin()) for _ in range(2))))


@pytest.mark.parametrize("policy", POLICIES)
def test_dropout_and_batch_norm(placement, policy):
    placement.options["activations"] = policy
    trainer, _ = check(regressor(partial(stack, dropout=0.3, norm=nn.BatchNorm1d), data=ROOMY), placement)
    assert (engine_of(trainer).meter.recompute > 0) == (policy == "recompute")


@pytest.mark.parametrize("where", ["disk", "device"])
def test_offloading_moves_more_than_keeping(where):
    moved = {}
    for policy in ("keep", "offload"):
        trainer, _ = check(regressor(data=ROOMY), Placement.named(where, activations=policy))
        meter = engine_of(trainer).meter
        moved[policy] = meter.disk_written + meter.to_host
    assert moved["offload"] > moved["keep"]


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("policy", ["auto", "offload", "recompute"])
def test_own_checkpointing_over_frozen_blocks_with_lora(placement, policy, reentrant):
    placement.options["activations"] = policy

    class Checkpointed(Regressor):
        def forward(self, x):
            for block in self.net:
                x = checkpoint(block, x.requires_grad_(), use_reentrant=reentrant)
            return x

    check(regressor(lambda: between(lora(), lora()), Checkpointed, data=ROOMY), placement)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_inside_a_block(placement, reentrant):
    placement.options["no_split_module_classes"] = ["Around"]
    call = partial(checkpoint, use_reentrant=reentrant)
    check(regressor(lambda: between(Around(Residual(dropout=0.3, norm=nn.BatchNorm1d), call))), placement)


@pytest.mark.parametrize("layer", **cases(TRICKY))
@pytest.mark.parametrize("where", ["disk", "device"])
def test_recomputing_any_layer(where, layer):
    placement = Placement.named(where, activations="recompute", no_split_module_classes=["Around"])
    check(regressor(partial(as_one_block, layer)), placement, limit_train_batches=2, limit_val_batches=0)


@pytest.mark.parametrize("base", [GradientPenalty, MetaLearning, RetainedGraph])
@pytest.mark.parametrize("policy", ["offload", "recompute"])
@pytest.mark.parametrize("where", ["disk", "device"])
def test_a_graph_that_is_used_twice(where, policy, base):
    check(regressor(partial(stack, dropout=0.3), base, data=ROOMY), Placement.named(where, activations=policy))


@pytest.mark.parametrize("make", [gpt2, t5, resnet, unet])
@pytest.mark.parametrize("policy", ["offload", "recompute"])
@pytest.mark.parametrize("where", ["disk", "device"])
def test_models(where, policy, make):
    """The language models fill their key-value cache in training too."""
    check(make, Placement.named(where, activations=policy), max_steps=2, tolerance=1e-4)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("make", [gpt2, bert_lora])
@pytest.mark.parametrize(("where", "policy"), [("disk", "offload"), ("device", "recompute")])
def test_models_with_their_own_checkpointing(where, policy, make, reentrant):
    def checkpointed():
        module = make()
        module.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return module

    check(checkpointed, Placement.named(where, activations=policy), max_steps=3, tolerance=1e-4)
