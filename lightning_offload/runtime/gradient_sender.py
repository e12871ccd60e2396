"""Send a group's gradients to their store, gathered so that one copy or disk job moves them all.

Where the plan has room, those of several batches are summed on the device first. They leave in the backward that is
expected to be the last before the step, or whenever somebody needs them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_offload.compat.torch import foreach_norm
from lightning_offload.runtime.device import Device
from lightning_offload.runtime.gradient_store import Gradient, GradientStore, Rows, host_norm
from lightning_offload.storage.extent import Cell
from lightning_offload.storage.staging import Lease
from lightning_offload.storage.tensors import flat, flat_over


@dataclass(eq=False)
class _Batch:
    """Gradients that leave together."""

    store: GradientStore
    flat: Tensor
    lease: Lease | None
    is_sum: bool = False
    views: dict[int, Tensor] = field(default_factory=dict)


class GradientSender:
    """Call it under `plain_torch()` and the device's lock."""

    def __init__(self, cells: Sequence[Cell], dtype: torch.dtype, device: Device) -> None:
        self._cells, self._dtype, self._device = cells, dtype, device
        self._batch: _Batch | None = None
        self._sums: Lease | None = None
        self._summed = 0  # In this backward.

    @property
    def summing_bytes(self) -> int:
        return 0 if self._sums is None else self._sums.stop

    def set_summing(self, on: bool) -> None:
        self.send()
        if self._sums is not None:
            self._device.gradients.retire(self._sums)
        self._sums = self._device.gradients.own(self._cells[-1].stop * self._dtype.itemsize) if on else None

    @property
    def is_empty(self) -> bool:
        return self._batch is None

    def drop(self) -> None:
        self._batch = self._sums = None
        self._device.unsent.pop(self, None)

    def add(self, store: GradientStore, index: int, grad: Gradient, may_sum: bool) -> None:
        device, cell = self._device, self._cells[index]
        if may_sum and self._sums is not None and (isinstance(grad, Rows) or not grad.is_cpu):
            return self._add_to_sum(self._sums, store, index, grad)
        if isinstance(grad, Rows):
            self.send()
            norms = self._norms(store, {index: grad.values})
            return device.hold_source(store.add_rows(index, grad, norms[index]))
        # Gathering pays where it saves copies over the link, or writes to the disk.
        if len(self._cells) == 1 or (grad.is_cpu and (device.streams is not None or store.home == "cpu")):
            self.send()
            if not cell.fits(grad):
                grad = torch.empty_strided(cell.shape, cell.strides, dtype=grad.dtype, device=grad.device).copy_(grad)
            values = flat(grad if grad.is_cpu else grad.to(device.device))
            if copy := store.add(values, cell.start, self._norms(store, {index: values}), is_buffer=False):
                device.hold_source(copy)
            return None
        batch = self._batch
        if batch and (
            batch.store is not store or batch.flat.dtype != grad.dtype or index in batch.views or batch.is_sum
        ):
            self.send()
        batch = self._batch or self._begin_batch(store, grad.dtype)
        batch.views[index] = cell.within(batch.flat).copy_(grad)
        return self.send() if len(batch.views) == len(self._cells) else None

    def _add_to_sum(self, sums: Lease, store: GradientStore, index: int, grad: Gradient) -> None:
        if self._batch is not None and not (self._batch.is_sum and self._batch.store is store):
            self.send()
        if self._batch is None:
            self._kernels_wait_for_downloads(sums)
            self._batch = _Batch(store, flat_over(sums.storage, self._dtype), sums, is_sum=True)
        views = self._batch.views
        if is_first := index not in views:
            views[index] = self._cells[index].within(self._batch.flat)
        if isinstance(grad, Rows):
            total = views[index].zero_() if is_first else views[index]
            total.index_add_(0, grad.indices.to(total.device, non_blocking=True), grad.values)
        else:
            (views[index].copy_ if is_first else views[index].add_)(grad.to(self._device.device))
        self._device.host.meter.shortcuts["summed_gradient"] += not is_first

    def completed(self) -> None:
        """Hear that one weight has all its gradient of this backward."""
        self._summed += 1
        if self._summed == len(self._cells) and self._sums is not None and self._device.is_last_backward:
            self.send()

    def end_backward(self) -> None:
        self._summed = 0
        if self._batch is not None and (not self._batch.is_sum or self._device.is_last_backward):
            self.send()

    def _begin_batch(self, store: GradientStore, dtype: torch.dtype) -> _Batch:
        device, numel = self._device, self._cells[-1].stop
        while len(device.unsent) >= 2:  # The groups of one block take turns. Older ones have unused parameters.
            next(iter(device.unsent)).send()
        if device.streams is None:
            self._batch = _Batch(store, device.host.buffers.take(numel, dtype), None)
        else:
            device.release_sources()
            lease = device.gradients.demand(numel * dtype.itemsize)
            self._kernels_wait_for_downloads(lease)
            self._batch = _Batch(store, flat_over(lease.storage, dtype), lease)
        device.unsent[self] = None
        return self._batch

    def _kernels_wait_for_downloads(self, lease: Lease) -> None:
        assert self._device.streams is not None
        for event in lease.after:
            self._device.streams.kernels_wait(event)

    def send(self) -> None:
        if (batch := self._batch) is None:
            return
        self._batch = None
        self._device.unsent.pop(self, None)
        with self._device.host.all_or_nothing():
            copy = batch.store.add(batch.flat, 0, self._norms(batch.store, batch.views), is_buffer=True)
        if (lease := batch.lease) is not None:
            assert copy is not None
            lease.after = [copy.event]
            del batch, copy
            if lease is not self._sums:
                self._device.gradients.give_back(lease)

    def _norms(self, store: GradientStore, grads: dict[int, Tensor]) -> dict[int, Tensor | None]:
        first = {index: grad for index, grad in grads.items() if index not in store.held and self._device.wants_norms}
        host, values = self._device.host, list(first.values())
        if values and not values[0].is_cpu:
            norms = list(foreach_norm(values, 2.0, dtype=self._dtype))
        else:
            norms = [host_norm(flat(each), self._dtype, host.buffers.take, host.piece_length) for each in values]
        return dict.fromkeys(grads) | dict(zip(first, norms, strict=True))
