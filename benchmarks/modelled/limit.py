"""The least time that any placement which fits could take for a step. docs/simulator.md states the rules.

Each way to place a parameter or an activation has a cost on each resource in each phase, and any mixture of ways is
allowed, so the limit is a linear program.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import product

import numpy as np

from benchmarks.modelled.cases import Case
from benchmarks.modelled.simplex import minimize
from tests.sim import Machine

# The first forward shares its time with the update. Only the last backward has the sums of the gradients.
FORWARDS, BACKWARDS = ("first forward", "forward"), ("backward", "last backward")
UPDATE, LAST = FORWARDS[0], BACKWARDS[1]
RESOURCES = ("device", "up", "down", "ram", "disk")


class Cost(Counter):
    """Seconds by (phase, resource), and bytes under "device memory" and "ram memory"."""

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self._machine = machine

    def compute(self, flops: float, *phases: str) -> None:
        self.update({(phase, "device"): flops / self._machine.flops for phase in phases})

    def move(self, resource: str, nbytes: float, *phases: str) -> None:
        machine = self._machine
        rates = {"device": machine.device_bandwidth, "ram": machine.ram_bandwidth, "disk": machine.disk}
        self.update({(phase, resource): nbytes / rates.get(resource, machine.link) for phase in phases})
        if resource in ("up", "down", "disk"):
            self.move("ram", nbytes, *phases)

    def keep(self, home: str, nbytes: float) -> None:
        self[f"{home} memory"] += nbytes

    def fetch(self, home: str, nbytes: float, *phases: str) -> None:
        """Bring bytes from their home to the device."""
        for resource in {"device": (), "ram": ("up",), "disk": ("disk", "up")}[home]:
            self.move(resource, nbytes, *phases)


def _frozen(machine: Machine, count: int) -> Iterator[Cost]:
    for home in ("device", "ram", "disk"):
        cost = Cost(machine)
        cost.keep(home, 2 * count)
        cost.fetch(home, 2 * count, *FORWARDS, *BACKWARDS)
        yield cost


def _trained(machine: Machine, count: int, batches: int) -> Iterator[Cost]:
    # A sum of gradients needs float32.
    gradient_bytes = (2 if batches == 1 else 4) * count
    resident = Cost(machine)
    resident.keep("device", 12 * count + gradient_bytes)
    resident.move("device", 28 * count, UPDATE)
    yield resident

    hosts = ("ram", "disk")
    for weight, summed, gradient, master, moments, updater in product(
        ("device", *hosts), ("device", "host"), ("device", *hosts), hosts, hosts, ("device", "host")
    ):
        if gradient == "device" and (summed, updater) != ("device", "device"):
            continue
        cost = Cost(machine)
        cost.keep(master, 4 * count)
        cost.keep(moments, 8 * count)
        cost.move("disk", 2 * count * (4 * (master == "disk") + 8 * (moments == "disk")), UPDATE)

        if weight != master:  # Otherwise the master weight serves.
            cost.keep(weight, 2 * count)
        cost.fetch(weight, 2 * count, FORWARDS[1], *BACKWARDS)
        if weight != "device" or updater == "host":
            cost.move("up", 2 * count, UPDATE)

        if summed == "device":
            cost.keep("device", gradient_bytes)
        if gradient != "device":
            arrivals = (LAST,) if summed == "device" else BACKWARDS
            cost.move("down", 2 * count, *arrivals)
            cost.keep(gradient, 2 * count)
            if gradient == "disk":
                cost.move("disk", 2 * count, *arrivals, UPDATE)

        if updater == "host":
            cost.move("ram", 28 * count, UPDATE)
        else:
            cost.move("device", 28 * count, UPDATE)
            cost.move("up", (12 if gradient == "device" else 14) * count, UPDATE)
            cost.move("down", 12 * count, UPDATE)
        yield cost


def _activations(machine: Machine, everything: float, inputs: float, flops: float) -> Iterator[Cost]:
    for recomputed, home in product((False, True), ("device", "ram")):
        cost, nbytes = Cost(machine), inputs if recomputed else everything
        cost.keep(home, nbytes)
        cost.compute(recomputed * flops, *BACKWARDS)
        cost.move("down", (home == "ram") * nbytes, *FORWARDS)
        cost.fetch(home, nbytes, *BACKWARDS)
        yield cost


def _choices(machine: Machine, case: Case) -> list[list[Cost]]:
    """Return groups of costs. Within each, the shares add up to one."""
    model, tokens = case.model, case.sequences * case.tokens
    linears = 2 * tokens * model.layers * model.layer_weights
    head = 2 * tokens * model.vocabulary * model.hidden
    adapters = 2 * tokens * case.adapters
    attention = 2 * tokens * case.tokens * model.hidden * model.layers  # Causal, so half of the scores.
    # In bf16: the input and output of both norms, q, k, v, the attention's output, and the MLP's four.
    saved = 2 * tokens * (6 * model.hidden + 2 * model.key_width + 4 * model.intermediate)

    fixed = Cost(machine)
    fixed.compute(linears + head + adapters + attention, *FORWARDS)
    fixed.compute((1 if case.lora_rank else 2) * (linears + head) + 2 * (adapters + attention), *BACKWARDS)
    # The running layer, the next one's weights, and a gradient on its way out.
    fixed.keep("device", saved + 3 * 2 * model.layer_weights)
    inputs = 2 * tokens * model.hidden * model.layers
    return [
        [fixed],
        list(_activations(machine, saved * model.layers, inputs, linears + adapters + attention)),
        list(_trained(machine, case.adapters or model.parameters, case.accumulate)),
        *([list(_frozen(machine, model.parameters))] if case.lora_rank else []),
    ]


def limit(machine: Machine, case: Case) -> float | None:
    """Return the seconds, or None if no placement fits."""
    groups = _choices(machine, case)
    costs = [cost for group in groups for cost in group]
    repeats = {UPDATE: 1, FORWARDS[1]: case.accumulate - 1, BACKWARDS[0]: case.accumulate - 1, LAST: 1}
    rooms = {"device memory": case.device_budget or machine.device_memory, "ram memory": case.ram_budget}

    # The variables: a share for each cost, the length of each phase, and a slack for each bound.
    bounds = [
        ([cost[phase, resource] for cost in costs] + [-float(phase == other) for other in repeats], 0)
        for phase, resource in product(repeats, RESOURCES)
    ]
    bounds += [([cost[name] / room for cost in costs] + [0] * len(repeats), 1) for name, room in rooms.items() if room]
    sums = [([group is other for other in groups for _ in other] + [0] * len(repeats), 1) for group in groups]
    rows, totals = zip(*bounds, *sums, strict=True)
    equations = np.hstack([np.array(rows, float), np.eye(len(rows), len(bounds))])
    objective = np.array([0] * len(costs) + list(repeats.values()) + [0] * len(bounds), float)
    solution = minimize(objective, equations, np.array(totals, float))
    return None if solution is None else float(objective @ solution)
