"""Progress bars for work that can take minutes."""

from collections.abc import Iterator, Sequence
from typing import Any

from tqdm.auto import tqdm

_DELAY_SECONDS = 1.0


def byte_bar(title: str, total: int | None, enabled: bool) -> "tqdm[Any]":
    """Return a bar that appears only if the work turns out to be long."""
    options: dict[str, Any] = {"unit": "B", "unit_scale": True, "unit_divisor": 1024, "leave": False}
    return tqdm(desc=title, total=total, disable=not enabled, delay=_DELAY_SECONDS, **options)


def track(title: str, items: Sequence[tuple[int, Any]], *, enabled: bool) -> Iterator[Any]:
    """Yield the items of (bytes, item) pairs under a bar."""
    if not items:
        return
    with byte_bar(title, sum(nbytes for nbytes, _ in items), enabled) as bar:
        for nbytes, item in items:
            yield item
            bar.update(nbytes)
