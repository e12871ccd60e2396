"""The optimizers of other packages, and torch's that take whole tensors: streamed, and with the stock results."""

import importlib
from functools import partial

import pytest
import torch
from torch import nn

from lightning_offload.optim import twin
from lightning_offload.planning import tuning
from lightning_offload.planning.blocks import split_model
from lightning_offload.planning.costs import count_costs, tensor_bytes
from tests.models import Regressor, loader
from tests.optim.support import WIDTH, Block, Comparable, matrices, shortcuts
from tests.parity import Placement, assert_close, check, engine_of

pytestmark = pytest.mark.slow

DEEPSPEED = "lightning_offload.integrations.deepspeed.algorithms"
STEADY = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}
OPTIMIZERS = {
    "torch.optim.Muon": {"lr": 0.01},
    "torch.optim.Adafactor": {"weight_decay": 0.1},
    "torchao.optim.AdamW8bit": STEADY,
    "torchao.optim.Adam4bit": STEADY,
    "torchao.optim.AdamWFp8": STEADY,
    "bitsandbytes.optim.AdamW8bit": STEADY,
    "bitsandbytes.optim.PagedAdamW32bit": STEADY,
    "bitsandbytes.optim.AdEMAMix8bit": STEADY,
    "bitsandbytes.optim.Lion8bit": {},
    "bitsandbytes.optim.LAMB": STEADY,
    "schedulefree.AdamWScheduleFree": STEADY | {"warmup_steps": 3},
    "schedulefree.RAdamScheduleFree": STEADY | {"silent_sgd_phase": False},
    "schedulefree.SGDScheduleFree": {"lr": 0.1},
    "lion_pytorch.Lion": {"weight_decay": 0.1},
    "lion_pytorch.foreach.Lion": {},
    "lion_pytorch.cautious_lion.Lion": {},
    f"{DEEPSPEED}.Lion": {},
    f"{DEEPSPEED}.Lamb": STEADY,
    f"{DEEPSPEED}.Muon": {},
}


def factory(name, **options):
    module, _, kind = name.rpartition(".")
    build = partial(getattr(importlib.import_module(module), kind), **OPTIMIZERS.get(name, {}) | options)

    def make(params):
        params = list(params)
        if name == f"{DEEPSPEED}.Muon":
            params = [{"params": params[:-1], "use_muon": True}, {"params": params[-1:], "use_muon": False}]
        optimizer = build(params)
        getattr(optimizer, "train", lambda: None)()
        return optimizer

    return make


def module(name, net=matrices, kind=Comparable, **options):
    return partial(kind, net, factory(name, **options), partial(loader, batches=4, width=WIDTH))


@pytest.fixture(autouse=True)
def eager(request):
    """torchao compiles its step for each shape, which takes seconds."""
    with torch.compiler.set_stance("default" if "compiled" in request.node.name else "force_eager"):
        yield


