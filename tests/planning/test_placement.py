import json
from collections import Counter
from contextlib import suppress
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_offload.planning.blocks import split_model
from lightning_offload.planning.costs import count_costs
from lightning_offload.planning.placement import Homes, make_plan
from lightning_offload.planning.sizes import MIB, MODES, BudgetError

quick = settings(derandomize=True, max_examples=150, deadline=None)


def linears(*mebibytes):
    return nn.Sequential(*(nn.Linear(1024, int(256 * size), device="meta") for size in mebibytes))


def planned(model, devices=(), budgets=None, overhead=None, activations=None, device_map="auto", **kwargs):
    layout = split_model(model, device_map=device_map)
    costs = count_costs(layout, [torch.optim.AdamW(model.parameters())], training=True)
    sizes = {"budgets": budgets or {}, "overhead": overhead or {}, "activations": activations or {}}
    return make_plan(layout, costs, devices=devices, device_map=device_map, **sizes, **kwargs)


@st.composite
def problems(draw):
    model = linears(*draw(st.lists(st.sampled_from([0.25, 1, 4, 16, 64]), min_size=1, max_size=9)))
    layers = st.sampled_from(list(model))
    for _ in range(draw(st.integers(0, 2))):
        draw(layers).weight = draw(layers).weight
    for _ in range(draw(st.integers(0, 4))):
        draw(layers).weight.requires_grad_(False)
    draw(layers).register_buffer("table", torch.empty(2**19, device="meta"))
    devices = list(range(draw(st.integers(0, 3))))

    def sizes(most, places):
        return {place: draw(st.integers(0, most)) * MIB for place in places}

    places = [*devices, "cpu"]
    return {
        "model": model,
        "devices": devices,
        "budgets": sizes(400, places + ["disk"] * draw(st.booleans())),
        "overhead": sizes(20, places),
        "activations": sizes(100 * draw(st.booleans()), places),
        "device_map": draw(st.sampled_from(MODES)),
    }


def repaired(problem):
    """Follow each error's advice until there is a plan. No place may complain twice."""
    advised = set()
    while True:
        try:
            return planned(**problem)
        except BudgetError as error:
            assert error.place not in advised and error.smallest > problem["budgets"][error.place]
            advised.add(error.place)
            problem["budgets"][error.place] = error.smallest


@quick
@given(problems())
def test_plans_cover_every_tensor_and_respect_budgets_and_ties(problem):
    plan, model = repaired(problem), problem["model"]
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    assert set(plan.homes) == set(tensors)

    held = Counter()
    for key, tensor in tensors.items():
        for place, copies in zip(plan.homes[key], (1, 1, 2) if tensor.requires_grad else (1, 0, 0), strict=True):
            held[place] += copies * tensor.nbytes
    assert held == Counter(plan.resident)
    for place, budget in problem["budgets"].items():
        if used := held[place] + plan.working[place] + plan.activations.get(place, 0):
            assert used + problem["overhead"].get(place, 0) <= budget

    for block in split_model(model).blocks:
        for key in block.keys:
            assert plan.runs_on[block.name] == plan.runs_on[key.partition(".")[0]]
            assert set(plan.homes[key]) <= {"cpu", "disk"} or set(plan.homes[key]) == {plan.runs_on[block.name]}
    assert plan.offloads == any(plan.traffic) == any(plan.working.values())
    assert plan == planned(**problem) and json.dumps(plan.to_dict()) and str(plan)


@pytest.mark.slow
@quick
@given(problems())
def test_the_smallest_budgets_work_together(problem):
    problem["budgets"].pop("disk", None)
    smallest = repaired(problem).smallest
    planned(**problem | {"budgets": problem["budgets"] | smallest})


@pytest.mark.slow
@quick
@given(problems())
def test_one_byte_less_than_the_advice_fails(problem):
    problem |= {"devices": problem["devices"][:1], "activations": {}}
    try:
        planned(**problem)
    except BudgetError as error:
        with pytest.raises(BudgetError):
            planned(**problem | {"budgets": problem["budgets"] | {error.place: error.smallest - 1}})


@pytest.mark.slow
@quick
@given(problems())
def test_a_plans_map_can_be_passed_back(problem):
    device_map = repaired(problem).device_map
    problem |= {"device_map": device_map, "budgets": {}}
    assert planned(**problem).device_map == device_map


@pytest.mark.slow
@quick
@given(problems(), st.data())
def test_explicit_maps_are_obeyed_within_budget(problem, data):
    model = linears(0.25, 4, 16, 1)
    places = st.sampled_from([*problem["devices"], "cpu", "disk"])
    problem |= {"model": model, "device_map": {str(index): data.draw(places) for index in range(4)}}
    plan = repaired(problem)
    for key, homes in plan.homes.items():
        place = problem["device_map"][key[0]]
        assert homes.weight == place and (place == "cpu" or homes == (place,) * 3)
    assert all(plan.resident[place] + plan.working[place] <= size for place, size in plan.budgets.items())


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("auto", [0, 0, 1, 1, 2, 2]), ("sequential", [0, 0, 0, 0, 1, 1]), ("balanced_low_0", [1, 1, 1, 2, 2, 2])],
)
def test_modes(mode, expected):
    plan = planned(linears(*[4] * 6), [0, 1, 2], dict.fromkeys([0, 1, 2], 70 * MIB), device_map=mode)
    assert list(plan.runs_on.values()) == expected and not plan.offloads


