"""Saved activations: the bytes that they take in each place, and their trips to the host and the disk."""

from collections import Counter
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from lightning_offload.engine.tape import Source
from lightning_offload.planning.sizes import Place
from lightning_offload.storage.disk import Job
from lightning_offload.storage.host import Host
from lightning_offload.storage.link import Link, Transfer
from lightning_offload.storage.pool import Pool
from lightning_offload.storage.tensors import Geometry, bytes_of


def place_of(device: torch.device) -> Place:
    return "cpu" if device.type == "cpu" else device.index


class Ledger:
    """Bytes in each place now, and the most there have been."""

    def __init__(self) -> None:
        self.now: Counter[Place] = Counter()
        self.peak: Counter[Place] = Counter()


class Entry:
    """Counts in a ledger for as long as it exists."""

    def __init__(self, ledger: Ledger, place: Place, nbytes: int) -> None:
        self._ledger, self._place, self._nbytes = ledger, place, nbytes
        ledger.now[place] += nbytes
        ledger.peak[place] = max(ledger.peak[place], ledger.now[place])

    def __del__(self) -> None:
        self._ledger.now[self._place] -= self._nbytes


class Saved:
    """A tensor that backward needs. It is held as it is until a source takes over."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor: Tensor | None = tensor.detach()
        self._version = tensor._version
        self.source: Source | None = None
        self.keeps: object = None

    def hand_over(self, source: Source) -> None:
        # One that was overwritten stays, so that backward raises if it does need it.
        if self._tensor is not None and self._tensor._version == self._version:
            self.source, self._geometry, self._tensor = source, Geometry.of(self._tensor), None

    def load(self) -> Tensor:
        if self._tensor is None:
            assert self.source is not None
            return self._geometry.over(self.source.storage())
        check_version(self._tensor, self._version)
        return self._tensor

    def storage(self) -> UntypedStorage:
        return self.load().untyped_storage()


def check_version(tensor: Tensor, version: int) -> None:
    """Make the check that autograd skips for tensors saved through hooks."""
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation:"
            f" a {tensor.dtype} tensor of shape {tuple(tensor.shape)} is at version {tensor._version}; expected"
            f" version {version} instead. Use the out-of-place operation, or change the tensor after backward."
        )


class Stash:
    """One storage of saved activations. It moves away in two hops: device to host, and host to disk."""

    def __init__(self, storage: UntypedStorage, host: Host, link: Link | None, kept: Ledger) -> None:
        self._host, self._link, self._kept = host, link, kept
        self.place: Place = place_of(storage.device)
        self.key, self.nbytes = storage._cdata, storage.nbytes()
        self.views: WeakSet[Saved] = WeakSet()
        self.counted: object = None
        self._data = bytes_of(storage)
        self._entry: Entry | None = Entry(kept, self.place, self.nbytes)
        self._transfer: Transfer | None = None
        self._jobs: list[Job] = []

    def release_views(self, source: Source) -> None:
        for view in list(self.views):
            view.hand_over(source)
            view.keeps = self.counted

    def send_away(self, disk: Pool) -> None:
        self.land()
        self.release_views(self)
        if self._link and not self._data.is_cpu:
            self._transfer = self._link.download(self._data)
            self._settle(self._transfer.target, "cpu")
            return
        home = disk.take(self._data)
        for to, piece in self._host.pieces(home, self._data):
            with self._host.writing(to) as out:
                out.copy_(piece)
        self._settle(home, "disk")

    def land(self) -> None:
        """Wait for the copy to the host, which frees the device's memory."""
        if self._transfer is not None:
            self._transfer.wait()
            self._transfer = None

    def start_back(self) -> None:
        """Start one hop back, if it is away."""
        if self.place == "disk":
            self._host.flush()
            buffer = self._host.buffers.take(self._data)
            self._jobs = [self._host.disk.read((self._data, buffer))]
            self._settle(buffer, "cpu")
        elif self._link and self._data.is_cpu:
            self.land()
            self._host.disk.wait(self._jobs)
            with torch.accelerator.device_index(self._link.device.index):
                target = torch.empty(self.nbytes, dtype=torch.uint8, device=self._link.device)
            self._transfer = self._link.upload(self._data, target)
            self._settle(target, place_of(self._link.device))

    def storage(self) -> UntypedStorage:
        for _hop in range(2):
            self.start_back()
        self._host.disk.wait(self._jobs)
        if self._link and self._transfer is not None:
            self._link.arrive(self._transfer)
            self._transfer = None
        return self._data.untyped_storage()

    def _settle(self, data: Tensor, place: Place) -> None:
        self._data, self.place = data, place
        self._entry = None if place == "disk" else Entry(self._kept, place, self.nbytes)

    def __del__(self) -> None:
        # The device would reuse the memory of a copy that is still on its way.
        self.land()
