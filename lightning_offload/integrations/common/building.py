"""Make an engine, and build or load a model that may not fit."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins import CheckpointIO
from torch import nn

from lightning_offload.compat.lightning import empty_init as skipping_initialisation
from lightning_offload.engine import Engine, Settings
from lightning_offload.integrations.common import progress
from lightning_offload.integrations.common.checkpoint_io import StreamingCheckpointIO, streaming
from lightning_offload.planning.result import Plan

# transformers would load on threads of its own, where no mode of this thread applies.
_SYNCHRONOUS_LOADING = "HF_DEACTIVATE_ASYNC_LOAD"


def make_engine(
    settings: Settings,
    devices: Sequence[torch.device],
    local_ranks: int,
    show_progress: bool,
    root: str | None = None,
    on_plan: Callable[[Plan], None] = lambda plan: None,
) -> Engine:
    """The default offload folder lies under `root`, or in the working directory if that is a URL."""
    folder = Path(root if root and "://" not in root else ".").absolute() / "lightning-offload"
    return Engine(settings, devices, folder, partial(progress.track, enabled=show_progress), local_ranks, on_plan)


def checkpoint_io(stock: CheckpointIO, engine: Engine, show_progress: bool) -> CheckpointIO:
    """Return the plugin to use in place of `stock`. Ours saves and loads in the RAM that the engine leaves free."""
    io = streaming(stock)
    if isinstance(io, StreamingCheckpointIO):
        io.show_progress, io.scratch_folder = show_progress, engine.folder
        io.room = lambda: 0 if engine.is_tight else engine.free_ram()
    return io


def within_budget(engine: Engine, model: nn.Module) -> AbstractContextManager[None]:
    """Surround code that may copy or convert the model."""
    return nullcontext() if engine.fits_easily(model) else engine.build()


@contextmanager
def building(
    engine: Engine, precision: Callable[[], AbstractContextManager[Any]], empty_init: bool | None, show_progress: bool
) -> Iterator[None]:
    """Stand in for a strategy's `init_module`: new tensors go to RAM and then to disk, never to a device."""
    former, os.environ[_SYNCHRONOUS_LOADING] = os.environ.get(_SYNCHRONOUS_LOADING), "1"
    try:
        with (
            skipping_initialisation(empty_init),
            precision(),
            _with_progress(engine, "Building the model", show_progress),
        ):
            yield
    finally:
        if former is None:
            del os.environ[_SYNCHRONOUS_LOADING]
        else:
            os.environ[_SYNCHRONOUS_LOADING] = former


@contextmanager
def loading_weights(engine: Engine, model: nn.Module, state_dict: Any, show_progress: bool) -> Iterator[Any]:
    """Surround the loading of weights. Load the state dict that this gives, which spares the user's mapped files."""
    state_dict = copy.copy(state_dict)
    with _with_progress(engine, "Loading the weights", show_progress), engine.load():
        engine.spare_borrowed(model, state_dict)
        yield state_dict


def load_optimizer(engine: Engine, load_state_dict: Callable[[Any], None], state: Any) -> None:
    """Load an optimizer's state within the budget, and then move it to where the plan puts it."""
    with engine.build(), engine.load():
        load_state_dict(state)


@contextmanager
def _with_progress(engine: Engine, title: str, show_progress: bool) -> Iterator[None]:
    with progress.byte_bar(title, None, show_progress) as bar, engine.build(bar.update):
        yield
