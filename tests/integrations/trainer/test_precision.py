import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision, Precision
from torch import nn
from torch.utils.data import DataLoader

from lightning_offload import BaseGradScaler, ConstantGradScaler, DynamicGradScaler, GradientFlush, OffloadPrecision
from lightning_offload.gradient_math import GradientMath
from lightning_offload.integrations.trainer.precision import upgrade

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Net(LightningModule):
    def __init__(self, overflow_at=(), none_at=(), optimizer=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        self.overflow_at, self.none_at, self.make_optimizer = overflow_at, none_at, optimizer or torch.optim.AdamW

    def training_step(self, batch, batch_idx):
        if batch_idx in self.none_at:
            return None
        output = self.layers(batch)
        self.compute_dtype = output.dtype
        return output.float().square().mean() * (1e9 if batch_idx in self.overflow_at else 1)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters(), lr=0.05)

    def train_dataloader(self):
        return DataLoader(torch.randn(16, 4, generator=torch.Generator().manual_seed(0)), batch_size=2)


def fit(model, plugin, ckpt_path=None, **options):
    trainer = Trainer(accelerator="cpu", plugins=[plugin], **{"max_epochs": 1, **QUIET, **options})
    trainer.fit(model, ckpt_path=ckpt_path)
    return trainer


def stock():
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1024, growth_interval=3))


def ours(hysteresis=1):
    return OffloadPrecision(scaler=DynamicGradScaler(1024, growth_interval=3, hysteresis=hysteresis))


def assert_same_training(first, second, tolerance=0):
    states = [(t.lightning_module.state_dict(), t.optimizers[0].state_dict()["state"]) for t in (first, second)]
    torch.testing.assert_close(*states, rtol=tolerance, atol=tolerance)


@settings(derandomize=True, deadline=None, max_examples=15)
@given(
    st.sets(st.integers(0, 7), max_size=3),
    st.sets(st.integers(0, 7), max_size=2),
    st.integers(1, 3),
    st.sampled_from([(None, None), (0.05, "norm"), (0.01, "value")]),
    st.booleans(),
)
def test_fp16_is_bit_for_bit_the_stock_trainer(overflow_at, none_at, window, clip, upgraded):
    options = {"accumulate_grad_batches": window, "gradient_clip_val": clip[0], "gradient_clip_algorithm": clip[1]}
    expected = fit(Net(overflow_at, none_at), stock(), **options)
    actual = fit(Net(overflow_at, none_at), upgrade(stock()) if upgraded else ours(), **options)
    assert_same_training(actual, expected)
    assert actual.scaler.scale == expected.scaler.get_scale()
    assert actual.lightning_module.compute_dtype == torch.float16


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, partial(torch.optim.LBFGS, max_iter=2)])
def test_bf16_is_the_stock_trainer(optimizer):
    plugins = OffloadPrecision("bf16-mixed"), MixedPrecision("bf16-mixed", "cpu")
    trainers = [fit(Net(optimizer=optimizer), plugin, gradient_clip_val=0.05) for plugin in plugins]
    torch.testing.assert_close(*(trainer.model.state_dict() for trainer in trainers), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "reference"),
    [(ours, stock), (partial(OffloadPrecision, "bf16-mixed"), partial(MixedPrecision, "bf16-mixed", "cpu"))],
)
def test_fused_optimizers_clip(make, reference):
    fused = fit(Net({2}, optimizer=partial(torch.optim.AdamW, fused=True)), make(), gradient_clip_val=0.05)
    assert_same_training(fused, fit(Net({2}), reference(), gradient_clip_val=0.05), 1e-4)


def test_a_skipped_step_changes_nothing():
    skipping = fit(Net(range(3, 8)), ours())
    assert_same_training(skipping, fit(Net(), ours(), limit_train_batches=3))
    assert skipping.precision_plugin.skipped_steps == 5


