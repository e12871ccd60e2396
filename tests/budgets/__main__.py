"""Seeded runs of varying lengths under tight budgets: `python -m tests.budgets --on cpu --seeds 0 200`."""

import argparse
import sys
from collections import Counter

import torch

from lightning_offload.planning.sizes import format_size
from tests.budgets import campaign


def describe(each):
    named = f", names {format_size(each.named)} after {each.batches} batches" if each.named else ""
    return f"{format_size(each.peak)} of {format_size(each.budget)}{named}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--on", choices=["cpu", "sim"], default="cpu")
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 200], metavar=("FIRST", "STOP"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    campaign.prepare(args.on)
    verdicts, offloaded = Counter(), 0
    for seed in range(*args.seeds):
        verdict, tries = campaign.judge(seed, args.on)
        verdicts[verdict] += 1
        offloaded += tries[-1].offloaded
        print(f"{seed}: {verdict}: {'; '.join(map(describe, tries))}", flush=True)
    print(*(f"{count} {verdict}" for verdict, count in verdicts.items()), f"{offloaded} offloaded", sep="\n")
    sys.exit(bool(verdicts.keys() - campaign.GOOD))


main()
