"""Decide when to measure and when to plan again. It is counting alone.

A plan is made for the largest batch so far. A new one is on trial: once a whole step has run under it, its peaks are
measured, and a plan for those needs takes its place. The first plan is a guess, so its successor is on trial too. After
that a plan stays, until a batch is larger, the model changes, or a peak nears the budget.
"""

from typing import NamedTuple

from lightning_offload.runtime.batch_size import BatchSize

# The margin covers a batch that is larger by no more than this.
_SLACK = 1.02
# When the engine has stepped aside, the peak is looked at only this often.
_IDLE_BATCHES = 64


class Decision(NamedTuple):
    """What to do before a batch."""

    measure: bool
    plan: bool


class Schedule:
    def __init__(self, training: bool) -> None:
        self.size = BatchSize()  # The largest batch so far.
        self.seen = BatchSize()  # The largest that has run under this plan.
        self.trials = 2  # The plans that are still to be measured, this one included.
        self.has_stepped = not training  # Until then the optimizer has no state, and a peak is not the whole truth.
        self.has_begun = False  # Whether a training batch has.
        self._training = training
        self._batches = 0  # Under this plan, since the first step.
        self._steps = int(not training)  # Under this plan.
        self._since_step = 0

    @property
    def is_between_steps(self) -> bool:
        """Tell whether the run could stop now, and lose no gradient."""
        return not self._since_step

    def looks(self, idle: bool) -> bool:
        """Tell whether the peaks are worth a look before the next batch."""
        return self._batches > 0 and not (idle and self._batches % _IDLE_BATCHES)

    def review(self, size: BatchSize, *, changed: bool, pressed: bool, idle: bool) -> Decision:
        """Before a batch. The engine is `idle` when it intercepts nothing, and then can't explain a peak."""
        grows = size.growth(self.size) > _SLACK
        due = pressed or (self.trials > 0 and self._batches > 0 and self._steps > 0)
        if grows or not self.size.elements:
            self.size = self.size.joined(size)
        measure = due and not idle
        self.trials = max(self.trials - measure, grows or changed or (pressed and idle), 0)
        if due and idle and not pressed:  # A model without blocks has nothing to measure.
            self.trials = 0
        return Decision(measure, due or grows or changed)

    def planned(self) -> None:
        self.seen, self._batches, self._steps = BatchSize(), 0, int(not self._training)

    def begin(self, size: BatchSize, training: bool) -> None:
        """A batch starts. An evaluation in a fit adds to the peaks, but is no trial of a plan for training."""
        self.seen = self.seen.joined(size)
        self._batches += self.has_stepped and training == self._training
        self._since_step += training
        self.has_begun |= training

    def stepped(self) -> None:
        self.has_stepped, self._steps, self._since_step = True, self._steps + 1, 0

    def doubt(self) -> None:
        """Put the plan on trial, since the engine has had to depart from it."""
        self.trials = max(self.trials, 1)

    def settle(self) -> None:
        """Keep the plan, since its successor didn't work."""
        self.trials = 0
