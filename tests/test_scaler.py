import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_offload import ConstantGradScaler, DynamicGradScaler

quick = settings(derandomize=True, deadline=None, max_examples=50)
histories = st.lists(st.booleans(), max_size=30)


def scales(scaler, history):
    return [(scaler.update(bool(overflow)), scaler.scale)[1] for overflow in history]


def test_hysteresis_is_reset_by_growth_alone():
    scaler = DynamicGradScaler(64, growth_interval=2, hysteresis=2)
    assert scales(scaler, [1, 0, 1, 1, 0, 0, 1, 1]) == [64, 64, 32, 16, 16, 32, 32, 16]
    assert scaler.inv_scale == 1 / 16


@quick
@given(histories, st.sampled_from([1024.0, 2.0**126]), st.floats(1.1, 4), st.floats(0.1, 0.9), st.integers(1, 4))
def test_without_hysteresis_the_scales_are_torchs(history, initial, growth, backoff, interval):
    theirs, expected = torch.amp.GradScaler("cpu", initial, growth, backoff, interval), []
    param = torch.nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([param], lr=0)
    theirs.scale(param)
    for overflow in history:
        param.grad = torch.tensor(torch.inf if overflow else 1.0)
        theirs.step(optimizer)
        theirs.update()
        expected.append(theirs.get_scale())
    assert scales(DynamicGradScaler(initial, growth, backoff, interval, hysteresis=1), history) == expected


@quick
@given(histories, histories, st.integers(1, 3), st.integers(1, 3))
def test_a_resumed_scaler_is_the_same_and_stays_in_bounds(before, after, interval, hysteresis):
    first, second = (
        DynamicGradScaler(8, growth_interval=interval, hysteresis=hysteresis, min_scale=0.7, max_scale=20.1)
        for _ in range(2)
    )
    assert all(0.7 <= scale <= 20.1 for scale in scales(first, before))
    second.load_state_dict(first.state_dict())
    assert scales(first, after) == scales(second, after)
    assert first.state_dict() == second.state_dict()


def test_a_loaded_scale_yields_to_the_configuration():
    constant, bounded = ConstantGradScaler(8), DynamicGradScaler(8, max_scale=16)
    for scaler in (constant, bounded):
        scaler.load_state_dict({"scale": 1024.0})
    assert (scales(constant, [1, 1, 0]), bounded.scale) == ([8, 8, 8], 16)
    with pytest.raises(ValueError, match="scale"):
        bounded.load_state_dict({})


@pytest.mark.parametrize(
    ("scaler", "tolerated"),
    [
        (ConstantGradScaler(8), 49),
        (DynamicGradScaler(), 17 + 49),
        (DynamicGradScaler(8, min_scale=4, hysteresis=100), 100 + 49),
        (DynamicGradScaler(1, backoff_factor=1e-9), 49),
    ],
)
def test_endless_overflow_stops_once_backing_off_is_futile(scaler, tolerated):
    scales(scaler, [1] * tolerated)
    with pytest.raises(FloatingPointError, match="overflow without end"):
        scaler.update(True)


def test_a_clean_step_ends_the_streak():
    assert scales(ConstantGradScaler(8), ([1] * 49 + [0]) * 3)[-1] == 8


@pytest.mark.parametrize(
    ("name", "value"),
    [("initial_scale", value) for value in (0, -1, float("nan"), 1e39, "2**16", True)]
    + [("growth_factor", 1), ("backoff_factor", 1), ("backoff_factor", 0), ("growth_interval", 0)]
    + [("growth_interval", 1.5), ("hysteresis", 0), ("min_scale", 2**17), ("max_scale", 2), ("min_scale", 0)],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        DynamicGradScaler(**{name: value})


@pytest.mark.parametrize(("verbose", "rank", "logged"), [(True, 0, 1), (True, 1, 0), (False, 0, 0)])
def test_verbose_logs_changes_on_rank_zero(verbose, rank, logged, caplog, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)
    scales(DynamicGradScaler(8, verbose=verbose), [0, 1, 1])
    assert caplog.messages == ["Loss scale changed from 8 to 4"] * logged
