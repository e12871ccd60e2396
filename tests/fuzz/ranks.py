"""The fuzzer on two ranks that share their state, against DistributedDataParallel: `python -m tests.fuzz.ranks`."""

import argparse
import faulthandler
import gc
import multiprocessing
import os
import random
import sys
import tempfile
import traceback
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import lightning as L
import torch
from lightning.pytorch.plugins import MixedPrecision

from lightning_offload import OffloadStrategy
from lightning_offload.planning import tuning
from tests import parity
from tests.distributed import ranks
from tests.faults import children
from tests.fuzz import actions, campaign, comparing, drawing
from tests.fuzz.comparing import Verdict
from tests.fuzz.scenario import Scenario

SHORTCUTS = ["shared_gradient", "shared_extent", "joint_update", "late_update", "narrow_copy"]
_PATIENCE = 90  # Seconds after which a scenario counts as hung.
_IN_BACKWARD = [*actions.PARAMETER_MOMENTS, "activation_hook", "backward_pre_hook", "backward_hook"]


@dataclass(frozen=True)
class Action(actions.Action):
    rank: int | None = None  # The only one that does it.

    def __str__(self):
        return super().__str__() + ("" if self.rank is None else f" on rank {self.rank}")


@dataclass(frozen=True)
class TwoRanks(Scenario):
    second_home: str | None = None  # Rank 1's `home`, where its plan differs from rank 0's.
    moves: tuple[tuple[int, int, str], ...] = ()  # A rank, a batch, and the home that its next plan has, or "evicts".


class Moves(L.Callback):
    """Changes one rank's plan as its own measurements would."""

    def __init__(self, moves):
        self.moves = moves

    def on_train_batch_start(self, trainer, module, *_):
        controller = trainer.strategy.engine._controller
        if (home := self.moves.get(module.batches)) in ("cpu", "disk"):
            device_map = controller._settings.device_map | {"": home}
            controller._settings, controller._signature = replace(controller._settings, device_map=device_map), None

    def on_before_backward(self, trainer, module, loss):
        if self.moves.get(module.batches) == "evicts" and trainer.strategy.root_device.type == "cpu":
            trainer.strategy.engine._executor.evict(1 << 40)


def draw(seed):
    dice, first = random.Random(-seed), drawing.draw(seed)
    drawn = tuple(Action(**vars(each), rank=dice.choice([None, None, 0, 1])) for each in first.actions)
    return fair(
        replace(
            TwoRanks(**vars(first)),
            actions=drawn,
            devices=min(first.devices, 1, parity.DEVICE_COUNT - 1),
            home=dice.choice(["cpu", "disk"]) if first.home == "budget" else first.home,
            width=min(first.width, 40),
            optimizer=dice.choice([first.optimizer, "adamw"]),
            second_home=dice.choice([None, None, None, "cpu", "disk"]),
            moves=tuple(
                (dice.randrange(2), dice.randrange(first.batches), dice.choice(["cpu", "cpu", "disk", "evicts"]))
                for _ in range(dice.choice([0, 0, 1, 3]))
            ),
        )
    )


def fair(scenario):
    """Take out what DistributedDataParallel refuses, and where docs/distributed.md says that we differ from it."""
    scenario = scenario.without(["callback", "thaws", "freezes", "skips_batch", "retained_graph", "adds_group"])
    # It scrambles the gradient of a weight with new strides.
    scenario = scenario.without(["reentrant", "nested_reentrant", "restride"])
    # DistributedDataParallel runs on the CPU here, which has another generator and other rules for autocast.
    scenario = scenario.without(["dropout", "16-mixed"] if scenario.devices else [])
    recomputes = any(layer.call != "direct" for layer in scenario.layers)

    def sees_reduction(action):
        may_edit_late = action.moment in _IN_BACKWARD and action.verb != "read"
        return action.subject == "grad" and (may_edit_late or (recomputes and action.moment in actions.BLOCK_MOMENTS))

    return drawing.fair(replace(scenario, actions=tuple(each for each in scenario.actions if not sees_reduction(each))))


def _trainer(strategy, where, precision, callbacks, **flags):
    if precision.endswith("-mixed"):
        kind = parity.DEVICE if where == "device" else "cpu"
        scaler = torch.amp.GradScaler(kind) if precision == "16-mixed" else None
        flags["plugins"] = [MixedPrecision(precision, kind, scaler)]
    else:
        flags["precision"] = precision
    return ranks.trainer(
        where, find_unused=True, strategy=strategy, use_distributed_sampler=False, callbacks=list(callbacks), **flags
    )


