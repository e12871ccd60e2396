"""A finished plan, and how it prints."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple

from tabulate import tabulate

from lightning_offload.planning.sizes import Place, format_budget, format_size

_MAX_ROWS = 16


class Homes(NamedTuple):
    """Where one tensor's weight, gradient and optimizer state live."""

    weight: Place
    grad: Place
    state: Place


class Copies(NamedTuple):
    """What is kept of an offloaded tensor besides itself."""

    narrow: bool = False  # Whether it crosses the link in 16 bits.
    narrow_home: Literal["cpu", "disk"] | None = None  # Where the host keeps it so.
    cached: bool = False  # Whether its copy stays on the device until it changes.
    summed: bool = False  # Whether its gradients are accumulated on the device.


class Traffic(NamedTuple):
    """Bytes moved in one step over one batch."""

    host_to_device: int
    device_to_host: int
    disk_read: int
    disk_written: int


@dataclass(frozen=True)
class Plan:
    """Where everything lives and runs, and what that takes. Sizes are in bytes."""

    homes: dict[str, Homes] = field(repr=False)
    runs_on: dict[str, int | Literal["cpu"]] = field(repr=False)
    #: For each block, the bytes of its state in each place. A tied tensor counts in its first block.
    block_bytes: dict[str, dict[Place, int]] = field(repr=False)
    device_map: dict[str, Place]
    resident: dict[Place, int]
    working: dict[Place, int]
    overhead: dict[Place, int]
    #: As much of the wish for activations as each budget allows.
    activations: dict[Place, int]
    budgets: dict[Place, int]
    #: Budgets that work together, with as much as possible offloaded and nothing set aside for activations.
    smallest: dict[Place, int]
    offloads: bool
    traffic: Traffic
    lookahead: int
    chunk: int
    #: The tensors that get room first, and so are offloaded apart from the others of their block.
    small: frozenset[str] = field(default=frozenset(), repr=False)
    #: The offloaded tensors whose optimizer isn't known to treat each on its own, and so takes one plain step.
    unstreamed: tuple[str, ...] = ()
    copies: dict[str, Copies] = field(default_factory=dict, repr=False)
    #: For each block, the embeddings that are looked up on the host if they are offloaded.
    looked_up: dict[str, set[str]] = field(default_factory=dict, repr=False)
    #: Of the activations that don't fit, the share that is offloaded although it could be recomputed.
    offloaded: float = 0.0
    #: What the ranks of this node share, and what they can't, in words.
    sharing: str = field(default="", repr=False)

    def left(self, place: Place) -> int:
        """Return the room that the state leaves in a place."""
        used = self.overhead[place] + self.resident[place] + self.working[place]
        return max(0, self.budgets.get(place, 1 << 62) - used)

    def to_dict(self) -> dict[str, Any]:
        """Return the plan as plain data that JSON can hold."""
        by_place = ("budgets", "resident", "working", "overhead", "activations", "smallest")
        return {
            "device_map": dict(self.device_map),
            **{name: {str(place): size for place, size in getattr(self, name).items()} for name in by_place},
            "offloads": self.offloads,
            "traffic": self.traffic._asdict(),
            "lookahead": self.lookahead,
            "chunk": self.chunk,
            "unstreamed": list(self.unstreamed),
            "copies": {key: copies._asdict() for key, copies in self.copies.items()},
            "runs_on": dict(self.runs_on),
            "homes": {key: homes._asdict() for key, homes in self.homes.items()},
        }

    def __str__(self) -> str:
        return "\n\n".join([self._blocks_table(), self._places_table(), self.summary()])

    def summary(self) -> str:
        """Return the words under the tables."""
        moved = [
            f"{name.replace('_', ' ')} {format_size(size)}" for name, size in self.traffic._asdict().items() if size
        ]
        summary = f"Per step: {', '.join(moved)}." if self.offloads else "Everything fits: nothing is offloaded."
        if self.unstreamed:
            summary += (
                f"\n\nThe optimizer of {self.unstreamed[0]!r} takes the slow way: one step on the host over all its"
                " tensors, which nothing overlaps. If it treats each tensor on its own, pass its class to"
                " lightning_offload.register_optimizer."
            )
        return f"{summary}\n\n{self.sharing}" if self.sharing and self.offloads else summary

    def _blocks_table(self) -> str:
        places = [place for place, size in self.resident.items() if size]
        runs = [list(run) for _, run in groupby(self.runs_on, key=lambda name: (_stack(name), self.runs_on[name]))]
        if len(runs) > _MAX_ROWS:
            runs = [list(run) for _, run in groupby(self.runs_on, key=self.runs_on.__getitem__)]
        rows = [
            [
                _label(run),
                _title(self.runs_on[run[0]]),
                *(_cell(sum(self.block_bytes[name].get(place, 0) for name in run)) for place in places),
            ]
            for run in runs
        ]
        return tabulate(rows, ["blocks", "run on", *map(_title, places)], disable_numparse=True)

    def _places_table(self) -> str:
        columns = (self.resident, self.working, self.activations, self.overhead)
        rows = [
            [
                _title(place),
                *(_cell(column.get(place, 0)) for column in columns),
                format_size(self.budgets[place]) if place in self.budgets else "-",
                format_budget(self.smallest[place]) if place in self.smallest else "-",
            ]
            for place, size in self.resident.items()
            if size or place != "disk"
        ]
        headers = ["place", "resident", "working", "activations", "other", "budget", "smallest budget"]
        return tabulate(rows, headers, disable_numparse=True)


def _stack(name: str) -> str:
    """Return what the layers of one stack share: the name up to its first index."""
    parts = name.split(".")
    return next((".".join([*parts[:index], "*"]) for index, part in enumerate(parts) if part.isdigit()), name)


def _label(run: list[str]) -> str:
    first, last = run[0] or "(root)", run[-1]
    if len(run) == 1:
        return first
    stem, _, index = last.rpartition(".")
    if index.isdigit() and first.rpartition(".")[0] == stem and first.rpartition(".")[2].isdigit():
        return f"{first}-{index}"
    return f"{first} ... {last}"


def _title(place: Place) -> str:
    return f"device {place}" if isinstance(place, int) else place


def _cell(size: int) -> str:
    return format_size(size) if size else "-"
