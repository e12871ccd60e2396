"""A plan for a known batch, with the answers that follow from it, and how those print."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_offload.planning.activations import Estimate
from lightning_offload.planning.result import Plan
from lightning_offload.planning.sizes import Place, format_budget, format_size
from lightning_offload.planning.timing import PARTS, StepTime


@dataclass(frozen=True, kw_only=True)
class Forecast(Plan):
    """What `plan()` returns when it is given a batch. Sizes are in bytes."""

    batch_size: int
    estimate: Estimate
    #: What the process holds in each place whatever the model. `overhead` adds a margin.
    process: dict[Place, int]
    peaks: dict[Place, int]
    largest_batch: int
    #: The share of the blocks whose activations are made again in backward.
    recomputed: float
    logits_in_chunks: bool
    offloaded_activations: int
    #: A RAM budget under which the disk isn't used. None if the device map names the disk.
    ram_without_disk: int | None
    #: Both are None for devices that this machine lacks, unless a machine is named.
    machine: str | None
    time: StepTime | None

    def to_dict(self) -> dict[str, Any]:
        batch, time = self.estimate, self.time
        plain = ("batch_size", "largest_batch", "recomputed", "logits_in_chunks", "offloaded_activations")
        return super().to_dict() | {
            **{name: getattr(self, name) for name in (*plain, "ram_without_disk", "machine")},
            "peaks": {str(place): size for place, size in self.peaks.items()},
            "batch": {name: getattr(batch, name) for name in ("saved", "transient", "logits", "flops", "guesses")},
            "time": time
            and {name: getattr(time, name) for name in ("seconds", "bound", "parts", "busy", "written_per_day")},
        }

    def __str__(self) -> str:
        lines = [self._fits(), self._batch(), self._policy(), *self._copies(), *self._speed(), *self._disk()]
        if self.estimate.guesses:
            lines.append(f"Conditions on tensors' values that the trace took as false: {self.estimate.guesses}.")
        return "\n".join([super().__str__(), "", *lines])

    def _fits(self) -> str:
        return (
            f"A batch of {self.batch_size} fits, and the largest that does is {self.largest_batch}. "
            f"Peak memory: {describe_peaks(self.peaks, self)}."
        )

    def _batch(self) -> str:
        batch = self.estimate
        sizes = {
            "saved activations": sum(batch.saved.values()),
            "the largest block's": max(batch.saved.values(), default=0),
            "temporaries": batch.transient,
            "logits": batch.logits,
        }
        listed = [f"{name} {format_size(size)}" for name, size in sizes.items() if size]
        return f"A batch takes {', '.join([f'{batch.flops / 1e12:.3g} TFLOP', *listed])}."

    def _policy(self) -> str:
        measures = {
            f"{max(self.recomputed, 0.01):.0%} of the blocks are recomputed": self.recomputed,
            f"{format_size(self.offloaded_activations)} of activations are offloaded": self.offloaded_activations,
            "the logits run in chunks": self.logits_in_chunks,
        }
        taken = [text for text, applies in measures.items() if applies]
        return f"To fit, {' and '.join(taken)}." if taken else "All activations are kept."

    def _copies(self) -> list[str]:
        done = {
            "cross the link in 16 bits": sum(each.narrow for each in self.copies.values()),
            "are cached on the device": sum(each.cached for each in self.copies.values()),
            "sum their gradients on the device": sum(each.summed for each in self.copies.values()),
        }
        listed = ", ".join(f"{count} {text}" for text, count in done.items() if count)
        offloaded = sum(not isinstance(homes.weight, int) for homes in self.homes.values())
        return [f"Of {offloaded} offloaded tensors, {listed}."] if listed else []

    def _speed(self) -> list[str]:
        if self.time is None:
            return ["This machine lacks those devices, so there are no times. Name a machine to get them."]
        machine = self.machine if self.machine == "this machine" else f"the modelled {self.machine}"
        return [f"On {machine} a step takes about {self.time}.", f"Limited by {PARTS[self.time.bound]}."]

    def _disk(self) -> list[str]:
        if not (self.traffic.disk_read or self.traffic.disk_written):
            return []
        lines = [describe_wear(self.time)] if self.time and self.traffic.disk_written else []
        if self.ram_without_disk is not None:
            lines.append(f"{format_budget(self.ram_without_disk)} of RAM would avoid the disk.")
        return lines


def describe_peaks(peaks: Mapping[Place, int], plan: Plan) -> str:
    titles = {place: "RAM" if place == "cpu" else f"device {place}" for place in peaks}
    return ", ".join(
        f"{titles[place]} {format_size(peak)} of {format_size(plan.budgets[place])}" for place, peak in peaks.items()
    )


def describe_wear(time: StepTime) -> str:
    return f"At this pace the disk is written {time.written_per_day / 1e12:,.1f} TB a day."
