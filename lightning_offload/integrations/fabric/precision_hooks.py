"""Hear of a model's forwards and backwards through the precision plugin, which Fabric calls around each.

A wrapper around the model would change what its methods do and what its parameters are called, and a hook on it would
run inside the engine's own interception.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning.fabric.plugins import Precision
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_offload.activations.head import is_deferred
from lightning_offload.compat.lightning import is_backward_check
from lightning_offload.compat.torch import never_compiled
from lightning_offload.integrations.common import building
from lightning_offload.runtime.hook_count import own

if TYPE_CHECKING:
    from lightning_offload.integrations.fabric.strategy import FabricOffloadStrategy

_METHODS = ("convert_module", "convert_input", "forward_context", "convert_output", "backward")


class PrecisionHooks:
    """Its methods stand in for the plugin's, on that instance alone. They can be copied and pickled with a model."""

    def __init__(self, strategy: "FabricOffloadStrategy", plugin: Precision) -> None:
        self._strategy, self._plugin = strategy, plugin
        self._inputs: object = None
        #: The module that Fabric is setting up, between its conversion and `setup_module`.
        self.arriving: nn.Module | None = None
        for name in _METHODS:
            vars(plugin)[name] = wrapper = partial(getattr(PrecisionHooks, name), self)
            # Fabric forbids `loss.backward()` and `autograd.grad` under a plugin that overrides `backward`.
            vars(wrapper)["__wrapped__"] = getattr(type(plugin), name)

    def _stock(self, name: str) -> Callable[..., Any]:
        return partial(getattr(type(self._plugin), name), self._plugin)

    def convert_module(self, module: nn.Module) -> nn.Module:
        with self._strategy.any_engine() as engine:
            engine.take_over(module)
            with building.within_budget(engine, module):
                self.arriving = converted = self._stock("convert_module")(module)
        return converted

    @never_compiled
    def convert_input(self, data: Any) -> Any:
        self._inputs = converted = self._stock("convert_input")(data)
        return converted

    @never_compiled
    def forward_context(self) -> AbstractContextManager[Any]:
        # Without inputs, this is `fabric.autocast()`.
        inputs, self._inputs = self._inputs, None
        return self._stock("forward_context")() if inputs is None else _Uncompiled(self._forward(inputs))

    @contextmanager
    def _forward(self, inputs: object) -> Iterator[None]:
        run = self._strategy.run
        with nullcontext() if run is None else run.forward(inputs), self._stock("forward_context")():
            yield

    @never_compiled
    def convert_output(self, data: Any) -> Any:
        converted = self._stock("convert_output")(data)
        if (run := self._strategy.run) is not None:
            tensors: list[Tensor] = []

            def note(tensor: Tensor) -> Tensor:
                tensors.append(tensor)
                return tensor

            apply_to_collection(converted, Tensor, note)
            run.note_outputs(tensors)
            for tensor in tensors:
                if tensor.requires_grad and (is_deferred(tensor) or self._strategy.world_size > 1):
                    _expect_backward_check(tensor)
        return converted

    def backward(self, tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        run = self._strategy.run
        with nullcontext() if run is None else run.backward(tensor):
            self._stock("backward")(tensor, *args, **kwargs)


class _Uncompiled(AbstractContextManager[None]):
    """Keeps the compiler out of the engine when the user compiles what `fabric.setup` has returned."""

    def __init__(self, context: AbstractContextManager[None]) -> None:
        self._context = context

    @never_compiled
    def __enter__(self) -> None:
        self._context.__enter__()

    @never_compiled
    def __exit__(self, *error: Any) -> bool | None:
        return self._context.__exit__(*error)


def _expect_backward_check(output: Tensor) -> None:
    """The hook that Fabric is about to register is no user's. Deferred logits go without: any hook makes them real."""
    reference = weakref.ref(output)

    def register_hook(hook: Callable[..., Any]) -> Any:
        tensor = reference()
        assert tensor is not None
        del vars(tensor)["register_hook"]
        if not is_backward_check(hook):
            return tensor.register_hook(hook)
        return None if is_deferred(tensor) else own(tensor.register_hook(hook))

    vars(output)["register_hook"] = register_hook
