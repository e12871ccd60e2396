"""Tell the user the plan once, then what a step takes, and one line whenever the plan changes much."""

import time
from collections.abc import Mapping

from lightning.pytorch.utilities.rank_zero import rank_zero_info
from tqdm.auto import tqdm

from lightning_offload.planning.result import Plan
from lightning_offload.planning.sizes import Place, format_size

# A plan is told again when it moves this share of the model between the places.
_WORTH_TELLING = 0.2
# The first plan is a guess, which measurements correct in the first few steps. The last two of these are timed.
_SETTLING_STEPS = 6


class Announcer:
    """Decides which of a run's plans are worth a line. Call `planned` for each plan, and `stepped` after each step."""

    def __init__(self, training: bool) -> None:
        self._training = training
        self._told: Plan | None = None
        self._latest: Plan | None = None
        self._step_ends: list[float] = []

    def planned(self, plan: Plan) -> None:
        told, is_guess, self._latest = self._told, self._latest is None, plan
        if is_guess and not self._training:  # An evaluation knows better after one batch.
            return
        if told is None:
            self._tell(plan, _introduce(plan, self._training))
        elif not self._training or len(self._step_ends) == _SETTLING_STEPS:
            moved = sum(abs(size - told.resident[place]) for place, size in plan.resident.items())
            if moved > 2 * _WORTH_TELLING * sum(plan.resident.values()):
                self._tell(plan, f"The plan has changed: {_where(plan.resident)}.")

    def stepped(self) -> None:
        ends, plan = self._step_ends, self._latest
        if len(ends) == _SETTLING_STEPS:
            return
        ends.append(time.perf_counter())
        if len(ends) == _SETTLING_STEPS and plan is not None and self._told is not None:
            seconds = min(ends[-1] - ends[-2], ends[-2] - ends[-3])  # One may have included a validation or a save.
            if plan.offloads or self._told.offloads:
                self._tell(plan, f"The plan has settled: {_where(plan.resident)}. Expect {seconds:.3g} s a step.")

    def _tell(self, plan: Plan, text: str) -> None:
        self._told = plan
        if text:
            with tqdm.external_write_mode():
                rank_zero_info(text)


def _introduce(plan: Plan, training: bool) -> str:
    if not plan.offloads and not training:
        return ""
    lines = [f"Offloading plan: {_where(plan.resident)}. The process may hold {_where(plan.budgets)}."]
    if not plan.offloads:
        lines[0] += " Everything fits."
    elif training:
        lines.append(plan.summary())
    return "\n".join(lines)


def _where(sizes: Mapping[Place, int]) -> str:
    titles = {"cpu": "in RAM", "disk": "on disk"}
    parts = [
        f"{format_size(size)} {titles.get(str(place), f'on device {place}')}" for place, size in sizes.items() if size
    ]
    return ", ".join(parts) or "nothing"
