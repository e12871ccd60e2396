"""Explicit device maps: from module names to a place for each tensor, and back."""

import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence

from lightning_offload.planning.sizes import Place


def lineage(name: str) -> Iterator[str]:
    """Yield `name` and the names of the modules above it, ending with the root's ""."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def entry_for(name: str, device_map: Mapping[str, Place]) -> str | None:
    """Return the most specific key of `device_map` that covers `name`."""
    return next((prefix for prefix in lineage(name) if prefix in device_map), None)


def check_names(device_map: Mapping[str, Place], known: Collection[str]) -> None:
    """Raise if a key of `device_map` is not among the `known` names of modules and tensors."""
    for key in device_map:
        if key not in known:
            # A map made for a Hugging Face model lacks the attribute under which a LightningModule holds it.
            close = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known, n=1)
            remedy = f"Did you mean {close[0]!r}?" if close else "Use names from model.named_modules()."
            raise ValueError(f"device_map names {key!r}, but the model has no such module or tensor. {remedy}")


def resolve(device_map: Mapping[str, Place], names: Mapping[str, Sequence[str]]) -> dict[str, Place]:
    """Return the place of each tensor that the map covers. `names` lists all the names of each."""
    places: dict[str, Place] = {}
    for key, aliases in names.items():
        entries = dict.fromkeys(entry for alias in aliases if (entry := entry_for(alias, device_map)) is not None)
        if len(entries) > 1:
            entries.pop("", None)  # A tied tensor follows the name that has an entry of its own.
        if entries:  # Given several places, it takes the fastest.
            places[key] = min((device_map[entry] for entry in entries), key=lambda to: (to == "disk", to == "cpu"))
    return places


def collapse(places: Mapping[str, Place]) -> dict[str, Place]:
    """Return the shortest map without nested keys that gives each tensor name its place."""
    below: dict[str, set[Place]] = {}
    for name, place in places.items():
        for prefix in lineage(name):
            below.setdefault(prefix, set()).add(place)
    return {
        next(prefix for prefix in reversed(list(lineage(name))) if len(below[prefix]) == 1): place
        for name, place in places.items()
    }
