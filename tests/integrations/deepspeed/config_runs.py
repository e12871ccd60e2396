"""Configs on real DeepSpeed, alone and under DeepSpeedOffloadStrategy, in a process of its own. Usage: FOLDER"""

import copy
import sys
from pathlib import Path

import torch
from torch import nn

from lightning_offload.integrations.deepspeed.keys import KEYS
from lightning_offload.integrations.deepspeed.strategy import DeepSpeedOffloadStrategy
from tests.integrations.deepspeed.support import Net, fit, loader

OFFLOAD = {
    "stage": 2,
    "offload_optimizer": {"device": "cpu"},
    "reduce_bucket_size": 4096,
    "allgather_bucket_size": 4096,
}
STAGE_3 = {"stage": 3, "reduce_scatter": False, "reduce_bucket_size": 4096}
WARMUP = {"type": "WarmupLR", "params": {"warmup_min_lr": 0.001, "warmup_num_steps": 4}}


def optimizer(kind, **params):
    return {"train_micro_batch_size_per_gpu": 4, "optimizer": {"type": kind, "params": params}}


def muon(**params):
    return optimizer("Muon", torch_adam=True, **params)


EXACT = {
    "muon_defaults": muon(),
    "muon_own_rates": muon(lr=1, muon_lr=0.05, adam_lr=0.004, weight_decay=0.1, momentum=0.8, betas=[0.7, 0.9])
    | {"gradient_clipping": 0.3, "scheduler": WARMUP},
    "muon_coupled_decay": muon(lr=0.01, weight_decay=0.1, adam_w_mode=False, nesterov=False) | {"gradient_clipping": 0},
    "muon_stage_2": muon(lr=0.02, eps=1e-3) | {"zero_optimization": OFFLOAD},
    "muon_stage_3": muon(lr=0.02, eps=1e-3) | {"zero_optimization": STAGE_3, "gradient_clipping": 2},
    "lion": optimizer("Lion", lr=0.003, weight_decay=0.3, betas=[0.8, 0.95]) | {"zero_optimization": OFFLOAD},
    "lion_defaults": optimizer("lion") | {"zero_optimization": OFFLOAD},
    "ignored_keys": optimizer("SGD", lr=0.1)
    | {
        "_comment": "for two cards",
        "micro_batch_size_per_gpu": 64,
        "lr_scheduler": WARMUP,
        "scheduler": {"params": {}},
        "gradient_clipping": -1,
        "dataloader_drop_last": True,
        "pipeline": {"activation_checkpoint_interval": 1},
        "fp16": {"enabled": False, "min_loss_scale": 0},
        "zero_optimization": {"offload_optimizer": {"device": "cpu"}},
    },
}
ADAM = optimizer("Adam", lr=0.003, eps=1e-3, torch_adam=True)
IN_16_BITS = {
    "autocast": ADAM | {"torch_autocast": {"enabled": True, "dtype": "bf16"}},
    "half_masters": optimizer("Adam", lr=0.003, eps=1e-3)
    | {
        "bf16": {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True},
        "zero_optimization": OFFLOAD,
    },
}
CONFIGS = EXACT | IN_16_BITS


class Shapes(nn.Module):
    """Weights that are wide, tall, square, batched, filters, frozen, and matrices that Muon leaves to Adam."""

    def __init__(self):
        super().__init__()
        self.embedder, self.conv = nn.Linear(8, 16), nn.Conv2d(1, 3, 3)
        self.experts, self.square = nn.Parameter(torch.randn(3, 4, 6) / 2), nn.Linear(18, 18)
        self.frozen, self.tall, self.lm_head = nn.Linear(18, 3), nn.Linear(3, 7), nn.Linear(7, 2)
        self.frozen.requires_grad_(False)

    def forward(self, x):
        x = self.conv(self.embedder(x).view(-1, 1, 4, 4)).flatten(2).tanh()
        x = self.square(torch.einsum("bei,eio->beo", x, self.experts).flatten(1)).tanh()
        return self.lm_head(self.tall(self.frozen(x)).tanh())


class Shaped(Net):
    def __init__(self, optimizers=lambda module: torch.optim.SGD(module.trainable(), lr=0.01)):
        super().__init__(optimizers)

    def configure_model(self):
        if self.layers is None:
            torch.manual_seed(0)
            self.layers = Shapes()

    def trainable(self):
        return [param for param in self.parameters() if param.requires_grad]

    def forward(self, batch):
        return self.loss(batch)


def alone(config):
    import deepspeed

    module, losses = Shaped(), []
    engine, *_ = deepspeed.initialize(model=module, model_parameters=module.trainable(), config=copy.deepcopy(config))
    for batch in loader():
        loss = engine([tensor.to(module.layers.experts.dtype) for tensor in batch])
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def under_lightning(config, folder):
    module = fit(folder, DeepSpeedOffloadStrategy(config), Shaped())
    module.trainer.strategy.export_checkpoint(folder / "weights.ckpt", weights_only=True)
    return {"losses": module.losses, "weights": torch.load(folder / "weights.ckpt")["state_dict"]}


def keys_unknown_to_us():
    """Return the keys that DeepSpeed looks for in a config and our table lacks."""
    from deepspeed.runtime.config import DeepSpeedConfig

    asked = set()

    class Noting(dict):
        def __contains__(self, key):
            asked.add(key)
            return super().__contains__(key)

        def get(self, key, default=None):
            asked.add(key)
            return super().get(key, default)

        def keys(self):
            return self

    config = DeepSpeedConfig(
        Noting(train_batch_size=1, zero_optimization={"offload_param": {}, "offload_optimizer": {}})
    )
    assert {"gradient_clipping", "torch_autocast", "amp"} <= asked
    zero, known = config.zero_config, KEYS["zero_optimization"]
    sections = [(config.float16_config, KEYS["fp16"]), (config.bfloat16_config, KEYS["bf16"]), (zero, known)]
    sections += [(getattr(zero, key), known[key]) for key in ("offload_param", "offload_optimizer")]
    return (asked - KEYS.keys()).union(*(type(model).model_fields.keys() - keys.keys() for model, keys in sections))


if __name__ == "__main__":
    root = Path(sys.argv[1])
    # Lightning goes first, since it makes the process group.
    results = {name: under_lightning(config, root) | {"alone": alone(config)} for name, config in CONFIGS.items()}
    torch.save(results | {"unknown": keys_unknown_to_us()}, root / "results.pt")
