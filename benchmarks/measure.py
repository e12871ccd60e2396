"""Run a job in a process of its own and watch its memory from outside. Linux only."""

import ctypes
import json
import mmap
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import psutil

from benchmarks.job import Job, Result

_libc = ctypes.CDLL(None, use_errno=True)
_CACHESTAT = 451
_ROOT = Path(__file__).parent.parent


def measure(job: Job, scratch: Path, limit: float | None = None, page_cache: bool = True) -> Result:
    """`peak_memory` is the most that the process and the page cache of its files have held together."""
    folder, weights = scratch / "run", scratch / f"weights-{job.model}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if job.task != "fit":
        if not weights.exists():
            _start(replace(job, system="save"), folder).wait()
        make_cold(weights)
    process, peak, began = _start(job, folder), 0, time.monotonic()
    watched = (str(folder / "offload"), str(weights))
    while process.poll() is None:
        with suppress(OSError, psutil.Error):
            memory = psutil.Process(process.pid).memory_info()
            cached = sum(map(cached_bytes, open_files(process.pid, watched))) if page_cache else 0
            peak = max(peak, memory.rss - memory.shared + cached)
        if limit is not None and time.monotonic() - began > limit:
            process.kill()
        time.sleep(0.1)
    if (folder / "result.json").exists():
        result = Result(**json.loads((folder / "result.json").read_text()))
        result.peak_memory = max(result.peak_rss, peak + result.libraries)
    else:
        lines = (folder / "log").read_text().strip().splitlines()
        result = Result(error="stopped" if process.returncode < 0 or not lines else lines[-1])
        print(*lines[-30:], sep="\n", file=sys.stderr)
    shutil.rmtree(folder)
    return result


def _start(job: Job, folder: Path) -> subprocess.Popen:
    command = [sys.executable, "-m", "benchmarks.worker", json.dumps(asdict(job)), str(folder)]
    # DeepSpeed looks for ninja on PATH.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with open(folder / "log", "w") as log:
        output = None if os.environ.get("BENCHMARK_VERBOSE") else log
        return subprocess.Popen(command, cwd=_ROOT, stdout=output, stderr=output, env=os.environ | {"PATH": path})


def open_files(pid: int, folders: tuple[str, ...]) -> list[str]:
    """List the files in the folders, among them those that have no name but are open."""
    found = {}
    links = [entry.path for entry in os.scandir(f"/proc/{pid}/fd")]
    named = [os.path.join(parent, name) for top in folders for parent, _, names in os.walk(top) for name in names]
    for path in links + named:
        with suppress(OSError):
            if path in named or os.readlink(path).startswith(folders):
                found[os.stat(path).st_ino] = path
    return list(found.values())


def cached_bytes(path: str) -> int:
    everything, counts = (ctypes.c_uint64 * 2)(), (ctypes.c_uint64 * 5)()
    try:
        fd = os.open(path, os.O_RDONLY)
    except OSError:
        return 0
    failed = _libc.syscall(_CACHESTAT, fd, everything, counts, 0)
    os.close(fd)
    if failed:
        raise SystemExit("Counting the page cache needs the cachestat call of Linux 6.5.")
    return counts[0] * mmap.PAGESIZE


def make_cold(folder: Path) -> None:
    for path in folder.iterdir():
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_speeds(scratch: Path, size: int = 2 << 30, piece: int = 8 << 20) -> tuple[float, float]:
    """Return the bytes a second that direct reads and writes reach, four at a time."""
    scratch.mkdir(parents=True, exist_ok=True)
    path = scratch / "speed"
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    path.unlink()
    os.posix_fallocate(fd, 0, size)
    buffer = mmap.mmap(-1, piece, access=mmap.ACCESS_COPY)
    buffer.madvise(mmap.MADV_HUGEPAGE)
    buffer.write(os.urandom(piece))

    def speed(call) -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda offset: call(fd, [buffer], offset), range(0, size, piece)))
        return size / (time.perf_counter() - start)

    _, write, read = speed(os.pwritev), speed(os.pwritev), speed(os.preadv)
    os.close(fd)
    return read, write
