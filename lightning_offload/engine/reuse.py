"""Spare the model's own activation checkpointing the operators that cost the most to repeat.

Note [Reuse]
A checkpointed block runs twice, and all its Python still does, with whatever that does to buffers and hooks. Only the
CPU kernels of a few pure operators are cached, below autograd and every mode. A result is filed under a hash of its
operands' bytes, so the second run gets it only if it would compute the same.
"""

import ctypes
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage
from xxhash import xxh3_128_intdigest

from lightning_offload.engine.modes import in_backward, operands
from lightning_offload.engine.window import Station, Window
from lightning_offload.shadow import shadow
from lightning_offload.storage.meter import Meter
from lightning_offload.storage.pool import Pool
from lightning_offload.storage.tensors import CPU, has_storage, plain_torch, reach

aten = torch.ops.aten
_PURE = (
    aten.mm,
    aten.addmm,
    aten.bmm,
    aten.baddbmm,
    aten.convolution,
    aten._scaled_dot_product_flash_attention_for_cpu,
)
_KEY = torch._C.DispatchKey.BackendSelect  # The last stop before the device's kernel.
# What it costs to hash the operands twice and copy the result, with room to spare.
_SECONDS_PER_CALL, _SECONDS_PER_BYTE = 2e-4, 6e-11

_Site = tuple[Station | None, int]  # A block, and the number of pure operators that it has run in this step.


class _Worth(NamedTuple):
    seconds: float
    nbytes: int


class _Filed(NamedTuple):
    site: _Site
    worth: _Worth
    result: Any  # None while we only want to learn whether the call comes again.


class _Running(threading.local):
    compute: Callable[[Callable[..., Any], Any, Any, Any], Any] | None = None


_RUNNING = _Running()
_LIBRARY: WeakValueDictionary[None, torch.library.Library] = WeakValueDictionary()
_RETIRED: list[object] = []


