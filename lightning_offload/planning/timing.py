"""The cost model: a plan, a workload and a machine in, the time of a step out. It is arithmetic alone.

A step is a row of phases: the forward and the backward of each batch. A phase takes as long as its busiest resource.
Clipping holds the update back until the last backward has ended, so on the host it overlaps only the next forward.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from lightning_offload.planning.costs import Cost
from lightning_offload.planning.machine import Machine
from lightning_offload.planning.result import Copies, Homes, Plan, Traffic
from lightning_offload.planning.work import Work

#: The parts of a step. The Meter measures those between the first and the last, under the same names.
PARTS = {
    "compute": "forward and backward",
    "disk_stall": "waiting for the disk",
    "link_stall": "waiting for host-device copies",
    "optimizer": "the optimizer",
    "recompute": "recomputing activations",
    "between_batches": "data loading and hooks between batches",
}
_NO_COPIES = Copies()
_DAY = 86_400
# The seconds of the engine's own Python for one offloaded tensor in one pass, as profiled on a CPU.
_PER_TENSOR = 250e-6


@dataclass(frozen=True)
class Workload:
    """What one batch does, wherever the state lives."""

    costs: Mapping[str, Cost]
    forward: Work
    backward: Work = field(default_factory=Work)
    #: What runs a second time in backward, because its results weren't kept.
    recompute: Work = field(default_factory=Work)
    #: The optimizer's arithmetic for one step, if it does more than pass over its state.
    update: Work = field(default_factory=Work)
    #: The bytes of activations that leave the device, and those that go to the disk.
    activations_to_host: int = 0
    activations_to_disk: int = 0
    accumulate: int = 1


@dataclass(frozen=True)
class StepTime:
    """One optimizer step with all its batches, predicted or measured."""

    #: The seconds of each of `PARTS`. What overlaps counts once.
    parts: Mapping[str, float]
    traffic: Traffic
    #: The seconds for which each resource works, if they are known: "compute", "link", "ram" and "disk".
    busy: Mapping[str, float] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    @property
    def bound(self) -> str:
        """The largest part."""
        return max(self.parts, key=self.parts.__getitem__)

    @property
    def written_per_day(self) -> float:
        """The bytes that the disk takes, which wear it out."""
        return self.traffic.disk_written * _DAY / self.seconds if self.seconds else 0.0

    def share(self, part: str) -> float:
        return self.parts.get(part, 0) / self.seconds if self.seconds else 0.0

    def __str__(self) -> str:
        ranked = sorted(self.parts, key=self.share, reverse=True)
        shares = (f"{PARTS[part]} {self.share(part):.0%}" for part in ranked if self.share(part) >= 0.005)
        return f"{self.seconds:.3g} s: {', '.join(shares)}"


class _Bytes(NamedTuple):
    """What a phase moves. `host`, `device` and `stock` are passes over gradients and optimizer state."""

    up: int = 0
    down: int = 0
    read: int = 0
    written: int = 0
    host: int = 0
    device: int = 0
    stock: int = 0  # By the user's optimizer, as it is.
    plain: int = 0  # The same on the host of an accelerator, which waits for it.
    copied: int = 0  # By a CPU that computes: it casts weights again for backward, and puts gradients in their homes.

    def plus(self, other: "_Bytes") -> "_Bytes":
        return _Bytes(*map(sum, zip(self, other, strict=True)))


def step_time(plan: Plan, workload: Workload, machine: Machine) -> StepTime:
    """Predict a step. Several devices count as one, since they run their blocks in turn."""
    accelerated = any(isinstance(place, int) for place in plan.runs_on.values())
    fetch, gradients, accumulation, sums, update = _movements(plan, workload.costs, machine)
    to_host, to_disk = workload.activations_to_host, workload.activations_to_disk
    forward = fetch.plus(_Bytes(down=to_host, written=to_disk))
    backward = fetch.plus(gradients).plus(_Bytes(up=to_host, read=to_disk))
    offloaded = sum(not isinstance(homes.weight, int) for homes in plan.homes.values()) if plan.offloads else 0
    hooks = Work(kernels=int(offloaded * _PER_TENSOR / machine.launch))
    ahead, back, again, stepping = (
        compute_seconds(work, machine, accelerated)
        for work in (workload.forward + hooks, workload.backward + hooks * 2, workload.recompute, workload.update)
    )
    later = workload.accumulate - 1
    phases = [
        (1, {"compute": ahead, "optimizer": stepping}, forward.plus(update)),
        (later, {"compute": ahead}, forward),
    ]
    if workload.backward != Work():
        own = {"compute": back, "recompute": again}
        adding = backward.plus(accumulation)
        phases += [(min(later, 1), own, backward), (max(later - 1, 0), own, adding)]
        phases += [(1, own, (adding if later else backward).plus(sums))]

    parts: dict[str, float] = dict.fromkeys(list(PARTS)[:-1], 0.0)
    busy = dict.fromkeys(("compute", "link", "ram", "disk"), 0.0)
    for count, own, moved in phases:
        transferred = moved.up + moved.down + moved.read + moved.written
        others = {
            "link": max(moved.up, moved.down) / machine.link,
            "ram": (moved.host + transferred) / machine.ram_bandwidth if accelerated else 0.0,
            "disk": moved.read / machine.disk_read + moved.written / machine.disk_write,
        }
        updating = moved.device / machine.device_bandwidth + moved.stock / machine.stock_update
        updating += (moved.plain if accelerated else moved.host) / machine.ram_bandwidth
        own = own | {"optimizer": own.get("optimizer", 0) + updating}
        if not accelerated:  # The disk's transfers take the same memory bus as the model.
            own["compute"] += moved.copied / machine.device_bandwidth
            own["disk_stall"] = transferred / machine.ram_bandwidth
        computing, slowest = sum(own.values()), max(others, key=others.__getitem__)
        ram = "optimizer" if moved.host > transferred else "link_stall"
        waiting = {"link": "link_stall", "ram": ram, "disk": "disk_stall"}[slowest]
        # With nothing fetched ahead, copies and kernels take turns.
        waited = max(0.0, others[slowest] - computing) if plan.lookahead else others[slowest]
        for part, seconds in (*own.items(), (waiting, waited)):
            parts[part] += count * seconds
        for resource, seconds in (("compute", computing), *others.items()):
            busy[resource] += count * seconds
    traffic = Traffic(*(sum(count * moved[index] for count, _, moved in phases) for index in range(4)))
    return StepTime(parts, traffic, busy)


def device_share(machine: Machine, moments: float, fused: bool) -> float:
    """Return the part of an elementwise update that the device should take, so that it ends when the host's does.

    Where the two together ask more of the RAM than it has, both are slowed alike, which leaves the share as it is.
    """
    over_link = 2 + moments  # For each byte of weights: they and the state, and in 16 bits the gradient and the copy.
    host, device = machine.ram_bandwidth / host_passes(moments, fused), machine.link / over_link
    # Its copies pass through RAM both ways, which slows the host. One with many passes then isn't worth its share.
    together = (device + host) / (1 + 2 * machine.link / machine.ram_bandwidth)
    return device / (device + host) if together > device else 1.0


def host_passes(moments: float, fused: bool) -> float:
    """Return the bytes that the host's update moves through RAM for each byte of weights, beside an accelerator."""
    kernel = 3 + 2 * moments
    # Widening the gradient and narrowing the weights take 1.5 each, scaling 1, and the upload 0.5.
    return 4.5 + (kernel if fused else 3 * kernel)


