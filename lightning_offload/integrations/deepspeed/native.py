"""A config and an optimizer in the form that DeepSpeed's engine takes."""

import copy
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Adam, AdamW, Optimizer

from lightning_offload.integrations.deepspeed.algorithms import Lion
from lightning_offload.integrations.deepspeed.bridge import ConfigBridge
from lightning_offload.integrations.deepspeed.keys import AUTO
from lightning_offload.integrations.deepspeed.schema import Config
from lightning_offload.planning.optimizers import traits_of

_OLD_OFFLOAD_KEYS = ("cpu_offload", "cpu_offload_param", "cpu_offload_params", "cpu_offload_use_pin_memory")


def native_config(bridge: ConfigBridge, trainer: Trainer, nvme_path: str | None) -> dict[str, Any]:
    """Return the config with every value settled. The optimizer and the scheduler are built by the bridge instead."""
    values = _without_auto(bridge.values)
    native = {key: value for key, value in values.items() if key not in (*Config.model_fields, "bfloat16")}
    config, precision = bridge.config, trainer.precision_plugin.precision
    native["fp16"] = values.get("fp16", {}) | {"enabled": precision.startswith("16-")}
    native["bf16"] = values.get("bf16", values.get("bfloat16", {})) | {"enabled": precision.startswith("bf16-")}
    if config.torch_autocast.enabled:
        native["torch_autocast"] = values["torch_autocast"] | config.torch_autocast.model_dump()
    native["gradient_clipping"] = trainer.gradient_clip_val or 0.0
    native["gradient_accumulation_steps"] = trainer.accumulate_grad_batches
    native["train_micro_batch_size_per_gpu"] = config.train_micro_batch_size_per_gpu or 1  # only timers read it
    native.setdefault("zero_allow_untested_optimizer", False)
    native["zero_force_ds_cpu_optimizer"] = False

    zero = values["zero_optimization"] if isinstance(values.get("zero_optimization"), dict) else {}
    sections = {key: zero.pop(key, {}) for key in ("offload_param", "offload_optimizer", *_OLD_OFFLOAD_KEYS)}
    for key, to in config.zero_optimization.offloads.items():
        zero[key] = sections[key] | {"device": to.device, "nvme_path": nvme_path}
    native["zero_optimization"] = zero | {"stage": config.zero_optimization.stage}
    return native


def _without_auto(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_auto(value) if isinstance(value, dict) else copy.copy(value)
        for key, value in values.items()
        if value != AUTO
    }


def is_elementwise(optimizer: Optimizer) -> bool:
    """Whether the optimizer gives the same result on ZeRO's flat shards as on whole tensors."""
    traits = traits_of(optimizer)
    return type(optimizer) is Lion or (traits is not None and traits.is_torchs and traits.elementwise)


def muon_section(bridge: ConfigBridge) -> dict[str, Any]:
    """Return the section from which DeepSpeed builds its own Muon, the only one that works on ZeRO's shards."""
    return {"type": "Muon", "params": _without_auto(bridge.values["optimizer"].get("params", {}))}


def as_cpu_optimizer(optimizer: Optimizer, config: dict[str, Any]) -> Optimizer:
    """Return DeepSpeed's CPU Adam or Lion in place of an optimizer that does the same maths, else `optimizer`."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam
    from deepspeed.ops.lion import DeepSpeedCPULion

    groups = [dict(group) for group in optimizer.param_groups]
    fp32_states = not config["bf16"].get("bf16_optimizer_states")
    if type(optimizer) is Lion:
        return DeepSpeedCPULion(groups, fp32_optimizer_states=fp32_states)
    decoupled = {group.get("decoupled_weight_decay") for group in groups}
    if type(optimizer) not in (Adam, AdamW) or len(decoupled) > 1:
        return optimizer
    if any(group["amsgrad"] or group["maximize"] for group in groups):
        return optimizer
    return DeepSpeedCPUAdam(groups, adamw_mode=decoupled.pop(), fp32_optimizer_states=fp32_states)
