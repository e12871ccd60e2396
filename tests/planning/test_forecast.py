import json
import threading
from dataclasses import replace

import pytest
import torch
import transformers
from lightning.pytorch.demos.boring_classes import BoringModel
from torch import nn

from lightning_offload import BudgetError, plan
from lightning_offload.planning.machine import MACHINES
from lightning_offload.planning.prediction import CONTEXT
from lightning_offload.planning.recipes import OPTIMIZERS
from tests.compatibility.quantized import WIDTH, Adapted

GIB = 1 << 30
CPU = replace(MACHINES["4090"], name="CPU", device_memory=None)
PROCESS = {"cpu": GIB}


@pytest.fixture(scope="module")
def llama():
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=6, vocab_size=48000))


@pytest.fixture
def forecast(llama):
    def forecast(**options):
        defaults = {"precision": "bf16-mixed", "sequence_length": 2048, "machine": "4090", "overhead": PROCESS}
        return plan(llama, **defaults | options)

    return forecast


def test_the_largest_batch_fits_and_one_more_does_not(forecast):
    largest = forecast().largest_batch
    result = forecast(batch_size=largest)
    assert result.recomputed > 0.5 and result.logits_in_chunks and result.peaks[0] <= 24 * GIB
    # Scaling a batch of one overstates what the samples share, such as their positions.
    with pytest.raises(BudgetError, match=r"doesn't fit.*The largest batch that fits is \d+\.") as error:
        forecast(batch_size=result.largest_batch + 1)
    assert error.value.place == 0 and result.largest_batch - largest <= 1


@pytest.mark.parametrize(("place", "machine"), [(0, "H100"), ("cpu", CPU)])
def test_the_smallest_budget_works_and_a_little_less_does_not(forecast, place, machine):
    with pytest.raises(BudgetError, match="No smaller batch fits") as error:
        forecast(max_memory={place: 2 * GIB}, machine=machine)
    smallest = error.value.smallest
    assert forecast(max_memory={place: smallest}, machine=machine).smallest[place] == pytest.approx(smallest, abs=9)
    with pytest.raises(BudgetError):
        forecast(max_memory={place: int(0.99 * smallest)}, machine=machine)


@pytest.mark.parametrize(("device", "machine"), [({0: "8GiB"}, "4090"), ({}, CPU)])
def test_the_ram_that_avoids_the_disk_does(forecast, device, machine):
    tight = forecast(max_memory=device | {"cpu": "8GiB"}, machine=machine)
    assert tight.time.bound == "disk_stall" and "TB a day" in str(tight) and "would avoid the disk" in str(tight)
    roomy = forecast(max_memory=device | {"cpu": tight.ram_without_disk}, machine=machine)
    assert not roomy.traffic.disk_written and roomy.time.seconds < tight.time.seconds and "disk" not in str(roomy)
    assert forecast(max_memory=device | {"cpu": int(0.85 * tight.ram_without_disk)}, machine=machine).resident["disk"]


def test_no_ram_avoids_a_disk_that_the_map_names(forecast):
    assert forecast(device_map="disk", max_memory={"cpu": "64GiB"}).ram_without_disk is None
    assert forecast(device_map="disk").budgets["cpu"] < 8 * GIB  # A named machine shows the RAM that it needs.


def test_it_counts_the_context_and_the_process(llama, forecast):
    result = forecast(overhead=None)
    assert result.process[0] == CONTEXT and result.process["cpu"] > GIB
    assert result.peaks["cpu"] == result.process["cpu"] + result.resident["cpu"] + result.working["cpu"]
    assert plan(llama, machine="4090").overhead[0] == 0  # Without a batch, only what is given counts.


def test_a_roomy_device_keeps_everything(forecast, llama):
    result = forecast(machine="H100")
    assert not (result.offloads or result.recomputed or result.logits_in_chunks or any(result.traffic))
    casts = 2 * (llama.num_parameters() - llama.model.embed_tokens.weight.numel())
    expected = CONTEXT + 16 * llama.num_parameters() + casts + result.estimate.peak
    # With a short batch, the peak is the optimizer's temporary copy.
    short = forecast(machine="H100", sequence_length=16)
    assert short.peaks[0] == pytest.approx(CONTEXT + 20 * llama.num_parameters(), rel=1e-3)
    assert result.peaks[0] == pytest.approx(expected, rel=1e-3)


def test_activations_that_overflow_the_device_need_ram_or_disk():
    with torch.device("meta"):
        model = transformers.LlamaModel(transformers.LlamaConfig(hidden_size=1024, intermediate_size=2816))
    options = {"batch_size": 32, "sequence_length": 2048, "precision": "bf16-mixed", "overhead": PROCESS}
    result = plan(model, machine="4090", max_memory={0: "16GiB"}, **options)
    assert result.recomputed == 1 - result.offloaded and GIB < result.offloaded_activations == result.activations["cpu"]
    ram = result.ram_without_disk - GIB
    with pytest.raises(BudgetError) as error:
        plan(model, machine="4090", max_memory={0: "16GiB", "cpu": ram, "disk": 0}, **options)
    assert error.value.place == "disk"


