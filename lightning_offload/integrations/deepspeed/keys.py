"""The keys that DeepSpeed 0.20 knows, and what each of them means here."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

AUTO = "auto"


class Use(Enum):
    """`HONOURED` keys act on both engines. `TUNING` keys leave the results alone, and only DeepSpeed reads them."""

    HONOURED = 1
    TUNING = 2


def _is_on(value: Any) -> bool:
    if isinstance(value, Mapping):
        parts = (part for part in value.values() if isinstance(part, Mapping))
        return _is_on(value["enabled"]) if "enabled" in value else any(map(_is_on, parts))
    return value not in (False, AUTO)


def _unless(*harmless: Any) -> Callable[[Any], bool]:
    return lambda value: (value.lower() if isinstance(value, str) else value) not in (AUTO, *harmless)


def _splits_tensors(section: Any) -> bool:
    return not isinstance(section, Mapping) or section.get("autotp_size", 0) not in (0, 1, AUTO)


@dataclass(frozen=True)
class _Feature:
    """A key that asks for something which this package's engine lacks. Switched off, it is merely unused."""

    why: str
    is_on: Callable[[Any], bool] = _is_on


class Refused(_Feature):
    """Training without it would give other results, so it is an error."""


class Ignored(_Feature):
    """It has no effect on the results under Lightning. Both engines leave it out, with a warning."""


class Lossy(_Feature):
    """It trades precision for memory or speed. DeepSpeed gets it, and this package's engine warns and is exact."""


def _all(use: Use | _Feature, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), use)


KEEPS_FLOAT32 = "The weights, gradients and optimizer state keep the model's own precision, which takes more memory."
_LOSS_SCALE = "loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis min_loss_scale"
_OFFLOAD = _all(Use.HONOURED, "device nvme_path") | _all(Use.TUNING, "buffer_count pin_memory")
_BF16 = {
    "enabled": Use.HONOURED,
    **_all(Use.TUNING, "immediate_grad_update check_grad_overflow"),
    **_all(Lossy(KEEPS_FLOAT32), "bf16_master_weights_and_grads bf16_optimizer_states"),
    **_all(Ignored("It is a key of 'fp16'."), f"{_LOSS_SCALE} auto_cast"),
}
_STAGE_3 = """prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters
    max_reuse_distance gather_16bit_weights_on_model_save module_granularity_threshold
    use_all_reduce_for_fetch_params allgather_sequential"""

KEYS: dict[str, Any] = {
    **_all(
        Use.HONOURED, "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping"
    ),
    "optimizer": _all(Use.HONOURED, "type params") | {"legacy_fusion": Use.TUNING},
    "scheduler": _all(Use.HONOURED, "type params"),
    "fp16": {
        **_all(Use.HONOURED, f"enabled {_LOSS_SCALE}"),
        "auto_cast": Use.TUNING,
        "fp16_master_weights_and_grads": Lossy(KEEPS_FLOAT32),
    },
    "torch_autocast": _all(Use.HONOURED, "enabled dtype") | {"lower_precision_safe_modules": Use.TUNING},
    "bf16": _BF16,
    "bfloat16": _BF16,
    "zero_optimization": {
        **_all(Use.HONOURED, "stage cpu_offload cpu_offload_param cpu_offload_params"),
        "offload_param": _OFFLOAD | _all(Use.TUNING, "buffer_size max_in_cpu"),
        "offload_optimizer": _OFFLOAD
        | _all(Use.TUNING, "pipeline_read pipeline_write fast_init ratio super_offload cpuadam_cores_perc"),
        **{prefix + name: Use.TUNING for name in _STAGE_3.split() for prefix in ("stage3_", "")},
        **_all(
            Use.TUNING,
            """contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce
            allgather_partitions allgather_bucket_size overlap_comm compute_grad_norm sub_group_size
            retain_gpu_grad_partition_until_step load_from_fp32_weights elastic_checkpoint cpu_offload_use_pin_memory
            stage3_gather_fp16_weights_on_model_save ignore_unused_parameters legacy_stage1 round_robin_gradients
            parameter_alignment zero_hpz_partition_size memory_efficient_linear pipeline_loading_checkpoint
            override_module_apply log_trace_cache_warnings enable_sanity_checks leaf_module reflow
            save_muon_momentum_buffer_in_memory""",
        ),
        **_all(
            Lossy("Weights and gradients aren't quantized."),
            "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients",
        ),
        **_all(
            Ignored("DeepSpeed has removed it."), "mics_shard_size mics_hierarchical_params_gather zeropp_loco_param"
        ),
        "zenflow": Refused("it puts off the update of most weights", _unless(False)),
    },
    "aio": _all(
        Use.TUNING, "block_size queue_depth intra_op_parallelism thread_count single_submit overlap_events use_gds"
    ),
    "activation_checkpointing": _all(
        Use.TUNING,
        """partition_activations number_checkpoints contiguous_memory_optimization synchronize_checkpoint_boundary
        profile cpu_checkpointing""",
    ),
    "data_types": {
        **_all(Use.TUNING, "grad_accum_dtype param_dtype keep_in_fp32_modules"),
        "buffer_dtype": Lossy("Buffers keep their own precision.", _unless("fp32", "float32", "torch.float32")),
    },
    **_all(
        Use.TUNING,
        """steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers disable_python_gc
        disable_allgather allgather_size prescale_gradients gradient_predivide_factor communication_data_type
        seq_parallel_communication_data_type zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
        vocabulary_size checkpoint datastates_ckpt compile flops_profiler comms_logger tensorboard wandb comet
        csv_monitor use_data_before_expert_parallelism data_parallel_size""",
    ),
    "deterministic_mode": Lossy("For repeatable runs, pass Trainer(deterministic=True)."),
    "dataloader_drop_last": Ignored("It is for DeepSpeed's own dataloader. Pass drop_last=True to yours."),
    "managed_gradient_accumulation": Ignored("The Trainer decides when to step.", _unless(True)),
    "pipeline": Ignored("It is only for a PipelineModule.", bool),
    "hybrid_engine": Ignored("It only speeds up generation."),
    "autotuning": Ignored("It is for DeepSpeed's launcher."),
    **_all(Ignored("DeepSpeed has removed it."), "nebula graph_harvesting sparse_gradients eigenvalue"),
    "sparse_attention": Ignored("The model decides how it attends.", bool),
    "gradient_allreduce_op": Refused("gradients are averaged over the processes, not summed", _unless("mean")),
    "sequence_parallel_size": Refused("each process gets whole sequences of its own", _unless(1)),
    "tensor_parallel": Refused("each process gets batches of its own", _splits_tensors),
    "expert_parallel": Refused("it replaces the model's expert layers"),
    "amp": Refused("it is Apex's mixed precision, in whose place there are 'fp16' and 'bf16'"),
    "elasticity": Refused("it chooses the batch size"),
    **_all(Refused("it changes which tokens are trained on"), "data_efficiency curriculum_learning"),
    "progressive_layer_drop": Refused("it skips layers"),
    "weight_quantization": Refused(
        "it quantizes the model", lambda section: isinstance(section, Mapping) and "quantized_initialization" in section
    ),
    **_all(
        Refused("it quantizes or prunes the model"),
        "quantization hifloat8 low_precision quantize_training compression_training",
    ),
}
# In these DeepSpeed refuses a key that it doesn't know. Everywhere else it passes over one in silence.
_STRICT = ("fp16.", "bf16.", "bfloat16.", "zero_optimization.")


