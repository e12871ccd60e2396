"""Keep glibc's heap near the size of what is in use. With any other allocator these do nothing."""

import ctypes
import os
import platform
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from lightning_offload.storage import system

_NAME, _VERSION = platform.libc_ver()
_glibc = ctypes.CDLL(None) if _NAME == "glibc" else None
_M_MXFAST, _DEFAULT_MXFAST = 1, 128
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
# Where malloc's own adjustments end up in a process that frees large tensors. After any mallopt it makes no more.
_SETTLED = {_M_TRIM_THRESHOLD: 64 << 20, _M_MMAP_THRESHOLD: 32 << 20, _M_MMAP_MAX: 1 << 16}
# Four neighbours among malloc's settings, at their defaults: tcache_bins, _max_bytes, _count and _unsorted_limit.
_THREAD_CACHE = (64, 1032, 7, 0)


def trim_heap() -> None:
    """Make malloc return its free pages to the system."""
    if _glibc is not None:
        _glibc.malloc_trim(0)


@contextmanager
def keeping_free_pages() -> Iterator[None]:
    """Have malloc keep what is freed until `trim_heap`, unless the user has tuned it.

    The budget has to cover a step's peak anyway, and faulting those pages in again takes up to a sixth of each step.
    """
    tuned = any(name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUNABLES")) for name in os.environ)
    if _glibc is None or tuned:
        yield
        return
    _glibc.mallopt(_M_TRIM_THRESHOLD, -1)
    _glibc.mallopt(_M_MMAP_MAX, 0)
    try:
        yield
    finally:
        for setting in _SETTLED.items():
            _glibc.mallopt(*setting)


@contextmanager
def merging_free_blocks() -> Iterator[None]:
    """Turn off malloc's caches of small blocks, as lowering the tunables tcache_max and mxfast does at start-up.

    Before glibc 2.39 the slivers around each aligned allocation, and so around each tensor, go to those caches. They
    keep the freed tensors from merging or being reused, and the heap of a training step grows to twice its contents.
    """
    bins = _thread_cache_bins()
    if _glibc is None or bins is None or not bins.value:
        yield
        return
    # malloc and free only compare with this, so what is cached just waits. Lowering tcache_count would trip a check.
    bins.value = 0
    _glibc.mallopt(_M_MXFAST, 0)
    try:
        yield
    finally:
        bins.value = _THREAD_CACHE[0]
        _glibc.mallopt(_M_MXFAST, _DEFAULT_MXFAST)


@cache
def _thread_cache_bins() -> ctypes.c_uint64 | None:
    """Find the setting that mallopt can't change: only in releases whose layout is known, and if it is unmistakable."""
    if _glibc is None or not (2, 28) <= tuple(map(int, _VERSION.split(".")[:2])) < (2, 39):
        return None
    pattern, found = struct.pack("4Q", *_THREAD_CACHE), []
    for mapping in system.private_file_mappings():
        if mapping.writable and mapping.path.rpartition("/")[2].startswith(("libc.so", "libc-2.")):
            data = ctypes.string_at(mapping.start, mapping.stop - mapping.start)
            found += [mapping.start + at for at in range(0, len(data), 8) if data.startswith(pattern, at)]
    return ctypes.c_uint64.from_address(found[0]) if len(found) == 1 else None
