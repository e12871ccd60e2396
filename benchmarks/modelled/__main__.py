"""Modelled step times on a GPU, beside their limit and the peers: `python -m benchmarks.modelled`."""

import argparse
import json
import sys
from dataclasses import replace

from tabulate import tabulate

from benchmarks.modelled.cases import CASES, GIB, LLAMA_8B, MACHINES, Case
from benchmarks.modelled.limit import limit
from benchmarks.modelled.runs import Run, model, model_peer

PEERS = ("resident", "fsdp2")
RESOURCES = ("device", "up", "down", "ram", "disk", "python")


def row_for(machine_name: str, case_name: str, args: argparse.Namespace) -> dict:
    machine, case = MACHINES[machine_name], CASES[case_name]
    run = Run("ours", machine, case, warm_up=args.warm_up, steps=args.steps)
    ours = model(run)
    speeds = {"up": machine.link, "down": machine.link, "ram": machine.ram_bandwidth}
    speeds |= {"read": machine.disk, "written": machine.disk}
    row = {
        "machine": machine_name,
        "case": case_name,
        "step_s": ours.step,
        "limit_s": limit(machine, case),
        "bound": ours.step and max(RESOURCES, key=ours.busy.__getitem__),
        "bytes_per_parameter": ours.step
        and {link: ours.busy[link] * speeds[link] / case.model.parameters for link in speeds},
        "busy_s": ours.busy,
        "phases_s": ours.phases,
        "peak_reserved": ours.peak_reserved,
        "peak_ram": ours.peak_ram,
        "note": ours.note,
    }
    if args.verbose:
        phases = [{"phase": phase, **spent} for phase, spent in ours.phases.items()]
        print(
            f"{machine_name}, {case_name}",
            ours.plan,
            tabulate(phases, "keys", floatfmt=".2f"),
            sep="\n",
            file=sys.stderr,
        )
    for peer in () if args.no_peers else PEERS:
        # Their first step makes the optimizer's state, and all later ones are alike.
        outcome = model_peer(replace(run, system=peer, warm_up=1))
        row |= {f"{peer}_s": outcome.step, f"{peer}_note": outcome.note}
    print(*printable(row).values(), sep=" | ", file=sys.stderr, flush=True)  # The whole table takes minutes.
    return row


def printable(row: dict) -> dict:
    def timed(seconds: float | None, note: str) -> str:
        return note if seconds is None else f"{seconds:.2f}" + (f" ({note})" if note else "")

    cells = {name: row[name] for name in ("machine", "case")}
    cells |= {"step_s": timed(row["step_s"], row["note"]), "limit_s": timed(row["limit_s"], "")}
    cells |= {f"{peer}_s": timed(row[f"{peer}_s"], row[f"{peer}_note"]) for peer in PEERS if f"{peer}_s" in row}
    if moved := row["bytes_per_parameter"]:
        cells |= {
            "bound": f"{row['bound']}, busy {row['busy_s'][row['bound']] / row['step_s']:.0%}",
            "up": f"{moved['up']:.1f}",
            "down": f"{moved['down']:.1f}",
            "RAM": f"{moved['ram']:.1f}",
            "disk": f"{moved['read']:.1f} + {moved['written']:.1f}",
            "device, GiB": f"{row['peak_reserved'] / GIB:.1f}",
        }
    return cells


def host_times(args: argparse.Namespace) -> list[dict]:
    """Return the CPU time for a Llama layer in a step, on a device with room for everything."""
    machine = replace(MACHINES["H100"], device_memory=1024 * GIB)
    rows = []
    for recomputed in (False, True):
        stock = Run("resident", machine, Case(LLAMA_8B, checkpointing=recomputed), warm_up=args.warm_up, steps=3)
        options = {"device_map": {"": "cpu"}, "activations": "recompute" if recomputed else "keep"}
        streamed = replace(stock, system="ours", case=Case(LLAMA_8B), options=options)
        for name, run in (("stock", stock), ("ours, weights streamed", streamed)):
            outcome = model(run)
            launcher, both = (1e3 * outcome.busy.get(part, 0) / LLAMA_8B.layers for part in ("launcher", "python"))
            times = {"launching_thread_ms": round(launcher, 2), "jobs_ms": round(both - launcher, 2)}
            rows.append({"system": name, "recomputation": recomputed, **times, "note": outcome.note})
    return rows


def main() -> None:
    numbered = dict(enumerate(CASES, 1))
    cases = "; ".join(f"{number}: {name}" for number, name in numbered.items())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machine", nargs="+", choices=MACHINES, default=list(MACHINES))
    parser.add_argument("--case", nargs="+", type=int, choices=numbered, default=list(numbered), help=cases)
    parser.add_argument("--no-peers", action="store_true", help="leave out the resident model and FSDP2")
    parser.add_argument("--warm-up", type=int, default=Run.warm_up, help="the fewest steps before those that count")
    parser.add_argument("--steps", type=int, default=Run.steps, help="steps that count")
    parser.add_argument("--verbose", action="store_true", help="also show our plan, and each phase's busy seconds")
    parser.add_argument("--json", action="store_true", help="print the rows as a list of objects")
    parser.add_argument("--host-time", action="store_true", help="print the host's CPU time for a layer instead")
    args = parser.parse_args()
    if args.steps < 1 or args.warm_up < 0:
        parser.error("--steps must be 1 or more, and --warm-up 0 or more")
    if args.host_time:
        rows = table = host_times(args)
        title = "CPU time on the simulator for each Llama layer and step, without the simulator's own"
    else:
        rows = [row_for(machine, numbered[case], args) for machine in args.machine for case in args.case]
        table = list(map(printable, rows))
        title = "Modelled seconds a step. Up, down, RAM and disk (read + written) are our bytes a parameter"
    text = f"{title}:\n\n{tabulate(table, 'keys', 'github', disable_numparse=True)}"
    print(json.dumps(rows, indent=1) if args.json else text)
    if any(str(value).startswith("failed") for row in rows for value in row.values()):
        sys.exit(1)


main()
