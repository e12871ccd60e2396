"""A config's `optimizer` as a torch optimizer."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adagrad, Adam, AdamW, Optimizer

from lightning_offload.integrations.deepspeed.algorithms import Group, Lamb, Lion, Muon
from lightning_offload.integrations.deepspeed.components import arguments_of, check_params, look_up, subclasses_in
from lightning_offload.integrations.deepspeed.keys import AUTO, KEEPS_FLOAT32, ignored, nearest
from lightning_offload.integrations.deepspeed.schema import Component

_CLASSES = subclasses_in(torch.optim, Optimizer) | {"Lamb": Lamb, "Lion": Lion, "Muon": Muon}
# The arguments of DeepSpeed's classes that ours lack, with their defaults.
_MEMORY = {"fp32_optimizer_states": True, "set_grad_none": True}
_ADAM = _MEMORY | {"adam_w_mode": True, "torch_adam": False, "bias_correction": True}
_SWITCHES: dict[type, dict[str, bool]] = {
    Adam: _ADAM,
    AdamW: _ADAM,
    Adagrad: _MEMORY | {"amsgrad": False},
    Lamb: {"amsgrad": False},
    Lion: _MEMORY,
    Muon: _MEMORY | {"adam_w_mode": True, "torch_adam": False, "per_head_muon": False},
}
_UNSUPPORTED = {
    "bias_correction": "torch's Adam always corrects the bias",
    "amsgrad": "this optimizer has no such variant",
    "per_head_muon": "each matrix is orthogonalized whole",
}
_MUON_RATES = {True: "muon_lr", False: "adam_lr"}
_MUON_KEYS = (*Muon.DEFAULTS[True], *Muon.DEFAULTS[False], *_MUON_RATES.values())


class OptimizerRecipe:
    """A checked `optimizer` section, with DeepSpeed's meanings. `ignored` says which of its keys have no effect."""

    def __init__(self, section: Component, cls: type[Optimizer] | None = None) -> None:
        self._class: Any = cls or look_up("optimizer", section.type, _CLASSES)
        self.is_muon = self._class is Muon
        self.ignored: list[str] = []
        params, switches = dict(section.params), _SWITCHES.get(self._class, {})
        known = [*(_MUON_KEYS if self.is_muon else arguments_of(self._class)), *switches]
        # DeepSpeed picks Muon's keys out by name, and hands those of any other optimizer to its constructor.
        for key in [key for key in params if self.is_muon and key not in (*known, "max_grad_norm")]:
            del params[key]
            reason = f"Muon has no such key. The nearest is {nearest(key, known)!r}."
            self.ignored.append(ignored(f"optimizer.params.{key}", reason))
        check_params("optimizer", section.type, params, known)
        self._auto = [key for key, value in params.items() if value == AUTO]
        self._options = {
            key: tuple(value) if isinstance(value, list) else value for key, value in params.items() if value != AUTO
        }
        self._apply({key: self._options.pop(key, default) for key, default in switches.items()}, switches)
        try:
            sample = nn.ParameterList([torch.zeros(1, 1), torch.zeros(1) if self.is_muon else torch.zeros(1, 1)])
            self.build([{"params": list(sample)}], sample)
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            raise ValueError(f"{section.type} doesn't accept 'optimizer.params' {self._options!r}: {error}") from None

    def _apply(self, switches: dict[str, Any], defaults: dict[str, bool]) -> None:
        for key, value in switches.items():
            if value not in (True, False):
                raise ValueError(f"'optimizer.params.{key}' is {value!r}. Write true or false.")
            if key in _UNSUPPORTED and value != defaults[key]:
                raise ValueError(
                    f"'optimizer.params.{key}': {str(value).lower()} would change the results and isn't supported:"
                    f" {_UNSUPPORTED[key]}. Remove the key."
                )
        if not switches.get("fp32_optimizer_states", True):
            self.ignored.append(ignored("optimizer.params.fp32_optimizer_states", KEEPS_FLOAT32))
        self._decoupled = switches.get("adam_w_mode", True)
        if self._class in (Adam, AdamW):
            # DeepSpeed's "Adam" decouples the weight decay unless told not to, and its "AdamW" has none by default.
            if self._decoupled:
                self._class = AdamW
            if not switches["torch_adam"]:
                self._options.setdefault("weight_decay", 0.0)

    def build(self, groups: Iterable[Group], model: nn.Module, max_update_norm: float | None = None) -> Optimizer:
        """Return the optimizer for the parameters in `groups`. Each group supplies its own "auto" values."""
        kept = ["params", "param_names", "name", *self._auto]
        groups = [{key: group[key] for key in kept if key in group} for group in map(_before_scheduling, groups)]
        if not self.is_muon:
            return self._class(groups, **self._options)
        hidden = {
            param
            for name, param in model.named_parameters()
            if len(_shape(param)) >= 2 and "embed" not in name.lower() and "lm_head" not in name.lower()
        }
        halves = [self._half(group, hidden, use_muon) for group in groups for use_muon in (True, False)]
        return Muon([half for half in halves if half["params"]], self._decoupled, max_update_norm)

    def _half(self, group: Group, hidden: set[nn.Parameter], use_muon: bool) -> Group:
        """Return the part of a group that Muon steps, or the part that its Adam does."""
        params = [param for param in group["params"] if param.requires_grad and (param in hidden) == use_muon]
        half = {key: value for key, value in (self._options | group).items() if key in Muon.DEFAULTS[use_muon]}
        if _MUON_RATES[use_muon] in self._options:
            half["lr"] = self._options[_MUON_RATES[use_muon]]
        if use_muon:
            params.sort(key=_shape, reverse=True)  # DeepSpeed's order, by which its weights are exported.
        return half | {"params": params, "use_muon": use_muon}

    @property
    def needs_module_lr(self) -> bool:
        """Whether the learning rate is "auto"."""
        return "lr" in self._auto


def torch_muon_recipe(section: Component, state: dict[str, Any]) -> OptimizerRecipe | None:
    """If torch's Muon saved `state`, return the section read as that class, which is how release 0.1.0 read it."""
    if not all("ns_coefficients" in group for group in state["param_groups"]):
        return None
    known = arguments_of(torch.optim.Muon)
    params = {key: value for key, value in section.params.items() if key in known}
    return OptimizerRecipe(section.model_copy(update={"params": params}), torch.optim.Muon)


def _shape(param: Tensor) -> torch.Size:
    return getattr(param, "ds_shape", param.shape)  # ZeRO-3 leaves an empty placeholder.


def _before_scheduling(group: Group) -> Group:
    # A scheduler changes "lr" as soon as it is built.
    return group | {"lr": group["initial_lr"]} if "initial_lr" in group else group
