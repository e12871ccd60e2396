"""Present the models of one Fabric to the engine as one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lightning_offload.compat.torch import never_compiled
from lightning_offload.engine import Engine, Settings
from lightning_offload.planning.blocks import split_model


def joined(models: Sequence[nn.Module]) -> nn.Module:
    """Several models become the children "0", "1", ... of one. A ModuleList would make them look like layers."""
    if len(models) == 1:
        return models[0]
    root = nn.Module()
    for index, model in enumerate(models):
        root.add_module(str(index), model)
    return root


def settings_for(models: Sequence[nn.Module], settings: Settings) -> Settings:
    """Apply each name in the settings to the models that have it. The others may be of a model that is yet to come."""
    if isinstance(settings.device_map, dict):
        places = {
            f"{index}.{name}".rstrip(".") if len(models) > 1 else name: place
            for index, names in enumerate(map(_names, models))
            for name, place in settings.device_map.items()
            if name in names
        }
        settings = replace(settings, device_map=places or "auto")
    if missing := _missing_classes(models, settings):
        present = [each for each in _listed(settings) if each not in missing]
        settings = replace(settings, no_split_module_classes=present or None)
    return settings


def require_all_names(models: Sequence[nn.Module], settings: Settings) -> None:
    """Raise the planner's error for a name in the settings that none of the models has."""
    places = settings.device_map if isinstance(settings.device_map, dict) else {}
    known = set().union(*map(_names, models))
    unknown = {name: place for name, place in places.items() if name not in known}
    if (classes := _missing_classes(models, settings)) or unknown:
        split_model(joined(models), classes or None, unknown or "auto")


def _names(model: nn.Module) -> set[str]:
    members = (model.named_modules, model.named_parameters, model.named_buffers)
    return {name for each in members for name, _ in each(remove_duplicate=False)}


def _listed(settings: Settings) -> list[str | type]:
    listed = settings.no_split_module_classes
    return [listed] if isinstance(listed, str | type) else list(listed or ())


def _missing_classes(models: Sequence[nn.Module], settings: Settings) -> list[str | type]:
    classes = {cls for model in models for module in model.modules() for cls in type(module).__mro__}
    return [each for each in _listed(settings) if each not in classes | {cls.__name__ for cls in classes}]


class Replica(nn.Module):
    """Stands where DistributedDataParallel would, so that Fabric treats the model alike and names are the same."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.syncs_gradients = self._buffers_due = True
        self.engine: Engine | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._sync_buffers()
        return self.module(*args, **kwargs)

    @never_compiled
    def _sync_buffers(self) -> None:
        if self._buffers_due and self.engine is not None and self.engine.replicas is not None:
            self.engine.replicas.broadcast(list(self.module.buffers()))
        self._buffers_due = torch.is_grad_enabled() and self.syncs_gradients

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"engine": None}
