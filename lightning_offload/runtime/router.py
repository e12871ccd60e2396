"""Decide which uses of an offloaded weight run on a stand-in, and which on the weight itself.

Inside its block's forward a weight is, to all appearances, on the block's device. Outside, it is a CPU tensor, and only
the calls that compute with it go to the device: those that autograd records, and those with an operand there.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_offload.compat import torch as compat
from lightning_offload.runtime import access, guards, lookup, stand_ins
from lightning_offload.runtime.access import Access, Guarded
from lightning_offload.runtime.blocks import Block
from lightning_offload.runtime.device import Device
from lightning_offload.runtime.param_group import ParamGroup, Slot
from lightning_offload.runtime.prefetch import Prefetcher
from lightning_offload.runtime.stand_ins import Origin, Use
from lightning_offload.storage.region import region_at
from lightning_offload.storage.tensors import CPU, has_storage, operands

# Runs a function as a block's forward, or as a part of it: (block, func, args, kwargs, whole).
Runner = Callable[[Block, Callable[..., Any], Any, Any, bool], Any]

# Autocast casts the second argument of these, and they use it in no other way.
_CASTING = frozenset({"linear", "conv1d", "conv2d", "conv3d"})
_ALIASES = frozenset({"data", "detach"})
_STORAGES = frozenset({"untyped_storage", "storage"})
_ABOUT_MEMORY = access.DEVICE_QUERIES | access.ADDRESSES | _ALIASES | _STORAGES | {"is_pinned"}
# These are about the parameter itself, wherever they are called.
_ON_HOST = access.REPLACING | {"autograd.grad", "backward", "__deepcopy__", "__reduce_ex__", "is_shared", "_version"}


class Scope:
    """One call of a block on one thread."""

    def __init__(self, block: Block, modules: Any = ()) -> None:
        self.block, self.modules = block, modules
        self.uses: dict[Slot, Use] = {}
        self.hides_weights = False  # Whether the modules' attributes are stand-ins.
        self.result: Any = None
        self.node = compat.current_node()  # In whose backward it has begun.
        self.cleanups: list[Callable[[], object]] = []

    def end(self) -> None:
        while guards.before_next_use:
            guards.before_next_use.pop()()
        while self.cleanups:
            self.cleanups.pop()()
        while self.uses:
            self.uses.popitem()[1].end(self.result)
        self.result = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scopes: list[Scope] = []


class Router:
    """Hears from the guards of each use of an offloaded weight, and knows which block each thread is running."""

    def __init__(self, prefetchers: dict[Device, Prefetcher], run: Runner, give_up_guards: Callable[[], None]) -> None:
        self._prefetchers, self._run, self.give_up_guards = prefetchers, run, give_up_guards
        self._thread = _Thread()
        self.blocks: dict[ParamGroup, Block] = {}  # The first that uses each group.
        self.in_batch = self.prefers_host = False
        self.loan: Scope | None = None  # For custom code that was given a weight outside its block.
        self.aliased: dict[int, Slot] = {}  # By storage: weights with an alias that were copied in this pass.

    @property
    def scopes(self) -> list[Scope]:
        return self._thread.scopes

    @contextmanager
    def scope(self, block: Block, modules: Any = ()) -> Iterator[Scope]:
        self.end_loan()
        scope, prefetcher, scopes = Scope(block, modules), self._prefetchers[block.device], self._thread.scopes
        prefetcher.visit(block)
        scopes.append(scope)
        try:
            with torch.accelerator.device_index(block.device.device.index):
                yield scope
        finally:
            scopes.pop()
            scope.end()
            if block.is_offloaded:
                torch.clear_autocast_cache()  # It would hold a cast of every weight until the step ends.

    def _scope_of(self, group: ParamGroup) -> Scope | None:
        for scope in reversed(self._thread.scopes):
            if group in scope.block.groups:
                return scope
        return None

    def is_running(self, group: ParamGroup) -> bool:
        return self._scope_of(group) is not None

    def withdraw(self, slot: Slot) -> None:
        """Let the host use a weight, even in the middle of its block's forward."""
        for scope in (*self._thread.scopes, *filter(None, [self.loan])):
            if use := scope.uses.pop(slot, None):
                use.end()

    # Calls that the guards have recognised

    def redirect(self, name: str, func: Any, args: Any, kwargs: Any, guarded: Guarded) -> Any:
        slots = [owner for _, owner in guarded if type(owner) is Slot]
        group = slots[0].group
        if group.device.streams is None:
            if self._cast_of(name, args, slots) is None:
                return NotImplemented
            slots = [guards.owner_of(args[1])]
        elif name == "set data":
            return access.call_on_host(name, func, (args[0], _for_host(args[1])), kwargs, guarded)
        elif name in _ON_HOST or self.prefers_host:
            return NotImplemented
        scope = next(filter(None, (self._scope_of(slot.group) for slot in slots)), None) or self._loan_for(slots)
        if scope is not None:
            return self._call(scope, name, func, args, kwargs, slots, inside=True)
        if group.device.streams is not None and not self._computes(name, args, kwargs, slots):
            return NotImplemented
        with self.scope(self.blocks[slots[0].group]) as scope:
            return self._run(scope.block, self._call, (scope, name, func, args, kwargs, slots, False), {}, False)

    def _computes(self, name: str, args: Any, kwargs: Any, slots: list[Slot]) -> bool:
        if name in _ABOUT_MEMORY or access.is_in_place(name, kwargs) or "out" in kwargs:
            return False
        with compat.internal():
            if self.in_batch and torch.is_grad_enabled() and any(slot.param.requires_grad for slot in slots):
                return True
            return not all(each.is_cpu for each in operands((*args, *kwargs.values())))

    def _cast_of(self, name: str, args: Any, slots: list[Slot]) -> torch.dtype | None:
        """Return the dtype that autocast would give the weight of this call, if the engine may do that cast itself.

        Its copy isn't saved for backward but made again, which is right if every write to the weight meets a guard.
        """
        if name not in _CASTING or len(args) < 2 or (slot := guards.owner_of(args[1])) not in slots:
            return None
        kind = slot.group.device.device.type
        if slot.group.dtype != torch.float32 or not torch.is_autocast_enabled(kind) or compat.is_traced():
            return None
        # Once for a batch, since a checkpoint's second run must save the same tensors as its first.
        if slot.cast_pass != slot.group.device.passes and not compat.in_backward():
            slot.cast_pass, slot.is_cast_by_us = slot.group.device.passes, slot.group.is_exclusive()
        return torch.get_autocast_dtype(kind) if slot.is_cast_by_us else None

    def _call(self, scope: Scope, name: str, func: Any, args: Any, kwargs: Any, slots: list[Slot], inside: bool) -> Any:
        if name in access.DEVICE_QUERIES:
            with compat.internal():
                return func(torch.empty(0, device=slots[0].group.device.device), *args[1:])
        if (
            name == "embedding"
            and slots[0].group in scope.block.tables
            and lookup.is_lookup(func, args, kwargs, slots[0])
        ):
            return lookup.look_up(args[0], slots[0], **kwargs)
        if (dtype := self._cast_of(name, args, slots)) is not None:
            slot = guards.owner_of(args[1])
            if slot not in scope.uses or not scope.uses[slot].may_be_edited:
                args = (args[0], self._cast(slot, dtype), *args[2:])
                slots.remove(slot)
        if not slots:
            return func(*args, **kwargs)
        uses = [self.use(scope, slot) for slot in slots]
        copies = {id(use.slot.param): use.tensor for use in uses}
        written = access.may_write(name, func, args, kwargs, [slot.param for slot in slots])
        for use in uses:
            if name in _ALIASES or name in _STORAGES:
                use.is_exposed = use.has_views = True  # No guard hears of the views that are taken from here.
            if name in _ALIASES or name in _STORAGES or id(use.slot.param) in written:
                use.detach_from_origin()
            if name.startswith("_foreach_") and id(use.slot.param) in written:
                use.is_exposed = True  # Under a dispatch mode, these raise no version.
        result = func(*_replaced(args, copies), **{key: _replaced(value, copies) for key, value in kwargs.items()})
        if name in _ALIASES:
            uses[0].aliases.append(weakref.ref(result))
        elif name not in _CASTING:
            for each in result if type(result) in (tuple, list) else (result,):
                if isinstance(each, Tensor) and (each is not uses[0].tensor or not inside):
                    uses[0].note_view(each, inside)
        return next((use.slot.param for use in uses if inside and use.tensor is result), result)

    def origin(self, slot: Slot, dtype: torch.dtype | None) -> Origin:
        scope = self._scope_of(slot.group)
        block = self.blocks[slot.group] if scope is None else scope.block
        return Origin(slot, dtype, block, self._prefetchers[block.device])

    def _cast(self, slot: Slot, dtype: torch.dtype) -> Tensor:
        slot.group.device.host.meter.shortcuts["cast_weight"] += 1
        slot.group.device.cast_dtype = dtype
        with compat.plain_torch():
            cast, trains = self.origin(slot, dtype).copy(), slot.param.requires_grad
        return stand_ins.link(slot, cast) if trains and torch.is_grad_enabled() else cast

    def use(self, scope: Scope, slot: Slot, linked: bool = False) -> Use:
        """Return the stand-in for a weight in a scope. It is `linked` to its parameter whenever autograd is on."""
        linked = linked or torch.is_grad_enabled()
        use = scope.uses.get(slot)
        # No call tells of a write to an address, so an earlier copy serves only if the forward has made it its own.
        if use is None or (slot.gave_address and not (use.has_views or use.may_be_edited or scope.hides_weights)):
            use = scope.uses[slot] = Use.begin(self.origin(slot, None), linked)
        elif linked:
            with compat.internal():
                relink = use.tensor.grad_fn is None and slot.param.requires_grad
            if relink:
                use.link()
        return use

    def watch_aliases(self, group: ParamGroup) -> None:
        with compat.internal():
            self.aliased |= {compat.storage_id(slot.param): slot for slot in group.slots}

    def before_alias_use(self, tensors: Iterator[Tensor]) -> None:
        """A pass that writes through an alias of its weight must go on with the new values."""
        with compat.internal():
            slots = [self.aliased.get(compat.storage_id(each)) for each in tensors if _is_alias(each)]
        for slot in filter(None, slots):
            slot.before(slot.param, Access.WRITE)

    # Code that the guards can't recognise

    def lend(self, slot: Slot) -> bool:
        """Put a stand-in behind the parameter's own object until the next use, if it is about to be computed with.

        That is how `autograd.Function.apply`, and an extension that takes a tensor, get device memory.
        """
        if slot.group.device.streams is None or self.prefers_host:
            return False
        scope = self._scope_of(slot.group)
        if compat.is_being_compiled():
            return scope is not None and (scope.hides_weights or self._lend_to_compiler(scope, slot))
        # The mode is off inside a torch function, which has been given what it should have.
        if not compat.function_modes_are_on() or (scope is None and not self.in_batch):
            return False
        if scope is None:
            if self.loan is None or slot.group not in self.loan.block.groups:
                self.end_loan()
                self.loan = Scope(self.blocks[slot.group])
            scope = self.loan
        guards.before_next_use.append(_swap(slot.param, self.use(scope, slot).tensor))
        return True

    def _lend_to_compiler(self, scope: Scope, slot: Slot) -> bool:
        """Serve a compiled function in a block that isn't. From the block's next call on, its weights are hidden."""
        scope.block.is_compiled = True
        with torch.enable_grad():
            swap_back = _swap(slot.param, self.use(scope, slot, linked=True).tensor)
        guards.unguard(slot.param)
        scope.cleanups += [lambda: guards.guard(slot.param, slot), swap_back]
        return True

    def _loan_for(self, slots: list[Slot]) -> Scope | None:
        """Return the scope for a weight that the forward or backward of a custom function uses outside its block."""
        if not in_custom_function():
            self.end_loan()
        elif self.loan is None and self.in_batch and not torch.is_inference_mode_enabled():
            self.loan = Scope(self.blocks[slots[0].group]) if slots[0].group.device.streams else None
        return self.loan

    def end_earlier_loan(self) -> None:
        """Autograd goes from node to node without a call that we hear, and the last one may have edited its loan."""
        if self.loan is not None and self.loan.node is not compat.current_node():
            self.end_loan()

    def end_loan(self) -> None:
        if (loan := self.loan) is not None:
            self.loan = None
            loan.end()


def in_custom_function() -> bool:
    return compat.in_custom_forward() or compat.custom_function_of(compat.current_node()) is not None


def _swap(param: Tensor, stand_in: Tensor) -> Callable[[], None]:
    """Exchange the contents of two tensors, and return the function that exchanges them back."""
    with compat.plain_torch():
        views = [param.view_as(param), stand_in.view_as(stand_in)]
        compat.swap_contents(param, stand_in)

    def swap_back() -> None:
        with compat.internal():
            compat.swap_contents(param, stand_in)
        views.clear()

    return swap_back


def _replaced(value: Any, copies: dict[int, Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_replaced(each, copies) for each in value])
    return copies.get(id(value), value)


def _is_alias(tensor: Tensor) -> bool:
    return not guards.is_guarded(tensor) and tensor.is_cpu and has_storage(tensor)


def _for_host(value: Any) -> Any:
    """Return what `param.data = value` should get. It came by `.to(param.device)` or `.to(self.device)`, and either
    way was meant as a copy, unless it is one of the model's own tensors."""
    with compat.plain_torch():
        if not isinstance(value, Tensor) or (value.is_cpu and has_storage(value) and region_at(value.data_ptr())):
            return value
    return value.detach().to(CPU, copy=True)
