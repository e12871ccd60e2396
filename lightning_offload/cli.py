"""The `lightning-offload` command."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_offload.planning.dry_run import PRECISIONS, plan
from lightning_offload.planning.sizes import MODES, BudgetError

_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer] | None] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "adafactor": torch.optim.Adafactor,
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
    "sgd": torch.optim.SGD,
    "sgd-momentum": partial(torch.optim.SGD, momentum=0.9),
    "none": None,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status: 1 if a budget is too small, 2 for any other bad input."""
    args = _parser().parse_args(argv)
    try:
        options = {
            name: _pairs(getattr(args, name)) for name in ("device_map", "max_memory", "activations", "overhead")
        }
        result = plan(
            _build_on_meta(args.model),
            optimizer=_OPTIMIZERS[args.optimizer],
            precision=args.precision,
            no_split_module_classes=args.no_split and args.no_split.replace(",", " ").split(),
            **options,
        )
    except ValueError as error:
        print(f"lightning-offload: {error}", file=sys.stderr)
        if args.json and isinstance(error, BudgetError):
            print(json.dumps({"error": str(error), "place": error.place, "smallest": error.smallest}))
        return 1 if isinstance(error, BudgetError) else 2
    if args.json:
        print(json.dumps(result.to_dict(), indent=2))
        return 0
    print(result)
    if missing := [f"--{name}" for name in ("activations", "overhead") if options[name] is None]:
        print(f"Not counted: {' and '.join(missing)}. A real run needs that memory too, and measures it.")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lightning-offload", description="Train models that don't fit in memory.")
    about = "Show where a Hugging Face model's training state would live. Only its config is read."
    command = parser.add_subparsers(dest="command", required=True).add_parser("plan", help=about, description=about)
    option = command.add_argument
    option("model", metavar="MODEL", help="a Hugging Face name, a folder, or a config.json")
    option("--max-memory", metavar="SIZES", help="such as 0=24GiB,cpu=64GiB (default: what is free on this machine)")
    option("--device-map", default="auto", metavar="MAP", help=f"{', '.join(MODES)}, or such as lm_head=0,model=cpu")
    option("--optimizer", default="adamw", type=str.lower, choices=_OPTIMIZERS, help="none plans inference")
    option("--precision", default="32-true", help=f"{', '.join(PRECISIONS)} (default: %(default)s)")
    option("--activations", metavar="SIZE", help="memory to set aside in each place that computes, such as 4GiB")
    option("--overhead", metavar="SIZES", help="what the process holds anyway, such as 0=1GiB,cpu=1GiB")
    option("--no-split", metavar="CLASSES", help="module classes to keep whole (default: the model's own list)")
    option("--json", action="store_true", help="print the plan as JSON")
    return parser


def _pairs(text: str | None) -> Any:
    """Read "a=1,b=2" or a JSON object as a dict. Any other text is a single value."""
    if text is not None and text.lstrip().startswith("{"):
        try:
            pairs = json.loads(text, object_pairs_hook=list)
        except json.JSONDecodeError as error:
            raise ValueError(f"{text!r} is not JSON ({error}). Quote its keys, or write key=value pairs.") from None
    elif text is not None and "=" in text:
        # Only a separator before the next key splits, so that "1,5GB" is reported as the size that it was typed as.
        entries = re.split(r"[,;\s]+(?=[^,;=\s]+\s*=)|\s*[,;]\s*(?==)", text.strip(" ,;"))
        pairs = [[part.strip() for part in entry.partition("=")[::2]] for entry in entries]
    else:
        return text
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"{text!r} names a key twice. Keep one.")
    return dict(pairs)


def _build_on_meta(name: str) -> nn.Module:
    """Build the float32 model that a config describes, without weights and without running any code of its own."""
    if find_spec("transformers") is None:
        raise ValueError("Reading a Hugging Face model needs transformers. Run `pip install transformers`.")
    import transformers

    path = Path(name).expanduser()
    if path.is_dir() and not (path / "config.json").exists():
        raise ValueError(f"The folder {name!r} has no config.json. Give the folder that save_pretrained() wrote.")
    if not path.exists() and (path.is_absolute() or name.startswith(".")):
        raise ValueError(f"{name!r} does not exist. Give a Hugging Face name, a folder, or a config.json.")
    try:
        config = transformers.AutoConfig.from_pretrained(path if path.exists() else name, trust_remote_code=False)
        architecture = next(iter(config.architectures or ()), None)
        with torch.device("meta"):
            model = getattr(transformers, architecture)(config) if architecture else _base_model(config)
    except Exception as error:  # A bad config fails inside the model's constructor, with any type of error.
        cause = f" ({error.__context__})" if isinstance(error.__context__, ValueError) else ""
        raise ValueError(f"Can't build a model from {name!r}: {error}{cause}") from error
    return model.float()


def _base_model(config: Any) -> nn.Module:
    from transformers import AutoModel

    print("lightning-offload: the config lists no 'architectures', so the model has no head.", file=sys.stderr)
    return AutoModel.from_config(config)
