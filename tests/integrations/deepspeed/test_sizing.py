import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_offload.integrations.deepspeed.bridge import ConfigBridge
from lightning_offload.integrations.deepspeed.sizing import ModelSizes, sizes_once_built, zero_section
from lightning_offload.planning.sizes import BudgetError
from tests.integrations.deepspeed.support import Net, make_trainer

GIB = 2**30
BILLION = ModelSizes(total=10**9, trainable=10**9, largest=3 * 10**7, block_tensors=9)


def homes(budgets, sizes=BILLION, ranks=1):
    section = zero_section(sizes, budgets, 0 if 0 in budgets else "cpu", weight_bytes=2, ranks=ranks, held=0)
    return ConfigBridge({"zero_optimization": section}).homes


@pytest.mark.parametrize(
    ("budgets", "expected"),
    [
        ({0: 40, "cpu": 2}, (None, None)),
        ({0: 8, "cpu": 32}, (None, "cpu")),
        ({0: 1, "cpu": 32}, ("cpu", "cpu")),
        ({0: 1, "cpu": 4}, ("cpu", "disk")),
        ({0: 1, "cpu": 2.5}, ("disk", "disk")),
        ({"cpu": 40}, (None, "cpu")),
        ({"cpu": 8}, (None, "disk")),
        ({"cpu": 4}, ("disk", "disk")),
    ],
)
def test_smaller_budgets_offload_more(budgets, expected):
    assert homes({place: int(size * GIB) for place, size in budgets.items()}) == expected


def test_ranks_share_the_state():
    assert homes({0: 8 * GIB, "cpu": 32 * GIB}, ranks=8) == (None, None)


@given(st.integers(1, 10**10), st.integers(1, 1000), st.integers(1, 16))
@settings(derandomize=True, deadline=None, max_examples=30)
def test_the_error_gives_the_smallest_budget(total, tensors, ranks):
    sizes = ModelSizes(total, total, -(-total // tensors), 9)
    with pytest.raises(BudgetError) as caught:
        homes({"cpu": 2**20}, sizes, ranks)
    homes({"cpu": caught.value.smallest}, sizes, ranks)
    with pytest.raises(BudgetError):
        homes({"cpu": caught.value.smallest - 2}, sizes, ranks)


def test_sizing_leaves_a_late_model_unbuilt(tmp_path):
    module = Net(late=True)
    module.trainer = make_trainer(tmp_path)
    assert sizes_once_built(module) == ModelSizes.of(Net())
    assert module.layers is None
