"""One row of a benchmark: what to run, and what came of it."""

from dataclasses import dataclass, field

import torch


def cpu_precision() -> str:
    """Without instructions for bf16, a step in it would take minutes."""
    has_bf16 = any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16"))
    return "bf16-mixed" if has_bf16 else "32-true"


@dataclass(frozen=True)
class Job:
    system: str  # stock, strategy, callback, fabric, deepspeed, fsdp or accelerate
    model: str = "W"
    budget: int | None = None  # RAM
    device: str = "cpu"
    device_budget: int | None = None
    batch: int = 1
    tokens: int = 512
    precision: str = "bf16-mixed"
    checkpointing: bool = True
    accumulate: int = 1
    optimizer: str = "adamw"
    ranks: int = 1
    task: str = "fit"  # fit, lora or predict
    base: str | None = None  # The format of the frozen matrices under LoRA.
    new_tokens: int = 0  # To generate in a validation step after the fit's last step.
    lifecycle: bool = False  # Also validate, save and resume.
    warm_up: int = 4
    steps: int = 5
    options: dict = field(default_factory=dict)  # For the strategy, or DeepSpeed's config.


@dataclass
class Result:
    """Seconds and bytes. Those for a step are medians after the warm-up."""

    step: float = 0.0
    start_up: float = 0.0
    first_step: float = 0.0
    read: float = 0.0  # From the block device, by the kernel's count.
    written: float = 0.0
    peak_rss: int = 0
    peak_memory: int = 0  # With the page cache of the offload files.
    peak_device: int = 0
    libraries: int = 0
    parameters: int = 0
    loss: float | None = None
    phases: dict = field(default_factory=dict)
    stalls: dict = field(default_factory=dict)
    error: str | None = None
