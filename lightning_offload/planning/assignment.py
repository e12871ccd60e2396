"""Choose the device on which each block runs."""

from collections.abc import Mapping, Sequence

from lightning_offload.planning import maps, partition
from lightning_offload.planning.blocks import Layout
from lightning_offload.planning.inventory import Inventory
from lightning_offload.planning.sizes import Place

_SPLITS = {
    "auto": partition.balanced,
    "balanced": partition.balanced,
    "balanced_low_0": partition.balanced_low_0,
    "sequential": partition.sequential,
}


def whole(inventory: Inventory, mode: str, rooms: Mapping[int, int]) -> dict[str, int] | None:
    """Split the model so that all of it is resident, if it can be."""
    owners = _SPLITS[mode](_loads(inventory), [max(room, 0) for room in rooms.values()])
    return None if owners is None else _by_block(inventory, [list(rooms)[owner] for owner in owners])


def streamed(inventory: Inventory, rooms: Mapping[int, int]) -> dict[str, int]:
    """Split a model that doesn't fit, so that each device streams about the same fraction of its share."""
    owners = partition.proportional(_loads(inventory), list(rooms.values()))
    return _by_block(inventory, [list(rooms)[owner] for owner in owners])


def following(inventory: Inventory, chosen: Mapping[str, int], first: int) -> dict[str, int]:
    """Complete `chosen`: any other block runs with those it is tied to, else where the last chosen one does."""
    group_of = {name: index for index, group in enumerate(inventory.groups) for name in group}
    devices = {group_of[name]: device for name, device in chosen.items() if name in group_of}
    current = first
    for name in inventory.blocks:
        current = chosen.get(name, current)
        devices.setdefault(group_of[name], current)
    return {name: devices[group_of[name]] for name in inventory.blocks}


def mapped_places(
    layout: Layout, inventory: Inventory, device_map: Mapping[str, Place], devices: Sequence[int]
) -> dict[str, Place]:
    """Return the place that an explicit map gives each tensor."""
    if not devices:
        # A number means "resident where it runs", so one map serves a machine without an accelerator too.
        device_map = {name: "cpu" if isinstance(place, int) else place for name, place in device_map.items()}
    for name, place in device_map.items():
        if isinstance(place, int) and place not in devices:
            raise ValueError(
                f"device_map puts {name!r} on device {place}, but this run has only {list(devices)}. "
                "Use one of those, 'cpu' or 'disk', or give the run more devices."
            )
    places = maps.resolve(device_map, layout.names)
    for keys in inventory.group_keys:
        # Accelerate's maps may leave out buffers, which then stay with their block.
        default = next((places[key] for key in keys if key in places), devices[0] if devices else "cpu")
        for key in keys:
            if key not in places and not inventory.costs[key].buffer:
                raise ValueError(f"device_map gives {key!r} no place. Add it, or add a default such as {{'': 'cpu'}}.")
            places.setdefault(key, default)
    return places


def mapped_devices(inventory: Inventory, places: Mapping[str, Place]) -> dict[str, int]:
    """Return the device of each block that has a tensor on one."""
    for keys in inventory.group_keys:
        used = {places[key]: key for key in keys if isinstance(places[key], int)}
        if len(used) > 1:
            conflict = " and ".join(f"{key!r} on device {device}" for device, key in used.items())
            raise ValueError(f"device_map puts {conflict}, but they are used together. Give them the same device.")
    return {
        name: place for name, keys in inventory.blocks.items() for key in keys if isinstance(place := places[key], int)
    }


def _loads(inventory: Inventory) -> list[int]:
    return [sum(inventory.costs[key].resident for key in keys) for keys in inventory.group_keys]


def _by_block(inventory: Inventory, devices: Sequence[int]) -> dict[str, int]:
    chosen = {name: device for group, device in zip(inventory.groups, devices, strict=True) for name in group}
    return {name: chosen[name] for name in inventory.blocks}
