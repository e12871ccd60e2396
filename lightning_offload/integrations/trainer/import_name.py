"""Tell someone who imports `pytorch_lightning` what to change. Its classes are copies, unrelated to `lightning`'s."""

import sys

from lightning.pytorch import Trainer

_REMEDY = "replace `pytorch_lightning` with `lightning.pytorch` in your imports"


def require_lightning(callback: object, trainer: object) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"{type(callback).__name__} needs the Trainer of the `lightning` package, but this one comes from"
            f" `{type(trainer).__module__.partition('.')[0]}`. To use it, {_REMEDY}."
        )


def repr_with_remedy(plugin: object) -> str:
    """Serve as `__repr__`. The other Trainer calls nothing else of a strategy or plugin: it quotes it and refuses."""
    if "pytorch_lightning" not in sys.modules:
        return object.__repr__(plugin)
    return f"<{type(plugin).__name__}: for the Trainer of `lightning` only, so {_REMEDY}>"
