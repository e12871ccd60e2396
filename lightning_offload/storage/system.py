"""Every call that only Linux has. Elsewhere each does nothing or takes a slower, portable way."""

import ctypes
import errno
import mmap
import os
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

LINUX = sys.platform == "linux"
PAGE = mmap.PAGESIZE
HUGE_PAGE = 2 << 20

# Python's own mmap.madvise holds the GIL, and lacks the newer of these.
_RANDOM, _WILLNEED, _DONTNEED, _DONTFORK, _HUGEPAGE, _PAGEOUT, _POPULATE_READ = 1, 3, 4, 10, 14, 21, 22
_FIXED, _NORESERVE, _MOVE_TO, _PUNCH_HOLE = 0x10, 0x4000, 3, 3
_CLOSE_ON_EXEC = 1
_OFD_GETLK, _OFD_SETLK, _READ_LOCK, _WRITE_LOCK, _UNLOCKED = 36, 37, 0, 1, 2
# One call for read-ahead reads no more than the device's own limit, which is at least this.
_READ_AHEAD = 128 << 10
# Elsewhere, as on NFS, Lustre, ZFS and FUSE, direct I/O is refused, ignored or not coherent with mappings.
_DIRECT_FILESYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "overlay"}
_libc = ctypes.CDLL(None, use_errno=True) if LINUX else None
if _libc is not None:
    _libc.mmap.restype = _libc.mremap.restype = ctypes.c_ssize_t
_pointer, _size, _offset = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64
_PORTABLE_MAPPINGS: dict[int, mmap.mmap] = {}
_RESIDENT = re.compile(rb"\n(?:VmRSS|RssFile|RssShmem):\s*(\d+)")


def round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


def _advise(address: int, nbytes: int, advice: int) -> int:
    """Give the kernel advice on the pages that hold a range, and return the error number."""
    if _libc is None:
        return errno.EINVAL
    start = address - address % PAGE
    failed = _libc.madvise(_pointer(start), _size(address + nbytes - start), advice)
    return ctypes.get_errno() if failed else 0


def _checked(address: int) -> int:
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def file_in_ram(name: str) -> int:
    """Return the descriptor of a new file without a path. Conda's builds of Python lack `os.memfd_create`."""
    if _libc is None:
        raise OSError(errno.ENOSYS, "Only Linux has files in RAM")
    return _checked(_libc.memfd_create(name.encode(), _CLOSE_ON_EXEC))


def map_memory(nbytes: int, fd: int = -1, offset: int = 0, at: int | None = None, private: bool = False) -> int:
    """Map a file, or without one private RAM, and return the address. `at` replaces a mapping of ours, on Linux.

    Python's own mmap can't choose the address, and keeps a file descriptor for each mapping.
    """
    if _libc is None:
        memory = mmap.mmap(fd, nbytes, offset=offset, access=mmap.ACCESS_COPY if fd < 0 else mmap.ACCESS_WRITE)
        address = np.frombuffer(memory, np.uint8).ctypes.data
        _PORTABLE_MAPPINGS[address] = memory
        return address
    if fd < 0:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    else:
        flags = mmap.MAP_PRIVATE | _NORESERVE if private else mmap.MAP_SHARED
    flags |= 0 if at is None else _FIXED
    return _checked(
        _libc.mmap(_pointer(at), _size(nbytes), mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, _offset(offset))
    )


def move_mapping(address: int, nbytes: int, to: int) -> None:
    """Put a mapping in the place of another, in one step that no thread can see the middle of."""
    assert _libc is not None
    _checked(_libc.mremap(_pointer(address), _size(nbytes), _size(nbytes), _MOVE_TO, _pointer(to)))


def unmap_memory(address: int, nbytes: int) -> None:
    if _libc is None:
        del _PORTABLE_MAPPINGS[address]
    else:
        _libc.munmap(_pointer(address), _size(nbytes))


def bytes_at(address: int, nbytes: int) -> "ctypes.Array[ctypes.c_char]":
    return (ctypes.c_char * nbytes).from_address(address)


def hide_from_forks(address: int, nbytes: int) -> None:
    _advise(address, nbytes, _DONTFORK)


def use_huge_pages(address: int, nbytes: int) -> bool:
    return not _advise(address, nbytes, _HUGEPAGE)


@cache
def _faults_read_huge_pages() -> bool:
    return LINUX and tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 18)


def limit_read_around(address: int, nbytes: int, huge: bool) -> None:
    """Make a fault in a mapped file bring in one page, or one huge page, and nothing of the tensor behind it.

    Before Linux 5.18, and without huge pages, that would make reads go page by page, so the kernel's default stays.
    """
    if (not huge or use_huge_pages(address, nbytes)) and _faults_read_huge_pages():
        _advise(address, nbytes, _RANDOM)


