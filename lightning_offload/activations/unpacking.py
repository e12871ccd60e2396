"""Keep quantized weights out of what autograd saves, and make them again for backward.

torchao unpacks a weight with ordinary operators, and autograd would save the result, which is much larger.
NF4 saves the wrapper itself. bitsandbytes keeps the packed weight in attributes of its node, past any hook.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from lightning_offload.activations.policy import Activations, outer_hooks
from lightning_offload.activations.recompute import traits_of
from lightning_offload.activations.recording import nodes_since
from lightning_offload.activations.saved import SavedWeight, Source
from lightning_offload.compat import bitsandbytes
from lightning_offload.compat import torch as compat
from lightning_offload.planning.sizes import Place
from lightning_offload.runtime import guards, quantized
from lightning_offload.runtime.access import Access
from lightning_offload.runtime.blocks import Block
from lightning_offload.runtime.device import Device
from lightning_offload.runtime.hook_count import own
from lightning_offload.runtime.param_group import Slot
from lightning_offload.runtime.prefetch import Prefetcher
from lightning_offload.runtime.router import Router
from lightning_offload.runtime.stand_ins import Origin, origin_of
from lightning_offload.shadow import shadow
from lightning_offload.storage.tensors import Geometry, has_storage, place_of


class _View(NamedTuple):
    source: Source
    geometry: Geometry

    def load(self) -> Tensor:
        return self.geometry.over(self.source.storage())


class _Result(NamedTuple):
    """What an operator has made of weights alone."""

    func: Any
    args: list[Any]
    kwargs: dict[str, Any]

    def storage(self) -> UntypedStorage:
        return self.func(*map(_loaded, self.args), **self.kwargs).untyped_storage()


def _loaded(value: Any) -> Any:
    return value.load() if type(value) is _View else value


class _Derivations(compat.EagerDispatchMode):
    """Follows the operators whose only operands are the parts of a weight, or were made from those."""

    def __init__(self, parts: dict[UntypedStorage, SavedWeight]) -> None:
        super().__init__()
        self._sources: WeakKeyDictionary[UntypedStorage, Source] = WeakKeyDictionary(parts)
        self.were_saved = False

    def view_of(self, tensor: Tensor) -> _View | None:
        source = self._sources.get(tensor.untyped_storage()) if has_storage(tensor) else None
        return None if source is None else _View(source, Geometry.of(tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, traits_of(func)
        if traits.is_view:
            return func(*args, **kwargs)
        if traits.written or not traits.is_known:
            with compat.internal():
                written = [args[at] if at < len(args) else kwargs.get(name) for at, name in traits.written]
                self._forget(written if traits.is_known else (args, kwargs))
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        with compat.internal():
            if type(result) is Tensor and not (traits.is_random or traits.is_blank) and has_storage(result):
                noted = [self.view_of(each) or each if isinstance(each, Tensor) else each for each in args]
                others = compat.tree_leaves([[each for each in noted if type(each) is not _View], kwargs])
                if _View in map(type, noted) and not any(isinstance(each, Tensor) for each in others):
                    self._sources.setdefault(result.untyped_storage(), _Result(func, noted, kwargs))
        return result

    def _forget(self, written: Any) -> None:
        for tensor in compat.tree_leaves(written):
            for part in quantized.parts_or_whole(tensor) if isinstance(tensor, Tensor) else ():
                source = self._sources.pop(part.untyped_storage(), None) if has_storage(part) else None
                if isinstance(source, SavedWeight) and self.were_saved:
                    source.before_change(Access.REPLACE)


class Unpacking:
    """Runs blocks like `Activations.run`, and takes part in the forward of each quantized layer in them."""

    def __init__(self, activations: Activations, router: Router, prefetchers: Mapping[Device, Prefetcher]) -> None:
        self._activations, self._router, self._prefetchers = activations, router, prefetchers

    def is_idle(self, blocks: Iterable[Block]) -> bool:
        """Tell whether all that autograd saves without the engine fits, with each wrapped weight in float32."""
        activations, unpacked = self._activations, Counter[Place]()
        with compat.internal():
            for block in blocks:
                weights = (each for layer in block.quantized_layers for each in layer.parameters(recurse=False))
                unpacked[place_of(block.device.device)] += 4 * sum(
                    each.numel() for each in weights if not has_storage(each)
                )
        return activations.is_idle() and all(
            size + activations.needed.peak[place] <= activations.allowance[place] for place, size in (+unpacked).items()
        )

    def _visit(self, block: Block) -> None:
        self._prefetchers[block.device].visit(block)

    def run(self, block: Block, func: Callable[..., Any], args: Any, kwargs: Any, whole: bool) -> Any:
        if not block.quantized_layers or block.is_compiled:
            return self._activations.run(block, func, args, kwargs, whole)
        with ExitStack() as stack:
            for layer in block.quantized_layers:
                if bitsandbytes.has_own_forward(layer):
                    # Its operators can't be replayed, and under a tape their Python kernels would escape autocast.
                    self._activations.recorder.refuse(block)
                    stack.enter_context(shadow(layer, "forward", partial(self._lend, block, layer, layer.forward)))
                elif torch.is_grad_enabled() and "forward" not in vars(layer):
                    stack.enter_context(shadow(layer, "forward", partial(self._follow, block, layer, layer.forward)))
            return self._activations.run(block, func, args, kwargs, whole)

    # torchao

    def _follow(self, block: Block, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        hooks = compat.top_saved_tensor_hooks()
        # The user's own hooks, such as a checkpoint's, must be given the same tensors each time.
        if not hooks or outer_hooks() or not torch.is_grad_enabled() or compat.is_traced():
            return forward(*args, **kwargs)
        weights = self._watchable_parts(layer)
        mode = _Derivations(weights)
        pack, unpack = partial(self._pack, mode, hooks[0]), partial(self._unpack, block, hooks[1])
        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, unpack), mode:
                return forward(*args, **kwargs)
        finally:
            with compat.plain_torch():
                for weight in weights.values() if mode.were_saved else ():
                    self._activations.recorder.residents.offer(weight.param)
                    weight.keep_before(Access.WRITE)

    def _watchable_parts(self, layer: nn.Module) -> dict[UntypedStorage, SavedWeight]:
        """Return the parts that the layer is about to compute with, if every write to them would be heard of."""
        uses, found = self._router.scopes[-1].uses if self._router.scopes else {}, {}
        with compat.internal():
            for name, param in compat.parameters_of(layer).items():
                weight = vars(layer).get(name, param)
                if param is None or (weight is not param and compat.version_if_counted(weight)):
                    continue
                for part in quantized.parts(weight):
                    origin = origin_of(storage := part.untyped_storage())
                    real = part if origin is None else origin.slot.param
                    if isinstance(slot := guards.owner_of(real), Slot):
                        is_watched = slot.group.is_exclusive() and not (slot in uses and uses[slot].may_be_edited)
                    else:
                        is_watched = weight is param and self._activations.recorder.residents.watch(real)
                    if is_watched:
                        found[storage] = SavedWeight(real, origin, self._activations.keep_weight)
        return found

    def _pack(self, mode: _Derivations, pack: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        with compat.internal():
            if found := quantized.parts(tensor):
                saved: Any = all(map(mode.view_of, found)) and (
                    quantized.Wrapped.of(tensor, mode.view_of),
                    tensor.device,
                )
            else:
                saved = not tensor.requires_grad and (view := mode.view_of(tensor)) and (view, None)
        if not saved:
            return None, pack(tensor)
        mode.were_saved = True
        return saved

    def _unpack(self, block: Block, unpack: Callable[[Any], Tensor], saved: tuple[Any, Any]) -> Tensor:
        source, other = saved
        if source is None:
            return unpack(other)
        self._visit(block)
        block.device.host.meter.shortcuts["unpacked_weight"] += 1
        with compat.plain_torch():
            return source.load() if type(source) is _View else source.build(other, _View.load)

    # bitsandbytes

    def _lend(self, block: Block, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a layer on copies whose memory is taken from under its node until that runs."""
        first_node, lent = compat.next_sequence_number(), list[tuple[UntypedStorage, Origin]]()
        with self._on_copies(block, layer, lent):
            result = forward(*args, **kwargs)
        if block.is_offloaded and compat.CAN_SWAP_MEMORY and not compat.is_traced():
            with compat.internal():
                nodes = [each for each in nodes_since(result, first_node) if bitsandbytes.is_own_node(each)]
            for node in nodes:
                own(node.register_prehook(partial(self._refill, block, lent)))
                own(node.register_hook(partial(_empty, lent)))
            if nodes:
                _empty(lent)
        return result

    @contextmanager
    def _on_copies(self, block: Block, layer: Any, lent: list[tuple[UntypedStorage, Origin]]) -> Iterator[None]:
        device = block.device.device

        def bring(part: Tensor) -> Tensor:
            if not isinstance(slot := guards.owner_of(part), Slot):
                return Tensor.to(part, device)
            copy = (origin := self._router.origin(slot, None)).copy()
            if origin_of(copy.untyped_storage()) is not None:
                lent.append((copy.untyped_storage(), origin))
            return copy

        with compat.plain_torch():
            weight = layer.weight
            copy = quantized.copy_of(weight, device, bring) if weight.device != device else None
        if copy is None:
            yield
        else:
            with quantized.computing_with(layer, "weight", copy):
                yield

    def _refill(self, block: Block, lent: list[tuple[UntypedStorage, Origin]], *_: object) -> None:
        self._visit(block)
        block.device.host.meter.shortcuts["unpacked_weight"] += bool(lent)
        with compat.plain_torch():
            for storage, origin in lent:
                compat.swap_memory(storage, origin.copy().untyped_storage())


def quantized_layers(block: Block) -> list[nn.Module]:
    """Return those among a block's modules whose forward `Unpacking` takes part in. The compiler can't trace that."""
    for module in (block.module, *block.owners):
        call = compat.custom_call(module)
        if compat.compiled_child(module) or getattr(call, "compiled", call):
            return []
    return [each for each in block.owners if any(map(quantized.parts, each.parameters(recurse=False)))]


def _empty(lent: list[tuple[UntypedStorage, Origin]], *_: object) -> None:
    for storage, _origin in lent:
        compat.swap_memory(storage, UntypedStorage(0, device=storage.device))
