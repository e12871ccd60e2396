from itertools import combinations_with_replacement

from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_offload.planning import partition

cases = given(st.lists(st.integers(0, 30), max_size=7), st.lists(st.integers(0, 90), min_size=1, max_size=4))
quick = settings(derandomize=True, max_examples=300, deadline=None)


def totals(owners, loads, rooms):
    return [sum(load for owner, load in zip(owners, loads, strict=True) if owner == i) for i in range(len(rooms))]


def splits_that_fit(loads, rooms):
    every = combinations_with_replacement(range(len(rooms)), len(loads))
    return [list(owners) for owners in every if all(map(int.__le__, totals(owners, loads, rooms), rooms))]


def check(split, score, loads, rooms):
    possible, owners = splits_that_fit(loads, rooms), split(loads, rooms)
    if not possible:
        assert owners is None
        return
    assert owners in possible
    assert score(totals(owners, loads, rooms)) == min(score(totals(other, loads, rooms)) for other in possible)


@quick
@cases
def test_balanced_is_the_brute_force_optimum(loads, rooms):
    check(partition.balanced, max, loads, rooms)


@quick
@cases
def test_balanced_low_0_spares_the_first_device_and_then_balances(loads, rooms):
    check(partition.balanced_low_0, lambda sums: (sums[0], max(sums[1:], default=0)), loads, rooms)


@quick
@cases
def test_sequential_fills_in_turn(loads, rooms):
    check(partition.sequential, lambda sums: [-total for total in sums], loads, rooms)


def test_balanced_leaves_no_device_idle():
    assert set(partition.balanced([5] * 4, [100] * 3)) == {0, 1, 2}


def test_proportional_follows_the_rooms():
    assert partition.proportional([10] * 8, [3, 1]) == [0] * 6 + [1] * 2
