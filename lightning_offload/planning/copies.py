"""Share out a device's spare memory among copies of the tensors that live on the host."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from lightning_offload.planning.inventory import Inventory


class Choice(NamedTuple):
    """One way to use the room. The shares are of the offloaded tensors, and come before keeping any whole."""

    narrow: bool = False  # Whether autocast's weights cross the link in 16 bits.
    cached: float = 0.0
    summed: float = 0.0


class Spent(NamedTuple):
    cached: set[str]
    summed: set[str]
    nbytes: int


def wanted(inventory: Inventory, keys: Container[str], choice: Choice, room: int) -> int:
    """Return the part of `room` that the copies take, if the rest keeps whole tensors, which need none."""
    large = [key for key in inventory.device_order if key in keys and key not in inventory.small]
    room -= sum(inventory.costs[key].resident for key in inventory.small if key in keys)
    whole = sum(inventory.costs[key].resident for key in large)
    copies = choice.cached * _cache_bytes(inventory, large, choice) + choice.summed * _sum_bytes(inventory, large)
    if room <= copies or whole <= copies:
        return max(0, min(room, int(copies)))
    return int(copies * max(0, whole - room) / (whole - copies))


def spend(inventory: Inventory, streamed: Container[str], choice: Choice, room: int) -> Spent:
    """Cache the chosen share of the weights, sum that of the gradients, and cache more with what is left."""
    units: dict[object, list[str]] = {}
    for key in inventory.device_order:
        if key in streamed and key not in inventory.tables:  # Those that lie in one extent go together.
            cost = inventory.costs[key]
            kind = bool(cost.narrow), bool(cost.grad), key in inventory.small
            units.setdefault((tuple(inventory.users[key]), kind), []).append(key)
    caches = [_cache_bytes(inventory, unit, choice) for unit in units.values()]
    sums = [_sum_bytes(inventory, unit) for unit in units.values()]
    cached, summed, left = set[str](), set[str](), room
    for chosen, sizes, share in ((cached, caches, choice.cached), (summed, sums, choice.summed), (cached, caches, 1)):
        limit = share * sum(sizes)
        for unit, size in zip(units.values(), sizes, strict=True):
            if 0 < size <= left and limit > 0 and unit[0] not in chosen:
                chosen.update(unit)
                limit, left = limit - size, left - size
    return Spent(cached, summed, room - left)


def _cache_bytes(inventory: Inventory, keys: Iterable[str], choice: Choice) -> int:
    costs = (inventory.costs[key] for key in keys if key not in inventory.tables)
    return sum(cost.crossing(choice.narrow) for cost in costs if not cost.buffer and (choice.narrow or not cost.narrow))


def _sum_bytes(inventory: Inventory, keys: Iterable[str]) -> int:
    costs = (inventory.costs[key] for key in keys if key not in inventory.tables)
    return sum(cost.grad + cost.widening for cost in costs if not cost.buffer)
