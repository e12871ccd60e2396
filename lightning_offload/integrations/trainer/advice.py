"""Say in a few lines what limited a run, and which setting would help most."""

from collections.abc import Mapping

from lightning_offload.engine import Settings
from lightning_offload.planning.report import describe_peaks, describe_wear
from lightning_offload.planning.result import Plan, Traffic
from lightning_offload.planning.sizes import Place, format_size
from lightning_offload.planning.timing import PARTS, StepTime

# A cost under this share of the step is not worth a change of settings.
_WORTH_CHANGING = 0.1
# The Meter's names for the fields of Traffic.
_TRAFFIC = ("to_device", "to_host", "disk_read", "disk_written")


def summarize(per_step: Mapping[str, float], peaks: Mapping[Place, int], plan: Plan, settings: Settings) -> str:
    """Return the report for the means in `per_step`, which has the Meter's names, "step" and "between_batches"."""
    costs = {name: per_step[name] for name in PARTS if name != "compute"}
    parts = {"compute": max(0.0, per_step["step"] - sum(costs.values()))} | costs
    time = StepTime(parts, Traffic(*(int(per_step[name]) for name in _TRAFFIC)))
    links = ("disk_read", "disk_written", "to_device", "to_host")
    moved = [f"{name.replace('_', ' ')} {format_size(int(per_step[name]))}" for name in links if per_step[name]]
    worst = max(costs, key=costs.__getitem__)
    worthwhile = time.share(worst) >= _WORTH_CHANGING
    return "\n".join(
        [
            f"A step took {time}.",
            f"Moved per step: {', '.join(moved) or 'nothing'}."
            + (f" {describe_wear(time)}" if time.traffic.disk_written else ""),
            f"Peak memory: {describe_peaks(peaks, plan)}.",
            f"Limited by {PARTS[time.bound]}. "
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
