"""A holding place for gradients whose collective or copy is still running."""

import logging
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

log = logging.getLogger(__name__)


class Waitable(Protocol):
    """A running operation, such as the `Work` of a collective with `async_op=True`."""

    def wait(self) -> Any: ...


class _InFlight(NamedTuple):
    work: Waitable | None
    grad: Tensor


class AsyncGradientBucket:
    """Holds gradients that are still on their way, so that backward can go on without them.

    A backward function starts a collective or a copy, calls `push` and returns None for that weight. Any thread may
    call any method, and no lock is held while one waits.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Tensors hash by identity, and holding the key keeps that identity from being reused.
        self._pending: dict[Tensor, list[_InFlight]] = {}

    def __len__(self) -> int:
        """Count the parameters that have a pending gradient."""
        return len(self._pending)

    def __bool__(self) -> bool:
        # Otherwise `bucket or AsyncGradientBucket()` would silently replace an empty bucket.
        return True

    def __contains__(self, param: Tensor) -> bool:
        return param in self._pending

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # Spawned processes and averaged models copy whatever holds the bucket. Running work belongs to the original.
        return type(self), ()

    def push(self, work: Waitable | None, grad: Tensor, param: Tensor) -> None:
        """Record `grad` as a gradient of `param`, ready once `work.wait()` returns, or now if `work` is None."""
        if work is not None and not callable(getattr(work, "wait", None)):
            raise TypeError(
                f"`work` must have a wait() method or be None, but it is a {type(work).__name__}."
                " The order of arguments is push(work, grad, param)."
            )
        if not isinstance(grad, Tensor) or not isinstance(param, Tensor):
            raise TypeError(
                f"`grad` and `param` must be tensors, but they are {type(grad).__name__} and {type(param).__name__}."
                " Skip the push when there is no gradient."
            )
        # An offloaded layer computes with a copy of its weight, which knows the real parameter.
        param = getattr(param.grad_fn, "stands_for", param)
        with self._lock:
            self._pending.setdefault(param, []).append(_InFlight(work, grad))

    def pop(self, param: Tensor) -> Tensor | None:
        """Wait for the gradients of `param`, forget them and return their sum, or None if nothing is pending.

        After a single push the result is the pushed tensor itself.
        """
        with self._lock:
            entries = self._pending.pop(param, [])
        if errors := _wait(entries):
            raise errors[0]
        total = None
        for _, grad in entries:
            total = grad if total is None else _add(total, grad.to(total.device))
        return total

    def collect(self, param: Tensor) -> None:
        """Wait for what is pending for `param` and add it to `param.grad`, in the parameter's device and dtype."""
        grad = self.pop(param)
        if grad is not None:
            _accumulate(param, grad)

    def synchronize(self, params: Iterable[Tensor], model: nn.Module | None = None) -> None:
        """Collect the gradients of `params`, and raise if any others are pending. `model` names them in the error."""
        for param in [params] if isinstance(params, Tensor) else params:
            if param in self:
                self.collect(param)
        self.require_empty(
            "Include these parameters in the call to synchronize(), and push the registered Parameter itself,"
            " not a cast, view or copy of it.",
            model,
        )

    def require_empty(self, remedy: str, model: nn.Module | None = None) -> None:
        """Raise a RuntimeError that lists the pending parameters and ends with `remedy`, if there are any."""
        with self._lock:
            pending = list(self._pending)
        if not pending:
            return
        names = {} if model is None else {id(param): name for name, param in model.named_parameters()}
        listed = ", ".join(names.get(id(param)) or _describe(param) for param in pending)
        raise RuntimeError(f"Gradients remain uncollected in the bucket: {listed}. {remedy}")

    def register_hook(self, param: Tensor) -> RemovableHandle:
        """Collect the gradient of `param` during backward, as soon as autograd is done with every use of it."""
        # Autograd calls a tensor hook even when the gradient is None, but then does not let it return one.
        return param.register_hook(lambda _: self.collect(param))

    def clear(self) -> None:
        """Wait for all pending work and discard its gradients. Meant for cleanup, so a failed wait is only logged."""
        with self._lock:
            pending, self._pending = self._pending, {}
        for error in _wait(entry for entries in pending.values() for entry in entries):
            log.warning("The work behind a discarded gradient failed: %r", error)


def _wait(entries: Iterable[_InFlight]) -> list[Exception]:
    """Wait for all the work, even after a failure, because the rest still writes to tensors about to be freed."""
    errors = []
    for work, _ in entries:
        try:
            if work is not None:
                work.wait()
        except Exception as error:
            errors.append(error)
    return errors


def _add(first: Tensor, second: Tensor) -> Tensor:
    if first.shape != second.shape:
        raise ValueError(
            f"Gradients of shapes {tuple(first.shape)} and {tuple(second.shape)} were pushed for one parameter."
            " Push each in the parameter's shape."
        )
    # torch adds sparse to dense, but not dense to sparse.
    return second + first if first.is_sparse else first + second


@torch.no_grad()
def _accumulate(param: Tensor, grad: Tensor) -> None:
    if grad.shape != param.shape:
        raise ValueError(
            f"A gradient of shape {tuple(grad.shape)} was pushed for {_describe(param)}."
            " Push it in the parameter's shape."
        )
    current = param.grad
    if current is None:
        # A copy, since the caller may reuse its buffer, and since fused optimizers need the parameter's strides.
        param.grad = grad.to(param, copy=True) if grad.is_sparse else torch.empty_like(param).copy_(grad)
    elif current.is_sparse:
        param.grad = _add(current, grad.to(param))
    else:
        current.add_(grad.to(param))


def _describe(param: Tensor) -> str:
    return f"a {param.dtype} {type(param).__name__} of shape {tuple(param.shape)} on {param.device}"
