"""The one owner of a block's offloaded parameters: their weights, gradients and optimizer state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any, Protocol
from weakref import WeakSet

from torch import Tensor, UntypedStorage

from lightning_offload.compat.torch import internal, plain_torch, storage_users, tensor_users
from lightning_offload.planning.result import Copies, Homes
from lightning_offload.planning.sizes import Place
from lightning_offload.runtime import guards
from lightning_offload.runtime.access import Access, Guarded, Watcher
from lightning_offload.runtime.device import Device
from lightning_offload.runtime.gradients import Gradients
from lightning_offload.runtime.kept import KeptCopies
from lightning_offload.runtime.optimizer_state import OptimizerState
from lightning_offload.runtime.shared_extents import SharedExtents
from lightning_offload.runtime.weights import Weights
from lightning_offload.storage.extent import lay_out
from lightning_offload.storage.tensors import place_of


class Sharing(Enum):
    """Who can reach a group's weights. Each shortcut on them asks `is_exclusive`."""

    EXCLUSIVE = 1  # Only through their guards.
    UNKNOWN = 2  # They were written to or handed out, and their aliases have to be counted again.


class Dependent(Protocol):
    """Something that was saved for backward as "the weight, when you need it"."""

    def before_change(self, access: Access) -> None: ...


class Router(Protocol):
    """Decides which calls run on a copy of a weight: see `runtime/router.py`."""

    def redirect(self, name: str, func: Any, args: Any, kwargs: Any, guarded: Guarded) -> Any: ...
    def lend(self, slot: "Slot") -> bool: ...
    def withdraw(self, slot: "Slot") -> None: ...
    def end_earlier_loan(self) -> None: ...
    def is_running(self, group: "ParamGroup") -> bool: ...
    def watch_aliases(self, group: "ParamGroup") -> None: ...
    def origin(self, slot: "Slot", dtype: Any) -> Any: ...

    give_up_guards: Callable[[], None]
    in_batch: bool


class Slot(Watcher):
    """One parameter of a group, and the owner of its guard."""

    def __init__(self, group: "ParamGroup", index: int, param: Tensor) -> None:
        self.group, self.index, self.param, self.cell = group, index, param, group.cells[index]
        self.dependents: WeakSet[Dependent] = WeakSet()
        self.kept = KeptCopies()
        self.is_regular = True  # Whether it still has the shape, strides and dtype of its cell.
        self.gave_address = False
        self.is_cast_by_us, self.cast_pass = False, -1  # In its last pass under autocast, and that pass's number.

    def before(self, tensor: Tensor, access: Access) -> None:
        group = self.group
        group.before_use(access)
        group.router.withdraw(self)
        if access is Access.READ:
            self.synchronize_kept()
        else:
            self.before_change(access)
            group.weights.drop()
            group.sharing = Sharing.UNKNOWN

    def before_write(self, tensor: Tensor) -> None:
        self.group.shared.unshare_weights()

    def keep_up_to_date(self, copy: UntypedStorage) -> None:
        self.kept.add(copy, self.param, self.cell, self.group.is_exclusive())

    def synchronize_kept(self) -> None:
        if self.kept.storages:
            with plain_torch():
                self.group.weights.drop()
                self.kept.synchronize(self.param, self.cell, self._before_write_from_kept)

    def _before_write_from_kept(self) -> None:
        self._tell_dependents(Access.WRITE)
        self.before_write(self.param)

    def before_change(self, access: Access) -> None:
        self.synchronize_kept()
        self._tell_dependents(access)

    def _tell_dependents(self, access: Access) -> None:
        for dependent in list(self.dependents) if self.dependents else ():
            dependent.before_change(access)

    def after_write(self, tensor: Tensor) -> None:
        with plain_torch():
            was_attached = self.group.weights.is_attached(self.index)
            self.examine()
            if was_attached and not self.group.weights.is_attached(self.index):
                self.kept.storages.clear()  # As views do, they stay with the memory that the weight has left.
            self.synchronize_kept()
            if self.group.homes.weight == "disk":  # Code that replaces every weight would otherwise fill RAM.
                self.group.weights.attach(self.index)

    def examine(self) -> None:
        param, group = self.param, self.group
        self.is_regular = param.is_cpu and param.dtype == group.dtype and self.cell.fits(param)
        group.weights.examine(self.index)
        group.gradients.examine(self.index, self.is_regular)

    def handed_out(self, tensor: Tensor, address: bool) -> None:
        self.gave_address |= address
        # An alias that outlives its own block's forward is counted. What others do with theirs can't be known.
        if address or not self.group.router.is_running(self.group):
            self.group.escaped = True

    def redirect(self, name: str, func: Any, args: Any, kwargs: Any, guarded: Guarded) -> Any:
        return self.group.router.redirect(name, func, args, kwargs, guarded)

    def unknown_use(self, tensor: Tensor) -> None:
        if not self.group.router.lend(self):
            super().unknown_use(tensor)

    def give_up(self, tensor: Tensor) -> None:
        self.group.router.give_up_guards()