def test_gradients_are_reached_only_through_the_replaceable_math():
    class Recorder(GradientMath):
        calls = []

        def norms(self, params):
            return [torch.tensor(4.0)]

        def scale(self, params, factor):
            self.calls.append(float(factor))

        def finite(self, params):
            self.calls.append("finite")
            return True

    plugin, model = ours(), Net()
    plugin.gradients = Recorder()
    fit(model, plugin, limit_train_batches=1, gradient_clip_val=1)
    assert Recorder.calls[-3:] == ["finite", 1 / 1024, pytest.approx(0.25)]
    assert model.layers[2].bias.grad.norm() > 10


class Manual(LightningModule):
    """Runs a script of backward, clip and step calls. Its maths stays in float32, so scaling must be invisible."""

    def __init__(self, script, poison=1.0):
        super().__init__()
        self.automatic_optimization = False
        self.script, self.poison = script, poison
        self.a, self.b, self.shared = (nn.Parameter(torch.tensor([1.0, -2.0])) for _ in range(3))

    def training_step(self, batch):
        optimizers = self.optimizers()
        for action, index in self.script:
            if action == "backward":
                self.manual_backward((self.a**2 + self.poison * self.b**2 + self.shared**2).sum())
            elif action in ("norm", "value"):
                self.clip_gradients(optimizers[index], 0.5, action)
            else:
                optimizers[index].step()
                (self.a, self.b)[index].grad = None
        self.shared.grad = None

    def configure_optimizers(self):
        return [torch.optim.SGD([param, self.shared], lr=0.01) for param in (self.a, self.b)]

    def train_dataloader(self):
        return DataLoader(range(4))


BACKWARD, STEP_A, STEP_B = ("backward", None), ("step", 0), ("step", 1)


@pytest.mark.parametrize(
    "script",
    [
        [BACKWARD, STEP_A, STEP_B],
        [BACKWARD, ("norm", 0), STEP_A, ("value", 1), STEP_B],
        [BACKWARD, ("norm", 0), BACKWARD, STEP_A, STEP_B],
    ],
)
def test_manual_optimization_sees_true_gradients_while_the_scale_moves(script):
    actual = fit(Manual(script), OffloadPrecision(scaler=DynamicGradScaler(4, growth_interval=1)))
    assert actual.scaler.scale == 4 * 2**8
    torch.testing.assert_close(actual.model.state_dict(), fit(Manual(script), Precision()).model.state_dict())


def test_gradients_accumulate_across_another_optimizers_change_of_scale():
    script = [BACKWARD, STEP_A, BACKWARD, STEP_B]
    actual = fit(Manual(script), OffloadPrecision(scaler=DynamicGradScaler(4, growth_interval=1)))
    torch.testing.assert_close(actual.model.b, fit(Manual(script), Precision()).model.b)


def test_early_clipping_by_value_does_not_hide_an_overflow():
    model = Manual([BACKWARD, ("value", 1), STEP_B], poison=torch.inf)
    assert fit(model, ours()).precision_plugin.skipped_steps == 4
    assert model.b.tolist() == [1, -2]


class Halving(BaseGradScaler):
    def update(self, overflow):
        self.scale /= 1 + overflow


@pytest.mark.parametrize("scaler", [DynamicGradScaler(4), ConstantGradScaler(4), Halving(4)])
def test_one_optimizer_that_always_overflows_stops_the_run(scaler):
    model = Manual([BACKWARD, STEP_A, STEP_B], poison=torch.nan)
    with pytest.raises(FloatingPointError, match="overflow without end"):
        fit(model, OffloadPrecision(scaler=scaler), max_epochs=20)


def default_stock():
    return MixedPrecision("16-mixed", "cpu")


