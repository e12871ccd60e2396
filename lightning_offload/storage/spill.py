"""Keep code that we don't control under a ceiling, by putting the tensors that it makes on disk."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_offload.compat.torch import EagerDispatchMode, plain_torch, storage_id, tree_leaves, tree_map_only
from lightning_offload.planning import tuning
from lightning_offload.storage import mapped
from lightning_offload.storage.gauge import HostGauge
from lightning_offload.storage.heap import trim_heap
from lightning_offload.storage.host import Host
from lightning_offload.storage.tensors import has_storage, is_aliased, is_dense, same_order

aten = torch.ops.aten
UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_OVERWRITING = {aten.copy_.default, aten.normal_.default, aten.uniform_.default, aten.fill_.Scalar, aten.zero_.default}


class Spill(EagerDispatchMode):
    """Once the process holds `threshold` bytes, new CPU tensors are moved to disk before anybody else sees them."""

    def __init__(self, host: Host, gauge: HostGauge, threshold: int, advance: Callable[[int], object] | None) -> None:
        """`advance` is told the bytes of each large tensor that is made or written."""
        super().__init__()
        self._advance = advance
        self._host, self._gauge, self._threshold = host, gauge, threshold
        self._untouched = self._freed = 0
        self._start, self._pid = gauge.held(), os.getpid()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if os.getpid() != self._pid or not hasattr(func, "is_view"):  # A forked child, or a higher-order operator.
            return func(*args, **kwargs)
        result = args[0] if func in _OVERWRITING and self._overwrite(func, args, kwargs) else func(*args, **kwargs)
        if func.is_view:
            return result
        with plain_torch():
            inputs = [each for each in tree_leaves((args, kwargs)) if _is_large(each)]
            if not inputs and not any(map(_is_large, tree_leaves(result))):
                return result
            mapped.borrow(each.untyped_storage() for each in inputs)
            known = set(map(storage_id, inputs))

            def place(output: Tensor) -> Tensor:
                if not _is_large(output) or storage_id(output) in known or not is_dense(output) or is_aliased(output):
                    return output
                return self._place(output, func.overloadpacket in UNINITIALISED)

            result = tree_map_only(Tensor, place, result)
            self._gauge.relieve()
            if self._advance and func.overloadpacket not in UNINITIALISED and _is_large(result):
                self._advance(result.nbytes)
        return result

    def _overwrite(self, func: Any, args: Any, kwargs: Any) -> bool:
        """Fill a tensor on disk by direct I/O, if possible. A write through its mapping would fault each page in."""
        target = args[0]
        with plain_torch():
            if not (_is_large(target) and is_dense(target) and isinstance(mapped.locate(target), mapped.OwnSpan)):
                return False
            if func is aten.copy_.default:
                source = args[1]
                if not (_is_large(source) and source.shape == target.shape and same_order(source, target)):
                    return False
                if storage_id(source) == storage_id(target):
                    return False
                mapped.borrow([source.untyped_storage()])
            elif self._gauge.held() + 2 * target.nbytes < self._gauge.ceiling:
                # In one piece, so that it draws the same random numbers.
                source = func(torch.empty_like(target), *args[1:], **kwargs)
            else:
                return False
            self._host.copy(target.data, source.data)
        return True

    def _place(self, output: Tensor, uninitialised: bool) -> Tensor:
        # Memory that is not written yet doesn't show in the resident set, and may all be written later.
        held = max(self._gauge.held(), self._start + self._untouched)
        if held + output.nbytes <= self._threshold or output.is_pinned():
            self._untouched += output.nbytes if uninitialised else 0
            return output
        home = self._host.empty_like(output, "disk")
        if not uninitialised:
            self._host.copy(home, output)
            self._freed += output.nbytes
        if self._freed > tuning.TRIM_AFTER:
            self._freed = 0
            trim_heap()
        return home


def _is_large(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and has_storage(value) and value.nbytes >= tuning.TINY
