"""Train a ResNet whose state lives on disk. Its batch-norm statistics travel with their blocks."""

import argparse

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset
from transformers import ResNetConfig, ResNetForImageClassification

from lightning_offload import OffloadMonitor, OffloadStrategy


class Classifier(L.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        sizes = [width, 2 * width, 4 * width]
        config = ResNetConfig(embedding_size=width, hidden_sizes=sizes, depths=[2, 2, 2], layer_type="basic")
        self.model = ResNetForImageClassification(config)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return self.model(batch[0], labels=batch[1]).loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("accuracy", (self.model(batch[0]).logits.argmax(1) == batch[1]).float().mean(), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def stripes(count: int) -> DataLoader:
    """Return noisy pictures of stripes, labelled 0 if they are upright and 1 if they lie flat."""
    upright, labels = torch.randn(count, 3, 1, 32).expand(-1, -1, 32, -1), torch.randint(2, (count,))
    pictures = torch.where(labels.view(-1, 1, 1, 1) == 0, upright, upright.mT) + 0.3 * torch.randn(count, 3, 32, 32)
    return DataLoader(TensorDataset(pictures, labels), batch_size=32)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()

    L.seed_everything(0)
    strategy = OffloadStrategy(device_map={"": "disk"})
    trainer = L.Trainer(strategy=strategy, callbacks=[OffloadMonitor()], devices=1, max_epochs=1, log_every_n_steps=10)
    trainer.fit(Classifier(args.width), stripes(32 * args.steps), stripes(128))
    print(f"Validation accuracy: {trainer.callback_metrics['accuracy']:.2f}")
