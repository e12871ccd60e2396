"""A row for each optimizer that is streamed: `python -m benchmarks.optimizers [--modelled] [NAME ...]`."""

import argparse
import importlib
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from tabulate import tabulate

from benchmarks.job import Job, cpu_precision

GIB = 1 << 30
_DEEPSPEED = "lightning_offload.integrations.deepspeed.algorithms"
CLASSES = {
    "adamw": "torch.optim.AdamW",
    "adafactor": "torch.optim.Adafactor",
    "muon": "torch.optim.Muon",
    "torchao-8bit": "torchao.optim.AdamW8bit",
    "torchao-4bit": "torchao.optim.AdamW4bit",
    "torchao-fp8": "torchao.optim.AdamWFp8",
    "bnb-8bit": "bitsandbytes.optim.AdamW8bit",
    "schedulefree": "schedulefree.AdamWScheduleFree",
    "lion": "lion_pytorch.Lion",
    "deepspeed-lion": f"{_DEEPSPEED}.Lion",
    "deepspeed-lamb": f"{_DEEPSPEED}.Lamb",
    "deepspeed-muon": f"{_DEEPSPEED}.Muon",
}


def build(name: str, params: list[torch.Tensor]) -> torch.optim.Optimizer:
    """`params` are a decoder's, which begin with its embedding and end with its output layer."""
    module, _, kind = CLASSES[name].rpartition(".")
    hidden = [param for param in params[1:-1] if param.ndim == 2]
    others = [param for param in params if not any(param is each for each in hidden)]
    make = getattr(importlib.import_module(module), kind)
    if name == "deepspeed-muon":
        return make([{"params": hidden, "use_muon": True}, {"params": others, "use_muon": False}])
    for param in others if name == "muon" else ():  # torch's takes nothing else.
        param.requires_grad_(False)
    optimizer = make([param for param in params if param.requires_grad], lr=1e-4)
    if name == "schedulefree":
        optimizer.train()
    return optimizer


def measured(name: str, args: argparse.Namespace) -> dict[str, object]:
    from benchmarks.measure import measure

    budget = int(args.budget * GIB)
    job = Job("strategy", args.model, budget, tokens=256, checkpointing=False, optimizer=name, warm_up=3, steps=3)
    job = replace(job, precision=cpu_precision())
    if args.toy:
        job = replace(job, model="toy", tokens=16, precision="32-true", steps=1, options={"device_map": {"": "disk"}})
    with tempfile.TemporaryDirectory(dir=args.folder.absolute()) as scratch:
        result = measure(job, Path(scratch))
    return {
        "s/step": result.error or f"{result.step:.3g}",
        "optimizer, s": f"{result.stalls.get('optimizer', 0):.3g}",
        "peak, GiB": f"{result.peak_memory / GIB:.2f}",
        "read, GB": f"{result.read / 1e9:.2f}",
        "written, GB": f"{result.written / 1e9:.2f}",
    }


def _one_pass(weights: torch.Tensor, grad: torch.Tensor, *moments: torch.Tensor) -> None:
    """Move the bytes that a fused kernel moves. The clock needs no values."""
    weights.add_(grad, alpha=0)
    for moment in moments:
        getattr(moment, "codes", moment).view(torch.uint8).add_(0)


# On a GPU each of these is one kernel. The simulator would run and time the dozens that their portable code launches.
_FUSED = {
    "torchao": ("torchao.optim.adam.single_param_adam", lambda p, grad, step, m, v, *_: _one_pass(p, grad, m, v)),
    "bnb": (
        "bitsandbytes.functional.optimizer_update_8bit_blockwise",
        lambda name, grad, p, m, v, *_, **__: _one_pass(p, grad, m, v),
    ),
}


def modelled(name: str, args: argparse.Namespace) -> dict[str, object]:
    from benchmarks import workloads
    from benchmarks.modelled.cases import CASES, MACHINES
    from benchmarks.modelled.runs import Run, model

    machine, case = MACHINES[args.machine], CASES[args.case]
    importlib.import_module(CLASSES[name].rpartition(".")[0])
    fused = _FUSED.get(name.partition("-")[0])
    with (
        mock.patch(*fused) if fused else nullcontext(),
        mock.patch.object(workloads, "make_optimizer", lambda job, params, fused: build(name, list(params))),
        torch.compiler.set_stance("force_eager"),
    ):
        outcome = model(Run("ours", machine, case))
    speeds = {"up": machine.link, "down": machine.link, "ram": machine.ram_bandwidth, "written": machine.disk}
    moved = {link: outcome.busy.get(link, 0) * speed / case.model.parameters for link, speed in speeds.items()}
    return {
        "modelled s/step": outcome.step and f"{outcome.step:.2f}",
        "device busy, s": f"{outcome.busy.get('device', 0):.2f}",
        **{f"{link}, bytes a parameter": f"{size:.1f}" for link, size in moved.items()},
        "device, GiB": f"{outcome.peak_reserved / GIB:.1f}",
        "note": outcome.note,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CLASSES), help=f"any of {', '.join(CLASSES)}; by default all")
    parser.add_argument("--folder", type=Path, default=".", help="on the disk to measure")
    parser.add_argument("--model", default="decoder", help="on the CPU: one of benchmarks.workloads, such as W")
    parser.add_argument("--budget", type=float, default=1, help="GiB of RAM on the CPU")
    parser.add_argument("--toy", action="store_true", help="a tiny model, to check that it all runs")
    parser.add_argument("--modelled", action="store_true", help="on the simulator's clock, instead of the CPU")
    parser.add_argument("--machine", default="4090", choices=["4090", "H100"])
    parser.add_argument("--case", default="8B 2k", help="the name of a case of benchmarks.modelled")
    args = parser.parse_args()
    if unknown := set(args.names) - set(CLASSES):
        parser.error(f"there is no optimizer {', '.join(sorted(unknown))}")
    rows = []
    for name in args.names:
        rows.append({"optimizer": name, **(modelled if args.modelled else measured)(name, args)})
        print(*rows[-1].values(), sep=" | ", file=sys.stderr, flush=True)
    print(tabulate(rows, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
