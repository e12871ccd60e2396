"""Keep glibc's heap near the size of what is in use. With any other allocator these do nothing."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
# Where malloc's own adjustments end up in a process that frees large tensors. After any mallopt it makes no more.
_SETTLED = {_M_TRIM_THRESHOLD: 64 << 20, _M_MMAP_THRESHOLD: 32 << 20, _M_MMAP_MAX: 1 << 16}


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
