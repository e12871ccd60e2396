"""Keep code that we don't control under a ceiling, by putting the tensors that it makes on disk."""

import os
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_offload.compat.torch import (
    EagerDispatchMode,
    operator_schema,
    plain_torch,
    storage_id,
    tree_leaves,
    tree_map_only,
)
from lightning_offload.planning import tuning
from lightning_offload.planning.sizes import Place
from lightning_offload.storage import mapped
from lightning_offload.storage.gauge import HostGauge
from lightning_offload.storage.heap import trim_heap
from lightning_offload.storage.host import Host
from lightning_offload.storage.tensors import has_storage, is_aliased, is_dense, place_of, same_order

aten = torch.ops.aten
UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_OVERWRITING = {aten.copy_.default, aten.normal_.default, aten.uniform_.default, aten.fill_.Scalar, aten.zero_.default}
_COPYING = UNINITIALISED | {aten.clone, aten._to_copy, aten.zeros, aten.zeros_like, aten.new_zeros}
# The shares of the room for the tensors that hooks make.
_FOR_COPIES, _FOR_RESULTS = 0.1, 0.4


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
        if func.is_view:
            return func(*args, **kwargs)
        if (each_args := _for_each_tensor(func, args, kwargs)) is None:
            return self._run(func, args, kwargs)
        results = [self._run(func, each, kwargs) for each in each_args]
        return None if results[0] is None else [result for (result,) in results]

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if (result := self._straight_to_disk(func, args, kwargs)) is not None:
            return result
        result = args[0] if func in _OVERWRITING and self._overwrite(func, args, kwargs) else func(*args, **kwargs)
        with plain_torch():
            self._note(result, func.overloadpacket)
            inputs = [each for each in tree_leaves((args, kwargs)) if _is_large(each)]
            if not inputs and not any(map(_is_large, tree_leaves(result))):
                return result
            mapped.borrow(each.untyped_storage() for each in inputs)
            known = set(map(storage_id, inputs))

            def place(output: Tensor) -> Tensor:
                if not _is_large(output) or storage_id(output) in known or not is_dense(output) or is_aliased(output):
                    return output
                return self._place(output, func.overloadpacket)

            result = tree_map_only(Tensor, place, result)
            self._gauge.relieve()
            if self._advance and func.overloadpacket not in UNINITIALISED and _is_large(result):
                self._advance(result.nbytes)
        return result

    def _straight_to_disk(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        """Write a result that RAM can't hold even for a moment, such as all gradients in one vector, to its home."""
        if not (func is aten.cat.default or torch.Tag.pointwise in func.tags) or "out" in kwargs:
            return None
        packet = func.overloadpacket
        with plain_torch():
            inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
            if not any(map(_is_large, inputs)) or not all(each.is_cpu and has_storage(each) for each in inputs):
                return None
            sizes = [each.nbytes for each in inputs]
            if self._holds(sum(sizes) if packet is aten.cat else max(sizes)) or "out" not in packet.overloads():
                return None
            meta_args, meta_kwargs = tree_map_only(Tensor, lambda each: each.to("meta"), (args, kwargs))
            if not isinstance(like := func(*meta_args, **meta_kwargs), Tensor) or not like.numel():
                return None
            home = self._host.empty_like(like, "disk")
            mapped.borrow(each.untyped_storage() for each in inputs)
        return home.copy_(args[0]) if packet is aten.clone else packet(*args, **kwargs, out=home)

    def _overwrite(self, func: Any, args: Any, kwargs: Any) -> bool:
        """Fill a tensor on disk by direct I/O, if possible. A write through its mapping would fault each page in."""
        target = args[0]
        with plain_torch():
            span = mapped.locate(target) if _is_large(target) and is_dense(target) else None
            if not (isinstance(span, mapped.OwnSpan) and self._may_write(span)):
                return False
            if func is aten.copy_.default:
                source = args[1]
                if not (_is_large(source) and source.shape == target.shape and same_order(source, target)):
                    return False
                if storage_id(source) == storage_id(target):
                    return False
                mapped.borrow([source.untyped_storage()])
            elif self._holds(2 * target.nbytes):
                # In one piece, so that it draws the same random numbers.
                source = func(torch.empty_like(target), *args[1:], **kwargs)
            else:
                return False
            self._host.copy(target.data, source.data)
        return True

    def _note(self, result: Any, operator: Any) -> None:
        """Hear of each operator's result."""

    def _holds(self, nbytes: int) -> bool:
        """Tell whether RAM has room for a tensor on its way to the disk."""
        return self._gauge.held() + nbytes < self._gauge.ceiling

    def _may_write(self, span: mapped.OwnSpan) -> bool:
        """Tell whether no other thread is writing to the pages at the ends of a span."""
        return True

    def _admit(self, output: Tensor, operator: Any) -> bool:
        """Let a new tensor stay in RAM if there is room, and count it."""
        # Memory that is not written yet doesn't show in the resident set, and may all be written later.
        held = max(self._gauge.held(), self._start + self._untouched)
        fits = held + output.nbytes <= self._threshold
        self._untouched += output.nbytes if fits and operator in UNINITIALISED else 0
        return fits

    def _place(self, output: Tensor, operator: Any) -> Tensor:
        if self._admit(output, operator) or output.is_pinned():
            return output
        home = self._host.empty_like(output, "disk")
        if operator not in UNINITIALISED:
            self._host.copy(home, output)
            self._freed += output.nbytes
        if self._freed > tuning.TRIM_AFTER:
            self._freed = 0
            trim_heap()
        return home


class SpillInHooks(Spill):
    """For the user's code between the parts of a step, where the plan has given the RAM away.

    The heap keeps a step's freed pages, so what the process holds says nothing. Instead it counts the tensors that were
    made under it and still live. Copies tend to stay, and other results tend to be temporaries, so each kind has a
    share of the room: a copy of the model must not send the arithmetic of every later step to the disk.
    """

    def __init__(
        self, host: Host, gauge: HostGauge, room: Callable[[], int], make_room: Callable[[int, int], None]
    ) -> None:
        """`room` returns the RAM that the plan isn't using at the moment. `make_room` takes a device and bytes."""
        super().__init__(host, gauge, 0, None)
        self._room, self._make_room = room, make_room
        self._live: Counter[tuple[Place, bool]] = Counter()  # By place, and by whether they are copies.

    @property
    def copies_in_ram(self) -> int:
        return self._live["cpu", True]

    def live(self, place: Place) -> int:
        """Return the bytes in a place that were made under this mode and are still in use."""
        return self._live[place, True] + self._live[place, False]

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        with plain_torch():
            like = args[0] if args and isinstance(args[0], Tensor) else None
            if (
                like is not None
                and has_storage(like)
                and like.nbytes >= tuning.TINY
                and not operator_schema(func).is_mutable
            ):
                device = kwargs.get("device") or like.device
                if device.type not in ("cpu", "meta"):
                    self._make_room(device.index or 0, like.nbytes)
        return super()._run(func, args, kwargs)

    def _note(self, result: Any, operator: Any) -> None:
        # A tensor on a device can't go elsewhere, but the next plan can make room for it.
        on_device = operator in _COPYING and isinstance(result, Tensor) and not (result.is_cpu or result.is_meta)
        if on_device and has_storage(result) and result.nbytes >= tuning.TINY:
            self._count(result, is_copy=True)

    def _holds(self, nbytes: int) -> bool:
        return self.live("cpu") + nbytes < self._room()

    def _may_write(self, span: mapped.OwnSpan) -> bool:
        return span.nbytes == span.region.used

    def _admit(self, output: Tensor, operator: Any) -> bool:
        is_copy = operator in _COPYING
        fits = self._live["cpu", is_copy] + output.nbytes <= self._room() * (_FOR_COPIES if is_copy else _FOR_RESULTS)
        if fits:
            self._count(output, is_copy)
        return fits

    def _count(self, tensor: Tensor, is_copy: bool) -> None:
        storage, kind = tensor.untyped_storage(), (place_of(tensor.device), is_copy)
        self._live[kind] += storage.nbytes()
        weakref.finalize(storage, self._live.subtract, {kind: storage.nbytes()}).atexit = False


def _for_each_tensor(func: Any, args: Any, kwargs: Any) -> list[tuple[Any, ...]] | None:
    """Split a foreach operator's arguments, since it would make a result for every weight before any could leave."""
    if not func.name().startswith("aten::_foreach_") or not isinstance(args[0], list | tuple) or "out" in kwargs:
        return None
    with plain_torch():
        lists = [each for each in args if isinstance(each, list | tuple)]
        packed = any(isinstance(each, Tensor) and each.ndim for each in args)  # A scalar for each, in one tensor.
        if packed or len(set(map(len, lists))) > 1 or not any(map(_is_large, args[0])):
            return None
    indices = range(len(args[0]))
    return [tuple([each[index]] if isinstance(each, list | tuple) else each for each in args) for index in indices]


def _is_large(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and has_storage(value) and value.nbytes >= tuning.TINY
