"""Runs on real DeepSpeed, which patches torch and so gets a process of its own. Usage: FOLDER DEVICES CASE..."""

import sys
from pathlib import Path

import torch

from lightning_offload.integrations.deepspeed.bridge import ConfigBridge
from lightning_offload.integrations.deepspeed.strategy import DeepSpeedOffloadStrategy
from lightning_offload.planning.sizes import BudgetError
from tests.integrations.deepspeed.support import SHARED_CONFIGS, Net, fit, halving, loader, make_trainer

NVME = {"device": "nvme", "buffer_count": 5}
# Ten batches an epoch, so the last window of each is short.
FULL = {
    "gradient_accumulation_steps": 3,
    "gradient_clipping": 0.5,
    "optimizer": {"type": "Adam", "params": {"lr": 0.002, "weight_decay": "auto", "betas": [0.8, 0.95]}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_min_lr": 1e-4, "warmup_max_lr": "auto", "warmup_num_steps": 3, "total_num_steps": 12},
    },
}
KEEPS_SCHEDULER = {key: value for key, value in FULL.items() if key != "scheduler"}
ZERO = {
    "stage0": {"stage": 0},
    "stage1": {"stage": 1, "reduce_bucket_size": "auto"},
    "stage2": {"stage": 2, "cpu_offload": True, "reduce_bucket_size": "auto"},
    "stage3": {
        "stage": 3,
        "offload_optimizer": {"device": "CPU"},
        "offload_param": {"device": "cpu"},
        "reduce_bucket_size": "auto",
        "stage3_param_persistence_threshold": 0,
    },
    "nvme": {
        "stage": 3,
        "offload_optimizer": NVME,
        "offload_param": NVME | {"buffer_size": 600_000, "max_in_cpu": 0},
        "reduce_bucket_size": "auto",
        "sub_group_size": "auto",
    },
}
OVERFLOW = FULL | {"gradient_accumulation_steps": 1, "zero_optimization": ZERO["stage2"]}


def config_of(case):
    return (KEEPS_SCHEDULER if case == "stage2" else FULL) | {"zero_optimization": ZERO[case]}


def module_of(case):
    # DeepSpeed swaps only shards of a MiB or more.
    return Net(halving, width=768 if case == "nvme" else 16, late=True)


def summary(module):
    engine = module.trainer.strategy.model
    return {
        "losses": module.losses,
        "rates": module.rates,
        "optimizer": type(engine.basic_optimizer).__name__,
        "zero": module.trainer.strategy.config["zero_optimization"],
        "ranks": engine.world_size,
    }


def train_export_resume(case, folder, devices):
    def strategy():
        return DeepSpeedOffloadStrategy(config_of(case), offload_folder=folder / "swap")

    def run(epochs, **options):
        return fit(folder, strategy(), module_of(case), devices=devices, max_epochs=epochs, **options)

    module = run(1)
    trainer = module.trainer
    result = summary(module) | {"swapped": sum(file.stat().st_size for file in folder.rglob("*.swp"))}
    trainer.strategy.export_checkpoint(folder / "whole.ckpt")
    for _ in range(2):
        trainer.save_checkpoint(folder / "sharded.ckpt")
    result["test_loss"] = trainer.test(module, loader(), verbose=False)[0]["loss"]
    result["resumed"] = summary(run(2, ckpt_path=folder / "sharded.ckpt"))
    trainer = make_trainer(folder, strategy(), devices=devices)
    metrics = trainer.test(module_of(case), loader(), ckpt_path=folder / "sharded.ckpt", verbose=False)
    return result | {"loaded_test_loss": metrics[0]["loss"]}


def from_budget(folder, devices):
    def run(budget):
        strategy = DeepSpeedOffloadStrategy(max_memory={"cpu": budget}, offload_folder=folder / "swap")
        return fit(folder, strategy, Net(width=16, late=True), devices=devices)

    try:
        run("1MiB")
    except BudgetError as error:
        return summary(run(error.smallest + 2**27)) | {"error": str(error)}
    raise AssertionError("1 MiB was accepted")


def tied_and_frozen():
    module = Net(lambda m: torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9), width=8)
    module.layers[1][0].weight = module.layers[0][0].weight
    module.layers[2][0].weight.requires_grad_(False)
    return module


def built_early(folder, devices):
    strategy = DeepSpeedOffloadStrategy({"gradient_clipping": "auto", "zero_optimization": ZERO["stage3"]})
    module = fit(folder, strategy, tied_and_frozen(), devices=devices)
    strategy.export_checkpoint(folder / "whole.ckpt")
    return summary(module)


def shared_configs(folder, devices):
    results = {}
    for path in SHARED_CONFIGS:
        if ConfigBridge(path).config.fp16.enabled and not torch.ops.mkldnn._is_mkldnn_fp16_supported():
            continue  # DeepSpeed refuses fp16 on this CPU
        module = fit(folder, DeepSpeedOffloadStrategy(path), Net(late=True), devices=devices, max_epochs=2)
        results[path.name] = summary(module)
    return results


def overflow(folder, devices):
    strategy = DeepSpeedOffloadStrategy(OVERFLOW | {"bf16": {"enabled": True}})
    module = fit(folder, strategy, Net(overflow_at=(2, 5)), devices=devices)
    return summary(module)


if __name__ == "__main__":
    root, devices, *cases = sys.argv[1:]
    for case in cases:
        folder = Path(root) / case
        folder.mkdir(parents=True, exist_ok=True)
        result = (
            train_export_resume(case, folder, int(devices)) if case in ZERO else globals()[case](folder, int(devices))
        )
        if torch.distributed.get_rank() == 0:
            torch.save(result, folder / "result.pt")
