"""A config's `optimizer` as a `torch.optim` optimizer."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Adam, AdamW, Optimizer

from lightning_offload.integrations.deepspeed.components import arguments_of, check_params, look_up, subclasses_in
from lightning_offload.integrations.deepspeed.keys import AUTO
from lightning_offload.integrations.deepspeed.schema import Component

# Arguments of DeepSpeed's Adam that torch's lacks.
_ADAM_SWITCHES = {
    "adam_w_mode": True,
    "torch_adam": False,
    "bias_correction": True,
    "fp32_optimizer_states": True,
    "set_grad_none": True,
}


class OptimizerRecipe:
    """A checked `optimizer` section, with DeepSpeed's meanings."""

    def __init__(self, section: Component) -> None:
        self._class: Any = look_up("optimizer", section.type, subclasses_in(torch.optim, Optimizer))
        is_adam = self._class in (Adam, AdamW)
        known = [*arguments_of(self._class), *(_ADAM_SWITCHES if is_adam else ())]
        check_params("optimizer", section.type, section.params, known)
        self._auto = [key for key, value in section.params.items() if value == AUTO]
        self._options = {key: value for key, value in section.params.items() if value != AUTO}
        if is_adam:
            self._translate_adam()
        try:
            self.build([{"params": [torch.zeros(1, 1)]}])
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            raise ValueError(f"{section.type} doesn't accept 'optimizer.params' {self._options!r}: {error}") from None

    def _translate_adam(self) -> None:
        switches = {key: self._options.pop(key, default) for key, default in _ADAM_SWITCHES.items()}
        for key, value in switches.items():
            if value not in (True, False):
                raise ValueError(f"'optimizer.params.{key}' is {value!r}. Write true or false.")
        for key in ("bias_correction", "fp32_optimizer_states"):
            if not switches[key]:
                raise ValueError(
                    f"'optimizer.params.{key}': false would change the results and isn't supported. Remove the key."
                )
        # DeepSpeed's "Adam" decouples the weight decay unless told not to, and its "AdamW" has none by default.
        if switches["adam_w_mode"]:
            self._class = AdamW
        if not switches["torch_adam"]:
            self._options.setdefault("weight_decay", 0.0)

    def build(self, groups: Iterable[dict[str, Any]]) -> Optimizer:
        """Return the optimizer for the parameters in `groups`. Each group supplies its own "auto" values."""
        kept = ["params", "param_names", "name", *self._auto]
        groups = [{key: group[key] for key in kept if key in group} for group in map(_before_scheduling, groups)]
        options = {key: tuple(value) if isinstance(value, list) else value for key, value in self._options.items()}
        return self._class(groups, **options)

    @property
    def needs_module_lr(self) -> bool:
        """Whether the learning rate is "auto"."""
        return "lr" in self._auto


def _before_scheduling(group: dict[str, Any]) -> dict[str, Any]:
    # A scheduler changes "lr" as soon as it is built.
    return group | {"lr": group["initial_lr"]} if "initial_lr" in group else group
