import json
import pickle
from contextlib import ExitStack
from pathlib import Path

import lightning as L
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.loggers import CSVLogger

from lightning_offload import OffloadMonitor, plan
from lightning_offload.engine import Settings
from lightning_offload.integrations.trainer import advice
from lightning_offload.storage.meter import labelled
from tests import parity, sim
from tests.interfaces.conftest import ROOT, python
from tests.models import Regressor, stack

GIB = 2**30
LINKS = ("disk_read", "disk_written", "to_device", "to_host")
COSTS = ("disk_stall", "link_stall", "optimizer", "recompute", "between_batches")


def rows(trainer):
    return [row for row in trainer.logger.rows if "offload/step_seconds" in row]


class Metered(Regressor):
    def on_train_start(self):
        self.seen.append(dict(vars(parity.engine_of(self.trainer).meter)))

    def on_train_batch_end(self, *args):
        self.on_train_start()


def test_it_logs_what_the_engine_moved_at_lightnings_own_steps(placement):
    monitor, module = OffloadMonitor(), Metered()
    trainer = placement.offloaded(callbacks=[monitor], log_every_n_steps=3, accumulate_grad_batches=2, max_epochs=2)
    trainer.limit_val_batches = 0
    trainer.fit(module)
    assert [row["step"] for row in rows(trainer)] == [row["step"] for row in trainer.logger.rows if "loss" in row]
    for link in LINKS:
        moved = module.seen[-1][link] - module.seen[0][link]
        assert sum(3 * GIB * row[f"offload/{link}_gib"] for row in rows(trainer)) == pytest.approx(moved)
        assert 6 * GIB * monitor.metrics[f"offload/{link}_gib"] == pytest.approx(moved)
    assert monitor.metrics["offload/to_device_gib" if placement.accelerated else "offload/disk_read_gib"] > 0
    for place in ("cpu", "device_0") if placement.accelerated else ("cpu",):
        assert 0 < monitor.metrics[f"offload/{place}_peak_gib"] <= monitor.metrics[f"offload/{place}_budget_gib"]
    assert "Limited by" in monitor.summary
    assert pickle.loads(pickle.dumps(monitor)).summary == monitor.summary


def test_validation_is_left_out():
    uploads = []
    for batches in (1, 2):
        monitor = OffloadMonitor()
        parity.Placement.named("device").offloaded(callbacks=[monitor], limit_val_batches=batches).fit(Regressor())
        uploads.append(monitor.metrics["offload/to_device_gib"])
    assert uploads[0] == uploads[1]


class Overflowing(Regressor):
    def training_step(self, batch, index):
        return self.loss(batch) * (float("inf") if index in (1, 3) else 1e-3)


def test_it_counts_skipped_steps_under_either_scaler(placement):
    monitor = OffloadMonitor()
    placement.offloaded("16-mixed", [monitor]).fit(Overflowing())
    assert (monitor.metrics["offload/skipped_steps"], monitor.metrics["offload/loss_scale"]) == (2, 2**14)


@pytest.mark.skipif(parity.ON_CUDA, reason="reads the simulator's trace")
@pytest.mark.parametrize("name", ["device", "device-callback"])
def test_it_adds_no_wait_for_the_device(name):
    waits = {}
    for monitored in (False, True):
        for steps in (2, 6):  # The difference leaves out what happens once in a fit.
            callbacks = [OffloadMonitor()] * monitored
            with sim.trace() as events:
                parity.Placement.named(name).offloaded("16-mixed", callbacks, max_steps=steps).fit(Overflowing())
            waits[monitored, steps] = sum(event.blocking for event in events)
    assert waits[True, 6] - waits[True, 2] == waits[False, 6] - waits[False, 2] > 0


@pytest.mark.skipif(parity.ON_CUDA, reason="reads the simulator's trace")
def test_its_own_hook_never_blocks():
    issued = []

    class Traced(OffloadMonitor):
        def on_train_batch_end(self, *args):
            with sim.trace() as events:
                super().on_train_batch_end(*args)
            issued.extend(events)

    parity.Placement.named("device-callback").offloaded("16-mixed", [Traced()], max_steps=3).fit(Overflowing())
    assert issued and not [event for event in issued if event.blocking]


