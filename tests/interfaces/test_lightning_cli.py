import inspect
import re
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

import lightning_offload
from tests import parity
from tests.interfaces.conftest import EXAMPLES

CONFIGS = sorted((EXAMPLES / "configs").glob("*.yaml"))
OPTIONS = {
    "OffloadStrategy": "trainer.strategy",
    "DeepSpeedOffloadStrategy": "trainer.strategy",
    "OffloadCallback": "trainer.callbacks",
    "OffloadMonitor": "trainer.callbacks",
    "GradientFlush": "trainer.callbacks",
    "OffloadPrecision": "trainer.plugins",
}


def build(monkeypatch, text, *args):
    monkeypatch.setattr("sys.argv", ["train.py"])
    Path("config.yaml").write_bytes(text.encode())
    return LightningCLI(BoringModel, args=["--config=config.yaml", *args], run=False, seed_everything_default=False)


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_a_shipped_config_trains_and_so_does_its_printed_form(example, monkeypatch, tiny_model, config):
    # This process holds more than the shipped budgets, which are meant for one that only trains.
    text = re.sub(r"cpu: \dGiB", "cpu: 64GiB", config.read_text())
    flags = [f"--model.name={tiny_model}", "--data.length=8", "--trainer.max_steps=2", "--trainer.limit_val_batches=1"]
    if config.stem == "balanced" and not parity.ON_CUDA:
        text = text.replace("accelerator: gpu", "accelerator: {class_path: tests.sim.SimAccelerator}")
        # With the `kernels` package installed, transformers refuses to switch modes on a device it doesn't know.
        monkeypatch.setattr("transformers.PreTrainedModel.train", torch.nn.Module.train)
    elif config.stem == "balanced" and parity.DEVICE_COUNT < 2:
        pytest.skip("needs two GPUs")
    Path("shipped.yaml").write_text(text)
    Path("printed.yaml").write_text(example("train.py", "fit", "--config=shipped.yaml", *flags, "--print_config"))
    example("train.py", "fit", "--config=shipped.yaml", *flags)
    example("train.py", "fit", "--config=printed.yaml")

    first, second = (torch.load(path) for path in sorted(Path().rglob("*.ckpt")))
    assert first["global_step"] == 2
    parity.assert_close(second["state_dict"], first["state_dict"])


@pytest.mark.parametrize("name", OPTIONS)
def test_help_explains_each_argument(monkeypatch, capsys, name):
    with pytest.raises(SystemExit):
        build(monkeypatch, "{}", f"--{OPTIONS[name]}.help=lightning_offload.{name}")
    entries = [" ".join(entry.split()) for entry in re.split(r"\n  (?=--)", capsys.readouterr().out)]
    for argument in inspect.signature(getattr(lightning_offload, name)).parameters:
        (entry,) = (entry for entry in entries if re.match(rf"--{OPTIONS[name]}\S*\.{argument}[ ,]", entry))
        assert re.search(r"[A-Za-z\"]+ [a-z]+ .*\(type:", entry), entry


@pytest.mark.parametrize(
    ("written", "scale"),
    [("ConstantGradScaler, init_args: {initial_scale: 128}", 128), ("DynamicGradScaler", 2**16)],
)
def test_a_scaler_nests_in_the_plugin(monkeypatch, written, scale):
    scaler = f"{{class_path: lightning_offload.{written}}}"
    text = (
        f"trainer: {{plugins: [{{class_path: lightning_offload.OffloadPrecision, init_args: {{scaler: {scaler}}}}}]}}"
    )
    assert build(monkeypatch, text).trainer.precision_plugin.scaler.scale == scale


def test_a_bucket_nests_in_the_flush(monkeypatch):
    bucket = "{bucket: {class_path: lightning_offload.AsyncGradientBucket}}"
    text = f"trainer: {{callbacks: [{{class_path: lightning_offload.GradientFlush, init_args: {bucket}}}]}}"
    assert isinstance(build(monkeypatch, text).trainer.callbacks[0].bucket, lightning_offload.AsyncGradientBucket)


def test_the_deepspeed_strategy_is_built_from_yaml(monkeypatch):
    arguments = "{deepspeed_config: {zero_optimization: {stage: 2}}}"
    text = f"trainer: {{strategy: {{class_path: lightning_offload.DeepSpeedOffloadStrategy, init_args: {arguments}}}}}"
    assert isinstance(build(monkeypatch, text).trainer.strategy, lightning_offload.DeepSpeedOffloadStrategy)


@pytest.mark.parametrize("owner", ["strategy: {}", "callbacks: [{}]"])
@pytest.mark.parametrize(
    ("arguments", "device_map", "max_memory"),
    [
        ("max_memory: {0: 1GiB, 1: 2 gb, CPU: 5000000000}", "auto", {0: 2**30, 1: 2 * 10**9, "cpu": 5 * 10**9}),
        ("max_memory: {'0': 1GiB, 'cuda:1': 1e9, cpu: 5.0e+9}", "auto", {0: 2**30, 1: 10**9, "cpu": 5 * 10**9}),
        ("device_map: {net.0: 0, 1: cpu, '': Disk}", {"net.0": 0, "1": "cpu", "": "disk"}, {}),
        ("device_map: Balanced", "balanced", {}),
        ("device_map: 0", {"": 0}, {}),
    ],
)
def test_yaml_reaches_the_settings_unharmed(monkeypatch, owner, arguments, device_map, max_memory):
    name = "OffloadStrategy" if "strategy" in owner else "OffloadCallback"
    entry = owner.format(f"{{class_path: lightning_offload.{name}, init_args: {{{arguments}}}}}")
    trainer = build(monkeypatch, f"\ufefftrainer:\r\n  {entry}\r\n").trainer
    settings = (trainer.strategy if "strategy" in owner else trainer.callbacks[0])._settings
    assert (settings.device_map, settings.max_memory) == (device_map, max_memory)


def test_the_strategy_has_a_name():
    assert isinstance(L.Trainer(strategy="offload").strategy, lightning_offload.OffloadStrategy)
