"""Keep a precision plugin from reading every `.grad`, which would be right but cost passes over the disk."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from lightning.pytorch.plugins import DoublePrecision, HalfPrecision, Precision
from torch.optim import Optimizer

from lightning_offload.gradient_math import GradientMath
from lightning_offload.integrations.common.import_name import inherits
from lightning_offload.integrations.common.scaling import unscaling_through
from lightning_offload.shadow import shadow

_METHODS = ("clip_grad_by_norm", "clip_grad_by_value")


class ClipsThroughEngine(Precision):
    """Clips as `Precision` does, but asks `gradients` in place of reading each `.grad`."""

    #: The only way to the gradients. During a run the engine puts its own here.
    gradients = GradientMath()

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: int | float) -> None:
        self.gradients.clip_norm(list(self.main_params(optimizer)), clip_val)

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: int | float) -> None:
        self.gradients.clamp(list(self.main_params(optimizer)), clip_val)


class OffloadHalfPrecision(ClipsThroughEngine, HalfPrecision):
    pass


class OffloadDoublePrecision(ClipsThroughEngine, DoublePrecision):
    pass


_SUBCLASSES = {
    Precision: ClipsThroughEngine,
    HalfPrecision: OffloadHalfPrecision,
    DoublePrecision: OffloadDoublePrecision,
}


def with_clipping_through_engine(plugin: Precision) -> Precision:
    """Return our subclass in place of one of Lightning's plugins that has no scaler, and any other unchanged."""
    if (subclass := _SUBCLASSES.get(type(plugin))) is not None:
        plugin = copy.copy(plugin)
        plugin.__class__ = subclass
    return plugin


@contextmanager
def using(gradients: GradientMath, plugin: Precision) -> Iterator[None]:
    """Have `plugin` clip and unscale through `gradients` for a while.

    A plugin of the user's own class, or that of the callback's Trainer, is patched only where it has kept the default.
    """
    with ExitStack() as stack:
        stack.enter_context(shadow(plugin, "gradients", gradients))
        for name in _METHODS:
            if inherits(plugin, name, Precision):
                stack.enter_context(shadow(plugin, name, partial(getattr(ClipsThroughEngine, name), plugin)))
        stack.enter_context(unscaling_through(gradients, plugin))
        yield
