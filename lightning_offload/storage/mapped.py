"""Which tensors lie in mapped files on disk: our own offload files, and the user's weights and checkpoints.

A mapped tensor is an ordinary CPU tensor, so bringing its pages in and out is only advice. The record is kept for the
process, not for a run, because tensors stay where they are from `init_module()` to `fit()` and after it.
"""

import bisect
import os
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor, UntypedStorage

from lightning_offload.storage import system
from lightning_offload.storage.files import BackingFile
from lightning_offload.storage.region import Region, all_regions, region_at
from lightning_offload.storage.tensors import reach


class OwnSpan(NamedTuple):
    """Bytes of a region on disk."""

    region: Region
    address: int
    nbytes: int

    def populate(self) -> None:
        system.read_ahead(self.address, self.nbytes)
        system.populate(self.address, self.nbytes)

    def unmap(self) -> None:
        """Take the pages out of the resident set."""
        self.region.unmap(self.address, self.nbytes)

    def drop_cache(self) -> None:
        """Take unmapped pages out of RAM altogether."""
        if (file := self.region.file) is not None and file.folder is not None:
            start = self.region.offset + self.address - self.region.address
            first, stop = start - start % file.alignment, system.round_up(start + self.nbytes, file.alignment)
            system.drop_cache(file.fd, first, stop - first)


class BorrowedFile:
    """A file that somebody else has mapped privately. We never write to it."""

    def __init__(self, mapping: system.FileMapping) -> None:
        self.mapping, self.fd = mapping, None
        with suppress(OSError):  # It may have no name any more, and then nobody can change it either.
            self.fd = os.open(mapping.path, os.O_RDONLY)
            weakref.finalize(self, os.close, self.fd).atexit = False
        self._stamp = self._read_stamp()
        system.limit_read_around(mapping.start, mapping.stop - mapping.start, huge=True)

    def _read_stamp(self) -> tuple[int, int] | None:
        return None if self.fd is None else ((status := os.fstat(self.fd)).st_size, status.st_mtime_ns)

    def require_unchanged(self) -> None:
        if self._read_stamp() != self._stamp:
            raise OSError(
                f"{self.mapping.path!r} was changed while the model was using its weights, which are read from that"
                " file. Load the model again, and save under another name or replace the file by renaming."
            )


class BorrowedSpan(NamedTuple):
    """Bytes of a borrowed file. Holding the storage keeps the addresses in place."""

    storage: UntypedStorage
    file: BorrowedFile
    address: int
    nbytes: int

    def populate(self) -> None:
        self.file.require_unchanged()
        system.read_ahead(self.address, self.nbytes)
        system.populate(self.address, self.nbytes)

    def unmap(self) -> None:
        # Without a descriptor, only this way takes the pages out of the page cache too.
        if self.file.fd is None:
            system.page_out(*self._widened()[1:])
        system.unmap_private(*self._widened()[1:])

    def drop_cache(self) -> None:
        if self.file.fd is not None:
            offset, _, nbytes = self._widened()
            system.drop_cache(self.file.fd, offset, nbytes, dirty=False)

    def _widened(self) -> tuple[int, int, int]:
        """Return the offset, address and size with the huge pages at both ends, which neighbours in a file share."""
        mapping = self.file.mapping
        offset = self.address - mapping.start + mapping.offset
        start = max(mapping.start, self.address - offset % system.HUGE_PAGE)
        stop = min(mapping.stop, self.address + system.round_up(offset + self.nbytes, system.HUGE_PAGE) - offset)
        return offset - (self.address - start), start, stop - start


Span = OwnSpan | BorrowedSpan

_BORROWED: weakref.WeakKeyDictionary[UntypedStorage, BorrowedFile] = weakref.WeakKeyDictionary()
_FILES: weakref.WeakValueDictionary[system.FileMapping, BorrowedFile] = weakref.WeakValueDictionary()


def locate(tensor: Tensor) -> Span | None:
    """Return the span from the first to the last element of a tensor that lies in a mapped file."""
    if not tensor.numel():
        return None
    storage, address = tensor.untyped_storage(), tensor.data_ptr()
    if file := _borrowed_file(storage):
        return BorrowedSpan(storage, file, address, reach(tensor))
    return _own_span(address, reach(tensor))


