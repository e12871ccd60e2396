"""Run one job in this process: `python -m benchmarks.worker JOB_AS_JSON FOLDER`."""

import gc
import json
import logging
import os
import resource
import sys
import time
import warnings
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import median

import lightning as L
import psutil
import torch
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils.data import DataLoader

from benchmarks import peers, workloads
from benchmarks.job import Job, Result
from benchmarks.measure import make_cold
from lightning_offload import FabricOffloadStrategy, OffloadCallback, OffloadPrecision, OffloadStrategy
from tests import sim


class Clock(L.Callback):
    """Marks the start of each step. Work that lags behind one step falls into the next, so nothing escapes."""

    def __init__(self, job: Job, folder: Path):
        self.weights = folder.parent / f"weights-{job.model}"
        self.steady = folder / "steady"  # It exists from the end of the warm-up to the last mark.
        self.job, self.began, self.marks, self.meter = job, time.perf_counter(), [], None

    def mark(self):
        if self.job.task == "predict":
            make_cold(self.weights)
        if self.job.device == "cuda":
            torch.cuda.synchronize()
        # The counters take as long as a tiny model's step.
        io = None if self.job.model == "mlp" else psutil.Process().io_counters()
        meter = (
            {name: value for name, value in vars(self.meter).items() if name != "shortcuts"}
            if self.meter and io
            else {}
        )
        self.marks.append((time.perf_counter(), io.read_bytes if io else 0, io.write_bytes if io else 0, meter))
        if len(self.marks) == self.job.warm_up + 1:
            self.steady.touch()
        elif len(self.marks) == self.job.warm_up + self.job.steps + 1:
            self.steady.unlink(missing_ok=True)

    def on_train_batch_start(self, trainer, module, batch, index, *_):
        owners = [owner for owner in (trainer.strategy, *trainer.callbacks) if hasattr(owner, "engine")]
        self.meter = owners[0].engine.meter if owners else None
        if index % self.job.accumulate == 0:
            self.mark()

    on_predict_batch_start = on_train_batch_start

    def result(self) -> Result:
        steady = self.marks[self.job.warm_up :]
        step, read, written = (median(b[i] - a[i] for a, b in zip(steady, steady[1:], strict=False)) for i in range(3))
        first, last = steady[0][3], steady[-1][3]
        return Result(
            step=step,
            read=read,
            written=written,
            start_up=self.marks[0][0] - self.began,
            first_step=self.marks[1][0] - self.marks[0][0],
            stalls={name: (last[name] - first[name]) / (len(steady) - 1) for name in first},
        )


class FusedAndClipped(MixedPrecision):
    """Stock Lightning refuses to clip for a fused optimizer, even in bf16 where nothing is scaled."""

    clip_gradients = Precision.clip_gradients


def offload_options(job: Job, folder: Path) -> dict:
    budgets = {place: size for place, size in (("cpu", job.budget), (0, job.device_budget)) if size}
    return {"max_memory": budgets, "offload_folder": folder / "offload", **job.options}


def accelerator_of(job: Job):
    return sim.SimAccelerator() if job.device == "sim" else job.device


def make_trainer(job: Job, folder: Path, callbacks: list, **flags) -> L.Trainer:
    options = offload_options(job, folder)
    if job.system == "strategy":
        strategy = OffloadStrategy(**options)
    elif job.ranks > 1:
        strategy = "ddp"
    else:
        strategy = SingleDeviceStrategy("cpu" if job.device == "cpu" else f"{job.device}:0")
    if job.system == "callback":
        callbacks = [OffloadCallback(**options), *callbacks]
    if job.precision == "16-mixed" and job.system == "strategy":
        flags["plugins"] = OffloadPrecision("16-mixed")
    elif job.precision == "16-mixed":
        flags["plugins"] = FusedAndClipped("16-mixed", job.device, torch.amp.GradScaler(job.device))
    elif job.precision == "bf16-mixed":
        flags["plugins"] = (MixedPrecision if job.system == "strategy" else FusedAndClipped)("bf16-mixed", job.device)
    return L.Trainer(
        accelerator=accelerator_of(job),
        devices=job.ranks,
        strategy=strategy,
        callbacks=callbacks,
        gradient_clip_val=1.0,
        accumulate_grad_batches=job.accumulate,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        **flags,
    )


