"""What several ranks on one machine hold, write and take: `python -m benchmarks.ranks [bytes] [speed]`. Linux only."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import psutil
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from tabulate import tabulate

from benchmarks.job import Job, Result
from benchmarks.measure import cached_bytes, open_files
from benchmarks.peers import infinity
from benchmarks.suites import GIB, Table

_IN_RAM = "/memfd:lightning-offload"


@dataclass
class Totals:
    """Of all ranks together. Pages that they share count once."""

    step: float
    written: float  # In a step.
    in_files: float  # In offload files and shared RAM, at most, after the warm-up.
    peak_memory: int  # With the page cache of the offload files.
    libraries: int


def _start(job: Job, folder: Path, rank: int, port: int) -> subprocess.Popen:
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": job.ranks, "LOCAL_SIZE": job.ranks}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"OMP_NUM_THREADS": max(1, len(os.sched_getaffinity(0)) // job.ranks)}
    variables |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}  # DeepSpeed needs ninja.
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-m", "benchmarks.worker", json.dumps(asdict(job)), str(folder)]
    with open(folder / f"log-{rank}", "w") as log:
        return subprocess.Popen(command, cwd=Path(__file__).parent.parent, stdout=log, stderr=log, env=environment)


def _look(processes: list[subprocess.Popen], folder: Path) -> tuple[int, int]:
    """Return the bytes in the ranks' files, or 0 outside the steady steps, and their RAM but for libraries."""
    found = (path for each in processes for path in open_files(each.pid, (str(folder / "offload"), _IN_RAM)))
    files = {(status.st_dev, status.st_ino): (path, status) for path in found if (status := os.stat(path))}
    private = sum((memory := psutil.Process(each.pid).memory_info()).rss - memory.shared for each in processes)
    in_files = sum(512 * status.st_blocks for _, status in files.values())
    return in_files * (folder / "steady").exists(), private + sum(cached_bytes(path) for path, _ in files.values())


def measure(job: Job, scratch: Path) -> Totals:
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder, port, looks = Path(name), find_free_network_port(), []
        processes = [_start(job, folder, rank, port) for rank in range(job.ranks)]
        try:
            while all(each.poll() is None for each in processes):
                with suppress(OSError, psutil.Error):
                    looks.append(_look(processes, folder))
                time.sleep(0.1)
            if any(each.poll() for each in processes) or any(each.wait() for each in processes):
                raise SystemExit("\n".join(path.read_text()[-3000:] for path in folder.glob("log-*")))
        finally:
            for each in processes:
                each.kill()
                each.wait()
        results = [Result(**json.loads(path.read_text())) for path in folder.glob("result*.json")]
    return Totals(
        step=max(each.step for each in results),
        written=sum(each.written for each in results),
        in_files=max(size for size, _ in looks),
        peak_memory=max(size for _, size in looks) + results[0].libraries,
        libraries=results[0].libraries,
    )


def held_and_written(scratch: Path, model: str) -> Table:
    """With all on disk, and with RAM too. On one rank RAM isn't a file, but the state is as large as on disk."""
    base = Job("strategy", model, tokens=32, checkpointing=False, warm_up=2, steps=2)
    homes = {"disk": {"": "disk"}, "RAM and disk": {"": "disk", "model.model.layers": "cpu"}}
    table, one = [], None
    for name, ranks in (("disk", 1), ("disk", 2), ("disk", 4), ("RAM and disk", 2), ("RAM and disk", 4)):
        totals = measure(replace(base, ranks=ranks, options={"device_map": homes[name]}), scratch)
        one = one or totals
        row = {"state in": name, "ranks": ranks, "held, GB": round(totals.in_files / 1e9, 2)}
        row |= {
            "held ÷ one rank": round(totals.in_files / one.in_files, 2),
            "written, GB": round(totals.written / 1e9, 2),
        }
        table.append(row | ({"written ÷ one rank": round(totals.written / one.written, 2)} if name == "disk" else {}))
        print(table[-1], file=sys.stderr, flush=True)
    return table


def speed(scratch: Path, model: str) -> Table:
    """Two ranks of ZeRO-Infinity, and then two of ours, each in half of the memory that those took together."""
    job = Job("deepspeed", model, ranks=2, warm_up=2, steps=3)
    best = measure(replace(job, options=infinity("cpu")), scratch)
    # Each rank's budget counts the libraries, which they share.
    budget = (best.peak_memory + best.libraries) // 2
    ours = replace(job, system="strategy", warm_up=4, budget=budget, checkpointing=False)
    runs = {"ZeRO-Infinity": best, "OffloadStrategy": measure(ours, scratch)}
    return [
        {
            "run": name,
            "s/step": round(each.step, 2),
            "peak of both, GiB": round(each.peak_memory / GIB, 2),
            "written, GB": round(each.written / 1e9, 1),
            "speed": f"{best.step / each.step:.2f}×",
        }
        for name, each in runs.items()
    ]


def main() -> None:
    suites = {"bytes": (held_and_written, "decoder"), "speed": (speed, "W")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=suites)
    parser.add_argument("--folder", type=Path, default=".", help="on the disk to measure")
    parser.add_argument("--model", help="in place of each suite's own")
    args = parser.parse_args()
    for suite, model in map(suites.get, args.suites):
        print(tabulate(suite(args.folder.absolute(), args.model or model), "keys", "github"), flush=True)


if __name__ == "__main__":
    main()
