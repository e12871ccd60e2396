"""The sizes by name are those of the real packages. A package that isn't installed is skipped."""

import pytest
import torch
from torch import nn

from lightning_offload import plan
from lightning_offload.integrations.deepspeed.algorithms import Lamb, Lion
from lightning_offload.planning.costs import tensor_bytes
from lightning_offload.planning.optimizers import traits_of
from lightning_offload.planning.recipes import OPTIMIZERS, QUANTIZATIONS, update_work

REAL_OPTIMIZERS = [
    ("adamw-8bit", "torchao.optim", "AdamW8bit"),
    ("adamw-4bit", "torchao.optim", "AdamW4bit"),
    ("adamw-fp8", "torchao.optim", "AdamWFp8"),
    ("adamw-8bit", "bitsandbytes.optim", "AdamW8bit"),
    ("lion-8bit", "bitsandbytes.optim", "Lion8bit"),
    ("lion", "lion_pytorch", "Lion"),
    ("schedulefree", "schedulefree", "AdamWScheduleFree"),
    ("lion", Lion.__module__, "Lion"),
    ("lamb", Lamb.__module__, "Lamb"),
    ("muon", "torch.optim", "Muon"),
]


@pytest.mark.parametrize(("name", "package", "kind"), REAL_OPTIMIZERS)
def test_optimizer_state(name, package, kind):
    model = nn.Sequential(nn.Linear(512, 1024, bias=False), nn.Linear(1024, 2, bias=False))
    optimizer = getattr(pytest.importorskip(package), kind)(model.parameters())
    getattr(optimizer, "train", lambda: None)()
    model(torch.ones(512)).sum().backward()
    with torch.compiler.set_stance("force_eager"):
        optimizer.step()
    real, named = (
        plan(model, max_memory={0: "1GB"}, optimizer=each).resident[0] - 8 * (512 + 2) * 1024
        for each in (optimizer, OPTIMIZERS[name])
    )
    assert named == pytest.approx(real, rel=0.01)
    real, named = traits_of(optimizer), traits_of(OPTIMIZERS[name](model.parameters()))
    assert (named.elementwise, bool(named.block)) == (real.elementwise, bool(real.block))


@pytest.mark.parametrize("devices", [{}, {0: "8GiB"}])
@pytest.mark.parametrize("package", ["torchao.optim", "bitsandbytes.optim"])
def test_8_bit_adam_needs_no_more_room_than_adamw(package, devices):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(32000, 2048), *(nn.Linear(2048, 2048) for _ in range(8)))
    options = {"max_memory": devices | {"cpu": "8GiB"}, "device_map": "disk"}
    adamw, quantized = plan(model, **options), plan(model, optimizer=pytest.importorskip(package).AdamW8bit, **options)
    for place in options["max_memory"]:
        assert quantized.working[place] <= adamw.working[place] and quantized.smallest[place] <= adamw.smallest[place]


def torchao_weight(name, layer):
    from torchao import quantization

    if name == "nf4":
        return [quantization.to_nf4(layer.weight.detach())]
    configs = {"int8": quantization.Int8WeightOnlyConfig, "float8": quantization.Float8WeightOnlyConfig}
    quantization.quantize_(layer, configs[name]())
    return [layer.weight]


def bitsandbytes_weight(name, layer):
    functional = pytest.importorskip("bitsandbytes.functional")
    if name == "bnb-int8":
        return functional.int8_vectorwise_quant(layer.weight.detach().half())[:2]
    packed, state = functional.quantize_4bit(layer.weight.detach(), quant_type="nf4")
    return [packed, state.absmax]


@pytest.mark.parametrize("name", QUANTIZATIONS)
def test_quantized_weights(name):
    layer = nn.Linear(1024, 512, bias=False).requires_grad_(False)
    named = plan(layer, max_memory={0: "1GB"}, optimizer=None, quantize=name).resident[0]
    parts = (bitsandbytes_weight if name.startswith("bnb") else torchao_weight)(name, layer)
    assert named == pytest.approx(sum(map(tensor_bytes, parts)), rel=0.01)


def test_muons_products_are_those_that_torch_counts():
    matrix, embedding = nn.Parameter(torch.ones(96, 32)), nn.Parameter(torch.ones(1000, 32))
    matrix.grad = torch.ones_like(matrix)
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        torch.optim.Muon([matrix]).step()
    for optimizer in (torch.optim.Muon([matrix]), OPTIMIZERS["muon"]([matrix, embedding])):
        assert update_work([optimizer]).flops.total() == counter.get_total_flops()
    assert not update_work([OPTIMIZERS["lion"]([matrix])]).flops
