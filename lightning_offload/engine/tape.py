"""Recompute a block's activations by replaying its operators.

Note [Replay]
Calling a forward twice repeats what it does to Python objects: a key-value cache grows, hooks fire again, counters
move. Replaying the recorded operators repeats only the arithmetic. The tape follows storages, so views and in-place
operators need no special care, and it works on snapshots of what comes from outside, so buffers change only once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_offload.storage.meter import Meter
from lightning_offload.storage.spill import UNINITIALISED
from lightning_offload.storage.tensors import Geometry, has_storage, plain_torch

aten = torch.ops.aten
_RESIZING = {aten.resize_, aten.resize_as_, aten.set_}


class Source(Protocol):
    """Something that can give the bytes of a saved tensor back."""

    def storage(self) -> UntypedStorage: ...


class Outside(NamedTuple):
    """Bytes from outside the block. A replay may write to them only if they are a snapshot."""

    source: Source
    is_snapshot: bool


class _Ref:
    """A tensor on a numbered storage."""

    def __init__(self, number: int, tensor: Tensor) -> None:
        self.number, self.geometry = number, Geometry.of(tensor)


class _Op(NamedTuple):
    func: Any
    arguments: Any
    reads: set[int]
    writes: set[int]
    makes: dict[int, int]  # The number of each new storage, by its position among the results.
    random_state: dict[torch.device, Tensor]
    grad_enabled: bool


class Replayed:
    """A storage that is dropped after forward, and made again when backward first asks for any of its block's."""

    def __init__(self, tape: "Tape", nbytes: int) -> None:
        self._tape, self.nbytes = tape, nbytes
        self.made: UntypedStorage | None = None

    def storage(self) -> UntypedStorage:
        if self.made is None:
            self._tape.replay()
        assert self.made is not None
        return self.made


class Tape(TorchDispatchMode):
    def __init__(self, weight: Callable[[Tensor], Source | None], snapshot: Callable[[Tensor], Outside], meter: Meter):
        super().__init__()
        self._weight, self._snapshot, self._meter = weight, snapshot, meter
        self.complete = True
        self._ops: list[_Op] = []
        self._count = 0
        self._numbers: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._outside: dict[int, Outside] = {}
        self._blank: set[int] = set()
        self._wanted: WeakValueDictionary[int, Replayed] = WeakValueDictionary()

    def source_for(self, storage: UntypedStorage) -> Replayed | None:
        """Return a way to get a storage back, if the recorded operators made it."""
        number = self._numbers.get(storage)
        if number is None or number in self._outside or number in self._blank or not storage.resizable():
            return None
        return self._wanted.setdefault(number, Replayed(self, storage.nbytes()))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.complete or func.is_view:
            return func(*args, **kwargs)
        inputs = tree_leaves((args, kwargs))
        # Other namespaces hold collectives and custom kernels, which may do more than compute.
        if func.namespace != "aten" or func.overloadpacket in _RESIZING or not all(map(_is_plain, inputs)):
            self.complete = False
            return func(*args, **kwargs)
        if torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            arguments = tree_map_only(Tensor, self._refer, (args, kwargs))
            random_state = _random_state(inputs) if torch.Tag.nondeterministic_seeded in func.tags else {}
        result = func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            self._record(func, arguments, random_state, tree_leaves(result))
        return result

    def _refer(self, tensor: Tensor) -> _Ref:
        # Copies of weights lie in reused buffers, so their storage says nothing about their contents.
        weight = self._weight(tensor)
        number = None if weight else self._numbers.get(tensor.untyped_storage())
        if number is not None and number not in self._outside and not tensor.untyped_storage().resizable():
            self.complete = False  # NumPy has been given this memory, and may have written to it.
        if number is None:
            number = self._next_number(None if weight else tensor)
            self._outside[number] = Outside(weight, False) if weight else self._snapshot(tensor)
        return _Ref(number, tensor)

    def _next_number(self, tensor: Tensor | None) -> int:
        self._count += 1
        if tensor is not None:
            self._numbers[tensor.untyped_storage()] = self._count
        return self._count

    def _record(self, func: Any, arguments: Any, random_state: dict[torch.device, Tensor], results: list[Any]) -> None:
        args, kwargs = arguments
        named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        written = [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]
        if named.get("training"):  # BatchNorm's schema doesn't own up to these.
            written += ["running_mean", "running_var"]
        reads, writes = _numbers(arguments), _numbers([named.get(name) for name in written])
        self._blank -= writes
        # Memory that is read but that no operator wrote was filled by a kernel which we can't see.
        if (reads & self._blank and func.overloadpacket not in UNINITIALISED) or not all(map(_is_plain, results)):
            self.complete = False
        if any(not self._outside[number].is_snapshot for number in writes & self._outside.keys()):
            self.complete = False
        if not self.complete:
            return
        makes = {}
        for position, result in enumerate(results):
            if (
                isinstance(result, Tensor)
                and result.untyped_storage() not in self._numbers
                and not self._weight(result)
            ):
                makes[position] = self._next_number(result)
                if func.overloadpacket in UNINITIALISED and result.numel():
                    self._blank.add(makes[position])
        self._ops.append(_Op(func, arguments, reads, writes, makes, random_state, torch.is_grad_enabled()))

    def replay(self) -> None:
        """Make the storages that backward still waits for, running only the operators that lead to them."""
        wanted = dict(self._wanted)
        needed, ops = set(wanted), []
        for op in reversed(self._ops):
            if needed & (op.writes | set(op.makes.values())):
                ops.append((op, op.reads - needed))  # With the storages that it is the last to read.
                needed |= op.reads
        changed = set().union(*(op.writes for op, _ in ops))
        storages: dict[int, UntypedStorage] = {}

        def tensor_at(ref: _Ref) -> Tensor:
            if ref.number not in storages:
                storage = self._outside[ref.number].source.storage()
                storages[ref.number] = storage.clone() if ref.number in changed else storage
            return ref.geometry.over(storages[ref.number])

        with self._meter.timing("recompute"), plain_torch():
            for op, finished in reversed(ops):
                args, kwargs = tree_map_only(_Ref, tensor_at, op.arguments)
                with _random_state_of(op.random_state), torch.set_grad_enabled(op.grad_enabled):
                    results = tree_leaves(op.func(*args, **kwargs))
                storages |= {
                    number: results[at].untyped_storage() for at, number in op.makes.items() if number in needed
                }
                for number in finished:
                    del storages[number]
        for number, replayed in wanted.items():
            if storages[number].nbytes() != replayed.nbytes:
                raise RuntimeError(
                    "A block gave a tensor of another size when it was recomputed, so one of its kernels is not"
                    ' deterministic. Pass activations="offload".'
                )
            replayed.made = storages[number]
        self._ops, self._outside = [], {}


def _is_plain(value: Any) -> bool:
    return has_storage(value) if isinstance(value, Tensor) else not isinstance(value, torch.Generator)


def _numbers(arguments: Any) -> set[int]:
    return {leaf.number for leaf in tree_leaves(arguments) if isinstance(leaf, _Ref)}


def _random_state(inputs: list[Any]) -> dict[torch.device, Tensor]:
    devices = {
        each.device if isinstance(each, Tensor) else each for each in inputs if isinstance(each, Tensor | torch.device)
    }
    return {device: _get_state(device) for device in devices or {torch.device("cpu")}}


def _get_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _set_states(states: dict[torch.device, Tensor]) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def _random_state_of(states: dict[torch.device, Tensor]) -> Iterator[None]:
    now = {device: _get_state(device) for device in states}
    _set_states(states)
    try:
        yield
    finally:
        _set_states(now)
