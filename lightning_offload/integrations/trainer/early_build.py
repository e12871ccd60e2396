"""Say so when a model was built where the budget couldn't apply."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch import nn

from lightning_offload.engine import Engine
from lightning_offload.planning.sizes import format_size
from lightning_offload.storage.gauge import peak_of_process

_peak_after_last_run = 0


@contextmanager
def noticing_early_builds(engine: Engine, model: nn.Module) -> Iterator[None]:
    """Surround a run. A peak is told once, and one that an earlier run has left is not the model's."""
    global _peak_after_last_run
    if (peak := engine.passed_in_building(model)) > _peak_after_last_run:
        rank_zero_warn(
            f"The process held {format_size(peak)} before the Trainer had the model, which is over max_memory['cpu']"
            f" ({format_size(engine.budgets['cpu'])}). The budget applies from here on. To have it apply while the"
            " model is built or loaded, do that in configure_model(), or under `with trainer.init_module():`."
        )
    try:
        yield
    finally:
        _peak_after_last_run = peak_of_process()
