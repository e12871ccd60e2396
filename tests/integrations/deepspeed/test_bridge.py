"""Configs on this package's engine, against the stock Trainer set up by hand."""

import logging
import re
import runpy

import pytest
import torch
from lightning.pytorch.plugins import HalfPrecision, Precision
from torch.optim import SGD, Adam, AdamW

from lightning_offload import ConstantGradScaler, DynamicGradScaler, OffloadPrecision, OffloadStrategy
from lightning_offload.integrations.deepspeed.bridge import ConfigBridge
from tests.integrations.deepspeed.support import (
    ROOT,
    SHARED_CONFIGS,
    Net,
    adamw,
    fit,
    halving,
    loader,
    make_trainer,
    two_groups,
)

NO_CLIPPING = {"gradient_clipping": 0}


def run(folder, config, module=None, **options):
    return fit(folder, OffloadStrategy(deepspeed_config=config), module, **options)


def assert_same_training(module, reference):
    assert module.losses == pytest.approx(reference.losses, rel=1e-5)
    torch.testing.assert_close(module.state_dict(), reference.state_dict())
    assert not torch.equal(module.layers[0][0].weight, Net().layers[0][0].weight)


@pytest.mark.parametrize(
    ("section", "cls", "options"),
    [
        ({"type": "Adam", "params": {"weight_decay": 0.5}}, AdamW, {"weight_decay": 0.5}),
        ({"type": "adam", "params": {"weight_decay": 0.5, "adam_w_mode": False}}, Adam, {"weight_decay": 0.5}),
        ({"type": "AdamW", "params": {"lr": 0.1}}, AdamW, {"lr": 0.1, "weight_decay": 0}),
        ({"type": "AdamW", "params": {"lr": 0.1, "torch_adam": True}}, AdamW, {"lr": 0.1}),
        ({"type": "SGD", "params": {"lr": "auto", "momentum": 0.9}}, SGD, {"lr": 0.01, "momentum": 0.9}),
    ],
)
def test_the_config_optimizer_replaces_the_modules(tmp_path, section, cls, options):
    module = run(tmp_path, NO_CLIPPING | {"optimizer": section})
    assert type(module.trainer.optimizers[0]) is cls
    assert_same_training(module, fit(tmp_path, module=Net(lambda m: cls(m.parameters(), **options))))


def test_auto_values_and_the_modules_scheduler_survive(tmp_path):
    optimizer = {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto"}}
    zero = {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path / "nvme")}}
    module = run(tmp_path, NO_CLIPPING | {"optimizer": optimizer, "zero_optimization": zero}, Net(halving))
    assert_same_training(module, fit(tmp_path, module=Net(halving)))
    assert (tmp_path / "nvme").is_dir()


def test_the_modules_scheduler_starts_from_the_configs_rate(tmp_path):
    module = run(tmp_path, {"optimizer": {"type": "SGD", "params": {"lr": 0.4}}}, Net(halving))
    assert module.rates[:5] == [[rate, rate] for rate in (0.4, 0.4, 0.2, 0.2, 0.1)]


def test_the_config_scheduler_steps_with_the_optimizer(tmp_path):
    params = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
    config = {"gradient_accumulation_steps": 2, "scheduler": {"type": "WarmupDecayLR", "params": params}}
    module = run(tmp_path, config, Net(halving))
    assert [rates[1] for rates in module.rates[::2]] == pytest.approx([0, 0, 0.02, 0.02, 0.02 * 2 / 3])
    assert module.rates[::2] == module.rates[1::2]


def test_the_config_scheduler_resumes(tmp_path):
    config = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 15}}}
    run(tmp_path, config).trainer.save_checkpoint(tmp_path / "half.ckpt")
    torch.load(tmp_path / "half.ckpt", weights_only=True)
    resumed = run(tmp_path, config, max_epochs=2, ckpt_path=tmp_path / "half.ckpt")
    assert resumed.losses == pytest.approx(run(tmp_path, config, max_epochs=2).losses[10:])


def test_an_overflow_holds_the_config_scheduler(tmp_path):
    scheduler = {"type": "ExponentialLR", "params": {"gamma": 0.5}}
    config = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}, "scheduler": scheduler}
    module = run(tmp_path, config, Net(overflow_at=(1,)), max_steps=4)
    assert module.rates == [[0.01], [0.005], [0.005], [0.0025]]
    assert module.trainer.precision_plugin.scaler.scale == 128


def test_a_module_without_an_optimizer(tmp_path):
    with pytest.warns(UserWarning, match="returned `None`"):
        module = run(tmp_path, NO_CLIPPING | {"optimizer": {"type": "SGD", "params": {"lr": 0.1}}}, Net(lambda _: None))
    assert_same_training(module, fit(tmp_path, module=Net(lambda m: SGD(m.parameters(), 0.1))))


