"""Turn what batches were measured to need into plans. It is arithmetic alone.

In each place, budget = base + margin + resident state + working memory + what a batch needs. The base is what the
process holds apart from the run. A batch needs its saved activations, and `transient` memory: its peak, less all that
the plan has counted. The needs of the largest batch so far stand for every smaller one, and grow in proportion for a
larger one. They only ever displace state: where they don't fit, the plan is the leanest, and the batch shows whether it
runs. So `BudgetError` comes from known sizes, or from a peak that was measured over the budget under the leanest plan.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import nn
from torch.nn.parameter import is_lazy

from lightning_offload.planning.blocks import Layout
from lightning_offload.planning.budgets import LogitsRoom, enough_for, logits_room, margin
from lightning_offload.planning.costs import Cost, looked_up
from lightning_offload.planning.recipes import is_vocabulary
from lightning_offload.planning.result import Plan
from lightning_offload.planning.sizes import BudgetError, Place
from lightning_offload.runtime.batch_size import BatchSize

Sizes = dict[Place, int]
# The planner: it takes each place's budget, its overhead, and what to set aside for activations.
Make = Callable[[Sizes, Sizes, Sizes], Plan]

# Logits, their float32 copy, its log-softmax and their gradients come to about this for each token and class.
BYTES_PER_LOGIT = 12
# Before anything is measured, the state may take this share of the free room if it all fits in that, else the second.
_IF_ALL_FITS, _OTHERWISE = 0.7, 0.4
# The largest weight tends to be an output layer, whose logits and their copies come to a few times its size.
_HEAD = 4
# A guess at the bytes that one block holds at once: for a token and each unit of width, and for any other element.
_PER_TOKEN, _PER_ELEMENT = 48, 256
# The guess counts this many times on a device, where nothing can be evicted in mid-step if it was too low.
_WITHOUT_EVICTION = 2.0
# A device's allocator wastes more as more is put there. A plan keeps back this share of what a peak has left.
_UNTRIED = 1 / 3
# Activations pass through RAM on their way from a device to the disk. The buffers take this many times a block's.
_IN_TRANSIT = 1.5
# The steps in which a budget that works is looked for.
_STEP = 1.03


class Needs(NamedTuple):
    """The bytes that a batch needs in one place."""

    transient: int
    running: int  # The saved activations that no policy can avoid.
    saved: int  # The others, which are best kept too.

    def scaled(self, size: BatchSize, measured: BatchSize) -> "Needs":
        """Allow for attention's square in what can't give way. Saved activations are held to their allowance."""
        most = size.growth(measured)
        # A block's temporaries are like its saved activations, but a small batch may have hidden them from the peak.
        transient = max(self.transient, 2 * self.running)
        return Needs(int(transient * most), int(self.running * most), int(self.saved * size.linear_growth(measured)))


class Held(NamedTuple):
    """The bytes that a place was seen to hold under a plan. All but `resident` are peaks, which need not coincide."""

    total: int
    resident: int
    working: int
    kept: int  # Saved activations.


class Proportions(NamedTuple):
    """What the weights tell of a batch's needs."""

    largest: int = 0  # The bytes of the largest one.
    classes: int = 0  # The most rows among those that are shaped like an output layer.
    width: int = 0  # The longest side of any other matrix.
    temporary: int = 0  # The bytes of the largest copy or gradient of one that a block computes with.
    tables: Mapping[str, int] = {}  # The bytes of each one's gradient that is only looked up, by key.

    @classmethod
    def of(cls, layout: Layout, costs: Mapping[str, Cost]) -> "Proportions":
        weights = [each for each in layout.tensors.values() if isinstance(each, nn.Parameter) and not is_lazy(each)]
        computed = (costs[key] for block in layout.blocks for key in set(block.keys) - looked_up(block))
        return cls(
            max((each.numel() * each.element_size() for each in weights), default=0),
            max((len(each) for each in weights if is_vocabulary(each)), default=0),
            max((max(each.shape[is_vocabulary(each) :]) for each in weights if each.ndim == 2), default=0),
            max((cost.narrow or cost.weight for cost in computed), default=0),
            {key: costs[key].grad for block in layout.blocks for key in looked_up(block)},
        )


