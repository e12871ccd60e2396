"""Choose a home for each tensor's weight, gradient and optimizer state. Sizes in, plan out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Literal

from lightning_offload.planning import assignment, copies, maps, working
from lightning_offload.planning.blocks import Layout
from lightning_offload.planning.choosing import Goal, fastest
from lightning_offload.planning.copies import Choice
from lightning_offload.planning.costs import Cost
from lightning_offload.planning.fitting import Fit, fit_device, fit_host
from lightning_offload.planning.inventory import PARTS, Inventory
from lightning_offload.planning.result import Copies, Homes, Plan, Traffic
from lightning_offload.planning.sizes import BudgetError, Place, format_budget, format_size, parse_device_map
from lightning_offload.planning.timing import batch_traffic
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
    goal: Goal | None = None,
) -> Plan:
    """Return the fastest plan for `goal`, else the one that keeps the most resident, or raise `BudgetError`.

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

    def outline(draft: _Draft) -> Plan:
        """Return as much of a plan as the cost model needs."""
        runs: dict[str, int | Literal["cpu"]] = {name: draft.runs_on.get(name, "cpu") for name in inventory.blocks}
        resident = dict.fromkeys(places, 0) | {place: fit.resident for place, fit in draft.fits.items()}
        left = {place: rooms[place] - fit.used for place, fit in draft.fits.items()}
        return Plan(
            homes=draft.homes(inventory),
            runs_on=runs,
            block_bytes={},
            device_map={},
            resident=resident,
            working=dict.fromkeys(places, 0) | {place: fit.working for place, fit in draft.fits.items()},
            overhead={place: overhead.get(place, 0) for place in places},
            activations={place: max(0, min(activations.get(place, 0), room)) for place, room in left.items()},
            budgets={place: budgets[place] for place in places if place in budgets},
            smallest={},
            offloads=any(size for place, size in resident.items() if place not in runs.values()),
            traffic=Traffic(0, 0, 0, 0),
            lookahead=draft.pace.lookahead,
            chunk=draft.pace.chunk,
            small=inventory.small,
            copies=draft.copies,
            looked_up=inventory.looked_up if devices else {},
        )

    @cache
    def pace_for(narrow: bool, kept: float) -> Pace:
        return replace(problem, choice=Choice(narrow)).solve(wish_for(kept)).pace

    def wish_for(kept: float) -> dict[Place, int]:
        return {place: int(size * kept) if place in devices else size for place, size in activations.items()}

    def attempt(choice: Choice, kept: float) -> Plan | None:
        wished = {place: room - wish_for(kept).get(place, 0) for place, room in rooms.items()}
        draft = replace(problem, choice=choice).draft(wished, pace_for(choice.narrow, kept))
        return outline(draft) if draft.over(rooms) is None else None

    plan = outline(draft)
    plan = plan if goal is None else fastest(plan, attempt, goal, activations, may_copy=mapped is None)
    places_by_key = mapped or _coarse(inventory, plan.homes, rooms["cpu"] - plan.working["cpu"])
    hosted = [key for key in costs if plan.offloads and not isinstance(plan.homes[key].weight, int)]
    return replace(
        plan,
        block_bytes=_block_bytes(inventory, plan.homes),
        device_map=maps.collapse({name: place for key, place in places_by_key.items() for name in layout.names[key]}),
        smallest={place: floor + overhead.get(place, 0) for place, floor in problem.floors().items()},
        traffic=batch_traffic(plan, costs),
        unstreamed=tuple(key for key in hosted if costs[key].unstreamed),
    )