class ParamGroup:
    """Parameters of one dtype that are used by the same blocks and have the same homes, laid out side by side.

    Call it under `plain_torch()`, but for `finish_update` and `is_exclusive`.
    """

    def __init__(self, params: Sequence[Tensor], homes: Homes, device: Device, router: Router) -> None:
        self.params, self.homes, self.device, self.router = list(params), homes, device, router
        self.dtype, self.cells = params[0].dtype, lay_out(params)
        self.slots = [Slot(self, index, param) for index, param in enumerate(params)]
        self.sharing = Sharing.UNKNOWN
        self.escaped = False  # Whether anybody may have learnt an address in the group.
        self.is_guarded = False
        self.pending_update: Callable[[], None] | None = None  # Waits for an update that is late.
        self.weights = Weights(self.params, self.cells, device, self.is_exclusive)
        self.gradients = Gradients(self.params, self.cells, device, self.finish_update)
        self.state = OptimizerState(self.cells, self.dtype, device.host, self.before_use)
        self.shared = SharedExtents(self)

    @property
    def nbytes(self) -> int:
        return self.cells[-1].stop * self.dtype.itemsize

    @property
    def is_regular(self) -> bool:
        return self.sharing is Sharing.EXCLUSIVE or all(slot.is_regular for slot in self.slots)

    def place(self, homes: Homes, trains: bool, compact: bool, leave_aliases: bool) -> None:
        """Bring everything to these homes. Between RAM and disk, no tensor changes its address."""
        self.homes = homes
        self.weights.place(homes.weight, trains, leave_aliases)  # type: ignore[arg-type]
        self.gradients.place(homes.grad, trains, compact)  # type: ignore[arg-type]
        self.state.place(homes.state)  # type: ignore[arg-type]
        self.sharing = Sharing.UNKNOWN

    def keep_copies(self, copies: Copies, on_device: bool) -> None:
        """Make the copies that a plan has room for. Without `on_device`, leave that room free for now."""
        if self.device.streams is not None:
            self.weights.set_cached(False)
            self.weights.set_narrow(copies.narrow, copies.narrow_home)
            self.weights.set_cached(on_device and copies.cached)
            self.gradients.sender.set_summing(on_device and copies.summed and self.gradients.trains)

    def release_copies(self) -> None:
        """Free those on the device."""
        if self.device.streams is not None:
            self.weights.set_cached(False)
            self.gradients.sender.set_summing(False)

    def copy_bytes(self) -> Iterator[tuple[Place, int]]:
        if (narrow := self.weights.narrow) and narrow.extent is not None and not narrow.extent.region.is_borrowed:
            yield narrow.extent.region.home, narrow.extent.nbytes
        yield place_of(self.device.device), self.weights.cached_bytes + self.gradients.sender.summing_bytes

    def evict(self, kind: str) -> tuple[int, int]:
        """Send one field of `homes` to the disk. Return the bytes that it took in RAM, and about what it would."""
        self.homes = self.homes._replace(**{kind: "disk"})  # type: ignore[arg-type]
        trains = self.gradients.trains
        extents = {"weight": self.extents()[:1], "grad": self.gradients.extents(), "state": self.state.extents.values()}
        freed = sum(x.nbytes for x in extents[kind] if x.region.home == "cpu" and not x.region.is_borrowed)
        self.weights.release()
        self.place(self.homes, trains, self.gradients.planned_compact, leave_aliases=False)
        return freed, trains * self.nbytes * {"weight": 0, "grad": 1, "state": 2}[kind]

    def set_guards(self, on: bool) -> None:
        self.is_guarded, self.sharing = on, Sharing.UNKNOWN
        self.shared.doubt()
        self.weights.make_stale()
        self.escaped |= not on
        for slot in self.slots:
            if on:
                guards.guard(slot.param, slot)
            else:
                guards.unguard(slot.param)
        self.state.set_guards(on)

    def before_any_use(self, access: Access) -> None:
        for slot in self.slots:
            slot.before(slot.param, access)

    @contextmanager
    def unguarded(self, access: Access) -> Iterator[None]:
        """Surround code that needs the parameters' own classes, and is known to keep no address."""
        self.before_any_use(access)
        if access is not Access.READ and self.gradients.trains:
            self.shared.unshare_weights()
        guarded, escaped = self.is_guarded, self.escaped
        self.set_guards(False)
        try:
            yield
        finally:
            self.set_guards(guarded)
            self.escaped = escaped
            self.synchronize_kept()

    def synchronize_kept(self) -> None:
        for slot in self.slots:
            slot.synchronize_kept()

    def finish_update(self) -> None:
        if (finish := self.pending_update) is not None:
            finish()

    def before_use(self, access: Access) -> None:
        """Prepare for the user's access to a weight or its state."""
        self.finish_update()
        self.shared.touch(access)

    def refresh(self) -> None:
        """Between batches: take back the weights that the user has replaced."""
        if self.sharing is Sharing.UNKNOWN and self.pending_update is None:
            for slot in self.slots:
                slot.examine()
                self.weights.attach(slot.index)
            self.shared.unshare_written()

    def is_exclusive(self) -> bool:
        """Tell whether nobody can read or write the weights without meeting a guard."""
        if self.sharing is Sharing.UNKNOWN and self.is_guarded:
            with internal():
                if all(slot.is_regular and self._is_unshared(slot) for slot in self.slots):
                    self.sharing = Sharing.EXCLUSIVE
                    self.shared.look_for_written_weights()
        return self.sharing is Sharing.EXCLUSIVE

    def _is_unshared(self, slot: Slot) -> bool:
        param = slot.param
        return not slot.gave_address and storage_users(param.untyped_storage()) == 1 and not param.is_shared()

    def may_be_late(self) -> bool:
        """Tell whether an update may run on after the step has returned.

        It may if the engine made all of this memory, and no way to it but the guards exists or was ever handed out.
        """
        # C++ may hold a parameter itself, as TorchScript does. So does autograd's node, which never reads it.
        hooked = self.gradients.accumulators
        return (
            not self.escaped
            and self.is_exclusive()
            and self.weights.are_attached
            and not any(slot.kept.storages for slot in self.slots)
            and self.state.is_exclusive()
            and all(tensor_users(each) <= (index in hooked) for index, each in enumerate(self.params))
        )

    def extents(self) -> list[Any]:
        return [*filter(None, [self.weights.extent]), *self.state.extents.values()]

    def close(self) -> None:
        """Leave ordinary tensors behind, wherever they lie. This also follows a failure, and then drops gradients."""
        try:
            if self.device.host.failure is None:
                self.before_any_use(Access.REPLACE)
                self.gradients.reveal()
                self.keep_copies(Copies(), on_device=False)
        finally:
            self.pending_update = None
            self.set_guards(False)
            self.gradients.close()
            self.state.close()
