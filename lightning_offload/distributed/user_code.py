"""Tell whether a backward will run user code, which could read `.grad`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lightning_offload.activations.recording import nodes_since
from lightning_offload.compat import bitsandbytes
from lightning_offload.compat import torch as compat
from lightning_offload.runtime import hook_count
from lightning_offload.runtime.placement import Placement


class UserCode:
    def __init__(self, model: nn.Module, placement: Placement) -> None:
        self._model, self._placement = model, placement
        self._hooks = hook_count.of_others()
        self._first_unhooked = compat.next_sequence_number()  # Any node before this one may have a hook.

    def runs_in_backward(self, loss: Tensor, params: Sequence[Tensor], next_node: int) -> bool:
        """`next_node` is the next sequence number of the thread that ran the forward. Autograd's have their own."""
        if (hooks := hook_count.of_others()) != self._hooks:
            self._hooks, self._first_unhooked = hooks, next_node
            return True
        return (
            any(map(self._is_hooked, params))
            or any(map(compat.has_backward_hooks, self._model.modules()))
            or not all(map(self._is_known, nodes_since(loss, 0)))
        )

    def _is_hooked(self, param: Tensor) -> bool:
        before, after = compat.incoming_hooks(param), compat.accumulated_hooks(param)
        slot = self._placement.slots.get(param)
        return bool(before) or len(after or ()) > (slot is not None and slot.group.gradients.is_hooked(slot.index))

    def _is_known(self, node: Any) -> bool:
        if compat.sequence_number(node) < self._first_unhooked:
            return False
        return (
            (function := compat.custom_function_of(node)) is None
            or function.__module__.startswith("lightning_offload.")
            or compat.is_compiled_function(function)
            or bitsandbytes.is_own_node(node)
        )