@dataclass
class Findings:
    """The paths of the keys that only DeepSpeed reads, and a sentence for each key that is worth a warning."""

    unused: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    lossy: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def ignored(path: str, reason: str) -> str:
    """Return the sentence that warns of a key without effect."""
    return f"{path!r} is ignored. {reason}"


def check_keys(config: Mapping[str, Any]) -> tuple[dict[str, Any], Findings]:
    """Return the config without the keys that neither engine reads, or raise an error that names each bad key."""
    findings = Findings()
    kept = _sift(config, KEYS, "", findings)
    if findings.faults:
        raise ValueError("\n".join(findings.faults))
    return kept, findings


def _sift(section: Mapping[str, Any], known: Mapping[str, Any], prefix: str, findings: Findings) -> dict[str, Any]:
    """Return the keys of one section that an engine reads, and add to `findings` what there is to say of each key."""
    kept = {}
    for key, value in section.items():
        path, use = prefix + key, known.get(key)
        if use is None:
            meant = _meant(key, prefix, known)
            if meant and prefix.startswith(_STRICT):
                findings.faults.append(f"Unknown key {path!r}. Did you mean {meant}?")
            else:
                hint = f" Did you mean {meant}?" if meant else ""
                findings.ignored.append(ignored(path, f"DeepSpeed has no such key.{hint}"))
        elif isinstance(use, _Feature) and not use.is_on(value):
            findings.unused.append(path)  # Not kept, since DeepSpeed refuses a key that it has removed even when off.
        elif isinstance(use, Refused):
            findings.faults.append(f"{path!r} would change the results and isn't supported: {use.why}. Remove the key.")
        elif isinstance(use, Ignored):
            findings.ignored.append(ignored(path, use.why))
        elif key in ("optimizer", "scheduler") and isinstance(value, Mapping) and value and "type" not in value:
            findings.ignored.append(ignored(path, f"It has no 'type', so the module's {key} is used."))
        elif isinstance(use, dict) and isinstance(value, Mapping):
            kept[key] = _sift(value, use, f"{path}.", findings)
        elif isinstance(use, dict) and path != "zero_optimization":  # which may be a bare true or false
            findings.faults.append(
                f"{path!r} is {value!r}, but must be an object with keys such as {next(iter(use))!r}."
            )
        else:
            kept[key] = value
            if isinstance(use, Lossy):
                findings.lossy.append(ignored(path, use.why))
            elif use is Use.TUNING:
                findings.unused.append(path)
    return kept


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.0) -> str | None:
    """Return the choice most like `word`, whatever the letter case."""
    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def _meant(key: str, prefix: str, siblings: Iterable[str]) -> str | None:
    """Return the quoted paths of the key that this one is a slip for, or that it has if it is misplaced."""
    homes: dict[str, list[str]] = {}
    for path in _paths(KEYS):
        homes.setdefault(path.rpartition(".")[2], []).append(path)
    homes |= {name: [prefix + name] for name in siblings}
    for name in ("lr", "betas", "eps", "weight_decay"):
        homes[name] = [f"optimizer.params.{name}"]
    # A slip in a key of this section is likelier than a slip in a key that is misplaced as well.
    meant = key if key in homes else nearest(key, siblings, cutoff=0.8) or nearest(key, homes, cutoff=0.85)
    return meant and " or ".join(map(repr, homes[meant]))


def _paths(known: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, use in known.items():
        if not (prefix and isinstance(use, Ignored)):
            yield prefix + key
        if isinstance(use, dict) and key != "bfloat16":
            yield from _paths(use, f"{prefix}{key}.")
