"""The differential fuzzer: random modules, optimizers, placements and user code, each against the stock Trainer."""

import argparse
import sys

from tests.fuzz import campaign
from tests.fuzz.drawing import draw, fair


def _one(seed, without, shrinking):
    scenario = fair(draw(seed).without(without))
    print(f"seed {seed}:\n{scenario}", flush=True)
    with campaign.Judge() as judge:
        verdict = judge(scenario)
        if verdict.difference and shrinking:
            scenario, verdict = campaign.shrink(scenario, verdict, judge)
            print(f"shrunk to:\n{scenario}")
    print(verdict.details)
    print("The stock Trainer refused it." if verdict.refusal else verdict.difference or "No difference.")
    print("Paths taken:", ", ".join(verdict.reached) or "none known")
    return bool(verdict.difference)


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--seeds", nargs=2, type=int, metavar=("START", "STOP"), help="run these, STOP excluded")
    which.add_argument("--seed", type=int, help="run one, and print every difference or the traceback")
    parser.add_argument("--shrink", action="store_true", help="drop actions and features while a seed still differs")
    parser.add_argument(
        "--without",
        nargs="+",
        default=[],
        metavar="WORD",
        help="leave out whatever a scenario's description calls by these words, such as rebind, jvp or devices",
    )
    options = parser.parse_args()
    if options.seeds:
        return bool(campaign.run(range(*options.seeds), options.without, options.shrink)[0])
    return _one(options.seed, options.without, options.shrink)


if __name__ == "__main__":
    sys.exit(main())
