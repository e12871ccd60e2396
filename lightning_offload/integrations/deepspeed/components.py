"""Look up the `type` and check the `params` of a config's optimizer or scheduler."""

import inspect
from collections.abc import Collection, Iterable, Mapping
from types import ModuleType
from typing import Any, TypeVar

from lightning_offload.integrations.deepspeed.keys import nearest

T = TypeVar("T")


def subclasses_in(module: ModuleType, base: type[T]) -> dict[str, type[T]]:
    """Return the public subclasses of `base` that `module` offers, by name."""
    classes = inspect.getmembers(module, inspect.isclass)
    return {name: cls for name, cls in classes if issubclass(cls, base) and cls is not base and name[0] != "_"}


def arguments_of(cls: type) -> dict[str, Any]:
    """Return the defaults of the constructor's arguments by name, less the first: the parameters or the optimizer."""
    return {name: argument.default for name, argument in list(inspect.signature(cls).parameters.items())[1:]}


def look_up(section: str, name: str, choices: Mapping[str, T]) -> T:
    """Return the choice called `name`, in any letter case."""
    match = str(nearest(name, choices))
    if match.lower() != name.lower():
        raise ValueError(
            f"'{section}.type' is {name!r}, which isn't supported. Did you mean {match!r}? "
            f"For any other, remove {section!r} from the config and build it in configure_optimizers."
        )
    return choices[match]


def check_params(section: str, name: str, params: Iterable[str], known: Collection[str]) -> None:
    """Raise if `params` has a key that `name` doesn't take."""
    for key in params:
        if key not in known:
            clipping = key in ("max_grad_norm", "gradient_clipping")
            right = "gradient_clipping" if clipping else f"{section}.params.{nearest(key, known)}"
            raise ValueError(f"Unknown key {f'{section}.params.{key}'!r} for {name}. Did you mean {right!r}?")
