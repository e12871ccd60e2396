"""Profile one training step with its state on disk, and draw the offload:: ranges of the trace."""

import argparse
import tempfile
from pathlib import Path

import lightning as L
import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.data import DataLoader

from lightning_offload import OffloadStrategy

WIDTH, DEPTH, TOKENS, WARM_UP = 1024, 6, 128, 5
# The rows of the picture from the top: the range's name, and its colour.
ROWS = {
    "forward": "tab:blue",
    "backward": "tab:blue",
    "offload::optimizer": "tab:green",
    "offload::disk_stall": "tab:red",
    "offload::disk_fetch": "tab:orange",
    "offload::disk_read": "tab:orange",
    "offload::disk_write": "tab:purple",
    "offload::disk_evict": "tab:gray",
}


class Model(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        blocks = (
            nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)) for _ in range(DEPTH)
        )
        self.blocks = nn.Sequential(*blocks)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        with record_function("forward"):
            return nn.functional.mse_loss(self.blocks(batch), batch)

    def backward(self, loss: torch.Tensor) -> None:
        with record_function("backward"):
            loss.backward()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def draw(events: list, output: Path) -> None:
    zero, end = sorted(event.time_range.start for event in events if event.name == "forward")[WARM_UP:]
    ranges = [(event.name, event.time_range) for event in events if zero <= event.time_range.start < end]
    figure, axes = plt.subplots(figsize=(10, 3), layout="constrained")
    for row, (name, colour) in enumerate(ROWS.items()):
        bars = [((span.start - zero) / 1e3, span.elapsed_us() / 1e3) for each, span in ranges if each == name]
        axes.broken_barh(bars, (row - 0.35, 0.7), color=colour, linewidth=0.2)
    axes.axhline(3.5, color="black", linewidth=0.5)
    axes.set_yticks(range(len(ROWS)), ROWS)
    axes.set(
        xlabel="milliseconds", xlim=(0, None), title="One step. Above the line: training thread. Below: I/O threads."
    )
    axes.invert_yaxis()
    figure.savefig(output, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="timeline.png")
    args = parser.parse_args()

    all_threads = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        strategy = OffloadStrategy(device_map={"": "disk"}, offload_folder=folder)
        trainer = L.Trainer(accelerator="cpu", strategy=strategy, max_epochs=1, barebones=True)
        with profile(activities=[ProfilerActivity.CPU], experimental_config=all_threads) as trace:
            trainer.fit(Model(), DataLoader(torch.randn(WARM_UP + 2, TOKENS, WIDTH)))
    draw(trace.events(), args.output)
