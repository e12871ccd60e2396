"""What stands in autograd's graph for a saved tensor, and gives it back for backward."""

from collections.abc import Callable
from typing import Protocol
from weakref import WeakSet

from torch import Tensor, UntypedStorage

from lightning_offload.compat.torch import plain_torch, storage_users, version
from lightning_offload.runtime import guards
from lightning_offload.runtime.access import Access, Watcher
from lightning_offload.runtime.param_group import Dependent, Slot
from lightning_offload.runtime.stand_ins import Origin
from lightning_offload.storage.tensors import Geometry


class Source(Protocol):
    """Something that can give the bytes of a saved tensor back."""

    def storage(self) -> UntypedStorage: ...


class Saved:
    """A tensor that backward needs. It is held as it is until a source takes over."""

    __slots__ = ("_tensor", "_version", "_geometry", "_source", "keeps", "__weakref__")

    def __init__(self, tensor: Tensor, is_state: bool = False) -> None:
        """A parameter or buffer is held itself, since autograd sees what its `.data` is set to later."""
        self._tensor: Tensor | None = tensor if is_state else tensor.detach()
        self._version = version(tensor)
        self.keeps: object = None

    @classmethod
    def from_source(cls, source: Source, geometry: Geometry) -> "Saved":
        saved = cls.__new__(cls)
        saved._tensor, saved._source, saved._geometry = None, source, geometry
        return saved

    def hand_over(self, source: Source) -> None:
        # One that was overwritten stays, so that backward raises if it does need it.
        if self._tensor is not None and version(self._tensor) == self._version:
            self._source, self._geometry, self._tensor = source, Geometry.of(self._tensor), None

    def in_place(self) -> Tensor | None:
        if self._tensor is None:
            return None
        check_version(self._tensor, self._version)
        if not guards.is_guarded(self._tensor):
            return self._tensor
        with plain_torch():
            return self._tensor.detach()

    def load(self) -> Tensor:
        return self._geometry.over(self._source.storage())


def check_version(tensor: Tensor, expected: int) -> None:
    """Make the check that autograd skips for tensors saved through hooks."""
    if version(tensor) != expected:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation:"
            f" a {tensor.dtype} tensor of shape {tuple(tensor.shape)} is at version {version(tensor)}; expected"
            f" version {expected} instead. Use the out-of-place operation, or change the tensor after backward."
        )


class SavedWeight:
    """A weight, or a copy of it that is dropped and made again. It holds no alias, so its group stays exclusive.

    Autograd sees later writes to a weight that it has saved, or raises. It doesn't see them in a cast, nor in a view
    after `.data` is set, and a replay must never see them. In those cases the guard says when a real copy is due.
    """

    def __init__(self, param: Tensor, origin: Origin | None, keep: Callable[[UntypedStorage], Source]) -> None:
        self.param, self._origin, self._keep = param, origin, keep
        self._storage = param.untyped_storage() if origin is None else None
        self._version, self._kept_before = version(param), Access.REPLACE
        self._kept: Source | None = None

    def keep_before(self, access: Access) -> None:
        """Make a real copy before this kind of access. Where that could pass unheard, make it now."""
        self._kept_before, owner = access, guards.owner_of(self.param)
        if isinstance(owner, Slot) and (access is Access.REPLACE or owner.group.is_exclusive()):
            owner.dependents.add(self)
        elif isinstance(owner, ResidentWatcher) and owner.watch(self.param):
            owner.dependents[self.param].add(self)
        elif access is Access.WRITE:
            self.before_change(access)

    def before_change(self, access: Access) -> None:
        if self._kept is None and access.value >= self._kept_before.value:
            with plain_torch():
                if self._origin is None:
                    assert self._storage is not None
                    copy = self._storage.clone()
                else:
                    device, dtype = self._origin.block.device.device, self._origin.dtype or self.param.dtype
                    copy = Tensor.to(self.param, device, dtype, copy=True).untyped_storage()
                self._kept, self._storage = self._keep(copy), None

    def storage(self) -> UntypedStorage:
        if self._origin is not None:
            self._origin.slot.group.router.end_earlier_loan()
        if self._kept is not None:
            return self._kept.storage()
        check_version(self.param, self._version)
        if self._origin is None:
            assert self._storage is not None
            return self._storage
        return self._origin.storage()


class ResidentWatcher(Watcher):
    """Guards weights that aren't offloaded, from a recorded forward until its backward."""

    def __init__(self) -> None:
        self.dependents: dict[Tensor, WeakSet[Dependent]] = {}

    def offer(self, param: Tensor) -> None:
        if guards.work() and guards.owner_of(param) is None and self.watch(param):
            guards.guard(param, self)
            self.dependents[param] = WeakSet()

    def watch(self, param: Tensor) -> bool:
        return storage_users(param.untyped_storage()) == 1 and not param.is_shared()

    def before(self, tensor: Tensor, access: Access) -> None:
        if access is not Access.READ:
            self.give_up(tensor)

    def give_up(self, tensor: Tensor) -> None:
        for dependent in list(self.dependents.pop(tensor, ())):
            dependent.before_change(Access.REPLACE)
        guards.unguard(tensor)

    def release(self, only_unused: bool) -> None:
        for param in [param for param, users in self.dependents.items() if not (only_unused and users)]:
            self.give_up(param)
