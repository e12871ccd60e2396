"""What happens around each call of a block."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_offload.engine.activations import Activations
from lightning_offload.engine.staging import Staging
from lightning_offload.engine.window import Origin, Station, Window
from lightning_offload.shadow import shadow


class _Interceptor:
    """Sits where `Module.compile` puts its function: around the module's hooks, which may compute with its weights."""

    def __init__(self, run: Callable[..., Any], station: Station) -> None:
        self._run, self._station = run, station
        self.compiled = station.module._compiled_call_impl

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._station, self.compiled, args, kwargs)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # A copy or a pickle of the model is an ordinary model.


class Calls:
    def __init__(self, window: Window, staging: Staging, activations: Activations, check: Callable[[], None]) -> None:
        self._window, self._staging, self._activations, self._check = window, staging, activations, check
        self._interceptors: dict[nn.Module, _Interceptor] = {}
        self.autocast_weights: set[Tensor] = set()

    def intercept(self, stations: Sequence[Station]) -> None:
        """Run these blocks through the engine from now on, and no others."""
        for module, interceptor in self._interceptors.items():
            if vars(module).get("_compiled_call_impl") is interceptor:
                del module._compiled_call_impl
                if interceptor.compiled is not None:
                    module._compiled_call_impl = interceptor.compiled
        self._interceptors = {}
        for station in stations:
            if isinstance(station.module._compiled_call_impl, _Interceptor):
                raise RuntimeError(
                    "Another Trainer is offloading this model right now. Let it finish, or give this one a copy."
                )
            self._interceptors[station.module] = _Interceptor(self._run, station)
            station.module._compiled_call_impl = self._interceptors[station.module]

    def _run(self, station: Station, compiled: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._check()
        with ExitStack() as stack:
            call = stack.enter_context(self.entering(station))
            if station.link:
                args = _to_device(args, station.device)
                kwargs = {name: _to_device(value, station.device) for name, value in kwargs.items()}
            with torch._C.DisableTorchFunction():
                if station.link and station.moves:
                    self._stage(station, stack, watch=compiled is None)
                if compiled is None and self.autocast_weights and torch.is_autocast_enabled(station.device.type):
                    self._cast_ourselves(station, stack)
            return call(compiled or station.module._call_impl, args, kwargs)

    @contextmanager
    def entering(self, station: Station) -> Iterator[Callable[..., Any]]:
        """Get a block's weights ready, and give a function that runs code as that block's forward."""
        self._window.visit(station)
        with torch.accelerator.device_index(station.device.index):
            yield partial(self._activations.run, station)
        if station.moves:
            torch.clear_autocast_cache()  # It would hold a cast of every weight until the step ends.

    def _stage(self, station: Station, stack: ExitStack, watch: bool) -> None:
        # An instance attribute hides a parameter from `self.weight`, while `parameters()` still gives the real one.
        copies: dict[Tensor, Tensor] = {}
        for owner, name, param in station.params():
            if param.is_cpu and not is_lazy(param) and name not in vars(owner):
                if param not in copies:
                    copies[param] = stack.enter_context(self._staging.lend_param(station, param, watch))
                stack.enter_context(shadow(owner, name, copies[param]))
        for owner, name, buffer in list(station.buffers()):
            if buffer.is_cpu and not is_lazy(buffer):
                if buffer not in copies:
                    copies[buffer] = stack.enter_context(self._staging.lend_buffer(station, buffer))
                owner._buffers[name] = copies[buffer]
                stack.callback(_put_back, owner, name, buffer, copies[buffer])

    def _cast_ourselves(self, station: Station, stack: ExitStack) -> None:
        """Do autocast's cast for the layers that use a weight in no other way: see Note [Held gradients]."""
        for owner, name, param in station.params():
            if param in self.autocast_weights and name == "weight" and "forward" not in vars(owner):
                stack.enter_context(shadow(owner, "forward", partial(self._cast_forward, station, owner, param)))

    def _cast_forward(self, station: Station, owner: nn.Module, param: Tensor, *args: Any, **kwargs: Any) -> Any:
        kind = station.device.type
        if not torch.is_autocast_enabled(kind) or self._staging.is_edited(owner.weight, param):
            return type(owner).forward(owner, *args, **kwargs)
        with shadow(owner, "weight", self._staging.stand_in(Origin(station, param, torch.get_autocast_dtype(kind)))):
            return type(owner).forward(owner, *args, **kwargs)


def _put_back(owner: nn.Module, name: str, buffer: Tensor, copy: Tensor) -> None:
    if owner._buffers.get(name) is copy:  # Otherwise the forward has assigned a new buffer.
        owner._buffers[name] = buffer


def _to_device(value: Any, device: torch.device) -> Any:
    """Bring inputs over from another accelerator. What lies in mutable containers crosses when it is used."""
    if isinstance(value, Tensor):
        return value if value.device.type != device.type else value.to(device)
    return tuple(_to_device(each, device) for each in value) if type(value) is tuple else value