@dataclass(frozen=True)
class _Draft:
    """One attempt at a plan, which may be over budget."""

    pace: Pace
    runs_on: Mapping[str, int]
    fits: dict[Place, Fit]
    copies: dict[str, Copies]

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
    choice: Choice | None = None

    def solve(self, activations: Mapping[Place, int]) -> _Draft:
        """Return the fastest draft that fits, else the leanest."""
        wished = {place: room - activations.get(place, 0) for place, room in self.rooms.items()}
        lean = self.draft(wished, working.leanest())
        if lean.over(self.rooms) is not None:
            # Making way for activations pushed more to the next place than that can take.
            return self.draft(self.rooms, working.leanest())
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
        drafts = ((self.draft(wished, pace), limits) for pace, limits in attempts)
        return next((draft for draft, limits in drafts if draft.over(limits) is None), lean)

    def floors(self) -> dict[Place, int]:
        """Return the least room that works in the devices and RAM together."""
        floors = self.draft(dict.fromkeys(self.rooms, 0), working.leanest()).floors
        if len(self.devices) > 1:  # With that room the split may differ, and the host's share with it.
            floors["cpu"] = self.draft({**self.rooms, **floors}, working.leanest()).floors["cpu"]
        del floors["disk"]
        return floors

    def draft(self, rooms: Mapping[Place, int], pace: Pace) -> _Draft:
        inventory = self.inventory
        runs_on, fits, spent = self._fill_devices({device: rooms[device] for device in self.devices}, pace)
        rest = set(inventory.costs).difference(key for fit in fits.values() for keys, _ in fit.kept for key in keys)
        cached, summed = (set[str]().union(*(each[part] for each in spent)) for part in (0, 1))  # type: ignore[arg-type]
        narrow = {key for key in rest if inventory.costs[key].narrow and self.choice and self.choice.narrow}
        stored = {key for key in narrow if inventory.costs[key].grad or key not in cached}
        fits["cpu"] = fit_host(
            inventory,
            rest,
            self.mapped,
            rooms["cpu"],
            pace,
            computes=not self.devices,
            may_spill=self.rooms["disk"] > 0,
            state_on_disk=self.state_on_disk,
            narrow=stored,
        )
        kept = sum(
            getattr(inventory.costs[key], part) for keys, parts in fits["cpu"].kept for key in keys for part in parts
        )
        spilled = sum(inventory.costs[key].total for key in rest) - kept
        spilled += sum(inventory.costs[key].narrow for key in stored)
        fits["disk"] = Fit([], spilled, 0, spilled)
        in_ram = {key for keys, parts in fits["cpu"].kept if "narrow" in parts for key in keys}
        homes: dict[str, Literal["cpu", "disk"]] = {key: "cpu" if key in in_ram else "disk" for key in stored}
        extra = narrow | cached | summed
        made = {key: Copies(key in narrow, homes.get(key), key in cached, key in summed) for key in extra}
        return _Draft(pace, runs_on, fits, dict(sorted(made.items())))

    def _fill_devices(
        self, rooms: Mapping[int, int], pace: Pace
    ) -> tuple[Mapping[str, int], dict[Place, Fit], list[copies.Spent]]:
        if not rooms:
            return {}, {}, []
        inventory, runs_on, floor = self.inventory, self.fixed, 0
        if runs_on is None:
            runs_on = assignment.whole(inventory, self.mode, rooms)
        if runs_on is None:
            runs_on = assignment.streamed(inventory, rooms)
            # The split moves with the budgets, so only a floor that covers any neighbours can be promised.
            grads = {name: sum(inventory.costs[key].grad for key in keys) for name, keys in inventory.blocks.items()}
            floor = fit_device(inventory, sorted(grads, key=grads.__getitem__), None, 0, pace).floor
        fits: dict[Place, Fit] = {}
        spent, choice = [], self.choice or Choice()
        for device, room in rooms.items():
            blocks = [name for name in inventory.blocks if runs_on[name] == device]
            keys = {key for name in blocks for key in inventory.blocks[name]}
            fill = partial(fit_device, inventory, blocks, self.mapped, pace=pace, narrow=choice.narrow)
            fit = fill(room)
            if self.choice is not None and self.mapped is None and fit.working:
                if reserved := copies.wanted(inventory, keys, choice, room - fit.floor):
                    fit = fill(room - reserved)
                streamed = keys.difference(key for unit, _ in fit.kept for key in unit)
                spent.append(copies.spend(inventory, streamed, choice, room - fit.used))
                fit = replace(fit, resident=fit.resident + spent[-1].nbytes)
            fits[device] = replace(fit, floor=max(fit.floor, floor))
        return runs_on, fits, spent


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
