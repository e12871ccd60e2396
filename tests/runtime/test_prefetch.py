"""Which weights are on their way, and where, as blocks run."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_offload.runtime import order
from lightning_offload.runtime.blocks import Block
from lightning_offload.runtime.order import CallOrder
from lightning_offload.runtime.prefetch import Prefetcher
from lightning_offload.storage.tensors import flat_over
from tests.runtime.support import bench

NBYTES = 32 * 32 * 4
passes = st.text("abcde", min_size=1, max_size=12)


def guesses(order, calls, count):
    order.restart()
    return ["".join(order.reach(block, count)) for block in calls]


def test_the_first_pass_follows_the_expected_order_into_the_next_pass():
    assert guesses(CallOrder("abcba"), "abcba", 2) == ["bc", "cb", "ba", "aa", "ab"]


def test_skipped_and_unknown_blocks_do_not_lose_the_place():
    assert guesses(CallOrder("abcde"), "adxe", 1) == ["b", "e", "e", "a"]
    assert guesses(CallOrder(""), "ab", 3) == ["", ""]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(passes, passes, st.integers(0, 4))
def test_a_pass_that_repeats_the_last_is_foreseen_exactly(expected, calls, count):
    order = CallOrder(expected)
    guesses(order, calls, count)
    order.restart()  # A pass without any block teaches nothing.
    ahead = min(count, len(calls))
    assert guesses(order, calls, count) == [(2 * calls)[at + 1 : at + 1 + ahead] for at in range(len(calls))]


def test_an_endless_pass_is_remembered_only_so_far(monkeypatch):
    monkeypatch.setattr(order, "_LONGEST", 4)
    calls = CallOrder("a")
    guesses(calls, "ab" * 10, 1)
    calls.restart()
    assert calls.expected == list("abab")


@contextmanager
def prefetching(accelerated, lookahead, room=8, sizes=(1,) * 5):
    """Yield five blocks, whose weights all equal their block's number, and a prefetcher at the start of a pass."""
    with bench(accelerated) as made:
        blocks = []
        for number, size in enumerate(sizes):
            module = nn.Linear(32, 32 * size, bias=False)
            nn.init.constant_(module.weight, number)
            group = made.group([module.weight], "cpu" if accelerated else "disk")
            blocks.append(Block(str(number), module, made.device, groups=[group]))
        made.device.reserve(weights=room * NBYTES)
        prefetcher = Prefetcher(made.device)
        prefetcher.follow(blocks, lookahead)
        prefetcher.begin_pass(training=True)
        yield blocks, prefetcher
        prefetcher.clear()
        assert states(blocks) == "-----" and prefetcher.mapped_bytes == 0


def states(blocks):
    letters = {"HOME": "-", "READING": "r", "UPLOADED": "U"}
    return "".join(letters[block.groups[0].weights.state.name] for block in blocks)


def visit(prefetcher, blocks, numbers):
    seen = []
    for number in numbers:
        prefetcher.visit(blocks[number])
        seen.append(states(blocks))
    return seen


def on_device(block):
    return flat_over(block.groups[0].weights.on_device(0), torch.float32).cpu().unique().tolist()


@pytest.mark.parametrize(
    ("lookahead", "expected"),
    [(0, ["r----", "-r---", "--r--", "---r-", "----r", "---r-"]), (1, "rr--- -rr-- --rr- ---rr ---rr --rr-".split())],
)
def test_a_window_moves_through_forward_and_back(lookahead, expected):
    with prefetching(False, lookahead) as (blocks, prefetcher):
        assert visit(prefetcher, blocks, [0, 1, 2, 3, 4, 3]) == expected
        assert prefetcher.peak_mapped_bytes == (1 + lookahead) * NBYTES
        assert blocks[0].device.host.meter.disk_read == 6 * NBYTES


def test_the_host_is_one_block_ahead_of_the_link():
    with prefetching(True, 1) as (blocks, prefetcher):
        assert visit(prefetcher, blocks, [0, 1, 2]) == ["UUr--", "-UUr-", "--UUr"]
        assert on_device(blocks[2]) == [2] and blocks[0].device.host.meter.shortcuts["prefetch"] == 3


@pytest.mark.parametrize("room", [0, 1, 8])
def test_a_wrong_guess_or_a_full_buffer_still_gives_each_block_its_weights(room):
    with prefetching(True, 2, room) as (blocks, prefetcher):
        for number in (3, 0, 4, 4, 1, 3, 2):
            prefetcher.visit(blocks[number])
            assert on_device(blocks[number]) == [number] and states(blocks).count("U") <= min(4, room + 2)


def test_a_large_block_takes_the_place_of_early_copies_that_split_the_buffer():
    with prefetching(True, 2, room=9, sizes=(2, 2, 2, 2, 5)) as (blocks, prefetcher):
        held = torch.accelerator.memory_allocated(0)
        for number in [0, 1, 2, 3, 4, 3, 2, 1] * 3:
            prefetcher.visit(blocks[number])
            assert torch.accelerator.memory_allocated(0) <= held and on_device(blocks[number]) == [number]


def test_weights_with_an_alias_are_not_copied_early():
    with prefetching(True, 1) as (blocks, prefetcher):
        alias = blocks[1].module.weight.data
        assert visit(prefetcher, blocks, [0]) == ["U-r--"]
        assert visit(prefetcher, blocks, [1]) == ["--Ur-"]
        alias.fill_(7)
        assert flat_over(blocks[1].groups[0].weights.upload_one(0), torch.float32).cpu().unique().tolist() == [7]


def test_a_write_drops_the_early_copy():
    with prefetching(True, 1) as (blocks, prefetcher):
        prefetcher.visit(blocks[0])
        nn.init.constant_(blocks[1].module.weight, 7)
        prefetcher.visit(blocks[1])
        assert on_device(blocks[1]) == [7]


def test_a_late_update_is_waited_for_only_when_its_block_runs():
    with prefetching(False, 1) as (blocks, prefetcher):
        group = blocks[1].groups[0]
        group.pending_update = lambda: setattr(group, "pending_update", None)
        assert visit(prefetcher, blocks, [0]) == ["r----"] and group.pending_update is not None
        assert visit(prefetcher, blocks, [1]) == ["-rr--"] and group.pending_update is None
