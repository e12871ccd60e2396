"""Stand-ins for weights: copies that the model computes with, linked by autograd to the real parameters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from lightning_offload.engine.gradients import Gradients
from lightning_offload.engine.guards import DATA
from lightning_offload.engine.window import Origin, Station, Window
from lightning_offload.storage.tensors import has_storage, plain_torch, shaped_like, storage_id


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
        return not torch.is_grad_enabled() and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # This is how it says that autograd.grad wants the gradient returned.
        return False


class _Watched(Tensor):
    """A stand-in that passes on what concerns the parameter itself, and notes access to `.data`, through which a
    forward can write without raising the version.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _is_param = True
    param: Tensor
    exposed: bool
    stale: bool

    @property
    def grad(self) -> Tensor | None:
        grad = self.param.grad
        return None if grad is None else grad.to(self.device)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        self.param.grad = None if grad is None else grad.cpu()

    @property
    def requires_grad(self) -> bool:
        return self.param.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        param = self.param.requires_grad_(requires_grad)
        if requires_grad and not super().requires_grad:  # It was made from a frozen parameter, without a link to it.
            super().requires_grad_().register_hook(lambda grad: param.backward(grad.cpu()))
        return self

    @property
    def data(self) -> Tensor:
        self.exposed = True
        return DATA.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        self.exposed = True
        DATA.__set__(self, value)


class Staging:
    def __init__(self, window: Window, gradients: Gradients) -> None:
        self._window, self.gradients = window, gradients
        self._lent: list[Any] = []

    def copy_of(self, origin: Origin) -> Tensor:
        copy = self._window.copy_of(origin)
        with plain_torch():  # A tensor of its own, so that each use has its own version and place in the graph.
            return shaped_like(copy.untyped_storage(), copy)

    def stand_in(self, origin: Origin) -> Tensor:
        # The parameter is no input of a `torch.func` transform around us, so its copy is made outside any.
        with torch._C.DisableTorchFunction(), temporarily_clear_interpreter_stack():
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
        vars(copy).update(param=param, exposed=False, stale=False, version=copy._version)
        self._lent.append(copy)
        try:
            yield copy
        finally:
            self._lent = [each for each in self._lent if each is not copy]
            self._bring_edits_home(copy)

    def _bring_edits_home(self, copy: Any) -> None:
        if not copy.stale and (copy.exposed or copy._version != copy.version):
            with plain_torch():
                self._bring_home(copy.param, copy, copy.param.to(copy.device))

    def before_host_use(self, tensors: Sequence[Tensor]) -> None:
        """Let the host read and write streamed tensors, even in the middle of their block's forward."""
        with torch._C.DisableTorchFunction():
            touched = {storage_id(tensor) for tensor in tensors if has_storage(tensor)}
            for copy in self._lent:
                if storage_id(copy.param) in touched:
                    self._bring_edits_home(copy)
                    copy.stale = True
            self._window.before_host_use(touched)

    def refresh(self, tensors: Sequence[Tensor]) -> None:
        """Give stand-ins the values that the host may have written since they were made."""
        for copy in tensors:
            if isinstance(copy, _Watched) and copy.stale:
                with plain_torch():
                    DATA.__get__(copy).copy_(copy.param)
                copy.stale = False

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
