"""Modelled step times of two ranks on one machine, each with a device: `python -m benchmarks.modelled.pair`.

Both run the real engine under a clock of their own, with half of the cores and of the RAM's and the disk's speed. They
get the same batches, so an all-reduce needs no data from the other. It is charged as a ring of two through the host:
the whole tensor goes down the link and up again. The other rank's nth update is taken to end with this one's nth.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from tabulate import tabulate
from torch import Tensor

from benchmarks.modelled import runs
from benchmarks.modelled.cases import CASES, MACHINES
from benchmarks.modelled.systems import SYSTEMS, ours
from lightning_offload.distributed.board import Board
from lightning_offload.engine import Engine
from lightning_offload.integrations.common.processes import Processes
from lightning_offload.optim.pipeline import Pipeline
from lightning_offload.storage import system
from tests.sim.turns import untimed

_PIECES = 4  # Of a tensor, so that one goes up while the next comes down.


@cache
def _streams() -> list[torch.Stream]:
    return [torch.Stream("sim:0") for _ in range(2)]


@cache
def _on_host(numel: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(numel, dtype=dtype, pin_memory=True)


def _all_reduce(real: Callable, tensor: Tensor, *args: Any, async_op: bool = False, **kwargs: Any) -> Any:
    if tensor.is_cpu:
        with untimed():
            return real(tensor, *args, async_op=async_op, **kwargs)
    if not async_op:  # A few flags.
        return None
    (down, up), host = _streams(), _on_host(tensor.numel(), tensor.dtype)
    down.wait_stream(torch.accelerator.current_stream())
    down.wait_stream(up)
    for piece, buffer in zip(tensor.chunk(_PIECES), host.chunk(_PIECES), strict=True):
        with down:
            buffer.copy_(piece, non_blocking=True)
        up.wait_stream(down)
        with up:
            piece.copy_(buffer, non_blocking=True).mul_(2)
    done = up.record_event()
    return SimpleNamespace(wait=lambda: torch.accelerator.current_stream().wait_event(done))


def _as_rank(rank: int, store: str, *args: Any) -> Any:
    """Run in a process of its own, which keeps these replacements."""
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    device, broadcast, usage = torch.device("sim", 0), dist.broadcast, system.memory_usage
    replicate, poll, run, wait = Engine.replicate, Board._poll, Pipeline.run, Pipeline._wait_for_owner
    mirrors = {}

    def run_with_mirrors(pipeline, updates):
        own, others = ([each for each in updates if getattr(each, name)] for name in ("report", "wait_for_owner"))
        mirrors.clear()
        mirrors.update({update: own[min(number, len(own) - 1)] for number, update in enumerate(others) if own})
        run(pipeline, updates)

    def wait_with_mirror(pipeline, update):
        if update in mirrors:
            pipeline.finish(mirrors[update])
        wait(pipeline, update)

    def poll_untimed(board, outcome):
        with untimed():
            return poll(board, outcome)

    Processes.replicas = property(lambda strategy: [[device]] * 2)
    Engine.replicate = lambda engine, model, _, timeout: replicate(engine, model, device, timeout)
    Board._poll, Pipeline.run, Pipeline._wait_for_owner = poll_untimed, run_with_mirrors, wait_with_mirror
    dist.all_reduce = partial(_all_reduce, dist.all_reduce)
    dist.broadcast = lambda tensor, *rest, **options: broadcast(tensor, *rest, **options) if tensor.is_cpu else None
    system.memory_usage = lambda *_: usage()
    return ours(*args)


def model_pair(run: runs.Run) -> runs.Outcome:
    """Return the outcome of the slower rank."""
    half = replace(run.machine, ram_bandwidth=run.machine.ram_bandwidth / 2, disk=run.machine.disk / 2)
    with tempfile.TemporaryDirectory() as folder:
        SYSTEMS.update({f"rank {rank}": partial(_as_rank, rank, f"{folder}/store") for rank in range(2)})
        started = [runs.start(replace(run, system=f"rank {rank}", machine=half)) for rank in range(2)]
        outcomes = [finish() for finish in started]
    return max(outcomes, key=lambda each: each.step or float("inf"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machine", nargs="+", choices=MACHINES, default=list(MACHINES))
    parser.add_argument("--case", nargs="+", choices=CASES, default=["8B 2k", "8B 16k"])
    args, rows = parser.parse_args(), []
    for machine in args.machine:
        for case in args.case:
            each = model_pair(runs.Run("ours", MACHINES[machine], CASES[case]))
            rows.append({"machine": f"2 × {machine}", "case, on each": case, "step_s": each.step, "note": each.note})
    print(tabulate(rows, "keys", "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
