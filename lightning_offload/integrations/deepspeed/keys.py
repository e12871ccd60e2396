"""The keys that DeepSpeed 0.20 knows, and what each of them means here."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

AUTO = "auto"


class Use(Enum):
    """`HONOURED` keys act on both engines. `TUNING` keys leave the results alone, and only DeepSpeed reads them."""

    HONOURED = 1
    TUNING = 2


@dataclass(frozen=True)
class Refused:
    """A key that changes the results in a way that isn't supported, unless it is off or has a `harmless` value."""

    harmless: tuple[Any, ...] = ()

    def allows(self, value: Any) -> bool:
        if isinstance(value, Mapping):
            return not value or value.get("enabled", True) is False
        return value in (False, AUTO, *self.harmless)


def _all(use: Use | Refused, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), use)


_FP32 = Refused(("fp32", "float32", "torch.float32"))
_OFFLOAD = _all(Use.HONOURED, "device nvme_path") | _all(Use.TUNING, "buffer_count pin_memory")
_BF16 = {
    "enabled": Use.HONOURED,
    **_all(Use.TUNING, "immediate_grad_update check_grad_overflow"),
    **_all(Refused(), "bf16_master_weights_and_grads bf16_optimizer_states"),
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
        **_all(
            Use.HONOURED,
            "enabled loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis min_loss_scale",
        ),
        "auto_cast": Use.TUNING,
        "fp16_master_weights_and_grads": Refused(),
    },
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
            Refused(),
            "zenflow zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients",
        ),
    },
    "aio": _all(
        Use.TUNING, "block_size queue_depth intra_op_parallelism thread_count single_submit overlap_events use_gds"
    ),
    "activation_checkpointing": _all(
        Use.TUNING,
        """partition_activations number_checkpoints contiguous_memory_optimization synchronize_checkpoint_boundary
        profile cpu_checkpointing""",
    ),
    "data_types": {"grad_accum_dtype": Use.TUNING, "buffer_dtype": _FP32}
    | _all(Refused(), "param_dtype keep_in_fp32_modules"),
    **_all(
        Use.TUNING,
        """steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers disable_python_gc
        disable_allgather allgather_size prescale_gradients gradient_predivide_factor communication_data_type
        seq_parallel_communication_data_type zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
        vocabulary_size checkpoint datastates compile flops_profiler comms_logger tensorboard wandb comet csv_monitor
        use_data_before_expert_parallelism""",
    ),
    "gradient_allreduce_op": Refused(("mean",)),
    "managed_gradient_accumulation": Refused((True,)),
    "sequence_parallel_size": Refused((1,)),
    **_all(
        Refused(),
        """torch_autocast amp dataloader_drop_last deterministic_mode pipeline tensor_parallel expert_parallel
        hybrid_engine autotuning elasticity data_efficiency curriculum_learning progressive_layer_drop eigenvalue
        compression_training quantize_training weight_quantization sparse_attention sparse_gradients nebula
        graph_harvesting""",
    ),
}


def check_keys(section: Mapping[str, Any], known: Mapping[str, Any] = KEYS, prefix: str = "") -> list[str]:
    """Raise on unknown, misplaced and refused keys. Return the paths of those that only tune DeepSpeed."""
    tuning, faults = [], []
    for key, value in section.items():
        path, use = prefix + key, known.get(key)
        if use is None:
            faults.append(f"Unknown key {path!r}. {_nearest_path(key, prefix, known)}")
        elif isinstance(use, Refused) and not use.allows(value):
            faults.append(f"{path!r}: {value!r} would change the results and isn't supported. Remove the key.")
        elif isinstance(use, dict) and isinstance(value, Mapping):
            try:
                tuning += check_keys(value, use, f"{path}.")
            except ValueError as error:
                faults.append(str(error))
        elif isinstance(use, dict) and path != "zero_optimization":  # which may be a bare true or false
            faults.append(f"{path!r} is {value!r}, but must be an object with keys such as {next(iter(use))!r}.")
        elif use is Use.TUNING or isinstance(use, Refused):
            tuning.append(path)
    if faults:
        raise ValueError("\n".join(faults))
    return tuning


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.0) -> str | None:
    """Return the choice most like `word`, whatever the letter case."""
    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def _nearest_path(key: str, prefix: str, siblings: Iterable[str]) -> str:
    homes: dict[str, list[str]] = {}
    for path in _paths(KEYS):
        homes.setdefault(path.rpartition(".")[2], []).append(path)
    homes |= {name: [prefix + name] for name in siblings}
    for name in ("lr", "betas", "eps", "weight_decay"):
        homes[name] = [f"optimizer.params.{name}"]
    # A slip in a key of this section is likelier than a slip in a key that is misplaced as well.
    meant = key if key in homes else nearest(key, siblings, cutoff=0.75) or nearest(key, homes, cutoff=0.7)
    if meant is None:
        return f"The nearest is {prefix + str(nearest(key, siblings))!r}. Correct the key or remove it."
    return f"Did you mean {' or '.join(map(repr, homes[meant]))}?"


def _paths(known: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, use in known.items():
        yield prefix + key
        if isinstance(use, dict) and key != "bfloat16":
            yield from _paths(use, f"{prefix}{key}.")
