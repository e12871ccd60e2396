"""Sizes, places, budgets and device maps, as users write them."""

import math
import re
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, Literal

import humanfriendly

Place = int | Literal["cpu", "disk"]

MIB = 2**20
MODES = ("auto", "balanced", "balanced_low_0", "sequential")

# humanfriendly reads any word by its first letter ("10 gigabits", "10Gi"), so the unit is checked here.
_SIZE = re.compile(
    r"(?P<number>(?:\d+\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*"
    r"(?:(?P<prefix>[kmgtp]i?)b?|(?P<word>(?:kilo|mega|giga|tera|kibi|mebi|gibi|tebi)?bytes?|b))?"
)
_DEVICE = re.compile(r"(?:(?!cpu|disk|meta)[a-z_]+:)?(\d+)")
_SMALLEST_BARE_NUMBER = 1025


class BudgetError(ValueError, RuntimeError):
    """The budget of `place` is too small. `smallest` is the least that works there, in bytes."""

    def __init__(self, message: str, place: Place, smallest: int) -> None:
        # Lightning's Tuner knows a batch that is too large by a RuntimeError with these words in its argument.
        super().__init__(f"{message} (A search for the batch size takes this as CUDA out of memory.)")
        self._message, self.place, self.smallest = message, place, smallest

    def __str__(self) -> str:
        return self._message

    def __reduce__(self) -> tuple[Any, ...]:
        # Spawned ranks hand their exceptions over by pickle.
        return type(self), (str(self), self.place, self.smallest)


def parse_size(size: str | int | float) -> int:
    """Return the bytes in `size`. "GB" is decimal and "GiB" binary, in any case; a bare number is bytes."""
    if isinstance(size, Real) and not isinstance(size, bool):
        return _bare_bytes(size, size)
    match = _SIZE.fullmatch(size.strip().lower()) if isinstance(size, str) else None
    if match is None:
        if isinstance(size, str) and "," in size:
            raise ValueError(f"The comma in the size {size!r} is ambiguous. Write '1.5GB' or '1500MB'.")
        raise ValueError(f"{size!r} is not a size. Write a number and a unit, such as '10GiB' or '512MB'.")
    unit = match["prefix"] + "b" if match["prefix"] else match["word"]
    if unit is None:
        return _bare_bytes(float(match["number"]), size)
    return int(float(match["number"]) * humanfriendly.parse_size(f"1 {unit}"))


def _bare_bytes(number: Any, written: object) -> int:
    if not math.isfinite(number) or number < 0:
        raise ValueError(f"{written!r} is not a size. Write a number and a unit, such as '10GiB' or '512MB'.")
    if 0 < number < _SMALLEST_BARE_NUMBER:
        raise ValueError(f"The size {written!r} has no unit, so it would mean bytes. Add one, as in '{number:g}GiB'.")
    return int(number)


def format_size(size: int) -> str:
    """Return `size` in binary units, to two decimals."""
    return humanfriendly.format_size(size, binary=True)


def format_budget(size: int) -> str:
    """Like `format_size`, but rounded up, so that the text is enough when it is given back as a budget."""
    unit = 1024 ** (max(size.bit_length() - 1, 0) // 10)
    return format_size(math.ceil(math.ceil(size * 100 / unit) * unit / 100))


def parse_place(place: object) -> Place:
    """Return the place that a device number, a `torch.device` or a name such as "cuda:0" or "CPU" stands for."""
    text = str(place).strip().lower()
    if text in ("cpu", "cpu:0"):
        return "cpu"
    if text == "disk":
        return "disk"
    if text in ("cuda", "xpu", "mps"):
        return 0
    if match := _DEVICE.fullmatch(text):
        return int(match[1])
    raise ValueError(f"{place!r} is not a place. Use a device number such as 0, 'cpu' or 'disk'.")


def parse_max_memory(max_memory: Mapping[Any, Any] | None, name: str = "max_memory") -> dict[Place, int]:
    """Return the sizes in `max_memory`, in bytes. Errors call the argument `name`."""
    if max_memory is None:
        return {}
    if not isinstance(max_memory, Mapping):
        raise ValueError(
            f"{name}={max_memory!r} names no place. Give each a size, as in {{0: '8GiB', 'cpu': '32GiB'}}."
        )
    budgets: dict[Place, int] = {}
    for key, size in max_memory.items():
        try:
            place, budget = parse_place(key), parse_size(size)
        except ValueError as error:
            raise ValueError(f"{name}[{key!r}]: {error}") from None
        if place in budgets:
            raise ValueError(f"{name} gives {place!r} two sizes. Keep one.")
        budgets[place] = budget
    return budgets


def parse_device_map(device_map: object) -> str | dict[str, Place]:
    """Return one of `MODES`, or a dict from names to places. A lone place stands for the whole model."""
    if isinstance(device_map, Mapping):
        return _parse_entries(device_map)
    if isinstance(device_map, str) and (mode := device_map.strip().lower().replace("-", "_")) in MODES:
        return mode
    try:
        return {"": parse_place(device_map)}
    except ValueError:
        raise ValueError(
            f"device_map={device_map!r} is not a device map. Use one of {', '.join(map(repr, MODES))}, "
            "or a dict such as {'encoder': 0, 'decoder': 'cpu', '': 'disk'}."
        ) from None


def _parse_entries(device_map: Mapping[Any, Any]) -> dict[str, Place]:
    if not device_map:
        raise ValueError("device_map is empty. Use 'auto', or give the whole model a place, as in {'': 'cpu'}.")
    entries: dict[str, Place] = {}
    for key, value in device_map.items():
        # YAML reads the name of a Sequential's child as a number.
        if isinstance(key, bool) or not isinstance(key, str | Integral):
            raise ValueError(f"The device_map key {key!r} is not text. Give the module's name, in quotes.")
        try:
            place = parse_place(value)
        except ValueError as error:
            raise ValueError(f"device_map[{key!r}]: {error}") from None
        if entries.setdefault(str(key).strip(), place) != place:
            raise ValueError(f"device_map gives {key!r} two places. Keep one.")
    return entries
