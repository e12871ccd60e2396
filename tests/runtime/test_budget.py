"""From measured needs to plans, with no model running."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_offload.planning.blocks import split_model
from lightning_offload.planning.budgets import enough_for, margin
from lightning_offload.planning.costs import count_costs
from lightning_offload.planning.placement import make_plan
from lightning_offload.planning.sizes import MIB, BudgetError
from lightning_offload.runtime.batch_size import BatchSize
from lightning_offload.runtime.budget import Budget, Held, Needs, Proportions

WEIGHT, BASE = 16 * MIB, 300 * MIB
MODEL = nn.Sequential(*(nn.Linear(2048, 2048, bias=False, device="meta") for _ in range(8)))
LAYOUT = split_model(MODEL)
COSTS = count_costs(LAYOUT, [torch.optim.AdamW(MODEL.parameters())], training=True)

quick = settings(derandomize=True, max_examples=60, deadline=None)
places = st.sampled_from(["cpu", 0])
sizes = st.lists(st.integers(1, 100), min_size=1, max_size=6)
limits = st.integers(520, 2000).map(lambda mebibytes: mebibytes * MIB)
per_element = st.builds(Needs, *[st.integers(0, 4 * MIB)] * 3)


def started(limit, place="cpu"):
    budget = Budget({"cpu": 8000 * MIB, place: limit}, [place])
    budget.model = Proportions(WEIGHT)
    budget.start(dict.fromkeys(budget.limits, BASE), warm_up=20 * MIB)
    return budget


def make(budgets, overhead, activations):
    devices = [place for place in budgets if place != "cpu"]
    return make_plan(LAYOUT, COSTS, devices=devices, budgets=budgets, overhead=overhead, activations=activations)


def plan(budget, size=1):
    return budget.plan(make, BatchSize(size))


def measure(budget, size, rates, replace=True):
    needs = dict.fromkeys(budget.limits, Needs(0, 0, 0)) | {budget.computes[0]: Needs(*(size * x for x in rates))}
    budget.record(BatchSize(size), needs, {}, replace)


def in_mib(*sizes):
    return Needs(*(size * MIB for size in sizes))


def used(plan, place):
    return plan.overhead[place] + plan.resident[place] + plan.working[place]


@quick
@given(places, limits, per_element, sizes)
def test_any_sequence_of_batches_gets_plans_within_the_budget(place, limit, rates, sizes):
    budget, largest = started(limit, place), 0
    for size in sizes:
        largest = max(largest, size)
        made = plan(budget, largest)
        assert made.overhead[place] >= BASE and used(made, place) <= limit
        if budget.needs:
            needs = budget.expected(BatchSize(largest))[place]
            assert all(got >= 0.999 * largest * rate for got, rate in zip(needs, rates, strict=True))
            wanted = BASE + margin(place, limit) + needs.transient + needs.running
            assert made.overhead[place] == wanted or budget.is_leanest(made, place)
            assert 0 <= budget.allowance(made, BatchSize(largest))[place] <= limit - used(made, place) + needs.running
        measure(budget, size, rates)


@quick
@given(places, limits, per_element, sizes)
def test_the_plan_depends_on_the_largest_batch_and_not_on_the_order(place, limit, rates, sizes):
    all_of_them, largest_alone = started(limit, place), started(limit, place)
    for size in sizes:
        measure(all_of_them, size, rates)
    measure(largest_alone, max(sizes), rates)
    assert plan(all_of_them, sizes[-1]) == plan(largest_alone, max(sizes))


@quick
@given(places, st.integers(1, 480))
def test_a_budget_that_is_too_small_names_one_that_works(place, mebibytes):
    try:
        made = plan(started(mebibytes * MIB, place))
    except BudgetError as error:
        assert error.place == place and error.smallest > mebibytes * MIB
        made = plan(started(error.smallest, place))
        assert made.overhead[place] >= BASE + margin(place, error.smallest)
    assert used(made, place) <= made.budgets[place]


@given(places, st.integers(0, 1 << 42))
@quick
def test_a_peak_stays_under_the_ceiling_of_the_budget_that_is_named_for_it(place, peak):
    limit = enough_for(place, peak)
    assert peak <= limit - margin(place, limit) <= started(limit, place).ceiling(place) <= limit
    assert limit <= 1.05 * peak + 257 * MIB


@pytest.mark.parametrize("place", ["cpu", 0])
def test_needs_displace_state_and_never_end_the_run(place):
    budget = started(1200 * MIB, place)
    measure(budget, 1, Needs(4 * MIB, 4 * MIB, 2 * MIB))
    plans = [plan(budget, size) for size in (1, 30, 10_000)]
    assert [each.offloads for each in plans] == [False, True, True]
    assert [budget.is_leanest(each, place) for each in plans] == [False, False, True]
    assert plans[0].resident[place] > plans[1].resident[place] > plans[2].resident[place]


def test_the_first_plan_leaves_room_for_what_is_not_measured_yet():
    roomy, tight = started(4000 * MIB), started(1000 * MIB)
    assert not roomy.is_tight(plan(roomy)) and tight.is_tight(guess := plan(tight))
    assert tight.allowance(guess, BatchSize())["cpu"] == (1000 * MIB - used(guess, "cpu")) // 2 > 100 * MIB
    measure(tight, 1, Needs(0, 0, 0))
    assert plan(tight).resident["cpu"] > guess.resident["cpu"]


@pytest.mark.parametrize(
    ("size", "replace", "expected"), [(8, True, (1, 9, 1)), (8, False, (5, 9, 5)), (7, True, (5, 9, 5))]
)
def test_only_a_batch_as_large_as_any_can_lower_the_needs(size, replace, expected):
    budget = started(1000 * MIB)
    budget.record(BatchSize(8), {"cpu": Needs(5, 5, 5)}, {}, True)
    budget.record(BatchSize(size), {"cpu": Needs(1, 9, 1)}, {}, replace)
    assert budget.expected(BatchSize(1)) == {"cpu": expected}


def test_needs_grow_where_the_batch_computes_and_ram_has_room_for_a_blocks_activations_to_pass():
    budget = started(1000 * MIB, 0)
    budget.record(BatchSize(2), {0: in_mib(1, 2, 3), "cpu": in_mib(4, 2, 3)}, {}, True)
    assert budget.expected(BatchSize(2)) == {0: in_mib(1, 2, 3), "cpu": in_mib(4, 2, 3)}
    assert budget.expected(BatchSize(8)) == {0: in_mib(16, 8, 12), "cpu": in_mib(12, 2, 3)}


@quick
@given(places, limits, per_element, st.integers(1, 60), st.floats(0, 2), st.floats(0, 1.5))
def test_plans_settle_under_the_budget_whatever_they_fail_to_count(place, limit, rates, size, working, waste):
    """The engine takes a multiple of the `working` memory that it should, and a device wastes some of what it holds."""
    budget, (transient, running, saved) = started(limit, place), (size * rate for rate in rates)
    made, peaks = plan(budget, size), []
    for _ in range(4):
        kept = running + min(saved, made.left(place))
        parts = (made.resident[place], int(working * made.working[place]), kept)
        held = Held(BASE + transient + sum(parts) + int(waste * (place != "cpu") * (parts[0] + kept) / 3), *parts)
        peaks.append((held.total, budget.is_leanest(made, place)))
        needs = dict.fromkeys(budget.limits, Needs(0, 0, 0))
        needs[place] = Needs(budget.transient(made, place, held, running), running, saved)
        budget.record(BatchSize(size), needs, {place: held.total}, replace=held.total <= budget.ceiling(place))
        made = plan(budget, size)
    assert peaks[-1][0] <= limit or peaks[-1][1]


def test_a_device_is_given_only_part_of_the_room_that_a_peak_has_left():
    def spared(peak, temporary=0):
        budget = started(2000 * MIB, 0)
        budget.model = Proportions(temporary=temporary * MIB)
        budget.record(BatchSize(1), dict.fromkeys(budget.limits, Needs(0, 0, 0)), {0: peak * MIB}, True)
        return round((plan(budget).overhead[0] - BASE) / MIB)

    assert [spared(800), spared(1900), spared(1900, temporary=200)] == [400, 160, 307]


def test_needs_that_a_small_batch_has_hidden_grow_by_the_guess():
    budget = started(1000 * MIB)
    budget.record(BatchSize(2), {"cpu": Needs(0, 0, 0)}, {}, True)
    assert budget.expected(BatchSize(6))["cpu"].transient == budget.guess(BatchSize(4)) > 0


def test_logits_stay_in_chunks_once_they_were():
    budget = started(1500 * MIB)
    whole, chunked = (budget.logits_room(plan(budget), each) for each in (False, True))
    assert whole.limit == 300 * MIB > chunked.limit == chunked.chunk == whole.chunk


def test_a_longer_sequence_is_allowed_its_square_in_what_cannot_give_way():
    def shaped(*shape):
        return BatchSize.of(torch.empty(shape, dtype=torch.long))

    budget = started(1000 * MIB)
    budget.record(shaped(4, 8), {"cpu": in_mib(10, 2, 3)}, {}, True)
    grown = [budget.expected(shaped(*shape))["cpu"] for shape in ((8, 8), (4, 16), (1, 32), (8, 4))]
    assert grown == [in_mib(20, 4, 6), in_mib(40, 8, 6), in_mib(40, 8, 3), in_mib(10, 2, 3)]


@quick
@given(places, per_element, st.integers(40, 100))
def test_the_budget_named_for_a_peak_holds_that_batch_under_the_first_guess_and_after_it(place, rates, size):
    needs, budget = Needs(*(size * rate for rate in rates)), started(520 * MIB, place)
    measure(budget, 10_000, Needs(MIB, 0, 0))
    lean = plan(budget)
    peak = BASE + lean.resident[place] + lean.working[place] + needs.transient + needs.running
    limit = budget.smallest(make, lean, place, peak, needs, BatchSize(size), logits=0)
    again = started(limit, place)
    for _ in range(2):
        made = plan(again, size)
        kept = max(needs.running, min(again.allowance(made, BatchSize(size))[place], needs.running + needs.saved))
        assert BASE + made.resident[place] + made.working[place] + needs.transient + kept <= limit
        measure(again, size, rates)


def test_a_large_first_batch_gets_a_leaner_first_plan():
    budget, small, large = started(1500 * MIB), BatchSize(10, 0, 10), BatchSize(8000, 0, 8000)
    budget.model = Proportions.of(LAYOUT, COSTS)
    first = budget.plan(make, BatchSize())
    assert [budget.is_unprepared(first, size) for size in (small, large)] == [False, True]
    assert budget.plan(make, large).resident["cpu"] < first.resident["cpu"] == budget.plan(make, small).resident["cpu"]