@pytest.mark.parametrize("where", ["disk", "device"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_is_streamed_behind_the_next_forward(name, where):
    trainer, _ = check(module(name), Placement.named(where), limit_val_batches=0)
    assert shortcuts(trainer)["late_update"] >= 4 and not engine_of(trainer).plan.unstreamed
    is_cut = "schedulefree" in name or (name.endswith(".Lion") and "cautious" not in name)
    assert bool(shortcuts(trainer)["device_update"]) == (where == "device" and not is_cut)


@pytest.mark.parametrize("name", ["torch.optim.Muon", "torchao.optim.AdamW8bit", "bitsandbytes.optim.AdamW8bit"])
def test_from_the_disk_to_the_device_with_clipping_in_mixed_precision(name):
    flags = {"precision": "bf16-mixed", "gradient_clip_val": 0.05, "limit_val_batches": 0}
    trainer, _ = check(module(name), Placement.named("device_disk"), tolerance=2e-3, **flags)
    assert shortcuts(trainer)["device_update"] and shortcuts(trainer)["late_update"]


@pytest.mark.parametrize(
    ("name", "where", "hidden"),
    [
        ("bitsandbytes.optim.AdamW8bit", "disk", 4201),
        ("bitsandbytes.optim.AdamW8bit", "device", 4201),
        ("bitsandbytes.optim.PagedAdamW32bit", "device_disk", 4201),
        ("torchao.optim.AdamW8bit", "device_disk", 4204),
        ("torchao.optim.Adam4bit", "disk", 4202),
        ("torchao.optim.AdamWFp8", "device", 4204),
        ("torchao.optim.AdamWFp8", "disk", 4201),
    ],
)
def test_a_large_tensor_is_cut_between_the_blocks_of_its_state(name, where, hidden, monkeypatch):
    """The second begins inside a page. With 4201 they end inside a block, which torchao doesn't quantize."""

    def noting(optimizer, groups, *rest):
        lengths.update(param.numel() for group in groups for param in group["params"])
        step(optimizer, groups, *rest)

    lengths, step = set(), twin.step_twin
    monkeypatch.setattr(twin, "step_twin", noting)
    monkeypatch.setattr(tuning, "CHUNK", 256 << 10)
    make = module(name, lambda: nn.Sequential(Block(hidden)))
    trainer, _ = check(make, Placement.named(where, no_split_module_classes=[Block]), limit_val_batches=0)
    assert max(lengths) <= 1 << 18 < hidden * WIDTH and shortcuts(trainer)["late_update"]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_planner_counts_the_state_that_a_step_makes(name):
    net = matrices()
    optimizer = factory(name)(net.parameters())
    costs = count_costs(split_model(net), [optimizer], training=True)
    net(torch.ones(WIDTH)).sum().backward()
    optimizer.step()
    for key, param in net.named_parameters():
        arrays = [each for each in optimizer.state[param].values() if torch.is_tensor(each) and each.dim()]
        assert costs[key].state == sum(map(tensor_bytes, arrays))


@pytest.mark.parametrize("name", ["torchao.optim.AdamW8bit", "bitsandbytes.optim.AdamW8bit"])
def test_8_bit_adam_writes_at_most_65_percent_of_what_adamw_does(name):
    class Counting(Regressor):
        def on_validation_start(self):  # No update is unfinished here.
            self.seen.append(engine_of(self.trainer).meter.disk_written)

    def net():
        return nn.Sequential(nn.Linear(WIDTH, 4096, bias=False), nn.Linear(4096, WIDTH, bias=False))

    def written(name):
        trained = module(name, net, Counting)()
        Placement.named("disk").offloaded("bf16-mixed", max_epochs=2).fit(trained)
        return trained.seen[1] - trained.seen[0]

    assert 0 < written(name) <= 0.65 * written("torch.optim.AdamW")


@pytest.mark.parametrize("where", ["disk", "device"])
@pytest.mark.parametrize(
    "name", ["torchao.optim.AdamW8bit", "bitsandbytes.optim.AdamW8bit", "schedulefree.AdamWScheduleFree"]
)
def test_a_run_resumes_from_its_checkpoint(name, where):
    """Beside a stock run that isn't interrupted: the stock Trainer can't load torchao's state."""

    def fit(build, epochs, path=None):
        torch.manual_seed(0)
        trainer = build(max_epochs=epochs, limit_val_batches=0)
        trainer.fit(module(name, kind=Regressor)(), ckpt_path=path)
        return trainer

    placement = Placement.named(where)
    fit(placement.offloaded, 1).save_checkpoint("first.ckpt")
    trainer = fit(placement.offloaded, 2, "first.ckpt")
    assert_close(trainer.model.state_dict(), fit(placement.stock, 2).model.state_dict())
    assert shortcuts(trainer)["late_update"]


@pytest.mark.parametrize("where", ["disk", "device"])
@pytest.mark.parametrize("name", ["torchao.optim.AdamW8bit", "bitsandbytes.optim.AdamW8bit"])
def test_whoever_reads_the_state_sees_the_whole_step(name, where):
    class Reading(Comparable):
        def on_train_batch_end(self, *args):
            state = self.trainer.optimizers[0].state[self.net[0].weight]
            self.seen.append(int(state["step"]))
            moment = state["exp_avg"].dequantize() if "exp_avg" in state else state["absmax1"]
            self.seen.append(moment.sum().item())

    trainer, _ = check(module(name, kind=Reading), Placement.named(where), limit_val_batches=0)
    assert shortcuts(trainer)["late_update"]


def test_schedule_free_switches_its_weights_for_validation(placement):
    class Switching(Comparable):
        def on_validation_start(self):
            self.trainer.optimizers[0].eval()

        def on_validation_end(self):
            self.trainer.optimizers[0].train()
            self.seen.append(self.trainer.optimizers[0].param_groups[0]["weight_sum"])

    check(module("schedulefree.AdamWScheduleFree", kind=Switching), placement, max_epochs=2)


def test_settings_that_tie_tensors_together_take_the_slow_way():
    from bitsandbytes.optim import GlobalOptimManager

    def overridden():
        trained = module("bitsandbytes.optim.AdamW8bit")()
        GlobalOptimManager.get_instance().override_config(trained.net[0].weight, "optim_bits", 32)
        return trained

    makes = [
        module(f"{DEEPSPEED}.Muon", max_update_norm=0.5),
        module("torchao.optim.AdamW8bit", bf16_stochastic_round=True),
        overridden,
    ]
    try:
        for make in makes:
            trainer, _ = check(make, Placement.named("disk"), limit_val_batches=0)
            assert not shortcuts(trainer)["late_update"] and "the slow way" in str(engine_of(trainer).plan)
    finally:
        GlobalOptimManager.get_instance().initialize()


@pytest.mark.needs("g++")
def test_torchao_compiled():
    def net():
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2)), nn.Dropout(0.5))

    trainer, _ = check(module("torchao.optim.AdamWFp8", net), Placement.named("disk"), limit_val_batches=0)
    assert shortcuts(trainer)["late_update"]
