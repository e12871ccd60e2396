"""The `lightning-offload` command."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_offload.planning.dry_run import PRECISIONS, plan
from lightning_offload.planning.machine import MACHINES
from lightning_offload.planning.recipes import OPTIMIZERS, QUANTIZATIONS
from lightning_offload.planning.sizes import MODES, BudgetError

_AS_THEY_ARE = ("batch_size", "sequence_length", "accumulate_grad_batches", "quantize", "machine", "offload_folder")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status: 1 if a budget is too small, 2 for any other bad input."""
    argv = sys.argv[1:] if argv is None else argv
    # LightningCLI and Hugging Face's scripts write options with underscores.
    words = (re.sub(r"^--\w+", lambda flag: flag[0].replace("_", "-"), word) for word in argv)
    args = _parser().parse_args(list(words))
    try:
        if args.lora_targets and args.lora is None:
            raise ValueError("--lora-targets needs a rank. Add one, as in --lora 16.")
        options = {
            name: _pairs(getattr(args, name)) for name in ("device_map", "max_memory", "activations", "overhead")
        }
        model = _build_on_meta(args.model)
        if args.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        result = plan(
            model if args.lora is None else _with_lora(model, args.lora, args.lora_targets),
            optimizer=args.optimizer,
            precision=args.precision,
            no_split_module_classes=args.no_split and args.no_split.replace(",", " ").split(),
            **{name: getattr(args, name) for name in _AS_THEY_ARE},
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
    if args.sequence_length is not None:
        return 0
    if missing := [f"--{name}" for name in ("activations", "overhead") if options[name] is None]:
        print(f"Not counted: {' and '.join(missing)}. A real run needs that memory too, and measures it.")
        print("With --sequence-length, that is worked out, and so are the largest batch and the time of a step.")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lightning-offload", description="Train models that don't fit in memory.")
    about = "Show whether a Hugging Face model's training fits, where its state lives, and how long a step takes."
    command = parser.add_subparsers(dest="command", required=True).add_parser("plan", help=about, description=about)
    option = command.add_argument
    option("model", metavar="MODEL", help="a Hugging Face name, a folder, or a config.json")
    option("--sequence-length", type=_count, metavar="TOKENS", help="trace a batch, for its memory and time")
    option("--batch-size", type=_count, metavar="N", help="sequences in a batch (default: 1)")
    option("--accumulate-grad-batches", type=_count, default=1, metavar="N", help="batches in a step (default: 1)")
    option("--gradient-checkpointing", action="store_true", help="turn on the model's own checkpointing")
    option("--lora", type=_count, metavar="RANK", help="freeze the model, and train adapters of this rank")
    option("--lora-targets", metavar="NAMES", help="such as q_proj,v_proj (default: all linear layers but the output)")
    option("--quantize", metavar="FORMAT", help=f"of the frozen linear layers: {', '.join(QUANTIZATIONS)}")
    option("--machine", metavar="NAME", help=f"{' or '.join(MACHINES)} (default: measure this machine)")
    option("--offload-folder", metavar="FOLDER", help="where to measure the disk (default: the working directory)")
    option("--max-memory", metavar="SIZES", help="such as 0=24GiB,cpu=64GiB (default: what is free on this machine)")
    option("--device-map", default="auto", metavar="MAP", help=f"{', '.join(MODES)}, or such as lm_head=0,model=cpu")
    option("--optimizer", default="adamw", metavar="NAME", help=f"{', '.join(OPTIMIZERS)}, which plans inference")
    option("--precision", default="32-true", help=f"{', '.join(PRECISIONS)} (default: %(default)s)")
    option("--activations", metavar="SIZE", help="memory to set aside in each place that computes, such as 4GiB")
    option("--overhead", metavar="SIZES", help="what the process holds anyway, such as 0=1GiB,cpu=1GiB")
    option("--no-split", metavar="CLASSES", help="module classes to keep whole (default: the model's own list)")
    option("--json", action="store_true", help="print the plan as JSON")
    return parser


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a count. Write it in digits alone, as in 2048.")
    return int(text)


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


def _build_on_meta(name: str) -> Any:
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


def _with_lora(model: Any, rank: int, targets: str | None) -> nn.Module:
    if rank < 1:
        raise ValueError(f"--lora {rank} is not a rank. Give a whole number from 1 up, such as 16.")
    if find_spec("peft") is None:
        raise ValueError("--lora needs peft. Run `pip install peft`.")
    import peft

    modules = targets.replace(",", " ").split() if targets else "all-linear"
    with torch.device("meta"):
        # In place, so that the names in a device map stay the model's own.
        return peft.inject_adapter_in_model(peft.LoraConfig(r=rank, target_modules=modules), model)


def _base_model(config: Any) -> nn.Module:
    from transformers import AutoModel

    print("lightning-offload: the config lists no 'architectures', so the model has no head.", file=sys.stderr)
    return AutoModel.from_config(config)