def test_it_writes_to_a_stock_logger_and_needs_none():
    for logger in (CSVLogger("."), False):
        monitor = OffloadMonitor()
        parity.Placement.named("disk").offloaded(callbacks=[monitor], logger=logger).fit(Regressor())
        assert "disk read" in monitor.summary
    assert "offload/cpu_peak_gib" in Path("lightning_logs/version_0/metrics.csv").read_text()


def test_without_offloading_it_warns():
    with pytest.warns(UserWarning, match="nothing to watch"):
        L.Trainer(callbacks=[OffloadMonitor()], max_steps=1, **parity.QUIET).fit(Regressor())


def test_transfers_and_steps_are_named_in_a_profile():
    everywhere = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, experimental_config=everywhere) as profile:
        parity.Placement.named("device_disk").offloaded(max_steps=2).fit(Regressor())
    expected = {"optimizer", "to_device", "to_host", "disk_read", "disk_write"}
    assert {f"offload::{name}" for name in expected} <= {event.name for event in profile.events()}


def test_a_profile_may_start_while_a_transfer_runs():
    with ExitStack() as profiling, labelled("disk_write"):
        profiling.enter_context(torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]))


RANKS = """
import json, pathlib, lightning as L
from lightning_offload import OffloadMonitor, OffloadStrategy
from tests.integrations.trainer.test_monitor import Metered

class Finish(L.Callback):  # A shared update reads on a thread of its own, also between the monitor's look and ours.
    def on_train_batch_end(self, trainer, *_):
        trainer.strategy.engine._executor.finish_writes()

monitor, module = OffloadMonitor(), Metered()
strategy = OffloadStrategy(device_map="disk")
flags = dict(max_epochs=1, limit_val_batches=0, log_every_n_steps=1, enable_checkpointing=False)
trainer = L.Trainer(accelerator="cpu", devices=2, strategy=strategy, callbacks=[Finish(), monitor], **flags)
trainer.fit(module)
own = (module.seen[-1]["disk_read"] - module.seen[0]["disk_read"]) / trainer.global_step
pathlib.Path(f"{trainer.global_rank}.json").write_text(json.dumps([own, monitor.metrics]))
trainer.strategy.barrier()
"""


def test_ranks_are_reduced_and_only_the_first_prints():
    Path("ranks.py").write_text(RANKS)
    output = python("ranks.py", PYTHONPATH=str(ROOT), MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    (first, metrics), (second, others) = (json.loads(Path(f"{rank}.json").read_text()) for rank in range(2))
    assert GIB * metrics["offload/disk_read_gib"] == pytest.approx(first + second)
    for name in ("step_seconds", "cpu_peak_gib"):
        assert metrics[f"offload/{name}"] == others[f"offload/{name}"]
    assert output.count("Limited by") == output.count("Offloading plan") == 1


def report(device_map="auto", activations="auto", **seconds):
    per_step = dict.fromkeys((*LINKS, *COSTS), 0.0) | {"step": 1.0} | seconds
    made = plan(stack(), device_map, {0: "1GiB", "cpu": "8GiB"})
    return advice.summarize(per_step, {"cpu": GIB}, made, Settings.parse(device_map, None, None, None, activations))


@pytest.mark.parametrize(
    ("run", "limit", "remedy"),
    [
        ({"disk_stall": 0.6}, "waiting for the disk", "raise max_memory['cpu']"),
        ({"disk_stall": 0.6, "device_map": "disk"}, "waiting for the disk", "take 'disk' out of device_map"),
        ({"link_stall": 0.5, "optimizer": 0.2}, "waiting for host-device copies", "raise max_memory[0]"),
        ({"optimizer": 0.2}, "forward and backward", "accumulate_grad_batches"),
        ({"recompute": 0.3, "activations": "recompute"}, "forward and backward", "activations='auto'"),
        ({"between_batches": 0.9}, "data loading", "num_workers"),
        ({"disk_stall": 0.05}, "forward and backward", "No setting"),
    ],
)
def test_the_advice_follows_the_largest_cost(run, limit, remedy):
    verdict = report(**run).splitlines()[-1]
    assert verdict.startswith(f"Limited by {limit}") and remedy in verdict


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.fixed_dictionaries(dict.fromkeys(COSTS, st.floats(0, 0.2))))
def test_the_shares_add_up_to_the_step(seconds):
    line = report(**seconds).splitlines()[0]
    assert sum(int(part.split()[-1]) for part in line.split("%")[:-1]) == pytest.approx(100, abs=3)
