"""The ranks of one machine, which hold one copy of the offloaded state between them, and who owns which part."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.optim import Optimizer

from lightning_offload.distributed.board import Board
from lightning_offload.planning.blocks import Layout
from lightning_offload.planning.costs import Cost
from lightning_offload.planning.optimizers import Traits, traits_of
from lightning_offload.planning.result import Plan
from lightning_offload.planning.sizes import format_size
from lightning_offload.runtime import guards, quantized
from lightning_offload.runtime.param_group import ParamGroup
from lightning_offload.runtime.placement import Placement
from lightning_offload.storage import peers, system

# The seconds for which a rank waits at a step for others that may never take it.
PATIENCE = 60.0
# After waiting in vain, the ranks don't try for this many reductions.
_PAUSE = 16


class Name(NamedTuple):
    """A group, in words that mean the same on every rank."""

    owner: int
    digest: str


def can_be_joint(traits: Traits | None) -> bool:
    """Tell whether an optimizer's step is known to follow from its settings, tensors and counters alone."""
    return traits is not None and traits.is_torchs and traits.elementwise


def connect(local_ranks: int, timeout: float) -> Board | None:
    """Return the board of this rank's node, unless its ranks can't open each other's files. It is a collective."""
    rank, fd, secret, opened = dist.get_rank(), -1, os.urandom(16), dict[int, int]()
    local = slice(rank - rank % local_ranks, rank - rank % local_ranks + local_ranks)
    with suppress(OSError):
        if system.LINUX and guards.work() and peers.writes_show():
            fd = system.file_in_ram("lightning-offload-board")
            os.pwrite(fd, secret, 16)
    try:
        for index, (link, theirs) in enumerate(_gather((f"/proc/{os.getpid()}/fd/{fd}", secret))[local]):
            with suppress(OSError):  # In another container the same path is missing, or somebody else's.
                if fd >= 0 and "lightning-offload-board" in os.readlink(link):
                    opened[index] = os.open(link, os.O_RDWR)
                    if os.pread(opened[index], 16, 16) != theirs:
                        os.close(opened.pop(index))
        first = opened.pop(0) if all(_gather(len(opened) == local_ranks)[local]) else None
    finally:
        for each in (fd, *opened.values()):
            if each >= 0:
                os.close(each)
    # Closing any descriptor of the file would have dropped the locks. Nobody looks for them before the next collective.
    return None if first is None else Board(first, rank % local_ranks, local_ranks, timeout)


def _gather(value: object) -> list:
    values: list[object] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Node:
    """Each rank makes its own plan. What the plans all offload can be shared, and lies where its owner's puts it."""

    def __init__(self, board: Board, placement: Placement) -> None:
        self.board, self._placement = board, placement
        self._keys: dict[int, tuple[str, int]] = {}  # By the id of a tensor: its key and its owner.
        self._names: WeakKeyDictionary[ParamGroup, Name] = WeakKeyDictionary()
        self._reductions = self._events = self._resume_at = 0
        self.expects_steps = False  # Whether all ranks have agreed to meet at their steps until the next reduction.

    # Planning

    def assign(self, layout: Layout, costs: Mapping[str, Cost], optimizers: Sequence[Optimizer]) -> dict[str, Cost]:
        """Deal the blocks out, and return the costs with those marked that another rank is expected to hold."""
        units: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for key in layout.tensors:
            units[tuple(layout.users[key])].append(key)
        sizes = {unit: sum(costs[key].weight for key in keys if not costs[key].buffer) for unit, keys in units.items()}
        loads, owners = [0] * self.board.size, dict[str, int]()
        for unit in sorted(units, key=lambda unit: -sizes[unit]):
            owner = loads.index(min(loads))
            loads[owner] += sizes[unit]
            owners |= dict.fromkeys(units[unit], owner)
        parts = ((part, key) for key, tensor in layout.tensors.items() for part in quantized.parts_or_whole(tensor))
        self._keys = {id(part): (key, owners[key]) for part, key in parts}
        self._names.clear()
        apart = {
            id(param) for each in _unshared(optimizers) for group in each.param_groups for param in group["params"]
        }
        return {
            key: cost._replace(
                borrowed=owners[key] != self.board.rank
                and not (cost.buffer or (cost.grad and id(layout.tensors[key]) in apart))
            )
            for key, cost in costs.items()
        }

    def groups(self) -> dict[Name, ParamGroup]:
        found = {}
        for group in self._placement.groups:
            if group not in self._names:
                if not all(id(param) in self._keys for param in group.params):
                    continue
                keys = [self._keys[id(param)] for param in group.params]
                facts = repr((keys, group.dtype, group.cells)).encode()
                self._names[group] = Name(keys[0][1], hashlib.sha256(facts).hexdigest()[:24])
            found[self._names[group]] = group
        return found

    # Keeping in step

    def begin_reduction(self) -> None:
        self._reductions, self._events = self._reductions + 1, 0
        self.board.reach((self._reductions, 0))

    @property
    def is_willing(self) -> bool:
        return self._reductions >= self._resume_at and bool(self._placement.groups)

    def pass_by(self) -> None:
        """Tell the ranks that wait at a step that this one has gone on without it."""
        self._events += 1
        self.board.reach((self._reductions, self._events))

    def meet_at_step(self) -> bool:
        """DistributedDataParallel lets a rank step on its own, so the others may be elsewhere, even waiting for it."""
        if not self.expects_steps:
            return False
        self._events += 1
        if not self.board.meet((self._reductions, self._events - 1), PATIENCE):
            self.expects_steps, self._resume_at = False, self._reductions + _PAUSE
        return self.expects_steps


def _unshared(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    return [each for each in optimizers if not can_be_joint(traits_of(each))]


def describe_sharing(
    plan: Plan, local_ranks: int, node: Node | None, costs: Mapping[str, Cost], optimizers: Sequence[Optimizer]
) -> Plan:
    if local_ranks == 1:
        return plan
    if node is None:
        text = (
            "Each rank keeps its own copy of the offloaded state, since the ranks of this node can't share memory."
            " That takes Linux, and processes that can open each other's files in /proc."
        )
        return replace(plan, sharing=text)
    hosted = [costs[key] for key, homes in plan.homes.items() if not isinstance(homes.weight, int)]
    own = format_size(sum(cost.total for cost in hosted if not cost.borrowed))
    text = (
        f"The {local_ranks} ranks of this node share one copy of the offloaded state, of which this one holds {own}."
        " The plan's other figures are those of a rank on its own."
    )
    for optimizer in _unshared(optimizers)[:1]:
        text += (
            f" Each rank keeps its own copy of the weights and state of {type(optimizer).__name__}, since only"
            " torch's elementwise optimizers are known to step alike on all."
        )
    return replace(plan, sharing=text)
