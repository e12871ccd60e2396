"""Log what offloading moves and costs, and say at the end what limited the run."""

import time
from collections import deque
from operator import attrgetter
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor
from torchmetrics import Metric

from lightning_offload.compat.lightning import logged_step, should_log
from lightning_offload.compat.torch import plain_torch, scale_on_device
from lightning_offload.engine import Engine
from lightning_offload.integrations.common.import_name import EitherCallback
from lightning_offload.integrations.trainer.advice import summarize
from lightning_offload.integrations.trainer.precision import OffloadPrecision
from lightning_offload.planning.sizes import Place

_BYTES = ("disk_read", "disk_written", "to_device", "to_host")
_METERED_SECONDS = ("disk_stall", "link_stall", "optimizer", "recompute")
_SECONDS = (*_METERED_SECONDS, "step", "between_batches")
_read_meter = attrgetter(*_BYTES, *_METERED_SECONDS)
_GIB = 2**30


class OffloadMonitor(EitherCallback):
    """Logs memory, traffic, stalls and the loss scale of a fit, and says at its end what limited it.

    It logs every `log_every_n_steps` to all of the Trainer's loggers, under "offload/".
    """

    def __init__(self) -> None:
        #: The metrics and the report of the last whole fit, and the most that any rank held in each place, in bytes.
        self.metrics: dict[str, float] = {}
        self.summary = ""
        self.peaks: dict[Place, int] = {}
        self._run: _Run | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        engines = (getattr(owner, "engine", None) for owner in (trainer.strategy, *trainer.callbacks))  # type: ignore[attr-defined]
        engine = next((engine for engine in engines if isinstance(engine, Engine)), None)
        if engine is None:
            rank_zero_warn("OffloadMonitor has nothing to watch. Use it with OffloadStrategy or OffloadCallback.")
        self._run = None if engine is None else _Run(trainer, engine)

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        if self._run:
            self._run.usage.count(in_batch=False)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if not (run := self._run):
            return
        run.usage.count(in_batch=True)
        if run.count_step(trainer.global_step) and trainer.loggers and should_log(trainer):
            metrics = run.metrics(*run.reduce(since_last=True))
            for logger in trainer.loggers if trainer.is_global_zero else ():
                logger.log_metrics(metrics, step=logged_step(trainer))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.usage.count(in_batch=False)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.usage.skip()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run, self._run = self._run, None
        if run and run.steps and run.engine.plan:
            run.scale.collect(wait=True)
            per_step, self.peaks = run.reduce(since_last=False)
            self.metrics = run.metrics(per_step, self.peaks)
            self.summary = summarize(per_step, self.peaks, run.engine.plan, run.engine.settings)
            if skipped := self.metrics.get("offload/skipped_steps"):
                self.summary += f"\nSteps skipped after an overflow: {skipped:.0f}."

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Only now has the progress bar closed.
        if self.summary and trainer.is_global_zero:
            rank_zero_info(self.summary)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.metrics, self.summary, self.peaks = {}, "", {}

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._run = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_run": None}


class _Run:
    """What the monitor knows of one fit."""

    def __init__(self, trainer: Trainer, engine: Engine) -> None:
        self.engine, self.usage, self.scale = engine, _Usage(engine), _LossScale(trainer)
        self.steps, self._global_step = 0, trainer.global_step
        self._logged_steps, self._logged_totals = 0, self.usage.totals.copy()
        self._ranks = _AcrossRanks(len(_BYTES), len(_SECONDS) + len(engine.peaks()), trainer.world_size > 1)

    def count_step(self, global_step: int) -> bool:
        """Tell whether the batch that just ended stepped an optimizer."""
        stepped, self._global_step = global_step != self._global_step, global_step
        if stepped:
            self.steps += 1
            self.scale.note()
        return stepped

    def reduce(self, since_last: bool) -> tuple[dict[str, float], dict[Place, int]]:
        """Return the means per step and the peaks, over all ranks. Every rank must call this."""
        totals, steps, peaks = self.usage.totals, self.steps, self.engine.peaks()
        if since_last:
            totals, steps = totals - self._logged_totals, steps - self._logged_steps
            self._logged_totals, self._logged_steps = self.usage.totals.copy(), self.steps
        means = (totals / steps).tolist()
        moved, largest = self._ranks.reduce(means[: len(_BYTES)], means[len(_BYTES) :] + list(peaks.values()))
        per_step = dict(zip((*_BYTES, *_SECONDS), moved + largest, strict=False))
        return per_step, dict(zip(peaks, map(int, largest[len(_SECONDS) :]), strict=True))

    def metrics(self, per_step: dict[str, float], peaks: dict[Place, int]) -> dict[str, float]:
        metrics = {f"{name}_gib": per_step[name] / _GIB for name in _BYTES}
        metrics |= {f"{name}_seconds": per_step[name] for name in _SECONDS}
        for place, peak in peaks.items():
            name = "cpu" if place == "cpu" else f"device_{place}"
            metrics |= {
                f"{name}_peak_gib": peak / _GIB,
                f"{name}_budget_gib": self.engine.budgets[place] / _GIB,
            }
        return {f"offload/{name}": value for name, value in (metrics | self.scale.metrics()).items()}


