"""Ranges of files that another process on this machine has lent to this one.

The borrower opens the file through /proc, and holds a read lock on each range that it maps. The lender frees no range
that is locked. The kernel drops the locks of a process that ends, and the file goes with its last descriptor.
"""

import errno
import os
import weakref
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lightning_offload.storage import system
from lightning_offload.storage.files import BackingFile, Range
from lightning_offload.storage.region import Region


class Location(NamedTuple):
    """What another process needs to map a region's pages."""

    link: str
    identity: tuple[int, int]
    folder: Path | None
    alignment: int
    offset: int
    nbytes: int


class PeerFile(BackingFile):
    is_borrowed = True

    def __init__(self, location: Location) -> None:
        fd = os.open(location.link, os.O_RDWR)
        super().__init__(location.folder, location.alignment, fd)
        if self.identity != location.identity:
            raise OSError(errno.ESTALE, f"{location.link} is not the file that was lent")
        self.size = os.fstat(fd).st_size
        self._borrowers: Counter[int] = Counter()  # By offset. The kernel doesn't count the locks of one descriptor.

    def borrow(self, offset: int, nbytes: int) -> Range:
        with self._lock:
            system.lock_range(self.fd, offset, nbytes, True)
            self._borrowers[offset] += 1
            self.size = max(self.size, offset + nbytes)
        return Range(self, offset, nbytes)

    def _free_range(self, offset: int, nbytes: int) -> None:
        self._borrowers[offset] -= 1
        if not self._borrowers[offset]:
            del self._borrowers[offset]
            system.lock_range(self.fd, offset, nbytes, False)


_FILES: weakref.WeakValueDictionary[tuple[int, int], PeerFile] = weakref.WeakValueDictionary()


def lend(region: Region) -> Location:
    """The region must live, and keep its pages, until the others have borrowed them."""
    file = region.file
    assert file is not None
    file.is_lent = True
    link = f"/proc/{os.getpid()}/fd/{file.fd}"
    return Location(link, file.identity, file.folder, file.alignment, region.offset, region.used)


def borrow(location: Location) -> Region:
    file = _FILES[location.identity] = _FILES.get(location.identity) or PeerFile(location)
    return Region(location.nbytes, file.borrow(location.offset, system.round_up(location.nbytes, system.PAGE)))


def collect() -> None:
    """Give back the ranges that were only kept for children who have ended."""
    for file in list(_FILES.values()) if _FILES else ():
        file.collect()


def writes_show() -> bool:
    """Try out whether this kernel has such locks, and tells which pages of a private mapping were written."""
    with suppress(OSError):
        file = BackingFile(None, system.PAGE)
        region = Region(system.PAGE, Range(file, file.claim(system.PAGE) or 0, system.PAGE))
        view = borrow(lend(region))
        is_locked = system.is_range_locked(file.fd, 0, system.PAGE)
        region.share(view)
        memory = system.bytes_at(region.address, 1)
        was_clean = memory[0] == b"\0" and not region.is_written()
        memory[0] = b"\1"
        return is_locked and was_clean and region.is_written()
    return False
