"""What happens around each call of a block."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_offload.compat import torch as compat
from lightning_offload.runtime import loose
from lightning_offload.runtime.access import Access
from lightning_offload.runtime.blocks import Block
from lightning_offload.runtime.router import Router, Runner

# Hears of a call: (block, whole, inputs).
BeforeBlock = Callable[[Block, bool, Iterable[Any]], None]


class _Interceptor:
    """Sits where `Module.compile` puts its function: around the module's hooks, which may compute with its weights."""

    def __init__(self, run: Callable[..., Any], block: Block, module: nn.Module) -> None:
        self._run, self.block, self.module = run, block, module
        self.compiled = compat.custom_call(module)
        self.owners = block.owners if module is block.module else list(module.modules())
        self.modules = frozenset(self.owners)
        self.needs_plain_tensors = bool(self.compiled or compat.compiled_child(module)) or any(
            isinstance(owner, torch.jit.ScriptModule) for owner in self.owners
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._uncompiled(args, kwargs) if compat.compiler_is_watching() else self._run(self, args, kwargs)

    @compat.never_compiled
    def _uncompiled(self, args: Any, kwargs: Any) -> Any:
        return self._run(self, args, kwargs)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # A copy or a pickle of the model is an ordinary model.


class Hooks:
    """Intercepts blocks, and also the layers in them: a checkpoint inside a block's forward calls those directly."""

    def __init__(self, router: Router, run: Runner, before_block: BeforeBlock) -> None:
        self._router, self._run_block, self._before_block = router, run, before_block
        self._interceptors: dict[nn.Module, _Interceptor] = {}

    def __bool__(self) -> bool:
        return bool(self._interceptors)

    def intercept(self, blocks: Sequence[Block]) -> None:
        """Run these blocks through the engine from now on, and no others."""
        for module, interceptor in self._interceptors.items():
            compat.prevent_inlining(module, False)
            if compat.custom_call(module) is interceptor:
                compat.set_custom_call(module, interceptor.compiled)
        self._interceptors = {}
        modules = {owner: block for block in blocks if block.is_offloaded for owner in block.owners}
        for module, block in (modules | {block.module: block for block in blocks}).items():
            require_free(module)
            self._interceptors[module] = _Interceptor(self._run, block, module)
            compat.set_custom_call(module, self._interceptors[module])
        for block in blocks if any(block.is_offloaded for block in blocks) else ():
            # So torch.compile breaks its graph here. A block that was compiled by itself stays compiled.
            compat.prevent_inlining(block.module, True)

    def _run(self, called: _Interceptor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        block, module, router = called.block, called.module, self._router
        func, whole = called.compiled or compat.call_with_hooks(module), module is block.module
        if not whole:
            for scope in router.scopes:
                if module in scope.modules and not (called.compiled and not scope.hides_weights):
                    return func(*args, **kwargs)
        self._before_block(block, whole, args or kwargs.values())
        with router.scope(block, called.modules) as scope, ExitStack() as stack:
            plain = called.needs_plain_tensors or block.is_compiled
            if block.device.streams is None:
                for group in block.groups if plain else ():
                    stack.enter_context(group.unguarded(Access.READ))
            else:
                with compat.internal():
                    args = _to_device(args, block.device.device)
                    kwargs = {name: _to_device(value, block.device.device) for name, value in kwargs.items()}
                    if block.is_offloaded:
                        scope.hides_weights = plain
                        loose.hide_behind_copies(called.owners, router, scope, stack)
            result = scope.result = self._run_block(block, func, args, kwargs, whole)
        return result


def require_free(module: nn.Module) -> None:
    if isinstance(compat.custom_call(module), _Interceptor):
        raise RuntimeError(
            "Another Trainer is offloading this model right now. Let it finish, or give this one a copy."
        )


def _to_device(value: Any, device: torch.device) -> Any:
    """Bring inputs over from another accelerator. What lies in mutable containers crosses when it is used."""
    if isinstance(value, Tensor):
        return value if value.device.type != device.type else value.to(device)
    return tuple(_to_device(each, device) for each in value) if type(value) is tuple else value
