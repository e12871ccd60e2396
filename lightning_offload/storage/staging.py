"""Device memory for what is on its way: one allocation, lent out in turn, so that it can't fragment the allocator."""

import threading
from dataclasses import dataclass, field

import torch
from torch import UntypedStorage

from lightning_offload.compat.torch import storage_users
from lightning_offload.storage.streams import CopyStreams
from lightning_offload.storage.system import round_up

ALIGNMENT = 512


@dataclass(eq=False)
class Lease:
    """A part of the buffer. Its holder waits for the events in `after` before it writes, and then replaces them."""

    storage: UntypedStorage
    start: int | None  # None for memory that had to come from torch's allocator.
    stop: int
    after: list[torch.Event] = field(default_factory=list)
    returned: bool = False


class StagingBuffer:
    """A ring, so that the memory which is lent next is that whose last user has had the longest to finish."""

    def __init__(self, streams: CopyStreams, nbytes: int, rewinds: bool = False) -> None:
        """One that `rewinds` starts from its beginning whenever it is empty, so that a whole block fits again."""
        self._streams, self.nbytes, self._rewinds = streams, nbytes, rewinds
        self._memory = self._allocate(nbytes)
        self._lock = threading.RLock()
        self._lent: list[Lease] = []
        # Ranges whose last users may still be at work. The allocator may have given us memory that kernels still use.
        self._recent: list[tuple[int, int, list[torch.Event]]] = [(0, nbytes, [streams.now()])] if nbytes else []
        self._cursor = 0

    def _allocate(self, nbytes: int) -> UntypedStorage:
        return torch.empty(nbytes, dtype=torch.uint8, device=self._streams.device).untyped_storage()

    def _find(self, nbytes: int) -> tuple[int, int] | None:
        self._reclaim()
        size = round_up(nbytes, ALIGNMENT)
        taken = [(each.start, each.stop) for each in self._lent if each.start is not None]
        for start in (0 if self._rewinds and not taken else self._cursor, 0, *(stop for _, stop in taken)):
            stop = start + size
            if stop <= self.nbytes and all(stop <= low or high <= start for low, high in taken):
                return start, stop
        return None

    def has_room(self, nbytes: int) -> bool:
        with self._lock:
            return self._find(nbytes) is not None

    def take(self, nbytes: int) -> Lease | None:
        """Lend memory if there is room."""
        with self._lock:
            if (found := self._find(nbytes)) is None:
                return None
            start, self._cursor = found
            self._lent.append(lease := Lease(self._memory[start : start + nbytes], *found, self._last_users(*found)))
            return lease

    def demand(self, nbytes: int) -> Lease:
        """Lend memory, from torch's allocator if there is no room."""
        with self._lock:
            if (lease := self.take(nbytes)) is None:
                self._lent.append(lease := Lease(self._allocate(nbytes), None, 0, [self._streams.now()]))
            return lease

    def own(self, nbytes: int) -> Lease:
        """Return memory from torch's allocator, which is the holder's until it is retired."""
        return Lease(self._allocate(nbytes), None, nbytes, [self._streams.now()])

    def retire(self, lease: Lease) -> None:
        """End a lease from `own`. The allocator may give its memory to the next kernel, which has to wait for it."""
        self._before_reuse_by_kernels(lease.after)

    def give_back(self, lease: Lease) -> None:
        """End a lease. Its memory is used again once no tensor is on it, and `lease.after` and the kernels are done."""
        with self._lock:
            lease.returned = True
            self._reclaim()

    def close(self) -> None:
        """Let torch's allocator have the memory back. It hands that to later kernels, which must come after ours."""
        with self._lock:
            for events in [each.after for each in self._lent] + [events for _, _, events in self._recent]:
                self._before_reuse_by_kernels(events)
            self._lent, self._recent, self.nbytes, self._memory = [], [], 0, self._allocate(0)

    def _before_reuse_by_kernels(self, events: list[torch.Event]) -> None:
        for event in events:
            self._streams.kernels_wait(event)

    def _reclaim(self) -> None:
        """Free the leases that were given back, once no tensor lies on them any more."""
        for lease in [each for each in self._lent if each.returned and not storage_users(each.storage)]:
            self._lent.remove(lease)
            if lease.start is None:
                self._before_reuse_by_kernels(lease.after)
            else:
                self._recent.append((lease.start, lease.stop, [*lease.after, self._streams.now()]))

    def _last_users(self, start: int, stop: int) -> list[torch.Event]:
        """Return the events that follow the last uses of a range, which the next holder takes over from `_recent`."""
        users, rest = [], []
        for low, high, events in self._recent:
            if low < stop and start < high:
                users += events
            rest += [(a, b, events) for a, b in ((low, min(high, start)), (max(low, stop), high)) if a < b]
        self._recent = rest
        return users
