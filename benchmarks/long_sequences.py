"""Long sequences in little memory: `python -m benchmarks.long_sequences [cpu] [sim]`.

On the CPU, SmolLM2-135M is fine-tuned at a long length, and beside the stock Trainer at a short one. On the simulator,
a decoder of Llama-8B's proportions trains on one long sequence. It fails if a budget is passed or the losses differ.
"""

import argparse
import logging
import multiprocessing
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import lightning as L
from tabulate import tabulate

from benchmarks.modelled.cases import GIB, LLAMA_8B, MACHINES, Case
from benchmarks.modelled.runs import Run, model
from benchmarks.simulated import TOLERANCES, Losses, faults
from examples.language import MODEL, SHORT_RUN, LanguageModel, Text
from lightning_offload import OffloadStrategy
from lightning_offload.planning.sizes import format_size, parse_size
from lightning_offload.storage.gauge import peak_of_process

DECODER = Case(LLAMA_8B, tokens=16384, device_budget=12 * GIB)


class FineTune(NamedTuple):
    losses: dict[str, float]
    peak: int  # The kernel's high-water mark of the resident set.
    seconds: float
    chunked: int  # The batches whose logits ran in chunks.


def _fine_tune(name: str, length: int, steps: int, budget: int | None) -> FineTune:
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    L.seed_everything(0, verbose=False)
    losses, data = Losses(), Text(name, length=length, batch_size=1)
    # Not in the system's temporary folder, which may lie in RAM.
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        strategy = OffloadStrategy(max_memory={"cpu": budget}, offload_folder=folder) if budget else "auto"
        flags = SHORT_RUN | {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
        trainer = L.Trainer(strategy=strategy, callbacks=[losses], max_steps=steps, gradient_clip_val=1.0, **flags)
        start = time.perf_counter()
        trainer.fit(LanguageModel(name), data)
        seconds = time.perf_counter() - start
    chunked = strategy.engine.meter.shortcuts["chunked_logits"] if budget else 0
    return FineTune(losses.values, peak_of_process(), seconds, chunked)


def on_cpu(args: argparse.Namespace) -> list[str]:
    runs, rows, budget = [], [], args.max_memory
    for length, limit in ((args.short, None), (args.short, budget), (args.length, budget)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # Each has its own peak.
            runs.append(run := process.submit(_fine_tune, args.model, length, args.steps, limit).result())
        name, losses = (
            f"in {format_size(limit)}" if limit else "stock Trainer",
            map("{:.4f}".format, run.losses.values()),
        )
        rows.append((name, length, format_size(run.peak), f"{run.seconds:.0f}", run.chunked, " ".join(losses)))
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)  # The whole table takes minutes.
    precision, (stock, short, long) = SHORT_RUN["precision"], runs
    titles = (f"{args.model}, {precision}", "tokens", "peak", "fit, s", "chunked batches", "losses")
    print(tabulate(rows, titles, "github", disable_numparse=True), flush=True)
    return faults(stock.losses, short.losses, TOLERANCES[precision], max(short.peak, long.peak), budget)


def on_sim() -> list[str]:
    outcome = model(Run("ours", MACHINES["4090"], DECODER))
    row = {
        "Llama 8B on a modelled 4090": f"in {format_size(DECODER.device_budget)}",
        "tokens": DECODER.tokens,
        "peak reserved": format_size(outcome.peak_reserved),
        "peak RAM": format_size(outcome.peak_ram),
        "modelled s/step": outcome.step and round(outcome.step, 1),
    }
    print(tabulate([row], "keys", "github"), flush=True)
    return [outcome.note] if outcome.note else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["cpu", "sim"], help="cpu, sim or both")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--max-memory", type=parse_size, default="2GiB", help="of RAM")
    parser.add_argument("--length", type=int, default=8192, help="tokens in the long sequence")
    parser.add_argument("--short", type=int, default=1024, help="tokens in one that the stock Trainer can run")
    parser.add_argument("--steps", type=int, default=4, help="optimizer steps")
    args = parser.parse_args()
    if unknown := set(args.parts) - {"cpu", "sim"}:
        parser.error(f"there is no part {', '.join(sorted(unknown))}: choose cpu or sim")
    found = (on_cpu(args) if "cpu" in args.parts else []) + (on_sim() if "sim" in args.parts else [])
    if found:
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