@pytest.mark.parametrize(
    ("writer", "reader"),
    [
        (ours, default_stock),
        (stock, ours),
        (stock, lambda: upgrade(default_stock())),
        (partial(ours, 2), partial(ours, 2)),
    ],
)
def test_a_resumed_run_is_the_same_run(writer, reader, tmp_path):
    path = tmp_path / "last.ckpt"
    fit(Net({6}), writer()).save_checkpoint(path)
    torch.load(path, weights_only=True)
    resumed, whole = fit(Net({6}), reader(), path, max_epochs=2), fit(Net({6}), writer(), max_epochs=2)
    assert_same_training(resumed, whole)
    states = resumed.precision_plugin.state_dict(), whole.precision_plugin.state_dict()
    for key in states[0].keys() & states[1].keys():
        assert states[0][key] == states[1][key], key


def test_stock_lightning_resumes_the_scale_of_any_scaler(tmp_path):
    fit(Net({1}), OffloadPrecision(scaler=Halving(64))).save_checkpoint(tmp_path / "last.ckpt")
    assert fit(Net(), default_stock(), tmp_path / "last.ckpt", max_epochs=2).scaler.get_scale() == 32


def test_upgrade_leaves_the_users_own_choices_alone():
    class Custom(MixedPrecision):
        pass

    class CustomScaler(torch.amp.GradScaler):
        pass

    scalers = torch.amp.GradScaler("cpu", enabled=False), CustomScaler("cpu")
    plugins = [ours(), Custom("bf16-mixed", "cpu")]
    for plugin in plugins + [MixedPrecision("16-mixed", "cpu", scaler) for scaler in scalers]:
        assert upgrade(plugin) is plugin
    assert type(upgrade(MixedPrecision("bf16-mixed", "cpu"))) is OffloadPrecision
    assert all(isinstance(upgrade(cls()), cls) for cls in (Precision, HalfPrecision))


def test_an_accelerator_unknown_to_lightning_gets_scaling_and_its_own_autocast():
    plugin, model = upgrade(MixedPrecision("16-mixed", "cuda")), Net()
    model.trainer = SimpleNamespace(strategy=SimpleNamespace(root_device=torch.device("xpu", 1)))
    plugin.connect(nn.Sequential(model), [], [])
    assert (plugin.device, plugin.scaler.scale, plugin.scaler.growth_interval) == ("xpu", 2**16, 2000)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: OffloadPrecision("16"), "must be '16-mixed' or"),
        (lambda: OffloadPrecision("bf16-mixed", ConstantGradScaler(2)), "Leave out the scaler"),
        (lambda: OffloadPrecision(scaler=torch.amp.GradScaler("cpu")), "must be a BaseGradScaler"),
        (lambda: fit(Net(optimizer=torch.optim.LBFGS), ours()), "LBFGS"),
        (lambda: fit(Net().half(), ours()), "Keep trainable parameters in float32"),
    ],
)
def test_bad_input_is_explained(attempt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attempt()


def test_everything_can_be_written_in_yaml(tmp_path, monkeypatch):
    config = tmp_path / "config.yaml"
    config.write_text("""
trainer:
  logger: false
  callbacks:
    - class_path: lightning_offload.GradientFlush
      init_args: {bucket: {class_path: lightning_offload.AsyncGradientBucket}}
  plugins:
    - class_path: lightning_offload.OffloadPrecision
      init_args:
        precision: 16-mixed
        scaler:
          class_path: lightning_offload.DynamicGradScaler
          init_args: {initial_scale: 1e3, growth_factor: 4, backoff_factor: 0.25, growth_interval: 7,
                      min_scale: 1, max_scale: 1e6, hysteresis: 3, verbose: true}
""")
    monkeypatch.setattr(sys, "argv", ["train", "--config", str(config)])
    trainer = LightningCLI(Net, run=False, seed_everything_default=False).trainer
    assert (trainer.scaler.scale, trainer.scaler.max_scale, trainer.scaler.hysteresis) == (1e3, 1e6, 3)
    assert any(isinstance(callback, GradientFlush) for callback in trainer.callbacks)
