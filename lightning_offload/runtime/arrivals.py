"""Take a group's gradients from autograd, one use of a weight at a time, and tell when each is complete.

Note [Arrivals]
A stand-in's backward can't tell whether its weight has other uses to come. So its gradient waits with the device. After
the last use, autograd runs the parameter's own node next. If another gradient arrives first, this one was only a part.
A part goes home, unless there is room for it to wait: as for an output layer that is tied to the embedding.
A backward inside another, such as a reentrant checkpoint's, completes a gradient without the outer one's parts.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from lightning_offload.compat.torch import backward_id, internal, plain_torch
from lightning_offload.runtime.device import Device
from lightning_offload.runtime.gradient_store import Gradient, Rows, on_host
from lightning_offload.storage.extent import Cell
from lightning_offload.storage.tensors import has_storage

if TYPE_CHECKING:
    from lightning_offload.runtime.gradients import Gradients


class _Arrival(NamedTuple):
    owner: "Arrivals"
    position: int
    grad: Gradient


class Arrivals:
    """Autograd calls it, on the thread that runs backward."""

    def __init__(self, params: Sequence[Tensor], cells: Sequence[Cell], device: Device, gradients: "Gradients") -> None:
        self._params, self._cells, self._device, self._gradients = params, cells, device, gradients
        self._waiting: dict[int, Gradient] = {}  # Parts that are still on the device.
        self._backwards: dict[int, int] = {}  # The id of the backward that each weight's parts have come from.
        self._outer: dict[tuple[int, int], Tensor] = {}  # By that id and the index: parts that are set aside.
        # Set while replicas reduce: it may take a fresh gradient straight from the device.
        self.divert: Callable[[Tensor, Tensor], bool] | None = None

    def offer(self, index: int, grad: Gradient, node: Any) -> bool:
        """Take the gradient from one use of a weight, unless autograd has to."""
        gradients = self._gradients
        if gradients.is_forked:
            return False
        with internal(), self._device.lock:
            if not (gradients.accumulators.is_unwatched(index, node) and gradients.may_show(index)):
                return False
            if not has_storage(grad.values if type(grad) is Rows else grad):  # type: ignore[arg-type]
                return False
            self._follow_backward(index)
            if (earlier := self._device.arrived) is not None:
                with plain_torch():
                    earlier.owner._receive_part(earlier.position, earlier.grad)
            self._device.arrived = _Arrival(self, index, grad)
        return True

    def before_accumulating(self, index: int, grads: tuple[Tensor | None]) -> tuple[None] | None:
        """Every use of the weight is through. Autograd has the sum of those that weren't taken."""
        (grad,), gradients = grads, self._gradients
        builds_graph = torch.is_grad_enabled()
        with plain_torch():
            if gradients.is_forked:
                gradients.reveal()
                return None
            with self._device.lock:
                self._follow_backward(index)
                if (parts := self._take_parts(index)) and grad is None:
                    self._receive_all(index, parts)
                    return None
                for part in parts:
                    gradients.receive(index, part, complete=False)
                gradients.show_parts(index)
                if grad is None:
                    return None
                if not builds_graph and has_storage(grad) and gradients.may_hold(index):
                    if not (self.divert and self.divert(self._params[index], grad)):
                        gradients.receive(index, grad, complete=True)
                    return (None,)
                gradients.reveal()
        return None

    def end_backward(self) -> None:
        self._device.arrived, self._waiting, self._backwards, self._outer = None, {}, {}, {}

    def _follow_backward(self, index: int) -> None:
        """Have the parts of the running backward in place, and no others."""
        now, gradients = backward_id(), self._gradients
        earlier, self._backwards[index] = self._backwards.get(index, now), now
        if earlier != now:
            with plain_torch():
                for part in self._take_parts(index):
                    gradients.receive(index, part, complete=False)
                if gradients.has_parts(index):
                    self._outer[earlier, index] = gradients.take_parts(index)
                if (now, index) in self._outer:
                    gradients.receive(index, self._outer.pop((now, index)), complete=False)

    def _receive_part(self, index: int, grad: Gradient) -> None:
        device = self._device
        has_room = self._gradients.sender.summing_bytes or (len(self._cells) == 1 and device.may_keep_part)
        if has_room and device.streams is not None and index not in self._waiting and self.divert is None:
            self._waiting[index], device.may_keep_part = grad, False
        else:
            self._gradients.receive(index, grad, complete=False)

    def _take_parts(self, index: int) -> list[Gradient]:
        parts, arrival = [self._waiting.pop(index)] if index in self._waiting else [], self._device.arrived
        if arrival is not None and arrival.owner is self and arrival.position == index:
            self._device.arrived = None
            parts.append(arrival.grad)
        return parts

    def _receive_all(self, index: int, parts: list[Gradient]) -> None:
        """Take the last gradients of a weight, of which autograd has none."""
        gradients, cell, (first, *others) = self._gradients, self._cells[index], parts
        if self.divert and not others and not gradients.has_parts(index):
            dense = on_host(first, cell) if isinstance(first, Rows) else first
            if self.divert(self._params[index], dense):
                return
        if gradients.may_hold(index):
            for part in parts:
                gradients.receive(index, part, complete=True)
            gradients.sender.completed()
            return
        gradients.show_parts(index)
        gradients.reveal()
        total = on_host(first, cell).to(gradients.store.dtype)
        gradients.add_to_real(index, sum((on_host(part, cell) for part in others), total))