def _own_span(address: int, nbytes: int) -> OwnSpan | None:
    region = region_at(address)
    return OwnSpan(region, address, nbytes) if region is not None and region.home == "disk" else None


def is_borrowed(tensor: Tensor) -> bool:
    return _borrowed_file(tensor.untyped_storage()) is not None


def is_foreign(tensor: Tensor) -> bool:
    """Tell whether a tensor lies in RAM that torch shares with another library, as after `torch.from_numpy`."""
    storage = tensor.untyped_storage()
    if not tensor.is_cpu or storage.resizable() or region_at(storage.data_ptr()):
        return False
    borrow([storage])
    return not is_borrowed(tensor)


def is_written(tensor: Tensor) -> bool:
    """Tell whether a tensor in a borrowed file was changed, so that the file no longer holds its values."""
    return system.is_written(tensor.data_ptr(), reach(tensor))


def _borrowed_file(storage: UntypedStorage) -> BorrowedFile | None:
    file = _BORROWED.get(storage)
    return file if file and file.mapping.start <= storage.data_ptr() < file.mapping.stop else None


def borrow(storages: Iterable[UntypedStorage]) -> None:
    """Note which of these storages somebody else has mapped from a file, so that their pages can be evicted."""
    unknown = [
        each
        for each in storages
        if not each.resizable() and each.device.type == "cpu" and each.nbytes()
        if not region_at(each.data_ptr()) and not _borrowed_file(each)
    ]
    mappings: list[system.FileMapping] = []
    for mapping in system.private_file_mappings() if unknown else ():
        last = mappings[-1] if mappings else None
        # Advice on a part of a mapping splits its entry.
        if last and mapping == last._replace(
            start=last.stop, stop=mapping.stop, offset=last.offset + last.stop - last.start
        ):
            mappings[-1] = last._replace(stop=mapping.stop)
        else:
            mappings.append(mapping)
    for storage in unknown:
        index = bisect.bisect_right(mappings, storage.data_ptr(), key=lambda mapping: mapping.start) - 1
        if index >= 0 and storage.data_ptr() + storage.nbytes() <= mappings[index].stop:
            _BORROWED[storage] = _FILES[mappings[index]] = _FILES.get(mappings[index]) or BorrowedFile(mappings[index])


def borrow_part(storage: UntypedStorage, start: int, stop: int) -> UntypedStorage:
    part = storage[start:stop]
    _BORROWED[part] = _BORROWED[storage]
    return part


def borrowed_files(tensors: Iterable[Tensor]) -> set[BorrowedFile]:
    return {file for tensor in tensors if (file := _borrowed_file(tensor.untyped_storage()))}


def evict_all(from_owner: bool = True) -> None:
    """Take every mapped tensor out of RAM. Any thread but the one that runs the user's code passes False."""
    files = unmap_own(from_owner)
    for reference in _BORROWED.keyrefs():
        if (storage := reference()) is not None and (file := _borrowed_file(storage)):
            span = BorrowedSpan(storage, file, storage.data_ptr(), storage.nbytes())
            if from_owner:
                span.unmap()
            else:
                system.page_out(span.address, span.nbytes)
            span.drop_cache()
    for own in files:
        system.drop_cache(own.fd, 0, own.size)


def unmap_own(from_owner: bool = False) -> set[BackingFile]:
    """Take our own files out of the resident set, without waiting for the disk, and return them."""
    regions = [region for region in all_regions() if region.home == "disk"]
    for region in regions:
        region.unmap(region.address, region.nbytes, beside_user=not from_owner)
    return {file for region in regions if (file := region.file) is not None and file.folder is not None}


def read_ahead_at(address: int, nbytes: int) -> None:
    """Start reading the bytes at an address, if they are a mapped tensor's and would come page by page."""
    if _own_span(address, nbytes):
        system.read_ahead(address, nbytes)


def evict_at(address: int, nbytes: int) -> None:
    """Take the bytes at an address out of RAM, if they are a mapped tensor's."""
    spans: list[Span | None] = [_own_span(address, nbytes)]
    for storage, file in list(_BORROWED.items()):
        if 0 <= address - storage.data_ptr() < storage.nbytes() and _borrowed_file(storage):
            spans.append(BorrowedSpan(storage, file, address, nbytes))
    for span in filter(None, spans):
        span.unmap()
        span.drop_cache()
