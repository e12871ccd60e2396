"""Replace an attribute of one object for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def shadow(owner: object, name: str, value: Any) -> Iterator[None]:
    """Put `value` in the instance dict of `owner`, where it hides a method or a registered tensor of that name."""
    attributes = vars(owner)
    former = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if former is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = former
