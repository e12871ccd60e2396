"""Train LoRA adapters over a frozen model that is offloaded, and save a checkpoint of the adapters alone."""

import argparse
from functools import partial
from typing import Any

import lightning as L
import peft
import torch
import transformers
from language import MODEL, SHORT_RUN, LanguageModel, Text, perplexity

from lightning_offload import OffloadStrategy

QUANTIZATIONS = ("bnb-4bit", "bnb-int8", "int8", "float8")


def quantization_config(name: str) -> Any:
    """The first two need bitsandbytes, and the others torchao."""
    if name not in QUANTIZATIONS:
        raise ValueError(f"quantize={name!r} is unknown. Use one of {', '.join(QUANTIZATIONS)}.")
    if name == "bnb-4bit":
        return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    if name == "bnb-int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig

    return transformers.TorchAoConfig(Int8WeightOnlyConfig() if name == "int8" else Float8WeightOnlyConfig())


class LoraModel(LanguageModel):
    """Trains low-rank adapters on every linear layer.

    Args:
        name: A model on the Hugging Face Hub, or a folder.
        lr: AdamW's learning rate.
        rank: The rank of the adapters.
        quantize: The format of the frozen weights, for QLoRA.
    """

    def __init__(self, name: str = MODEL, lr: float = 1e-3, rank: int = 8, quantize: str | None = None) -> None:
        super().__init__(name, lr)
        self.save_hyperparameters()
        self.strict_loading = False  # The frozen weights come from the pretrained model, not from the checkpoint.

    def load(self) -> torch.nn.Module:
        name = self.hparams.quantize
        # Without a map, from_pretrained would put all of a quantized model on the GPU.
        base = super().load(quantization_config=quantization_config(name), device_map="cpu") if name else super().load()
        return peft.get_peft_model(base, peft.LoraConfig(r=self.hparams.rank, target_modules="all-linear"))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = {key: value for key, value in checkpoint["state_dict"].items() if "lora_" in key}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--quantize", choices=QUANTIZATIONS)
    args = parser.parse_args()

    # The frozen weights wait one level below where the model computes.
    strategy = OffloadStrategy(device_map={"": "cpu" if torch.cuda.is_available() else "disk"})
    trainer, data = L.Trainer(strategy=strategy, max_steps=args.steps, **SHORT_RUN), Text(args.model)
    # A model for each: validation on a CPU repacks bitsandbytes' 4-bit weights for a kernel that has no backward.
    make_model = partial(LoraModel, args.model, quantize=args.quantize)
    before = perplexity(trainer, make_model(), data)
    trainer.fit(make_model(), data)
    trainer.save_checkpoint("adapters.ckpt")

    (restored,) = trainer.validate(make_model(), data, ckpt_path="adapters.ckpt", verbose=False)
    after = torch.tensor(restored["val_loss"]).exp()
    print(f"Validation perplexity: {before:.2f} before, {after:.2f} with the adapters from adapters.ckpt.")
