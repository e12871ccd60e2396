"""Small models on the quantized bases of torchao and bitsandbytes."""

from functools import partial
from unittest import mock

import torch
from torch import nn

from tests.models import Regressor, loader

# NF4 wants 64 * 256 elements in a weight.
WIDTH = 128
TORCHAO = ["int8", "float8", "nf4"]
FORMATS = [*TORCHAO, "bnb-4bit", "bnb-4bit-nested", "bnb-int8"]


def import_bitsandbytes():
    """On some CPUs the import asks the hub for a kernel."""
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        import bitsandbytes
    return bitsandbytes


def frozen_linear(name, packed=False):
    """bitsandbytes quantizes a layer when it is first moved, which without `packed` is left to the Trainer."""
    if name.startswith("bnb"):
        bnb = import_bitsandbytes()
        if name == "bnb-int8":
            layer = bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False)
        else:
            layer = bnb.nn.LinearNF4(WIDTH, WIDTH, compress_statistics=name.endswith("nested"))
        return layer.requires_grad_(False).to("cpu") if packed else layer.requires_grad_(False)

    from torchao import quantization

    layer = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
    if name == "nf4":
        layer.weight = nn.Parameter(quantization.to_nf4(layer.weight.detach()), requires_grad=False)
    else:
        config = {"int8": quantization.Int8WeightOnlyConfig, "float8": quantization.Float8WeightOnlyConfig}[name]
        quantization.quantize_(layer, config())
    return layer


class Adapted(nn.Module):
    def __init__(self, name, **options):
        super().__init__()
        self.first, self.second = frozen_linear(name, **options), frozen_linear(name, **options)
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH))

    def forward(self, x):
        return x + self.second(torch.tanh(self.first(x) + self.adapter(x)))


class Tuned(Regressor):
    """Its checkpoints hold the adapters alone."""

    strict_loading = False

    def __init__(self, name, block=Adapted, depth=3, batches=3, **options):
        data = partial(loader, batches=batches, width=WIDTH)
        super().__init__(lambda: nn.Sequential(*(block(name, **options) for _ in range(depth))), data=data)

    def state_dict(self, *args, **kwargs):
        return {name: value for name, value in super().state_dict(*args, **kwargs).items() if "adapter" in name}
