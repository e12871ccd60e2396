"""Norms, unscaling and clipping that don't read held gradients: see Note [Held gradients]."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightning_offload.compat.torch import plain_torch
from lightning_offload.gradient_math import GradientMath
from lightning_offload.runtime.gradient_store import GradientStore
from lightning_offload.runtime.param_group import Slot

_ROUNDING = 1e-5


@dataclass(frozen=True)
class Scale:
    """An edit that the step may leave to its kernel."""

    factor: float

    def __call__(self, values: Tensor) -> Tensor:
        return values.mul_(self.factor)


class HeldGradientMath(GradientMath):
    def __init__(self) -> None:
        self.slots: Mapping[Tensor, Slot] = {}
        self.averaged: Mapping[Slot, Tensor] = {}  # The norms of held gradients as their last reduction ended.
        self.norms_were_asked = False

    @property
    def holds_any(self) -> bool:  # type: ignore[override]
        return bool(self.slots)

    def norms(self, params: Sequence[Tensor]) -> list[Tensor]:
        self.norms_were_asked = True
        with plain_torch():
            held, plain = self._split(params)
            plain = [param for param in plain if param.grad is not None]
            found = dict(zip(plain, super().norms(plain), strict=True))
            found = {param: self._as_on_other_ranks(param, norm) for param, norm in found.items()}
            found |= {param: store.norm(index) for param, (store, index) in held.items()}
        return [found[param] for param in params if param in found]

    def _as_on_other_ranks(self, param: Tensor, norm: Tensor) -> Tensor:
        """A rank that has read a gradient sums its squares in another order than those that still hold it.

        Where that is all the difference, it takes their norm. They would otherwise clip differently, and drift apart.
        """
        if (slot := self.slots.get(param)) is None or (theirs := self.averaged.get(slot)) is None:
            return norm
        norm = norm.to(theirs.device)
        return torch.where((theirs - norm).abs() <= _ROUNDING * norm, theirs, norm)

    def scale(self, params: Sequence[Tensor], factor: float | Tensor) -> None:
        with plain_torch():
            held, plain = self._split(params)
            super().scale(plain, factor)
            if held and (number := float(factor)) != 1.0:
                edit = Scale(number)
                for store, index in (held[param] for param in params if param in held):
                    store.note(index, edit, abs(number))

    def clamp(self, params: Sequence[Tensor], limit: float) -> None:
        with plain_torch():
            held, plain = self._split(params)
            super().clamp(plain, limit)
            edit = partial(Tensor.clamp_, min=-float(limit), max=float(limit))
            for store, index in held.values():
                store.note(index, edit, None)

    def finite(self, params: Sequence[Tensor]) -> bool:
        with plain_torch():
            held, plain = self._split(params)
            norms = self.norms(list(held))
            if not super().finite(plain):
                return False
            if not norms or torch.stack([norm.to(norms[0].device, torch.float64) for norm in norms]).isfinite().all():
                return True
            # A norm can also overflow by itself, so one that isn't finite is checked against the elements.
            suspects = (where for where, norm in zip(held.values(), norms, strict=True) if not norm.isfinite())
            return all(piece.isfinite().all() for store, index in suspects for _, piece in store.pieces(index))

    def _split(self, params: Sequence[Tensor]) -> tuple[dict[Tensor, tuple[GradientStore, int]], list[Tensor]]:
        if not self.slots:
            return {}, list(params)
        slots = [slot for param in params if (slot := self.slots.get(param)) is not None]
        for group in {slot.group for slot in slots}:
            group.gradients.settle()
        stores = ((slot, slot.group.gradients.store) for slot in slots)
        held = {slot.param: (store, slot.index) for slot, store in stores if slot.index in store.held}
        return held, [param for param in params if param not in held]
