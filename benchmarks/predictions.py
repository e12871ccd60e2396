"""Compare what `plan()` predicts with runs on this CPU, or on the simulator: `python -m benchmarks.predictions`."""

import argparse
import logging
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks import workloads
from benchmarks.job import Job, cpu_precision
from benchmarks.measure import measure
from lightning_offload import plan

MIB, GIB = 1 << 20, 1 << 30
MEMORY_AIM, TIME_AIM = 0.10, 0.25

_BASE = Job("strategy", budget=12288 * MIB, precision=cpu_precision(), checkpointing=False, warm_up=3, steps=3)
# The model was developed against these, so their errors say little.
DEVELOPMENT = {
    "decoder": replace(_BASE, model="decoder", tokens=256),
    "decoder in float32": replace(_BASE, model="decoder", tokens=128, precision="32-true"),
    "decoder on disk": replace(_BASE, model="decoder", tokens=256, budget=1500 * MIB),
    "decoder, recomputed": replace(_BASE, model="decoder", batch=2, budget=1200 * MIB),
}
# Nothing in the model was set by looking at these. A budget that binds makes the peak easy, so half have ample RAM.
HELD_OUT = {
    "W on disk": replace(_BASE, model="W", tokens=256, budget=3072 * MIB),
    "W, checkpointed": replace(_BASE, model="W", tokens=192, budget=1792 * MIB, checkpointing=True),
    "W with LoRA": replace(_BASE, model="W", tokens=384, task="lora"),
    "200 blocks, SGD": replace(_BASE, model="many-blocks", tokens=128, optimizer="sgd"),
    "large vocabulary": replace(_BASE, model="huge-vocabulary", tokens=192),
    "T5, accumulated": replace(_BASE, model="encoder-decoder", tokens=128, accumulate=2, budget=1536 * MIB),
    "ViT in float32": replace(_BASE, model="vit", batch=2, precision="32-true"),
    "experts on disk": replace(_BASE, model="experts", tokens=256, budget=3072 * MIB),
}


MODELLED = ("8B 2k", "8B 16k", "LoRA 8B 2k in 10 GiB")


def forecast(job: Job, scratch: Path, overhead: dict | None):
    with torch.device("meta"):
        module = workloads.Module(job, lambda: workloads.build(job))
        module.configure_model()
    return plan(
        module,
        max_memory={"cpu": job.budget},
        optimizer=lambda params: workloads.make_optimizer(job, params, fused=False),
        precision=job.precision,
        overhead=overhead,
        batch=workloads.batches(job, 1)[0],
        accumulate_grad_batches=job.accumulate,
        offload_folder=scratch,
    )


def compare(jobs: dict[str, Job], scratch: Path) -> str:
    rows, errors, overhead = [], [], None
    for name, job in jobs.items():
        predicted = forecast(job, scratch, overhead)
        # The first forecast sees this process as a user's does. Later ones would count the earlier models too.
        overhead = overhead or {"cpu": predicted.process["cpu"]}
        real = measure(job, scratch, page_cache=False)
        if real.error:
            rows.append([name, real.error])
            continue
        memory, seconds = predicted.peaks["cpu"], predicted.time.seconds
        errors.append((memory / real.peak_rss - 1, seconds / real.step - 1))
        rows.append(
            [
                name,
                *(f"{size / MIB:.0f}" for size in (job.budget, memory, real.peak_rss)),
                f"{errors[-1][0]:+.0%}",
                *(f"{each:.2f}" for each in (seconds, real.step)),
                f"{errors[-1][1]:+.0%}",
                f"{predicted.traffic.disk_written / MIB:.0f}",
                f"{real.stalls.get('disk_written', 0) / MIB:.0f}",
            ]
        )
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    headers = ["shape", "budget, MiB", "peak, MiB", "real", "error", "step, s", "real", "error", "written, MiB", "real"]
    memory, time = (sum(abs(each[index]) <= aim for each in errors) for index, aim in enumerate((MEMORY_AIM, TIME_AIM)))
    verdict = f"Of {len(jobs)}: memory within {MEMORY_AIM:.0%} for {memory}, time within {TIME_AIM:.0%} for {time}."
    return f"{tabulate(rows, headers, 'github', disable_numparse=True)}\n\n{verdict}"


def compare_modelled(names: list[str], machine: str) -> str:
    """The forecast is for the full size. The simulator runs the engine's own code on a small copy."""
    from benchmarks.modelled.cases import CASES, MACHINES
    from benchmarks.modelled.runs import Run, model
    from benchmarks.modelled.systems import build

    # First all the runs, which fork: a trace runs a backward.
    outcomes, rows = {name: model(Run("ours", MACHINES[machine], CASES[name])) for name in names}, []
    for name, real in outcomes.items():
        case = CASES[name]
        with torch.device("meta"):
            llama = build(case)
        predicted = plan(
            llama,
            max_memory={place: size for place, size in ((0, case.device_budget), ("cpu", case.ram_budget)) if size},
            precision="bf16-mixed",
            overhead={0: 0, "cpu": 0},  # The simulator has no context.
            batch_size=case.sequences,
            sequence_length=case.tokens,
            accumulate_grad_batches=case.accumulate,
            machine=machine,
        )
        if real.step is None:
            rows.append([name, real.note])
            continue
        uploaded = real.busy["up"] * MACHINES[machine].link
        pairs = (
            (predicted.peaks[0] / GIB, real.peak_reserved / GIB),
            (predicted.time.seconds, real.step),
            (predicted.traffic.host_to_device / GIB, uploaded / GIB),
        )
        rows.append([name, *(cell for a, b in pairs for cell in (f"{a:.3g}", f"{b:.3g}", f"{a / b - 1:+.0%}"))])
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    columns = ("device, GiB", "step, s", "uploaded, GiB")
    headers = ["case", *(header for column in columns for header in (column, "modelled", "error"))]
    return tabulate(rows, headers, "github", disable_numparse=True)


def main() -> None:
    shapes = HELD_OUT | DEVELOPMENT
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"of {list(shapes)} (default: the first eight)")
    parser.add_argument("--scratch", type=Path, default=Path(), help="a folder on the disk to offload to")
    parser.add_argument("--modelled", choices=["4090", "H100"], help="the cases of benchmarks.modelled instead")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    if args.modelled:
        return print(compare_modelled(args.shapes or list(MODELLED), args.modelled))
    if unknown := set(args.shapes) - set(shapes):
        parser.error(f"unknown shapes {sorted(unknown)}; choose from {list(shapes)}")
    with tempfile.TemporaryDirectory(prefix="predictions-", dir=args.scratch.absolute()) as scratch:
        return print(compare({name: shapes[name] for name in args.shapes} or HELD_OUT, Path(scratch)))


if __name__ == "__main__":
    main()
