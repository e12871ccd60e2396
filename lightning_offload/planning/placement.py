"""Choose a home for each tensor's weight, gradient and optimizer state. Sizes in, plan out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from lightning_offload.planning import assignment, maps, working
from lightning_offload.planning.blocks import Layout
from lightning_offload.planning.costs import Cost
from lightning_offload.planning.fitting import Fit, fit_device, fit_host
from lightning_offload.planning.inventory import PARTS, Inventory
from lightning_offload.planning.result import Homes, Plan, Traffic
from lightning_offload.planning.sizes import BudgetError, Place, format_budget, format_size, parse_device_map
from lightning_offload.planning.working import Pace

__all__ = ["Homes", "Plan", "Traffic", "make_plan"]

_UNLIMITED = 2**62


def make_plan(
    layout: Layout,
    costs: Mapping[str, Cost],
    *,
    devices: Sequence[int],
    budgets: Mapping[Place, int],
    overhead: Mapping[Place, int],
    activations: Mapping[Place, int],
    device_map: object = "auto",
    runs_on: Mapping[str, int | Literal["cpu"]] | None = None,
    state_on_disk: bool = False,
) -> Plan:
    """Return the plan that keeps the most resident, or raise `BudgetError`.

    Args:
        devices: The accelerators, in order. Empty when the CPU computes: a number in a map then means "cpu".
        budgets: The ceiling of each place. A place without one is unlimited, and one with 0 is not used.
        overhead: What the process holds in each place anyway.
        activations: What to set aside in each place. It comes before resident state and a second block of prefetching,
            and shrinks where nothing else is left to give way.
        runs_on: The devices of an earlier plan, to keep.
        state_on_disk: Send the gradients and optimizer state of weights in RAM to disk, even if they fit.
    """
    inventory = Inventory(layout, costs)
    places: list[Place] = [*devices, "cpu", "disk"]
    rooms = {place: budgets.get(place, _UNLIMITED) - overhead.get(place, 0) for place in places}
    parsed = parse_device_map(device_map)
    chosen = None if runs_on is None else {name: place for name, place in runs_on.items() if isinstance(place, int)}
    mapped = None
    if isinstance(parsed, dict):
        mapped = assignment.mapped_places(layout, inventory, parsed, devices)
        chosen = assignment.mapped_devices(inventory, mapped)
    named = set((chosen or {}).values())
    usable = [device for device in devices if budgets.get(device) != 0 or device in named] or list(devices[:1])
    fixed = None
    if devices and (chosen is not None or len(usable) == 1):
        fixed = assignment.following(inventory, chosen or {}, usable[0])
    mode = parsed if isinstance(parsed, str) else "auto"
    problem = _Problem(inventory, usable, mode, mapped, fixed, rooms, state_on_disk)

    draft = problem.solve(activations)
    if (place := draft.over(rooms)) is not None:
        raise _too_small(place, budgets, draft.floors[place], overhead.get(place, 0), mapped is not None)

    homes = draft.homes(inventory)
    runs: dict[str, int | Literal["cpu"]] = {name: draft.runs_on.get(name, "cpu") for name in inventory.blocks}
    resident = dict.fromkeys(places, 0) | {place: fit.resident for place, fit in draft.fits.items()}
    places_by_key = mapped or _coarse(inventory, homes, rooms["cpu"] - draft.fits["cpu"].working)
    offloads = any(size for place, size in resident.items() if place not in runs.values())
    hosted = [key for key in costs if offloads and not isinstance(homes[key].weight, int)]
    return Plan(
        homes=homes,
        runs_on=runs,
        block_bytes=_block_bytes(inventory, homes),
        device_map=maps.collapse({name: place for key, place in places_by_key.items() for name in layout.names[key]}),
        resident=resident,
        working=dict.fromkeys(places, 0) | {place: fit.working for place, fit in draft.fits.items()},
        overhead={place: overhead.get(place, 0) for place in places},
        activations={
            place: max(0, min(activations.get(place, 0), rooms[place] - fit.used)) for place, fit in draft.fits.items()
        },
        budgets={place: budgets[place] for place in places if place in budgets},
        smallest={place: floor + overhead.get(place, 0) for place, floor in problem.floors().items()},
        offloads=offloads,
        traffic=_traffic(inventory, homes, bool(devices)),
        lookahead=draft.pace.lookahead,
        chunk=draft.pace.chunk,
        small=inventory.small,
        unstreamed=tuple(key for key in hosted if costs[key].unstreamed),
    )


@dataclass(frozen=True)
class _Draft:
    """One attempt at a plan, which may be over budget."""

    pace: Pace
    runs_on: Mapping[str, int]
    fits: dict[Place, Fit]

    @property
    def floors(self) -> dict[Place, int]:
        return {place: fit.floor for place, fit in self.fits.items()}

    def over(self, rooms: Mapping[Place, int]) -> Place | None:
        """Return the first place whose room is too small."""
        return next((place for place, fit in self.fits.items() if fit.floor > rooms[place]), None)

    def homes(self, inventory: Inventory) -> dict[str, Homes]:
        kept = {
            (key, part): place
            for place, fit in self.fits.items()
            for keys, parts in fit.kept
            for key in keys
            for part in parts
        }
        return {key: Homes(*(kept.get((key, part), "disk") for part in PARTS)) for key in inventory.costs}


@dataclass(frozen=True)
class _Problem:
    """`mapped` holds an explicit map's places, and `fixed` the blocks' devices where they are not ours to choose."""

    inventory: Inventory
    devices: Sequence[int]
    mode: str
    mapped: Mapping[str, Place] | None
    fixed: Mapping[str, int] | None
    rooms: Mapping[Place, int]
    state_on_disk: bool

    def solve(self, activations: Mapping[Place, int]) -> _Draft:
        """Return the fastest draft that fits, else the leanest."""
        wished = {place: room - activations.get(place, 0) for place, room in self.rooms.items()}
        lean = self._draft(wished, working.leanest())
        if lean.over(self.rooms) is not None:
            # Making way for activations pushed more to the next place than that can take.
            return self._draft(self.rooms, working.leanest())
        # Without prefetching, copies and kernels take turns, which costs more than any recomputation. So one block
        # ahead comes before the activations, and a second after them. The size of a piece is RAM's concern alone.
        roomy = {place: max(wished[place], floor, self.rooms[place] // 3) for place, floor in lean.floors.items()}
        tight = {**self.rooms, "cpu": roomy["cpu"]}
        attempts = [
            *((pace, roomy) for pace in working.paces(2)[:-1]),
            *((pace, tight) for pace in working.paces(1)[:-1]),
            (working.paces(1)[-1], self.rooms),
            *((pace, tight) for pace in working.paces(0)[:-1]),
        ]
        drafts = ((self._draft(wished, pace), limits) for pace, limits in attempts)
        return next((draft for draft, limits in drafts if draft.over(limits) is None), lean)

    def floors(self) -> dict[Place, int]:
        """Return the least room that works in the devices and RAM together."""
        floors = self._draft(dict.fromkeys(self.rooms, 0), working.leanest()).floors
        if len(self.devices) > 1:  # With that room the split may differ, and the host's share with it.
            floors["cpu"] = self._draft({**self.rooms, **floors}, working.leanest()).floors["cpu"]
        del floors["disk"]
        return floors

    def _draft(self, rooms: Mapping[Place, int], pace: Pace) -> _Draft:
        inventory = self.inventory
        runs_on, fits = self._fill_devices({device: rooms[device] for device in self.devices}, pace)
        rest = set(inventory.costs).difference(key for fit in fits.values() for keys, _ in fit.kept for key in keys)
        fits["cpu"] = fit_host(
            inventory,
            rest,
            self.mapped,
            rooms["cpu"],
            pace,
            computes=not self.devices,
            may_spill=self.rooms["disk"] > 0,
            state_on_disk=self.state_on_disk,
        )
        kept = sum(
            getattr(inventory.costs[key], part) for keys, parts in fits["cpu"].kept for key in keys for part in parts
        )
        spilled = sum(inventory.costs[key].total for key in rest) - kept
        fits["disk"] = Fit([], spilled, 0, spilled)
        return _Draft(pace, runs_on, fits)

    def _fill_devices(self, rooms: Mapping[int, int], pace: Pace) -> tuple[Mapping[str, int], dict[Place, Fit]]:
        if not rooms:
            return {}, {}
        inventory, runs_on, floor = self.inventory, self.fixed, 0
        if runs_on is None:
            runs_on = assignment.whole(inventory, self.mode, rooms)
        if runs_on is None:
            runs_on = assignment.streamed(inventory, rooms)
            # The split moves with the budgets, so only a floor that covers any neighbours can be promised.
            grads = {name: sum(inventory.costs[key].grad for key in keys) for name, keys in inventory.blocks.items()}
            floor = fit_device(inventory, sorted(grads, key=grads.__getitem__), None, 0, pace).floor
        fits: dict[Place, Fit] = {}
        for device, room in rooms.items():
            blocks = [name for name in inventory.blocks if runs_on[name] == device]
            fit = fit_device(inventory, blocks, self.mapped, room, pace)
            fits[device] = replace(fit, floor=max(fit.floor, floor))
        return runs_on, fits


def _too_small(place: Place, budgets: Mapping[Place, int], floor: int, overhead: int, mapped: bool) -> BudgetError:
    smallest = floor + overhead
    message = f"max_memory[{place!r}] is {format_size(budgets[place])}, which is too small. "
    message += f"The smallest budget that works is {format_budget(smallest)}"
    message += f", of which the process holds {format_size(overhead)} apart from the model." if overhead else "."
    if place == "disk":
        message += " Raise it, or raise max_memory['cpu']."
    elif place == "cpu" and budgets.get("disk") == 0:
        message += " Raise it, or allow the disk: max_memory['disk'] is 0."
    elif mapped:
        message += " Raise it, or offload more in device_map."
    else:
        message += " Raise it, or name smaller blocks in no_split_module_classes."
    return BudgetError(message, place, smallest)


def _coarse(inventory: Inventory, homes: Mapping[str, Homes], room: int) -> dict[str, Place]:
    """Give each block the farthest home of its weights: a map that named single tensors would split the blocks."""
    places: dict[str, Place] = {}
    sizes = [sum(inventory.costs[key].weight for key in keys) for keys in inventory.group_keys]
    for keys in inventory.group_keys:
        used = {homes[key].weight for key in keys}
        places |= dict.fromkeys(keys, "disk" if "disk" in used else "cpu" if "cpu" in used else used.pop())
    # Blocks that lay partly on a device bring more to RAM than it held. If it is full, the last go to disk.
    excess = sum(inventory.costs[key].weight for key, place in places.items() if place == "cpu") - room
    if excess > 0:
        excess += 2 * max(sizes)  # For weights on their way from the disk.
    for keys, size in zip(reversed(inventory.group_keys), reversed(sizes), strict=True):
        if excess > 0 and any(places[key] == "cpu" for key in keys):
            places |= dict.fromkeys(keys, "disk")
            excess -= size
    return {key: places[key] for key in inventory.costs}


def _block_bytes(inventory: Inventory, homes: Mapping[str, Homes]) -> dict[str, dict[Place, int]]:
    uncounted = dict(inventory.costs)
    sizes: dict[str, dict[Place, int]] = {}
    for name, keys in inventory.blocks.items():
        sizes[name] = Counter()
        for key in keys:
            for place, size in zip(homes[key], uncounted.pop(key, ()), strict=False):
                sizes[name][place] += size
    return sizes


def _traffic(inventory: Inventory, homes: Mapping[str, Homes], accelerated: bool) -> Traffic:
    costs = inventory.costs
    passes = 2 if any(cost.grad for cost in costs.values()) else 1  # Backward fetches the weights again.
    streamed = {key for key, home in homes.items() if accelerated and not isinstance(home.weight, int)}
    on_disk = {key for key, home in homes.items() if home.weight == "disk"}
    # Each part of a trainable tensor that lives on disk is written once, and read once by the step.
    stepped = sum(
        size
        for key, cost in costs.items()
        if cost.grad
        for place, size in zip(homes[key], cost, strict=False)
        if place == "disk"
    )
    return Traffic(
        host_to_device=passes * sum(inventory.per_block(streamed, "weight")),
        device_to_host=sum(costs[key].grad for key in streamed),
        disk_read=passes * sum(inventory.per_block(on_disk, "weight")) + stepped,
        disk_written=stepped,
    )
