"""Default budgets, which are what this machine can spare right now, and the margin within any budget."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from lightning_offload.planning import tuning
from lightning_offload.planning.sizes import Place

# The rest is left to other processes, the driver and fragmentation.
_SHARE = 0.9
# This share of each budget is left unplanned, for what varies from step to step.
_MARGIN = 0.04

# For each cgroup version: the files of the limits, the file of the usage, and the reclaimable rows of memory.stat.
_V1 = (("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_V2 = (("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))


def margin(place: Place, budget: int) -> int:
    least = tuning.HOST_MARGIN if place == "cpu" else min(tuning.DEVICE_MARGIN, int(2 * _MARGIN * budget))
    return max(int(_MARGIN * budget), least)


def enough_for(place: Place, peak: int) -> int:
    """Return a budget that holds `peak` beside its own margin."""
    budget = peak + 1
    while budget - margin(place, budget) <= peak:
        budget = peak + margin(place, budget) + 1
    return budget


class LogitsRoom(NamedTuple):
    """Logits and their copies run whole up to `limit` bytes, and beyond it in chunks of `chunk` bytes."""

    limit: int
    chunk: int

    def taken_by(self, logits: int) -> int:
        return logits if logits <= self.limit else self.chunk


def logits_room(room: int, on_cpu: bool, leanest: bool = False) -> LogitsRoom:
    """Give logits a quarter of the room beside the process. The leanest plan has only a chunk for them."""
    limit = max(0, room) // 4
    chunk = min(limit // 2, tuning.HOST_LOGITS if on_cpu else tuning.DEVICE_LOGITS)
    return LogitsRoom(chunk if leanest else limit, chunk)


def default_budgets(devices: Sequence[int], local_ranks: int = 1) -> dict[Place, int]:
    """Return what this process holds plus most of what is free, on each device and in RAM.

    The ranks of a node each get an equal share of its free RAM.
    """
    budgets: dict[Place, int] = {}
    for device in devices:
        free, _ = torch.accelerator.get_memory_info(device)
        budgets[device] = torch.accelerator.memory_reserved(device) + int(_SHARE * free)
    free = min([psutil.virtual_memory().available, *cgroup_headroom()])
    budgets["cpu"] = psutil.Process().memory_info().rss + int(_SHARE * free / local_ranks)
    return budgets


def cgroup_headroom(root: Path = Path("/")) -> Iterator[int]:
    """Yield the free bytes under each memory limit on this process. Page cache counts as free."""
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        limits, usage, cache = _V1 if controllers else _V2
        # A limit may sit on any ancestor, and in a container the mount itself is the container's group.
        path = Path(group.lstrip("/"))
        for folder in (mount / part for part in (path, *path.parents)):
            for limit in (_read(folder / name) for name in limits):
                if limit.isdigit():
                    stat = dict(row.split() for row in _read(folder / "memory.stat").splitlines())
                    held = int(_read(folder / usage) or 0) - sum(int(stat.get(name, 0)) for name in cache)
                    yield max(0, int(limit) - max(0, held))


def _read(file: Path) -> str:
    return file.read_text().strip() if file.exists() else ""
