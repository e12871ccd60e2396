"""The README's fine-tune on the simulated accelerator, beside the stock Trainer: `python -m benchmarks.simulated`.

It fails unless the losses agree and the bytes that CUDA's allocator would reserve stay under the budget.
"""

import argparse
import gc
import logging
import math
import os
import sys
import tempfile
import warnings
from pathlib import Path

import lightning as L
from tabulate import tabulate

from examples.language import MODEL, SHORT_RUN, LanguageModel, Text
from lightning_offload import OffloadStrategy
from lightning_offload.planning.sizes import format_size
from tests import sim

# Relative. In bf16 a difference in the last bit of a weight can round it the other way.
TOLERANCES = {"32-true": 1e-4, "bf16-mixed": 3e-3}


class Losses(L.Callback):
    def __init__(self) -> None:
        self.values: dict[str, float] = {}

    def on_train_batch_end(self, trainer, module, outputs, batch, index) -> None:
        self.values[f"step {trainer.global_step}"] = outputs["loss"].item()

    def on_validation_end(self, trainer, module) -> None:
        self.values[f"validation after {trainer.global_step} steps"] = trainer.callback_metrics["val_loss"].item()


def fine_tune(args: argparse.Namespace, data: Text, **strategy: OffloadStrategy) -> tuple[dict[str, float], int]:
    """Return the losses, and the peak of the reserved bytes."""
    gc.collect()
    sim.reset()
    sim.use_caching_allocator(expandable=args.expandable)
    L.seed_everything(0, verbose=False)
    losses, model = Losses(), LanguageModel(args.model)
    flags = SHORT_RUN | {"precision": None, "limit_val_batches": 2} | sim.stock(args.precision) | strategy
    trainer = L.Trainer(
        **flags,
        callbacks=[losses],
        max_steps=args.steps,
        gradient_clip_val=1.0,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.validate(model, data, verbose=False)
    trainer.fit(model, data)
    trainer.validate(model, data, verbose=False)
    return losses.values, sim.peak_reserved(0)


def faults(stock: dict[str, float], ours: dict[str, float], tolerance: float, reserved: int, budget: int) -> list[str]:
    differing = [when for when in stock if not math.isclose(ours.get(when, math.nan), stock[when], rel_tol=tolerance)]
    found = [f"The loss of {when} differs from the stock Trainer's." for when in differing]
    return found + [f"{reserved - budget} bytes too many were reserved."] * (reserved > budget)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--max-memory", default="1.5GiB", help="the device's budget")
    parser.add_argument("--steps", type=int, default=6, help="optimizer steps")
    parser.add_argument("--length", type=int, default=256, help="tokens in a sequence")
    parser.add_argument("--precision", choices=TOLERANCES, default=SHORT_RUN["precision"], help="of both runs")
    parser.add_argument("--expandable", action="store_true", help="as with expandable_segments:True")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    # transformers would look for the Hub's kernels for the device, and refuses a device that it doesn't know.
    os.environ["USE_HUB_KERNELS"] = "NO"

    data = Text(args.model, length=args.length)
    stock, stock_reserved = fine_tune(args, data)
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        strategy = OffloadStrategy(max_memory={0: args.max_memory}, offload_folder=folder)
        ours, reserved = fine_tune(args, data, strategy=strategy)
    budget = strategy.plan.budgets[0]

    rows = [(f"loss, {when}", f"{loss:.5f}", f"{ours.get(when, math.nan):.5f}") for when, loss in stock.items()]
    rows.append(("peak reserved", format_size(stock_reserved), f"{format_size(reserved)} of {format_size(budget)}"))
    print(tabulate(rows, [args.precision, "stock Trainer", "OffloadStrategy"], "github", disable_numparse=True))
    if found := faults(stock, ours, TOLERANCES[args.precision], reserved, budget):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