def compute_seconds(work: Work, machine: Machine, accelerated: bool) -> float:
    """An accelerator's kernels run while Python launches the next. The CPU does both."""
    kernels = sum(count / machine.flops[kind] for kind, count in work.flops.items())
    kernels += work.traffic / machine.device_bandwidth
    return max(kernels, work.kernels * machine.launch) if accelerated else kernels + work.kernels * machine.launch


def batch_traffic(plan: Plan, costs: Mapping[str, Cost]) -> Traffic:
    """Return what a step over one batch moves, apart from activations and the device's share of the update."""
    fetch, gradients, _, sums, update = _movements(plan, costs, None)
    trains = any(cost.grad for cost in costs.values())
    return Traffic(*reduce(_Bytes.plus, [fetch, gradients, sums, update] * trains, fetch)[:4])


def _movements(plan: Plan, costs: Mapping[str, Cost], machine: Machine | None) -> list[_Bytes]:
    """Return the bytes of a pass over the weights, a batch's gradients, adding those, sums going home, an update."""
    accelerated = "cpu" not in plan.runs_on.values()
    uses = Counter(key for keys in plan.looked_up.values() for key in keys)
    # Tensors that are alike are counted together, since a plan is timed for each of many choices.
    kinds = Counter(
        (cost, plan.homes[key], plan.copies.get(key, _NO_COPIES), key in uses and not cost.narrow)
        for key, cost in costs.items()
    )
    totals = [_Bytes()] * 5
    for (cost, homes, copies, is_table), count in kinds.items():
        if isinstance(homes.weight, int) or not plan.offloads:
            moved = _resident(cost, "device" if accelerated else "host")
        elif accelerated:
            moved = _streamed(cost, homes, copies, is_table, machine if plan.lookahead else None)
        else:
            moved = _mapped(cost, homes)
        totals = [
            total.plus(_Bytes(*(int(count * size) for size in each))) for total, each in zip(totals, moved, strict=True)
        ]
    return totals


