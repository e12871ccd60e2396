"""Bring weights, gradients and optimizer state to the homes that a plan gives them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from lightning_offload.engine import guards
from lightning_offload.engine.gradients import Gradients
from lightning_offload.engine.stash import place_of
from lightning_offload.planning.blocks import Layout
from lightning_offload.planning.costs import Cost
from lightning_offload.planning.placement import Plan
from lightning_offload.planning.sizes import Place
from lightning_offload.storage import mapped, system
from lightning_offload.storage.disk import extent
from lightning_offload.storage.heap import trim_heap
from lightning_offload.storage.host import Home, Host, home_of, is_borrowed
from lightning_offload.storage.tensors import CPU, has_storage, is_aliased, leaves

# Wraps a loop over (bytes, item) pairs, to show how far it has come.
Progress = Callable[[str, Sequence[tuple[int, Any]]], Iterable[Any]]


class _Part(NamedTuple):
    """A tensor of the model's state, under the parameter or buffer that it belongs to."""

    key: str
    kind: str  # A field of Homes.
    tensor: Tensor


class Residency:
    """Call it under `plain_torch()`, with no update or transfer on its way."""

    def __init__(self, host: Host, gradients: Gradients, root: torch.device, progress: Progress) -> None:
        self._host, self._gradients, self._root, self._progress = host, gradients, root, progress
        self.costs: Mapping[str, Cost] = {}  # Those behind the latest plan.
        self._originals: dict[Tensor, Tensor] = {}

    def resident(self, layout: Layout, optimizers: Sequence[Optimizer]) -> Counter[Place]:
        """Count the bytes of the model's state that are in each place right now."""
        sizes: Counter[Place] = Counter()
        for part in self._parts(layout, optimizers):
            for leaf in leaves(part.tensor):
                sizes[home_of(leaf) if leaf.is_cpu else place_of(leaf.device)] += leaf.nbytes
        sizes["cpu"] += self._gradients.spare_bytes()
        return sizes

    def require_disk(self, plan: Plan, layout: Layout, optimizers: Sequence[Optimizer]) -> None:
        """Raise now unless the offload folder has room for all that the plan has yet to put there."""
        parts = self._parts(layout, optimizers)
        there = {(part.key, part.kind) for part in parts if part.tensor.is_cpu and not self._is_astray(part, "disk")}
        needed = 0
        for key, homes in plan.homes.items():
            cost = self.costs[key]
            # A gradient may be wanted in full width, and optimizer state comes in tensors the size of the weight.
            counts = {"weight": 1, "grad": bool(cost.grad), "state": cost.state / max(cost.weight, 1)}
            for kind, count in counts.items():
                if getattr(homes, kind) == "disk" and (key, kind) not in there:
                    needed += int(count * extent(cost.weight))
        if needed:
            self._host.disk.require(needed)

    def apply(
        self,
        plan: Plan,
        layout: Layout,
        optimizers: Sequence[Optimizer],
        kinds: str = "weight grad state",
        counters: bool = False,
    ) -> None:
        parts = [part for part in self._parts(layout, optimizers) if part.kind in kinds]
        # What the plan has no room for, such as the last run's gradients, is not brought in from the disk.
        parts = [
            part
            for part in parts
            if getattr(self.costs[part.key], part.kind) or not part.tensor.is_cpu or self._home(plan, part) != "cpu"
        ]
        if plan.offloads:
            mapped.borrow(leaf.untyped_storage() for part in parts for leaf in leaves(part.tensor))
        moves = [(part, place) for part in parts if self._is_astray(part, place := self._home(plan, part))]
        # Make room before filling it: to the disk first, then off the devices, then onto them.
        moves.sort(key=lambda move: (move[1] != "disk", move[1] != "cpu"))

        # A gradient must be on its parameter's device at all times, so it is set aside while both move.
        crossing = {part.tensor for part, place in moves if part.kind == "weight" and self._crosses(part, place)}
        grads = {param: grad for param in crossing if param.is_leaf and (grad := guards.real_grad(param)) is not None}
        for param in grads:
            guards.set_real_grad(param, None)
        batches: dict[tuple[Place, int], list[Tensor]] = defaultdict(list)
        total = 0
        for part, place in moves:
            total += _size(part)
            batches[place, total // (32 * system.HUGE_PAGE)].append(part.tensor)
        sized = [
            (sum(leaf.nbytes for each in batch for leaf in leaves(each)), (place, batch))
            for (place, _), batch in batches.items()
        ]
        for place, batch in self._progress("Placing the model", sized):
            # The next step would have to fault all its pages in again, so only where the heap has lost something.
            from_heap = any(leaf.untyped_storage().resizable() for each in batch for leaf in leaves(each))
            self._move(batch, place)
            if from_heap:
                trim_heap()
        if moves:
            self._host.buffers.clear()
        for param, grad in grads.items():
            guards.set_real_grad(param, grad.to(param.device))
        for optimizer in optimizers if crossing or counters else ():
            _move_counters(optimizer)

    def _parts(self, layout: Layout, optimizers: Sequence[Optimizer]) -> Iterator[_Part]:
        for key, tensor in layout.tensors.items():
            yield _Part(key, "weight", tensor)
            if isinstance(tensor, nn.Parameter) and (grad := self._gradients.stored(tensor)) is not None:
                yield _Part(key, "grad", grad)
            for optimizer in optimizers:
                for value in tree_leaves(optimizer.state.get(tensor)):
                    if isinstance(value, Tensor) and value.dim():
                        yield _Part(key, "state", value)

    def _home(self, plan: Plan, part: _Part) -> Place:
        return getattr(plan.homes[part.key], part.kind)

    def _device(self, place: Place) -> torch.device:
        return torch.device(self._root.type, place) if isinstance(place, int) else CPU

    def _crosses(self, part: _Part, place: Place) -> bool:
        return part.tensor.device != self._device(place)

    def _is_astray(self, part: _Part, place: Place) -> bool:
        if part.tensor.is_meta:
            raise ValueError(
                f"{part.key!r} is on the meta device, so it has no values to train. Build or load the model in"
                " configure_model() or under trainer.init_module(): it is offloaded there as it grows."
            )
        if self._crosses(part, place):
            return True
        return not isinstance(place, int) and any(self._is_off_home(leaf, part, place) for leaf in leaves(part.tensor))

    def _is_off_home(self, leaf: Tensor, part: _Part, home: Home) -> bool:
        if is_borrowed(leaf):
            # Somebody else's file can be the home of what never changes.
            return home == "cpu" or part.kind != "weight" or part.tensor.requires_grad or mapped.is_written(leaf)
        pin = home == "cpu" and self._host.arena.pins and part.kind == "weight"
        return home_of(leaf) != home or (pin and not leaf.is_pinned())

    def _move(self, tensors: list[Tensor], place: Place) -> None:
        device = self._device(place)
        if place == "disk":
            tensors = [tensor for tensor in tensors if not self._return_to_file(tensor)]
        for tensor in tensors:
            if isinstance(tensor, nn.Parameter) and not tensor.requires_grad and _lies_in_file(tensor):
                self._originals[tensor] = tensor.data
            if tensor.device == device:
                continue
            if not is_lazy(tensor) and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                moved = tensor.detach().to(device)
                is_param = isinstance(tensor, nn.Parameter)
                torch.utils.swap_tensors(tensor, nn.Parameter(moved, tensor.requires_grad) if is_param else moved)
            elif isinstance(place, int) or not has_storage(tensor) or not tensor.numel():
                source = tensor.data
                tensor.data = source.to(device)
                for leaf in leaves(source):
                    self._host.evict(leaf)
        if not isinstance(place, int):
            self._host.move([leaf for tensor in tensors for leaf in leaves(tensor)], place)

    def _return_to_file(self, tensor: Tensor) -> bool:
        """Put a frozen weight back where it lay in the user's file, if it has not changed since it left."""
        original = self._originals.pop(tensor, None)
        if original is None or tensor.requires_grad or is_aliased(tensor) or original.dtype != tensor.dtype:
            return False
        with self._host.reading(original):
            if not torch.equal(original, tensor.cpu()):
                return False
        tensor.data = original
        return True

    def forget(self) -> None:
        self._originals.clear()


def _lies_in_file(tensor: Tensor) -> bool:
    return tensor.is_cpu and has_storage(tensor) and is_borrowed(tensor) and not mapped.is_written(tensor)


def _size(part: _Part) -> int:
    return sum(leaf.nbytes for leaf in leaves(part.tensor))


def _move_counters(optimizer: Optimizer) -> None:
    """Put scalar state where torch expects it: with its parameter, but for the step count of a plain kernel."""
    for group in optimizer.param_groups:
        on_device = group.get("fused") or group.get("capturable")
        for param in group["params"]:
            state = optimizer.state.get(param, {})
            for name, value in state.items():
                if isinstance(value, Tensor) and not value.dim():
                    # A copy in any case, so that it doesn't keep a whole checkpoint mapped.
                    state[name] = value.to(param.device if on_device or name != "step" else CPU, copy=True)
