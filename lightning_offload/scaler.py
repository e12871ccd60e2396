"""Policies that choose the loss scale for fp16 training. They hold numbers only and never see a tensor."""

import logging
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch.distributed as dist

log = logging.getLogger(__name__)

MAX_FUTILE_OVERFLOWS = 50

# The loss is scaled in float32, where both the scale and its inverse must be finite.
_SMALLEST_SCALE = float(np.finfo(np.float32).tiny)
_LARGEST_SCALE = float(np.finfo(np.float32).max)


class BaseGradScaler:
    """Holds a loss scale. To change it as training goes, override `update` and assign to `scale`.

    Args:
        initial_scale: The factor that the loss is multiplied by at first.
        verbose: Log each change of the scale on rank zero.
    """

    def __init__(self, initial_scale: float, verbose: bool = False) -> None:
        self._scale = _checked_scale("initial_scale", initial_scale)
        self.verbose = verbose
        self._streak = OverflowStreak()

    @property
    def scale(self) -> float:
        """The factor for the next backward."""
        return self._scale

    @scale.setter
    def scale(self, value: float) -> None:
        former, self._scale = self._scale, _checked_scale("scale", value)
        if self.verbose and self._scale != former and _is_rank_zero():
            # The lowest level that Python shows without any logging setup.
            log.warning("Loss scale changed from %g to %g", former, self._scale)

    @property
    def inv_scale(self) -> float:
        """The factor that undoes `scale`."""
        return 1.0 / self.scale

    @property
    def backing_off(self) -> bool:
        """Whether a lower scale may still cure an overflow. While it may, overflows are not counted as endless."""
        return False

    def update(self, overflow: bool) -> None:
        """Take note of one optimizer step, skipped if `overflow`. Raises once overflows look endless."""
        self._streak.record(overflow, self)

    def state_dict(self) -> dict[str, Any]:
        """Return the scale and counters as plain numbers."""
        return {"scale": self.scale, "futile_overflows": self._streak.length}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the scale and counters. The state of a `torch.amp.GradScaler` is accepted too."""
        self._load_scale(_checked_scale('state_dict["scale"]', state_dict.get("scale")))
        self._streak.length = state_dict.get("futile_overflows", 0)

    def _load_scale(self, scale: float) -> None:
        self.scale = scale


class ConstantGradScaler(BaseGradScaler):
    """A loss scale that never changes. Steps that overflow are still skipped.

    Args:
        initial_scale: The factor that the loss is multiplied by. It wins over the scale in a checkpoint.
        verbose: Log on rank zero if the scale is assigned a new value.
    """

    def __init__(self, initial_scale: float, verbose: bool = False) -> None:
        super().__init__(initial_scale, verbose)

    def _load_scale(self, scale: float) -> None:
        """Keep the configured scale: a loaded one could never be corrected."""


class DynamicGradScaler(BaseGradScaler):
    """A loss scale that backs off after overflows and grows after a run of clean steps.

    Args:
        initial_scale: The factor that the loss is multiplied by at first.
        growth_factor: What the scale is multiplied by when it grows. Above 1.
        backoff_factor: What the scale is multiplied by when it backs off. Between 0 and 1.
        growth_interval: How many clean steps in a row make the scale grow.
        min_scale: The scale never goes below this. No limit by default.
        max_scale: The scale never goes above this. No limit by default.
        hysteresis: The overflow, counted from the last growth, at which backing off starts. With 1, every overflow
            backs off, as in torch.amp.GradScaler.
        verbose: Log each change of the scale on rank zero.
    """

    def __init__(
        self,
        initial_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 1000,
        min_scale: float | None = None,
        max_scale: float | None = None,
        hysteresis: int = 2,
        verbose: bool = False,
    ) -> None:
        super().__init__(initial_scale, verbose)
        self.growth_factor = _checked_between("growth_factor", growth_factor, 1, float("inf"))
        self.backoff_factor = _checked_between("backoff_factor", backoff_factor, 0, 1)
        self.growth_interval = _checked_count("growth_interval", growth_interval)
        self.hysteresis = _checked_count("hysteresis", hysteresis)
        self.min_scale = None if min_scale is None else _checked_scale("min_scale", min_scale)
        self.max_scale = None if max_scale is None else _checked_scale("max_scale", max_scale)
        if not (self.min_scale or 0) <= self.scale <= (self.max_scale or _LARGEST_SCALE):
            raise ValueError(
                f"initial_scale={initial_scale!r} is not between min_scale={min_scale!r} and max_scale={max_scale!r}."
                " Choose them so that min_scale <= initial_scale <= max_scale."
            )
        self._clean_steps = 0
        self._overflows = 0

    @property
    def backing_off(self) -> bool:
        # At 1 and below, scaling is no longer what makes the gradients large.
        return self.scale > max(self.min_scale or 0, 1)

    def update(self, overflow: bool) -> None:
        super().update(overflow)
        if overflow:
            self._clean_steps = 0
            self._overflows += 1
            if self._overflows >= self.hysteresis:
                self._multiply(self.backoff_factor)
        else:
            self._clean_steps += 1
            if self._clean_steps >= self.growth_interval:
                self._clean_steps = self._overflows = 0
                self._multiply(self.growth_factor)

    def state_dict(self) -> dict[str, Any]:
        """Return the scale and counters, in a superset of the format that `torch.amp.GradScaler` loads."""
        return super().state_dict() | {
            "growth_factor": self.growth_factor,
            "backoff_factor": self.backoff_factor,
            "growth_interval": self.growth_interval,
            "_growth_tracker": self._clean_steps,
            "_hysteresis_tracker": self._overflows,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._clean_steps = state_dict.get("_growth_tracker", 0)
        self._overflows = state_dict.get("_hysteresis_tracker", 0)

    def _load_scale(self, scale: float) -> None:
        self.scale = self._bounded(scale)

    def _multiply(self, factor: float) -> None:
        scale = self._bounded(self.scale * factor)
        # Like torch, decline to grow beyond float32, and round to it so that odd factors give the same scales.
        if scale <= _LARGEST_SCALE:
            self.scale = self._bounded(float(np.float32(scale)))

    def _bounded(self, scale: float) -> float:
        return min(max(scale, self.min_scale or _SMALLEST_SCALE), self.max_scale or float("inf"))


@dataclass
class OverflowStreak:
    """Counts the overflows in a row that a lower scale cannot cure, and stops a run that has too many."""

    length: int = 0

    def record(self, overflow: bool, scaler: BaseGradScaler) -> None:
        if not overflow:
            self.length = 0
        elif not scaler.backing_off:
            self.length += 1
            if self.length >= MAX_FUTILE_OVERFLOWS:
                raise FloatingPointError(
                    f"Gradients overflow without end: at least {self.length} steps in a row had inf or NaN and were"
                    f" skipped, and the loss scale is {scaler.scale:g}. Check that the loss itself is finite. If it"
                    " is, allow a lower scale or use precision='bf16-mixed'."
                )


def _is_rank_zero() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


def _is_real(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _checked_scale(name: str, value: Any) -> float:
    if not (_is_real(value) and _SMALLEST_SCALE <= value <= _LARGEST_SCALE):
        raise ValueError(f"{name} must be a positive number that fits float32, such as 65536, but it is {value!r}.")
    return float(value)


def _checked_between(name: str, value: Any, low: float, high: float) -> float:
    if not (_is_real(value) and low < value < high):
        raise ValueError(f"{name} must be a number above {low} and below {high}, but it is {value!r}.")
    return float(value)


def _checked_count(name: str, value: Any) -> int:
    if not (_is_real(value) and value >= 1 and isinstance(value, Integral)):
        raise ValueError(f"{name} must be an integer of at least 1, but it is {value!r}.")
    return int(value)
