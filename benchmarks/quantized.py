"""Modelled steps of LoRA over each quantized base: `python -m benchmarks.quantized`.

The CPU's rows are those of `python -m benchmarks quantized`. bitsandbytes runs its portable kernels on the simulator,
which pass over more memory than its CUDA kernels do.
"""

import argparse
from dataclasses import replace

import torch
from tabulate import tabulate

from benchmarks.modelled.cases import GIB, LLAMA_8B, MACHINES, Case
from benchmarks.modelled.runs import Run, model
from benchmarks.workloads import BASES

CASE = Case(LLAMA_8B, device_budget=10 * GIB, lora_rank=32, checkpointing=True)


def row_for(machine: str, base: str | None) -> dict[str, object]:
    outcome = model(Run("ours", MACHINES[machine], replace(CASE, base=base)))
    if outcome.step is None:
        return {"base": base or "bf16", "note": outcome.note}
    return {
        "base": base or "bf16",
        "modelled s/step": round(outcome.step, 2),
        "bound": max(("device", "up", "python"), key=outcome.busy.__getitem__),
        "bytes up, a parameter": round(outcome.busy["up"] * MACHINES[machine].link / CASE.model.parameters, 2),
        "device, GiB": round(outcome.peak_reserved / GIB, 1),
        "note": outcome.note,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machine", choices=MACHINES, default="4090")
    parser.add_argument("--base", nargs="+", choices=["bf16", *BASES], default=["bf16", *BASES])
    args = parser.parse_args()
    torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its portable kernels.
    rows = [row_for(args.machine, None if base == "bf16" else base) for base in args.base]
    print(f"LoRA on Llama 8B, 2k tokens, 10 GiB of a modelled {args.machine}\n\n{tabulate(rows, 'keys', 'github')}")


if __name__ == "__main__":
    main()
