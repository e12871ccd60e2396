"""Have the weights of the running block at hand, and those of the next blocks on their way."""

from collections.abc import Sequence

from lightning_offload.compat.torch import plain_torch
from lightning_offload.runtime.blocks import Block
from lightning_offload.runtime.device import Device
from lightning_offload.runtime.order import CallOrder
from lightning_offload.runtime.param_group import ParamGroup


class Prefetcher:
    """One for each device. Whichever thread runs a block, forward or backward, calls it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._blocks: list[Block] = []
        self._orders = {False: CallOrder[Block]([]), True: CallOrder[Block]([])}  # By whether the pass trains.
        self._order = self._orders[False]
        self._held: list[Block] = []
        self.first_seen: dict[Block, None] = {}
        self.current: Block | None = None
        self.lookahead = self.peak_mapped_bytes = 0

    def follow(self, blocks: Sequence[Block], lookahead: int) -> None:
        self.lookahead = lookahead
        if (offloaded := [block for block in blocks if block.is_offloaded]) != self._blocks:
            self._blocks = offloaded
            self._orders = {False: CallOrder(offloaded), True: CallOrder(offloaded + offloaded[-2::-1])}
        self._order = self._orders[False]

    def begin_pass(self, training: bool) -> None:
        with self._device.lock, plain_torch():
            self.current = None
            self._device.passes += 1
            self._order = self._orders[training]
            self._order.restart()

    def visit(self, block: Block) -> None:
        """Make a block's weights ready, start on those expected next, and let go of the rest."""
        if block is self.current or not block.is_offloaded:
            return
        with self._device.lock, plain_torch():
            # With an accelerator the disk has to be one block ahead of the link.
            extra = self._device.streams is not None and self.lookahead > 0
            ahead = self._order.reach(block, self.lookahead + extra)
            self._hold([block, *ahead])
            self.current, self.first_seen[block] = block, None
            if block.has_loose:
                block.loose_pages.fetch(block.loose())
            for group in filter(self.may_be_early, block.fetched):
                self.load(group)
            for distance, following in enumerate(ahead, 1):
                self._prefetch(following, uploads=distance <= self.lookahead)
            self.peak_mapped_bytes = max(self.peak_mapped_bytes, self.mapped_bytes)
            block.loose_pages.wait()

    def load(self, group: ParamGroup) -> None:
        """Wait for a group of the current block. Call it under the device's lock and `plain_torch()`."""
        if not group.weights.is_at_hand:
            group.finish_update()
            group.weights.fetch()
            self._make_room(group)
            group.weights.upload(needed=True)

    def _make_room(self, needed: ParamGroup) -> None:
        """The copies for later blocks may lie so that a large one, such as an output layer, fits in no gap."""
        for block in self._held[:0:-1]:
            if not needed.weights.lacks_room:
                return
            for group in block.groups:
                if group not in self._held[0].groups and group is not needed and group.weights.is_at_hand:
                    group.weights.release()

    def _prefetch(self, block: Block, uploads: bool) -> None:
        if block.has_loose:
            block.loose_pages.fetch(block.loose())
        for group in block.fetched:
            if group.pending_update is None and self.may_be_early(group):
                group.weights.fetch()
                if uploads:
                    group.weights.upload(needed=False)

    def may_be_early(self, group: ParamGroup) -> bool:
        """A copy before its first use is right only if no write can get past the guards. Pages are never stale."""
        return self._device.streams is None or group.is_exclusive()

    def _hold(self, blocks: list[Block]) -> None:
        groups = {group for block in blocks for group in block.groups}
        passed, self._held = [block for block in self._held if block not in blocks], blocks
        for block in passed:
            block.loose_pages.evict()
            for group in block.groups:
                if group not in groups:
                    group.weights.release()

    @property
    def mapped_bytes(self) -> int:
        held = set(self._held)
        return sum(each.loose_pages.nbytes + sum(group.weights.pages.nbytes for group in each.groups) for each in held)

    def forget(self) -> None:
        self._held, self.current, self.first_seen = [], None, {}
        self.follow([], 0)

    def clear(self) -> None:
        """Let go of everything, so that no read is on its way when weights are written or moved."""
        with self._device.lock, plain_torch():
            self.current = None
            self._hold([])
