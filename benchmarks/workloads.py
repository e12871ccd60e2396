"""The models and data. All weights are random, so nothing is downloaded."""

import math
import time
from contextlib import nullcontext
from functools import partial

import lightning as L
import torch
from torch import nn

from benchmarks import optimizers
from benchmarks.job import Job

# hidden, intermediate, heads, layers, vocabulary
DECODERS = {
    "W": (1024, 2816, 16, 24, 8192),
    "wide": (1536, 6144, 12, 7, 16000),
    "deep": (640, 2560, 10, 44, 16000),
    "1B": (2048, 8192, 32, 15, 32000),
    "2B": (2048, 5632, 16, 38, 8192),
    "3B": (3072, 8192, 24, 25, 32000),
    "many-blocks": (256, 704, 4, 200, 8192),
    "huge-vocabulary": (768, 2048, 12, 6, 128000),
    "decoder": (768, 2048, 12, 10, 8192),
    "toy": (64, 176, 4, 6, 256),
}
BASES = ("int8", "float8", "nf4", "bnb-4bit", "bnb-int8")


class _RandomOnGpu(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.normal_, torch.ops.aten.uniform_) and args[0].is_cpu:
            return args[0].copy_(func(torch.empty_like(args[0], device="cuda"), *args[1:], **(kwargs or {})))
        return func(*args, **(kwargs or {}))


def build(job: Job, folder=None, **loading) -> nn.Module:
    """Make the model, or load it from the `folder` that `save` wrote."""
    if job.model == "mlp":
        return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    import transformers

    if job.model == "convnet":
        config = transformers.ResNetConfig(depths=[3, 4, 23, 3], hidden_sizes=[384, 768, 1536, 3072], num_labels=10)
        return transformers.ResNetForImageClassification(config)
    if job.model == "resnet":
        return transformers.ResNetForImageClassification(transformers.ResNetConfig(depths=[3, 8, 36, 3], num_labels=10))
    if job.model == "vit":
        return transformers.ViTForImageClassification(
            transformers.ViTConfig(image_size=96, patch_size=8, num_labels=10)
        )
    if job.model == "encoder-decoder":
        config = transformers.T5Config(vocab_size=8192, num_layers=10, decoder_start_token_id=0)
        return transformers.T5ForConditionalGeneration(config)
    if folder is not None:
        model = transformers.LlamaForCausalLM.from_pretrained(folder, **loading)
    elif job.model == "experts":
        shape = _decoder(512, 1408, 8, 8, 8192)
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_local_experts=16, **shape))
    else:
        # Drawing billions of random numbers on the host would take most of the time allowed.
        with _RandomOnGpu() if job.device == "cuda" else nullcontext():
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_decoder(*DECODERS[job.model])))
    if job.checkpointing and job.task != "predict":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if job.task == "lora":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
        if job.base:
            quantize(model, job.base)
    return model.train(job.task != "predict")


def quantize(model: nn.Module, base: str) -> None:
    """Give the frozen matrices of a model's layers one of `BASES`."""
    for path, layer in list(model.named_modules()):
        if type(layer) is nn.Linear and ".layers." in path and not layer.weight.requires_grad:
            model.set_submodule(path, _quantized(layer, base))


def _quantized(layer: nn.Linear, base: str) -> nn.Linear:
    if base.startswith("bnb"):
        import bitsandbytes as bnb

        kind = bnb.nn.LinearNF4 if base == "bnb-4bit" else partial(bnb.nn.Linear8bitLt, has_fp16_weights=False)
        packed = kind(layer.in_features, layer.out_features, bias=False, device="meta")
        packed.weight = type(packed.weight)(layer.weight.data, requires_grad=False, quant_type="nf4")
        return packed.to("cpu")
    from torchao import quantization

    if base == "nf4":
        blocks = math.gcd(256, layer.weight.numel() // 64)
        layer.weight = nn.Parameter(quantization.to_nf4(layer.weight.data, 64, blocks), requires_grad=False)
    else:
        config = quantization.Int8WeightOnlyConfig if base == "int8" else quantization.Float8WeightOnlyConfig
        quantization.quantize_(layer, config())
    return layer


def _decoder(hidden, intermediate, heads, layers, vocabulary):
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
        "use_cache": False,
    }


def batches(job: Job, count: int) -> list:
    generator = torch.Generator().manual_seed(0)
    if job.model in ("mlp", "convnet", "resnet", "vit"):
        shape = (32,) if job.model == "mlp" else (3, 96, 96)
        labels = torch.randint(10, (job.batch,), generator=generator)
        return [(torch.randn(job.batch, *shape, generator=generator), labels) for _ in range(count)]
    vocabulary = DECODERS.get(job.model, [8192])[-1]
    return [(torch.randint(vocabulary, (job.batch, job.tokens), generator=generator),) * 2 for _ in range(count)]


def loss_of(model: nn.Module, batch) -> torch.Tensor:
    inputs, labels = batch
    if isinstance(model, nn.Sequential):
        return nn.functional.cross_entropy(model(inputs), labels)
    return model(inputs, labels=labels).loss


def make_optimizer(job: Job, params, fused: bool):
    params = [param for param in params if param.requires_grad]
    if job.optimizer == "sgd":
        return torch.optim.SGD(params, lr=1e-3, momentum=0.9, fused=fused or None)
    if job.optimizer != "adamw":
        return optimizers.build(job.optimizer, params)
    return torch.optim.AdamW(params, lr=1e-4, weight_decay=0.01, fused=fused or None)


class Module(L.LightningModule):
    def __init__(self, job: Job, make_model):
        super().__init__()
        self.job, self._make_model, self.model, self.loss = job, make_model, None, None
        self.phases = {}

    def configure_model(self):
        if self.model is None:
            torch.manual_seed(0)
            self.model = self._make_model()

    def training_step(self, batch, index):
        loss = loss_of(self.model, batch)
        self.loss = loss.detach()
        return loss

    def validation_step(self, batch, index):
        if count := self.job.new_tokens:
            start, lengths = time.perf_counter(), {"min_new_tokens": count, "max_new_tokens": count}
            self.model.generate(batch[0][:, :16], use_cache=True, do_sample=False, pad_token_id=0, **lengths)
            self.phases = {"generate": time.perf_counter() - start}
        else:
            loss_of(self.model, batch)

    def predict_step(self, batch, index):
        self.loss = self.model(batch[0]).logits.float().square().mean()

    def configure_optimizers(self):
        # The stock Trainer gets the fused kernel, its fastest. Ours gets the defaults, but for a model that fits.
        return make_optimizer(self.job, self.parameters(), fused=self.job.budget is self.job.device_budget is None)
