"""An ordinary LightningModule and DataModule for causal language models. Nothing here knows about offloading.

`python examples/language.py CHECKPOINT` validates a checkpoint under the stock Trainer.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M"


class LanguageModel(L.LightningModule):
    """Fine-tunes every weight of a pretrained model.

    Args:
        name: A model on the Hugging Face Hub, or a folder.
        lr: AdamW's learning rate.
    """

    def __init__(self, name: str = MODEL, lr: float = 1e-4) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = None

    def configure_model(self) -> None:
        # Loaded here and not in __init__, the model is under the memory budget from its first byte.
        if self.model is None:
            self.model = self.load().train()

    def load(self, **options: object) -> torch.nn.Module:
        return AutoModelForCausalLM.from_pretrained(self.hparams.name, dtype=torch.float32, **options)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        loss = self(tokens)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, tokens: torch.Tensor) -> None:
        self.log("val_loss", self(tokens), batch_size=len(tokens), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([param for param in self.parameters() if param.requires_grad], self.hparams.lr)


class Text(L.LightningDataModule):
    """Cuts a text into sequences, and holds out its last tenth for validation.

    Args:
        name: The model whose tokenizer to use.
        text: A UTF-8 file. By default, the language reference that ships with Python.
        length: Tokens in a sequence.
        batch_size: Sequences in a batch.
    """

    def __init__(self, name: str = MODEL, text: str | None = None, length: int = 256, batch_size: int = 2) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        # Some topics repeat others, which would put training text among the validation text.
        content = Path(text).read_text("utf-8-sig") if text else "\n".join(dict.fromkeys(topics.values()))
        tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(content, verbose=False).input_ids)
        if len(tokens) < 2 * length:
            raise ValueError(f"The text has {len(tokens)} tokens. Give at least {2 * length}, or a shorter length.")
        sequences = tokens.unfold(0, length, length)
        held_out = max(1, len(sequences) // 10)
        self.training, self.validation = sequences[:-held_out], sequences[-held_out:]

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.training, self.hparams.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.validation, self.hparams.batch_size)


def perplexity(trainer: L.Trainer, model: LanguageModel, data: Text) -> float:
    (metrics,) = trainer.validate(model, data, verbose=False)
    return torch.tensor(metrics["val_loss"]).exp().item()


def best_precision() -> str:
    """Return bfloat16 where the hardware computes in it. Emulated, it is slower than float32."""
    if torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16"))
    return "bf16-mixed" if native else "32-true"


# For a short run on one device, with nothing but the checkpoint left behind.
SHORT_RUN = {
    "accelerator": "cuda" if torch.cuda.is_available() else "cpu",
    "devices": 1,
    "precision": best_precision(),
    "limit_val_batches": 8,
    "num_sanity_val_steps": 0,
    "check_val_every_n_epoch": sys.maxsize,
    "logger": False,
    "enable_checkpointing": False,
}

if __name__ == "__main__":
    model, data = LanguageModel.load_from_checkpoint(sys.argv[1], "cpu"), Text.load_from_checkpoint(sys.argv[1], "cpu")
    assert "lightning_offload" not in sys.modules
    print(f"{perplexity(L.Trainer(**SHORT_RUN, enable_progress_bar=False), model, data):.2f}")
