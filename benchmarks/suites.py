"""The benchmarks on the CPU. Each public method is one suite, and returns its table."""

import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from benchmarks.job import Job, Result
from benchmarks.measure import disk_speeds, measure
from benchmarks.peers import infinity
from benchmarks.workloads import BASES

GIB = 1 << 30
Table = list[dict[str, object]]


def _row(name: str, job: Job, result: Result, **more: object) -> dict[str, object]:
    if result.error:
        return {"run": name, "s/step": result.error}
    return {
        "run": name,
        "budget, GiB": job.budget and round(job.budget / GIB, 2),
        "s/step": float(f"{result.step:.3g}"),
        "peak, GiB": round(result.peak_memory / GIB, 2),
        "read, GB": round(result.read / 1e9, 1),
        "written, GB": round(result.written / 1e9, 1),
        **more,
    }


class Suites:
    def __init__(self, scratch: Path, workload: Job) -> None:
        self._scratch, self._ours = scratch, workload
        self._stock = replace(workload, system="stock", warm_up=2)
        self.results: dict[str, Result] = {}
        self._runs: dict[str, list[Result]] = defaultdict(list)

    def _measure(self, name: str, job: Job) -> Result:
        """Run a job, and return the median of the runs that have had this name."""
        result = measure(job, self._scratch)
        outcome = result.error or f"{result.step:.3g} s/step, {result.peak_memory / GIB:.2f} GiB"
        print(f"{name}: {outcome}", file=sys.stderr, flush=True)
        runs = self._runs[name] = sorted([*self._runs[name], result], key=lambda run: run.step)
        self.results[name] = next((run for run in runs if run.error), runs[len(runs) // 2])
        return self.results[name]

    @cached_property
    def speeds(self) -> tuple[float, float]:
        return disk_speeds(self._scratch)

    def _limit(self, result: Result, compute: float) -> dict[str, object]:
        """The larger of the time to compute and the time to move the bytes, and our distance from it."""
        read, write = self.speeds
        limit = max(compute, result.read / read + result.written / write)
        return {"limit, s": float(f"{limit:.3g}"), "÷ limit": round(result.step / limit, 2)}

    def _against(self, name: str, stock: Job, budget: Callable[[Result], float | None], peer: str = "stock") -> Table:
        """Measure a peer, and then us in a budget that follows from its result."""
        theirs = self._measure(f"{name}: {peer}", stock)
        size = budget(theirs)
        job = replace(stock, system="strategy", budget=size and int(size), warm_up=max(stock.warm_up, 4))
        ours = self._measure(name, job)
        more = {} if ours.error else {"speed": f"{theirs.step / ours.step:.2f}×", **self._limit(ours, theirs.step)}
        return [_row(f"{name}: {peer}", stock, theirs), _row(f"{name}: ours", job, ours, **more)]

    def peers(self) -> Table:
        """The stock Trainer in RAM, ZeRO-Infinity at its leanest, and this package in that memory and in half."""
        stock = replace(self._stock, checkpointing=False, steps=3)
        in_ram = self._measure("stock", stock)
        return [_row("stock Trainer in RAM", stock, in_ram), *self._beside_deepspeed(True, (1, 2), in_ram.step)]

    def roomy(self) -> Table:
        """ZeRO-Infinity at its fastest, without the model's checkpointing, and this package in that memory."""
        return self._beside_deepspeed(False, (1,), None)

    def _beside_deepspeed(self, checkpointing: bool, divisors: tuple[int, ...], compute: float | None) -> Table:
        """We need none of the model's own checkpointing, whatever DeepSpeed does."""
        rival = replace(self._stock, system="deepspeed", steps=3, checkpointing=checkpointing, options=infinity("cpu"))
        theirs = self._measure("DeepSpeed", rival)
        table = [_row("ZeRO-Infinity", rival, theirs)]
        for divisor in () if theirs.error else divisors:
            name = f"ours in {'half ' * (divisor - 1)}its memory"
            job = replace(self._ours, checkpointing=False, steps=3, budget=theirs.peak_memory // divisor)
            ours = self._measure(name, job)
            more = {} if ours.error else {"speed": f"{theirs.step / ours.step:.2f}×"}
            table.append(_row(name, job, ours, **more, **self._limit(ours, compute) if compute and more else {}))
        return table

    def targets(self) -> Table:
        """Other workloads, each beside its own yardstick."""
        lora = replace(self._stock, task="lora", steps=4)
        # A third of the base, and what the stock run holds beside the base.
        table = self._against("LoRA", lora, lambda stock: stock.peak_memory - 2 / 3 * 4 * stock.parameters)
        table += self._against(
            "W, batches of 4", replace(self._stock, batch=4, steps=2), lambda stock: stock.peak_memory / 3
        )
        table += self._against("W, all fits", replace(self._stock, steps=7), lambda stock: None)
        table += self._against(
            "tiny MLP", replace(self._stock, model="mlp", batch=32, warm_up=500, steps=5000), lambda stock: None
        )
        return table

    def interfaces(self) -> Table:
        """The strategy, the callback and Fabric in the same budget. The first two also validate, save and resume."""
        table = []
        for system in ("strategy", "fabric", "callback"):
            job = replace(self._ours, system=system, budget=3 * GIB, checkpointing=False, lifecycle=True)
            result = self._measure(system, job)
            table.append(_row(system, job, result, loss=result.loss) | _phases(result))
        return table

    def quantized(self) -> Table:
        """LoRA on W over each quantized base, with the base on disk, beside the stock Trainer."""
        table = []
        for base in BASES:
            job = replace(self._stock, task="lora", base=base, checkpointing=False, steps=3)
            ours = replace(job, system="strategy", warm_up=4, options={"device_map": {"": "disk"}})
            for name, each in ((f"{base}: stock", job), (f"{base}: ours", ours)):
                result = self._measure(name, each)
                table.append(_row(name, each, result, loss=result.loss))
        return table

    def predict(self) -> Table:
        """Inference from a safetensors file, which is dropped from the page cache before each batch."""
        table = []
        for tokens in (64, 512):
            # Accelerate's budget counts weights alone. Ours is its peak resident set, without its page cache.
            job = replace(self._stock, system="accelerate", task="predict", budget=GIB // 4, tokens=tokens)
            rows = self._against(f"predict, {tokens} tokens", job, lambda peer: peer.peak_rss, peer="Accelerate")
            in_ram = self._measure("predict in RAM", replace(job, system="stock", budget=None))
            rows[1] |= self._limit(self.results[f"predict, {tokens} tokens"], in_ram.step)
            table += rows
        return table

    def large(self) -> Table:
        """A model whose state exceeds this machine's RAM, beside W in the same share of its own state."""
        job = replace(self._ours, model="2B", budget=6 * GIB, steps=2, lifecycle=True)
        large = self._measure("2B", job)
        small = replace(self._ours, budget=int(6 * GIB * 325e6 / large.parameters), lifecycle=True)
        results = (("2B", job, large), ("W", small, self._measure("W, the same share", small)))
        return [
            _row(
                name,
                job,
                result,
                **{"s/step per 1B": round(result.step / result.parameters * 1e9, 1)},
                **_phases(result),
            )
            for name, job, result in results
        ]

    def width(self) -> Table:
        """Other shapes and settings, in half of the stock Trainer's memory or 1 GiB."""
        base = replace(self._stock, model="decoder", checkpointing=False, steps=3)
        cases = {
            "decoder": replace(base, lifecycle=True),
            "accumulation of 4": replace(base, accumulate=4, tokens=128),
            "SGD": replace(base, optimizer="sgd"),
            "fp32": replace(base, precision="32-true", tokens=256),
            "fp16 scaling": replace(base, model="mlp", precision="16-mixed", batch=32, warm_up=100, steps=1000),
            "two ranks": replace(base, ranks=2, tokens=256),
            "many blocks": replace(base, model="many-blocks", tokens=256),
            "huge vocabulary": replace(base, model="huge-vocabulary", tokens=256),
            "ConvNet": replace(base, model="convnet", batch=8),
            "experts": replace(base, model="experts"),
        }
        table = []
        for name, job in cases.items():
            rows = self._against(
                name, job, lambda stock, job=job: None if job.model == "mlp" else max(stock.peak_memory / 2, GIB)
            )
            for row, key in zip(rows, (f"{name}: stock", name), strict=True):
                table.append(row | _phases(self.results[key]))
        return table

    def budgets(self) -> Table:
        """Whether the real peak stays under the budget, and how much of it is used."""
        jobs = [
            replace(
                self._ours, model=model, batch=batch, tokens=128, budget=int(budget * GIB), checkpointing=False, steps=2
            )
            for model, batches in (
                ("decoder", (1, 4)),
                ("encoder-decoder", (1, 4)),
                ("vit", (1, 4)),
                ("resnet", (2, 8)),
            )
            for batch in batches
            for budget in (0.85, 1.05, 1.3)
        ]
        jobs += [replace(self._ours, batch=4, budget=2 * GIB, checkpointing=False, warm_up=3, steps=1)]
        jobs += [replace(self._ours, budget=3 * GIB // 2, steps=1, lifecycle=True)]
        table = []
        for job in jobs:
            name = f"{job.model}, batch {job.batch}{', saved and resumed' * job.lifecycle}"
            result = self._measure(f"{name}, {job.budget / GIB:.2f} GiB", job)
            table.append(_row(name, job, result, used=f"{result.peak_memory / job.budget:.0%}"))
        return table


def _phases(result: Result) -> dict[str, float]:
    seconds = {"start-up": result.start_up, "first step": result.first_step, **result.phases}
    return {f"{name}, s": round(value, 1) for name, value in seconds.items()}
