"""The cost model's choice of what a device's room is used for."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_offload.planning.blocks import split_model
from lightning_offload.planning.choosing import Goal, workload_under
from lightning_offload.planning.costs import count_costs
from lightning_offload.planning.machine import MACHINES
from lightning_offload.planning.placement import make_plan
from lightning_offload.planning.timing import Workload, step_time
from lightning_offload.planning.work import Work

CARD = MACHINES["4090"]
LAYERS, WIDTH = 48, 8192
N = LAYERS * WIDTH**2
MODEL = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False, device="meta") for _ in range(LAYERS)))
LAYOUT = split_model(MODEL)
COSTS = count_costs(LAYOUT, [torch.optim.AdamW(MODEL.parameters())], training=True, cast=LAYOUT.tensors)


def planned(room, tokens, accumulate=1, saved=0, machine=CARD, choose=True):
    """Return the plan and its time. `room` and `saved` are in bytes a parameter."""
    forward, wanted = Work(Counter(matmul16=2 * N * tokens), kernels=LAYERS), int(saved * N)
    workload = Workload(COSTS, forward, forward * 2, forward, accumulate=accumulate)
    sizes = {"budgets": {0: int(room * N)}, "overhead": {}, "activations": {0: wanted}}
    plan = make_plan(LAYOUT, COSTS, devices=[0], goal=Goal(workload, machine, True) if choose else None, **sizes)
    return plan, step_time(plan, workload_under(plan, workload, wanted - plan.activations[0], wanted), machine)


@pytest.mark.parametrize("accumulate", [8, 64])
def test_room_for_copies_but_not_for_the_state_makes_accumulation_free(accumulate):
    host_updates_all = replace(CARD, ram_bandwidth=1e30)
    _, time = planned(7, 256, accumulate, machine=host_updates_all)
    assert 0 < time.traffic.host_to_device <= 2 * N and 0 < time.traffic.device_to_host <= 4 * N


def test_one_short_batch_is_best_served_by_keeping_whole_tensors():
    plan, _ = planned(7, 256)
    assert sum(homes.state == 0 for homes in plan.homes.values()) >= LAYERS // 3
    assert not any(copies.summed for copies in plan.copies.values())


@pytest.mark.parametrize(("link", "offloaded"), [(1e12, 1), (1e9, 0)])
def test_activations_are_offloaded_where_the_link_is_faster_than_recomputing(link, offloaded):
    machine = replace(CARD, link=link, ram_bandwidth=1e30)
    assert planned(1, 65536, saved=20, machine=machine)[0].offloaded == offloaded


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.floats(0.6, 20), st.integers(16, 50_000), st.integers(1, 8), st.floats(0, 8))
def test_a_choice_fits_and_is_no_slower_than_keeping_the_most(room, tokens, accumulate, saved):
    plan, time = planned(room, tokens, accumulate, saved)
    assert plan.resident[0] + plan.working[0] + plan.activations[0] <= room * N
    assert time.seconds <= 1.05 * planned(room, tokens, accumulate, saved, choose=False)[1].seconds
