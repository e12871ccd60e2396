"""The user's choices, checked as early as they can be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

from lightning_offload.planning.sizes import Place, parse_device_map, parse_max_memory

Policy = Literal["auto", "keep", "offload", "recompute"]


@dataclass(frozen=True)
class Settings:
    device_map: str | dict[str, Place]
    max_memory: dict[Place, int]
    offload_folder: Path | None
    no_split_module_classes: Sequence[str | type] | None
    activations: Policy
    state_on_disk: bool = False

    @classmethod
    def parse(
        cls,
        device_map: object,
        max_memory: Mapping[Any, Any] | None,
        offload_folder: str | Path | None,
        no_split_module_classes: Sequence[str | type] | None,
        activations: str,
    ) -> "Settings":
        policy: Any = str(activations).strip().lower()
        if policy not in get_args(Policy):
            choices = ", ".join(map(repr, get_args(Policy)))
            raise ValueError(f"activations is {activations!r}. Choose one of {choices}.")
        if "://" in str(offload_folder):
            raise ValueError(f"offload_folder is {offload_folder!r}, a URL. Give a folder on a local disk.")
        folder = None if offload_folder is None else Path(offload_folder).expanduser().absolute()
        return cls(parse_device_map(device_map), parse_max_memory(max_memory), folder, no_split_module_classes, policy)

    def for_replica(self, own: Sequence[int], first: Sequence[int]) -> "Settings":
        """Translate device numbers, which name the `first` replica's devices or count from 0, to this replica's."""
        mapped = self.device_map.values() if isinstance(self.device_map, dict) else ()
        numbers = {place for place in (*self.max_memory, *mapped) if isinstance(place, int)}
        if not own:
            return replace(self, max_memory={k: size for k, size in self.max_memory.items() if k not in numbers})
        names = first if numbers <= set(first) else range(len(own))
        if not numbers <= set(names):
            raise ValueError(
                f"max_memory and device_map name the devices {sorted(numbers)}, but a replica runs on {list(first)}."
                " Pass Trainer(devices=...) for all of them, or leave the others out."
            )
        actual: dict[Place, Place] = dict(zip(names, own, strict=True))
        budgets = {actual.get(place, place): size for place, size in self.max_memory.items()}
        if isinstance(self.device_map, str):
            return replace(self, max_memory=budgets)
        places = {name: actual.get(place, place) for name, place in self.device_map.items()}
        return replace(self, max_memory=budgets, device_map=places)
