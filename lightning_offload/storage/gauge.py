"""How much memory the process holds in each place, and the thread that keeps mapped pages under the ceiling."""

import math
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from lightning_offload.planning import tuning
from lightning_offload.storage import mapped, system
from lightning_offload.storage.heap import trim_heap
from lightning_offload.storage.region import memory_usage

# No code fills memory faster than this, so a look can wait until the room left could have been used up.
_BYTES_PER_SECOND = 16e9
_SHORTEST_WAIT, _CALM_WAIT, _LONGEST_WAIT = 0.002, 0.015, 0.05
_CALM_AFTER = 60.0


class HostGauge:
    """Watches the resident set. `held` is the part that can't be evicted: the heap, the arena and the libraries.

    The user's code may read any mapped tensor at any time, and those pages stay until somebody evicts them. So a
    thread looks at the resident set, and evicts them all when it passes `ceiling`. If that isn't enough, it makes
    malloc give back what it has freed.
    """

    def __init__(self, ceiling: int) -> None:
        self.ceiling = ceiling
        self._always = self._alert = False
        self._in_step = self._watchers = 0
        self.peak_total = self._peak_resident = self._peak_anonymous = 0
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []
        self._evicting = threading.Semaphore(0)
        self.calibrate()

    def calibrate(self) -> None:
        """Learn how much the libraries take, which grows as more of their code runs."""
        mapped.evict_all()
        usage = memory_usage()
        self._libraries = usage.total - usage.anonymous

    def reset(self) -> None:
        """Forget the peaks, but for `peak_total`."""
        self._peak_anonymous = self._peak_resident = 0

    def empty_cache(self) -> None:
        trim_heap()

    @contextmanager
    def ignoring_peaks(self) -> Iterator[None]:
        """Leave out of `peak_held` what the code inside takes only because it is free, and then frees."""
        peak = max(self._peak_anonymous, self._look().anonymous)
        try:
            yield
        finally:
            self.empty_cache()
            self._peak_anonymous = peak

    def held(self) -> int:
        return self._look().anonymous + self._libraries

    def peak_held(self) -> int:
        self._look()
        return self._peak_anonymous + self._libraries

    def peak_resident(self) -> int:
        """Return the most that was seen in RAM at one time, with mapped pages."""
        return self._peak_resident

    def relieve(self) -> None:
        """Evict mapped pages once they fill half the room that is left. For the thread that runs the user's code."""
        usage = self._look()
        if 2 * usage.total > self.ceiling + usage.anonymous + self._libraries:
            mapped.evict_all()
            if self.held() > self.ceiling:
                trim_heap()

    @contextmanager
    def in_step(self) -> Iterator[None]:
        self._in_step += 1
        try:
            yield
        finally:
            self._in_step -= 1

    def watch(self, always: bool, alert: bool = False) -> None:
        """Run the threads `always`, or only inside `watching`. When `alert`, look as often as can be."""
        self._always, self._alert = always, alert
        if always or self._watchers:
            self._start()
        else:
            self.stop()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Evict mapped pages as the code inside touches them."""
        self._watchers += 1
        self._start()
        try:
            yield
        finally:
            self._watchers -= 1
            self.watch(self._always, self._alert)

    def _start(self) -> None:
        if not self._threads:
            self._stop.clear()
            self._evicting = threading.Semaphore(0)
            self._threads = [
                threading.Thread(target=target, name="offload-gauge", daemon=True)
                for target in (self._watch, self._evict)
            ]
            for thread in self._threads:
                thread.start()

    def stop(self) -> None:
        self._always = False
        self._stop.set()
        self._evicting.release()
        while self._threads:
            self._threads.pop().join()

    def _look(self) -> system.Usage:
        usage = memory_usage()
        self._peak_anonymous = max(self._peak_anonymous, usage.anonymous)
        self._peak_resident = max(self._peak_resident, usage.total)
        self.peak_total = max(self.peak_total, usage.total)
        return usage

    def _watch(self) -> None:
        pause, trimmed_to, last_crossed = 0.0, 0, -math.inf
        while not self._stop.wait(pause):
            usage = self._look()
            room = self.ceiling - usage.total
            if room < 0 and usage.total - usage.anonymous - self._libraries > tuning.WORTH_RELIEVING:
                mapped.unmap_own()
                self._evicting.release()
            grown = usage.anonymous > trimmed_to + tuning.WORTH_RELIEVING
            if grown and usage.anonymous + self._libraries > self.ceiling:
                trim_heap()
                trimmed_to = self._look().anonymous
            trimmed_to = min(trimmed_to, usage.anonymous)
            if room < 0:
                last_crossed = time.monotonic()
            # Each look takes a core from the model, and a step that has always stayed under the ceiling will again.
            calm = self._in_step and time.monotonic() - last_crossed > _CALM_AFTER
            shortest = _CALM_WAIT if calm else _SHORTEST_WAIT
            pause = _SHORTEST_WAIT if self._alert else min(max(room / _BYTES_PER_SECOND, shortest), _LONGEST_WAIT)

    def _evict(self) -> None:
        """Do the part of an eviction that waits for the disk, so that the watch never pauses."""
        while self._evicting.acquire() and not self._stop.is_set():
            while self._evicting.acquire(blocking=False) and not self._stop.is_set():
                pass
            with suppress(OSError):  # A failed write-back is reported again to the next job on that file.
                mapped.evict_all(from_owner=False)
            if self._stop.is_set():
                return


def peak_of_process() -> int:
    """Return the largest resident set that the process has ever had, or 0 where the system doesn't tell."""
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()) if system.LINUX else None
    return int(found[1]) << 10 if found else 0


class DeviceGauge:
    """Reads an accelerator's allocator. What it caches counts, since no other process can use that.

    The allocator's peak statistics are the user's, and are never reset. It keeps what it has reserved until its cache
    is emptied, so what it has reserved now is the peak since then.
    """

    def __init__(self, index: int) -> None:
        self._index = index
        self.peak_total = self._peak = 0
        self._earlier_peak = torch.accelerator.max_memory_reserved(index)

    def reset(self) -> None:
        """Forget the peak of `held`."""
        self.empty_cache()
        self._peak = 0

    def empty_cache(self) -> None:
        self.peak_held()
        with torch.accelerator.device_index(self._index):
            torch.accelerator.empty_cache()

    @contextmanager
    def ignoring_peaks(self) -> Iterator[None]:
        """See `HostGauge.ignoring_peaks`."""
        peak = self.peak_held()
        try:
            yield
        finally:
            self.empty_cache()
            self._peak = peak

    def held(self) -> int:
        return torch.accelerator.memory_reserved(self._index)

    def lacks_room(self, nbytes: int, ceiling: int) -> bool:
        """Tell whether a new tensor may take the allocator past `ceiling`. Its cache is taken to be half fragments."""
        stats = torch.accelerator.memory_stats(self._index)
        reserved, allocated = (stats.get(f"{name}_bytes.all.current", 0) for name in ("reserved", "allocated"))
        return reserved + nbytes > ceiling and reserved - allocated < 2 * nbytes

    def peak_held(self) -> int:
        stats = torch.accelerator.memory_stats(self._index)
        now, peak = (stats.get(f"reserved_bytes.all.{name}", 0) for name in ("current", "peak"))
        if peak != self._earlier_peak:  # A new record is ours, even if somebody has emptied the cache since.
            now = self._earlier_peak = peak
        self._peak, self.peak_total = max(self._peak, now), max(self.peak_total, now)
        return self._peak

    peak_resident = peak_held
