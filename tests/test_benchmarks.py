import subprocess
import sys
from pathlib import Path

import pytest

from tests import parity


@pytest.mark.skipif(parity.ON_CUDA, reason="the simulator can't stand beside CUDA")
def test_the_gpu_benchmark_runs_at_toy_size():
    command = [sys.executable, "-m", "benchmarks.gpu", "--toy"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines() if line.startswith("| ")
    ]
    rows = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    peaks = {row["system"]: float(row["device, GiB"]) for row in rows if not row["note"]}
    assert peaks["OffloadStrategy"] * 2**30 <= 3 << 20 < peaks["resident"] * 2**30, done.stderr
    assert {row["system"] for row in rows if "missing" in row["note"]} == {
        "FSDP2 CPUOffloadPolicy",
        "ZeRO-Offload",
        "Reflow",
    }
