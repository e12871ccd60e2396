"""Run benchmarks on the CPU and print their tables: `python -m benchmarks [SUITE ...]`."""

import argparse
import tempfile
from pathlib import Path

from tabulate import tabulate

from benchmarks.job import Job, cpu_precision
from benchmarks.suites import Suites, Table
from benchmarks.workloads import DECODERS

SUITES = ("peers", "roomy", "targets", "interfaces", "quantized", "predict", "large", "width", "budgets")


def plot(table: Table, tokens: int, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(6.5, 3.8))
    for prefix, label, colour in (
        ("ours", "OffloadStrategy", "tab:blue"),
        ("ZeRO", "DeepSpeed ZeRO-Infinity", "tab:red"),
        ("stock", "stock Trainer in RAM", "tab:gray"),
    ):
        rows = [row for row in table if row["run"].startswith(prefix)]
        memory, speed = [row["peak, GiB"] for row in rows], [tokens / row["s/step"] for row in rows]
        axes.scatter(memory, speed, color=colour, label=label)
    axes.set(xlabel="peak memory, GiB", ylabel="tokens a second", xlim=0, ylim=0)
    axes.legend(fontsize="x-small", loc="lower right")
    figure.tight_layout()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=["peers"], help=f"any of {', '.join(SUITES)}; by default peers")
    parser.add_argument("--folder", type=Path, default=".", help="on the disk to measure")
    parser.add_argument("--plot", type=Path, help="where to draw speed against memory for the peers suite")
    parser.add_argument("--precision", choices=["bf16-mixed", "32-true"], default=cpu_precision())
    parser.add_argument("--tokens", type=int, default=512, help="in a sequence, where a suite doesn't set its own")
    parser.add_argument("--model", choices=DECODERS, default="W", help="where a suite doesn't set its own")
    parser.add_argument("--rounds", type=int, default=1, help="run each suite this often, and show each row's median")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(sorted(unknown))}")
    for name in args.suites:
        with tempfile.TemporaryDirectory(dir=args.folder.absolute()) as scratch:
            suites = Suites(Path(scratch), Job("strategy", args.model, precision=args.precision, tokens=args.tokens))
            read, write = suites.speeds
            table = [getattr(suites, name)() for _ in range(max(args.rounds, 1))][-1]
        print(f"\n{name} in {args.precision}: the disk reads {read / 1e9:.1f} GB/s and writes {write / 1e9:.1f} GB/s\n")
        print(tabulate(table, "keys", "github"), flush=True)
        if name == "peers" and args.plot:
            plot(table, args.tokens, args.plot)


main()
