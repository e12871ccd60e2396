"""Work under both of Lightning's import names. The classes of `pytorch_lightning` are copies of `lightning`'s."""

import sys
from typing import Any

from lightning.pytorch import Callback

_OTHER_NAMES = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}


def either(cls: type) -> tuple[Any, ...]:
    """Return a class of Lightning with its copy, if the user has imported that. Importing it here takes seconds."""
    root, package, *rest = cls.__module__.split(".")
    module = sys.modules.get(".".join([_OTHER_NAMES[f"{root}.{package}"], *rest]))
    return (cls,) if module is None else (cls, getattr(module, cls.__name__))


def inherits(instance: object, method: str, cls: type) -> bool:
    """Tell whether an object has this method from a class of Lightning, under either name."""
    return any(getattr(type(instance), method, None) is getattr(each, method) for each in either(cls))


class EitherCallback(Callback):
    """A callback for the Trainer of either name, which checks its class. The user may import that one after us."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        EitherCallback.__bases__ = either(Callback)
        return super().__new__(cls)


# LightningCLI checks the class before it makes an object.
EitherCallback.__bases__ = either(Callback)


def repr_with_remedy(plugin: object) -> str:
    """Serve as `__repr__`. The other Trainer calls nothing else of a strategy or plugin: it quotes it and refuses."""
    if "pytorch_lightning" not in sys.modules:
        return object.__repr__(plugin)
    return (
        f"<{type(plugin).__name__}: for the Trainer of `lightning` only, so replace `pytorch_lightning` with"
        " `lightning.pytorch` in your imports, or use OffloadCallback>"
    )
