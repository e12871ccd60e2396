"""DeepSpeed's five learning-rate schedules, as functions of the number of optimizer steps taken."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from lightning_offload.integrations.deepspeed.schema import Lower, Section

PerGroup = NonNegativeFloat | list[NonNegativeFloat]


class Curve(Section):
    """The fields are the keys of `scheduler.params`."""

    last_batch_iteration: int = Field(default=-1, ge=-1)

    def for_group(self, index: int, groups: int) -> Any:
        """Return a copy in which each list is replaced by its entry for one parameter group."""
        lists = {key: value for key, value in self if isinstance(value, list)}
        for key, value in lists.items():
            if len(value) != groups:
                raise ValueError(
                    f"'scheduler.params.{key}' has {len(value)} values, but the optimizer has {groups} parameter "
                    "groups. Give one value, or one for each group."
                )
        return self.model_copy(update={key: value[index] for key, value in lists.items()})

    def lr(self: Any, steps: int, base_lr: float) -> float:
        """Return the rate after `steps` optimizer steps, on a curve that came from `for_group`."""
        raise NotImplementedError

    def betas(self: Any, steps: int) -> tuple[float, float] | None:
        """Return Adam's betas after `steps` optimizer steps, if the schedule sets them."""
        return None


class _Warmup(Curve):
    warmup_num_steps: NonNegativeInt = 1000
    warmup_type: Annotated[Literal["log", "linear"], Lower] = "log"

    @property
    def length(self) -> int:
        return max(2, self.warmup_num_steps)

    def warmed(self, steps: int) -> float:
        # DeepSpeed counts from -1, so its first two steps both run at the lowest rate.
        if self.warmup_type == "log":
            return min(1.0, math.log(max(1, steps), self.length))
        return min(1.0, max(0, steps - 1) / self.length)


class WarmupLR(_Warmup):
    warmup_min_lr: PerGroup = 0.0
    warmup_max_lr: PerGroup | None = None

    def height(self, steps: int) -> float:
        return self.warmed(steps)

    def lr(self: Any, steps: int, base_lr: float) -> float:
        top = base_lr if self.warmup_max_lr is None else self.warmup_max_lr
        return self.warmup_min_lr + (top - self.warmup_min_lr) * self.height(steps)


class WarmupDecayLR(WarmupLR):
    total_num_steps: PositiveInt
    warmup_max_lr: PerGroup | None = 0.001

    def height(self, steps: int) -> float:
        if steps <= self.length:
            return self.warmed(steps)
        return max(0, self.total_num_steps + 1 - steps) / max(1, self.total_num_steps - self.length)


class WarmupCosineLR(_Warmup):
    total_num_steps: PositiveInt
    warmup_min_ratio: NonNegativeFloat = 0.0
    cos_min_ratio: NonNegativeFloat = 0.0001

    def lr(self, steps: int, base_lr: float) -> float:
        if steps == 0:
            return 0.0
        if steps <= self.length:
            floor, height = self.warmup_min_ratio, self.warmed(steps)
        else:
            progress = min(1.0, (steps - self.length) / max(1, self.total_num_steps - self.length))
            floor, height = self.cos_min_ratio, math.cos(math.pi * progress / 2) ** 2
        return base_lr * (floor + (1 - floor) * height)


class LRRangeTest(Curve):
    lr_range_test_min_lr: PerGroup = 0.001
    lr_range_test_step_size: PositiveInt = 2000
    lr_range_test_step_rate: float = 1.0
    lr_range_test_staircase: bool = False

    def lr(self: Any, steps: int, base_lr: float) -> float:
        size = self.lr_range_test_step_size
        intervals = steps // size if self.lr_range_test_staircase else steps / size
        return self.lr_range_test_min_lr * (1 + self.lr_range_test_step_rate * intervals)


class OneCycle(Curve):
    cycle_min_lr: PerGroup
    cycle_max_lr: PerGroup
    decay_lr_rate: NonNegativeFloat = 0.0
    cycle_first_step_size: PositiveInt = 2000
    cycle_second_step_size: NonNegativeInt | None = None
    cycle_first_stair_count: NonNegativeInt = 0
    cycle_second_stair_count: NonNegativeInt | None = None
    decay_step_size: NonNegativeInt = 0
    cycle_momentum: bool = True
    cycle_min_mom: PerGroup = 0.8
    cycle_max_mom: PerGroup = 0.9
    decay_mom_rate: float = 0.0

    def phase(self, steps: int) -> tuple[float, float]:
        """Return the height in the cycle, from 0 to 1, and the number of decay intervals since it ended."""
        up, stairs = self.cycle_first_step_size, self.cycle_first_stair_count
        down = up if self.cycle_second_step_size is None else self.cycle_second_step_size
        if steps >= up + down:
            return 0.0, (steps - up - down) / self.decay_step_size if self.decay_step_size else 0.0
        if steps > up and self.cycle_second_stair_count is not None:
            stairs = self.cycle_second_stair_count
        climbed, flank = (steps, up) if steps <= up else (up + down - steps, down)
        return (climbed * stairs // flank / stairs if stairs else climbed / flank), 0.0

    def lr(self: Any, steps: int, base_lr: float) -> float:
        height, decays = self.phase(steps)
        rate = self.cycle_min_lr + (self.cycle_max_lr - self.cycle_min_lr) * height
        return rate / (1 + self.decay_lr_rate * decays)

    def betas(self: Any, steps: int) -> tuple[float, float] | None:
        if not self.cycle_momentum:
            return None
        # DeepSpeed starts at the lowest momentum for one step, and fixes the second beta.
        height, decays = self.phase(steps) if steps else (1.0, 0.0)
        momentum = self.cycle_max_mom - (self.cycle_max_mom - self.cycle_min_mom) * height
        return momentum * (1 + self.decay_mom_rate * decays), 0.99


CURVES: dict[str, type[Curve]] = {
    curve.__name__: curve for curve in (WarmupLR, WarmupDecayLR, WarmupCosineLR, LRRangeTest, OneCycle)
}
