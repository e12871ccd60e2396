"""Recompute a block's activations by replaying its operators.

Note [Replay]
Calling a forward twice repeats what it does to Python objects: a key-value cache grows, hooks fire again, counters
move. Replaying the recorded operators repeats only the arithmetic. The tape follows storages, so views and in-place
operators need no special care, and it works on snapshots of what comes from outside, so buffers change only once.

A replay gives the same tensors if the tape has seen every write. So a tape counts as complete only if all its operators
are ATen's, on plain tensors, and nobody has asked for an address. Native code could still take one unseen, so each
block's first tape, and any with other operators, is also replayed at once and compared.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from lightning_offload.activations.saved import Source
from lightning_offload.compat.torch import EagerDispatchMode, internal, is_traced, operator_schema, plain_torch
from lightning_offload.runtime.access import ADDRESSES
from lightning_offload.storage.meter import Meter
from lightning_offload.storage.spill import UNINITIALISED
from lightning_offload.storage.tensors import flat_over, has_storage, view_of

aten = torch.ops.aten
_PLAIN = frozenset({int, float, bool, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format})
_RESIZING = {aten.resize_, aten.resize_as_, aten.set_}
_ADDRESSES = ADDRESSES | {"untyped_storage", "storage", "numpy", "__array__", "__dlpack__", "share_memory_"}


class Outside(NamedTuple):
    """Bytes from outside the block, from byte `start` of their storage on. A replay may write only to a snapshot."""

    source: Source
    is_snapshot: bool
    start: int | None = None  # None for the whole storage.


@dataclass(slots=True)
class _Ref:
    """A tensor on a numbered storage."""

    number: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


@dataclass(slots=True)
class _Op:
    func: Any
    args: list[Any]
    kwargs: dict[str, Any]
    reads: set[int]
    writes: Collection[int]
    makes: dict[int, int]  # The number of each new storage, by its position among the results.
    random_state: dict[torch.device, Tensor] | None
    grad_enabled: bool


class _Traits(NamedTuple):
    is_view: bool
    is_known: bool
    written: tuple[tuple[int, str], ...]  # Positions and names of arguments.
    is_random: bool
    is_blank: bool


@cache
def traits_of(func: Any) -> _Traits:
    schema = operator_schema(func)
    # Other namespaces hold collectives, custom kernels and higher-order operators, which may do more than compute.
    if schema is None or func.namespace != "aten" or func.overloadpacket in _RESIZING:
        return _Traits(False, False, (), False, False)
    written = tuple(
        (position, each.name)
        for position, each in enumerate(schema.arguments)
        # BatchNorm's schema doesn't own up to its statistics.
        if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_")
    )
    is_view = func.is_view or torch.Tag.inplace_view in func.tags
    return _Traits(
        is_view, True, written, torch.Tag.nondeterministic_seeded in func.tags, func.overloadpacket in UNINITIALISED
    )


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


class AddressWatch(TorchFunctionMode):
    """Marks a tape as incomplete when the block asks for an address, through which it could write unseen."""

    def __init__(self, tape: "Tape") -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            torch.compiler.is_compiling()
            or is_traced()
            or (name := getattr(func, "__name__", "")) in _ADDRESSES
            or (
                name == "__get__" and getattr(func.__self__, "fget", None) is Tensor.__cuda_array_interface__.fget  # type: ignore[attr-defined]
            )
        ):
            self._tape.complete = False
        return func(*args, **kwargs) if kwargs else func(*args)


class Tape(EagerDispatchMode):
    """The operators of one call of a block: see Note [Replay]."""

    def __init__(self, outside: Callable[[Tensor], Outside | None], meter: Meter) -> None:
        """`outside` takes care of a tensor that no recorded operator has made, or returns None if it can't."""
        super().__init__()
        self._take, self._meter = outside, meter
        self.complete = True
        self._ops: list[_Op] = []
        self._count = 0
        self._numbers: dict[ref[UntypedStorage], int] = {}
        self._outside: dict[int, Outside] = {}
        self._blank: set[int] = set()
        self._wanted: WeakValueDictionary[int, Replayed] = WeakValueDictionary()

    @property
    def signature(self) -> int:
        return hash(tuple(op.func for op in self._ops))

    def number_of(self, storage: UntypedStorage) -> int | None:
        """Return the number of a storage that the recorded operators have made."""
        number = self._numbers.get(ref(storage))
        return None if number in self._outside or number in self._blank or not storage.resizable() else number

    def source_for(self, number: int, nbytes: int) -> Replayed:
        return self._wanted.setdefault(number, Replayed(self, nbytes))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, traits_of(func)
        self.complete &= traits.is_known
        if traits.is_view or not self.complete:
            return func(*args, **kwargs)
        reads: set[int] = set()
        with internal():
            noted = [each if type(each) in _PLAIN else self._note(each, reads) for each in args]
            named = {name: each if type(each) in _PLAIN else self._note(each, reads) for name, each in kwargs.items()}
            random_state = _random_state([*args, *kwargs.values()]) if traits.is_random else None
        result = func(*args, **kwargs)
        writes = self._note_writes(traits, noted, named) if traits.written else ()
        # Memory that is read but that no operator wrote was filled by a kernel which we can't see.
        if self._blank and reads & self._blank and not traits.is_blank:
            self.complete = False
        with internal():
            makes = self._number_results(_listed(result), traits.is_blank)
        self._ops.append(_Op(func, noted, named, reads, writes, makes, random_state, torch.is_grad_enabled()))
        return result

    def _note_writes(self, traits: _Traits, noted: list[Any], named: dict[str, Any]) -> set[int]:
        writes: set[int] = set()
        for position, name in traits.written:
            value = noted[position] if position < len(noted) else named.get(name)
            writes.update(each.number for each in (value if type(value) is list else [value]) if type(each) is _Ref)
        self._blank -= writes
        self.complete &= not any(map(self._is_read_only, writes))
        return writes

    def _is_read_only(self, number: int) -> bool:
        return number in self._outside and not self._outside[number].is_snapshot

    def _note(self, value: Any, reads: set[int]) -> Any:
        if not isinstance(value, Tensor):
            self.complete &= not isinstance(value, torch.Generator)
            return [self._note(each, reads) for each in value] if type(value) in (list, tuple) else value
        if not has_storage(value):
            self.complete = False
            return None
        storage, offset = value.untyped_storage(), int(value.storage_offset())
        number = self._numbers.get(ref(storage))
        if number is None:
            if (outside := self._take(value)) is None:
                self.complete = False
                return None
            number = self._count = self._count + 1
            self._outside[number] = outside
            if outside.start is not None:
                offset -= outside.start // value.itemsize
            elif outside.is_snapshot:  # Copies of weights lie in reused buffers, whose storage says nothing.
                self._numbers[ref(storage)] = number
        reads.add(number)
        return _Ref(number, value.dtype, value.shape, value.stride(), offset)

    def _number_results(self, results: list[Any], blank: bool) -> dict[int, int]:
        makes = {}
        for position, result in enumerate(results):
            if not isinstance(result, Tensor):
                continue
            if not has_storage(result):
                self.complete = False
            elif ref(storage := result.untyped_storage()) not in self._numbers and "origin" not in vars(storage):
                makes[position] = self._numbers[ref(storage)] = self._count = self._count + 1
                if blank and result.numel():
                    self._blank.add(self._count)
        return makes

    def reproduces(self, expected: dict[int, UntypedStorage]) -> bool:
        """Replay now, and tell whether that gives the same bytes. Each storage is freed once it is compared."""
        made = self._run(set(expected))
        return all([torch.equal(flat_over(storage), flat_over(expected[number])) for number, storage in made])  # noqa: C419

    def replay(self) -> None:
        """Make the storages that backward still waits for."""
        wanted = dict(self._wanted)
        with self._meter.timing("recompute"), plain_torch():
            for number, storage in self._run(set(wanted)):
                if storage.nbytes() != wanted[number].nbytes:
                    raise RuntimeError(
                        "A block gave a tensor of another size when it was recomputed, so one of its kernels is not"
                        ' deterministic. Pass activations="offload".'
                    )
                wanted[number].made = storage
        self._meter.shortcuts["replay"] += 1
        self._ops, self._outside = [], {}

    def _run(self, wanted: set[int]) -> Iterator[tuple[int, UntypedStorage]]:
        """Run only the operators that lead to the wanted storages, and yield each of those after its last use."""
        needed, seen, ops = set(wanted), set[int](), []
        for op in reversed(self._ops):
            touched = {*op.writes, *op.makes.values()}
            if not needed.isdisjoint(touched):
                needed |= op.reads
                last = ((op.reads | touched) & needed) - seen
                seen |= last
                ops.append((op, last))
        changed = set().union(*(op.writes for op, _ in ops))
        tensors: dict[int, Tensor] = {}  # One on each storage.

        def restored(value: Any) -> Any:
            if type(value) is not _Ref:
                return [restored(each) for each in value] if type(value) is list else value
            if (tensor := tensors.get(value.number)) is None:
                storage = self._outside[value.number].source.storage()
                storage = storage.clone() if value.number in changed else storage
            elif tensor.dtype is not value.dtype:
                storage = tensor.untyped_storage()
            elif (tensor.shape, tensor.stride(), tensor.storage_offset()) == (value.shape, value.strides, value.offset):
                return tensor
            else:
                return tensor.as_strided(value.shape, value.strides, value.offset)
            tensor = tensors[value.number] = view_of(storage, value.dtype, value.shape, value.strides, value.offset)
            return tensor

        for op, last in reversed(ops):
            args, kwargs = [restored(each) for each in op.args], {k: restored(each) for k, each in op.kwargs.items()}
            with torch.set_grad_enabled(op.grad_enabled):
                if op.random_state is None:
                    results = _listed(op.func(*args, **kwargs))
                else:
                    with _random_state_of(op.random_state):
                        results = _listed(op.func(*args, **kwargs))
            for at, number in op.makes.items():
                if number in needed:
                    tensors[number] = results[at]
            del args, kwargs, results
            for number in last:
                if number in wanted:
                    yield number, tensors.pop(number).untyped_storage()
                else:
                    del tensors[number]


def _listed(result: Any) -> list[Any]:
    return [leaf for each in result for leaf in _listed(each)] if isinstance(result, (list, tuple)) else [result]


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
