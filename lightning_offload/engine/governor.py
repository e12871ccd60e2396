"""Learn from the running model how much memory it takes beside its state, so that plans can use the rest."""

import gc
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from lightning_offload.engine.activations import Activations
from lightning_offload.engine.settings import Settings
from lightning_offload.engine.window import Window
from lightning_offload.planning.placement import Plan
from lightning_offload.planning.sizes import MIB, BudgetError, Place
from lightning_offload.storage.budgets import default_budgets
from lightning_offload.storage.gauge import DeviceGauge, HostGauge
from lightning_offload.storage.heap import trim_heap

Sizes = dict[Place, int]

# Left unplanned for what varies from step to step: a share of each budget, and on the host at least some bytes.
_MARGIN, _HOST_MARGIN = 0.04, 72 * MIB
# The first step touches library code and grows the heap, whatever the model.
_WARM_UP = 96 * MIB
# Before anything is measured, the state may take this share of the free room if it all fits in that, else the second.
_IF_ALL_FITS, _OTHERWISE = 0.7, 0.4
# The largest weight tends to be an output layer, whose logits and their copies come to a few times its size.
_HEAD = 4


class Governor:
    """For each place: budget = `overhead` + resident state + working memory + the allowance for saved activations."""

    def __init__(self, settings: Settings, devices: Sequence[int], local_ranks: int) -> None:
        self.budgets = default_budgets(devices, local_ranks) | settings.max_memory
        self._given = set(settings.max_memory)
        self._policy = settings.activations
        self.computes: list[Place] = [*devices] or ["cpu"]
        self._margins = {place: int(_MARGIN * budget) for place, budget in self.budgets.items()}
        self._margins["cpu"] = max(self._margins["cpu"], _HOST_MARGIN)
        self.host = HostGauge(self.ceiling("cpu"))
        self.gauges: dict[Place, HostGauge | DeviceGauge] = {"cpu": self.host}
        self.gauges |= {device: DeviceGauge(device) for device in devices}
        self.peaks: Counter[Place] = Counter()
        self.learned = False
        self._base: Sizes = {}  # What the process holds between steps.
        self._overhead: Sizes = {}
        self._running: Sizes = {}  # The saved activations of the one block that runs, which no policy can avoid.
        self._wish: Sizes = {}
        self._reuse = 0  # Wished for in RAM as well, but no reason to offload: see Note [Reuse].
        self._working: dict[Place, tuple[int, int]] = {}  # As last planned, and how much of it was in no buffer.
        # An earlier run's model lies in reference cycles, and some only come apart in a second pass.
        for _ in range(2):
            if 2 * self.host.held() > self.budgets["cpu"]:
                gc.collect()
                trim_heap()

    def ceiling(self, place: Place) -> int:
        """Return the level at which we act, a little under the budget."""
        return self.budgets[place] - 2 * self._margins[place] // 3

    def measure_base(self, resident: Mapping[Place, int]) -> None:
        trim_heap()
        self.host.calibrate()
        for place, gauge in self.gauges.items():
            self._base[place] = max(0, gauge.held() - resident[place])
        self._overhead = {place: base + self._margins[place] for place, base in self._base.items()}
        self._overhead["cpu"] += _WARM_UP
        self._running, self._wish, self._working, self._reuse, self.learned = {}, {}, {}, 0, False

    def plan(self, make: Callable[[Sizes, Sizes], Plan], largest_weight: int) -> Plan:
        """Return the plan that `make(overhead, activations)` gives for what is known so far."""
        if self.learned:
            plan = self._insist(make)
            # A peak was explained in part by working memory that no buffer of ours took. It stays if that shrinks.
            owed = {place: min(loose, was - plan.working[place]) for place, (was, loose) in self._working.items()}
            self._working = {}
            if all(size <= 0 for size in owed.values()):
                return plan
            for place, size in owed.items():
                self._overhead[place] += max(size, 0)
            return self._insist(make)
        room = {place: max(0, self.budgets[place] - self._overhead[place]) for place in self.computes}
        for share in (_IF_ALL_FITS, _OTHERWISE):
            self._wish = {place: max(int((1 - share) * room[place]), _HEAD * largest_weight) for place in room}
            plan = self._insist(make)
            if not plan.offloads:
                break
        return plan

    def _insist(self, make: Callable[[Sizes, Sizes], Plan]) -> Plan:
        """Give up part of the margin before giving up, so that the budget which an error names does work next time.

        A budget that is only our own estimate never ends a run that has begun.
        """
        hard = {place: size + self._running.get(place, 0) for place, size in self._overhead.items()}
        while True:
            try:
                plan = make(hard, self._wish)
                if self._reuse and plan.offloads:
                    return make(hard, self._wish | {"cpu": self._wish["cpu"] + self._reuse})
                return plan
            except BudgetError as error:
                if error.place == "disk":
                    raise
                short = max(error.smallest - self.budgets[error.place], 1)
                if (error.place in self._given or not self.learned) and short > self._margins[error.place] // 3:
                    # A larger budget has a larger margin, which the error has to count.
                    hard[error.place] += int(_MARGIN * short)
                    return make(hard, self._wish)
                hard[error.place] -= short

    def allowance(self, plan: Plan) -> tuple[Sizes, int]:
        """Return the bytes that saved activations may take in each place, and results kept for reuse in RAM."""
        left = {
            place: max(0, self.budgets[place] - overhead - plan.resident[place] - plan.working[place])
            for place, overhead in self._overhead.items()
        }
        # Until it is measured, half of the room is for what the model holds without saving it, such as its logits.
        if not self.learned:
            return {place: size // 2 for place, size in left.items()}, 0
        spare = max(0, min(self._reuse, left["cpu"] - self._wish.get("cpu", 0)))
        return left | {"cpu": left["cpu"] - spare}, spare

    def is_tight(self, plan: Plan) -> bool:
        """Tell whether a plan offloads, or counts on more than half of the RAM budget."""
        wanted = self._overhead["cpu"] + plan.resident["cpu"] + (self._wish.get("cpu", 0) if self.learned else 0)
        return plan.offloads or 2 * wanted > self.budgets["cpu"]

    def peak(self, place: Place, window: Window) -> int:
        peak = self.gauges[place].peak_held() + (window.peak_mapped_bytes if place == "cpu" else 0)
        self.peaks[place] = max(self.peaks[place], self.host.peak_total if place == "cpu" else peak)
        return peak

    def pressed(self, window: Window) -> bool:
        return any(self.peak(place, window) > self.ceiling(place) for place in self.gauges)

    def learn(
        self, plan: Plan, resident: Mapping[Place, int], activations: Activations, window: Window, grow_only: bool
    ) -> None:
        """Take the peaks since the last plan."""
        self.host.calibrate()
        for place in self.gauges:
            offloaded = plan.resident["disk"] + (0 if place == "cpu" else plan.resident["cpu"])
            explained = resident[place] + plan.working[place] + activations.kept.peak[place]
            explained += activations.reuse.nbytes if place == "cpu" else 0
            # Working memory that went unused can be spent, as long as the next plan will still be one that offloads.
            unused = plan.working[place] // 2 * (offloaded > 4 * plan.working[place])
            overhead = max(self.peak(place, window) - explained, self._base[place] - unused) + self._margins[place]
            if grow_only and self.learned:  # With something to spare, or a creeping peak would cost a plan each step.
                overhead = max(overhead, self._overhead[place]) + self._margins[place] // 4
            self._overhead[place] = overhead
            self._working[place] = (plan.working[place], plan.working[place] - window.buffer_bytes(place))
            needed = activations.needed.peak[place]
            self._running[place] = needed if self._policy == "keep" else min(needed, activations.largest[place])
            self._wish[place] = needed - self._running[place] if self._policy == "auto" else 0
        self._reuse = activations.reuse.wish
        self.learned = True

    def expect(self, growth: float) -> None:
        """Prepare for a batch that is `growth` times the largest so far."""
        self._reuse = int(self._reuse * growth)
        for place in self.computes if self.learned else ():
            steady = self._base[place] + self._margins[place]
            grown = int((max(0, self._overhead[place] - steady) + self._running.get(place, 0)) * (growth - 1))
            # A guess is no reason to end a run, so it only displaces state.
            self._wish[place] = int(self._wish[place] * growth) + grown

    def squeeze(self, excess: int) -> None:
        """Make the next plan leave `excess` more bytes of RAM alone."""
        self._overhead["cpu"] += excess
        self.learned = True

    def restart(self, activations: Activations, window: Window) -> None:
        for place, gauge in self.gauges.items():
            self.peak(place, window)
            gauge.reset()
        activations.forget_peaks()
        window.peak_mapped_bytes = window.mapped_bytes