def test_modes_agree_when_the_model_does_not_fit():
    plans = [planned(linears(*[4] * 12), [0, 1], {0: 50 * MIB, 1: 50 * MIB}, device_map=mode) for mode in MODES]
    assert all(plan == plans[0] for plan in plans) and plans[0].offloads
    assert list(plans[0].runs_on.values()) == [0] * 6 + [1] * 6


def test_host_room_goes_to_small_tensors_weights_gradients_frozen_weights_and_then_state():
    model = linears(*[64] * 8)
    model[3].weight.requires_grad_(False)
    arrivals = {}
    for budget in range(1000 * 2, 100, -16):
        with suppress(BudgetError):
            for key, homes in planned(model, budgets={"cpu": budget * MIB}).homes.items():
                for part in (part for part, home in homes._asdict().items() if home == "cpu"):
                    arrivals["small" if "bias" in key else "frozen" if key == "3.weight" else part, key] = budget
    order = ["small", "weight", "grad", "frozen", "state"]
    last = [max(budget for (kind, _), budget in arrivals.items() if kind == wanted) for wanted in order]
    assert last == sorted(last) and last[0] < last[-1]


def test_a_model_of_small_tensors_keeps_all_its_weights_before_any_state():
    homes = planned(linears(*[0.5] * 200), budgets={"cpu": 320 * MIB}).homes
    assert {each.weight for each in homes.values()} == {"cpu"}
    assert {each.state for key, each in homes.items() if "weight" in key} == {"disk"}


def test_less_room_evicts_a_few_tensors_spread_along_the_model():
    model = linears(*[4] * 32)
    plans = [planned(model, [0], {0: budget * MIB}) for budget in range(520, 40, -8)]
    kept = [{key for key, homes in plan.homes.items() if homes.weight == 0} for plan in plans]
    assert all(after <= before and len(before - after) <= 2 for before, after in pairwise(kept))
    quarter = next(keys for keys in kept if len(keys) == 32 + 8)
    assert {key for key in quarter if "weight" in key} == {f"{index}.weight" for index in range(0, 32, 4)}


def test_a_huge_tensor_neither_multiplies_the_floor_nor_wastes_the_room():
    model = linears(256, *[4] * 64)
    assert planned(model, [0]).smallest[0] < 2.02 * 256 * MIB
    plan = planned(model, [0], {0: 1200 * MIB})
    assert plan.resident[0] + plan.working[0] > 0.95 * 1200 * MIB


def test_the_pace_slows_and_activations_shrink_before_an_error():
    model = linears(*[16] * 8)
    roomy = planned(model, [0], {0: 300 * MIB}, activations={0: 100 * MIB})
    assert (roomy.lookahead, roomy.activations[0]) == (2, 100 * MIB) and roomy.resident[0] <= 136 * MIB
    tight = planned(model, [0], {0: 56 * MIB}, activations={0: 100 * MIB})
    assert tight.lookahead == 0 and 0 < tight.activations[0] < 8 * MIB
    with pytest.raises(BudgetError, match=r"max_memory\[0\] is 30 MiB.*smallest budget that works is 48.05 MiB"):
        planned(model, [0], {0: 30 * MIB})


def test_replanning_keeps_the_devices():
    model, budgets = linears(*[4] * 8), {0: 100 * MIB, 1: 100 * MIB}
    first = planned(model, [0, 1], budgets)
    assert planned(model, [0, 1], budgets, {0: 70 * MIB}).runs_on != first.runs_on
    second = planned(model, [0, 1], budgets, {0: 70 * MIB}, runs_on=first.runs_on)
    assert second.runs_on == first.runs_on and second.offloads


def test_offloaded_blocks_of_a_map_follow_the_last_resident_one():
    plan = planned(linears(4, 4, 4, 4), [0, 1], device_map={"": "disk", "1": 1, "2": "cpu"})
    assert list(plan.runs_on.values()) == [0, 1, 1, 1]
    layer = 4 * MIB + 4096
    assert plan.traffic == (6 * layer, 3 * layer, (4 + 8) * layer, 8 * layer)


def test_a_zero_budget_excludes_a_device_unless_the_map_names_it():
    model = linears(4, 4)
    assert set(planned(model, [0, 1], {0: 0}).runs_on.values()) == {1}
    problem = {"model": model, "devices": [0, 1], "budgets": {0: 0}, "device_map": {"0": "cpu", "1": 0}}
    assert set(repaired(problem).runs_on.values()) == {0}


def test_a_number_means_ram_when_the_cpu_computes():
    plan = planned(linears(4), budgets={0: 2000}, device_map={"": 0})
    assert plan.homes["0.weight"] == Homes("cpu", "cpu", "cpu") and not plan.offloads


@pytest.mark.parametrize(
    ("device_map", "cause"),
    [
        ({"": 2}, "on device 2, but this run has only"),
        ({"0": 0}, "'1.bias' no place"),
        ({"": 0, "1.bias": 1}, "used together"),
    ],
)
def test_bad_maps(device_map, cause):
    model = linears(1, 1)
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match=cause):
        planned(model, [0, 1], device_map=device_map)
