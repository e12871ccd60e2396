"""Models from transformers, PEFT and diffusers."""

from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import transformers as hf

from tests.compatibility.architectures import bert_lora, gpt2, resnet, t5, unet, whisper
from tests.compatibility.support import on
from tests.parity import Placement, check, engine_of

PRETRAINED = {
    "openai-community/gpt2": gpt2,
    "google-t5/t5-small": t5,
    "google-bert/bert-base-uncased": bert_lora,
    "openai/whisper-tiny": whisper,
    "microsoft/resnet-50": resnet,
}


@pytest.mark.parametrize("make", [gpt2, t5, bert_lora, whisper, resnet, unet])
def test_tiny(placement, make):
    check(make, placement, val_check_interval=2, gradient_clip_val=1.0, tolerance=1e-4)


@pytest.mark.network
@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained(name):
    make = partial(PRETRAINED[name], name, optimizer=partial(torch.optim.SGD, lr=1e-3, momentum=0.9))
    # Fifty layers of batch norm over two images turn the last bit of the clipping norm, which depends on the CPU and
    # on the order of the sum, into 1e-4 within a step. Float64 leaves room for that under a far tighter tolerance.
    exactness = {"precision": "64-true", "tolerance": 1e-9} if PRETRAINED[name] is resnet else {"tolerance": 1e-4}
    check(make, Placement.named("disk"), max_steps=2, val_check_interval=2, gradient_clip_val=1.0, **exactness)


def file_of(tensor):
    """Return the path of the file that a tensor's memory maps."""
    for region in psutil.Process().memory_maps(grouped=False):
        start, stop = (int(address, 16) for address in region.addr.split("-"))
        if start <= tensor.data_ptr() < stop:
            return region.path
    return None


@pytest.mark.parametrize("where", ["disk", "disk-callback", "device_disk"])
def test_a_frozen_base_is_used_in_its_own_file(where):
    sizes = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 2}
    hf.BertForSequenceClassification(hf.BertConfig(num_attention_heads=2, **sizes)).save_pretrained("base")
    file = Path("base/model.safetensors").resolve()
    contents, files = file.read_bytes(), []

    def look(trainer, module):
        files[:] = [file_of(param) for param in module.parameters() if param.nbytes >= 1 << 18]

    make = partial(bert_lora, "base")
    trainer, _ = check(make, Placement.named(where), callbacks=lambda: [on(on_train_end=look)], tolerance=1e-4)
    assert set(files) == {str(file)}
    assert engine_of(trainer).meter.disk_written < len(contents) // 10
    assert file.read_bytes() == contents
