"""Compiles the simulator's C++ once for each version of its source and of torch."""

import ctypes
import hashlib
import os
import subprocess
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

SOURCES = Path(__file__).with_name("csrc")
TORCH = Path(torch.__file__).parent


def build() -> Path:
    """Return the path of the shared library, compiling it unless it is cached."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning_offload"
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / f"sim-{torch.__version__}-{digest}.so"
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            partial = target.with_suffix(".partial")
            # Some of torch's classes have another layout without NDEBUG.
            flags = ["-std=c++20", "-O1", "-DNDEBUG", "-shared", "-fPIC"]
            flags += [f"-isystem{TORCH / 'include'}", f"-L{TORCH / 'lib'}"]
            subprocess.run(["g++", *flags, SOURCES / "sim.cpp", "-o", partial, "-lc10", "-ltorch_cpu"], check=True)
            partial.rename(target)
    return target


@cache
def native() -> ctypes.CDLL:
    """Load the shared library."""
    library = ctypes.CDLL(str(build()))
    library.sim_set_capacity.argtypes = [ctypes.c_int, ctypes.c_int64]
    library.sim_use_caching_allocator.argtypes = [ctypes.c_int64, ctypes.c_bool]
    library.sim_limit_pinned.argtypes = [ctypes.c_int64, ctypes.c_bool]
    for count in (library.sim_peak, library.sim_peak_reserved, library.sim_pinned_bytes, library.sim_host_bytes):
        count.restype = ctypes.c_int64
    library.sim_host_register.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    library.sim_host_unregister.argtypes = [ctypes.c_void_p]
    library.sim_set_job.argtypes = library.sim_set_threads.argtypes = [ctypes.c_int64]
    library.sim_take_entries.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    library.sim_trace_begin.restype = ctypes.c_size_t
    library.sim_trace_end.argtypes = [ctypes.c_size_t]
    library.sim_trace_end.restype = ctypes.c_char_p
    return library
