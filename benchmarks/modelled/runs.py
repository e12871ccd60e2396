"""One system's steady step on one machine, each in a process of its own."""

import gc
import logging
import multiprocessing
import sys
import traceback
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise, product

import torch

from benchmarks.modelled.cases import Case
from benchmarks.modelled.scaled import ram_held, scaled
from benchmarks.modelled.systems import SYSTEMS, build
from lightning_offload import BudgetError
from tests import sim

# 8B becomes 8M, whose smallest matrix still fills a few pages.
SHRINK = 32
DOES_NOT_FIT = "does not fit"


@dataclass(frozen=True)
class Run:
    system: str
    machine: sim.Machine
    case: Case
    shrink: int = SHRINK
    warm_up: int = 2
    steps: int = 1
    options: dict = field(default_factory=dict)  # For the system.


@dataclass
class Outcome:
    """Seconds are a step's mean after the warm-up, and bytes are at full scale."""

    step: float | None = None
    busy: dict[str, float] = field(default_factory=dict)  # By resource.
    phases: dict[str, dict[str, float]] = field(default_factory=dict)  # The same for each phase, and its "seconds".
    peak_reserved: int = 0
    peak_ram: int = 0  # Looked at between phases.
    plan: str | None = None
    note: str = ""


def _model(run: Run) -> Outcome:
    case, scale, marks, ram = run.case.shrunk(run.shrink), run.shrink**2, [], [0]
    # Ours is given its budget and has to keep it. The others are given a device of that size.
    memory = run.system != "ours" and run.case.device_budget or run.machine.device_memory

    def mark(phase: str) -> None:
        marks.append((phase, clock.mark(torch.accelerator.current_stream())))
        ram.append(ram_held())
        if run.system != "ours" and case.ram_budget and ram[-1] > case.ram_budget:
            raise MemoryError

    torch.manual_seed(0)
    try:
        with scaled(run.machine, run.shrink, memory) as clock:
            said = SYSTEMS[run.system](case, run.warm_up, run.steps, mark, **run.options)
    except (torch.OutOfMemoryError, BudgetError, MemoryError) as error:
        if run.system == "ours":
            print(error)
        return Outcome(note=DOES_NOT_FIT + " in RAM" * (type(error) is MemoryError))

    first = [index for index, (phase, _) in enumerate(marks) if phase == "forward"][-1 - run.steps * case.accumulate]
    phases: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for (phase, begin), (_, end) in pairwise(marks[first:]):
        spent = {"seconds": end.time - begin.time, **(end.busy - begin.busy)}
        phases[phase].update({name: seconds / run.steps for name, seconds in spent.items()})
    busy = sum(phases.values(), Counter())
    outcome = Outcome(busy.pop("seconds"), busy, dict(phases), sim.peak_reserved(0) * scale, max(ram) * scale)
    outcome = replace(outcome, **said or {})
    if clock.unseen_waits:
        outcome.note = f"too short: the clock missed {clock.unseen_waits} waits"
    elif outcome.peak_reserved > (run.case.device_budget or memory):
        outcome.note = "over the device's budget"
    elif outcome.peak_ram > (run.case.ram_budget or outcome.peak_ram):
        outcome.note = "over the RAM budget"
    return outcome


def _report(run: Run, pipe) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sys.stdout = sys.stderr
    try:
        pipe.send(_model(run))
    except Exception as error:
        traceback.print_exc()
        pipe.send(Outcome(note=f"failed: {type(error).__name__}: {str(error).partition(chr(10))[0]}"))


def model(run: Run) -> Outcome:
    return start(run)()


def start(run: Run) -> Callable[[], Outcome]:
    """Fork, so that imports are paid once and no run inherits another's memory. The caller must run no backward."""
    sim.install()
    build(replace(run.case, model=replace(run.case.model, layers=1), checkpointing=False).shrunk(run.shrink))
    # A full collection would otherwise add the time to scan every imported module to some step.
    gc.freeze()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(run, sender))
    process.start()
    sender.close()

    def finish() -> Outcome:
        try:
            return receiver.recv()
        except EOFError:
            return Outcome(note="failed: its process died")
        finally:
            process.join()

    return finish


def model_peer(run: Run) -> Outcome:
    """Give up what a user would give up until it fits: first the activations, then the sums of the gradients."""
    ways = [{"sum_on_device": True}, {}] if run.system == "fsdp2" and run.case.accumulate > 1 else [{}]
    for options, checkpointing in product(ways, sorted({run.case.checkpointing, True})):
        outcome = model(replace(run, case=replace(run.case, checkpointing=checkpointing), options=options))
        if not outcome.note.startswith(DOES_NOT_FIT):
            return replace(outcome, note=outcome.note or "checkpointing" * checkpointing)
    return outcome
