"""A 3B decoder on one GPU, beside its peers: `python -m benchmarks.gpu`. It needs no network."""

import argparse
import tempfile
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks.job import Job
from benchmarks.measure import measure
from benchmarks.peers import zero_offload

GIB = 1 << 30


def link_speeds(device: str, nbytes: int) -> list[float]:
    """Return the bytes a second from pinned memory to the device, and back."""
    host = torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)
    there = host.to(device)
    speeds = []
    for target, source in ((there, host), (host, there)):
        start = time.perf_counter()
        for _ in range(5):
            target.copy_(source, non_blocking=True)
        torch.accelerator.synchronize()
        speeds.append(5 * nbytes / (time.perf_counter() - start))
    return speeds


def why_missing(job: Job) -> str | None:
    if job.system in ("fsdp", "deepspeed") and job.device != "cuda":
        return "missing: it needs a real GPU"
    if job.system == "deepspeed" and find_spec("deepspeed") is None:
        return "missing: DeepSpeed is not installed"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--toy", action="store_true", help="a tiny model on the simulated accelerator, to try the script"
    )
    parser.add_argument("--seconds", type=float, default=460, help="rows that would end later are reported as not run")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    if args.toy:
        from tests import sim

        sim.install()
        base, batches = Job("strategy", "toy", device="sim", device_budget=3 << 20, tokens=16, steps=1), (1, 2)
    elif torch.cuda.is_available():
        base, batches = Job("strategy", "3B", device="cuda", device_budget=12 * GIB, tokens=2048, steps=3), (8, 1)
    else:
        parser.error("there is no GPU. Pass --toy to try the script on the simulated accelerator")
    up, down = link_speeds(base.device, 1 << 20 if args.toy else GIB // 4)
    print(f"Link: {up / 1e9:.1f} GB/s to the device, {down / 1e9:.1f} GB/s back", flush=True)

    peer = replace(base, device_budget=None, warm_up=2)
    systems = {
        "OffloadStrategy": base,
        "resident": replace(peer, system="stock"),
        "FSDP2 CPUOffloadPolicy": replace(peer, system="fsdp"),
        "ZeRO-Offload": replace(peer, system="deepspeed", options=zero_offload()),
        "Reflow": replace(peer, system="deepspeed", options=zero_offload(reflow=True)),
    }
    rows = []
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as scratch:
        for name, job in ((name, replace(job, batch=batch)) for name, job in systems.items() for batch in batches):
            tokens, left = job.batch * job.tokens, deadline - time.monotonic()
            problem = why_missing(job) or ("not run: out of time" if left < 10 else None)
            result = None if problem else measure(job, Path(scratch), left, page_cache=False)
            rows.append({"system": name, "tokens a step": tokens})
            if result is None or result.error:
                rows[-1]["note"] = problem or result.error
                continue
            rows[-1] |= {
                "tokens/s": round(tokens / result.step),
                # The model's own 6 operations a parameter and token. Recomputation earns nothing.
                "TFLOP/s": float(f"{6 * result.parameters * tokens / result.step / 1e12:.3g}"),
                "device, GiB": float(f"{result.peak_device / GIB:.3g}"),
                "host, GiB": round(result.peak_rss / GIB, 1),
            }
    print(tabulate(rows, "keys", "github"))


if __name__ == "__main__":
    main()
