import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_offload.planning.sizes import BudgetError, format_budget, parse_device_map, parse_max_memory, parse_size


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("10GB", 10**10),
        (" 10 gb\r\n", 10**10),
        ("10\N{NO-BREAK SPACE}GB", 10**10),
        ("10G", 10**10),
        ("1.5GiB", 3 * 2**29),
        ("1.5 GIB", 3 * 2**29),
        ("2Gi", 2**31),
        ("2 gibibytes", 2**31),
        ("512 bytes", 512),
        ("1e9", 10**9),
        (1.5e9, 15 * 10**8),
        (2**30, 2**30),
        (0, 0),
    ],
)
def test_sizes(size, expected):
    assert parse_size(size) == expected


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        ("1,5GB", "comma"),
        (24, "no unit"),
        ("24", "no unit"),
        (0.8, "no unit"),
        *((size, "not a size") for size in ("", "GB", "-1GB", "80%", "10 gigabits", -1, True, None, float("inf"))),
    ],
)
def test_bad_sizes(size, cause):
    with pytest.raises(ValueError, match=cause):
        parse_size(size)


@settings(derandomize=True, max_examples=300)
@given(st.integers(0, 2**45) | st.builds(lambda power, off: 2**power + off, st.integers(2, 44), st.integers(-2, 2)))
def test_a_printed_budget_is_enough_and_not_much_more(size):
    assert size <= parse_size(format_budget(size)) <= size * 1.011


def test_max_memory_keys():
    given = {"0": "1GiB", "cuda:1": "1GB", torch.device("cuda", 2): 0, "CPU": "2 gib", "disk": "1TB"}
    assert parse_max_memory(given) == {0: 2**30, 1: 10**9, 2: 0, "cpu": 2**31, "disk": 10**12}


@pytest.mark.parametrize(
    ("max_memory", "cause"),
    [
        ("10GB", "names no place"),
        ({"gpu": "1GB"}, "'gpu' is not a place"),
        ({-1: "1GB"}, "not a place"),
        ({0: "1GB", "cuda:0": "2GB"}, "two sizes"),
        ({"cpu": "lots"}, r"max_memory\['cpu'\]: 'lots'"),
    ],
)
def test_bad_max_memory(max_memory, cause):
    with pytest.raises(ValueError, match=cause):
        parse_max_memory(max_memory)


def test_device_maps():
    assert parse_device_map(" Balanced-Low-0") == "balanced_low_0"
    assert parse_device_map(torch.device("cpu")) == {"": "cpu"}
    given = {"a": torch.device("cuda:1"), "b": "Disk", 3: "0"}
    assert parse_device_map(given) == {"a": 1, "b": "disk", "3": 0}


@pytest.mark.parametrize("device_map", ["even", None, {}, {"a": "meta"}, {"a": True}, {None: 0}, {0: 0, "0": 1}])
def test_bad_device_maps(device_map):
    with pytest.raises(ValueError, match="device_map"):
        parse_device_map(device_map)


def test_budget_error_survives_pickling():
    error = pickle.loads(pickle.dumps(BudgetError("too small", 0, 7)))
    assert (str(error), error.place, error.smallest) == ("too small", 0, 7)
