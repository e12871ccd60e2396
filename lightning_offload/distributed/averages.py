"""Keep one copy of the averaged gradients for a node.

Where no rank has a gradient in a group as a reduction begins, only the group's owner takes the averages home. Once
backward ends, every rank holds them in the owner's extent, which nobody writes to until they all have let go again.
Gradients that a rank has accumulated are its own, so such a group stays in each rank's store.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_offload.distributed.node import Name, Node
from lightning_offload.runtime.gradient_sender import GradientSender
from lightning_offload.runtime.gradient_store import GradientStore, Held
from lightning_offload.runtime.param_group import ParamGroup, Slot
from lightning_offload.storage import peers
from lightning_offload.storage.extent import Extent


@dataclass(eq=False)
class _Averages:
    """Those of one group. The owner fills `store`, and the others map its extent."""

    name: Name
    store: GradientStore
    sender: GradientSender
    location: peers.Location | None = None
    arrived: set[int] = field(default_factory=set)


class SharedAverages:
    """Call it under `plain_torch()`."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._shared: dict[ParamGroup, _Averages] = {}
        self._untouched: dict[ParamGroup, Mapping[int, Held]] = {}
        self._count = 0
        self.norms: dict[Slot, Tensor] = {}  # Of the last averages, where they are known.

    def begin(self) -> None:
        """Agree on the groups, before a backward that reduces."""
        node, groups, self._untouched = self._node, self._node.groups(), {}
        node.begin_reduction()
        self.norms.clear()
        ready = {name for name, group in groups.items() if self._is_ready(name, group)}
        answers = node.board.exchange("the start of backward", (node.is_willing, ready))
        node.expects_steps = all(willing for willing, _ in answers)
        self._count += 1
        earlier, self._shared = self._shared, {}
        for name in ready.intersection(*(theirs for _, theirs in answers)):
            group, each = groups[name], earlier.get(groups[name])
            if each is None or each.name != name:
                layout = group.cells, group.dtype, group.device
                each = _Averages(name, GradientStore(*layout), GradientSender(*layout))
            self._shared[group] = each
            each.store.held, each.arrived = {}, set()
            if self._owns(each) and each.store.home != group.homes.grad:
                each.store.place(group.homes.grad, compact=False)  # type: ignore[arg-type]

    def _is_ready(self, name: Name, group: ParamGroup) -> bool:
        gradients = group.gradients
        if not gradients.trains or not group.is_regular or not all(map(gradients.is_hooked, range(len(group.cells)))):
            return False
        gradients.settle()
        is_owner = name.owner == self._node.board.rank
        return gradients.is_empty and (not is_owner or group.device.host.can_lend(group.homes.grad))  # type: ignore[arg-type]

    def _owns(self, each: _Averages) -> bool:
        return each.name.owner == self._node.board.rank

    def take(self, slot: Slot, grad: Tensor, is_wanted: bool) -> bool:
        """Take an average, and tell whether `end` will deliver it. The owner keeps it for the others in any case."""
        if (each := self._shared.get(slot.group)) is None:
            return False
        if self._owns(each):
            with slot.group.device.lock:
                each.sender.add(each.store, slot.index, grad, may_sum=False)
        if is_wanted:
            each.arrived.add(slot.index)
        return is_wanted

    def end(self, reduced: Collection[Tensor], give: Callable[[Tensor, Tensor], None]) -> None:
        """Deliver the averages. `give` adds one to whatever gradient its parameter has."""
        if self._shared:
            offers = {each.name: self._offer(group, each) for group, each in self._shared.items() if self._owns(each)}
            everyone = self._node.board.exchange("the end of backward", offers)
            for group, each in self._shared.items():
                if each.arrived:
                    self._deliver(group, each, *everyone[each.name.owner][each.name], give)
            self._node.board.exchange("the end of backward", None)  # Until all have borrowed, no range may be freed.
        for group in self._node.groups().values():
            group.gradients.settle()
            held = group.gradients.store.held
            self._untouched[group] = {index: each for index, each in held.items() if group.params[index] in reduced}
            self.norms |= {group.slots[index]: each.norm for index, each in held.items() if each.norm is not None}

    def _offer(self, group: ParamGroup, each: _Averages) -> tuple[peers.Location | None, dict[int, float | None]]:
        with group.device.lock:
            each.sender.send()
            each.store.wait()
        norms = {index: None if held.norm is None else float(held.norm) for index, held in each.store.held.items()}
        return None if each.store.extent is None else peers.lend(each.store.extent.region), norms

    def _deliver(
        self,
        group: ParamGroup,
        each: _Averages,
        location: peers.Location | None,
        norms: Mapping[int, float | None],
        give: Callable[[Tensor, Tensor], None],
    ) -> None:
        store, host = each.store, group.device.host
        assert location is not None
        if not self._owns(each) and location != each.location:
            store.extent = Extent(host, group.cells, group.dtype, "cpu", peers.borrow(location))
        assert store.extent is not None
        each.location = location
        known = {index: torch.tensor(norm, dtype=group.dtype) for index, norm in norms.items() if norm is not None}
        store.held = {index: Held(known.get(index)) for index in sorted(each.arrived)}
        if group.gradients.adopt(store.extent, dict(store.held)):
            host.meter.shortcuts["shared_gradient"] += 1
            return
        for index in store.held:
            cell = group.cells[index]
            store.read(index, grad := torch.empty_strided(cell.shape, cell.strides, dtype=group.dtype))
            give(group.params[index], grad)

    def abandon(self) -> None:
        """After a backward that failed, drop what was on its way."""
        for group, each in self._shared.items():
            with group.device.lock:
                each.sender.drop()

    def origin(self, slot: Slot) -> int | None:
        """Return the number of the reduction whose result a gradient is, but for the edits that are noted."""
        held = slot.group.gradients.store.held.get(slot.index)
        return self._count if held is not None and self._untouched.get(slot.group, {}).get(slot.index) is held else None