def run_lightning(job: Job, folder: Path, make_model, data: list) -> Result:
    clock, phases = Clock(job, folder), {}
    module, loader = workloads.Module(job, make_model), DataLoader(data, batch_size=None)
    trainer = make_trainer(job, folder, [clock], max_epochs=1, num_sanity_val_steps=0)
    if job.new_tokens:
        trainer.fit(module, loader, DataLoader(data[:2], batch_size=None))
        phases |= module.phases
    else:
        (trainer.predict if job.task == "predict" else trainer.fit)(module, loader)
    result = replace(clock.result(), loss=float(module.loss), parameters=sum(p.numel() for p in module.parameters()))
    if job.lifecycle:
        few = DataLoader(data[:4], batch_size=None)
        phases["save"] = _timed(trainer.save_checkpoint, folder / "last.ckpt")
        phases["validate"] = _timed(trainer.validate, module, few, verbose=False)
        del trainer, module
        gc.collect()
        clock = Clock(job, folder)
        trainer = make_trainer(job, folder, [clock], max_epochs=2, limit_train_batches=1)
        trainer.fit(workloads.Module(job, make_model), few, ckpt_path=folder / "last.ckpt")
        phases["resume"] = clock.marks[0][0] - clock.began
    return replace(result, phases=phases)


def run_fabric(job: Job, folder: Path, make_model, data: list) -> Result:
    clock, strategy = Clock(job, folder), FabricOffloadStrategy(**offload_options(job, folder))
    fabric = L.Fabric(accelerator=accelerator_of(job), devices=1, strategy=strategy, precision=job.precision)
    module = workloads.Module(job, make_model)
    with fabric.init_module():
        module.configure_model()
    model, optimizer = fabric.setup(module.model, module.configure_optimizers())
    clock.meter = strategy.engine.meter
    for batch in data:
        clock.mark()
        inputs, labels = fabric.to_device(batch)
        loss = model(inputs, labels=labels).loss
        optimizer.zero_grad()
        fabric.backward(loss)
        fabric.clip_gradients(model, optimizer, max_norm=1.0, error_if_nonfinite=False)
        optimizer.step()
    return replace(clock.result(), loss=loss.item(), parameters=sum(p.numel() for p in model.parameters()))


def _timed(action, *args, **kwargs) -> float:
    start = time.perf_counter()
    action(*args, **kwargs)
    return time.perf_counter() - start


def main() -> None:
    job, folder = Job(**json.loads(sys.argv[1])), Path(sys.argv[2])
    warnings.simplefilter("ignore")
    if job.device == "sim":
        sim.install()
    if not os.environ.get("BENCHMARK_VERBOSE"):
        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    weights = None if job.task == "fit" else folder.parent / f"weights-{job.model}"
    if job.system == "save":
        workloads.build(replace(job, task="predict")).save_pretrained(weights)
        return
    workloads.build(Job("stock", "mlp" if job.model == "mlp" else "toy", task=job.task))  # Imports aren't start-up.
    make_model = partial(workloads.build, job, weights)
    data = workloads.batches(job, (job.warm_up + job.steps + 1) * job.accumulate)
    if job.system in peers.LOOPS:
        clock = Clock(job, folder)
        loss, parameters = peers.LOOPS[job.system](job, folder / "offload", make_model, data, clock.mark)
        result = replace(clock.result(), loss=loss, parameters=parameters)
    else:
        result = (run_fabric if job.system == "fabric" else run_lightning)(job, folder, make_model, data)
    result.peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if job.device != "cpu":
        result.peak_device = max(result.peak_device, torch.accelerator.max_memory_reserved(0))
    files = (each for each in psutil.Process().memory_maps() if each.path.startswith("/"))
    result.libraries = sum(each.rss - each.anonymous for each in files if str(folder.parent) not in each.path)
    rank = int(os.environ.get("LOCAL_RANK", 0))
    (folder / (f"result-{rank}.json" if rank else "result.json")).write_text(json.dumps(asdict(result)))


if __name__ == "__main__":
    main()
