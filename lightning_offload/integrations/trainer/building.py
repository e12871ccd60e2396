"""Build or load a model that may not fit."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch.plugins import Precision

from lightning_offload.compat.lightning import empty_init as skipping_initialisation
from lightning_offload.engine import Engine
from lightning_offload.integrations.trainer.progress import byte_bar

# transformers would load on threads of its own, where no mode of this thread applies.
_SYNCHRONOUS_LOADING = "HF_DEACTIVATE_ASYNC_LOAD"


@contextmanager
def building(engine: Engine, precision: Precision, empty_init: bool | None, show_progress: bool) -> Iterator[None]:
    """Stand in for `Strategy.tensor_init_context`: new tensors go to RAM and then to disk, never to a device."""
    former, os.environ[_SYNCHRONOUS_LOADING] = os.environ.get(_SYNCHRONOUS_LOADING), "1"
    try:
        within_budget = with_progress(engine, "Building the model", show_progress)
        with skipping_initialisation(empty_init), precision.tensor_init_context(), within_budget:
            yield
    finally:
        if former is None:
            del os.environ[_SYNCHRONOUS_LOADING]
        else:
            os.environ[_SYNCHRONOUS_LOADING] = former


@contextmanager
def with_progress(engine: Engine, title: str, show_progress: bool) -> Iterator[None]:
    with byte_bar(title, None, show_progress) as bar, engine.build(bar.update):
        yield
