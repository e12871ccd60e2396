"""Make one call of the optimizer, for all the parameters that have elements in a piece."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from lightning_offload.compat.torch import is_wrapper
from lightning_offload.optim import twin
from lightning_offload.optim.clipping import Scale
from lightning_offload.optim.pieces import Part, Piece
from lightning_offload.optim.workspaces import Workspace
from lightning_offload.runtime.gradient_store import expand
from lightning_offload.runtime.optimizer_state import Constant, Entry, OwnExtent, Source, Wrapped, is_counter
from lightning_offload.storage.extent import Extent
from lightning_offload.storage.tensors import CPU


def step_piece(piece: Piece, space: Workspace) -> None:
    update = piece.update
    with space.begin(piece):
        calls = [_Call(piece, part, space) for part in piece.parts]
        space.wait_for_loads()
        factor = _factor_for_kernel(piece)
        groups: dict[Any, dict[str, Any]] = {}
        states: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        for call in calls:
            call.set_gradient(edited=factor is None)
            states[call.param] = dict(call.state)
            # A kernel for several tensors may need all of them to have state, or none.
            key = id(call.part.options), call.part.is_first
            group = groups.get(key) or groups.setdefault(key, {**call.part.options, "params": []})
            group["params"].append(call.param)
        scale = None if factor is None else torch.full((), 1 / factor, dtype=torch.float32, device=space.device)
        twin.step_twin(update.optimizer, list(groups.values()), states, scale)
        for call in calls:
            call.store(states[call.param])
        space.end(piece)


def _factor_for_kernel(piece: Piece) -> float | None:
    """Return the product of the factors that clipping and unscaling have noted, if the kernel can apply it."""
    edits, update = piece.parts[0].edits, piece.update
    if update.group.dtype != torch.float32 or not edits or not all(isinstance(edit, Scale) for edit in edits):
        return None
    for part in piece.parts:
        # A gradient in full width takes one pass anyway, to the scratch memory, which scales it for nothing.
        if part.edits != edits or part.grad.dtype == torch.float32:
            return None
        if not twin.is_fused_adam(update.optimizer, part.options):
            return None
    factor = math.prod(edit.factor for edit in edits)  # type: ignore[attr-defined]
    return factor if 1e-30 < abs(factor) < 1e30 else None


class _Call:
    """What the optimizer gets of one parameter, and the way back from there."""

    def __init__(self, piece: Piece, part: Part, space: Workspace) -> None:
        self._piece, self.part, self._space, self._update = piece, part, space, piece.update
        self._is_last = piece.span(part)[1] == part.slot.cell.stop
        self._loaded: list[tuple[Tensor, Tensor]] = []  # All that the step writes: on the host, and in the workspace.
        self._weights = self._load(piece.elements(part, part.weights))
        self._grad = space.load(piece.elements(part, part.grad))
        self.param = self._shaped(self._weights, part.weights).requires_grad_()
        self.state = {name: self._entry(name, entry) for name, entry in part.state.items()}
        self._given = {name: each.detach() for name, each in self.state.items() if type(each) is Tensor}

    def _load(self, tensor: Tensor) -> Tensor:
        self._loaded.append((tensor, self._space.load(tensor)))
        return self._loaded[-1][1]

    def _shaped(self, values: Tensor, source: Source) -> Tensor:
        if self._piece.is_flat:
            return values.detach()
        if not isinstance(source, Extent):
            return values.as_strided(source.shape, source.stride()).detach()
        cell = source.cells[0] if isinstance(source, OwnExtent) else self.part.slot.cell
        return values.as_strided(cell.shape, cell.strides).detach()

    def _entry(self, name: str, entry: Entry) -> Any:
        if isinstance(entry, Constant):
            value, device = entry.value, self._space.device
            return value.to(device, non_blocking=device != CPU) if isinstance(value, Tensor) else value
        if isinstance(entry, Wrapped):
            inner = {inner: self._entry(inner, each) for inner, each in entry.inner.items()}
            return entry.wrap(inner, len(self._weights) if self._piece.is_flat else 0)
        if not is_counter(entry):
            return self._shaped(self._load(self._piece.elements(self.part, entry)), entry)
        # Each piece starts from the counters as they were before the step, so only the last gets the real ones.
        counter = entry if self._is_last else entry.clone()
        if name == "step" and not self.part.options.get("fused"):  # Where torch keeps it.
            return counter.detach()
        return (self._load if self._is_last else self._space.load)(counter).detach()

    def set_gradient(self, edited: bool) -> None:
        values, edits, dtype = self._grad, self.part.edits if edited else (), self._update.group.dtype
        if values.dtype != dtype:
            values = expand(values, edits, self._space.empty(len(values), dtype))
        elif self._space.device != CPU:
            values = expand(values, edits, values)
        elif edits and isinstance(edits[0], Scale):
            values = torch.mul(values, edits[0].factor, out=self._space.empty(len(values), dtype))
            values = expand(values, edits[1:], values)
        elif edits or not twin.is_fused_adam(self._update.optimizer, self.part.options):  # Some kernels write to it.
            values = expand(values, edits, self._space.empty(len(values), dtype))
        self.param.grad = self._shaped(values, self.part.weights)

    def store(self, state: dict[str, Any]) -> None:
        """Bring home the weights and the state as the step has left them."""
        piece, part, space, narrow = self._piece, self.part, self._space, self._update.narrow
        _take_over(self._shaped(self._weights, part.weights), self.param)
        for name, value in state.items():
            given: Any = self._given.get(name, self.state.get(name))
            if isinstance(part.state.get(name), Constant | None):
                if value is not self.state.get(name):
                    self._keep_new(name, value)
            elif isinstance(value, Tensor) and (value.shape, value.dtype) == (given.shape, given.dtype):
                _take_over(given, value)
            else:
                raise self._changed_state(name)
        if narrow is not None:  # First, since the next forward waits for it.
            fits = space.device != CPU and self._grad.dtype == narrow.dtype != self._weights.dtype
            space.store(piece.elements(part, narrow), self._grad.copy_(self._weights) if fits else self._weights)
        for target, values in self._loaded:
            space.store(target, values)
        for source in part.sources:
            if not isinstance(source, Extent) and source.dim():
                self._update.group.device.host.evict(piece.elements(part, source))

    def _keep_new(self, name: str, value: Any) -> None:
        piece, part, group = self._piece, self.part, self._update.group
        if self._update.is_late:
            if not (self._update.traits.counts_in_state and name == "step"):
                raise self._changed_state(name)
        elif not isinstance(value, Tensor):
            part.made[name] = value
        elif not value.dim() or name in self._update.traits.constants:
            part.made[name] = value.to(CPU, copy=True)
        elif not self._update.traits.elementwise:
            part.made[name] = group.state.copy_home(value)
        elif part.is_first and (value.shape, value.dtype) == (self.param.shape, group.dtype) and not is_wrapper(value):
            extent = part.made[name] = group.state.extent(name)
            if extent.region.home == "disk" and extent not in piece.buffers:
                piece.add_buffer(group.device.host, extent)
            piece.elements(part, extent).copy_(value)
        else:
            raise self._changed_state(name)

    def _changed_state(self, name: str) -> RuntimeError:
        rule = "Its first step for a parameter must make all of the state, which then keeps its shapes and dtypes"
        if self._update.traits.elementwise:
            rule += ", and with elementwise=True those are the parameter's"
        return RuntimeError(
            f"{type(self._update.optimizer).__name__} can't be streamed, because of {name!r} in its state. {rule}."
            " Change that, or remove the call of register_optimizer."
        )


def _take_over(given: Tensor, result: Tensor) -> None:
    """A step may put a new tensor in the place of the one that it was given, or give that one new `.data`."""
    if result is not given and (is_wrapper(given) or result.data_ptr() != given.data_ptr()):
        given.copy_(result)