def read_ahead(address: int, nbytes: int) -> None:
    """Start reading a range of a mapped file, unless its faults read huge pages anyway."""
    if nbytes < HUGE_PAGE // 2 or not _faults_read_huge_pages():
        for start in range(0, nbytes, _READ_AHEAD):
            _advise(address + start, min(_READ_AHEAD, nbytes - start), _WILLNEED)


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
    if dirty and _libc.sync_file_range(fd, _offset(offset), _offset(nbytes), wait_write_wait):
        error = ctypes.get_errno()
        if error not in (errno.ENOSYS, errno.EINVAL, errno.ESPIPE):
            raise OSError(error, os.strerror(error))
    os.posix_fadvise(fd, offset, nbytes, os.POSIX_FADV_DONTNEED)


def largest_file() -> int:
    limit = psutil.Process().rlimit(psutil.RLIMIT_FSIZE)[0] if LINUX else -1
    return 1 << 40 if limit < 0 else limit


def preallocate(fd: int, offset: int, nbytes: int) -> None:
    """Claim disk space now, because running out of it under a mapping kills the process."""
    if LINUX:
        os.posix_fallocate(fd, offset, nbytes)
        return
    os.lseek(fd, offset, os.SEEK_SET)
    for start in range(0, nbytes, HUGE_PAGE):
        os.write(fd, bytes(min(HUGE_PAGE, nbytes - start)))


def punch_hole(fd: int, offset: int, nbytes: int) -> bool:
    """Give a range of a file back to its filesystem, and tell whether that can do so."""
    return _libc is not None and not _libc.fallocate(fd, _PUNCH_HOLE, _offset(offset), _offset(nbytes))


def _control_lock(fd: int, command: int, kind: int, offset: int, nbytes: int) -> int:
    assert _libc is not None
    lock = ctypes.create_string_buffer(struct.pack("hhqqi4x", kind, os.SEEK_SET, offset, nbytes, 0))
    _checked(_libc.fcntl(fd, command, lock))
    return struct.unpack_from("h", lock)[0]


def lock_range(fd: int, offset: int, nbytes: int, locked: bool) -> None:
    """Take or drop a read lock that belongs to the open file, and not to the process."""
    _control_lock(fd, _OFD_SETLK, _READ_LOCK if locked else _UNLOCKED, offset, nbytes)


def is_range_locked(fd: int, offset: int, nbytes: int) -> bool:
    return _control_lock(fd, _OFD_GETLK, _WRITE_LOCK, offset, nbytes) != _UNLOCKED


def has_direct_io(folder: Path) -> bool:
    return LINUX and filesystem_of(folder) in _DIRECT_FILESYSTEMS


def open_direct(fd: int, folder: Path) -> int | None:
    """Open a file again for I/O that bypasses the page cache, where that is known to work."""
    if has_direct_io(folder):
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


def filesystem_of(folder: Path) -> str | None:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(mount.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost and innermost.fstype


def ram_filesystem(folder: Path) -> str | None:
    """Return the type of the filesystem that holds `folder`, if it keeps its files in RAM."""
    return kind if (kind := filesystem_of(folder)) in ("tmpfs", "ramfs", "devtmpfs") else None


class FileMapping(NamedTuple):
    start: int
    stop: int
    offset: int
    path: str
    inode: int


def private_file_mappings() -> Iterator[FileMapping]:
    """List, by address, the files that this process has mapped copy-on-write."""
    if not LINUX:
        return
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).split("\n")[:-1]:
        addresses, permissions, offset, _, inode, *path = line.split(maxsplit=5)
        if inode != "0" and permissions.endswith("-p"):
            start, stop = (int(address, 16) for address in addresses.split("-"))
            yield FileMapping(start, stop, int(offset, 16), path[0], int(inode))


class Usage(NamedTuple):
    """The resident set: all of it, and the part that no file on a disk backs."""

    total: int
    anonymous: int


def memory_usage(own_shared: int = 0, views: int = 0) -> Usage:
    """Leave out the shared RAM beyond `own_shared` bytes, up to the size of the `views` that map it again."""
    if not LINUX:
        total = psutil.Process().memory_info().rss
        return Usage(total, total)
    # Sampled hundreds of times a second. psutil takes several times as long, and counts shared RAM among the files.
    with open("/proc/self/status", "rb", buffering=0) as status:
        total, file_backed, *shared = (int(size) << 10 for size in _RESIDENT.findall(status.read(8192)))
    total -= min(max(0, sum(shared) - own_shared), views)
    return Usage(total, total - file_backed)