def test_several_devices_share_the_activations(forecast):
    result = forecast(max_memory={0: "24GiB", 1: "24GiB"}, batch_size=4)
    assert result.activations[0] > 4 * GIB < result.activations[1] and not result.recomputed
    assert forecast(batch_size=8).recomputed


def test_devices_that_are_absent_give_sizes_but_no_time(forecast):
    result = forecast(machine=None, max_memory={7: "8GiB", "cpu": "64GiB"})
    assert result.time is None and result.traffic.host_to_device and "Name a machine" in str(result)
    assert json.loads(json.dumps(result.to_dict()))["time"] is None


def test_inference_saves_nothing_and_passes_over_the_weights_once(forecast, llama):
    result = forecast(optimizer=None, device_map="cpu")
    assert not result.estimate.saved and result.estimate.transient >= 2 * 2048 * 48000
    matrices = llama.num_parameters(exclude_embeddings=True)  # Those are looked up on the host.
    assert result.traffic.host_to_device == pytest.approx(2 * matrices, rel=1e-3) and "in 16 bits" in str(result)


class Unknown(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


def test_each_optimizer_is_timed_where_it_runs(forecast):
    options = {"device_map": "cpu", "max_memory": {"cpu": "64GiB"}, "sequence_length": 256}
    adamw, unknown, quantized = (
        forecast(optimizer=each, **options) for each in (torch.optim.AdamW, Unknown, OPTIMIZERS["adamw-8bit"])
    )
    assert "the slow way" in str(unknown) and "the slow way" not in str(adamw) + str(quantized)
    assert unknown.time.bound == "optimizer" and unknown.time.seconds > 2 * adamw.time.seconds
    assert quantized.time.seconds < adamw.time.seconds


class Logging(BoringModel):
    def training_step(self, batch, batch_idx):
        self.last = self.step(batch)
        self.log("loss", self.last.item())
        return {"loss": self.last}


@pytest.mark.parametrize(
    ("make", "batch"),
    [
        (Logging, torch.ones(6, 32)),
        (lambda: nn.Linear(32, 2), torch.ones(6, 32, device="meta")),
        (lambda: nn.Linear(32, 2), [torch.ones(6, 32)]),
        (lambda: nn.Linear(32, 2), transformers.BatchEncoding({"input": torch.ones(6, 32)})),
    ],
)
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_an_example_batch(make, batch, precision):
    model = make()
    result = plan(model, batch=batch, machine="4090", precision=precision)
    assert result.batch_size == 6 and result.estimate.flops == 2 * 2 * 6 * 32 * 2
    assert not hasattr(model, "last") and all(type(p) is nn.Parameter and p.grad is None for p in model.parameters())


def test_weights_that_are_quantized_already():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = nn.Sequential(nn.Linear(64, 256), nn.Linear(256, 256, bias=False).requires_grad_(False))
    options = {"batch": torch.ones(8, 64), "precision": "bf16-mixed", "machine": "4090"}
    named = plan(model, quantize="int8", **options)
    quantize_(model[1], Int8WeightOnlyConfig())
    real = plan(model, **options)
    assert real.resident[0] == pytest.approx(named.resident[0], rel=0.01) and "1.weight" not in real.estimate.casts


@pytest.mark.parametrize("name", ["int8", "nf4", "bnb-4bit", "bnb-int8"])
def test_a_real_base_counts_packed_and_only_a_replayable_one_is_recomputed(name):
    model = nn.Sequential(*(Adapted(name, packed=True) for _ in range(2)))
    kind, result = type(model[0].first), plan(model, batch=torch.ones(8, WIDTH), machine="4090")
    assert result.resident[0] - 16 * sum(p.numel() for p in model.parameters() if p.requires_grad) < 4 * 1.1 * WIDTH**2
    assert bool(result.estimate.inputs) == (name == "int8") and type(model[0].first) is kind
    assert result.estimate.flops > 4 * 2 * 8 * WIDTH**2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"batch_size": 0}, "batch_size=0 is not a count"),
        ({"sequence_length": "2k"}, "sequence_length='2k' is not a count"),
        ({"batch_size": 2, "sequence_length": None}, "needs a sequence_length"),
        ({"batch": torch.ones(1)}, "has its own sizes"),
        ({"activations": "1GiB"}, "follow from the batch"),
        ({"machine": "5090"}, "machine='5090' is unknown"),
        ({"max_memory": {0: "40GiB"}}, "device has 24 GiB"),
        ({"quantize": "int3"}, "quantize='int3' is unknown"),
        ({"quantize": "nf4"}, "frozen linear layers"),
        ({"sequence_length": None, "batch": {"pixels": torch.ones(1)}}, "can't be traced.*takes this batch"),
    ],
)
def test_bad_input(forecast, options, cause):
    with pytest.raises(ValueError, match=cause):
        forecast(**options)


def test_a_model_that_cannot_be_copied():
    model = nn.Linear(2, 2)
    model.lock = threading.Lock()
    with pytest.raises(ValueError, match="can't be copied.*size of the activations"):
        plan(model, batch=torch.ones(1, 2), machine="4090")
