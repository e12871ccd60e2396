"""Each run either finishes under its budget, or names one under which it then does. Each try is a process."""

import copy
import gc
import logging
import multiprocessing
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import lightning as L
import psutil
import torch

from lightning_offload import BudgetError
from lightning_offload.planning import tuning
from lightning_offload.storage.gauge import peak_of_process
from tests import sim
from tests.budgets.scenario import Language, draw
from tests.parity import Placement, engine_of

# On the simulator the model is this much narrower, and each byte counts as the second many, to stand for gigabytes.
_SHRINK, _SCALE = 4, 512
# About what the first step adds to the process whatever the model.
_FLOOR = tuning.WARM_UP


class Try(NamedTuple):
    budget: int
    peak: int  # By the kernel's or the simulator's own count.
    named: int | None
    batches: int  # That ran.
    offloaded: bool


class Averaging(L.Callback):
    """The usual hand-written average, which makes its copy when the run is under way."""

    average = None

    def on_train_batch_end(self, trainer, module, *_):
        if self.average is None and trainer.global_step > 1:
            self.average = copy.deepcopy(module.blocks)
        for mean, param in zip(self.average.parameters() if self.average else (), module.blocks.parameters()):  # noqa: B905
            mean.data.copy_(0.9 * mean.data + 0.1 * param.detach().to(mean.device))


class LastWord(L.Callback):
    """After the last batch there is only a warning, which has the same budget."""

    error = None

    def on_train_end(self, trainer, module):
        self.error = engine_of(trainer).overrun()


def _try(scenario, on, budget):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if on == "sim":
        sim.reset()
        sim.use_caching_allocator(_SCALE)
        for name in ("SMALL", "TINY", "DEVICE_MARGIN", "DEVICE_LOGITS"):
            setattr(tuning, name, getattr(tuning, name) // _SCALE)
    module, last = Language(scenario), LastWord()
    # Not in the system's temporary folder, which may lie in RAM.
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        options = {"max_memory": {0 if on == "sim" else "cpu": budget}, "offload_folder": folder}
        trainer = Placement(on == "sim", options).offloaded(
            callbacks=[last, *[Averaging()] * scenario.averages], accumulate_grad_batches=scenario.accumulate
        )
        try:
            trainer.fit(module)
        except BudgetError as error:
            last.error = error
    peak, meter = sim.peak_reserved(0) if on == "sim" else peak_of_process(), engine_of(trainer).meter
    named = last.error and last.error.smallest
    return Try(budget, peak, named, module.batches_run, meter.disk_read + meter.to_device > 0)


def _in_a_process(scenario, on, budget):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(_try, (scenario, on, budget))


def prepare(on):
    """Pay for the imports once. The caller must have run no backward on the simulator, since it forks."""
    if on == "sim":
        sim.install()
    torch.optim.AdamW([torch.zeros(1)])
    gc.freeze()


def judge(seed, on):
    """Return the verdict and the tries. A budget is named for the batches so far, so longer ones are left out then."""
    scenario = draw(seed, _SHRINK if on == "sim" else 1)
    floor = 0 if on == "sim" else psutil.Process().memory_info().rss + _FLOOR
    tries = [_in_a_process(scenario, on, floor + int(scenario.share * scenario.wanted))]
    if tries[0].named and not tries[0].batches:  # It is refused at setup, where no batch is known.
        tries.append(_in_a_process(scenario, on, tries[0].named))
    if (last := tries[-1]).named is None:
        return ("fits" if last.peak <= last.budget else "passes its budget, and finishes"), tries
    seen = scenario.shapes[: last.batches]
    shapes = tuple(each for each in scenario.shapes if any(min(map(int.__sub__, old, each)) >= 0 for old in seen))
    tries.append(again := _in_a_process(replace(scenario, shapes=shapes), on, last.named))
    if again.named:
        return "names a budget that fails", tries
    return ("names a budget that works" if again.peak <= again.budget else "names a budget that is passed"), tries


GOOD = ("fits", "names a budget that works")
