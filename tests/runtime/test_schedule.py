"""When to measure and to plan, over sequences of batches, with no model running."""

from collections import UserDict
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_offload.runtime.batch_size import BatchSize
from lightning_offload.runtime.schedule import Schedule

quick = settings(derandomize=True, max_examples=100, deadline=None)
shapes = st.lists(st.tuples(st.integers(1, 8), st.integers(1, 64)), min_size=1, max_size=30)


def size_of(rows, length):
    return BatchSize(rows * length, rows * length**2, rows * length)


def run(schedule, shapes, accumulate=1, **causes):
    """Yield the decision before each batch, while the schedule is as the plan for that batch would find it."""
    for index, shape in enumerate(shapes, 1):
        decision = schedule.review(size_of(*shape), **{"changed": False, "pressed": False, "idle": False} | causes)
        yield decision
        if decision.plan:
            schedule.planned()
        schedule.begin(size_of(*shape), training=True)
        if index % accumulate == 0:
            schedule.stepped()


@quick
@given(shapes, st.integers(1, 3))
def test_each_batch_runs_under_a_plan_that_is_large_enough(shapes, accumulate):
    schedule = Schedule(training=True)
    for shape, decision in zip(shapes, run(schedule, shapes, accumulate), strict=True):
        assert size_of(*shape).growth(schedule.size) <= 1.02
        assert not decision.measure or (decision.plan and schedule.has_stepped and schedule.seen.elements)


@quick
@given(shapes)
def test_planning_ends_when_the_batches_stop_growing(shapes):
    schedule = Schedule(training=True)
    list(run(schedule, [*shapes, *3 * shapes[:1]]))
    assert not any(decision.plan for decision in run(schedule, shapes[::-1]))


@quick
@given(shapes)
def test_a_batch_that_grows_is_measured_before_the_next(shapes):
    schedule = Schedule(training=True)
    list(run(schedule, shapes))
    longest = (9, 65)
    decisions = [(decision, schedule.seen) for decision in run(schedule, [longest, (1, 1)])]
    assert decisions[0][0].plan and decisions[1] == ((True, True), size_of(*longest))


def test_equal_batches_are_measured_twice_with_the_optimizers_state_and_a_step_each_time():
    decisions = list(run(Schedule(training=True), 12 * [(2, 8)], accumulate=4))
    assert [index for index, decision in enumerate(decisions) if decision.plan] == [5, 8]


@pytest.mark.parametrize("cause", [{"changed": True}, {"pressed": True, "idle": True}])
def test_a_plan_that_was_not_made_from_a_measurement_is_on_trial(cause):
    schedule = Schedule(training=True)
    list(run(schedule, 5 * [(2, 8)]))
    decisions = [*run(schedule, [(2, 8)], **cause), *run(schedule, 2 * [(2, 8)])]
    assert decisions == [(False, True), (True, True), (False, False)]


def test_a_run_may_stop_only_between_steps():
    schedule = Schedule(training=True)
    assert [schedule.is_between_steps for _ in run(schedule, 5 * [(1, 1)], accumulate=2)] == [1, 0, 1, 0, 1]


def test_a_batch_is_measured_whatever_holds_it():
    @dataclass
    class Fields:
        ids: torch.Tensor

    class Attributes:
        def __init__(self, ids):
            self.ids = ids

    ids = torch.zeros(2, 5, dtype=torch.long)
    # A tokenizer's BatchEncoding is a UserDict.
    for batch in (ids, [ids], {"a": (ids, "text")}, UserDict(a=ids), Fields(ids), Attributes(ids)):
        assert BatchSize.of((batch,)) == (10, 50, 10)
    assert BatchSize.of([ids, torch.zeros(2, 3, 4)]) == (34, 122, 10)
