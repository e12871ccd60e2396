"""Fit a traced batch into the budgets, as the engine would once it has measured it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from lightning_offload.planning.activations import Estimate
from lightning_offload.planning.budgets import enough_for, logits_room, margin
from lightning_offload.planning.choosing import Goal
from lightning_offload.planning.result import Plan
from lightning_offload.planning.sizes import BudgetError, Place, format_budget, format_size
from lightning_offload.planning.work import Work

Sizes = dict[Place, int]
# The planner: it takes each place's budget, its overhead, what to set aside for activations, and what to choose for.
Make = Callable[[Sizes, Sizes, Sizes, Goal | None], Plan]

AMPLE = 1 << 60
_LARGEST_BATCH = 1 << 20
# Casts of resident weights displace weights, which leaves fewer casts. An even number of rounds ends on the safe side.
_ROUNDS = 4


class Fitted(NamedTuple):
    """A plan, and what becomes of the activations under it."""

    plan: Plan
    peaks: Sizes
    recompute: Work
    recomputed: float  # The share of the blocks.
    chunked: bool
    to_host: int
    to_disk: int


@dataclass(frozen=True)
class Problem:
    """`base` is what each place holds whatever the model."""

    make: Make
    goal: Goal | None
    budgets: Sizes
    base: Sizes
    runs_on: Mapping[str, Place]
    batch: Estimate
    #: The block that uses each weight.
    users: Mapping[str, list[str]]
    #: The bytes of each weight that has optimizer state.
    stepped: Sequence[int]
    #: The bytes of the output layer's weight as its product uses it, or None if its logits can't run in chunks.
    head_weight: int | None

    def fit(self) -> Fitted:
        """Return how the batch runs, or raise `BudgetError`."""
        batch, saved, running = self.batch, self._by_place(self.batch.saved), self._running()
        chunked, unavoidable = self._chunks() is not None, self._unavoidable()
        kept = Counter({place: saved[place] - size for place, size in running.items()})
        casts: Counter[Place] = Counter()
        for _ in range(_ROUNDS):
            plan = self._plan(wish := kept + casts)
            casts = self._casts(plan)
            if wish == (wanted := kept + casts):
                break
        shares, leaving = self._shortfall(plan, wanted, running)
        to_host = 0 if "cpu" in running else leaving
        in_ram = min(to_host, plan.left("cpu"))  # They get the room that the state leaves.
        to_disk = leaving - in_ram
        wanted["cpu"] += in_ram
        plan = replace(plan, activations=plan.activations | {"cpu": plan.activations["cpu"] + in_ram})
        self._require_disk(plan.resident["disk"] + to_disk)

        again = [batch.forward[name] * shares[self.runs_on[name]] for name in batch.inputs]
        if chunked and batch.head is not None:
            again.append(Work(batch.forward[batch.head].flops))
        held = {place: unavoidable[place] + min(wanted[place], plan.activations[place]) for place in self.base}
        if len(running) == 1 and not (plan.offloads or chunked or any(shares.values())):
            (place,) = running
            held[place] = min(self._stock_peak(place, casts[place]), unavoidable[place] + self._room(plan, place))
        return Fitted(
            plan=self._shown(plan, unavoidable),
            peaks={
                place: self.base[place] + plan.resident[place] + plan.working[place] + held[place] for place in held
            },
            recompute=sum(again, Work()),
            recomputed=sum(shares[self.runs_on[name]] for name in batch.inputs) / max(1, len(batch.inputs)),
            chunked=chunked,
            to_host=to_host,
            to_disk=to_disk,
        )

    def _stock_peak(self, place: Place, casts: int) -> int:
        """Where nothing is offloaded, the user's optimizer runs as it is, with temporaries of its own."""
        if place != "cpu":  # Its foreach kernels take all the tensors at once, when the activations are gone.
            return max(self.batch.peak + casts, sum(self.stepped))
        # It takes one tensor at a time. The heap keeps what the blocks have freed, and the logits are too large for it.
        heap = sum(self.batch.saved.values()) + casts + self.batch.transient
        return heap + max(self.batch.logits, 2 * max(self.stepped, default=0))

    def _room(self, plan: Plan, place: Place) -> int:
        return self.budgets[place] - plan.overhead[place] - plan.resident[place] - plan.working[place]

    def _shown(self, plan: Plan, unavoidable: Counter[Place]) -> Plan:
        """Return the plan as its reader thinks of it: all that a batch needs is activations."""
        floors = {place: size - margin(place, self.budgets[place]) for place, size in plan.smallest.items()}
        return replace(
            plan,
            overhead={place: size - unavoidable[place] for place, size in plan.overhead.items()},
            activations={place: size + unavoidable[place] for place, size in plan.activations.items()},
            smallest={place: enough_for(place, size) for place, size in floors.items()},
        )

    def largest_batch(self, samples: int) -> int:
        """Return the most samples that fit, given that the traced batch has `samples`."""

        def fits(count: int) -> bool:
            problem = replace(self, goal=None, batch=self.batch.scaled(count / samples))
            try:
                # An unlimited disk takes whatever is left over, so the floors decide.
                problem.fit() if "disk" in self.budgets else problem._plan({})
            except BudgetError:
                return False
            return True

        low, high = 0, 1
        while high <= _LARGEST_BATCH and fits(high):
            low, high = high, 2 * high
        while low + 1 < high <= _LARGEST_BATCH:
            middle = (low + high) // 2
            low, high = (middle, high) if fits(middle) else (low, middle)
        return low

    def ram_without_disk(self) -> int | None:
        """Return a RAM budget under which the disk isn't used, or None if the map sends state there."""
        budgets: Sizes = {place: size for place, size in self.budgets.items() if place != "disk"}
        # Without a goal there are no copies, and no activations are offloaded by choice. RAM can do without both.
        plain = replace(self, goal=None, budgets=budgets | {"cpu": AMPLE}).fit()
        if plain.plan.resident["disk"]:
            return None
        ram = self.base["cpu"] + sum(getattr(plain.plan, use)["cpu"] for use in ("resident", "working", "activations"))
        for _ in range(_ROUNDS):  # The cost model may yet prefer the disk.
            fitted = replace(self, budgets=budgets | {"cpu": enough_for("cpu", ram)}).fit()
            ram += (on_disk := fitted.plan.resident["disk"] + fitted.to_disk)
            if not on_disk:
                break
        return enough_for("cpu", ram)

    def _by_place(self, sizes: Mapping[str, int]) -> Counter[Place]:
        totals: Counter[Place] = Counter()
        for name, size in sizes.items():
            totals[self.runs_on.get(name, "cpu")] += size
        return totals

    def _running(self) -> Sizes:
        """The activations that no policy avoids are those of the largest block."""
        largest: Sizes = dict.fromkeys(self.runs_on.values(), 0)
        for name, place in self.runs_on.items():
            largest[place] = max(largest[place], self.batch.saved.get(name, 0))
        return largest

    def _chunks(self) -> int | None:
        """Return what the logits take in chunks, or None if they run whole."""
        room = min(self.budgets[place] - self.base[place] for place in self.runs_on.values())
        limit, chunk = logits_room(room, on_cpu="cpu" in self.runs_on.values())
        return None if self.head_weight is None or self.batch.logits <= limit else self.head_weight + chunk

    def _unavoidable(self) -> Counter[Place]:
        """The logits are gone when the blocks' temporaries peak."""
        head, logits = self.runs_on.get(self.batch.head or ""), self._chunks() or self.batch.logits
        return Counter(
            {p: size + max(self.batch.transient, logits * (p == head)) for p, size in self._running().items()}
        )

    def _plan(self, wish: Mapping[Place, int]) -> Plan:
        unavoidable = self._unavoidable()
        margins = {place: margin(place, self.budgets[place]) for place in self.base}
        overhead = {place: size + unavoidable[place] + margins[place] for place, size in self.base.items()}
        try:
            return self.make(self.budgets, overhead, dict(wish), self.goal)
        except BudgetError as error:
            if (place := error.place) == "disk":
                raise
            smallest = enough_for(place, error.smallest - margins[place])
        larger = replace(self, goal=None, budgets=self.budgets | {place: smallest})
        try:  # More room means larger chunks of logits, or whole ones.
            larger._plan({})
        except BudgetError as error:
            smallest = error.smallest if error.place == place else smallest
        raise _too_small(place, self.budgets[place], smallest, unavoidable[place], self.base[place])

    def _casts(self, plan: Plan) -> Counter[Place]:
        """Autocast's copies stay until backward, unless their weights are offloaded and so are cast again."""
        casts: Counter[Place] = Counter()
        for key, size in self.batch.casts.items():
            place = self.runs_on[self.users[key][0]]
            if plan.homes[key].weight == place:
                casts[place] += size
        return casts

    def _shortfall(self, plan: Plan, wanted: Counter[Place], running: Sizes) -> tuple[dict[Place, float], int]:
        """Return the share of each place's blocks that are recomputed, and the bytes that still have to leave."""
        inputs, shares, leaving = self._by_place(self.batch.inputs), {}, 0
        for place, largest in running.items():
            missing = max(0, wanted[place] - plan.activations[place])
            if not inputs[place]:
                shares[place], leaving = 0.0, leaving + missing
                continue
            # What all the blocks would free: the plan's share of them is offloaded, and the others keep their inputs.
            moved = plan.offloaded * (wanted[place] + largest)
            freed = moved + (1 - plan.offloaded) * max(0, wanted[place] + largest - inputs[place])
            missing += largest if missing else 0  # Room for the block that runs again.
            affected = min(1.0, missing / freed) if freed else 0.0
            shares[place] = affected * (1 - plan.offloaded)
            leaving += int(affected * moved + max(0, missing - freed))
        return shares, leaving

    def _require_disk(self, size: int) -> None:
        if size > self.budgets.get("disk", AMPLE):
            raise _too_small("disk", self.budgets["disk"], size, 0, 0)


def _too_small(place: Place, budget: int, smallest: int, unavoidable: int, base: int) -> BudgetError:
    message = f"The run doesn't fit: max_memory[{place!r}] is {format_size(budget)}, which is too small. "
    message += f"The smallest budget that works is {format_budget(smallest)}"
    held = {"the activations that a batch needs at once": unavoidable, "the process itself": base}
    if shares := [f"{format_size(size)} for {name}" for name, size in held.items() if size]:
        message += f", with {' and '.join(shares)}"
    return BudgetError(f"{message}.", place, smallest)
