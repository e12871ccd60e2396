"""A stretch of address space whose pages lie in RAM or on disk, and can change over without changing their address."""

import bisect
import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from typing import Literal

from torch import UntypedStorage

from lightning_offload.storage import forks, system
from lightning_offload.storage.files import BackingFile, FileSpace
from lightning_offload.storage.tensors import storage_over

Home = Literal["cpu", "disk"]


class Region:
    """It lives as long as any storage on it, so a model works after its run has ended."""

    def __init__(self, nbytes: int, space: FileSpace | None) -> None:
        """Without a `space` the pages are private RAM."""
        self.address, self._pid = 0, os.getpid()
        self.used, self.nbytes = nbytes, system.round_up(nbytes, system.PAGE)
        self.unpin: Callable[[], object] | None = None
        self.file: BackingFile | None = None
        self.offset, self._claimed, self._forks = 0, self.nbytes, forks.count()
        if space is not None:
            (self.file, self.offset), self._claimed = space.claim(self.nbytes), space.size_for(self.nbytes)
        self.address = system.map_memory(self.nbytes, self.file.fd if self.file else -1, self.offset)
        self._advise()
        _register(self)

    @property
    def home(self) -> Home:
        return "disk" if self.file is not None and self.file.folder is not None else "cpu"

    @property
    def is_inherited(self) -> bool:
        """Tell whether a forked child would see what is written here: see Note [Forks]."""
        return self.file is not None and forks.children_since(self._forks)

    def storage(self, start: int = 0, nbytes: int | None = None) -> UntypedStorage:
        """Return a new storage over some of the bytes."""
        memory = system.bytes_at(self.address + start, self.nbytes if nbytes is None else nbytes)
        memory.region = self  # type: ignore[attr-defined]
        return storage_over(memory)

    def transfer(self, address: int, start: int, nbytes: int, write: bool) -> None:
        """Copy whole pages from or to page-aligned memory. On disk this bypasses the mapping."""
        if self.file is not None and self.home == "disk":
            self.file.transfer(address, self.offset + start, system.round_up(nbytes, system.PAGE), write)
        else:
            target, source = (self.address + start, address) if write else (address, self.address + start)
            ctypes.memmove(target, source, nbytes)

    def unmap(self, address: int, nbytes: int) -> None:
        """Take pages that lie on disk out of the resident set. Any thread may call it."""
        with _lock:  # The same advice would erase private RAM, so the region must not move meanwhile.
            if self.home == "disk" and self.address:
                system.unmap_shared(address, nbytes)

    def take_pages_of(self, other: "Region") -> None:
        """Show the pages of `other` at this address. It is left with our old range, and without an address."""
        self._unpin()
        with _lock:
            system.move_mapping(other.address, self.nbytes, self.address)
            other.address = 0
            for name in ("file", "offset", "_claimed", "_forks"):
                vars(self)[name], vars(other)[name] = vars(other)[name], vars(self)[name]

    def _advise(self) -> None:
        if self.file is not None and self.home == "disk":
            system.limit_read_around(self.address, self.nbytes, huge=self.file.alignment == system.HUGE_PAGE)
        else:
            system.use_huge_pages(self.address, self.nbytes)

    def _unpin(self) -> None:
        if self.unpin is not None:
            self.unpin()
            self.unpin = None

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:
        # A child leaves all that it has inherited in place.
        if system is None or getpid() != self._pid:
            return
        self._unpin()
        if self.address:
            system.unmap_memory(self.address, self.nbytes)
        if self.file is not None:
            self.file.release(self.offset, self._claimed, self._forks)


# By address. Dead entries stay until their addresses are used again, so that no finalizer has to take the lock.
_STARTS: list[int] = []
_REGIONS: list[weakref.ref[Region]] = []
_lock = threading.RLock()


def _register(region: Region) -> None:
    with _lock:
        first, stop = (bisect.bisect_left(_STARTS, region.address + size) for size in (0, region.nbytes))
        _STARTS[first:stop], _REGIONS[first:stop] = [region.address], [weakref.ref(region)]


def region_at(address: int) -> Region | None:
    with _lock:
        index = bisect.bisect_right(_STARTS, address)
        region = _REGIONS[index - 1]() if index else None
    return region if region is not None and 0 <= address - region.address < region.nbytes else None


def all_regions() -> list[Region]:
    return [region for reference in _REGIONS.copy() if (region := reference()) is not None and region.address]


def _make_private() -> None:
    """Run in a forked child: see Note [Forks]."""
    global _lock
    _lock = threading.RLock()
    for region in all_regions():
        if region.file is not None and system.LINUX:
            system.map_memory(region.nbytes, region.file.fd, region.offset, at=region.address, private=True)
    _STARTS.clear()
    _REGIONS.clear()


forks.on_fork(in_child=_make_private)
