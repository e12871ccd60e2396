"""Data parallel with offloading: each process trains its own replica from disk, and all end with the same weights.

python examples/multi_process.py
torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/multi_process.py
srun --nodes 2 --ntasks-per-node 2 python examples/multi_process.py --nodes 2
"""

import argparse

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_offload import OffloadStrategy

WIDTH = 512


class Regressor(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(3)))

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        loss = nn.functional.mse_loss(self.blocks(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--devices", type=int, default=2, help="on each node")
    parser.add_argument("--devices-per-replica", type=int, default=1)
    parser.add_argument("--nodes", type=int, default=1)
    args = parser.parse_args()

    torch.manual_seed(0)
    inputs = torch.randn(128, WIDTH)
    model = Regressor()
    trainer = L.Trainer(
        strategy=OffloadStrategy(device_map={"": "disk"}, devices_per_replica=args.devices_per_replica),
        accelerator=args.accelerator,
        devices=args.devices,
        num_nodes=args.nodes,
        max_epochs=2,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, DataLoader(TensorDataset(inputs, inputs.abs()), batch_size=16, shuffle=True))

    sums = torch.stack([param.detach().sum() for param in model.parameters()])
    everyone = trainer.strategy.all_gather(sums.to(trainer.strategy.root_device)).cpu()
    equal = bool((everyone == sums).all())
    if trainer.is_global_zero:
        print(f"{trainer.world_size} replicas, loss {trainer.callback_metrics['loss']:.5f}, equal weights: {equal}")


if __name__ == "__main__":
    main()
