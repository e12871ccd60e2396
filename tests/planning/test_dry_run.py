from functools import partial

import accelerate
import pytest
import torch
import transformers
from torch import nn

from lightning_offload.planning.dry_run import plan
from lightning_offload.planning.sizes import BudgetError


@pytest.fixture(scope="module")
def llama():
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=16))


@pytest.mark.parametrize(
    ("options", "per_parameter"),
    [
        ({}, 16),
        ({"optimizer": None}, 4),
        ({"optimizer": partial(torch.optim.SGD, momentum=0.9)}, 12),
        ({"optimizer": torch.optim.Adagrad}, 12),
        ({"precision": "bf16-true"}, 8),
        ({"precision": 16}, 16),
    ],
)
def test_bytes_follow_the_optimizer_and_precision(options, per_parameter):
    model = nn.Linear(8, 8, bias=False)
    assert plan(model, max_memory={0: "1GB"}, **options).resident[0] == 64 * per_parameter
    assert model.weight.dtype == torch.float32 and model.weight.grad is None


def test_an_optimizer_object_counts_only_its_parameters():
    model = nn.Linear(8, 8)
    assert plan(model, max_memory={3: "1GB"}, optimizer=torch.optim.Adam([model.bias])).resident[3] == 72 * 8 + 8 * 8


@pytest.mark.parametrize("budgets", [{0: "24GiB"}, {0: "8GiB", 1: "4GiB"}, {0: "80GiB", 1: "80GiB"}])
@pytest.mark.parametrize("ram", ["8GiB", "64GiB"])
def test_a_map_goes_back_in_under_the_same_budgets(llama, budgets, ram):
    budgets = budgets | {"cpu": ram}
    first = plan(llama, max_memory=budgets, no_split_module_classes=["LlamaDecoderLayer"])
    assert (
        plan(llama, first.device_map, budgets, no_split_module_classes=["LlamaDecoderLayer"]).device_map
        == first.device_map
    )


@pytest.mark.parametrize("no_split", [None, ["LlamaDecoderLayer"]])
def test_accelerates_maps_work(llama, no_split):
    budgets = {0: "3GiB", 1: "3GiB", "cpu": "4GiB"}
    device_map = accelerate.infer_auto_device_map(llama, budgets, no_split_module_classes=no_split)
    homes = plan(llama, device_map, {0: "80GiB", 1: "80GiB", "cpu": "80GiB"}).homes
    assert {home.weight for home in homes.values()} == {0, 1, "cpu", "disk"}
    for name, place in device_map.items():
        assert all(home.weight == place for key, home in homes.items() if f"{key}.".startswith(f"{name}."))


def test_activations_and_overhead_take_room(llama):
    result = plan(llama, max_memory={0: "24GiB", "cpu": "64GiB"}, activations="4GiB", overhead={0: "1GiB"})
    assert 17 * 2**30 < result.resident[0] + result.working[0] <= 19 * 2**30
    assert "model.layers.0-15" in str(result) and len(str(result).splitlines()) < 20


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"precision": "fp8"}, ValueError, "precision='fp8'"),
        ({"optimizer": 3}, TypeError, "optimizer=3"),
        ({"activations": "lots"}, ValueError, "activations.*'lots'"),
        ({"max_memory": {0: "1MiB"}}, BudgetError, "smallest budget"),
    ],
)
def test_bad_input(llama, options, error, cause):
    with pytest.raises(error, match=cause):
        plan(llama, **options)