class Budget:
    """The limits, and all that has been measured against them."""

    def __init__(self, limits: Mapping[Place, int], computes: Sequence[Place]) -> None:
        self.limits, self.computes = dict(limits), computes
        self.base: Sizes = {}
        self.needs: dict[Place, Needs] = {}
        self.size = BatchSize()  # Of the batch that `needs` were measured for.
        self.model = Proportions()
        self._unused: Sizes = {}  # What that batch has left of each device's budget.
        # The tables on a device, under the last plan and under the one that was measured.
        self._tables = self._measured_tables = dict[str, Place]()
        self._correction, self._warm_up = 1.0, 0

    def ceiling(self, place: Place) -> int:
        """Return the level at which we act, a little under the budget."""
        return self.limits[place] - 2 * margin(place, self.limits[place]) // 3

    def start(self, base: Mapping[Place, int], warm_up: int) -> None:
        """`warm_up` is a guess at the RAM that the first step takes whatever the model."""
        self.base, self._warm_up = dict(base), warm_up
        self.forget()

    def forget(self) -> None:
        self.needs, self.size, self._unused = {}, BatchSize(), {}
        self._correction = 1.0 if "cpu" in self.computes else _WITHOUT_EVICTION

    def correct(self, size: BatchSize, needs: Mapping[Place, Needs]) -> None:
        """Raise the guess to what batches up to `size` have needed before the first step, which may need more."""
        seen = max(needs[place].transient + needs[place].running for place in self.computes)
        self._correction *= max(1, seen / max(1, self.guess(size)))

    def transient(self, plan: Plan, place: Place, held: Held, running: int) -> int:
        """Return the part of a peak that a plan doesn't count, so that the same plan would now foresee that peak."""
        counted = min(held.working, plan.working[place]) + min(held.kept, plan.left(place) + running)
        return max(0, held.total - self.base[place] - held.resident - counted)

    def record(self, size: BatchSize, needs: Mapping[Place, Needs], peaks: Mapping[Place, int], replace: bool) -> None:
        """Take what batches up to `size` have needed. It can only `replace` what is known if none before was larger."""
        joined = size.joined(self.size)
        unused: Sizes = {place: self.limits[place] - peak for place, peak in peaks.items() if place != "cpu"}
        if self.needs and not (replace and size == joined):
            unused = {place: min(each, self._unused[place]) for place, each in unused.items()}
            needs = {place: Needs(*map(max, each, self.needs[place])) for place, each in needs.items()}
        self.needs, self.size, self._unused = dict(needs), joined, unused
        self._measured_tables = self._tables

    def expected(self, size: BatchSize) -> dict[Place, Needs]:
        """Return the needs for batches up to `size`. What a small batch has shown may be too little to scale up."""
        expected, more = dict(self.needs), self.guess(size) - self.guess(self.size)
        for place in self.computes if self.needs and size.growth(self.size) > 1 else ():
            scaled = self.needs[place].scaled(size, self.size)
            expected[place] = scaled._replace(transient=max(scaled.transient, self.needs[place].transient + more))
        if expected and "cpu" not in self.computes:
            passing = int(_IN_TRANSIT * max(expected[place].running for place in self.computes))
            expected["cpu"] = expected["cpu"]._replace(transient=max(expected["cpu"].transient, passing))
        return expected

    def guess(self, size: BatchSize) -> int:
        """Return what a batch may need where it computes, before any has run."""
        logits = BYTES_PER_LOGIT * self.model.classes * size.tokens  # Only the loss can tell if they run in chunks.
        return int(self._correction * (logits + self._guess_for_block(size)))

    def _guess_for_block(self, size: BatchSize) -> int:
        return _PER_TOKEN * self.model.width * size.tokens or _PER_ELEMENT * size.elements

    def is_unprepared(self, plan: Plan, size: BatchSize) -> bool:
        """Tell whether a first plan, made before there was a batch, may leave too little room for this one."""
        return not self.needs and any(2 * self.guess(size) > plan.left(place) for place in self.computes)

    def plan(self, make: Make, size: BatchSize) -> Plan:
        """Return the plan for batches up to `size`."""
        plan, untried = self._plan(make, size, {}), dict[Place, int]()
        # A table that moves to a device brings temporaries of its own size, which no peak there has shown yet.
        for key, place in self._tables_on_devices(plan).items() - self._measured_tables.items() if self.needs else ():
            untried[place] = max(untried.get(place, 0), self.model.tables[key])
        plan = self._plan(make, size, untried) if any(untried.values()) else plan
        self._tables = self._tables_on_devices(plan)
        return plan

    def _tables_on_devices(self, plan: Plan) -> dict[str, Place]:
        return {key: place for key in self.model.tables if isinstance(place := plan.homes[key].weight, int)}

    def _plan(self, make: Make, size: BatchSize, untried: Sizes) -> Plan:
        fixed = {place: base + self._margin(place) + untried.get(place, 0) for place, base in self.base.items()}
        if self.needs:
            needs = self.expected(size)
            overhead = {place: fixed[place] + each.transient + each.running for place, each in needs.items()}
            return self._fit(make, overhead, {place: each.saved for place, each in needs.items()})
        fixed["cpu"] += self._warm_up
        room, guess = {place: max(0, self.limits[place] - fixed[place]) for place in self.computes}, self.guess(size)
        overhead = {place: fixed[place] + (guess if place in room else self._guess_for_block(size)) for place in fixed}
        for share in (_IF_ALL_FITS, _OTHERWISE):
            spared = {place: max(int((1 - share) * room[place]), _HEAD * self.model.largest) for place in room}
            plan = self._fit(make, overhead, {place: max(0, each - guess) for place, each in spared.items()})
            if not plan.offloads:
                break
        return plan

    def _margin(self, place: Place) -> int:
        least = margin(place, self.limits[place])
        if place not in self._unused:
            return least
        # A small tensor may settle in the segment that is cached for the largest, which then takes a second one.
        second = self.limits[place] - self.ceiling(place) + self.model.temporary
        return max(least, second, int(_UNTRIED * self._unused[place]))

    def _fit(self, make: Make, overhead: Sizes, wish: Sizes) -> Plan:
        """Cut the overhead down to the base where no plan fits beside it."""
        granted = dict(overhead)
        while True:
            try:
                return make(self.limits, granted, wish)
            except BudgetError as error:
                place = error.place
                if place == "disk":
                    raise
                short = max(error.smallest - self.limits[place], 1)
                if granted[place] - short >= self.base[place]:
                    granted[place] -= short
                    continue
                # Once more, for the message, with all that is known or guessed and the margin of a larger budget.
                needed = error.smallest - granted[place] + overhead[place] - self._margin(place)
                granted[place] += enough_for(place, needed) - error.smallest
                return make(self.limits, granted, wish)

    def allowance(self, plan: Plan, size: BatchSize) -> Sizes:
        """Return the bytes that saved activations may take in each place."""
        left = {place: plan.left(place) for place in self.base}
        if not self.needs:  # Half of the room is for what the model holds without saving it, such as its logits.
            guess = self.guess(size)
            return {place: min(room, (room + guess * (place in self.computes)) // 2) for place, room in left.items()}
        return {place: room + min(room, self.expected(size)[place].running) for place, room in left.items()}

    def logits_room(self, plan: Plan, chunked: bool) -> LogitsRoom:
        """Once logits were `chunked`, the needs have no room for whole ones, not even those of a smaller batch."""
        room = min(self.limits[place] - self.base[place] for place in self.computes)
        leanest = chunked or any(self.is_leanest(plan, place) for place in self.computes)
        return logits_room(room, "cpu" in self.computes, leanest)

    def is_tight(self, plan: Plan) -> bool:
        """Tell whether a plan offloads, or counts on more than half of the RAM budget."""
        wanted = plan.overhead["cpu"] + plan.resident["cpu"] + (self.needs["cpu"].saved if self.needs else 0)
        return plan.offloads or 2 * wanted > self.limits["cpu"]

    def is_leanest(self, plan: Plan, place: Place) -> bool:
        """Tell whether a plan has nothing more to give up in a place, state or activations."""
        used = plan.overhead[place] + plan.resident[place] + plan.working[place]
        spare = margin(place, self.limits[place])
        return used <= plan.smallest[place] + spare // 2 and self.limits[place] - used <= spare

    def smallest(
        self,
        make: Make,
        lean: Plan,
        place: Place,
        peak: int,
        needs: Needs,
        size: BatchSize,
        logits: int,
        copies: int = 0,
    ) -> int:
        """Return a budget for a new run of the batch that took `peak` under the `lean` plan.

        That run starts with a guess, which may keep more state than the leanest plan, and lets larger `logits` run
        whole. So try the guess in ever larger budgets, until the batch's `needs` fit beside it. The `copies` that
        hooks have made on the host would lie on a device, as far as their originals then do.
        """
        # A second margin, since memory fragments in another way on another route to the same plan.
        limit, chunk = enough_for(place, enough_for(place, peak)), self.logits_room(lean, True).chunk
        while place in self.computes:
            new = Budget(self.limits | {place: limit}, self.computes)
            new.model = self.model
            new.start(self.base, self._warm_up)
            try:
                plan = new.plan(make, size)
                roomiest = new.plan(make, BatchSize()) if copies and place != "cpu" else plan
            except BudgetError:  # Another place is too small, which that run will be told.
                break
            saved = min(new.allowance(plan, size)[place], needs.running + needs.saved)
            taken = self.base[place] + plan.resident[place] + plan.working[place] + max(saved, needs.running)
            taken += needs.transient + max(0, new.logits_room(plan, False).taken_by(logits) - chunk)
            if place != "cpu":
                taken += int(_UNTRIED * max(0, taken - peak))
                taken = max(taken, peak + min(copies, roomiest.resident[place]))
            if taken <= new.ceiling(place):
                break
            limit = int(limit * _STEP) + 1
        return limit
