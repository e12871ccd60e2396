"""Fill one place: keep as much as its room allows, beside the working memory that the rest needs."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from lightning_offload.planning import working
from lightning_offload.planning.inventory import PARTS, Inventory, Item, Part
from lightning_offload.planning.sizes import Place
from lightning_offload.planning.working import Pace


@dataclass(frozen=True)
class Fit:
    """What one place keeps. `floor` is the least room in which it could work."""

    kept: Sequence[Item]
    resident: int
    working: int
    floor: int

    @property
    def used(self) -> int:
        return self.resident + self.working


def fit_device(
    inventory: Inventory, blocks: Sequence[str], mapped: Mapping[str, Place] | None, room: int, pace: Pace
) -> Fit:
    """Fill the device that runs `blocks`. Under an explicit map there is nothing to choose."""
    keys = {key for name in blocks for key in inventory.blocks[name]}
    items = [(key, PARTS) for key in inventory.device_order if key in keys]

    def needs(kept: Sequence[Item]) -> int:
        streamed = keys.difference(key for key, _ in kept)
        weights, grads = (inventory.per_block(streamed, part, blocks) for part in ("weight", "grad"))
        return working.compute(weights, grads, pace, accelerator=True)

    if mapped is None:
        return _fit(inventory, [], items, room, needs)
    return _fit(inventory, [item for item in items if isinstance(mapped[item[0]], int)], [], room, needs)


def fit_host(
    inventory: Inventory,
    keys: set[str],
    mapped: Mapping[str, Place] | None,
    room: int,
    pace: Pace,
    *,
    computes: bool,
    may_spill: bool,
    state_on_disk: bool,
) -> Fit:
    """Fill RAM from `keys`, the tensors that no device keeps. What it leaves goes to disk."""
    costs = inventory.costs
    required: list[Item] = []
    optional: list[Item] = []
    for key, parts in inventory.host_order:
        if key not in keys or (mapped is not None and mapped[key] == "disk"):
            continue
        if mapped is None or "weight" not in parts:
            optional.append((key, parts))
        elif parts == PARTS and costs[key].grad:
            required.append((key, ("weight",)))
            optional.append((key, ("grad", "state")))
        else:
            required.append((key, parts))
    if state_on_disk:
        optional = [item for item in optional if "weight" in item[1]]
    if not may_spill:
        required, optional = required + optional, []
    streamed = [] if computes else inventory.per_block(keys, "weight")

    def needs(kept: Sequence[Item]) -> int:
        on_disk: dict[Part, set[str]] = {
            part: keys.difference(key for key, parts in kept if part in parts) for part in PARTS
        }
        weights = inventory.per_block(on_disk["weight"], "weight")
        if computes:
            size = working.compute(weights, inventory.per_block(on_disk["grad"], "grad"), pace)
        else:
            size = working.relay(streamed, weights, pace)
        stepped = (costs[key] for key in set().union(*on_disk.values()))
        ratios = [cost.state / cost.weight for cost in stepped if cost.grad and cost.weight]
        return size + (working.step(max(ratios), pace) if ratios else 0)

    return _fit(inventory, required, optional, room, needs)


def _fit(
    inventory: Inventory,
    required: Sequence[Item],
    optional: Sequence[Item],
    room: int,
    needs: Callable[[Sequence[Item]], int],
) -> Fit:
    """Keep `required` and the longest prefix of `optional` that fits; if none does, whatever takes the least room."""

    def size(item: Item) -> int:
        cost = inventory.costs[item[0]]
        return sum(getattr(cost, part) for part in item[1])

    sums = list(accumulate(map(size, optional), initial=sum(map(size, required))))
    extra = cache(lambda count: needs([*required, *optional[:count]]))
    fewest = bisect_right(sums, sums[0]) - 1  # Empty tensors, such as lazy ones, always stay.
    # A small model takes less room whole than its working memory would.
    leanest = min(len(optional), fewest, key=lambda count: sums[count] + extra(count))
    floor = sums[leanest] + extra(leanest)

    count = leanest
    if room >= floor:
        # Each eviction may call for more working memory, and so for more evictions.
        count = bisect_right(sums, room) - 1
        while sums[count] + extra(count) > room:
            count = max(fewest, bisect_right(sums, room - extra(count)) - 1)
    return Fit([*required, *optional[:count]], sums[count], extra(count), floor)
