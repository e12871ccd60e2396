"""Well-known models under one LightningModule: tiny and random, or with their published weights."""

import lightning as L
import peft
import torch
import transformers as hf
from torch.utils.data import DataLoader

from tests.models import ADAMW


class Learner(L.LightningModule):
    def __init__(self, model, sample, optimizer=ADAMW, generates=None):
        """`sample()` draws one example, and `generates` names the input that `generate` starts from."""
        super().__init__()
        self.model, self.make_optimizer, self.generates, self.seen = model.train(), optimizer, generates, []
        self.examples = [sample() for _ in range(8)]

    def loss(self, batch):
        return self.model(**batch).loss

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.log("loss", loss, batch_size=2)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch), batch_size=2)
        if self.generates:
            self.seen.append(self.model.generate(batch[self.generates], max_new_tokens=3, do_sample=False).cpu())

    def configure_optimizers(self):
        return self.make_optimizer([param for param in self.parameters() if param.requires_grad])

    def train_dataloader(self):
        return DataLoader(self.examples, batch_size=2)

    def val_dataloader(self):
        return DataLoader(self.examples[:2], batch_size=2)


class Denoiser(Learner):
    def loss(self, batch):
        noise = torch.randn_like(batch)
        steps = torch.randint(1000, (len(batch),), device=self.device)
        return torch.nn.functional.mse_loss(self.model(batch + noise, steps).sample, noise)


def text(length=6):
    return torch.randint(3, 40, (length,))


def build(kind, name, **tiny):
    return kind.from_pretrained(name, use_kernels=False) if name else kind(kind.config_class(**tiny))


def gpt2(name=None, **options):
    model = build(
        hf.GPT2LMHeadModel, name, vocab_size=41, n_embd=16, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=2
    )
    return Learner(model, lambda: dict.fromkeys(["input_ids", "labels"], text()), generates="input_ids", **options)


def t5(name=None, **options):
    sizes = {"vocab_size": 41, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    model = build(hf.T5ForConditionalGeneration, name, decoder_start_token_id=0, **sizes)
    return Learner(model, lambda: {"input_ids": text(), "labels": text(4)}, generates="input_ids", **options)


def bert(name=None):
    sizes = {"vocab_size": 41, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    return build(hf.BertForSequenceClassification, name, num_attention_heads=2, **sizes)


def bert_lora(name=None, **options):
    model = peft.get_peft_model(bert(name), peft.LoraConfig(task_type="SEQ_CLS", r=2, lora_dropout=0.1))
    return Learner(model, lambda: {"input_ids": text(), "labels": torch.randint(2, ())}, **options)


def whisper(name=None, **options):
    sizes = {
        f"{side}_{size}": value
        for side in ("encoder", "decoder")
        for size, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 24}.items()
    }
    sizes |= {"vocab_size": 41, "d_model": 16, "num_mel_bins": 4, "max_source_positions": 8}
    special = {"pad_token_id": 0, "bos_token_id": 1, "decoder_start_token_id": 1, "eos_token_id": 2}
    model = build(hf.WhisperForConditionalGeneration, name, begin_suppress_tokens=None, **sizes, **special)
    shape = model.config.num_mel_bins, 2 * model.config.max_source_positions
    return Learner(model, lambda: {"input_features": torch.randn(shape), "labels": text(4)}, **options)


def resnet(name=None, **options):
    model = build(hf.ResNetForImageClassification, name, embedding_size=4, hidden_sizes=[8, 16], depths=[1, 2])
    return Learner(model, lambda: {"pixel_values": torch.randn(3, 64, 64), "labels": torch.randint(2, ())}, **options)


def unet(**options):
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    model = UNet2DModel(block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2, **blocks)
    return Denoiser(model, lambda: torch.randn(3, 8, 8), **options)
