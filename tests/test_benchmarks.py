import json
import math
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from pytest import approx

from benchmarks import simulated
from benchmarks.modelled.cases import CASES, GIB, LLAMA_1B, LLAMA_3B, LLAMA_8B, MACHINES, Case
from benchmarks.modelled.limit import limit
from benchmarks.modelled.systems import build
from tests import sim

PARAMETERS = LLAMA_8B.parameters
# Each test slows down what it is about.
FAST = sim.Machine(1024 * GIB, 1e22, 1e20, link=1e19, cores=8, ram_bandwidth=1e20, disk=1e19)
# So few tokens that activations weigh nothing, on a device with room for the running layers alone.
STREAMED = Case(LLAMA_8B, tokens=1, device_budget=6 * LLAMA_8B.layer_weights + (1 << 20))


def benchmark(*arguments):
    """The simulator can't stand beside CUDA."""
    command, environment = [sys.executable, "-m", *arguments], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def table(text):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| ")]
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


def test_the_shapes_have_llamas_parameters():
    assert [shape.parameters for shape in (LLAMA_1B, LLAMA_3B, LLAMA_8B)] == [1235814400, 3212749824, 8030261248]


@pytest.mark.parametrize("name", ["1B 2k in 6 GiB", "LoRA 8B 2k in 10 GiB"])
def test_a_shrunk_model_has_the_full_ones_sizes_to_scale(name):
    case = CASES[name]
    params = list(build(case.shrunk(32)).parameters())
    assert 1024 * sum(param.numel() for param in params) == approx(case.model.parameters + case.adapters, rel=2e-3)
    trained = sum(param.numel() for param in params if param.requires_grad)
    assert 1024 * trained == approx(case.adapters or case.model.parameters, rel=2e-3)


@pytest.mark.parametrize(("lora_rank", "passes"), [(0, 3), (1, 2)])
def test_the_limit_of_a_model_that_fits_is_its_arithmetic(lora_rank, passes):
    case = Case(LLAMA_1B, tokens=16, accumulate=4, lora_rank=lora_rank)
    assert limit(replace(FAST, flops=1e12), case) == approx(passes * 2 * LLAMA_1B.parameters * 64 / 1e12, rel=2e-3)


@pytest.mark.parametrize(
    ("slow", "changes", "nbytes"),
    [
        ("link", {}, 2 + 2),  # The gradient comes down while the weight goes up.
        ("link", {"accumulate": 3}, 3 * (2 + 2)),
        ("link", {"lora_rank": 1}, 2 + 2),
        ("link", {"device_budget": STREAMED.device_budget + 14 * PARAMETERS}, 0),
        ("ram_bandwidth", {}, 3 * 2 + 12 + 12 + 2),  # The update is cheaper on the device.
        ("disk", {"ram_budget": 14 * PARAMETERS + GIB}, 0),
        ("disk", {"ram_budget": 6 * PARAMETERS}, 2 * 8),
    ],
)
def test_the_limit_by_the_bytes_on_the_one_slow_resource(slow, changes, nbytes):
    seconds = limit(replace(FAST, **{slow: PARAMETERS}), replace(STREAMED, **changes))
    assert seconds == approx(nbytes, abs=0.03)


def test_clipping_keeps_the_update_from_overlapping_backward():
    # Forward takes 1 s and backward 2. Either update takes 10 s or more, and hides only the forward.
    matrices = PARAMETERS - LLAMA_8B.vocabulary * LLAMA_8B.hidden
    machine = replace(FAST, flops=2 * matrices, ram_bandwidth=2.8 * PARAMETERS)
    assert limit(machine, STREAMED) == approx(10 + 2, abs=0.02)


def test_activations_are_recomputed_or_offloaded_whichever_costs_less():
    case = Case(LLAMA_8B, sequences=64, lora_rank=1, device_budget=80 * GIB)
    machine = replace(FAST, flops=1e14)
    kept = limit(replace(machine, device_memory=4096 * GIB), replace(case, device_budget=None))
    assert limit(machine, case) == approx(kept)
    assert 1.4 * kept < limit(replace(machine, link=1e3), case) < 1.5 * kept


def test_there_is_no_limit_where_nothing_fits():
    assert limit(FAST, replace(STREAMED, device_budget=GIB)) is None


def test_the_modelled_table():
    (row,) = json.loads(benchmark("benchmarks.modelled", "--machine", "H100", "--case", "5", "--json"))
    assert (row["machine"], row["case"]) == ("H100", "1B 2k in 6 GiB")
    assert row["limit_s"] == approx(limit(MACHINES["H100"], CASES[row["case"]]))
    assert row["limit_s"] < min(row["step_s"], row["fsdp2_s"])
    assert row["busy_s"][row["bound"]] <= row["step_s"]
    assert min(row["bytes_per_parameter"][link] for link in ("up", "down")) > 1
    assert (row["resident_s"], row["resident_note"]) == (None, "does not fit")


def test_the_gpu_benchmark_runs_at_toy_size():
    rows = table(
        benchmark("benchmarks.gpu", "--toy", "--modelled", "--systems", "strategy", "resident", "fsdp2", "zero-2")
    )
    peaks = {row["system"]: float(row["device, GiB"]) * GIB for row in rows if not row["note"]}
    assert max(peaks["strategy"], peaks["fsdp2"]) <= 3 << 20 < peaks["resident"]
    for row in rows:
        if row["system"] in peaks:
            assert min(float(row["s/step"]), float(row["modelled s/step"])) > 0
        else:
            assert row["note"] == "missing: it needs a real GPU"


@pytest.mark.parametrize(
    ("losses", "reserved", "count"),
    [({"a": 1.00001}, 10, 0), ({"a": 1.001}, 10, 1), ({"a": math.nan}, 10, 1), ({}, 10, 1), ({"a": 1.0}, 11, 1)],
)
def test_what_fails_the_simulated_fine_tune(losses, reserved, count):
    assert len(simulated.faults({"a": 1.0}, losses, 1e-4, reserved, budget=10)) == count


@pytest.mark.network
def test_the_readmes_fine_tune_on_the_simulated_accelerator():
    *losses, peaks = table(benchmark("benchmarks.simulated", "--steps", "3", "--length", "64"))
    assert len(losses) == 3 + 2
    assert float(peaks["stock Trainer"].removesuffix("GiB")) > 1.5
