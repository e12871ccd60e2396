"""Run something around each of the user's hooks, through the Trainer's profiler, which is told of them all."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

from lightning.pytorch import Trainer

from lightning_offload.shadow import shadow

_OWNERS = ("[Callback]", "[LightningModule]", "[LightningDataModule]")


def around_hooks(trainer: Trainer, context: Callable[[], AbstractContextManager[None]]) -> AbstractContextManager[None]:
    """Return a context in which each hook of the module, the callbacks and the data module runs under `context()`."""
    profiler = trainer.profiler  # type: ignore[attr-defined]
    stock = profiler.profile

    @contextmanager
    def both(action_name: str) -> Iterator[Any]:
        with stock(action_name) as value, context():
            yield value

    return shadow(profiler, "profile", lambda action_name: (both if _is_hook(action_name) else stock)(action_name))


@cache
def _is_hook(action: str) -> bool:
    """Leave out the hooks that enclose a step, and those that prepare its batch."""
    name = action.rpartition(".")[2]
    return action.startswith(_OWNERS) and name.startswith("on_") and not name.endswith("_batch_transfer")
