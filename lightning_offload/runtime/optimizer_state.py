"""A group's optimizer state: the user's own tensors, lying in extents.

That of an elementwise optimizer has an extent for each name such as "exp_avg", with the cells of the weights. Any other
may have whatever shapes and dtypes, so each of its tensors has an extent to itself.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import is_
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from lightning_offload.compat.torch import is_wrapper, plain_torch, storage_users, tensor_users
from lightning_offload.planning.optimizers import Traits
from lightning_offload.runtime import guards
from lightning_offload.runtime.access import Access, Watcher
from lightning_offload.storage.disk import Job
from lightning_offload.storage.extent import Cell, Extent, lay_out
from lightning_offload.storage.host import Host, home_of
from lightning_offload.storage.region import Home, Region, region_at
from lightning_offload.storage.tensors import CPU, has_storage, is_dense

Key = tuple[int, int]  # The id of an optimizer, and the index of a parameter.
# Where elements lie: in an extent, or in a tensor that couldn't be moved there. One without dimensions is a counter.
Source = Extent | Tensor


class OwnExtent(Extent):
    """Has one tensor."""


class Wrapped(NamedTuple):
    """A tensor subclass, such as a quantized moment: where its inner tensors lie, and how to make one around others."""

    inner: Mapping[str, "Source | Constant"]
    wrap: Callable[..., Tensor]  # Takes the inner tensors, and the `length` of a flat part if they are one.


class Constant(NamedTuple):
    """A Python value, or a tensor that no step writes to. It has no home and no guard."""

    value: Any


Entry = Source | Wrapped | Constant


def sources_of(entries: Iterable[Entry]) -> list[Source]:
    nested = [each.inner.values() if isinstance(each, Wrapped) else [each] for each in entries]
    return [source for sources in nested for source in sources if not isinstance(source, Constant)]


def is_counter(source: Source) -> TypeGuard[Tensor]:
    return not isinstance(source, Extent) and not source.dim()


def _unwrap(tensor: Any) -> tuple[dict[str, Tensor], Callable[..., Tensor]]:
    names, context = tensor.__tensor_flatten__()
    wrap = partial(_wrap, type(tensor), context, tensor.shape, tensor.stride())
    return {name: getattr(tensor, name) for name in names}, wrap


def _wrap(cls: Any, context: Any, shape: Any, strides: Any, inner: dict[str, Tensor], length: int = 0) -> Tensor:
    if length:
        context = [(length,) if isinstance(each, tuple) and each == shape else each for each in context]
        shape, strides = (length,), (1,)
    return cls.__tensor_unflatten__(inner, context, shape, strides)


class OptimizerState(Watcher):
    """Only for optimizers that are streamed. Call it under `plain_torch()`."""

    def __init__(
        self, cells: Sequence[Cell], dtype: torch.dtype, host: Host, before_use: Callable[[Access], None]
    ) -> None:
        self._cells, self._dtype, self._host, self._before_use = cells, dtype, host, before_use
        self._home: Home = "cpu"
        self.extents: dict[str | tuple[Key, str], Extent] = {}
        self._known: dict[Key, dict[str, Tensor]] = {}  # Of a subclass, the inner tensors: each use of it meets those.
        self._outside: set[tuple[Key, str]] = set()  # Tensors that could not be moved into their extents.
        self._unchecked: set[Key] = set()
        self._entries: dict[Key, dict[str, Entry]] = {}  # What `adopt` has found, until a guard hears of a write.
        self._is_guarded = self._escaped = self._exclusive = False

    @property
    def shared(self) -> list[Extent]:
        return [extent for extent in self.extents.values() if not isinstance(extent, OwnExtent)]

    def place(self, home: Home) -> None:
        self._home = home
        for extent in self.extents.values():
            extent.move(home)

    def extent(self, name: str, region: Region | None = None) -> Extent:
        if name not in self.extents:
            self.extents[name] = Extent(self._host, self._cells, self._dtype, self._home, region)
        return self.extents[name]

    def copy_home(self, value: Tensor) -> Tensor:
        """Return a copy of state that a step has just made, which `adopt` needn't move. Any thread may call it."""
        if is_wrapper(value):
            inner, wrap = _unwrap(value)
            return wrap({name: self.copy_home(each) for name, each in inner.items()})
        if not (_is_dense_array(value) and value.dim()):
            return value.to(CPU, copy=True)
        return self._host.copy(OwnExtent(self._host, lay_out([value]), value.dtype, self._home).tensor(0), value)

    def materialize(self, like: Any) -> Any:
        """Return state with zeros, which `adopt` needn't move, in place of what lies on the meta device."""
        if not isinstance(like, Tensor) or not like.is_meta:
            return like
        if is_wrapper(like):
            inner, wrap = _unwrap(like)
            return wrap({name: self.materialize(each) for name, each in inner.items()})
        extent, writes = OwnExtent(self._host, lay_out([like]), like.dtype, self._home), list[Job]()
        for _, piece in self._host.pieces(extent.region, like.dtype, 0, like.numel(), read=False, writes=writes):
            piece.zero_()
        self._host.wait(writes)
        return extent.tensor(0)

    def adopt(self, key: Key, state: dict[str, Any], traits: Traits) -> dict[str, Entry] | None:
        """Take a parameter's state as it is now, and return where each entry lies, or None if it can't be streamed."""
        if key in self._entries and _is_same(self._known[key], state):
            return self._entries[key]
        self._entries.pop(key, None)
        values: dict[str, Any] = {}
        entries: dict[str, Any] = {}
        for name, value in state.items():
            if isinstance(value, bool | int | float | str):
                entries[name] = Constant(value)
            elif name in traits.constants:
                state[name] = value.to(CPU)
                entries[name] = Constant(state[name])
            elif not traits.elementwise and isinstance(value, Tensor) and value.is_cpu and is_wrapper(value):
                inner, wrap = _unwrap(value)
                tables = {each: Constant(inner[each]) for each in inner if each in traits.constants}
                entries[name] = Wrapped({**inner, **tables}, wrap)
                values |= {f"{name}.{each}": inner[each] for each in inner if each not in tables}
            elif value is not None:
                entries[name] = values[name] = value
        if key not in self._known or not _is_same(self._known[key], values) or key in self._unchecked:
            self.forget(key)
            if not all(self._is_regular(key[1], value, traits.elementwise) for value in values.values()):
                return None
            self._take(key, values, traits.elementwise)

        def source(name: str) -> Source:
            if not values[name].dim() or (key, name) in self._outside:
                return values[name].detach()
            return self.extents[name if traits.elementwise else (key, name)]

        for name, entry in entries.items():
            if isinstance(entry, Wrapped):
                found = {each: source(f"{name}.{each}") for each in entry.inner if f"{name}.{each}" in values}
                entries[name] = entry._replace(inner={**entry.inner, **found})
            elif not isinstance(entry, Constant):
                entries[name] = source(name)
        if self._is_guarded and not self._outside and _is_same(values, state):
            self._entries[key] = entries
        return entries

    def has_room_for(self, index: int) -> bool:
        """Tell whether state that an elementwise optimizer's first step makes can go straight into the extents."""
        return all(extent.is_free(index) for extent in self.shared)

    def _is_regular(self, index: int, value: Any, elementwise: bool) -> bool:
        if not isinstance(value, Tensor) or guards.class_of(value) is not Tensor or not _is_dense_array(value):
            return False
        if guards.owner_of(value) is not None:  # It is another parameter's state too.
            return False
        return not (elementwise and value.dim()) or (value.dtype == self._dtype and self._cells[index].fits(value))

    def _take(self, key: Key, values: dict[str, Tensor], elementwise: bool) -> None:
        for name, value in values.items():
            if value.dim() and not self._attach(key, name, value, elementwise):
                self._outside.add((key, name))
                if home_of(value) != self._home == "disk":
                    self._host.move(value, "disk")
            if not value.is_cpu:  # It was loaded inside the block, where the weight is on its device.
                value.data = value.to(CPU)
            if self._is_guarded:
                guards.guard(value, self)
        self._known[key], self._exclusive = values, False

    def _attach(self, key: Key, name: str, value: Tensor, elementwise: bool) -> bool:
        if elementwise:
            return self.extent(name).attach(key[1], value)
        cells = lay_out([value])
        extent = OwnExtent.around(self._host, cells, [value]) or OwnExtent(self._host, cells, value.dtype, self._home)
        if not extent.attach(0, value):
            return False
        extent.move(self._home)
        self.extents[key, name] = extent
        return True

    def forget(self, key: Key) -> None:
        for extent in self.shared if key in self._known else ():
            extent.region.doubt()
        for name, value in self._known.pop(key, {}).items():
            guards.unguard(value)
            self._outside.discard((key, name))
            self.extents.pop((key, name), None)
        self._unchecked.discard(key)
        self._entries.pop(key, None)

    def keep_only(self, optimizers: set[int]) -> None:
        for key in [key for key in self._known if key[0] not in optimizers]:
            self.forget(key)
        self.extents = {name: extent for name, extent in self.extents.items() if not extent.is_empty()}

    def is_exclusive(self) -> bool:
        if not self._exclusive and self._is_guarded and not self._outside:
            tensors = [value for values in self._known.values() for value in values.values()]
            # `adopt` has made one more tensor on each counter.
            self._exclusive = all(
                storage_users(each.untyped_storage()) <= 1 + (not each.dim()) and not tensor_users(each)
                for each in tensors
            )
        return self._exclusive and not self._escaped

    def has_no_strays(self) -> bool:
        """Tell whether each tensor in the extents is known. One that has left the state has no guard."""
        known = sum(bool(value.dim()) for values in self._known.values() for value in values.values())
        return known == sum(extent.count_tensors() for extent in self.extents.values())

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
        self._exclusive, self._unchecked, self._entries = False, set(self._known), {}

    def before(self, tensor: Tensor, access: Access) -> None:
        self._before_use(access)
        if access is not Access.READ:
            self._changed()

    def before_write(self, tensor: Tensor) -> None:
        with plain_torch():
            for extent in self.shared:
                if extent.is_shared and extent.region is region_at(tensor.data_ptr()):
                    extent.unshare()

    def handed_out(self, tensor: Tensor, address: bool) -> None:
        self._escaped = True

    def give_up(self, tensor: Tensor) -> None:
        self._before_use(Access.WRITE)
        self._escaped = True
        self.set_guards(False)

    def close(self) -> None:
        self.keep_only(set())
        self.extents = {}


def _is_same(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return list(first) == list(second) and all(map(is_, first.values(), second.values()))


def _is_dense_array(tensor: Tensor) -> bool:
    return has_storage(tensor) and tensor.numel() > 0 and is_dense(tensor)
