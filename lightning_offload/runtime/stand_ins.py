"""Stand-ins: copies of weights that operators compute with, linked by autograd to the real parameters."""

import weakref
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_offload.compat import torch as compat
from lightning_offload.runtime import guards
from lightning_offload.runtime.access import Access
from lightning_offload.runtime.blocks import Block
from lightning_offload.runtime.gradient_store import Rows, on_host
from lightning_offload.runtime.param_group import Slot
from lightning_offload.runtime.prefetch import Prefetcher
from lightning_offload.runtime.weights import Kept
from lightning_offload.storage.tensors import Geometry, flat_over, has_storage, view_of


class Origin(NamedTuple):
    """What a storage is a copy of, which is enough to make it again. The storage has it as an attribute."""

    slot: Slot
    dtype: torch.dtype | None  # If autocast's cast was done too.
    block: Block
    prefetcher: Prefetcher

    def copy(self) -> Tensor:
        """Return the weight where its block computes, with no link to autograd. Call it under `plain_torch()`."""
        slot = self.slot
        if self._has_ended():
            return self._plain_copy()
        return view_of(self.storage(), self.dtype or slot.group.dtype, slot.cell.shape, slot.cell.strides)

    def storage(self) -> torch.UntypedStorage:
        """Return the memory of such a copy."""
        if self._has_ended():
            return self._plain_copy().untyped_storage()
        slot, block, group = self.slot, self.block, self.slot.group
        if slot.kept.storages:  # The model may have written to a copy that it has kept.
            group.finish_update()
            slot.synchronize_kept()
        with block.device.lock:
            if self.prefetcher.may_be_early(group):
                storage = self._from_group()
            else:  # A write through an alias may go unheard, so each use needs a copy of its own.
                self.prefetcher.visit(block)
                group.router.watch_aliases(group)
                group.finish_update()
                storage = self._converted(group.weights.upload_one(slot.index))
        storage.origin = self  # type: ignore[attr-defined]
        return storage

    def _plain_copy(self) -> Tensor:
        copy = Tensor.to(self.slot.param, self.block.device.device, self.dtype or self.slot.param.dtype, copy=True)
        # A checkpoint's second run has to save the weight in the same way as its first, when it lay in its cell.
        copy.untyped_storage().origin = self  # type: ignore[attr-defined]
        return copy

    def _from_group(self) -> torch.UntypedStorage:
        slot, dtype, block, prefetcher = self
        group, weights = slot.group, slot.group.weights
        if prefetcher.current is not block or not weights.is_at_hand:
            prefetcher.visit(block)
            prefetcher.load(group)
        if weights.form is not dtype and weights.form is not group.dtype:
            weights.expect_wide()
            prefetcher.load(group)
        if dtype is None or dtype is weights.form:
            return weights.on_device(slot.index)
        if (storage := weights.casts.get((slot.index, dtype))) is None:
            on_host = block.device.streams is None
            storage = self._cast_on_host(dtype) if on_host else self._converted(weights.on_device(slot.index))
            if compat.in_backward() or weights.kept is Kept.CASTS:
                weights.casts[slot.index, dtype] = storage
        return storage

    def _has_ended(self) -> bool:
        """Tell whether the plan that made the group has ended, or the weight has left its cell."""
        return not self.slot.is_regular or self.slot.group not in self.block.groups

    def _converted(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        """Give a copy on the device, in the weight's own dtype, the dtype that is wanted."""
        if self.dtype is None:
            return storage
        return flat_over(storage, self.slot.group.dtype).to(self.dtype).untyped_storage()

    def _cast_on_host(self, dtype: torch.dtype) -> torch.UntypedStorage:
        slot, cell, device = self.slot, self.slot.cell, self.block.device
        buffer = device.casts.take(cell.stop - cell.start, dtype)
        storage = buffer.untyped_storage()[: buffer.nbytes]  # A slice keeps the buffer from the pool.
        view_of(storage, dtype, cell.shape, cell.strides).copy_(slot.param)
        return storage


def origin_of(storage: torch.UntypedStorage) -> Origin | None:
    return vars(storage).get("origin")


def former_origin_of(storage: torch.UntypedStorage) -> Origin | None:
    """Return that of a stand-in which its forward may have written to."""
    return vars(storage).get("former_origin")


class StandIn(torch.autograd.Function):
    """Makes the copy in forward, and in backward sends its gradient home without waiting for it."""

    @staticmethod
    def forward(ctx: Any, param: Tensor, slot: Slot, copy: list[Tensor], rows: Tensor | None) -> Tensor:
        ctx.slot, ctx.rows = slot, rows
        ctx.stands_for = param  # For the user's AsyncGradientBucket, to which a compiled layer pushes `self.weight`.
        ctx.set_materialize_grads(False)
        return copy.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None, None]:
        slot, rows, node = ctx.slot, ctx.rows, ctx.next_functions[0][0]
        if grad is None:
            return None, None, None, None
        # Neither autograd.grad nor create_graph=True only adds to `.grad`.
        accumulates = not torch.is_grad_enabled() and compat.will_accumulate(node)
        gradient = grad if rows is None else Rows(rows, grad)
        if accumulates and slot.group.gradients.arrivals.offer(slot.index, gradient, node):
            return None, None, None, None
        with compat.internal():
            return on_host(gradient, slot.cell), None, None, None


