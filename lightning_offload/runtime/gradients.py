"""A group's gradients on their way from backward to the step, and what the user sees of them.

While a gradient is held (see Note [Held gradients]), `.grad` is a guarded tensor that is given the real values on its
first use. Setting `.grad` to None lets it die, which is how the engine learns that the gradient was dropped. As soon as
one real gradient exists in a group, or a hook wants one, autograd accumulates by itself.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lightning_offload.compat.torch import accumulated_hooks, internal, plain_torch
from lightning_offload.runtime import guards
from lightning_offload.runtime.access import Access, Watcher
from lightning_offload.runtime.accumulators import Accumulators
from lightning_offload.runtime.arrivals import Arrivals
from lightning_offload.runtime.device import Device
from lightning_offload.runtime.gradient_sender import GradientSender
from lightning_offload.runtime.gradient_store import Gradient, GradientStore, Held, expand
from lightning_offload.storage.extent import Cell, Extent
from lightning_offload.storage.region import Home
from lightning_offload.storage.tensors import has_storage, is_aliased


class GradientState(Enum):
    """What `.grad` is."""

    NONE = 1
    HELD = 2
    REAL = 3


class Gradients(Watcher):
    """Unless noted, call it under `plain_torch()`."""

    def __init__(
        self, params: Sequence[Tensor], cells: Sequence[Cell], device: Device, finish_update: Callable[[], None]
    ) -> None:
        self._params, self._cells, self._device, self._finish_update = params, cells, device, finish_update
        self._dtype = params[0].dtype
        self.store = GradientStore(cells, self._dtype, device)
        # What has come from some uses of a weight. `.grad` shows none of it until all are in, as in autograd.
        self._partial = GradientStore(cells, self._dtype, device)
        self._incomplete: set[int] = set()
        self._complete: set[int] = set()  # Shown, and not yet merged into `store`.
        self._any_dropped = False
        self._shown: dict[int, weakref.ref[Tensor]] = {}
        self.arrivals = Arrivals(params, cells, device, self)
        self.accumulators = Accumulators(params, self.arrivals.before_accumulating, self._after_accumulating)
        self.sender = GradientSender(cells, self._dtype, device)
        self.trains = self.planned_compact = self.is_forked = False

    def place(self, home: Home, trains: bool, compact: bool) -> None:
        self.settle()
        self.trains = trains
        for store in (self.store, self._partial):
            store.place(home, compact)
        self.planned_compact = compact
        for index in range(len(self._params)):
            self.examine(index, True)
            if self.state(index) is GradientState.REAL:
                self._send_home(index)

    @property
    def is_wider_than_planned(self) -> bool:
        return self.trains and self.planned_compact and not self.store.compact

    @property
    def batch_bytes(self) -> int:
        """The size of the buffer in which gradients are gathered."""
        gathers = self.trains and len(self._cells) > 1
        return gathers * self._cells[-1].stop * (2 if self.planned_compact else self._dtype.itemsize)

    @property
    def largest_bytes(self) -> int:
        largest = max(cell.stop - cell.start for cell in self._cells)
        return self.trains * largest * (2 if self.planned_compact else self._dtype.itemsize)

    def examine(self, index: int, is_regular: bool) -> None:
        """Follow a parameter whose `.data` may have been set."""
        wanted, accumulators = self.trains and is_regular, self.accumulators
        if index in accumulators and (not wanted or accumulators.is_replaced(index)):
            self.reveal()
            accumulators.unhook(index)
        if wanted and index not in accumulators and self._params[index].requires_grad:
            accumulators.hook(index)

    def is_hooked(self, index: int) -> bool:
        return index in self.accumulators

    def state(self, index: int) -> GradientState:
        """Catch up with what the user has assigned to `.grad`, and tell what is there."""
        grad = self._params[index].grad
        if (reference := self._shown.get(index)) is not None:
            if grad is not None and reference() is grad:
                return GradientState.HELD
            if reference() is None:
                self._drop(index)
            else:  # The user has kept the tensor, and it must keep its values.
                self.reveal()
        return GradientState.NONE if grad is None else GradientState.REAL

    def _drop(self, index: int) -> None:
        self.sender.send()
        del self._shown[index]
        self.store.held.pop(index, None)
        if index in self._complete:
            self._complete.remove(index)
            del self._partial.held[index]

    # Arrival

    def may_hold(self, index: int) -> bool:
        """Tell whether a gradient that arrives now can be held. Call it under the device's lock."""
        return self.may_show(index) and self.state(index) is not GradientState.REAL and self._has_no_real()

    def _has_no_real(self) -> bool:
        # Real gradients lie in the extent, where nothing may be written behind the user's back.
        if self._any_dropped:
            self._any_dropped = False
            for index in list(self._shown):
                self.state(index)
        extent = self.store.extent
        return (
            bool(self._shown) or extent is None or extent.is_empty() or all(each.grad is None for each in self._params)
        )

    def _after_accumulating(self, index: int, param: Tensor) -> None:
        if not self.is_forked and self.store.home == "disk":
            with plain_torch(), self._device.lock:
                if self.state(index) is GradientState.REAL:
                    self._send_home(index)

    def _send_home(self, index: int) -> None:
        """Move a real gradient that autograd or the user has made in RAM to the disk, if that is its home."""
        grad, store = self._params[index].grad, self.store
        assert grad is not None
        # An alias may be a bare address, as DLPack's is.
        if store.home == "disk" and has_storage(grad) and not (grad.requires_grad or store.held or is_aliased(grad)):
            self._finish_update()
            store.widen().attach(index, grad)
            self._device.host.evict(grad)

    def take(self, index: int, out: Tensor) -> bool:
        """Move a gradient that is held out to `out`, and tell whether there was one."""
        with self._device.lock:
            if self.state(index) is not GradientState.HELD:
                return False
            self.settle()
            target = out if self._cells[index].fits(out) else self._empty(index)
            self.store.read(index, target)
            out.copy_(target)
            self._params[index].grad = None
            return True

    def give(self, index: int, grad: Tensor) -> bool:
        """Add a complete gradient, unless the caller has to add it to a real one."""
        with self._device.lock:
            may_hold = has_storage(grad) and self.may_hold(index)
        if may_hold:
            self.receive(index, grad, complete=True)
        else:
            self.reveal()
        return may_hold

    def adopt(self, extent: Extent, held: dict[int, Held]) -> bool:
        """Show the gradients in an extent that must not be written, unless the caller has to add them to others."""
        with self._device.lock:
            self.settle()
            if not self.is_empty or not all(map(self.may_show, held)):
                return False
            self.store.adopt(extent, held)
            for index in held:
                self._show(index)
        return True

    @property
    def is_empty(self) -> bool:
        return not self._shown and all(param.grad is None for param in self._params)

    def may_show(self, index: int) -> bool:
        """Tell whether a guarded tensor may stand for the gradient: no hook of the user's would be given it."""
        param = self._params[index]
        return (
            index in self.accumulators and param.requires_grad and len(accumulated_hooks(param)) <= 1 and guards.work()
        )

    def receive(self, index: int, grad: Gradient, complete: bool) -> None:
        self._finish_update()  # It reads the last step's gradients.
        with self._device.lock:
            if index in self._complete:
                self.settle()
            if not complete:
                is_unused = not self.store.held and self.sender.is_empty and self._has_no_real()
                if self._partial.extent is None and is_unused:
                    self._swap_stores()  # One extent then serves both.
                self._incomplete.add(index)
            is_part = index in self._incomplete
            self.sender.add(self._partial if is_part else self.store, index, grad, may_sum=not is_part)
            if complete:
                self.show_parts(index)
                self._show(index)

    def _swap_stores(self) -> None:
        self.store, self._partial = self._partial, self.store

    def show_parts(self, index: int) -> None:
        """Let `.grad` show the sum of a weight's parts, now that all are in."""
        if index in self._incomplete:
            if self.state(index) is GradientState.REAL:
                self.add_to_real(index, self.take_parts(index))
            else:
                self._incomplete.remove(index)
                self._complete.add(index)
                self._show(index)

    def has_parts(self, index: int) -> bool:
        return index in self._incomplete

    def take_parts(self, index: int) -> Tensor:
        self._incomplete.remove(index)
        self.sender.send()
        part = self._empty(index)
        self._partial.read(index, part)
        del self._partial.held[index]
        return part

    def _empty(self, index: int) -> Tensor:
        return torch.empty_strided(
            self._cells[index].shape, self._cells[index].strides, dtype=self._dtype, device="cpu"
        )

    def add_to_real(self, index: int, grad: Tensor) -> None:
        param = self._params[index]
        if param.grad is None:
            param.grad = self._empty(index).copy_(grad)
        elif param.grad.is_sparse:
            param.grad = grad + param.grad
        else:
            param.grad.add_(grad)
        self._after_accumulating(index, param)

    def _show(self, index: int) -> None:
        if index not in self._shown:
            grad = self._params[index].grad = _nans(self._dtype, self._cells[index].shape).data
            guards.guard(grad, self)
            self._shown[index] = weakref.ref(grad, partial(self._on_drop, id(grad)))
            self._device.host.meter.shortcuts["held_gradient"] += 1

    def _on_drop(self, identity: int, _: object) -> None:
        guards.forget(identity)
        self._any_dropped = True

    # Use

    def settle(self) -> None:
        """Send what is being gathered, and bring every gradient that `.grad` shows into `store`."""
        with self._device.lock:
            self.sender.send()
            for index in list(self._shown):
                self.state(index)
            self._merge()

    def _merge(self) -> None:
        if not self._complete:
            return
        if not self.store.held and self._complete == self._partial.held.keys():
            self._swap_stores()
        else:
            self._partial.wait()
            assert self._partial.extent is not None
            for index in sorted(self._complete):
                cell = self._cells[index]
                with self._device.host.reading(self._partial.extent.flat[cell.start : cell.stop]) as values:
                    self.store.add(values, cell.start, {index: self._partial.held.pop(index).norm}, is_buffer=False)
        self._complete = set()

    def end_backward(self) -> None:
        """Send the rest. After a backward that failed, drop the sums that are not finished, as autograd does."""
        with self._device.lock:
            self.arrivals.end_backward()
            self.sender.end_backward()
            while self._incomplete:
                self._partial.held.pop(self._incomplete.pop(), None)

    def wait(self) -> None:
        with self._device.lock:
            self.settle()
            self.store.wait()
            self._partial.wait()

    def reveal(self) -> None:
        """Give every `.grad` in the group its values. Call it from anywhere."""
        if not self._shown:
            return None
        if self.is_forked:
            return self._reveal_in_child()
        self._finish_update()
        with self._device.lock, plain_torch():
            self.sender.send()
            for index in [index for index, reference in self._shown.items() if reference() is None]:
                self._drop(index)
            self._merge()
            if self._shown:
                extent = self.store.widen()
                self._fill((index, extent.tensor(index)) for index in list(self._shown))
                self.store.held.clear()
        return None

    def _reveal_in_child(self) -> None:
        assert self.store.extent is not None
        with plain_torch():
            values = {index: self._cells[index].within(self.store.extent.flat) for index in self._shown}
            self._fill(
                (index, expand(each, self.store.held[index].edits, torch.empty_like(each, dtype=self._dtype)))
                for index, each in values.items()
            )

    def _fill(self, values: Iterable[tuple[int, Tensor]]) -> None:
        for index, tensor in values:
            if (grad := self._shown.pop(index)()) is not None:
                guards.unguard(grad)
                grad.data = tensor

    def before(self, tensor: Tensor, access: Access) -> None:
        self.reveal()

    def close(self) -> None:
        """Let go of the parameters, without the gradients that are still held."""
        self.trains = False
        self.sender.drop()
        self.accumulators.close()
        with internal():
            for index, reference in self._shown.items():
                if (grad := reference()) is not None:
                    guards.unguard(grad)
                    if self._params[index].grad is grad:
                        self._params[index].grad = None
        self._shown, self.store.extent, self._partial.extent = {}, None, None

    def extents(self) -> list[Any]:
        return [store.extent for store in (self.store, self._partial) if store.extent is not None]


@cache
def _nans(dtype: torch.dtype, shape: torch.Size) -> Tensor:
    """What a held gradient lies on. It is never read. If it were, it would be noticed."""
    return torch.full((), torch.nan, dtype=dtype, device="cpu").expand(shape)
