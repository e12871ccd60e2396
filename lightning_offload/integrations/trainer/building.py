"""Build or load a model that may not fit, and restore a checkpoint's weights into one."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from lightning.fabric.utilities.init import _EmptyInit
from lightning.pytorch.plugins import Precision
from torch import Tensor, nn

from lightning_offload.engine.engine import Engine
from lightning_offload.integrations.trainer.progress import byte_bar
from lightning_offload.storage.host import is_borrowed
from lightning_offload.storage.tensors import has_storage, plain_torch

# The share of free RAM that new tensors may take. The rest is for the temporaries of whoever makes them.
SHARE = 0.5


@contextmanager
def building(engine: Engine, precision: Precision, empty_init: bool | None, show_progress: bool) -> Iterator[None]:
    """Stand in for `Strategy.tensor_init_context`: new tensors go to RAM and then to disk, never to a device."""
    # transformers would load on threads of its own, where no mode of this thread applies.
    synchronous_loading = patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")
    within_budget = spilling(engine, "Building the model", show_progress)
    with synchronous_loading, _EmptyInit(bool(empty_init)), precision.tensor_init_context(), within_budget:
        yield


@contextmanager
def spilling(engine: Engine, title: str, show_progress: bool) -> Iterator[None]:
    with byte_bar(title, None, show_progress) as bar, engine.spilling(SHARE, bar.update):
        yield


def sparing_borrowed(engine: Engine, model: nn.Module, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Prepare `model` and a state dict so that loading it writes to no weight that lies in the user's own file."""
    result = state_dict.copy()  # type: ignore[attr-defined]
    if hasattr(state_dict, "_metadata"):
        result._metadata = state_dict._metadata
    with plain_torch():
        for name, param in model.named_parameters(remove_duplicate=False):
            new = result.get(name)
            if isinstance(new, Tensor) and has_storage(param) and param.is_cpu and is_borrowed(param):
                with engine.host.reading(param), engine.host.reading(new):
                    same = new.dtype == param.dtype and torch.equal(new, param)
                if same:
                    result[name] = param  # Copying a tensor to itself does nothing.
                else:
                    engine.host.move([param], "disk")
    return result
