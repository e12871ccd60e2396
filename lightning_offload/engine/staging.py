"""Stand-ins for weights: copies that the model computes with, linked by autograd to the real parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_offload.engine.gradients import Gradients
from lightning_offload.engine.window import Origin, Station, Window
from lightning_offload.memory.tensors import has_storage, plain_torch, shaped_like

_DATA: Any = torch._C.TensorBase.data


class StandIn(torch.autograd.Function):
    """Makes the copy in forward, and sends its gradient home in backward without waiting for it."""

    @staticmethod
    def forward(ctx: Any, param: Tensor, origin: Origin, staging: "Staging") -> Tensor:
        ctx.origin, ctx.gradients = origin, staging.gradients
        ctx.stands_for = param  # For the user's AsyncGradientBucket, to which a layer pushes its `self.weight`.
        ctx.set_materialize_grads(False)
        return staging.copy_of(origin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        station, param, _ = ctx.origin
        if grad is None:
            return None, None, None
        if _accumulates(ctx.next_functions[0][0]) and param.requires_grad and ctx.gradients.accepts(param, grad):
            if not (ctx.gradients.divert and ctx.gradients.divert(param, grad)):
                ctx.gradients.receive(param, grad, station.link)
            return None, None, None
        return grad.to(param.device).to(param.dtype), None, None


def _accumulates(node: Any) -> bool:
    """Tell whether this backward only adds to `.grad`, unlike `autograd.grad` or `create_graph=True`."""
    try:
        return not torch.is_grad_enabled() and torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:  # This is how it says that autograd.grad wants the gradient returned.
        return False


class _Watched(Tensor):
    """A stand-in that notes access to `.data`, through which a forward can write without raising the version."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _is_param = True
    exposed = False

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        self.exposed = True
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        self.exposed = True
        _DATA.__set__(self, value)


class Staging:
    def __init__(self, window: Window, gradients: Gradients) -> None:
        self._window, self.gradients = window, gradients

    def copy_of(self, origin: Origin) -> Tensor:
        copy = self._window.copy_of(origin)
        with plain_torch():  # A tensor of its own, so that each use has its own version and place in the graph.
            return shaped_like(copy.untyped_storage(), copy)

    def stand_in(self, origin: Origin) -> Tensor:
        with torch._C.DisableTorchFunction():
            if origin.param.requires_grad and torch.is_grad_enabled():
                return StandIn.apply(origin.param, origin, self)
            return self.copy_of(origin)

    @staticmethod
    def is_edited(weight: object, param: Tensor) -> bool:
        """Tell whether `weight`, as the forward sees it, may no longer have the values of `param`."""
        return weight is not param and (not isinstance(weight, _Watched) or weight.exposed)

    @contextmanager
    def lend_param(self, station: Station, param: Tensor, watch: bool = True) -> Iterator[Tensor]:
        """Give a device copy of a host parameter, and bring home what the forward writes to it."""
        if not has_storage(param):  # A tensor subclass knows best how to move itself.
            yield param.to(station.device)
            return
        copy = self.stand_in(Origin(station, param, None))
        if watch:
            copy.__class__ = _Watched
        version = copy._version
        try:
            yield copy
        finally:
            if copy._version != version or getattr(copy, "exposed", False):
                with plain_torch():
                    self._bring_home(param, copy, param.to(station.device))

    @contextmanager
    def lend_buffer(self, station: Station, buffer: Tensor) -> Iterator[Tensor]:
        """Give a device copy of a host buffer. BatchNorm writes without raising the version, so values are compared."""
        with plain_torch():
            copy = buffer.to(station.device)
            before = copy.clone()
        try:
            yield copy
        finally:
            with plain_torch():
                self._bring_home(buffer, copy, before)

    def _bring_home(self, tensor: Tensor, copy: Tensor, before: Tensor) -> None:
        if (copy.shape, copy.dtype, copy.device) != (before.shape, before.dtype, before.device):
            self._window.drop_copies()
            tensor.data = copy.detach().cpu()
        elif not torch.equal(copy, before):
            self._window.drop_copies()
            tensor.data.copy_(copy)
