import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from lightning_offload.integrations.deepspeed.schedulers import SchedulerRecipe, move_scheduler
from lightning_offload.integrations.deepspeed.schema import Component

RATE = st.floats(0.001, 0.9)
RATES = RATE | st.lists(RATE, min_size=2, max_size=2)
STEPS = st.integers(1, 9)
WARMUP = {"warmup_num_steps": STEPS, "warmup_type": st.sampled_from(["log", "linear"])}
BOUNDS = {"warmup_min_lr": RATES, "warmup_max_lr": RATES}
CYCLE = {
    **dict.fromkeys(["cycle_first_step_size", "cycle_second_step_size", "decay_step_size"], STEPS),
    **dict.fromkeys(["cycle_first_stair_count", "cycle_second_stair_count"], st.integers(0, 3)),
    **dict.fromkeys(["cycle_min_mom", "cycle_max_mom"], RATES),
    "decay_lr_rate": RATE,
    "decay_mom_rate": st.floats(0, 0.001),
    "cycle_momentum": st.booleans(),
}
RANGE = {"min_lr": RATES, "step_size": STEPS, "step_rate": RATE, "staircase": st.booleans()}
PARAMS = {
    "WarmupLR": ({}, WARMUP | BOUNDS),
    "WarmupDecayLR": ({"total_num_steps": st.integers(1, 20)}, WARMUP | BOUNDS),
    "WarmupCosineLR": (
        {"total_num_steps": st.integers(1, 20)},
        WARMUP | {"warmup_min_ratio": RATE, "cos_min_ratio": RATE},
    ),
    "LRRangeTest": ({}, {f"lr_range_test_{key}": values for key, values in RANGE.items()}),
    "OneCycle": ({"cycle_min_lr": RATES, "cycle_max_lr": RATES}, CYCLE),
}


def make_optimizer(cls=torch.optim.Adam, rates=(0.1, 0.3)):
    return cls([{"params": [torch.zeros(1)], "lr": lr} for lr in rates])


def trace(scheduler):
    values = []
    for _ in range(24):
        for group in scheduler.optimizer.param_groups:
            values += [group["lr"], *group["betas"]]
        scheduler.optimizer.step()
        scheduler.step()
    return values


@pytest.mark.parametrize("name", PARAMS)
@given(st.data())
@settings(derandomize=True, deadline=None, max_examples=60)
def test_curves_match_deepspeed(name, data):
    theirs = getattr(pytest.importorskip("deepspeed.runtime.lr_schedules"), name)
    required, optional = PARAMS[name]
    params = data.draw(
        st.fixed_dictionaries(required, optional=optional | {"last_batch_iteration": st.integers(-1, 9)})
    )
    ours = SchedulerRecipe(Component(type=name, params=params)).build(make_optimizer(), lambda: 0, lambda: False)
    assert trace(ours) == pytest.approx(trace(theirs(make_optimizer(), **params)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("old_class", [torch.optim.Adam, torch.optim.SGD])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.StepLR(o, 2),
        lambda o: lr_scheduler.LambdaLR(o, [lambda step: step / 5, lambda step: 0.5]),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 10, eta_min=0.001),
        lambda o: lr_scheduler.OneCycleLR(o, 0.5, total_steps=30),
        lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.5, step_size_up=4),
        lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.9)], [4]),
        lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.ConstantLR(o), lr_scheduler.ExponentialLR(o, 0.9)]),
    ],
)
def test_a_moved_scheduler_acts_as_if_built_on_the_new_optimizer(schedule, old_class):
    moved = schedule(make_optimizer(old_class, rates=(0.7, 0.02)))
    move_scheduler(moved, make_optimizer())
    assert trace(moved) == pytest.approx(trace(schedule(make_optimizer())))
