"""What happens around each call of a block."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_offload.engine.activations import Activations
from lightning_offload.engine.staging import Staging
from lightning_offload.engine.window import Origin, Station, Window
from lightning_offload.shadow import shadow

_NOT_INLINE = -1  # The id of no hook.


class _Interceptor:
    """Sits where `Module.compile` puts its function: around the module's hooks, which may compute with its weights."""

    def __init__(self, run: Callable[..., Any], station: Station, module: nn.Module) -> None:
        self._run, self.station, self.module = run, station, module
        self.compiled = module._compiled_call_impl

    @torch._disable_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self, args, kwargs)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # A copy or a pickle of the model is an ordinary model.


class Calls:
    """Intercepts blocks, and also the layers in them: a checkpoint inside a block's forward calls those directly."""

    def __init__(
        self,
        window: Window,
        staging: Staging,
        activations: Activations,
        make_progress: Callable[[], None],
        check: Callable[[], None],
    ) -> None:
        self._window, self._staging, self._activations = window, staging, activations
        self._make_progress, self._check = make_progress, check
        self._interceptors: dict[nn.Module, _Interceptor] = {}
        self._staged: Counter[nn.Module] = Counter()
        self.autocast_weights: set[Tensor] = set()

    def intercept(self, stations: Sequence[Station], layers: bool = False) -> None:
        """Run these blocks through the engine from now on, and no others."""
        for module, interceptor in self._interceptors.items():
            vars(module).get("_forward_hooks_with_kwargs", {}).pop(_NOT_INLINE, None)
            if vars(module).get("_compiled_call_impl") is interceptor:
                del vars(module)["_compiled_call_impl"]
                if interceptor.compiled is not None:
                    vars(module)["_compiled_call_impl"] = interceptor.compiled
        self._interceptors = {}
        modules = {owner: station for station in stations for owner in station.owners if layers}
        for module, station in (modules | {station.module: station for station in stations}).items():
            if isinstance(module._compiled_call_impl, _Interceptor):
                raise RuntimeError(
                    "Another Trainer is offloading this model right now. Let it finish, or give this one a copy."
                )
            self._interceptors[module] = _Interceptor(self._run, station, module)
            vars(module)["_compiled_call_impl"] = self._interceptors[module]
        for station in stations if layers else ():
            # torch.compile goes straight to the forward of a module without hooks. This makes it call the module, and
            # so break its graph there. A block that was compiled by itself stays compiled.
            vars(station.module).get("_forward_hooks_with_kwargs", {})[_NOT_INLINE] = True

    def _run(self, called: _Interceptor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        station, module = called.station, called.module
        func = called.compiled or module._call_impl
        self._make_progress()
        if called.compiled is None and dict(module._parameters.items()).get("weight") in self.autocast_weights:
            func = partial(self._call_casting, station, module)
        whole = module is station.module
        if not whole and self._staged[module]:
            return func(*args, **kwargs)
        self._check()
        owners = station.owners if whole else list(module.modules())
        with ExitStack() as stack:
            call = stack.enter_context(self.entering(station))
            if station.link:
                args = _to_device(args, station.device)
                kwargs = {name: _to_device(value, station.device) for name, value in kwargs.items()}
                if station.moves:
                    with torch._C.DisableTorchFunction():
                        self._stage(
                            station, owners, stack, watch=not (called.compiled or "_orig_mod" in module._modules)
                        )
            self._staged.update(owners)
            stack.callback(self._staged.subtract, owners)
            return call(func, args, kwargs, whole=whole)

    @contextmanager
    def entering(self, station: Station) -> Iterator[Callable[..., Any]]:
        """Get a block's weights ready, and give a function that runs code as that block's forward, or a part of it."""
        self._window.visit(station)
        with torch.accelerator.device_index(station.device.index):
            yield partial(self._activations.run, station)
        if station.moves:
            torch.clear_autocast_cache()  # It would hold a cast of every weight until the step ends.

    def _stage(self, station: Station, owners: list[nn.Module], stack: ExitStack, watch: bool) -> None:
        # An instance attribute hides a parameter from `self.weight`, while `parameters()` still gives the real one.
        copies: dict[Tensor, Tensor] = {}
        for owner in owners:
            for name, param in owner._parameters.items():
                if _is_hosted(param) and name not in vars(owner):
                    if param not in copies:
                        copies[param] = stack.enter_context(self._staging.lend_param(station, param, watch))
                    if isinstance(owner, torch.jit.ScriptModule):  # Its code reads the registry alone.
                        _swap(owner._parameters, name, copies[param], stack)
                    else:
                        stack.enter_context(shadow(owner, name, copies[param]))
            for name, buffer in list(owner._buffers.items()):
                if _is_hosted(buffer):
                    if buffer not in copies:
                        copies[buffer] = stack.enter_context(self._staging.lend_buffer(station, buffer))
                    _swap(owner._buffers, name, copies[buffer], stack)

    def _call_casting(self, station: Station, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Do autocast's cast for a layer that uses its weight in no other way: see Note [Held gradients]."""
        if "forward" in vars(layer):
            return layer._call_impl(*args, **kwargs)
        # Only the forward gets the cast. The layer's hooks may do anything with the weight.
        with shadow(layer, "forward", partial(self._cast_forward, station, layer, layer._parameters["weight"])):
            return layer._call_impl(*args, **kwargs)

    def _cast_forward(self, station: Station, owner: nn.Module, param: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = station.device.type
        if not torch.is_autocast_enabled(kind) or self._staging.is_edited(owner.weight, param):
            return type(owner).forward(owner, *args, **kwargs)
        with shadow(owner, "weight", self._staging.stand_in(Origin(station, param, torch.get_autocast_dtype(kind)))):
            return type(owner).forward(owner, *args, **kwargs)


def _is_hosted(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return tensor is not None and tensor.is_cpu and not is_lazy(tensor)


def _swap(registry: dict[str, Any], name: str, copy: Tensor, stack: ExitStack) -> None:
    def put_back(original: Tensor) -> None:
        if name in registry and registry[name] is copy:  # Otherwise the forward has assigned a new one.
            registry[name] = original

    stack.callback(put_back, registry[name])
    registry[name] = copy


def _to_device(value: Any, device: torch.device) -> Any:
    """Bring inputs over from another accelerator. What lies in mutable containers crosses when it is used."""
    if isinstance(value, Tensor):
        return value if value.device.type != device.type else value.to(device)
    return tuple(_to_device(each, device) for each in value) if type(value) is tuple else value
