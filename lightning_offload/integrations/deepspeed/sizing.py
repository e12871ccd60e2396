"""Write the ZeRO-3 part of a config from a model's sizes and memory budgets."""

import copy
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_offload.planning.blocks import split_model
from lightning_offload.planning.sizes import BudgetError, Place, format_budget, format_size

# Activations can't be told from the model's sizes, so they get the rest of the place that computes.
_STATE_SHARE = 0.7
# Adam's master weight, gradient and two moments, in float32.
_STEP_BYTES = 16
_OPTIMIZER_BUFFERS = 4
# DeepSpeed's libraries and I/O buffers, whatever the model.
_ENGINE_BYTES = 2**28
_SMALLEST_BUCKET = 2**18
_LARGEST_BUCKET = 2**26
# Homes of the weights and of the optimizer state, fastest first.
_ON_ACCELERATOR = (("none", "none"), ("none", "cpu"), ("cpu", "cpu"), ("cpu", "nvme"), ("nvme", "nvme"))
_ON_CPU = (("none", "cpu"), ("none", "nvme"), ("nvme", "nvme"))


@dataclass(frozen=True)
class ModelSizes:
    """Counts of parameter elements, and the most parameter tensors in one block."""

    total: int
    trainable: int
    largest: int
    block_tensors: int

    @classmethod
    def of(cls, model: nn.Module) -> "ModelSizes":
        counts = {p: getattr(p, "ds_numel", p.numel()) for p in model.parameters()}
        return cls(
            total=sum(counts.values()),
            trainable=sum(count for p, count in counts.items() if p.requires_grad),
            largest=max(counts.values(), default=0),
            block_tensors=max((len(block.keys) for block in split_model(model).blocks), default=0),
        )

    @property
    def bucket(self) -> int:
        """Elements to move at a time."""
        return max(self.largest, _SMALLEST_BUCKET, min(self.total // 32, _LARGEST_BUCKET))


def sizes_once_built(module: LightningModule) -> ModelSizes:
    """Return the sizes that `module` will have after `configure_model`, which a copy runs on the meta device."""
    stand_ins: dict[int, Any] = {}
    for tensor in chain(module.parameters(), module.buffers()):
        empty = torch.empty(getattr(tensor, "ds_shape", tensor.shape), dtype=tensor.dtype, device="meta")
        stand_ins[id(tensor)] = nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
    try:
        twin = copy.deepcopy(module, stand_ins)
        twin.trainer = module.trainer
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            twin.configure_model()
    except Exception as error:
        raise ValueError(
            f"To size the model, a copy of {type(module).__name__} runs configure_model on the meta device, and that "
            f"failed: {error!r}. Build the model in __init__, or pass deepspeed_config."
        ) from error
    return ModelSizes.of(twin)


def bucket_settings(sizes: ModelSizes) -> dict[str, int]:
    """Return the keys of `zero_optimization` that follow from the sizes alone."""
    return {
        "reduce_bucket_size": sizes.bucket,
        "sub_group_size": sizes.bucket,
        "stage3_prefetch_bucket_size": sizes.bucket,
        "stage3_max_live_parameters": 3 * sizes.bucket,
        "stage3_max_reuse_distance": 0,
    }


def zero_section(
    sizes: ModelSizes, budgets: dict[Place, int], device: Place, *, weight_bytes: int, ranks: int, held: int
) -> dict[str, Any]:
    """Return the fastest `zero_optimization` that fits one process, which already has `held` bytes of RAM in use."""
    buffers = {"buffer_count": sizes.block_tensors + 4, "buffer_size": -(-sizes.largest // ranks)}
    shortfalls = []
    for weights, state in _ON_CPU if device == "cpu" else _ON_ACCELERATOR:
        homes: dict[str, Place] = {"none": device, "cpu": "cpu", "nvme": "disk"}
        needs: dict[Place, float] = {device: 0, "cpu": 0, "disk": 0}
        needs[homes[weights]] += weight_bytes * sizes.total / ranks
        needs[homes[state]] += _STEP_BYTES * sizes.trainable / ranks
        # Gradients wait for the step in RAM or on the device, and the buckets above are in flight.
        needs[device if state == "none" else "cpu"] += weight_bytes * sizes.trainable / ranks * (state != "nvme")
        needs[device] += 5 * weight_bytes * sizes.bucket
        if state == "nvme":  # a sub-group overshoots its size by up to one tensor
            needs["cpu"] += 4 * (_OPTIMIZER_BUFFERS + 1) * (sizes.bucket + buffers["buffer_size"])
        if weights == "nvme":
            needs["cpu"] += weight_bytes * buffers["buffer_count"] * buffers["buffer_size"]
        needs[device] /= _STATE_SHARE
        needs["cpu"] += held + _ENGINE_BYTES
        short = {place: int(need) + 1 for place, need in needs.items() if need > budgets.get(place, need)}
        if short:
            shortfalls.append(short)
            continue
        return {
            "stage": 3,
            "offload_param": {"device": weights} | (buffers | {"max_in_cpu": 0} if weights == "nvme" else {}),
            "offload_optimizer": {"device": state, "buffer_count": _OPTIMIZER_BUFFERS},
            "stage3_param_persistence_threshold": 10_000,
            **bucket_settings(sizes),
        }
    closest = min(shortfalls, key=lambda short: (len(short), sum(short[place] - budgets[place] for place in short)))
    place, smallest = next(iter(closest.items()))
    raise BudgetError(
        f"DeepSpeed can't train this model with {format_size(budgets[place])} in {place!r}. "
        f"Raise max_memory[{place!r}] to at least {format_budget(smallest)}, or use OffloadStrategy.",
        place,
        smallest,
    )
