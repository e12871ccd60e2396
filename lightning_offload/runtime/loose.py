"""The plain way to compute with a host tensor on a device: its module's attribute is a copy during the forward.

It serves all that guards don't: buffers, tensors with kernels of their own, and weights in compiled code. The copy of a
quantized weight is made of stand-ins: see Note [Parts].
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_offload.compat import bitsandbytes
from lightning_offload.compat.torch import buffers_of, internal, parameters_of, plain_torch, version
from lightning_offload.runtime import guards, quantized, stand_ins
from lightning_offload.runtime.param_group import Slot
from lightning_offload.runtime.router import Router, Scope
from lightning_offload.shadow import shadow
from lightning_offload.storage.tensors import has_storage


def hide_behind_copies(owners: Sequence[nn.Module], router: Router, scope: Scope, stack: ExitStack) -> None:
    """Call it under `internal()`."""
    copies: dict[Tensor, Tensor] = {}
    for owner in owners:
        for name, param in parameters_of(owner).items():
            if param is None or (guards.is_guarded(param) and not scope.hides_weights):
                continue
            if name in vars(owner) or not _is_hosted(param):
                continue
            if quantized.parts(param):
                # Those of bitsandbytes' own layers are lent call by call, so that backward doesn't hold them.
                if scope.hides_weights or not bitsandbytes.has_own_forward(owner):
                    copy = stack.enter_context(_quantized_copy(param, router, scope))
                    stack.enter_context(quantized.computing_with(owner, name, copy))
            else:
                if param not in copies:
                    copies[param] = stack.enter_context(_parameter_copy(param, router, scope))
                if isinstance(owner, torch.jit.ScriptModule):  # Its code reads the registry alone.
                    _swap(parameters_of(owner), name, copies[param], stack)
                else:  # An instance attribute hides it from `self.weight`, while `parameters()` gives the real one.
                    stack.enter_context(shadow(owner, name, copies[param]))
        for name, buffer in list(buffers_of(owner).items()):
            if buffer is not None and _is_hosted(buffer):
                if buffer not in copies:
                    copies[buffer] = stack.enter_context(_buffer_copy(buffer, scope.block.device.device))
                _swap(buffers_of(owner), name, copies[buffer], stack)


def _is_hosted(tensor: Tensor) -> bool:
    return tensor.is_cpu and not is_lazy(tensor)


@contextmanager
def _parameter_copy(param: Tensor, router: Router, scope: Scope) -> Iterator[Tensor]:
    slot = _slot_of(param, scope)
    # Linked to autograd even where that is off: another thread may come in and use it.
    linked = not torch.is_inference_mode_enabled()
    if slot is not None:
        use = router.use(scope, slot, linked)
        use.is_exposed |= not scope.hides_weights  # Without guards, a write through `.data` would go unheard.
        yield use.tensor
        return
    with torch.set_grad_enabled(linked):
        copy = param.to(scope.block.device.device)
    if not has_storage(param):  # A tensor subclass knows best how to move itself.
        yield copy
        return
    stand_ins.imitate(copy, param)
    with _bringing_edits_home(param, copy):
        yield copy


@contextmanager
def _quantized_copy(weight: Tensor, router: Router, scope: Scope) -> Iterator[Tensor]:
    device, uses = scope.block.device.device, []

    def bring(part: Tensor) -> Tensor:
        if (slot := _slot_of(part, scope)) is None:  # The user has replaced it since the last plan.
            return Tensor.to(part, device)
        uses.append(router.use(scope, slot))
        return uses[-1].tensor

    with plain_torch():
        copy = quantized.copy_of(weight, device, bring)
        count = version(copy)
    try:
        yield copy
    finally:
        with internal():
            for use in uses if version(copy) != count else ():  # A wrapper's kernels don't count their parts' edits.
                use.is_exposed = True


def _slot_of(param: Tensor, scope: Scope) -> Slot | None:
    if isinstance(owner := guards.owner_of(param), Slot) and owner.group in scope.block.groups:
        return owner
    return next((slot for group in scope.block.groups for slot in group.slots if slot.param is param), None)


@contextmanager
def _buffer_copy(buffer: Tensor, device: torch.device) -> Iterator[Tensor]:
    with plain_torch():
        copy = buffer.to(device)
    with _bringing_edits_home(buffer, copy):
        yield copy


@contextmanager
def _bringing_edits_home(tensor: Tensor, copy: Tensor) -> Iterator[None]:
    """BatchNorm writes without raising the version, and so does `.data`. So values are compared."""
    with plain_torch():
        before, count = copy.clone(), version(copy)
    try:
        yield
    finally:
        with plain_torch():
            if (copy.shape, copy.dtype, copy.device) != (before.shape, before.dtype, before.device):
                tensor.data = copy.detach().cpu()
            elif version(copy) != count or not torch.equal(copy, before):
                tensor.data.copy_(copy)


def _swap(registry: dict[str, Any], name: str, copy: Tensor, stack: ExitStack) -> None:
    def put_back(original: Tensor) -> None:
        with internal():
            if name in registry and registry[name] is copy:  # Otherwise the forward has assigned a new one.
                registry[name] = original

    stack.callback(put_back, registry[name])
    registry[name] = copy
