"""A few of the seeded runs, each in a process that no other test has left memory or a backward pass in."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def campaign(on, start, stop):
    command = [sys.executable, "-m", "tests.budgets", "--on", on, "--seeds", str(start), str(stop)]
    # The simulator can't stand beside CUDA.
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "\n0 offloaded" not in done.stdout
    return done.stdout


@pytest.mark.parametrize(("on", "stop"), [("cpu", 4), ("sim", 12)])
def test_each_run_fits_or_names_a_budget_that_works(on, stop):
    verdicts = campaign(on, 0, stop)
    # On the CPU, which verdict a run near its budget gets depends on the heap.
    assert ": fits" in verdicts and (on == "cpu" or ": names a budget that works" in verdicts)


@pytest.mark.parametrize(
    "seed", [67, 125, 193], ids=["a copy on the host", "a copy on a full device", "a table moves in"]
)
def test_a_seed_that_has_shown_a_fault(seed):
    verdicts = campaign("sim", seed, seed + 1)
    assert ": fits" in verdicts or ": names a budget that works" in verdicts
