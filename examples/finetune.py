"""Fine-tune every weight of a pretrained language model in less memory than the stock Trainer needs."""

import argparse
import logging
import re
import subprocess
import sys
import time
import warnings
from pathlib import Path

import language
import lightning as L
import psutil
import torch
from language import MODEL, SHORT_RUN, LanguageModel, Text, perplexity

from lightning_offload import OffloadMonitor, OffloadStrategy

GIB = 2**30
COMPUTES = 0 if torch.cuda.is_available() else "cpu"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--text", help="a UTF-8 file to train on, in place of Python's language reference")
    parser.add_argument("--max-memory", default="1.5GiB", help="for the GPU if any, else RAM; or 0=2GiB,cpu=8GiB")
    parser.add_argument("--steps", type=int, default=40, help="optimizer steps")
    parser.add_argument("--length", type=int, default=256, help="tokens in a sequence")
    parser.add_argument("--batch-size", type=int, default=2, help="sequences in a batch")
    parser.add_argument("--output", type=Path, default="finetuned.ckpt", help="the checkpoint to write")
    parser.add_argument("--stock", action="store_true", help="train without offloading, for comparison")
    return parser.parse_args()


def budgets(text: str) -> dict[int | str, str]:
    entries = (entry.rpartition("=") for entry in re.split(r",(?=[^,]*=)", text))
    return {place or COMPUTES: size for place, _, size in entries}


def peak_ram() -> int:
    """Return the operating system's high-water mark of this process's resident set."""
    if sys.platform == "linux":  # Here getrusage would count the parent process too.
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(args: argparse.Namespace) -> None:
    L.seed_everything(0, verbose=False)
    # The one line that differs from stock Lightning.
    strategy = "auto" if args.stock else OffloadStrategy(max_memory=budgets(args.max_memory))
    monitor = OffloadMonitor()
    trainer = L.Trainer(
        strategy=strategy,
        callbacks=[] if args.stock else [monitor],
        max_steps=args.steps,
        gradient_clip_val=1.0,
        default_root_dir=args.output.parent,
        **SHORT_RUN,
    )
    model, data = LanguageModel(args.model), Text(args.model, args.text, args.length, args.batch_size)

    before = perplexity(trainer, model, data)
    start = time.perf_counter()
    trainer.fit(model, data)
    seconds = time.perf_counter() - start
    trainer.save_checkpoint(args.output)
    after = perplexity(trainer, model, data)

    print(f"\nTrained {trainer.global_step} steps in {seconds:.0f} s ({trainer.precision}).")
    print(f"Validation perplexity: {before:.2f} before, {after:.2f} after.")
    peaks = {"cpu": ("RAM", peak_ram())}
    if COMPUTES != "cpu":
        peaks[0] = ("GPU memory", torch.cuda.max_memory_reserved(0))
    for place, (name, peak) in peaks.items():
        budget = "" if args.stock else f" of a {strategy.plan.budgets[place] / GIB:.2f} GiB budget"
        print(f"Peak {name}: {peak / GIB:.2f} GiB{budget}.", flush=True)

    check = subprocess.run([sys.executable, language.__file__, args.output], capture_output=True, text=True)
    if check.returncode:
        sys.exit(f"Stock Lightning could not load {args.output}:\n{check.stderr}")
    print(f"Stock Lightning loads {args.output} in a process of its own: perplexity {check.stdout.split()[-1]}.")


def hide_notices() -> None:
    """Leave out what other libraries say on every run, about nothing that you could change here."""
    warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec|not supported by the model summary)")
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(lambda record: "Tip:" not in str(record.msg))
    # transformers imports torchao if that is installed, which misses its CUDA kernels and uses deprecated calls.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)


if __name__ == "__main__":
    hide_notices()
    try:
        main(arguments())
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
