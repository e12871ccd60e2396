"""Let any operator take tensors from several places, so that the model's own code needs no `.to()`."""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from lightning_offload.engine.calls import Calls
from lightning_offload.engine.guards import DATA
from lightning_offload.engine.modes import METADATA, in_backward, operands
from lightning_offload.engine.staging import Staging
from lightning_offload.engine.window import Station, Window
from lightning_offload.storage.tensors import CPU, has_storage, storage_id

_TRANSFERS = {"to", "copy_", "type_as", "__set__", "_has_compatible_shallow_copy_type"}
_IN_PLACE = {name for name in vars(operator) if name.startswith("__i")} - {"__index__", "__inv__", "__invert__"}
_BACKWARDS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}


class Crossing(TorchFunctionMode):
    """Covers what staging can't see: a weight used outside its block, and a parent that mixes its children's outputs.

    An operator on host tensors alone runs on the host, on the real memory, so views and edits behave as ever.
    """

    def __init__(self, window: Window, staging: Staging, calls: Calls) -> None:
        super().__init__()
        self._window, self._staging, self._calls = window, staging, calls
        self._stations: Mapping[Tensor, Station] = {}
        self._storages: set[int] = set()
        self.prefers_host = False

    def arrange(self, streamed: Mapping[Tensor, Station]) -> None:
        self._stations = streamed
        self._storages = {storage_id(tensor) for tensor in streamed if has_storage(tensor)}

    def switch(self, on: bool) -> None:
        """Go on or off. The mode lasts across the Trainer's hooks, where no `with` block can hold it."""
        stack = torch.overrides._get_current_function_mode_stack()
        if on == (self in stack):
            return
        for _ in stack:
            torch.overrides._pop_mode()
        for mode in [*stack, self] if on else [mode for mode in stack if mode is not self]:
            torch.overrides._push_mode(mode)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or func in METADATA:
            return func(*args, **kwargs)
        if func in _BACKWARDS:
            return self._backward(func, args, kwargs)
        with torch._C.DisableTorchFunction():
            tensors = list(operands((*args, *kwargs.values())))
            devices = {tensor.device for tensor in tensors if tensor.dim() or not tensor.is_cpu}
            streamed = [each for each in tensors if each.is_cpu and self._is_streamed(each)]
            if streamed and any(each in self._stations and not each.dim() for each in streamed):
                devices.add(CPU)
        self._staging.refresh(tensors)
        name = getattr(func, "__name__", "")
        written = _written(name, args, kwargs) if len(devices) > 1 else None
        known = [tensor for tensor in streamed if tensor in self._stations]
        if known and not self.prefers_host:
            mixes = len(devices) > 1 and name not in _TRANSFERS and written is None
            if mixes or (name not in ("__get__", "__set__") and self._recomputes(known[0])):
                return self._run_staged(func, args, kwargs, known)
        if streamed:
            self._staging.before_host_use(streamed)
        if func == DATA.__set__ and args[0] in self._stations and not (args[1].is_cpu and self._is_streamed(args[1])):
            # The value came by `.to(param.device)` or `.to(self.device)`. Either way it was meant as a copy.
            args = (args[0], args[1].detach().to(CPU, copy=True))
        if kwargs.get("non_blocking") and _reaches_host(name, args, kwargs):
            # Code that sends a value to `param.device` counts on that device's stream to order what follows.
            kwargs = {**kwargs, "non_blocking": False}
        if len(devices) < 2 or name in _TRANSFERS:
            return func(*args, **kwargs)
        return self._run_mixed(func, args, kwargs, written)

    def _is_streamed(self, tensor: Tensor) -> bool:
        return tensor in self._stations or (has_storage(tensor) and storage_id(tensor) in self._storages)

    def _recomputes(self, param: Tensor) -> bool:
        """Tell whether a checkpoint inside a block is repeating what first ran on that block's copies."""
        return in_backward() and torch.is_grad_enabled() and self._window.current is self._stations[param]

    def _run_staged(self, func: Any, args: Any, kwargs: Any, streamed: list[Tensor]) -> Any:
        with ExitStack() as stack:
            call = stack.enter_context(self._calls.entering(self._stations[streamed[0]]))
            copies = {}
            for tensor in dict.fromkeys(streamed):
                lend = self._staging.lend_param if isinstance(tensor, nn.Parameter) else self._staging.lend_buffer
                copies[tensor] = stack.enter_context(lend(self._stations[tensor], tensor))
            args, kwargs = tree_map_only(Tensor, lambda tensor: copies.get(tensor, tensor), (args, kwargs))
            return call(self._run_mixed, (func, args, kwargs, None), {}, whole=False)

    def _run_mixed(self, func: Any, args: Any, kwargs: Any, written: Tensor | None) -> Any:
        # Many operators take some arguments from the host, and some insist on it. Only they know which.
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            devices = {tensor.device for tensor in operands((*args, *kwargs.values()))}
            if len(devices) < 2 or isinstance(error, torch.OutOfMemoryError):
                raise
        # The choice depends on the operands alone, so that a recomputation makes it again. Data flows upwards.
        device = max(devices, key=lambda each: (each.type != "cpu", each.index or 0))
        if written is not None:
            device = written.device
        elif self.prefers_host and CPU in devices:
            device = CPU
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
        return func(*args, **kwargs)

    def _backward(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Stay on during backward, for recomputation and hooks. Given edges, torch doesn't call the mode again."""
        args, kwargs = list(args), dict(kwargs)
        if func is Tensor.backward:
            func, kwargs["grad_tensors"] = torch.autograd.backward, kwargs.pop("gradient", None)
        ends = 2 if func is torch.autograd.grad else 1
        if kwargs.get("materialize_grads") or not all(
            tensor.requires_grad and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
            for tensor in operands([args[:ends], kwargs.get("inputs")])
        ):
            return func(*args, **kwargs)
        args[:ends], kwargs["inputs"] = tree_map_only(Tensor, get_gradient_edge, (args[:ends], kwargs.get("inputs")))
        if ends == 2:
            del kwargs["inputs"]
        with self, self._hooks_on_host():
            return func(*args, **kwargs)

    @contextmanager
    def _hooks_on_host(self) -> Iterator[None]:
        """A tensor hook gets a host gradient and must return one, also when it multiplies by a mask on the device."""

        def on_host(hook: Callable[[Tensor], Tensor | None], grad: Tensor) -> Tensor | None:
            result = hook(grad)
            return None if result is None else result.cpu()

        with torch._C.DisableTorchFunction():
            hooked = [(hooks, dict(hooks)) for param in self._stations if (hooks := param._backward_hooks)]
        for hooks, originals in hooked:
            hooks.update({key: partial(on_host, hook) for key, hook in originals.items()})
        try:
            yield
        finally:
            for hooks, originals in hooked:
                hooks.update({key: hook for key, hook in originals.items() if key in hooks})


def _reaches_host(name: str, args: Any, kwargs: Any) -> bool:
    targets = args[:1] if name == "copy_" else (*args[1:], kwargs.get("device"))
    return any(str(getattr(target, "device", target)) == "cpu" for target in targets)


def _written(name: str, args: Any, kwargs: Any) -> Tensor | None:
    """Return the tensor that a function changes in place."""
    in_place = name in _IN_PLACE or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    return next(operands([kwargs.get("out"), args[:1] if in_place else ()]), None)