def _kernel(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    compute, _RUNNING.compute = _RUNNING.compute, None
    try:
        with torch._C.DisableTorchFunction():
            stock = partial(op.redispatch, keys.remove(_KEY))
            return stock(*args, **kwargs) if compute is None else compute(stock, op, args, kwargs)
    finally:
        _RUNNING.compute = compute


def _library() -> torch.library.Library:
    """Return the registration of the kernels, which lasts for as long as somebody holds it."""
    if (library := _LIBRARY.get(None)) is None:
        library = _LIBRARY[None] = torch.library.Library("aten", "IMPL")
        for op in _PURE:
            library.impl(op.default, torch._disable_dynamo(partial(_kernel, op.default)), _KEY.name, with_keyset=True)
            # Another thread may be on its way into a kernel when the registration ends.
            _RETIRED.append(torch.library.get_kernel(op.default, _KEY))
    return library


class Reuse:
    """Learns which operators of a forward run again in backward, and keeps up to `limit` bytes of their results."""

    def __init__(self, meter: Meter, window: Window) -> None:
        self._meter, self._window = meter, window
        self._enabled, self.limit = False, 0
        self._library: torch.library.Library | None = None
        self._buffers = Pool(_allocate, int, slack=1)
        self._worth: dict[_Site, _Worth] = {}
        self._tried: set[_Site] = set()
        self._filed: dict[Hashable, dict[Hashable, _Filed]] = {}  # By the call's signature, then by its bytes.
        self._ordinals: Counter[Station | None] = Counter()
        self._kept_bytes = 0

    @property
    def nbytes(self) -> int:
        return self._buffers.nbytes

    @property
    def wish(self) -> int:
        """The bytes that are worth more here than as resident state, which would cross the disk twice a step."""
        meter = self._meter
        # Part of that traffic is hidden behind computation so far, and more of it may not be.
        price = 4 * meter.disk_stall / max(meter.disk_read + meter.disk_written, 1)
        return sum(worth.nbytes for worth in self._worth.values() if worth.seconds > price * worth.nbytes)

    def arrange(self, enabled: bool, limit: int) -> None:
        self._enabled = enabled
        self._library = self._library if enabled else None
        self._tried.clear()
        self.limit_to(limit if enabled else 0)

    def limit_to(self, limit: int) -> None:
        self.limit = limit
        if limit < self.nbytes:
            self.begin_pass()
            self._buffers.clear()

    def begin_pass(self) -> None:
        self._filed.clear()
        self._ordinals.clear()
        self._kept_bytes = 0

    def forget(self) -> None:
        self.arrange(False, 0)
        self.begin_pass()
        self._worth.clear()

    def notice_second_run(self) -> None:
        """Start work. A model that never runs a layer during backward doesn't pay for any of this."""
        if self._enabled and self._library is None:
            self._library = _library()

    def watching(self) -> AbstractContextManager[None]:
        """Surround a training step's forward, or its backward."""
        return nullcontext() if self._library is None else shadow(_RUNNING, "compute", self._compute)

    def _compute(self, stock: Callable[..., Any], op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not in_backward():
            return self._first(stock, op, args, kwargs)
        # Backward's own operators run without a graph.
        again = torch.is_grad_enabled() and _are_plain(args, kwargs)
        candidates = self._filed.get(_signature(op, args, kwargs)) if again else None
        if candidates and (filed := candidates.pop(_digest(args, kwargs), None)):
            self._worth[filed.site] = filed.worth
            if filed.result is not None:
                self._kept_bytes -= filed.worth.nbytes
                self._meter.reused += filed.worth.nbytes
                return filed.result
        return stock(*args, **kwargs)

    def _first(self, stock: Callable[..., Any], op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._ordinals[station := self._window.current] += 1
        site, start = (station, self._ordinals[station]), time.perf_counter()
        result = stock(*args, **kwargs)
        seconds = time.perf_counter() - start
        if site in self._tried and site not in self._worth:
            return result
        is_new = site not in self._worth
        self._tried.add(site)
        if not _are_plain(args, kwargs):
            return result
        nbytes = sum(each.nbytes for each in operands([result]))
        seconds -= _SECONDS_PER_CALL + _SECONDS_PER_BYTE * (nbytes + sum(map(reach, operands(args))))
        keeps = not is_new and self._kept_bytes + nbytes <= self.limit
        if seconds > 0 and (keeps or is_new):
            candidates = self._filed.setdefault(_signature(op, args, kwargs), {})
            if (digest := _digest(args, kwargs)) not in candidates:
                candidates[digest] = _Filed(site, _Worth(seconds, nbytes), self._copy(result) if keeps else None)
                self._kept_bytes += nbytes * keeps
        return result

    def _copy(self, result: Any) -> Any:
        """Copy a result, since the block may go on to change it in place."""
        with plain_torch():
            copies = tuple(self._buffers.take(each).copy_(each) for each in operands([result]))
        return copies if isinstance(result, tuple) else copies[0]


def _allocate(nbytes: int) -> UntypedStorage:
    return torch.empty(nbytes, dtype=torch.uint8, device=CPU).untyped_storage()


def _are_plain(args: Any, kwargs: dict[str, Any]) -> bool:
    return all(each.is_cpu and has_storage(each) for each in operands((*args, *kwargs.values())))


def _signature(op: Any, args: Any, kwargs: dict[str, Any]) -> Hashable:
    """Sum up all that a result depends on, apart from the operands' bytes."""
    described = (
        (each.dtype, each.shape, each.stride()) if isinstance(each, Tensor) else repr(each)
        for each in (*args, *kwargs.values())
    )
    return op, *kwargs, *described


def _digest(args: Any, kwargs: dict[str, Any]) -> Hashable:
    return tuple(
        xxh3_128_intdigest((ctypes.c_char * reach(each)).from_address(each.data_ptr()))
        for each in operands((*args, *kwargs.values()))
    )
