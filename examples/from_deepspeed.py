"""Train from a DeepSpeed config, with or without DeepSpeed.

`python examples/from_deepspeed.py` follows from_deepspeed.json on this package's engine. Add `--engine deepspeed` to
run the same file on DeepSpeed itself, or `--config FILE` to try your own.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_offload import DeepSpeedOffloadStrategy, OffloadStrategy

ENGINES = {"offload": OffloadStrategy, "deepspeed": DeepSpeedOffloadStrategy}


class Regressor(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        inputs, targets = batch
        loss = nn.functional.mse_loss(self.layers(inputs).float(), targets.float())
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self) -> None:
        self.print(f"epoch {self.current_epoch}: loss {self.trainer.callback_metrics['loss']:.3f}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # The config's optimizer replaces this one, and takes its "auto" learning rate from it.
        return torch.optim.SGD(self.parameters(), lr=0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=ENGINES, default="offload")
    parser.add_argument("--config", type=Path, default=Path(__file__).with_suffix(".json"))
    arguments = parser.parse_args()

    torch.manual_seed(0)
    inputs = torch.randn(256, 16)
    data = DataLoader(TensorDataset(inputs, inputs[:, :4].sum(1, keepdim=True)), batch_size=16)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        trainer = Trainer(
            strategy=ENGINES[arguments.engine](deepspeed_config=arguments.config, offload_folder=folder),
            devices=1,
            max_epochs=4,
            use_distributed_sampler=False,  # so that both engines see the batches in one order
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(Regressor(), data)


if __name__ == "__main__":
    main()
