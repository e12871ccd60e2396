"""A group's optimizer state: the user's own tensors, lying in an extent for each name such as "exp_avg"."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_offload.compat.torch import storage_users, tensor_users
from lightning_offload.runtime import guards
from lightning_offload.runtime.access import Access, Watcher
from lightning_offload.storage.extent import Cell, Extent
from lightning_offload.storage.host import Host, home_of
from lightning_offload.storage.region import Home
from lightning_offload.storage.tensors import has_storage

Key = tuple[int, int]  # The id of an optimizer, and the index of a parameter.


class OptimizerState(Watcher):
    """Only for optimizers that treat each element on its own. Call it under `plain_torch()`."""

    def __init__(
        self, cells: Sequence[Cell], dtype: torch.dtype, host: Host, finish_update: Callable[[], None]
    ) -> None:
        self._cells, self._dtype, self._host, self._finish_update = cells, dtype, host, finish_update
        self._home: Home = "cpu"
        self.extents: dict[str, Extent] = {}
        self._known: dict[Key, dict[str, Tensor]] = {}
        self._outside: set[tuple[Key, str]] = set()  # Tensors that could not be moved into their extents.
        self._unchecked: set[Key] = set()
        self._is_guarded = self._escaped = self._exclusive = False

    def place(self, home: Home) -> None:
        self._home = home
        for extent in self.extents.values():
            extent.move(home)

    def extent(self, name: str) -> Extent:
        if name not in self.extents:
            self.extents[name] = Extent(self._host, self._cells, self._dtype, self._home)
        return self.extents[name]

    def adopt(self, key: Key, state: dict[str, Any]) -> dict[str, Extent | Tensor] | None:
        """Take a parameter's state as it is now. Return where each array lies, and the counters.

        Return None if the state can't be cut into pieces with the weights.
        """
        known, values = self._known.get(key), {name: value for name, value in state.items() if value is not None}
        same = known is not None and list(map(id, known.values())) == list(map(id, values.values()))
        if not same or key in self._unchecked:
            del known
            self.forget(key)
            if not all(self._is_regular(key[1], value) for value in values.values()):
                return None
            self._take(key, values)
        return {
            name: value.detach() if not value.dim() or (key, name) in self._outside else self.extents[name]
            for name, value in values.items()
        }

    def has_room_for(self, index: int) -> bool:
        """Tell whether state that a first step makes can go straight into the extents."""
        return all(extent.is_free(index) for extent in self.extents.values())

    def _is_regular(self, index: int, value: Any) -> bool:
        if not isinstance(value, Tensor) or guards.class_of(value) is not Tensor or not has_storage(value):
            return False
        if guards.owner_of(value) is not None:  # It is another parameter's state too.
            return False
        return value.is_cpu if not value.dim() else value.dtype == self._dtype and self._cells[index].fits(value)

    def _take(self, key: Key, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            if value.dim() and not self.extent(name).attach(key[1], value):
                self._outside.add((key, name))
                if home_of(value) != self._home == "disk":
                    self._host.move(value, "disk")
            if self._is_guarded:
                guards.guard(value, self)
        self._known[key], self._exclusive = values, False

    def forget(self, key: Key) -> None:
        for name, value in self._known.pop(key, {}).items():
            guards.unguard(value)
            self._outside.discard((key, name))
        self._unchecked.discard(key)

    def keep_only(self, optimizers: set[int]) -> None:
        for key in [key for key in self._known if key[0] not in optimizers]:
            self.forget(key)
        self.extents = {name: extent for name, extent in self.extents.items() if not extent.is_empty()}

    def is_exclusive(self) -> bool:
        tensors = [value for values in self._known.values() for value in values.values()]
        if not self._exclusive and self._is_guarded and not self._outside:
            # The step that asks holds one more tensor on each counter.
            self._exclusive = all(
                storage_users(each.untyped_storage()) <= 1 + (not each.dim()) and not tensor_users(each)
                for each in tensors
            )
        return self._exclusive and not self._escaped

    def set_guards(self, on: bool) -> None:
        self._is_guarded = on
        self._changed()
        for values in self._known.values():
            for value in values.values():
                if on:
                    guards.guard(value, self)
                else:
                    guards.unguard(value)

    def _changed(self) -> None:
        self._exclusive, self._unchecked = False, set(self._known)

    def before(self, tensor: Tensor, access: Access) -> None:
        self._finish_update()
        if access is not Access.READ:
            self._changed()

    def handed_out(self, tensor: Tensor, address: bool) -> None:
        self._escaped = True

    def give_up(self, tensor: Tensor) -> None:
        self._escaped = True
        self.set_guards(False)

    def close(self) -> None:
        self.keep_only(set())
        self.extents = {}
