"""Have a group's owner update it for the whole node, in pages that all its ranks map.

Note [Joint updates]
Under DistributedDataParallel each rank steps its own copy. One step can stand for them all if all would do the same to
the same bytes. So at each step the ranks compare, for each group, the optimizer, its settings and counters, where the
gradients came from, and the ranges that they map. Gradients that anybody may have changed are compared by a digest, and
extents that aren't shared by their bytes, after which they are. Any other group takes the plain path on every rank.

Each decision follows from messages that all ranks have, so they need no further word to agree on it.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_offload.compat.torch import in_backward
from lightning_offload.distributed.averages import SharedAverages
from lightning_offload.distributed.node import Name, Node, can_be_joint
from lightning_offload.optim import twin
from lightning_offload.optim.pieces import Part, Update
from lightning_offload.runtime.gradient_store import expand, overlaps
from lightning_offload.runtime.optimizer_state import Constant, is_counter
from lightning_offload.runtime.param_group import ParamGroup
from lightning_offload.storage import peers, system
from lightning_offload.storage.extent import Extent
from lightning_offload.storage.host import Host
from lightning_offload.storage.region import Region
from lightning_offload.storage.tensors import flat

# The kinds of extent are these, and the names in the optimizer's state.
_WEIGHTS, _NARROW = "/weights", "/narrow"
_FROZEN = "frozen"
_LONGEST_PAUSE = 64  # Steps between two tries to share a group whose bytes differ.
Key = tuple[Name, str]


class _Claim(NamedTuple):
    """What one rank is about to do with a group."""

    recipe: str
    gradients: str | None  # Where they came from, if that is known.
    ranges: Mapping[str, object]  # For each kind of extent: the range that it shares and may go on sharing, or None.


class JointUpdates:
    """Call it under `plain_torch()`, on the thread that steps."""

    def __init__(self, node: Node, averages: SharedAverages, host: Host) -> None:
        self._node, self._board, self._averages, self._host = node, node.board, averages, host
        self._steps = 0
        self._first: list[Update] = []  # The joint updates of this step that make state.
        self._pauses: dict[Name, tuple[int, int]] = {}  # The length of the last one, and the step at which it ends.

    def agree(self, updates: Sequence[Update]) -> None:
        """Share what is equal, frozen weights too, and mark the updates that one rank does for all."""
        # In backward, gradients are still each rank's own, and another rank may be waiting for this one's.
        if in_backward() or not self._node.meet_at_step():
            return
        self._steps += 1
        groups, stepped = self._node.groups(), {update.group: update for update in updates}
        own = {name: self._extents(name, group, stepped.get(group)) for name, group in groups.items()}
        claims = {name: self._claim(name, each, stepped.get(groups[name])) for name, each in own.items() if each}
        everyone = self._board.exchange("a step", claims)
        agreed = {name: [each[name] for each in everyone] for name in sorted(set(claims).intersection(*everyone))}
        agreed = {name: each for name, each in agreed.items() if len({claim.recipe for claim in each}) == 1}

        unknown = [
            name for name, each in agreed.items() if {claim.gradients for claim in each} != {each[0].gradients or ""}
        ]
        if unknown:
            digests = self._board.exchange("a step", [self._digest(stepped[groups[name]]) for name in unknown])
            for name, each in zip(unknown, zip(*digests, strict=True), strict=True):
                if len(set(each)) > 1:
                    self._pause(name)
                    del agreed[name]

        ranges = {
            (name, kind): {claim.ranges[kind] for claim in each}
            for name, each in agreed.items()
            for kind in sorted(each[0].ranges)
            if all(kind in claim.ranges for claim in each)
        }
        apart = {key: own[key[0]][key[1]] for key, found in ranges.items() if len(found) > 1 or None in found}
        failed = self._join(apart, groups, stepped) if apart else set()
        joint = [name for name in agreed if name not in failed]
        for index, name in enumerate(joint):
            if (update := stepped.get(groups[name])) is not None:
                self._divide(
                    update,
                    name,
                    index,
                    shares_narrow=any(kind.startswith(_NARROW) and (name, kind) in ranges for kind in own[name]),
                )
            _mark_clean(groups[name])

    def _extents(self, name: Name, group: ParamGroup, update: Update | None) -> dict[str, Extent]:
        """Return the extents of a group by their kinds, or none if this rank can't share it in this step."""
        weights = group.weights
        if self._steps < self._pauses.get(name, (0, 0))[1] or not group.is_regular:
            return {}
        if update is None:
            if group.gradients.trains or group.pending_update is not None:
                return {}
            narrow = (
                weights.narrow.extent if weights.narrow and weights.narrow.is_current and group.is_exclusive() else None
            )
            found = {_WEIGHTS: weights.extent} if weights.extent and weights.are_attached else {}
        else:
            arrays = (each for part in update.parts for each in part.state_sources if not is_counter(each))
            if not (can_be_joint(update.traits) and weights.extent and weights.are_attached):
                return {}
            if not all(isinstance(each, Extent) for each in arrays):
                return {}
            weights.wait_for_upload()  # The owner can't know of this rank's copies.
            narrow, found = update.narrow, {_WEIGHTS: weights.extent}
            found |= {kind: each for kind, each in group.state.extents.items() if isinstance(kind, str)}
        group.shared.unshare_written()
        if narrow is not None:
            found[f"{_NARROW} {narrow.dtype}"] = narrow
        homes = {each.home for each in found.values()} | {group.homes.state if update else "cpu"}
        is_owner = name.owner == self._board.rank
        return {} if is_owner and not all(map(self._host.can_lend, homes)) else found  # type: ignore[arg-type]

    def _claim(self, name: Name, extents: Mapping[str, Extent], update: Update | None) -> _Claim:
        ranges = {kind: self._range(name, each, update is not None) for kind, each in extents.items()}
        if update is None:
            return _Claim(_FROZEN, _FROZEN, ranges)
        kinds = sorted(kind for kind in extents if not kind.startswith(_NARROW))
        settings = {id(part.options): repr(sorted(part.options.items())) for part in update.parts}
        parts = [(part.slot.index, settings[id(part.options)], _plain_state(part)) for part in update.parts]
        origins = [(self._averages.origin(part.slot), part.edits) for part in update.parts]
        is_known = all(origin is not None for origin, _ in origins)
        return _Claim(_hash((type(update.optimizer), kinds, parts)), _hash(origins) if is_known else None, ranges)

    def _range(self, name: Name, extent: Extent, is_stepped: bool) -> object:
        region = extent.region
        if region.file is None or not extent.is_shared or region.is_borrowed == (name.owner == self._board.rank):
            return None
        if is_stepped and self._host.worker is None and region.is_inherited:  # See Note [Forks].
            return None
        return region.file.identity, region.offset

    def _digest(self, update: Update) -> bytes:
        digest = hashlib.sha256()
        for part in update.parts:
            for values in self._gradient(part):
                digest.update(system.bytes_at(values.data_ptr(), values.nbytes))
        return digest.digest()

    def _gradient(self, part: Part) -> Iterator[Tensor]:
        host, grad, cell, dtype = self._host, part.grad, part.slot.cell, part.slot.group.dtype
        if isinstance(grad, Extent):
            for _, piece in host.pieces(grad.region, grad.dtype, cell.start, cell.stop, read=True):
                yield expand(piece, part.edits, host.buffers.take(len(piece), dtype))
        else:
            for piece in flat(grad).split(host.piece_length):
                with host.reading(piece):
                    yield piece

    def _join(
        self, extents: Mapping[Key, Extent], groups: Mapping[Name, ParamGroup], stepped: Mapping[ParamGroup, Update]
    ) -> set[Name]:
        """Share these extents, but for the groups in which some rank has other bytes than the owner. Return those."""
        rank, offers = self._board.rank, {}
        for (name, kind), extent in extents.items():
            group = groups[name]
            if group not in stepped:
                group.weights.begin_update(())  # No job may be reading when the pages change.
                group.weights.wait_for_upload()
            if name.owner == rank:
                # Nobody else may map a range that is going to change, neither a child nor a tensor of an earlier run.
                if extent.is_shared or extent.region.file is None or extent.region.is_inherited:
                    extent.renew()
                offers[name, kind] = peers.lend(extent.region)
        everyone = self._board.exchange("a step", offers)
        borrowed, failed = dict[Key, Region](), set[Name]()
        for (name, kind), extent in extents.items():
            if name.owner != rank and name not in failed:
                borrowed[name, kind] = region = peers.borrow(everyone[name.owner][name, kind])
                # A copy in 16 bits that the update is about to write follows from the weights.
                is_derived = kind.startswith(_NARROW) and groups[name] in stepped
                if not (is_derived or self._has_same_bytes(extent, region)):
                    failed.add(name)
        failed = failed.union(*self._board.exchange("a step", failed))
        for (name, kind), extent in extents.items():
            if name not in failed:
                extent.share(borrowed.get((name, kind)))
                groups[name].shared.may_exist = True
                self._host.meter.shortcuts["shared_extent"] += 1
                self._pauses.pop(name, None)
        for name in failed:
            self._pause(name)
        return failed

    def _has_same_bytes(self, extent: Extent, theirs: Region) -> bool:
        is_copy = extent.is_empty()  # No tensor lies in the 16-bit copy.
        cells = {index: cell for index, cell in enumerate(extent.cells) if is_copy or not extent.is_free(index)}
        read = partial(self._host.pieces, dtype=extent.dtype, start=0, stop=extent.cells[-1].stop, read=True)
        for (first, ours), (_, other) in zip(read(extent.region), read(theirs), strict=True):
            for _, at, part in overlaps(cells, first, ours):
                if not torch.equal(_bits(part), _bits(other[at - first : at - first + len(part)])):
                    return False
        return True

    def _pause(self, name: Name) -> None:
        length = min(2 * self._pauses.get(name, (0, 0))[0] or 1, _LONGEST_PAUSE)
        self._pauses[name] = length, self._steps + length

    def _divide(self, update: Update, name: Name, index: int, shares_narrow: bool) -> None:
        board, narrow = self._board, update.group.weights.narrow
        self._host.meter.shortcuts["joint_update"] += 1
        if any(part.is_first and twin.makes_state(update.optimizer, part.options) for part in update.parts):
            self._first.append(update)
        if name.owner == board.rank:
            update.report = partial(board.mark, index, board.ticket)
            if update.narrow is not None and not shares_narrow:
                update.narrow.unshare()
        else:
            update.wait_for_owner = partial(board.wait_for_mark, index, board.ticket, name.owner)
            if narrow is not None and not shares_narrow:
                narrow.is_current = False
            _step_counters(update)

    def share_new_state(self) -> None:
        """Once the owners have done the first steps among the joint updates, map the extents that those have made."""
        first, self._first = self._first, []
        if not first:
            return
        names = {group: name for name, group in self._node.groups().items()}
        offers = {}
        for update in (update for update in first if update.report):
            for kind, extent in update.group.state.extents.items():
                if isinstance(kind, str) and not extent.is_shared:
                    offers[names[update.group], kind] = peers.lend(extent.region)
                    extent.share()
        groups = {names[update.group]: update for update in first if update.wait_for_owner}
        for theirs in self._board.exchange("a step", offers):
            for (name, kind), location in theirs.items():
                if name in groups:
                    common = peers.borrow(location)
                    groups[name].group.state.extent(kind, Region(common.used, None)).share(common)
        self._board.exchange("a step", None)
        for update in groups.values():
            for part in update.parts:
                part.made |= {kind: update.group.state.extents[kind] for kind, each in part.made.items() if each is ...}


