"""Train LoRA adapters over a frozen model that is offloaded, and save a checkpoint of the adapters alone."""

import argparse
from typing import Any

import lightning as L
import peft
import torch
from language import MODEL, SHORT_RUN, LanguageModel, Text, perplexity

from lightning_offload import OffloadStrategy


class LoraModel(LanguageModel):
    """Trains low-rank adapters on every linear layer.

    Args:
        name: A model on the Hugging Face Hub, or a folder.
        lr: AdamW's learning rate.
        rank: The rank of the adapters.
    """

    def __init__(self, name: str = MODEL, lr: float = 1e-3, rank: int = 8) -> None:
        super().__init__(name, lr)
        self.save_hyperparameters()
        self.strict_loading = False  # The frozen weights come from the pretrained model, not from the checkpoint.

    def load(self) -> torch.nn.Module:
        return peft.get_peft_model(super().load(), peft.LoraConfig(r=self.hparams.rank, target_modules="all-linear"))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = {key: value for key, value in checkpoint["state_dict"].items() if "lora_" in key}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    # The frozen weights wait one level below where the model computes.
    strategy = OffloadStrategy(device_map={"": "cpu" if torch.cuda.is_available() else "disk"})
    trainer, data = L.Trainer(strategy=strategy, max_steps=args.steps, **SHORT_RUN), Text(args.model)
    model = LoraModel(args.model)
    before = perplexity(trainer, model, data)
    trainer.fit(model, data)
    trainer.save_checkpoint("adapters.ckpt")

    (restored,) = trainer.validate(LoraModel(args.model), data, ckpt_path="adapters.ckpt", verbose=False)
    after = torch.tensor(restored["val_loss"]).exp()
    print(f"Validation perplexity: {before:.2f} before, {after:.2f} with the adapters from adapters.ckpt.")
