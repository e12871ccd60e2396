"""Let any operator take tensors from several places, so that the model's own code needs no `.to()`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from lightning_offload.compat import torch as compat
from lightning_offload.runtime import access, guards
from lightning_offload.runtime.router import Router, in_custom_function
from lightning_offload.storage.tensors import CPU, operands

_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class CrossDevice(TorchFunctionMode):
    """On while any state is away from a single accelerator, also across the Trainer's hooks.

    It lets each call try as it is. Many operators take some arguments from the host, and some insist on it, and only
    they know which.
    """

    def __init__(self, router: Router) -> None:
        super().__init__()
        self._router = router

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        router, kwargs = self._router, kwargs or {}
        while guards.before_next_use:
            guards.before_next_use.pop()()
        if router.loan is not None and not in_custom_function():
            router.end_loan()
        if router.aliased:
            router.before_alias_use(operands((*args, *kwargs.values())))
        if func in _BACKWARDS:
            # Autograd would accumulate for host weights, and run their hooks, on another thread than the modules'.
            with torch.autograd.set_multithreading_enabled(False):
                return self._backward(func, args, kwargs)
        if "non_blocking" in kwargs and _reaches_host(func, args, kwargs):
            # Code that sends a value to `param.device` counts on that device's stream to order what follows.
            kwargs = {**kwargs, "non_blocking": False}
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or (device := self._meeting_point(func, args, kwargs)) is None:
                raise
        return _run_on(device, func, args, kwargs)

    def _meeting_point(self, func: Any, args: Any, kwargs: Any) -> torch.device | None:
        """The choice depends on the operands alone, so that a recomputation makes it again."""
        devices = {tensor.device for tensor in operands((*args, *kwargs.values()))}
        if len(devices) < 2:
            return None
        if written := access.written_by(getattr(func, "__name__", ""), args, kwargs):
            return written[0].device
        if self._router.prefers_host and CPU in devices:
            return CPU
        return max(devices, key=lambda each: (each.type != "cpu", each.index or 0))  # Data flows upwards.

    def _backward(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Stay on during backward, for recomputation and hooks. Given edges, torch doesn't call the mode again."""
        args, kwargs = list(args), dict(kwargs)
        if func is Tensor.backward:
            func, kwargs["grad_tensors"] = torch.autograd.backward, kwargs.pop("gradient", None)
        ends = 2 if func is torch.autograd.grad else 1
        with compat.internal():
            inputs = kwargs.get("inputs")
            if inputs is not None and not isinstance(inputs, Tensor | Mapping):
                inputs = kwargs["inputs"] = tuple(inputs) if hasattr(inputs, "__next__") else inputs
            tensors = [each for each in compat.tree_leaves([args[:ends], inputs]) if isinstance(each, Tensor)]
            plain = all(tensor.requires_grad and not compat.is_transformed(tensor) for tensor in tensors)
            if plain := plain and not kwargs.get("materialize_grads"):
                args[:ends], edges = compat.tree_map_only(Tensor, get_gradient_edge, (args[:ends], inputs))
                kwargs |= {} if ends == 2 else {"inputs": edges}
        if not plain:
            return func(*args, **kwargs)
        with self, self._hooks_on_host():
            return func(*args, **kwargs)

    @contextmanager
    def _hooks_on_host(self) -> Iterator[None]:
        """A tensor hook gets a host gradient and must return one, also when it multiplies by a mask on the device."""

        def on_host(hook: Callable[[Tensor], Tensor | None], grad: Tensor) -> Tensor | None:
            result = hook(grad)
            return None if result is None else result.cpu()

        with compat.internal():
            params = (param for group in self._router.blocks for param in group.params)
            hooked = [(hooks, dict(hooks)) for param in params if (hooks := compat.incoming_hooks(param))]
        for hooks, originals in hooked:
            hooks.update({key: partial(on_host, hook) for key, hook in originals.items()})
        try:
            yield
        finally:
            for hooks, originals in hooked:
                hooks.update({key: hook for key, hook in originals.items() if key in hooks})


def _run_on(device: torch.device, func: Any, args: Any, kwargs: Any) -> Any:
    copies: dict[Tensor, Tensor] = {}

    def bring(tensor: Tensor) -> Tensor:
        return tensor if tensor.device == device else copies.setdefault(tensor, tensor.to(device))

    moved_args, moved_kwargs = compat.tree_map_only(Tensor, bring, (args, kwargs))
    result = func(*moved_args, **moved_kwargs)
    for tensor, copy in copies.items() if getattr(func, "__name__", "") in access.HIDDEN_WRITERS else ():
        if not torch.equal(values := copy.detach().to(tensor.device), tensor):  # Such as running statistics.
            tensor.data.copy_(values)
    return result


def _reaches_host(func: Any, args: Any, kwargs: Any) -> bool:
    targets = args[:1] if getattr(func, "__name__", "") == "copy_" else (*args[1:], kwargs.get("device"))
    return any(str(getattr(target, "device", target)) == "cpu" for target in targets)
