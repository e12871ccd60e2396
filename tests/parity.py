"""Run one LightningModule under the stock Trainer and under offloading, and compare all that comes out."""

import copy
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest import mock

import lightning as L
import torch
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_offload import OffloadCallback, OffloadStrategy
from lightning_offload.planning.copies import Choice
from lightning_offload.planning.result import Copies
from lightning_offload.runtime import guards
from tests import sim

# The accelerator is the real one where there is one.
ON_CUDA = torch.cuda.is_available()
DEVICE = "cuda" if ON_CUDA else "sim"
DEVICE_COUNT = torch.cuda.device_count() if ON_CUDA else 2
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False, "logger": False}


def reset_devices():
    if not ON_CUDA:
        return sim.reset()
    torch.cuda.empty_cache()
    for index in range(DEVICE_COUNT):
        torch.cuda.reset_peak_memory_stats(index)
    return None


def device_peak(index):
    return torch.cuda.max_memory_allocated(index) if ON_CUDA else sim.peak(index)


@contextmanager
def added_peak():
    """Yield a list that is given what the body adds to the first device's memory at its peak."""
    if ON_CUDA:  # cuBLAS takes a workspace at each thread's first product, and keeps it.
        torch.nn.Linear(8, 8, device=DEVICE)(torch.ones(8, 8, device=DEVICE)).sum().backward()
    reset_devices()
    before, added = torch.accelerator.memory_allocated(0), []
    yield added
    added.append(device_peak(0) - before)


class Log(Logger):
    name = "log"
    version = 0

    def __init__(self):
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append({"step": step, **metrics})


@dataclass
class Placement:
    accelerated: bool
    options: dict = field(default_factory=dict)
    callback: bool = False
    devices: int = 1

    @classmethod
    def named(cls, name, **options):
        where, _, through = name.partition("-")
        home = {"disk": "disk", "device": "cpu", "device_disk": "disk"}[where]
        return cls(where != "disk", {"device_map": {"": home}, **options}, through == "callback")

    def stock(self, precision="32-true", callbacks=(), **flags):
        device = torch.device(DEVICE, 0) if self.accelerated else "cpu"
        return self._trainer(SingleDeviceStrategy(device), 1, precision, callbacks, flags)

    def offloaded(self, precision="32-true", callbacks=(), **flags):
        if self.callback:
            return self.stock(precision, [OffloadCallback(**self.options), *callbacks], **flags)
        return self._trainer(OffloadStrategy(**self.options), self.devices, precision, callbacks, flags)

    def _trainer(self, strategy, devices, precision, callbacks, flags):
        kind = DEVICE if self.accelerated else "cpu"
        flags = {**QUIET, "logger": Log(), "log_every_n_steps": 1, "num_sanity_val_steps": 0, **flags}
        if "max_steps" not in flags:
            flags.setdefault("max_epochs", 1)
        if precision.endswith("-mixed"):
            scaler = torch.amp.GradScaler(kind) if precision == "16-mixed" else None
            flags["plugins"] = [MixedPrecision(precision, kind, scaler), *flags.get("plugins", ())]
        else:
            flags["precision"] = precision
        accelerator = sim.SimAccelerator() if kind == "sim" else kind
        return L.Trainer(
            accelerator=accelerator, devices=devices, strategy=strategy, callbacks=list(callbacks), **flags
        )


def engine_of(trainer):
    owners = [trainer.strategy, *trainer.callbacks]
    return next(owner.engine for owner in owners if isinstance(owner, OffloadStrategy | OffloadCallback))


def keeping_copies(cached=False, summed=False):
    """Give every offloaded tensor these copies on its device, whatever the cost model would choose."""

    def fastest(plain, attempt, *_, **__):
        plan = attempt(Choice(narrow=True), 1) or plain
        offloaded = (key for key, homes in plan.homes.items() if not isinstance(homes.weight, int))
        copies = {key: plan.copies.get(key, Copies())._replace(cached=cached, summed=summed) for key in offloaded}
        return plain if "cpu" in plain.runs_on.values() else replace(plan, copies=copies)

    return mock.patch("lightning_offload.planning.placement.fastest", fastest)


def is_late(param):
    """Tell whether a parameter's update is still on its way."""
    slot = guards.owner_of(param)
    return slot is not None and slot.group.pending_update is not None


def outcome(trainer, module):
    return {
        "weights": module.state_dict(),
        "optimizers": [optimizer.state_dict()["state"] for optimizer in trainer.optimizers],
        "rates": [float(group["lr"]) for optimizer in trainer.optimizers for group in optimizer.param_groups],
        "logged": trainer.logger.rows,
        "seen": getattr(module, "seen", None),
    }


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(
        actual, expected, rtol=10 * tolerance, atol=tolerance, check_device=False, equal_nan=True
    )


def assert_offloaded(trainer, placement):
    meter = engine_of(trainer).meter
    assert (meter.to_device if placement.accelerated else meter.disk_read) > 0


def check(make, placement, *, run=None, callbacks=list, tolerance=1e-5, offloads=True, **flags):
    """Train `make()` both ways and require the same outcome. Return the offloaded trainer and module."""
    outcomes = []
    for build in (placement.stock, placement.offloaded):
        torch.manual_seed(0)
        module = make()
        before = copy.deepcopy(module.state_dict())
        trainer = build(callbacks=callbacks(), **flags)
        (run or L.Trainer.fit)(trainer, module)
        outcomes.append(outcome(trainer, module))
    after = module.state_dict()
    assert before.keys() != after.keys() or any(_differs(before[name], after[name]) for name in after), (
        "nothing trained"
    )
    assert_close(outcomes[1], outcomes[0], tolerance)
    if offloads:
        assert_offloaded(trainer, placement)
    return trainer, module


def _differs(old, new):
    return torch.nn.parameter.is_lazy(old) or not torch.equal(old.to(new.dtype), new.cpu())
