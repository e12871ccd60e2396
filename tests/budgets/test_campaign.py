"""A few of the seeded runs, each in a process that no other test has left memory or a backward pass in."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("on", "stop"), [("cpu", 4), ("sim", 12)])
def test_each_run_fits_or_names_a_budget_that_works(on, stop):
    command = [sys.executable, "-m", "tests.budgets", "--on", on, "--seeds", "0", str(stop)]
    # The simulator can't stand beside CUDA.
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    # On the CPU, which verdict a run near its budget gets depends on the heap.
    assert ": fits" in done.stdout and (on == "cpu" or ": names a budget that works" in done.stdout)
    assert "\n0 offloaded" not in done.stdout
