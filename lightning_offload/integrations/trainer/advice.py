"""Say in a few lines what limited a run, and which setting would help most."""

from collections.abc import Mapping

from lightning_offload.engine import Settings
from lightning_offload.planning.placement import Plan
from lightning_offload.planning.sizes import Place, format_size

_COSTS = {
    "disk_stall": "waiting for the disk",
    "link_stall": "waiting for host-device copies",
    "optimizer": "the optimizer",
    "recompute": "recomputing activations",
    "between_batches": "data loading and hooks between batches",
}
_COMPUTE = "forward and backward"
# A cost under this share of the step is not worth a change of settings.
_WORTH_CHANGING = 0.1


def summarize(per_step: Mapping[str, float], peaks: Mapping[Place, int], plan: Plan, settings: Settings) -> str:
    """Return the report for the means in `per_step`, which has the Meter's names, "step" and "between_batches"."""
    shares = {name: per_step[name] / per_step["step"] for name in _COSTS}
    parts = {_COMPUTE: max(0.0, 1 - sum(shares.values()))} | {_COSTS[name]: share for name, share in shares.items()}
    ranked = sorted(parts, key=parts.__getitem__, reverse=True)
    links = ("disk_read", "disk_written", "to_device", "to_host")
    moved = [f"{name.replace('_', ' ')} {format_size(int(per_step[name]))}" for name in links if per_step[name]]
    memory = (
        f"{_title(place)} {format_size(peak)} of {format_size(plan.budgets[place])}" for place, peak in peaks.items()
    )
    worst = max(shares, key=shares.__getitem__)
    worthwhile = shares[worst] >= _WORTH_CHANGING
    return "\n".join(
        [
            f"A step took {per_step['step']:.3g} s: "
            + ", ".join(f"{name} {parts[name]:.0%}" for name in ranked if parts[name] >= 0.005)
            + ".",
            f"Moved per step: {', '.join(moved) or 'nothing'}.",
            f"Peak memory: {', '.join(memory)}.",
            f"Limited by {ranked[0]}. "
            + (f"To gain most, {_remedy(worst, plan, settings)}." if worthwhile else "No setting would gain much."),
        ]
    )


def _remedy(cost: str, plan: Plan, settings: Settings) -> str:
    computes = next((place for place in plan.budgets if isinstance(place, int)), "cpu")
    mapped = settings.device_map.values() if isinstance(settings.device_map, dict) else ()
    if cost == "disk_stall":
        on_disk = plan.resident["disk"]
        if "disk" in mapped:
            room = "take 'disk' out of device_map"
        else:
            room = "raise max_memory['cpu']" + (f" ({format_size(on_disk)} of state is on disk)" if on_disk else "")
        return f"{room}, or put offload_folder on a faster disk"
    if cost == "link_stall":
        room = "map more modules to the device in device_map" if mapped else f"raise max_memory[{computes!r}]"
        return f"{room}, or use larger batches, which hide the same copies behind more work"
    if cost == "optimizer":
        return "use larger batches or accumulate_grad_batches, so that the optimizer steps less often"
    if cost == "recompute":
        if settings.activations == "recompute":
            return "pass activations='auto', which recomputes only what the budget can't keep"
        return f"raise max_memory[{computes!r}] or use smaller batches, so that more activations are kept"
    return "give the DataLoader more num_workers, or run checkpoints and callbacks less often"


def _title(place: Place) -> str:
    return "RAM" if place == "cpu" else f"device {place}"
