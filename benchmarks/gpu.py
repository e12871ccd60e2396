"""Decoders on one GPU, beside the peers: `python -m benchmarks.gpu`. It needs no network."""

import argparse
import math
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from subprocess import CalledProcessError

import psutil
import torch
from tabulate import tabulate

from benchmarks.job import Job
from benchmarks.measure import measure
from benchmarks.modelled.cases import GIB, Case, Llama
from benchmarks.modelled.runs import Run, model
from benchmarks.peers import zero_2_offload, zero_3_offload
from benchmarks.workloads import DECODERS
from tests import sim

_ON_GPU = Job("strategy", device="cuda", tokens=2048, warm_up=8, steps=7, checkpointing=False)
# The peers get the model's checkpointing where they need it to come near the budget.
WORKLOADS = {
    "1B-2k": replace(_ON_GPU, model="1B", device_budget=6 * GIB),
    "3B-2k": replace(_ON_GPU, model="3B", device_budget=12 * GIB),
    "3B-16k": replace(_ON_GPU, model="3B", device_budget=12 * GIB, batch=8, steps=4, checkpointing=True),
}
TOY = Job("strategy", "toy", device="sim", device_budget=3 << 20, batch=2, tokens=16, steps=1)
SYSTEMS = {
    "strategy": {"system": "strategy"},
    "fabric": {"system": "fabric"},
    "resident": {"system": "stock"},
    "fsdp2": {"system": "fsdp"},
    # Its 16-bit weights take a third or half of the budget.
    "zero-2": {"system": "deepspeed", "options": zero_2_offload(), "checkpointing": True},
    "zero-3": {"system": "deepspeed", "options": zero_3_offload()},
    "reflow": {"system": "deepspeed", "options": zero_3_offload(reflow=True)},
}
# What the clock calls the systems that it can run.
MODELLED = {"strategy": "ours", "stock": "resident", "fsdp": "fsdp2"}


def _rate(amount: float, action: Callable[[], object]) -> float:
    action()
    torch.accelerator.synchronize()
    start = time.perf_counter()
    for _ in range(5):
        action()
    torch.accelerator.synchronize()
    return 5 * amount / (time.perf_counter() - start)


def measure_machine(device: str, nbytes: int, width: int) -> sim.Machine:
    """Return what the clock needs to know of this machine. No row uses the disk."""
    host, there = torch.zeros(nbytes // 4, pin_memory=True), torch.zeros(nbytes // 4, device=device)
    matrix = torch.randn(width, width, dtype=torch.bfloat16, device=device)
    ways = ((there, host), (host, there))
    threads, ram = torch.get_num_threads(), []
    for count in (1, psutil.cpu_count(logical=False)):
        torch.set_num_threads(cores := min(count, len(os.sched_getaffinity(0))))
        ram.append(_rate(2 * nbytes, host.neg_))
    torch.set_num_threads(threads)
    return sim.Machine(
        device_memory=torch.accelerator.get_memory_info()[1],
        flops=_rate(2 * width**3, lambda: matrix @ matrix),
        device_bandwidth=_rate(2 * nbytes, there.neg_),
        link=min(_rate(nbytes, partial(target.copy_, source, non_blocking=True)) for target, source in ways),
        cores=cores,
        ram_bandwidth=max(ram),
        disk=math.inf,
        core_bandwidth=ram[0],
    )


def as_run(job: Job, machine: sim.Machine) -> Run:
    hidden, intermediate, heads, layers, vocabulary = DECODERS[job.model]
    shape = Llama(hidden, intermediate, layers, heads, heads, vocabulary)
    case = Case(shape, job.batch, job.tokens, device_budget=job.device_budget, checkpointing=job.checkpointing)
    run = Run(MODELLED[job.system], machine, case)
    # The toy can't shrink, and its budget is less than a few of the allocator's segments.
    return replace(run, shrink=1, case=replace(case, device_budget=None)) if job.model == "toy" else run


def _hide_gpus() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def modelled(runs: list[Run]) -> list[float | str]:
    """Return each step's seconds, or why there are none. The simulator can't stand beside CUDA in one process."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _hide_gpus) as pool:
            return [outcome.note or float(f"{outcome.step:.3g}") for outcome in pool.map(model, runs)]
    except (OSError, CalledProcessError) as error:
        return [f"the simulator needs g++: {error}"] * len(runs)


def why_missing(job: Job) -> str | None:
    if job.system == "deepspeed" and job.device != "cuda":
        return "missing: it needs a real GPU"
    if job.system == "deepspeed" and find_spec("deepspeed") is None:
        return "missing: DeepSpeed is not installed"
    return None


def row_of(job: Job, scratch: Path, seconds: float) -> dict:
    if problem := why_missing(job) or ("not run: out of time" if seconds < 10 else None):
        return {"note": problem}
    result = measure(job, scratch, seconds, page_cache=False)
    if result.error:
        return {"note": result.error}
    tokens = job.batch * job.tokens
    return {
        "s/step": float(f"{result.step:.3g}"),
        "tokens/s": round(tokens / result.step),
        # The model's own 6 operations a parameter and token. Recomputation earns nothing.
        "TFLOP/s": float(f"{6 * result.parameters * tokens / result.step / 1e12:.3g}"),
        "device, GiB": float(f"{result.peak_device / GIB:.3g}"),
        "host, GiB": round(result.peak_rss / GIB, 1),
        "loss": round(result.loss, 4),
    }


def job_of(system: str, workload: Job) -> Job:
    """Ours chooses what to recompute, and takes some steps to settle on a plan. The stock Trainer takes as many."""
    job = replace(workload, **SYSTEMS[system])
    if job.system in ("strategy", "fabric"):
        return replace(job, checkpointing=False)
    if job.system == "stock":
        return replace(job, checkpointing=False, device_budget=None)
    return replace(job, warm_up=2, device_budget=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--toy", action="store_true", help="a tiny model on the simulator, to try the script")
    parser.add_argument("--modelled", action="store_true", help="add the simulator's time for this machine's speeds")
    parser.add_argument("--seconds", type=float, default=math.inf, help="rows that would end later are not run")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    if args.toy:
        sim.install()
    elif not torch.cuda.is_available():
        parser.error("there is no GPU. Pass --toy to try the script on the simulated accelerator")
    machine = measure_machine(*(("sim", 1 << 20, 64) if args.toy else ("cuda", GIB, 8192)))
    torch.accelerator.empty_cache()
    speeds = {"device": machine.device_bandwidth, "link": machine.link, "RAM": machine.ram_bandwidth}
    speeds = ", ".join(f"{name} {speed / 1e9:.1f} GB/s" for name, speed in speeds.items())
    print(f"Measured: {machine.flops / 1e12:.3g} TFLOP/s in bf16, {speeds}, {machine.cores} cores", flush=True)

    rows, runs = [], {}
    workloads = {"toy": TOY} if args.toy else {name: WORKLOADS[name] for name in args.workloads}
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as scratch:
        for (name, workload), system in product(workloads.items(), args.systems):
            job = job_of(system, workload)
            row = {"workload": name, "system": system} | row_of(job, Path(scratch), deadline - time.monotonic())
            print(row, file=sys.stderr, flush=True)
            if args.modelled and job.system in MODELLED and "note" not in row:
                runs[len(rows)] = as_run(job, machine)
            rows.append(row)
    for index, seconds in zip(runs, modelled(list(runs.values())), strict=True):
        rows[index]["modelled s/step"] = seconds
    print(tabulate(rows, "keys", "github"))


if __name__ == "__main__":
    main()
