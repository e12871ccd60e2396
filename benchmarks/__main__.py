"""Run benchmarks on the CPU and print their tables: `python -m benchmarks [SUITE ...]`."""

import argparse
import tempfile
from pathlib import Path

from tabulate import tabulate

from benchmarks.suites import Suites, Table

SUITES = ("peers", "targets", "predict", "large", "width", "budgets")


def plot(table: Table, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(6.5, 3.8))
    for prefix, label, colour in (
        ("strategy", "OffloadStrategy", "tab:blue"),
        ("ZeRO", "DeepSpeed ZeRO-Infinity", "tab:red"),
        ("stock", "stock Trainer in RAM", "tab:gray"),
    ):
        for suffix, marker in ((", checkpointing", "o"), (", no checkpointing", "^")):
            rows = [row for row in table if row["run"].startswith(prefix) and row["run"].endswith(suffix)]
            memory, speed = [row["peak, GiB"] for row in rows], [512 / row["s/step"] for row in rows]
            axes.scatter(memory, speed, color=colour, marker=marker, label=label + suffix)
    axes.set(xlabel="peak memory, GiB", ylabel="tokens a second", title="Workload W", xlim=0, ylim=0)
    axes.legend(fontsize="x-small", loc="lower right")
    figure.tight_layout()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=["peers"], help=f"any of {', '.join(SUITES)}; by default peers")
    parser.add_argument("--folder", type=Path, default=".", help="on the disk to measure")
    parser.add_argument("--plot", type=Path, help="where to draw speed against memory for the peers suite")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(sorted(unknown))}")
    for name in args.suites:
        with tempfile.TemporaryDirectory(dir=args.folder.absolute()) as scratch:
            suites = Suites(Path(scratch))
            read, write = suites.speeds
            table = getattr(suites, name)()
        print(f"\n{name}: the disk reads {read / 1e9:.1f} GB/s and writes {write / 1e9:.1f} GB/s\n")
        print(tabulate(table, "keys", "github"), flush=True)
        if name == "peers" and args.plot:
            plot(table, args.plot)


main()
