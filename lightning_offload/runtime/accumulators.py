"""Autograd's nodes that add to `.grad`, with the engine's hooks around them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lightning_offload.compat.torch import incoming_hooks
from lightning_offload.runtime.hook_count import own


class _Hooked(NamedTuple):
    node: Any  # Held, so that it and our hooks on it stay.
    node_hooks: Any
    handles: ExitStack


class Accumulators:
    """Those of one group's parameters, by index. `before` and `after` take the index, and then a hook's arguments."""

    def __init__(self, params: Sequence[Tensor], before: Callable[..., Any], after: Callable[..., None]) -> None:
        self._params, self._before, self._after = params, before, after
        self._hooked: dict[int, _Hooked] = {}

    def __contains__(self, index: int) -> bool:
        return index in self._hooked

    def hook(self, index: int) -> None:
        param, handles = self._params[index], ExitStack()
        node = _node_of(param)
        before = handles.enter_context(own(node.register_prehook(partial(self._before, index))))
        handles.enter_context(own(param.register_post_accumulate_grad_hook(partial(self._after, index))))
        self._hooked[index] = _Hooked(node, before.hooks_dict_ref(), handles)

    def unhook(self, index: int) -> None:
        self._hooked.pop(index).handles.close()

    def is_replaced(self, index: int) -> bool:
        """Tell whether a hooked parameter has another node now, as after `.data` was set to another dtype."""
        param = self._params[index]
        return param.requires_grad and self._hooked[index].node is not _node_of(param)

    def is_unwatched(self, index: int, node: Any) -> bool:
        """Tell whether `node` is the hooked one, and no other hook wants to see a gradient on its way in."""
        hooked = self._hooked.get(index)
        if hooked is None or hooked.node is not node:
            return False
        return len(hooked.node_hooks) <= 1 and not incoming_hooks(self._params[index])

    def close(self) -> None:
        for index in list(self._hooked):
            self.unhook(index)


def _node_of(param: Tensor) -> Any:
    with torch.inference_mode(False):  # This also turns autograd on inside a dispatch mode.
        return get_gradient_edge(param).node
