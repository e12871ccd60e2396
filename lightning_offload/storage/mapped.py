"""Which storages lie in mapped files: our own offload files, and the user's weights and checkpoints.

A mapped tensor is an ordinary CPU tensor, so bringing its pages in and out is only advice. The record is kept for the
process, not for a run, because tensors stay where they are from `init_module()` to `fit()` and after it.
"""

import bisect
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor, UntypedStorage

from lightning_offload.storage import system
from lightning_offload.storage.tensors import reach, storage_over


class OffloadFile:
    """A sparse file without a name, mapped once and handed out from the front. It closes with its last storage."""

    def __init__(self, folder: Path, size: int, alignment: int) -> None:
        self.folder, self.alignment, self.used = folder, alignment, 0
        with tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(size)
            self._memory = mmap.mmap(file.fileno(), size)
            self.fd = os.dup(file.fileno())
        self.address = system.address_of(self._memory)
        self.direct_fd = system.open_direct(self.fd)
        # Direct I/O drops whole folios from the page cache, so no fault may bring in one that two tensors share.
        (system.use_huge_pages if alignment == system.HUGE_PAGE else system.use_single_pages)(self.address, size)
        for fd in {self.fd, self.direct_fd} - {None}:
            weakref.finalize(self, os.close, fd).atexit = False  # type: ignore[arg-type]
        _FILES.add(self)

    def has_room(self, nbytes: int) -> bool:
        return self.used + system.round_up(nbytes, self.alignment) <= len(self._memory)

    def allocate(self, nbytes: int) -> UntypedStorage:
        offset, extent = self.used, system.round_up(nbytes, self.alignment)
        system.preallocate(self.fd, offset, extent)
        self.used += extent
        owner = np.frombuffer(self._memory, np.uint8, nbytes, offset)
        weakref.finalize(owner, self._release, offset, extent, os.getpid()).atexit = False
        return storage_over(owner)

    def _release(self, offset: int, extent: int, pid: int) -> None:
        # A forked DataLoader worker shares the file, and must not free what its parent still uses.
        if os.getpid() == pid:
            system.deallocate(self.address + offset, extent)


class Span(NamedTuple):
    """Bytes of a mapped file. Holding our file, or the storage in a borrowed one, keeps the addresses in place."""

    storage: UntypedStorage | None
    file: OffloadFile | system.FileMapping
    address: int
    nbytes: int

    @property
    def offset(self) -> int:
        if isinstance(self.file, OffloadFile):
            return self.address - self.file.address
        return self.address - self.file.start + self.file.offset

    @property
    def extent(self) -> int:
        """The memory that it takes when it is mapped, in whole pages or huge pages."""
        return system.round_up(self.nbytes, self.file.alignment if isinstance(self.file, OffloadFile) else 1)

    def read_ahead(self) -> None:
        if isinstance(self.file, OffloadFile) and self.file.alignment == system.PAGE:
            system.read_ahead(self.address, self.nbytes)

    def populate(self) -> None:
        self.read_ahead()
        system.populate(self.address, self.nbytes)

    def evict(self) -> None:
        self.unmap()
        self.drop_cache()

    def unmap(self) -> None:
        """Take the pages out of the resident set."""
        if isinstance(self.file, OffloadFile):
            system.unmap_shared(self.address, self.extent)
        else:
            system.unmap_private(*self._widened()[1:])

    def drop_cache(self) -> None:
        """Take unmapped pages out of RAM altogether."""
        if isinstance(self.file, OffloadFile):
            system.drop_cache(self.file.fd, self.offset, self.extent)
            return
        with suppress(OSError), open(self.file.path, "rb") as file:  # The user may have deleted it.
            offset, _, nbytes = self._widened()
            system.drop_cache(file.fileno(), offset, nbytes, dirty=False)

    def _widened(self) -> tuple[int, int, int]:
        """Return the offset, address and size with the huge pages at both ends, which neighbours in a file share."""
        assert isinstance(self.file, system.FileMapping)
        start = max(self.file.start, self.address - self.offset % system.HUGE_PAGE)
        stop = min(
            self.file.stop, self.address + system.round_up(self.offset + self.nbytes, system.HUGE_PAGE) - self.offset
        )
        return self.offset - (self.address - start), start, stop - start


