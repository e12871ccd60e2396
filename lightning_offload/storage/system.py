"""Every call that only Linux has. Elsewhere each does nothing or takes a slower, portable way."""

import ctypes
import errno
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

LINUX = sys.platform == "linux"
PAGE = mmap.PAGESIZE
HUGE_PAGE = 2 << 20

# Python's own mmap.madvise holds the GIL, and lacks the newer of these.
_RANDOM, _WILLNEED, _DONTNEED, _REMOVE, _DONTFORK, _HUGEPAGE, _PAGEOUT, _POPULATE_READ = 1, 3, 4, 9, 10, 14, 21, 22
_libc = ctypes.CDLL(None, use_errno=True) if LINUX else None


def round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


def _advise(address: int, nbytes: int, advice: int) -> int:
    """Give the kernel advice on the pages that hold a range, and return the error number."""
    if _libc is None:
        return errno.EINVAL
    start = address - address % PAGE
    failed = _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + nbytes - start), advice)
    return ctypes.get_errno() if failed else 0


def address_of(memory: mmap.mmap) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data


def anonymous_memory(nbytes: int, inherited: bool = True) -> mmap.mmap:
    """Map page-aligned RAM that goes back to the system when it is dropped, unlike malloc's."""
    memory = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    use_huge_pages(address_of(memory), nbytes)
    if not inherited:
        # open(2): a fork while direct I/O fills private memory may leave the data in the child.
        _advise(address_of(memory), nbytes, _DONTFORK)
    return memory


def use_huge_pages(address: int, nbytes: int) -> None:
    """Make each fault bring in one huge page, and nothing of the tensor behind it."""
    if not _advise(address, nbytes, _HUGEPAGE):
        _advise(address, nbytes, _RANDOM)


def use_single_pages(address: int, nbytes: int) -> None:
    """Make each fault bring in one page, and nothing around it."""
    _advise(address, nbytes, _RANDOM)


def read_ahead(address: int, nbytes: int) -> None:
    """Start reading exactly this range of a mapped file."""
    _advise(address, nbytes, _WILLNEED)


def populate(address: int, nbytes: int) -> None:
    """Read a mapped range now, so that a failed read is an OSError here and not a SIGBUS later."""
    error = _advise(address, nbytes, _POPULATE_READ)
    if error not in (0, errno.EINVAL):  # EINVAL: a kernel before 5.14, where pages come in as they are used.
        error = errno.EIO if error == errno.EFAULT else error
        raise OSError(error, os.strerror(error))


def unmap_shared(address: int, nbytes: int) -> None:
    """Take the pages of a shared mapping out of this process. Their contents stay in the file."""
    _advise(address, nbytes, _DONTNEED)


def page_out(address: int, nbytes: int) -> None:
    """Reclaim what the kernel can of any mapping. This never loses data, but skips pages that others map too."""
    _advise(address, nbytes, _PAGEOUT)


def is_written(address: int, nbytes: int) -> bool:
    """Tell whether a whole page in this range of a private file mapping may differ from the file."""
    first, stop = round_up(address, PAGE) // PAGE, (address + nbytes) // PAGE
    if stop <= first:
        return False
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            flags = np.frombuffer(os.pread(pagemap.fileno(), 8 * (stop - first), 8 * first), np.uint64) >> np.uint64(61)
    except OSError:
        return True
    # The three bits say present, swapped and file-backed. A written page is no longer the file's.
    return bool(((flags != 0) & (flags != 0b101)).any())


def unmap_private(address: int, nbytes: int) -> None:
    """Take whole pages of a private file mapping out of this process. No other thread may write them meanwhile."""
    _advise(address, nbytes, _PAGEOUT if is_written(address, nbytes) else _DONTNEED)


def drop_cache(fd: int, offset: int, nbytes: int, dirty: bool = True) -> None:
    """Free the page cache of a file range, after writing what is dirty."""
    if _libc is None:
        return
    wait_write_wait = 7
    if dirty and _libc.sync_file_range(fd, ctypes.c_int64(offset), ctypes.c_int64(nbytes), wait_write_wait):
        error = ctypes.get_errno()
        if error not in (errno.ENOSYS, errno.EINVAL, errno.ESPIPE):
            raise OSError(error, os.strerror(error))
    os.posix_fadvise(fd, offset, nbytes, os.POSIX_FADV_DONTNEED)


def sparse_file_size() -> int:
    """Return a size for a file that is filled bit by bit. Where files are sparse it only bounds how many there are."""
    if not LINUX:
        return 1 << 28
    limit, _ = psutil.Process().rlimit(psutil.RLIMIT_FSIZE)
    return 1 << 36 if limit == psutil.RLIM_INFINITY else min(1 << 36, limit // HUGE_PAGE * HUGE_PAGE)


def preallocate(fd: int, offset: int, nbytes: int) -> None:
    """Claim disk space now, because running out of it under a mapping kills the process."""
    if LINUX:
        os.posix_fallocate(fd, offset, nbytes)
        return
    os.lseek(fd, offset, os.SEEK_SET)
    for start in range(0, nbytes, HUGE_PAGE):
        os.write(fd, bytes(min(HUGE_PAGE, nbytes - start)))


def deallocate(address: int, nbytes: int) -> None:
    """Give the disk space under a mapped range back."""
    _advise(address, nbytes, _REMOVE)


def open_direct(fd: int) -> int | None:
    """Open a file again for I/O that bypasses the page cache, where its filesystem allows that."""
    if LINUX:
        with suppress(OSError):
            return os.open(f"/proc/self/fd/{fd}", os.O_RDWR | os.O_DIRECT)
    return None


def open_unnamed(folder: Path) -> int | None:
    """Open a file that vanishes with the process unless `link` names it, where the filesystem has such files."""
    if LINUX:
        with suppress(OSError):
            return os.open(folder, os.O_RDWR | os.O_TMPFILE, 0o666)
    return None


def link(fd: int, path: Path) -> None:
    # Only with a directory descriptor does Python make the call that follows the link in /proc.
    os.link(f"/proc/self/fd/{fd}", path.absolute(), src_dir_fd=fd, follow_symlinks=True)


def ram_filesystem(folder: Path) -> str | None:
    """Return the type of the filesystem that holds `folder`, if it keeps its files in RAM."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(mount.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost.fstype if innermost and innermost.fstype in ("tmpfs", "ramfs", "devtmpfs") else None


class FileMapping(NamedTuple):
    start: int
    stop: int
    offset: int
    path: str
    writable: bool


def private_file_mappings() -> Iterator[FileMapping]:
    """List, by address, the files that this process has mapped copy-on-write."""
    if not LINUX:
        return
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).split("\n")[:-1]:
        addresses, permissions, offset, _, inode, *path = line.split(maxsplit=5)
        if inode != "0" and permissions.endswith("-p"):
            start, stop = (int(address, 16) for address in addresses.split("-"))
            yield FileMapping(start, stop, int(offset, 16), path[0], "w" in permissions)


class Usage(NamedTuple):
    """The resident set: all of it, and the part that no file backs."""

    total: int
    anonymous: int


def memory_usage() -> Usage:
    if not LINUX:
        total = psutil.Process().memory_info().rss
        return Usage(total, total)
    # Sampled hundreds of times a second, and psutil takes ten times as long.
    with open("/proc/self/statm", "rb", buffering=0) as statm:
        total, file_backed = map(int, statm.read(128).split()[1:3])
    return Usage(total * PAGE, (total - file_backed) * PAGE)
