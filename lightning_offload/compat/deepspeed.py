"""DeepSpeed's private names. Each function makes up for something that DeepSpeed 0.20 leaves undone."""

import shutil
from pathlib import Path
from typing import Any

import torch


def link_optimizer_state(zero: Any) -> None:
    """Let `safe_get_full_optimizer_state` find the state of every parameter under ZeRO 1 and 2.

    DeepSpeed links parameters to their state once the first group has stepped, and so misses the other groups.
    """
    zero._hp_optimizer_states_linked = False
    zero._lazy_init_hp_params_optimizer_state()


def load_nvme_checkpoint(engine: Any, folder: str, tag: str, *, strict: bool) -> dict[str, Any]:
    """Restore an engine whose optimizer state is on NVMe, and return Lightning's part of the checkpoint.

    DeepSpeed copies the swap files back and stops there. The new optimizer has no state yet, so it would overwrite the
    moments with zeros, and the shards that were too small to swap would keep their initial weights.
    """
    zero = engine.optimizer
    ranks = len(list(Path(folder, tag).glob("*_optim_states.pt")))
    if ranks != engine.world_size:
        raise ValueError(
            f"The checkpoint {folder!r} was written by {ranks} processes, and DeepSpeed can't "
            f"resume it on {engine.world_size}. Use as many as before."
        )
    _, checkpoint = engine.load_checkpoint(folder, tag, load_module_strict=strict, load_lr_scheduler_states=False)
    shard = engine._get_all_zero_checkpoints(folder, tag)[engine.global_rank]
    zero.loss_scaler = shard["loss_scaler"]
    saved = shard["optimizer_state_dict"]
    for group, saved_group in zip(zero.optimizer.param_groups, saved["param_groups"], strict=True):
        group.update({key: value for key, value in saved_group.items() if key != "params"})
    files = Path(folder, tag, "offloaded_tensors", f"rank{engine.global_rank:02d}")
    for index, (flat, saved_flat) in enumerate(
        zip(zero.fp32_partitioned_groups_flat, shard["fp32_flat_groups"], strict=True)
    ):
        state = zero.optimizer.state[flat] = saved["state"].get(index, {})
        if zero._swappable_optimizer_subgroup(index):
            _adopt_files(zero.optimizer_swapper, flat, saved_flat.ds_id, state, files)
        else:
            flat.data.copy_(saved_flat)
    # Small parameters stay gathered between steps, so they must be gathered anew.
    zero.checkpoint_event_prologue()
    zero.reset_swap_buffers()
    zero.checkpoint_event_epilogue()
    return checkpoint


def _adopt_files(swapper: Any, flat: Any, saved_id: str, state: dict[str, Any], files: Path) -> None:
    # A swapped tensor was saved empty.
    swapped: dict[str, Any] = {
        key: value for key, value in state.items() if torch.is_tensor(value) and not value.numel()
    }
    for key, tensor in swapped.items():
        tensor.ds_id = f"{key}-{flat.ds_id}"
    info = swapper._get_param_swap_info(flat)
    if swapped:
        info.add_state_tensors(list(swapped.values()))
    # Files are named by a counter of all the parameters that a process has made, so the names may have changed.
    if saved_id != flat.ds_id:
        for path in map(Path, info.get_swap_paths()):
            shutil.copyfile(files / path.name.replace(flat.ds_id, saved_id), path)