_FILES: weakref.WeakSet[OffloadFile] = weakref.WeakSet()
_BORROWED: weakref.WeakKeyDictionary[UntypedStorage, system.FileMapping] = weakref.WeakKeyDictionary()


def _files() -> list[OffloadFile]:
    # Copying the references is one atomic step, so this is safe beside a thread that opens or closes a file.
    return [file for reference in list(_FILES.data) if (file := reference())]  # type: ignore[attr-defined]


def locate(tensor: Tensor) -> Span | None:
    """Return the span from the first to the last element of a tensor that lies in a mapped file."""
    storage, address = tensor.untyped_storage(), tensor.data_ptr()
    file = _borrowed_file(storage) or next((own for own in _files() if 0 <= address - own.address < own.used), None)
    if file is None or not tensor.numel():
        return None
    return Span(None if isinstance(file, OffloadFile) else storage, file, address, reach(tensor))


def is_written(tensor: Tensor) -> bool:
    """Tell whether a tensor in a borrowed file was changed, so that the file no longer holds its values."""
    span = locate(tensor)
    return span is not None and system.is_written(span.address, span.nbytes)


def _borrowed_file(storage: UntypedStorage) -> system.FileMapping | None:
    file = _BORROWED.get(storage)
    return file if file and file.start <= storage.data_ptr() < file.stop else None


def borrow(storages: Iterable[UntypedStorage]) -> None:
    """Note which of these storages somebody else has mapped from a file, so that their pages can be evicted."""
    unknown = [each for each in storages if not each.resizable() and each.device.type == "cpu" and each.nbytes()]
    files: list[system.FileMapping] = []
    for file in system.private_file_mappings() if unknown else ():
        last = files[-1] if files else None
        # Advice on a part of a mapping splits its entry.
        if last and (last.path, last.stop, last.offset + last.stop - last.start) == (
            file.path,
            file.start,
            file.offset,
        ):
            files[-1] = last._replace(stop=file.stop)
        else:
            files.append(file)
    for storage in unknown:
        index = bisect.bisect_right(files, storage.data_ptr(), key=lambda file: file.start) - 1
        if index >= 0 and storage.data_ptr() + storage.nbytes() <= files[index].stop:
            _BORROWED[storage] = files[index]
    for file in {_BORROWED[storage] for storage in unknown if storage in _BORROWED}:
        system.use_huge_pages(file.start, file.stop - file.start)


def evict_all(from_owner: bool = True) -> None:
    """Take every mapped tensor out of RAM. Any thread but the one that runs the user's code passes False."""
    files = _files()
    for file in files:
        system.unmap_shared(file.address, file.used)
    for reference in _BORROWED.keyrefs():
        if (storage := reference()) is not None and (mapping := _borrowed_file(storage)):
            span = Span(storage, mapping, storage.data_ptr(), storage.nbytes())
            if from_owner:
                span.unmap()
            else:
                system.page_out(span.address, span.nbytes)
            span.drop_cache()
    for file in files:
        system.drop_cache(file.fd, 0, file.used)


def read_ahead_at(address: int, nbytes: int) -> None:
    """Start reading the bytes at an address, if they are a small mapped tensor's and would come page by page."""
    for file in _files():
        if 0 <= address - file.address < file.used:
            Span(None, file, address, nbytes).read_ahead()


def evict_at(address: int, nbytes: int) -> None:
    """Take the bytes at an address out of RAM, if they are a mapped tensor's."""
    for file in _files():
        if 0 <= address - file.address < file.used:
            Span(None, file, address, nbytes).evict()
    for storage, mapping in list(_BORROWED.items()):
        if 0 <= address - storage.data_ptr() < storage.nbytes() and _borrowed_file(storage):
            Span(storage, mapping, address, nbytes).evict()


def unmap_own() -> None:
    """Take our own files out of the resident set, without waiting for the disk."""
    for file in _files():
        system.unmap_shared(file.address, file.used)
