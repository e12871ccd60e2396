"""The models and data. All weights are random, so nothing is downloaded."""

from contextlib import nullcontext

import lightning as L
import torch
from torch import nn

from benchmarks.job import Job

# hidden, intermediate, heads, layers, vocabulary
DECODERS = {
    "W": (1024, 2816, 16, 24, 8192),
    "2B": (2048, 5632, 16, 38, 8192),
    "3B": (3072, 8192, 24, 25, 32000),
    "many-blocks": (256, 704, 4, 200, 8192),
    "huge-vocabulary": (768, 2048, 12, 6, 128000),
    "decoder": (768, 2048, 12, 10, 8192),
    "toy": (64, 176, 4, 6, 256),
}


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
    return model.train(job.task != "predict")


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
    return torch.optim.AdamW(params, lr=1e-4, weight_decay=0.01, fused=fused or None)


class Module(L.LightningModule):
    def __init__(self, job: Job, make_model):
        super().__init__()
        self.job, self._make_model, self.model, self.loss = job, make_model, None, None

    def configure_model(self):
        if self.model is None:
            torch.manual_seed(0)
            self.model = self._make_model()

    def training_step(self, batch, index):
        loss = loss_of(self.model, batch)
        self.loss = loss.detach()
        return loss

    def validation_step(self, batch, index):
        loss_of(self.model, batch)

    def predict_step(self, batch, index):
        self.loss = self.model(batch[0]).logits.float().square().mean()

    def configure_optimizers(self):
        # The stock Trainer gets the fused kernel, its fastest. Ours gets the defaults, but for a model that fits.
        return make_optimizer(self.job, self.parameters(), fused=self.job.budget is self.job.device_budget is None)
