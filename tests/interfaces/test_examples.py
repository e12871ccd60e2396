import re
from pathlib import Path

import pytest
import torch

from tests import parity
from tests.interfaces.conftest import EXAMPLES, python

ROOMY = ["--max-memory", "64 gib"]


def numbers(output, start):
    line = next(line for line in output.splitlines() if line.startswith(start))
    return [float(number) for number in re.findall(r"\d+\.\d+", line)]


def test_finetune_ends_where_the_stock_trainer_does(example, tiny_model):
    flags = ["--model", tiny_model, "--steps", 6, "--length", 32]
    output = example("finetune.py", *flags, *ROOMY)
    before, after = numbers(output, "Validation perplexity")
    assert after < before
    assert numbers(output, "Stock Lightning loads") == pytest.approx([after], rel=1e-3)

    stock = example("finetune.py", *flags, "--stock", "--output", "stock.ckpt")
    assert "budget" in output and "budget" not in stock
    ours, theirs = (torch.load(name)["state_dict"] for name in ("finetuned.ckpt", "stock.ckpt"))
    parity.assert_close(ours, theirs, 1e-4)


@pytest.mark.network
def test_finetune_trains_the_default_model_within_the_default_budget():
    try:
        output = python(EXAMPLES / "finetune.py", "--steps", 3)
    finally:
        Path("finetuned.ckpt").unlink(missing_ok=True)
    before, after = numbers(output, "Validation perplexity")
    peak, budget = numbers(output, "Peak GPU memory" if parity.ON_CUDA else "Peak RAM")
    assert after < before
    assert peak <= budget == 1.5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--text", "missing.txt"], "missing.txt"),
        (["--text", "short.txt"], "Give at least 512"),
        (["--max-memory", "1,5GB"], "comma"),
        (["--max-memory", "cpu=10MiB"], "at least|smallest"),
    ],
)
def test_finetune_explains_bad_input(example, tiny_model, flags, message):
    Path("short.txt").write_text("Too short.")
    with pytest.raises(SystemExit, match=message):
        example("finetune.py", "--model", tiny_model, *ROOMY, *flags)


@pytest.mark.parametrize("base", [[], *(["--quantize", name] for name in ("bnb-4bit", "bnb-int8", "float8"))], ids=str)
def test_lora_saves_and_restores_the_adapters_alone(example, tiny_model, base):
    before, after = numbers(example("lora.py", "--model", tiny_model, "--steps", 6, *base), "Validation perplexity")
    assert after < before
    keys = torch.load("adapters.ckpt")["state_dict"]
    assert keys and all("lora_" in key for key in keys)


def test_vision_learns(example):
    assert numbers(example("vision.py", "--width", 8, "--steps", 30), "Validation accuracy")[0] > 0.8


def test_callback_only_offloads(example):
    example("callback_only.py")
    assert "offload/disk_read_gib" in Path("lightning_logs/version_0/metrics.csv").read_text()
