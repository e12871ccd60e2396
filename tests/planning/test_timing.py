from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn

from lightning_offload.planning.blocks import split_model
from lightning_offload.planning.costs import count_costs
from lightning_offload.planning.machine import MACHINES, measure_machine, named_machine
from lightning_offload.planning.placement import make_plan
from lightning_offload.planning.result import Copies
from lightning_offload.planning.timing import Workload, device_share, host_passes, step_time
from lightning_offload.planning.work import Work

CARD = MACHINES["4090"]
N = 8 * 4096**2


def predict(place, forward_seconds, devices=(0,), machine=CARD, narrow=True, copies=None, **options):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(8)))
    layout = split_model(model)
    cast = layout.tensors if narrow else ()
    costs = count_costs(layout, [torch.optim.AdamW(model.parameters())], training=True, cast=cast)
    plan = make_plan(layout, costs, devices=devices, budgets={}, overhead={}, activations={}, device_map={"": place})
    plan = replace(plan, copies=dict.fromkeys(costs, copies or Copies()))
    forward = Work(Counter(matmul16=int(forward_seconds * machine.flops["matmul16"])))
    return step_time(plan, Workload(costs, forward, forward * 2, **options), machine)


def test_enough_work_hides_the_copies_and_the_update():
    time = predict("cpu", 1)
    assert time.seconds == pytest.approx(3) and time.bound == "compute"


@pytest.mark.parametrize(
    ("options", "up", "down"),
    [
        ({"narrow": False}, 32, 16),
        ({}, 32, 8),
        ({"copies": Copies(True, "cpu")}, 16, 8),
        ({"copies": Copies(True, "cpu", cached=True)}, 2, 8),
        ({"copies": Copies(True, "cpu", cached=True, summed=True)}, 2, 4),
    ],
)
def test_the_bytes_that_cross_the_link_for_four_batches(options, up, down):
    host_updates_all = replace(CARD, ram_bandwidth=1e30)
    assert predict("cpu", 1, machine=host_updates_all, accumulate=4, **options).traffic == (up * N, down * N, 0, 0)


def test_with_little_work_the_update_bounds_the_forward_and_the_link_the_backward():
    time = predict("cpu", 0.003)
    share = device_share(CARD, 2, fused=True)
    through_ram = 4 + share * (16 + 12) + (1 - share) * 4 * host_passes(2, fused=True)
    assert time.seconds - 4 * N / CARD.link == pytest.approx(through_ram * N / CARD.ram_bandwidth)
    assert time.bound == "optimizer"


def test_accumulation_moves_the_weights_for_each_batch_and_updates_once():
    one, four = predict("cpu", 0.02), predict("cpu", 0.02, accumulate=4)
    assert four.traffic.host_to_device - one.traffic.host_to_device == 3 * 8 * N
    assert four.parts["optimizer"] == pytest.approx(one.parts["optimizer"]) and one.parts["optimizer"] > 0.02


def test_the_disk():
    time = predict("disk", 1e-6)
    # The weights twice for the passes, then all 16 bytes for the update. Gradients are written too.
    assert (time.traffic.disk_read, time.traffic.disk_written) == (24 * N, 16 * N)
    assert time.seconds == pytest.approx(40 * N / 6e9) and time.bound == "disk_stall"
    assert time.written_per_day == pytest.approx(0.4 * 6e9 * 86400)


def test_a_cpu_updates_and_computes_in_turn_and_has_no_link():
    time = predict("disk", 1, devices=(), narrow=())
    assert time.parts["optimizer"] == pytest.approx(40 * N / CARD.ram_bandwidth)
    assert time.parts["disk_stall"] == pytest.approx(40 * N / CARD.ram_bandwidth)  # Its bytes pass through RAM.
    assert 3 < time.parts["compute"] < 3.01  # With the engine's Python, and its copies of the gradients.
    assert time.traffic[:2] == (0, 0)


def test_recomputation_and_offloaded_activations_cost_time():
    assert predict(0, 1, recompute=Work(Counter(matmul16=70 * 10**12))).parts["recompute"] == pytest.approx(0.5)
    assert predict(0, 1, activations_to_host=50 * 10**9).parts["link_stall"] == pytest.approx(1, rel=0.1)


def test_names_as_people_type_them():
    assert named_machine("RTX 4090") is named_machine(4090) is CARD and named_machine("h100").name == "H100"
    with pytest.raises(ValueError, match="'4090' or 'H100'"):
        named_machine("A100")


@pytest.mark.slow
def test_this_machine_is_measured_without_leaving_anything(tmp_path):
    random = torch.get_rng_state()
    machine = measure_machine(torch.device("cpu"), tmp_path / "not" / "made")
    speeds = [*machine.flops.values(), machine.device_bandwidth, machine.ram_bandwidth, machine.launch]
    assert all(0 < speed < float("inf") for speed in (*speeds, machine.disk_read, machine.disk_write))
    assert not list(tmp_path.iterdir()) and torch.equal(random, torch.get_rng_state())
    assert replace(machine, disk_read=float("inf"), disk_write=float("inf")) == measure_machine(torch.device("cpu"))
