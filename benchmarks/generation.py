"""`generate` in a validation step, beside the stock Trainer: `python -m benchmarks.generation [--modelled]`."""

import argparse
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from tabulate import tabulate
from torch.utils.data import DataLoader

from benchmarks import workloads
from benchmarks.job import Job, cpu_precision
from benchmarks.measure import measure

GIB = 1 << 30
NEW_TOKENS = 48
BUDGETS = (3, 2)
MODELLED = ("8B 2k", "3B 8x2k accumulated", "LoRA 8B 2k in 10 GiB")


def measured(folder: Path, toy: bool) -> list[dict[str, object]]:
    stock = Job("stock", precision=cpu_precision(), checkpointing=False, new_tokens=NEW_TOKENS, warm_up=0, steps=1)
    if toy:
        stock = replace(stock, model="toy", tokens=16, new_tokens=4, options={"device_map": {"": "disk"}})
    ours = replace(stock, system="strategy", warm_up=2)
    jobs = {"stock Trainer": stock} | {f"in {size} GiB": replace(ours, budget=size * GIB) for size in BUDGETS}
    with tempfile.TemporaryDirectory(dir=folder.absolute()) as scratch:
        results = {name: measure(job, Path(scratch)) for name, job in jobs.items()}
    seconds = {name: result.phases.get("generate", float("nan")) for name, result in results.items()}
    return [
        {
            "run": name,
            "ms a token": result.error or f"{1000 * seconds[name] / stock.new_tokens:.0f}",
            "÷ stock": f"{seconds[name] / seconds['stock Trainer']:.2f}",
            "peak, GiB": f"{result.peak_memory / GIB:.2f}",
        }
        for name, result in results.items()
    ]


def _generate(system: str, case, warm_up: int, steps: int, mark) -> None:
    """A system for `benchmarks.modelled`, whose one step is the generation."""
    from benchmarks.modelled.systems import build
    from benchmarks.worker import make_trainer

    class Module(workloads.Module):
        def validation_step(self, batch, index):
            for _ in range(case.accumulate):  # A step has a mark for each of its batches.
                mark("forward")
            super().validation_step(batch, index)
            mark("forward")

    job = Job(system, "", None, "sim", case.device_budget, accumulate=case.accumulate, new_tokens=NEW_TOKENS)
    tokens = torch.randint(case.model.vocabulary, (warm_up * case.accumulate, case.sequences, case.tokens))
    data = [(batch, batch) for batch in tokens]
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        trainer = make_trainer(job, Path(folder), [], max_epochs=1, num_sanity_val_steps=0)
        loaders = (DataLoader(each, batch_size=None) for each in (data, data[:1]))
        trainer.fit(Module(job, partial(build, case)), *loaders)


def modelled(machine_name: str) -> list[dict[str, object]]:
    from benchmarks.modelled import runs
    from benchmarks.modelled.cases import CASES, MACHINES

    machine, rows = MACHINES[machine_name], []
    systems = {"ours": partial(_generate, "strategy"), "resident": partial(_generate, "stock")}
    for name in MODELLED:
        case, unlimited = CASES[name], replace(machine, device_memory=1024 * GIB)
        with mock.patch.dict(runs.SYSTEMS, systems):
            ours = runs.model(runs.Run("ours", machine, case, warm_up=3))
            stock = runs.model(runs.Run("resident", unlimited, replace(case, device_budget=None), warm_up=1))
        row = {"training": name, "note": ours.note or stock.note}
        if ours.step and stock.step:
            row |= {
                "modelled ms a token": f"{1000 * ours.step / NEW_TOKENS:.0f}",
                "all resident": f"{1000 * stock.step / NEW_TOKENS:.0f}",
                "GB up a token": f"{ours.busy['up'] * machine.link / NEW_TOKENS / 1e9:.1f}",
                "device, GiB": f"{ours.peak_reserved / GIB:.1f}",
            }
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=".", help="on the disk to measure")
    parser.add_argument("--toy", action="store_true", help="a tiny model in W's place, to check that it all runs")
    parser.add_argument("--modelled", action="store_true", help="on the simulator's clock, instead of the CPU")
    parser.add_argument("--machine", default="4090", choices=["4090", "H100"])
    args = parser.parse_args()
    rows = modelled(args.machine) if args.modelled else measured(args.folder, args.toy)
    print(tabulate(rows, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