def _on_disk(cost: Cost, homes: Homes) -> list[int]:
    return [size if home == "disk" else 0 for home, size in zip(homes, cost, strict=False)]


def _passes(cost: Cost) -> int:
    """Return the bytes that one pass of an optimizer moves."""
    return 2 * cost.weight + cost.grad + cost.widening + 2 * cost.state if cost.grad else 0


def _resident(cost: Cost, place: str) -> list[_Bytes]:
    # Adding reads two gradients and writes one. Clipping reads the gradient and scales it.
    thrice = _Bytes(**{place: 3 * (cost.grad + cost.widening)})
    return [_Bytes(), _Bytes(), thrice, _Bytes(), thrice._replace(stock=_passes(cost))]


def _mapped(cost: Cost, homes: Homes) -> list[_Bytes]:
    """For a CPU that computes."""
    (weight, grad, state), wide = _on_disk(cost, homes), cost.grad + cost.widening
    gradients = _Bytes(written=grad, copied=2 * cost.grad + 3 * cost.narrow)
    update = _Bytes(read=weight + grad + state, written=weight + state, host=_passes(cost) + 3 * wide)
    return [_Bytes(read=weight), gradients, _Bytes(read=grad, host=3 * wide), _Bytes(), update if wide else _Bytes()]


def _streamed(cost: Cost, homes: Homes, copies: Copies, is_table: bool, machine: Machine | None) -> list[_Bytes]:
    """With a `machine`, the device takes its share of the update."""
    (weight, grad, state), wide = _on_disk(cost, homes), cost.grad + cost.widening
    copy = cost.narrow if copies.narrow_home == "disk" else 0
    upload = _Bytes() if is_table else _Bytes(up=cost.crossing(copies.narrow), read=copy if copies.narrow else weight)
    fetch = _Bytes() if copies.cached else upload
    if not cost.grad:
        return [fetch, *[_Bytes()] * 4]
    arriving = 0 if is_table else cost.narrow or cost.weight
    gradients, adding = _Bytes(down=arriving, written=grad), _Bytes(read=grad, host=arriving and 2 * wide + arriving)
    sums = _Bytes()
    if copies.summed:
        gradients, adding, sums = _Bytes(), _Bytes(device=2 * wide + arriving), _Bytes(down=wide, written=grad)
    moments = cost.state / max(cost.weight, 1)
    share = device_share(machine, moments, fused=True) if machine and not weight + grad + state + copy else 0
    share = 0 if cost.unstreamed else 1 if cost.prefers_device else share
    update = _Bytes(
        up=int(share * cost.total),
        down=int(share * (cost.weight + cost.state + bool(copies.narrow_home) * cost.narrow)),
        read=weight + grad + state,
        written=weight + state + copy,
        host=int((1 - share) * cost.weight * host_passes(moments, fused=not cost.unstreamed)),
    )
    update = update._replace(host=0, plain=update.host) if cost.unstreamed else update
    return [fetch, gradients, adding, sums, update.plus(upload) if copies.cached else update]