_apply, _AS_IT_IS = compat.apply_untransformed(StandIn), nullcontext()


def link(slot: Slot, copy: Tensor, rows: Tensor | None = None) -> Tensor:
    """Return `copy` as a function of its parameter, or of some distinct `rows` of it."""
    # The parameter is no input of a `torch.func` transform around us, so the link is made outside any.
    with compat.internal(), compat.outside_transforms() if compat.in_transform() else _AS_IT_IS:
        linked = _apply(slot.param, slot, [copy], rows)
        # Autograd gives `.grad` its gradient as soon as that exists, and hooks may look.
        compat.run_when_ready(linked.grad_fn)
    return linked


def imitate(stand_in: Tensor, param: Tensor) -> None:
    """Give a stand-in the class and attributes by which libraries know their own parameters."""
    with compat.internal():
        stand_in.__dict__ = vars(param)
    stand_in.__class__ = guards.class_of(param)


@dataclass(eq=False)
class Use:
    """The stand-in for one weight during one call of its block, and whether the forward has written to it."""

    slot: Slot
    tensor: Tensor
    version: int
    is_exposed: bool = False  # Through `.data`, by which a forward can write without raising the version.
    aliases: list[weakref.ref[Tensor]] = field(default_factory=list)
    views: list[weakref.ref[Tensor]] = field(default_factory=list)  # Those that autograd hasn't recorded.
    has_views: bool = False

    @classmethod
    def begin(cls, origin: Origin, linked: bool) -> "Use":
        slot = origin.slot
        with compat.plain_torch():
            tensor = origin.copy()
            linked = linked and slot.param.requires_grad
            version = compat.version(tensor)
        use = cls(slot, tensor, version)
        if linked:
            use.link()
        elif guards.class_of(slot.param) is not nn.Parameter:
            imitate(tensor, slot.param)
        return use

    def link(self) -> None:
        with compat.plain_torch():
            self.is_exposed = self.may_be_edited
            tensor = Geometry.of(self.tensor).over(self.tensor.untyped_storage())
        with torch.enable_grad():
            self.tensor = link(self.slot, tensor)
        with compat.internal():
            self.version = compat.version(self.tensor)
        if guards.class_of(self.slot.param) is not nn.Parameter:
            imitate(self.tensor, self.slot.param)

    @property
    def may_be_edited(self) -> bool:
        return self.is_exposed or compat.version(self.tensor) != self.version

    def detach_from_origin(self) -> None:
        """From now on the weight at home may differ until this use ends, so what autograd saves of the copy is kept."""
        with compat.internal():
            attributes = vars(self.tensor.untyped_storage())
            if "origin" in attributes:
                attributes["former_origin"] = attributes.pop("origin")

    def note_view(self, result: Tensor, inside: bool) -> None:
        with compat.internal():
            if has_storage(result) and compat.storage_id(result) == compat.storage_id(self.tensor):
                self.has_views = True
                if inside and compat.base_of(result) is not None and result.grad_fn is None:
                    self.views.append(weakref.ref(result))

    def end(self, result: Any = None) -> None:
        """Bring home what the forward has written, and point the aliases that it has kept at the real weight.

        Views in the block's `result` are activations, and stay on the device.
        """
        with compat.internal():
            if not (self.has_views or self.may_be_edited):
                return
            storage = self.tensor.untyped_storage()
        self._bring_home(result)
        if self.has_views:
            self.slot.keep_up_to_date(storage)

    def _bring_home(self, result: Any) -> None:
        with compat.internal():
            views = [view for reference in self.views if (view := reference()) is not None]
            returned = set(map(id, compat.tree_leaves(result))) if views else ()
            views = [view for view in views if id(view) not in returned]
            if not views and not self.may_be_edited:
                return
        slot, param = self.slot, self.slot.param
        with compat.plain_torch():
            in_place = compat.version(self.tensor) != self.version
            edited = in_place or (
                self.is_exposed and not torch.equal(self.tensor, Tensor.to(param, self.tensor.device))
            )
            aliases = views + [alias for reference in self.aliases if (alias := reference()) is not None]
            if edited or aliases:
                slot.before(param, Access.WRITE)
            if edited:
                (param if in_place else param.data).copy_(self.tensor)
            for alias in aliases:
                geometry = Geometry.of(alias)
                start = int(param.storage_offset()) * param.itemsize // alias.itemsize
                alias.data = geometry._replace(offset=geometry.offset + start).over(param.untyped_storage())
