"""Send a group's gradients to their store, gathered so that one copy or disk job moves them all."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_offload.compat.torch import foreach_norm
from lightning_offload.runtime.device import Device
from lightning_offload.runtime.gradient_store import GradientStore, host_norm
from lightning_offload.storage.extent import Cell
from lightning_offload.storage.staging import Lease
from lightning_offload.storage.tensors import flat, flat_over


@dataclass(eq=False)
class _Batch:
    """Gradients that leave together."""

    store: GradientStore
    flat: Tensor
    lease: Lease | None
    views: dict[int, Tensor] = field(default_factory=dict)


class GradientSender:
    """Call it under `plain_torch()` and the device's lock."""

    def __init__(self, cells: Sequence[Cell], dtype: torch.dtype, device: Device) -> None:
        self._cells, self._dtype, self._device = cells, dtype, device
        self._batch: _Batch | None = None

    @property
    def is_empty(self) -> bool:
        return self._batch is None

    def drop(self) -> None:
        self._batch = None
        self._device.unsent.pop(self, None)

    def add(self, store: GradientStore, index: int, grad: Tensor) -> None:
        device, cell = self._device, self._cells[index]
        # Gathering pays where it saves copies over the link, or writes to the disk.
        if len(self._cells) == 1 or (grad.is_cpu and (device.streams is not None or store.home == "cpu")):
            self.send()
            if not cell.fits(grad):
                grad = torch.empty_strided(cell.shape, cell.strides, dtype=grad.dtype, device=grad.device).copy_(grad)
            values = flat(grad if grad.is_cpu else grad.to(device.device))
            if copy := store.add(values, cell.start, self._norms(store, {index: values}), is_buffer=False):
                device.hold_source(copy)
            return
        batch = self._batch
        if batch is not None and (batch.store is not store or batch.flat.dtype != grad.dtype or index in batch.views):
            self.send()
        batch = self._batch or self._begin_batch(store, grad.dtype)
        batch.views[index] = cell.within(batch.flat).copy_(grad)
        if len(batch.views) == len(self._cells):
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
        del self._device.unsent[self]
        with self._device.host.all_or_nothing():
            copy = batch.store.add(batch.flat, 0, self._norms(batch.store, batch.views), is_buffer=True)
        if (lease := batch.lease) is not None:
            assert copy is not None
            lease.after = [copy.event]
            del batch, copy
            self._device.gradients.give_back(lease)

    def _norms(self, store: GradientStore, grads: dict[int, Tensor]) -> dict[int, Tensor | None]:
        first = {index: grad for index, grad in grads.items() if index not in store.held and self._device.wants_norms}
        host, values = self._device.host, list(first.values())
        if values and not values[0].is_cpu:
            norms = list(foreach_norm(values, 2.0, dtype=self._dtype))
        else:
            norms = [host_norm(flat(each), self._dtype, host.buffers.take, host.piece_length) for each in values]
        return dict.fromkeys(grads) | dict(zip(first, norms, strict=True))
