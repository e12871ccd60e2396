"""Trains a case under each system, and marks on the clock where its steps begin."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import lightning as L
import torch
import transformers
from torch.utils.data import DataLoader

from benchmarks import peers, workloads
from benchmarks.job import Job
from benchmarks.modelled.cases import Case
from benchmarks.worker import make_trainer

# Told the name of the phase that begins.
Marker = Callable[[str], None]
# The warm-up goes on for up to this many more steps while the plan changes.
_SETTLING = 5


def build(case: Case) -> torch.nn.Module:
    shape = case.model
    config = transformers.LlamaConfig(
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_value_heads,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=shape.tied,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    if case.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if case.lora_rank:
        import peft

        # As users load it: a frozen model needs no float32 copy.
        model = peft.get_peft_model(model.bfloat16(), peft.LoraConfig(r=case.lora_rank, target_modules="all-linear"))
        if case.base:
            workloads.quantize(model, case.base)
    return model.train()


def _batches(case: Case, steps: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    tokens = torch.randint(case.model.vocabulary, (steps * case.accumulate, case.sequences, case.tokens))
    return [(batch, batch) for batch in tokens]


class _Module(workloads.Module):
    def __init__(self, job: Job, case: Case, mark: Marker, warm_up: int, steps: int) -> None:
        super().__init__(job, lambda: build(case))
        self._mark, self._warm_up, self._steps, self._plans = mark, warm_up, steps, []
        self.is_settled = False

    def on_train_batch_start(self, batch, index):
        """Stop where another step would begin, so that the last update lags like the others."""
        self._mark("forward")
        if index % self.job.accumulate:
            return None
        self._plans.append(plan := getattr(self.trainer.strategy, "plan", None))
        spare = len(self._plans) - 1 - self._warm_up - self._steps
        self.is_settled = all(earlier is plan for earlier in self._plans[-self._steps - 2 :])
        return -1 if spare == _SETTLING or (spare >= 0 and self.is_settled) else None

    def on_before_backward(self, loss):
        self._mark("backward")

    def on_after_backward(self):
        self._mark("update")

    def configure_optimizers(self):
        return workloads.make_optimizer(self.job, self.parameters(), fused=self.job.system == "stock")


def _fit(system: str, case: Case, warm_up: int, steps: int, mark: Marker, options: dict) -> L.Trainer:
    job = Job(system, "", case.ram_budget, "sim", case.device_budget, accumulate=case.accumulate, options=options)
    # Not in the system's temporary folder, which may lie in RAM.
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        trainer = make_trainer(job, Path(folder), [], max_epochs=1)
        loader = DataLoader(_batches(case, warm_up + steps + _SETTLING + 1), batch_size=None)
        trainer.fit(_Module(job, case, mark, warm_up, steps), loader)
    return trainer


def ours(case: Case, warm_up: int, steps: int, mark: Marker, **options) -> dict[str, str]:
    trainer = _fit("strategy", case, warm_up, steps, mark, options)
    return {"plan": str(trainer.strategy.plan), "note": "" if trainer.lightning_module.is_settled else "still planning"}


def resident(case: Case, warm_up: int, steps: int, mark: Marker) -> None:
    _fit("stock", case, warm_up, steps, mark, {})


def fsdp2(case: Case, warm_up: int, steps: int, mark: Marker, sum_on_device: bool = False) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    # With one rank FSDP2 runs no collective on the device, so the group needs no backend.
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    model = build(case)
    peers.offload_with_fsdp(model, "sim")
    optimizer = workloads.make_optimizer(Job("fsdp"), model.parameters(), fused=True)
    for index, batch in enumerate(_batches(case, warm_up + steps), 1):
        last = index % case.accumulate == 0
        model.set_requires_gradient_sync(last or not sum_on_device)
        mark("forward")
        loss = workloads.loss_of(model, [tensor.to("sim") for tensor in batch]) / case.accumulate
        mark("backward")
        loss.backward()
        mark("update")
        if last:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    mark("forward")
    torch.distributed.destroy_process_group()


SYSTEMS = {"ours": ours, "resident": resident, "fsdp2": fsdp2}
