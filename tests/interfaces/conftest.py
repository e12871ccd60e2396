import os
import runpy
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def python(*args, succeeds=True, **environment):
    """Run a fresh interpreter, and return all that it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | environment,
    )
    assert (done.returncode == 0) == succeeds, done.stdout
    return done.stdout


@pytest.fixture
def example(monkeypatch, capsys):
    """Run an example in this process, which saves importing torch again, and return its standard output."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # seed_everything writes to it.

    def run(name, *args):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        try:
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with a two-layer Llama and its tokenizer."""
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("tiny_model")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(list(topics.values())[:10], vocab_size=300, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=300, **sizes)).save_pretrained(folder)
    return folder