class _Usage:
    """Totals of `_BYTES` and `_SECONDS` over the parts of a fit that are training."""

    def __init__(self, engine: Engine) -> None:
        self._meter = engine.meter
        self.totals = np.zeros(len(_BYTES) + len(_SECONDS))
        self.skip()

    def skip(self) -> None:
        """Leave out what came since the last call."""
        self._start = np.array((*_read_meter(self._meter), time.perf_counter(), 0.0))

    def count(self, in_batch: bool) -> None:
        """Add what came since the last call. Outside a batch, the time that no meter explains is "between_batches"."""
        start = self._start
        self.skip()
        spent = self._start - start
        if not in_batch:
            *_, step, _ = seconds = spent[len(_BYTES) :].tolist()
            spent[-1] = max(0.0, step - sum(seconds[: len(_METERED_SECONDS)]))
        self.totals += spent


class _AcrossRanks(Metric):
    """Sums one list over the ranks, and takes the largest of each entry of another."""

    summed: Tensor
    largest: Tensor

    def __init__(self, summed: int, largest: int, distributed: bool) -> None:
        # These numbers are the host's. Sent through the devices' own backend, they would wait for every kernel.
        group = dist.new_group(backend="gloo") if distributed and "gloo" not in dist.get_backend() else None
        super().__init__(sync_on_compute=distributed, process_group=group)
        self.add_state("summed", torch.zeros(summed, dtype=torch.float64, device="cpu"), dist_reduce_fx="sum")
        self.add_state("largest", torch.zeros(largest, dtype=torch.float64, device="cpu"), dist_reduce_fx="max")

    def update(self, summed: list[float], largest: list[float]) -> None:
        self.summed, self.largest = self.summed.new_tensor(summed), self.largest.new_tensor(largest)

    def compute(self) -> tuple[Tensor, Tensor]:
        return self.summed, self.largest

    def reduce(self, summed: list[float], largest: list[float]) -> tuple[list[float], list[float]]:
        self.update(summed, largest)
        sums, maxima = self.compute()
        return sums.tolist(), maxima.tolist()


class _LossScale:
    """Follows the loss scale without waiting for a device."""

    def __init__(self, trainer: Trainer) -> None:
        self._plugin = trainer.precision_plugin
        scaler = getattr(self._plugin, "scaler", None)
        self._stock = scaler if isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled() else None
        self._scale, self._skipped = self._stock.get_scale() if self._stock else 1.0, 0
        self._copies: deque[tuple[Tensor, torch.Event | None]] = deque()

    def note(self) -> None:
        """After a step. torch's scaler keeps its scale on the device, and lowers it exactly when it skips."""
        if self._stock and (scale := scale_on_device(self._stock)) is not None:
            with plain_torch():
                copy = torch.empty((), device="cpu", pin_memory=not scale.is_cpu).copy_(scale, non_blocking=True)
            event = None if scale.is_cpu else torch.accelerator.current_stream(scale.device).record_event()
            self._copies.append((copy, event))
            self.collect(wait=False)

    def collect(self, wait: bool) -> None:
        if wait and self._copies and (last := self._copies[-1][1]) is not None:
            last.synchronize()
        while self._copies:
            copy, event = self._copies[0]
            if event is not None and not event.query():
                return
            self._copies.popleft()
            self._skipped += copy.item() < self._scale
            self._scale = copy.item()

    def metrics(self) -> dict[str, float]:
        plugin = self._plugin
        if isinstance(plugin, OffloadPrecision) and plugin.scaler is not None:
            return {"loss_scale": plugin.scaler.scale, "skipped_steps": float(plugin.skipped_steps)}
        return {"loss_scale": self._scale, "skipped_steps": float(self._skipped)} if self._stock else {}