def _step_counters(update: Update) -> None:
    """Do the rest of another rank's update: step one element with each parameter's own counters.

    What a first step makes of them goes to `made`, with `...` for each array.
    """
    groups: dict[Any, dict[str, Any]] = {}
    states: dict[Tensor, dict[str, Any]] = defaultdict(dict)
    zero = partial(torch.zeros, 1, dtype=update.group.dtype)
    for part in update.parts:
        param = zero(requires_grad=True)
        param.grad = zero()
        states[param] = {
            name: each.value if isinstance(each, Constant) else zero() if isinstance(each, Extent) else each
            for name, each in part.state.items()
        }
        groups.setdefault((id(part.options), part.is_first), {**part.options, "params": []})["params"].append(param)
    twin.step_twin(update.optimizer, list(groups.values()), states)
    for part, state in zip(update.parts, states.values(), strict=True):
        for name, value in state.items():
            if isinstance(known := part.state.get(name), Tensor):
                known.copy_(value)
            elif known is None or (isinstance(known, Constant) and value is not known.value):
                part.made[name] = ... if isinstance(value, Tensor) and value.dim() else value


def _plain_state(part: Part) -> list[tuple[str, object]]:
    entries = sorted(part.state.items())
    return [
        (name, (each.dtype, each.item()) if isinstance(each, Tensor) else each if isinstance(each, Constant) else None)
        for name, each in entries
    ]


def _mark_clean(group: ParamGroup) -> None:
    """Spare the search for written pages, for as long as each write would meet a guard."""
    if group.shared.may_exist and group.may_be_late() and group.state.has_no_strays():
        for extent in group.extents():
            extent.region.is_clean = extent.is_shared


def _bits(values: Tensor) -> Tensor:
    return values.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[values.itemsize])


def _hash(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
