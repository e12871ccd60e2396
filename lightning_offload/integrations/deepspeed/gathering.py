"""Gather ZeRO's shards into the state dicts of an ordinary checkpoint."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_offload.compat.deepspeed import link_optimizer_state

# Entries of a group that only DeepSpeed's wrappers and optimizers have.
_PRIVATE_KEYS = ("params", "bias_correction")


class Gatherer:
    """Collects one tensor at a time. Every rank must make the same calls, and rank zero gets the values.

    Args:
        engine: The DeepSpeed engine.
        groups: The parameters of each of its optimizer's groups, as they were before ZeRO flattened them.
        scratch: On rank zero, a folder in which the tensors wait, so that they needn't fit in RAM together.
    """

    def __init__(self, engine: Any, groups: list[list[Tensor]], scratch: Path | None) -> None:
        self._engine = engine
        self._groups = groups
        self._optimizer: Any = getattr(engine.optimizer, "optimizer", engine.optimizer)
        self._scratch = scratch
        self._files = 0
        self._trained = {param for group in groups for param in group}
        # Without ZeRO the optimizer holds each parameter, or a float32 copy of it, whole and in order.
        self._masters: dict[Tensor, Tensor] = {}
        if groups and not engine.zero_optimization():
            for params, group in zip(groups, self._optimizer.param_groups, strict=True):
                self._masters.update(zip(params, group["params"], strict=True))

    def weights(self) -> dict[str, Any]:
        """Return the module's state dict, with the float32 master of each trained weight."""
        state = self._engine.module.state_dict(keep_vars=True)
        params = dict.fromkeys(value for value in state.values() if isinstance(value, nn.Parameter))
        whole = {param: self._weight(param) for param in params}  # so that tied weights stay tied
        state.update({key: whole[value] for key, value in state.items() if isinstance(value, nn.Parameter)})
        return state

    def optimizer_state(self) -> dict[str, Any]:
        """Return what `state_dict()` would give for the same optimizer without ZeRO."""
        if self._engine.zero_optimization_stage() in (1, 2):
            link_optimizer_state(self._engine.optimizer)
        state, groups, count = {}, [], 0
        for params, group in zip(self._groups, self._optimizer.param_groups, strict=True):
            indices = list(range(count, count := count + len(params)))
            groups.append(
                {key: value for key, value in group.items() if key not in _PRIVATE_KEYS} | {"params": indices}
            )
            for index, param in zip(indices, params, strict=True):
                if entries := self._state_of(param):
                    state[index] = entries
        return {"state": state, "param_groups": groups}

    def _weight(self, param: Tensor) -> Tensor:
        import deepspeed

        if param in self._masters:
            return self._via_disk(self._masters[param])
        if param in self._trained and param.requires_grad:
            return self._via_disk(deepspeed.utils.safe_get_full_fp32_param(param))
        with deepspeed.zero.GatheredParameters([param]):
            return self._via_disk(param)

    def _state_of(self, param: Tensor) -> dict[str, Any]:
        import deepspeed

        states = self._optimizer.state
        if self._masters:
            entries = dict(states.get(self._masters[param], {}))
        else:
            # All the flat shards step together, so any of them has the keys and the counters.
            entries = dict(next(filter(None, states.values()), {})) if param.requires_grad else {}
            for key, value in entries.items():
                if isinstance(value, Tensor) and value.ndim:
                    entries[key] = self._via_disk(deepspeed.utils.safe_get_full_optimizer_state(param, key))
        if "step" in entries:
            entries["step"] = torch.tensor(float(entries["step"]))
        return entries

    def _via_disk(self, tensor: Tensor) -> Tensor:
        """Return the tensor mapped from a scratch file on rank zero, and without its values on the other ranks."""
        if self._scratch is None:
            return torch.empty_like(tensor, device="meta")
        self._files += 1
        file = self._scratch / str(self._files)
        # A copy, since saving a view would write the whole flat buffer.
        torch.save(tensor.detach().to("cpu", copy=True), file)
        return torch.load(file, mmap=True)
