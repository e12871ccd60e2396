"""Let a block use `torch.func.grad` and its kin, which refuse to start while saved-tensor hooks are set.

Nothing announces them. So the first call of each kind of block sets the hooks around single operators, which is slower,
and a kind that turns out to use a transform goes on that way.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lightning_offload.compat import torch as compat
from lightning_offload.runtime.blocks import Block

Hooks = Callable[[], AbstractContextManager[None]]


class Transforms:
    def __init__(self) -> None:
        self._kinds: dict[Block, tuple[type, ...] | None] = {}
        self._uses: dict[tuple[type, ...], bool] = {}

    def watch(self, block: Block, hooks: Hooks) -> TorchFunctionMode | None:
        """Return the mode under which a call must run, or None if `hooks` may surround all of it."""
        if block not in self._kinds:
            classes = tuple(type(module) for module in block.module.modules())
            is_torchs = all(each.__module__.startswith("torch.") for each in classes)
            is_compiled = any(compat.compiled_child(module) is not None for module in block.module.modules())
            self._kinds[block] = None if is_torchs or is_compiled else classes
        if (kind := self._kinds[block]) is None or block.is_compiled or not self._uses.get(kind, True):
            return None
        self._uses.setdefault(kind, False)
        return _EachOperator(hooks, lambda: self._uses.update({kind: True}))


class _EachOperator(TorchFunctionMode):
    def __init__(self, hooks: Hooks, on_transform: Callable[[], None]) -> None:
        super().__init__()
        self._hooks, self._on_transform = hooks, on_transform

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if not compat.saved_tensor_hooks_are_allowed():
            self._on_transform()
        elif not compat.is_traced() and not compat.top_saved_tensor_hooks():
            with self._hooks():
                return func(*args, **kwargs)
        return func(*args, **kwargs)
