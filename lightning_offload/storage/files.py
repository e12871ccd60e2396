"""Files without a name, on disk or in RAM, whose space is handed out in ranges."""

import errno
import os
import tempfile
import threading
import weakref
from collections import deque
from pathlib import Path
from typing import NamedTuple

from lightning_offload.storage import forks, system


class BackingFile:
    """It closes with its last range. A kill leaves nothing behind."""

    is_borrowed = False

    def __init__(self, folder: Path | None, alignment: int, fd: int | None = None) -> None:
        """Without a folder the file lies in RAM. Without a descriptor to take over, it is a new one."""
        self.folder, self.alignment, self.size = folder, alignment, 0
        self.fd = _create(folder) if fd is None else fd
        self._direct_fd = None if folder is None else system.open_direct(self.fd, folder)
        self.identity = (status := os.fstat(self.fd)).st_dev, status.st_ino
        self.is_lent = False  # Whether other processes may have borrowed ranges.
        for each in {self.fd, self._direct_fd} - {None}:
            weakref.finalize(self, os.close, each).atexit = False  # type: ignore[arg-type]
        self._watch = forks.Watch()
        self._lock = threading.Lock()
        self._free: list[tuple[int, int]] = []  # Offsets and sizes, in order.
        self._released: deque[tuple[int, int, int]] = deque()  # With the count of forks when each was claimed.
        self._limit = system.largest_file()

    def claim(self, nbytes: int) -> int | None:
        """Return the offset of a range, or None if the file can't grow that far. Its contents are undefined."""
        with self._lock:
            self._collect()
            index = next((index for index, (_, size) in enumerate(self._free) if size >= nbytes), None)
            offset = self.size if index is None else self._free[index][0]
            if self.size and offset + nbytes > self._limit:
                return None
            if self.folder is not None:
                system.preallocate(self.fd, offset, nbytes)
            elif index is None:
                os.ftruncate(self.fd, offset + nbytes)
            if index is None:
                self.size += nbytes
            else:
                rest = self._free[index][1] - nbytes
                self._free[index : index + 1] = [(offset + nbytes, rest)] if rest else []
            return offset

    def release(self, offset: int, nbytes: int, forks_before: int) -> None:
        """Give a range back. This runs in finalizers, so on any thread and in the middle of anything."""
        self._released.append((offset, nbytes, forks_before))
        self.collect()

    def collect(self) -> None:
        """Free the released ranges that no child or other rank can read any more: see Note [Forks]."""
        if self._released and self._lock.acquire(blocking=False):
            try:
                self._collect()
            finally:
                self._lock.release()

    def _collect(self) -> None:
        for _ in range(len(self._released)):
            offset, nbytes, forks_before = entry = self._released.popleft()
            if forks.children_since(forks_before) or (self.is_lent and system.is_range_locked(self.fd, offset, nbytes)):
                self._released.append(entry)
            else:
                self._free_range(offset, nbytes)

    def _free_range(self, offset: int, nbytes: int) -> None:
        # Where holes can't be punched, the file stays at its largest and the range is only used again.
        system.punch_hole(self.fd, offset, nbytes)
        merged: list[tuple[int, int]] = []
        for start, size in sorted([*self._free, (offset, nbytes)]):
            if merged and sum(merged[-1]) == start:
                start, size = merged[-1][0], merged.pop()[1] + size
            merged.append((start, size))
        self._free = merged

    def transfer(self, address: int, offset: int, nbytes: int, write: bool) -> None:
        """Move whole pages between memory and the file, and leave none in the page cache."""
        fd = self.fd if self._direct_fd is None else self._direct_fd
        done, memory = 0, memoryview(system.bytes_at(address, nbytes))
        while done < nbytes:
            moved = (os.pwritev if write else os.preadv)(fd, [memory[done:]], offset + done)
            if not moved or (moved % system.PAGE and fd != self.fd):
                raise OSError(errno.EIO, f"only {done + moved} of {nbytes} bytes were transferred")
            done += moved
        if fd == self.fd:
            system.drop_cache(fd, offset, nbytes)


def _create(folder: Path | None) -> int:
    if folder is None:
        return system.file_in_ram("lightning-offload")
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.dup(file.fileno())


class Range(NamedTuple):
    file: BackingFile
    offset: int
    claimed: int  # The bytes to release afterwards.


class FileSpace:
    """Ranges in as few files as possible, since descriptors are scarce."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._files: weakref.WeakValueDictionary[int, BackingFile] = weakref.WeakValueDictionary()

    def claim(self, nbytes: int) -> Range:
        alignment, size = self._alignment(nbytes), self.size_for(nbytes)
        file = self._files.get(alignment)
        while file is None or (offset := file.claim(size)) is None:
            file = self._files[alignment] = BackingFile(self._folder, alignment)
        return Range(file, offset, size)

    def size_for(self, nbytes: int) -> int:
        return system.round_up(nbytes, self._alignment(nbytes))

    def collect(self) -> None:
        for file in list(self._files.values()):
            file.collect()

    def _alignment(self, nbytes: int) -> int:
        # Direct I/O drops whole folios from the page cache, so no two ranges may share one.
        return system.HUGE_PAGE if self._folder and nbytes >= system.HUGE_PAGE // 2 else system.PAGE
