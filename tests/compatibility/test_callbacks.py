"""Lightning's own callbacks, and the life of a model over several runs."""

import copy
import os
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim.swa_utils import get_ema_avg_fn

from tests.compatibility.support import cases, on, regressor
from tests.compatibility.test_modules import tied
from tests.models import ADAMW, Regressor, loader, stack
from tests.parity import QUIET, Placement, assert_close, check, outcome

normed = partial(stack, 2, norm=nn.BatchNorm1d)

CALLBACKS = {
    "early_stopping": lambda: callbacks.EarlyStopping("val_loss", min_delta=10, patience=1),
    "accumulation_schedule": lambda: callbacks.GradientAccumulationScheduler({0: 1, 1: 3}),
    "learning_rate_monitor": lambda: callbacks.LearningRateMonitor("step", log_momentum=True),
    # On an accelerator, torch cannot take the plain average of an integer buffer.
    "weight_averaging": lambda: callbacks.WeightAveraging(use_buffers=False),
    "weight_averaging_on_the_host": lambda: callbacks.WeightAveraging("cpu", avg_fn=get_ema_avg_fn(0.5)),
    "ema": lambda: callbacks.EMAWeightAveraging(decay=0.5),
    "swa": lambda: callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1, annealing_epochs=1),
    "pruning": lambda: callbacks.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.2),
    "summary": lambda: callbacks.ModelSummary(-1),
    "timer": lambda: callbacks.Timer("01:00:00:00"),
    "on_exception_checkpoint": lambda: callbacks.OnExceptionCheckpoint("."),
    "lambda": lambda: callbacks.LambdaCallback(on_train_epoch_end=lambda trainer, module: module.net[0].zero_grad()),
}


class Normed(Regressor):
    def __init__(self, **options):
        super().__init__(normed, **options)
        self.example_input_array = torch.ones(2, 12)


@pytest.mark.parametrize("callback", **cases(CALLBACKS))
def test_callbacks(placement, callback):
    flags = {"enable_model_summary": True, "enable_checkpointing": callback is CALLBACKS["on_exception_checkpoint"]}
    make = regressor(base=Normed, data=partial(loader, size=8))
    check(make, placement, callbacks=lambda: [callback()], max_epochs=3, limit_train_batches=3, **flags)


def test_backbone_finetuning(placement):
    class Finetuned(Regressor):
        def __init__(self, **options):
            super().__init__(**options)
            self.backbone = normed()

        def forward(self, x):
            return self.net(self.backbone(x))

    check(regressor(base=Finetuned), placement, callbacks=lambda: [callbacks.BackboneFinetuning(1)], max_epochs=3)


def test_progress_bar_and_prediction_writer(placement):
    class Writer(callbacks.BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, indices):
            module.seen.append(predictions)

    def run(trainer, module):
        trainer.fit(module)
        trainer.predict(module)

    check(
        regressor(), placement, run=run, callbacks=lambda: [Writer("epoch")], enable_progress_bar=True, offloads=False
    )


def test_a_checkpoint_from_mid_fit_loads_into_a_plain_model(placement):
    def run(trainer, module):
        trainer.fit(module)
        plain = regressor(tied)()
        plain.load_state_dict(torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"])
        module.seen.append(plain.state_dict())

    def saving():
        return [callbacks.ModelCheckpoint(every_n_train_steps=3)]

    check(regressor(tied), placement, run=run, callbacks=saving, enable_checkpointing=True)


def test_resuming_under_another_placement(placement):
    def finish(first, second):
        torch.manual_seed(0)
        trainer = first()
        trainer.fit(regressor(tied)())
        trainer.save_checkpoint("first.ckpt")
        trainer, module = second(max_epochs=2), regressor(tied)()
        trainer.fit(module, ckpt_path="first.ckpt")
        return outcome(trainer, module)

    other = Placement.named("disk" if placement.accelerated else "device_disk")
    assert_close(finish(placement.offloaded, other.offloaded), finish(placement.stock, other.stock))


def test_validate_fit_test_and_fit_again(placement):
    def run(trainer, module):
        trainer.validate(module, verbose=False)
        trainer.fit(module)
        trainer.save_checkpoint("first.ckpt")
        trainer.test(module, ckpt_path="first.ckpt", verbose=False)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(module)

    _, module = check(regressor(normed), placement, run=run)
    assert [path.name for path in Path().rglob("*") if path.is_file()] == ["first.ckpt"]
    for param in module.parameters():
        assert type(param) is nn.Parameter and not param._post_accumulate_grad_hooks
    for trained, fresh in zip(module.net.modules(), normed().modules(), strict=True):
        assert vars(trained).keys() == vars(fresh).keys()
    L.Trainer(max_epochs=1, accelerator="cpu", **QUIET).fit(module)


@pytest.mark.parametrize("search", ["lr_find", "scale_batch_size"])
def test_tuner(placement, search):
    class Tuned(Regressor):
        lr, batch_size = 0.01, 2

        def configure_optimizers(self):
            return ADAMW(self.parameters(), lr=self.lr)

        def train_dataloader(self):
            return loader(size=self.batch_size)

    def run(trainer, module):
        options = {"num_training": 14, "max_lr": 0.01} if search == "lr_find" else {"max_trials": 2}
        getattr(Tuner(trainer), search)(module, **options)
        module.seen += [module.lr, module.batch_size]
        trainer.fit(module)

    check(regressor(base=Tuned), placement, run=run)


def test_two_runs_share_a_folder(placement, tmp_path):
    placement.options["offload_folder"] = folder = tmp_path / "shared"
    inner = Placement.named("disk", offload_folder=folder)

    def another_run(trainer, module):
        if trainer.global_step == 3:
            other = regressor()()
            (inner.offloaded if len(trainers) > 1 else inner.stock)().fit(other)
            module.seen.append(copy.deepcopy(other.state_dict()))

    def run(trainer, module):
        trainers.append(trainer)
        trainer.fit(module)

    trainers = []
    check(regressor(), placement, run=run, callbacks=lambda: [on(on_train_batch_end=another_run)])
    assert not folder.exists() or not os.listdir(folder)


@pytest.mark.parametrize("how", ["in_place", "wrapped"])
@pytest.mark.parametrize("where", ["disk", "device-callback"])
def test_compiled_blocks_settle(where, how):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def net():
        torch.compiler.reset()
        net = stack(2)
        for index in range(2):
            if how == "in_place":
                net[index].compile(backend=backend)
            else:
                net[index] = torch.compile(net[index], backend=backend)
        return net

    counts = []
    counting = on(on_train_batch_end=lambda *_: counts.append(len(graphs)))
    make = regressor(net, data=partial(loader, batches=200), optimizer=partial(torch.optim.SGD, lr=0.01))
    check(make, Placement.named(where), callbacks=lambda: [counting], limit_val_batches=0)
    assert counts[199] < counts[205] == counts[-1]
