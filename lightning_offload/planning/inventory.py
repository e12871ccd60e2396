"""What there is to place: the ties between blocks, and the fixed order in which tensors get room."""

from collections.abc import Container, Iterable, Mapping
from statistics import median
from typing import Literal

from lightning_offload.planning import tuning
from lightning_offload.planning.blocks import Layout
from lightning_offload.planning.costs import Cost, looked_up

Part = Literal["weight", "grad", "state", "narrow"]
PARTS: tuple[Part, ...] = ("weight", "grad", "state")
# What gets room in one piece: some parts of some tensors. On the host those of a block stay together, as one extent.
Item = tuple[tuple[str, ...], tuple[Part, ...]]


class Inventory:
    """The facts about a model that no budget changes.

    Every plan keeps a prefix of the same orders, so less room evicts a few tensors and moves no others.
    """

    def __init__(self, layout: Layout, costs: Mapping[str, Cost]) -> None:
        self.costs, self.users = costs, layout.users
        self.blocks = {block.name: block.keys for block in layout.blocks}
        self.groups = self._tie_blocks()
        self.group_keys = [
            list(dict.fromkeys(key for name in group for key in self.blocks[name])) for group in self.groups
        ]

        small = {key for key, cost in costs.items() if cost.buffer or cost.weight < tuning.SMALL}
        if 4 * sum(costs[key].total for key in small) > sum(cost.total for cost in costs.values()):
            # They are the model, so all their weights come before any of their state.
            small = {key for key in small if costs[key].buffer or costs[key].weight < tuning.TINY}
        first = sorted(self._spread(small), key=lambda key: costs[key].weight)
        large = self._outsized_last(self._spread(costs.keys() - small))
        trainable = [key for key in large if costs[key].grad]
        frozen = [key for key in large if not costs[key].grad]
        self.small = frozenset(small)
        #: For each block, the embeddings of which it only needs some rows. The tables are those with no other use.
        self.looked_up = {block.name: {key for key in looked_up(block) if key not in small} for block in layout.blocks}
        self.tables = {key for key in costs if all(key in self.looked_up[name] for name in self.users[key])}
        self.device_order = first + trainable + frozen
        stateful = self._by_block([key for key in trainable if costs[key].state])
        self.narrow_order: list[Item] = [
            (keys, ("narrow",)) for keys in self._by_block([key for key in self.device_order if costs[key].narrow])
        ]
        self.host_order: list[Item] = [
            *((keys, PARTS) for keys in self._by_block(first)),
            *((keys, ("weight",)) for keys in self._by_block(trainable)),
            *((keys, ("grad",)) for keys in stateful),
            # Without state there is nothing to place later, and its home follows the gradient's.
            *((keys, ("grad", "state")) for keys in self._by_block([key for key in trainable if not costs[key].state])),
            *((keys, PARTS) for keys in self._by_block(frozen)),
            *((keys, ("state",)) for keys in stateful),
        ]

    def _by_block(self, keys: Iterable[str]) -> list[tuple[str, ...]]:
        together: dict[object, list[str]] = {}
        for key in keys:
            together.setdefault(key if self.costs[key].buffer else tuple(self.users[key]), []).append(key)
        return list(map(tuple, together.values()))

    def per_block(self, keys: Container[str], part: Part, blocks: Iterable[str] | None = None) -> list[int]:
        """Return the bytes of that part of `keys` in each block."""
        costs, index = self.costs, PARTS.index(part)
        names = self.blocks if blocks is None else blocks
        return [sum(costs[key][index] for key in self.blocks[name] if key in keys) for name in names]

    def crossing(self, keys: Container[str], blocks: Iterable[str], narrow: bool) -> tuple[list[int], list[int]]:
        """Return the bytes of the weights among `keys` that each block needs on its device, and of their gradients."""
        rows = [
            [self.costs[key] for key in self.blocks[name] if key in keys and key not in self.looked_up[name]]
            for name in blocks
        ]
        weights = [sum(cost.crossing(narrow) for cost in row) for row in rows]
        return weights, [sum(cost.grad for cost in row) for row in rows]

    def _tie_blocks(self) -> list[list[str]]:
        """Group the blocks that share tensors, in the order of each group's first block."""
        leaders = {name: name for name in self.blocks}

        def leader(name: str) -> str:
            while leaders[name] != name:
                leaders[name] = leaders[leaders[name]]
                name = leaders[name]
            return name

        first_user: dict[str, str] = {}
        for name, keys in self.blocks.items():
            for key in keys:
                leaders[leader(name)] = leader(first_user.setdefault(key, name))
        groups: dict[str, list[str]] = {}
        for name in self.blocks:
            groups.setdefault(leader(name), []).append(name)
        return list(groups.values())

    def _spread(self, keys: Container[str]) -> list[str]:
        """Order `keys` by their blocks' bit-reversed positions: every prefix is spread evenly along the model."""
        rows = [row for block in self.blocks.values() if (row := [key for key in block if key in keys])]
        order = sorted(range(len(rows)), key=lambda position: f"{position:032b}"[::-1])
        return list(dict.fromkeys(key for position in order for key in rows[position]))

    def _outsized_last(self, keys: list[str]) -> list[str]:
        """A huge embedding that doesn't fit must not keep the layers behind it out."""
        typical = median([size for size in self.per_block(set(keys), "weight") if size] or [0])
        return sorted(keys, key=lambda key: self.costs[key].weight > 1.5 * typical)
