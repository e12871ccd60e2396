"""Fill one place: keep as much as its room allows, beside the working memory that the rest needs."""

from bisect import bisect_right
from collections.abc import Callable, Container, Mapping, Sequence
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
    inventory: Inventory,
    blocks: Sequence[str],
    mapped: Mapping[str, Place] | None,
    room: int,
    pace: Pace,
    narrow: bool = False,
) -> Fit:
    """Fill the device that runs `blocks`. Under an explicit map there is nothing to choose."""
    keys = {key for name in blocks for key in inventory.blocks[name]}
    items: list[Item] = [((key,), PARTS) for key in inventory.device_order if key in keys]

    def needs(kept: Sequence[Item]) -> int:
        streamed = keys.difference(key for (key,), _ in kept)
        weights, grads = inventory.crossing(streamed, blocks, narrow)
        update = working.update_on_device((inventory.costs[key] for key in streamed), pace)
        return working.compute(weights, grads, pace, accelerator=True) + update

    if mapped is None:
        return _fit(inventory, [], items, room, needs, wide=True)
    return _fit(inventory, [item for item in items if isinstance(mapped[item[0][0]], int)], [], room, needs, wide=True)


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
    narrow: Container[str] = (),
) -> Fit:
    """Fill RAM from `keys`, the tensors that no device keeps, and the 16-bit copies of `narrow`. The rest goes to disk.

    The copies come first, since each is read for every pass.
    """
    costs = inventory.costs
    required: list[Item] = []
    optional: list[Item] = []
    for together, parts in inventory.host_order:
        unit = tuple(key for key in together if key in keys and (mapped is None or mapped[key] != "disk"))
        if not unit:
            continue
        if mapped is None or "weight" not in parts or (_is_borrowed(inventory, unit) and not state_on_disk):
            optional.append((unit, parts))
        elif parts == PARTS and any(costs[key].grad for key in unit):
            required.append((unit, ("weight",)))
            optional.append((unit, ("grad", "state")))
        else:
            required.append((unit, parts))
    if state_on_disk:
        optional = [item for item in optional if "weight" in item[1]]
    copies = [(tuple(key for key in unit if key in narrow), parts) for unit, parts in inventory.narrow_order]
    optional[:0] = [(unit, parts) for unit, parts in copies if unit and (mapped is None or mapped[unit[0]] != "disk")]
    optional.sort(key=lambda item: _is_borrowed(inventory, item[0]))
    if not may_spill:
        required, optional = required + optional, []
    streamed = [] if computes else inventory.crossing(keys, inventory.blocks, False)[0]

    def needs(kept: Sequence[Item]) -> int:
        on_disk: dict[Part, set[str]] = {
            part: keys.difference(key for unit, parts in kept if part in parts for key in unit) for part in PARTS
        }
        if computes:
            weights, grads = (inventory.per_block(on_disk[part], part) for part in PARTS[:2])
            size = working.compute(weights, grads, pace)
        else:
            size = working.relay(streamed, inventory.crossing(on_disk["weight"], inventory.blocks, False)[0], pace)
        stepped = (costs[key] for key in set().union(*on_disk.values()))
        ratios = [cost.state / cost.weight for cost in stepped if cost.grad and cost.weight]
        if ratios or not computes:
            size += working.whole_tensors((costs[key] for key in keys), pace, not computes, bool(ratios))
        return size + (working.step(max(ratios), pace) if ratios else 0)

    fit = _fit(inventory, required, optional, room, needs)
    if not computes or fit.working:
        return fit
    # With nothing offloaded the engine steps aside, and gradients have their full width.
    return _fit(inventory, required, optional, room, needs, wide=True)


def _is_borrowed(inventory: Inventory, keys: Sequence[str]) -> bool:
    """Tell whether these only need a home for the case that the node's ranks can't share them."""
    return all(inventory.costs[key].borrowed and key not in inventory.small for key in keys)


def _fit(
    inventory: Inventory,
    required: Sequence[Item],
    optional: Sequence[Item],
    room: int,
    needs: Callable[[Sequence[Item]], int],
    wide: bool = False,
) -> Fit:
    """Keep `required` and the longest prefix of `optional` that fits; if none does, whatever takes the least room."""

    def size(item: Item) -> int:
        keys, parts = item
        fields = (*parts, "widening") if wide and "grad" in parts else parts
        return sum(getattr(inventory.costs[key], field) for key in keys for field in fields)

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
