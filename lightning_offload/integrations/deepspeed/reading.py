"""Turn a config file or dict into plain values."""

import json
import os
import unicodedata
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import hjson
from pydantic import Field, FiniteFloat, TypeAdapter

from lightning_offload.integrations.deepspeed.keys import AUTO

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

_WORDS = {AUTO: AUTO, "true": True, "false": False}
_NUMBER_OR_TEXT: TypeAdapter[Any] = TypeAdapter(Annotated[int | FiniteFloat | str, Field(union_mode="left_to_right")])


def read_config(source: ConfigSource) -> dict[str, Any]:
    """Return a copy of the config with no nulls, and with quoted numbers and booleans unquoted."""
    values = _load(Path(source).expanduser()) if isinstance(source, str | os.PathLike) else source
    if not isinstance(values, Mapping):
        raise ValueError(f"It is {values!r:.60}, not an object. Give a dict, or the path of a file that holds {{...}}.")
    return _clean(values)


def _load(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"deepspeed_config: there is no file {str(path.absolute())!r}. Give a path or a dict.")
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
        if not text.strip():
            raise ValueError("The file is empty. Write the config in it as JSON.")
        if text.lstrip().startswith("```"):
            raise ValueError("The file starts with a Markdown fence. Remove the ``` lines.")
        # DeepSpeed reads Hjson, so configs in the wild have comments and trailing commas.
        return hjson.loads(text, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise ValueError(f"The file isn't Unicode text ({error}). Save it as UTF-8.") from None
    except hjson.HjsonDecodeError as error:
        raise ValueError(f"The file isn't valid JSON. {error}.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"The key {key!r} appears {count} times in one object. Keep one.")
    return dict(pairs)


def _clean(value: Any, key: str = "") -> Any:
    if isinstance(value, Mapping):
        return {str(name): _clean(item, str(name)) for name, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_clean(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str) and not key.endswith(("_path", "_name")):
        # YAML, for one, reads 1e-4 as text.
        text = unicodedata.normalize("NFKC", value).strip()
        return _WORDS.get(text.lower(), _NUMBER_OR_TEXT.validate_python(text))
    return value
