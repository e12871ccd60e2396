"""Turn what batches were measured to need into plans. It is arithmetic alone.

In each place, budget = base + margin + resident state + working memory + what a batch needs. The base is what the
process held at setup. A batch needs its saved activations, and `transient` memory: its peak, less all that the engine
can account for. The needs of the largest batch so far stand for every smaller one, and grow in proportion for a larger
one. They only ever displace state: where they don't fit, the plan is the leanest, and the batch shows whether it runs.
So `BudgetError` comes from known sizes, or from a peak that was measured over the budget under the leanest plan.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from lightning_offload.planning.budgets import enough_for, margin
from lightning_offload.planning.result import Plan
from lightning_offload.planning.sizes import BudgetError, Place

Sizes = dict[Place, int]

# Before anything is measured, the state may take this share of the free room if it all fits in that, else the second.
_IF_ALL_FITS, _OTHERWISE = 0.7, 0.4
# The largest weight tends to be an output layer, whose logits and their copies come to a few times its size.
_HEAD = 4


class Needs(NamedTuple):
    """The bytes that a batch needs in one place."""

    transient: int
    running: int  # The saved activations that no policy can avoid.
    saved: int  # The others, which are best kept too.

    def scaled(self, factor: float) -> "Needs":
        if factor <= 1:
            return self
        # A block's temporaries are like its saved activations, but a small batch may have hidden them from the peak.
        return Needs(*(int(size * factor) for size in (max(self.transient, 2 * self.running), *self[1:])))


class Budget:
    def __init__(self, limits: Mapping[Place, int], computes: Sequence[Place]) -> None:
        self.limits, self.computes = dict(limits), computes
        self.base: Sizes = {}
        self.needs: dict[Place, Needs] = {}
        self.size = 0  # Of the batch that `needs` were measured for.
        self._warm_up = 0

    def ceiling(self, place: Place) -> int:
        """Return the level at which we act, a little under the budget."""
        return self.limits[place] - 2 * margin(place, self.limits[place]) // 3

    def start(self, base: Mapping[Place, int], warm_up: int) -> None:
        """`warm_up` is a guess at the RAM that the first step takes whatever the model."""
        self.base, self._warm_up, self.needs, self.size = dict(base), warm_up, {}, 0

    def record(self, size: int, needs: Mapping[Place, Needs], replace: bool) -> None:
        """Take what batches up to `size` have needed. It can only `replace` what is known if none before was larger."""
        if self.needs and not (replace and size >= self.size):
            needs = {place: Needs(*map(max, each, self.needs[place])) for place, each in needs.items()}
        self.needs, self.size = dict(needs), max(size, self.size)

    def expected(self, size: int) -> dict[Place, Needs]:
        growth = size / self.size if 0 < self.size < size else 1
        return {place: each.scaled(growth) if place in self.computes else each for place, each in self.needs.items()}

    def plan(self, make: Callable[[Sizes, Sizes], Plan], size: int, largest_weight: int) -> Plan:
        """Return the plan that `make(overhead, activations)` gives for batches up to `size`."""
        fixed = {place: base + margin(place, self.limits[place]) for place, base in self.base.items()}
        if self.needs:
            needs = self.expected(size)
            overhead = {place: fixed[place] + each.transient + each.running for place, each in needs.items()}
            return self._fit(make, overhead, {place: each.saved for place, each in needs.items()})
        fixed["cpu"] += self._warm_up
        room = {place: max(0, self.limits[place] - fixed[place]) for place in self.computes}
        for share in (_IF_ALL_FITS, _OTHERWISE):
            wish = {place: max(int((1 - share) * room[place]), _HEAD * largest_weight) for place in room}
            plan = self._fit(make, fixed, wish)
            if not plan.offloads:
                break
        return plan

    def _fit(self, make: Callable[[Sizes, Sizes], Plan], overhead: Sizes, wish: Sizes) -> Plan:
        """Cut the overhead down to the base where no plan fits beside it."""
        granted = dict(overhead)
        while True:
            try:
                return make(granted, wish)
            except BudgetError as error:
                place = error.place
                if place == "disk":
                    raise
                short = max(error.smallest - self.limits[place], 1)
                if granted[place] - short >= self.base[place]:
                    granted[place] -= short
                    continue
                # Once more, for the message, with all that is known or guessed and the margin of a larger budget.
                needed = error.smallest - granted[place] + overhead[place] - margin(place, self.limits[place])
                return make(granted | {place: enough_for(place, needed) - error.smallest + granted[place]}, wish)

    def allowance(self, plan: Plan, size: int) -> Sizes:
        """Return the bytes that saved activations may take in each place."""
        left = {
            place: max(0, self.limits[place] - plan.overhead[place] - plan.resident[place] - plan.working[place])
            for place in self.base
        }
        if not self.needs:  # Half of the room is for what the model holds without saving it, such as its logits.
            return {place: room // 2 for place, room in left.items()}
        return {place: room + min(room, self.expected(size)[place].running) for place, room in left.items()}

    def is_tight(self, plan: Plan) -> bool:
        """Tell whether a plan offloads, or counts on more than half of the RAM budget."""
        wanted = plan.overhead["cpu"] + plan.resident["cpu"] + (self.needs["cpu"].saved if self.needs else 0)
        return plan.offloads or 2 * wanted > self.limits["cpu"]

    def is_leanest(self, plan: Plan, place: Place) -> bool:
        """Tell whether a plan has nothing more to give up in a place, state or activations."""
        used = plan.overhead[place] + plan.resident[place] + plan.working[place]
        spare = margin(place, self.limits[place])
        return used <= plan.smallest[place] + spare // 2 and self.limits[place] - used <= spare