def _train_offloaded(scenario, rank):
    homes = {f"net.blocks.{place}": layer.home for place, layer in enumerate(scenario.layers) if layer.home is not None}
    device_map = {"": scenario.second_home if rank and scenario.second_home else scenario.home} | homes
    strategy = OffloadStrategy(device_map, devices_per_replica=1, activations=scenario.activations)
    words = (scenario.copies or "").split("_")
    with (
        mock.patch.multiple(tuning, **comparing.LOWERED, REDUCE_BATCH=2048)
        if scenario.thresholds == "lowered"
        else nullcontext(),
        parity.keeping_copies("cached" in words, "summed" in words) if scenario.copies else nullcontext(),
    ):
        moves = Moves({batch: home for mover, batch, home in scenario.moves if mover == rank})
        return comparing.train(scenario, partial(_trainer, strategy, "device" if scenario.devices else "disk"), [moves])


def _judge(scenario, rank):
    scenario = replace(scenario, actions=tuple(each for each in scenario.actions if each.rank in (None, rank)))
    try:
        expected = comparing.train(scenario, partial(_trainer, None, "stock"))[1]
        torch.distributed.barrier()
    except Exception as error:
        return Verdict(refusal=comparing.summary(error), details=traceback.format_exc(), raised=True)
    try:
        trainer, actual = _train_offloaded(scenario, rank)
    except Exception as error:
        return Verdict(f"rank {rank} raised {comparing.summary(error)}", details=traceback.format_exc(), raised=True)
    counts = trainer.strategy.engine.meter.shortcuts
    found = [f"rank {rank}: {each}" for each in comparing.differences(actual, expected, scenario.precision)]
    reached = tuple(name for name in SHORTCUTS if counts[name])
    return Verdict(found[0] if found else None, details="\n".join(found), reached=reached)


def _serve(rank, connection, folder):
    os.chdir(folder)
    children.send_output_to(f"{rank}.log")
    faulthandler.enable()
    gc.freeze()
    while True:
        scenario = connection.recv()
        faulthandler.dump_traceback_later(_PATIENCE, exit=True)
        verdict = _judge(scenario, rank)
        faulthandler.cancel_dump_traceback_later()
        connection.send(verdict)


class Judge(ExitStack):
    """Keeps two ranks alive over many scenarios, and starts fresh ones after an error has put them out of step."""

    _connections = ()

    def __call__(self, scenario):
        if not self._connections:
            self._start()
        for connection in self._connections:
            connection.send(scenario)
        verdicts, waiting = [], list(self._connections)
        while waiting:
            waiting.remove(connection := wait(waiting)[0])
            try:
                verdicts.append(connection.recv())
            except (EOFError, ConnectionError):
                logs = "\n".join(path.read_text() for path in Path(self._folder).glob("*.log"))
                verdicts.append(Verdict("crashed or hung", details=logs, raised=True))
            if verdicts[-1].raised:
                self.close()
                return verdicts[-1]
        return next((each for each in verdicts if each.difference), verdicts[0])

    def _start(self):
        folder = self._folder = self.enter_context(tempfile.TemporaryDirectory())
        self.callback(setattr, self, "_connections", ())
        self._connections = []
        for rank in range(2):
            ours, theirs = multiprocessing.Pipe()
            self._connections.append(self.enter_context(ours))
            with theirs:
                self.enter_context(ranks.started(rank, 2, folder, _serve, theirs, folder))


def run(seeds, shrinking=False, verbose=False):
    return campaign.compare({seed: draw(seed) for seed in seeds}, Judge(), fair, SHORTCUTS, shrinking, verbose)


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz.ranks", description=__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, required=True, metavar=("START", "STOP"), help="STOP excluded")
    parser.add_argument("--shrink", action="store_true", help="drop actions and features while a seed still differs")
    parser.add_argument("--verbose", action="store_true", help="print every difference or the traceback")
    options = parser.parse_args()
    return bool(run(range(*options.seeds), options.shrink, options.verbose)[0])


if __name__ == "__main__":
    from tests.fuzz.ranks import main  # The ranks have to find the scenario's classes under this name.

    sys.exit(main())
