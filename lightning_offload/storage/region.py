"""A stretch of address space whose pages lie in RAM or on disk, and can change over without changing their address.

Note [Shared regions]
The ranks of a node may map one range of a file, each privately, so the kernel keeps whatever a rank writes there to
that rank. The range itself changes only in an update to which they all have agreed: see Note [Joint updates]. Any other
write that bypasses the mapping must first give the region pages of its own. A read that bypasses it, and an eviction,
must first ask whether any page was written.
"""

import bisect
import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from typing import Literal

from torch import UntypedStorage

from lightning_offload.storage import forks, system
from lightning_offload.storage.files import BackingFile, FileSpace, Range
from lightning_offload.storage.tensors import storage_over

Home = Literal["cpu", "disk"]


class Region:
    """It lives as long as any storage on it, so a model works after its run has ended."""

    def __init__(self, nbytes: int, space: FileSpace | Range | None, common: "Region | None" = None) -> None:
        """Without a `space` the pages are private RAM. For `common`, see `share`."""
        self.address, self._pid = 0, os.getpid()
        self.used, self.nbytes = nbytes, system.round_up(nbytes, system.PAGE)
        self.unpin: Callable[[], object] | None = None
        self.file: BackingFile | None = None
        self.offset, self._claimed, self._forks = 0, 0, forks.count()
        self.common = common
        self.is_clean = False  # Of a shared one: no page was written, and none can be before `doubt` is called.
        self.has_own_pages = False  # Of a shared one: some page is known to have been written.
        if space is not None:
            self.file, self.offset, self._claimed = space if isinstance(space, Range) else space.claim(self.nbytes)
        fd = self.file.fd if self.file else -1
        self.address = system.map_memory(self.nbytes, fd, self.offset, private=common is not None)
        self._advise()
        _register(self)

    @property
    def home(self) -> Home:
        return "disk" if self.file is not None and self.file.folder is not None else "cpu"

    @property
    def is_inherited(self) -> bool:
        """Tell whether a forked child would see what is written here: see Note [Forks]."""
        return self.file is not None and forks.children_since(self._forks)

    @property
    def is_borrowed(self) -> bool:
        return self.file is not None and self.file.is_borrowed

    def share(self, borrowed: "Region | None" = None) -> None:
        """Become a private view of the same values in a borrowed region, or of the pages that this one has lent.

        `common` then maps the range itself.
        """
        common = borrowed
        if common is None:
            assert self.file is not None and self.common is None
            common = Region(self.used, Range(self.file, self.offset, 0))
            common._claimed, common._forks, self._claimed = self._claimed, self._forks, 0
        assert common.file is not None
        self.take_pages_of(Region(self.used, Range(common.file, common.offset, 0), common))

    def doubt(self) -> None:
        with _lock:  # An eviction that has relied on it must be over.
            self.is_clean = False

    def is_written(self, start: int = 0, nbytes: int | None = None) -> bool:
        """Tell whether a shared region differs from its range in some whole pages, or in any."""
        if self.common is None or self.is_clean:
            return False
        found = system.is_written(self.address + start, system.round_up(nbytes or self.nbytes, system.PAGE))
        self.has_own_pages |= found
        return found

    def storage(self, start: int = 0, nbytes: int | None = None) -> UntypedStorage:
        """Return a new storage over some of the bytes."""
        memory = system.bytes_at(self.address + start, self.nbytes if nbytes is None else nbytes)
        memory.region = self  # type: ignore[attr-defined]
        return storage_over(memory)

    def transfer(self, address: int, start: int, nbytes: int, write: bool) -> None:
        """Copy whole pages from or to page-aligned memory. On disk this bypasses the mapping."""
        if self.file is not None and self.home == "disk" and (write or not self.is_written(start, nbytes)):
            self.file.transfer(address, self.offset + start, system.round_up(nbytes, system.PAGE), write)
        else:
            target, source = (self.address + start, address) if write else (address, self.address + start)
            ctypes.memmove(target, source, nbytes)

    def unmap(self, address: int, nbytes: int, beside_user: bool = False) -> None:
        """Take pages that lie on disk out of the resident set. A thread that runs `beside_user` code says so."""
        with _lock:  # The same advice would erase private RAM, so the region must not move meanwhile.
            if self.home != "disk" or not self.address:
                return
            if self.common is None or self.is_clean:
                system.unmap_shared(address, nbytes)
            elif beside_user:
                system.page_out(address, nbytes)
            else:
                first = address - address % system.PAGE
                system.unmap_private(first, system.round_up(address + nbytes, system.PAGE) - first)

    def take_pages_of(self, other: "Region") -> None:
        """Show the pages of `other` at this address. It is left with our old range, and without an address."""
        self._unpin()
        with _lock:
            system.move_mapping(other.address, self.nbytes, self.address)
            other.address = 0
            for name in ("file", "offset", "_claimed", "_forks", "common", "is_clean", "has_own_pages"):
                vars(self)[name], vars(other)[name] = vars(other)[name], vars(self)[name]
        _ram.clear()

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
        if self.file is not None and self._claimed:
            self.file.release(self.offset, self._claimed, self._forks)
        _ram.clear()


# By address. Dead entries stay until their addresses are used again, so that no finalizer has to take the lock.
_STARTS: list[int] = []
_REGIONS: list[weakref.ref[Region]] = []
_lock = threading.RLock()
_ram: dict[None, tuple[int, int]] = {}  # What `memory_usage` has counted, until a region changes.


def _register(region: Region) -> None:
    with _lock:
        _ram.clear()
        first, stop = (bisect.bisect_left(_STARTS, region.address + size) for size in (0, region.nbytes))
        _STARTS[first:stop], _REGIONS[first:stop] = [region.address], [weakref.ref(region)]


def region_at(address: int) -> Region | None:
    with _lock:
        index = bisect.bisect_right(_STARTS, address)
        region = _REGIONS[index - 1]() if index else None
    return region if region is not None and 0 <= address - region.address < region.nbytes else None


def all_regions() -> list[Region]:
    return [region for reference in _REGIONS.copy() if (region := reference()) is not None and region.address]


def memory_usage() -> system.Usage:
    """Return the resident set, in which RAM that ranks share counts once, for the rank that has lent it."""
    if (sizes := _ram.get(None)) is None:
        with _lock:
            regions = [each for each in all_regions() if each.file is not None and each.home == "cpu"]
            views = sum(each.nbytes for each in regions if each.common is not None or each.is_borrowed)
            sizes = _ram[None] = sum(each.nbytes for each in regions) - views, views
    return system.memory_usage(*sizes) if sizes[1] else system.memory_usage()


def _make_private() -> None:
    """Run in a forked child: see Note [Forks]."""
    global _lock
    _lock = threading.RLock()
    for region in all_regions():
        if region.file is not None and region.common is None and system.LINUX:
            system.map_memory(region.nbytes, region.file.fd, region.offset, at=region.address, private=True)
    _STARTS.clear()
    _REGIONS.clear()
    _ram.clear()


forks.on_fork(in_child=_make_private)