@pytest.mark.parametrize(
    ("config", "given", "meant"),
    [
        ({}, {}, {"gradient_clip_val": 1.0}),
        ({}, {"gradient_clip_val": 0.2, "accumulate_grad_batches": 3}, {}),
        ({"gradient_clipping": "auto", "bf16": {"enabled": "auto"}}, {}, {}),
        ({"gradient_clipping": 0.2}, {}, {"gradient_clip_val": 0.2}),
        (NO_CLIPPING | {"gradient_accumulation_steps": 3}, {}, {"accumulate_grad_batches": 3}),
        (
            NO_CLIPPING | {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 4},
            {},
            {"accumulate_grad_batches": 2},
        ),
        (NO_CLIPPING | {"bf16": {"enabled": True}}, {}, {"precision": "bf16-mixed"}),
        (NO_CLIPPING | {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, {}, {"precision": "bf16-mixed"}),
    ],
)
def test_settings(tmp_path, config, given, meant):
    module = run(tmp_path, config, Net(two_groups), **given)
    assert_same_training(module, fit(tmp_path, module=Net(two_groups), **given, **meant))


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"gradient_clipping": 0.5}, {"gradient_clip_val": 2}, "'gradient_clipping': 0.5.*gradient_clip_val=2"),
        ({"gradient_clipping": 0.5}, {"gradient_clip_algorithm": "value"}, "norm.*'value'"),
        ({"gradient_accumulation_steps": 1}, {"accumulate_grad_batches": 4}, "steps': 1.*accumulate_grad_batches=4"),
        ({"train_batch_size": 8}, {"accumulate_grad_batches": 3}, r"size': 8.*accumulate_grad_batches \(3\)"),
        ({"fp16": {"enabled": True}}, {"precision": "bf16-mixed"}, "'fp16.enabled': true.*'bf16-mixed'"),
        ({"torch_autocast": {"enabled": True}}, {"precision": "bf16-mixed"}, "float16.*'bf16-mixed'"),
        ({"bf16": {"enabled": False}}, {"precision": "bf16-true"}, "'bf16.enabled': false.*'bf16-true'"),
    ],
)
def test_contradictions_name_both(tmp_path, config, options, message):
    with pytest.raises(ValueError, match=message):
        run(tmp_path, config, **options)


@pytest.mark.parametrize(
    "config", [{"gradient_clipping": 1}, {"gradient_accumulation_steps": 2}, {"scheduler": {"type": "WarmupLR"}}]
)
def test_manual_optimization_ignores_nothing(tmp_path, config):
    module = Net()
    module.automatic_optimization = False
    with pytest.raises(ValueError, match="automatic_optimization=False"):
        run(tmp_path, config, module)


def test_another_batch_size_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="'train_micro_batch_size_per_gpu' of 16.*batch_size=4"):
        run(tmp_path, {"train_batch_size": 16})


def test_unused_keys_are_listed_once(tmp_path, caplog):
    strategy = OffloadStrategy(deepspeed_config={"steps_per_print": 5, "zero_optimization": {"overlap_comm": True}})
    trainer, module = make_trainer(tmp_path, strategy), Net(adamw)
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    with pytest.MonkeyPatch.context() as patch, caplog.at_level(logging.INFO, logger.name):
        patch.setattr(logger, "handlers", [caplog.handler])
        patch.setattr(logger, "propagate", False)
        trainer.fit(module, loader())
        trainer.test(module, loader(), verbose=False)
    assert caplog.text.count("steps_per_print, zero_optimization.overlap_comm") == 1


def scaler_of(plugin=None, **fp16):
    return ConfigBridge({"fp16": {"enabled": True} | fp16}).precision(plugin or Precision()).scaler


def test_loss_scale_keys():
    scaler = scaler_of(initial_scale_power=5, loss_scale_window=7, hysteresis=3, min_loss_scale=2)
    assert (scaler.scale, scaler.growth_interval, scaler.hysteresis, scaler.min_scale) == (32, 7, 3, 2)
    scaler = scaler_of(OffloadPrecision(), enabled="auto", loss_scale=128)
    assert (type(scaler), scaler.scale) == (ConstantGradScaler, 128)
    assert (
        scaler_of(loss_scale=8, loss_scale_window=0).scale == scaler_of(initial_scale_power=3, min_loss_scale=9).scale
    )


@pytest.mark.parametrize(("consecutive", "scale"), [(False, 2**15), (True, 2**16)])
def test_consecutive_hysteresis(consecutive, scale):
    scaler = scaler_of(consecutive_hysteresis=consecutive)
    for overflow in (True, False, True):
        scaler.update(overflow)
    assert scaler.scale == scale


def test_the_users_scaler_stays_unless_contradicted():
    plugin = OffloadPrecision(scaler=DynamicGradScaler(hysteresis=5))
    assert scaler_of(plugin, loss_scale=0, hysteresis=5) is plugin.scaler
    with pytest.raises(ValueError, match="'fp16.hysteresis': 2.*hysteresis=5"):
        scaler_of(plugin, hysteresis=2)
    with pytest.raises(ValueError, match="16-true"):
        scaler_of(HalfPrecision("16-true"))


@pytest.mark.filterwarnings("ignore:The DeepSpeed config means")
@pytest.mark.parametrize("path", SHARED_CONFIGS, ids=lambda path: path.stem)
def test_public_configs_and_their_variants_train(tmp_path, path):
    module = run(tmp_path, path, max_epochs=2)
    assert sum(module.losses[10:]) < sum(module.losses[:10])
    text = path.read_text().replace('"cpu"', '"CPU"').replace("{\n", "{  # tuned\n")
    (tmp_path / "variant.json").write_text(text, encoding="utf-16", newline="\r\n")
    assert run(tmp_path, tmp_path / "variant.json", max_epochs=2).losses == module.losses


def test_the_example_learns(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["from_deepspeed.py"])
    runpy.run_path(str(ROOT / "examples" / "from_deepspeed.py"), run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] / 10
