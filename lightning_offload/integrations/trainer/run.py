"""One run of a Trainer on an engine. The strategy overrides its methods with these, and the callback patches them in.

Each method that a strategy has too takes the stock one first.
"""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

from lightning_offload.compat.lightning import reporting_device, setup_model
from lightning_offload.engine import Settings
from lightning_offload.integrations.common import building
from lightning_offload.integrations.common.announcer import Announcer
from lightning_offload.integrations.common.import_name import either, inherits
from lightning_offload.integrations.trainer import clipping
from lightning_offload.integrations.trainer.early_build import noticing_early_builds
from lightning_offload.integrations.trainer.hooks import around_hooks
from lightning_offload.planning.sizes import BudgetError

log = logging.getLogger(__name__)


class Run:
    def __init__(self, trainer: Trainer, settings: Settings, devices: list[torch.device], local_ranks: int = 1) -> None:
        self._trainer, self._strategy = trainer, trainer.strategy
        self._shows_progress = trainer.is_global_zero and trainer.progress_bar_callback is not None
        self._announcer, self._step = Announcer(trainer.state.fn == TrainerFn.FITTING), trainer.global_step
        self.engine = building.make_engine(
            settings, devices, local_ranks, self._shows_progress, trainer.default_root_dir, self._announcer.planned
        )
        self._followed: list[Any] = []
        self._setting_up, self._running = ExitStack(), ExitStack()
        self._is_running = True
        self._running.enter_context(clipping.using(self.engine.gradients, trainer.precision_plugin))
        self._running.enter_context(around_hooks(trainer, self.engine.hook))
        self._stream_checkpoints()

    def _stream_checkpoints(self) -> None:
        strategy, engine, stock = self._strategy, self.engine, self._strategy.checkpoint_io

        def restore() -> None:
            # The stock one would copy the whole checkpoint into RAM if the model is saved after the run.
            if not engine.is_tight:
                strategy.checkpoint_io = stock

        strategy.checkpoint_io = building.checkpoint_io(stock, engine, self._shows_progress)
        self._running.callback(restore)

    # Setting up

    def before_setup_hooks(self) -> None:
        """Keep within the budgets what setup hooks make: the model itself, or a copy, as weight averaging does."""
        trainer, module = self._trainer, self._trainer.lightning_module
        self._running.enter_context(noticing_early_builds(self.engine, module))
        self.engine.take_over(module)
        is_large = not self.engine.fits_easily(module)
        may_grow = not all(inherits(module, hook, LightningModule) for hook in ("setup", "configure_model"))
        # That callback builds the model itself, and copies it to `module.device`. Older Lightnings lack its class.
        averages = any(each.__name__ == "WeightAveraging" for cb in trainer.callbacks for each in type(cb).__mro__)  # type: ignore[attr-defined]
        if is_large or (may_grow and averages):
            self._setting_up.enter_context(reporting_device(module, torch.device("cpu")))
        if is_large or may_grow:
            self._setting_up.enter_context(building.building(self.engine, nullcontext, None, False))

    def tensor_init_context(self, stock: object, empty_init: bool | None = None) -> AbstractContextManager[None]:
        precision = self._trainer.precision_plugin.tensor_init_context
        return building.building(self.engine, precision, empty_init, self._shows_progress)

    def load_model_state_dict(
        self, stock: Callable[..., None], checkpoint: Mapping[str, Any], strict: bool = True
    ) -> None:
        module, weights = self._trainer.lightning_module, checkpoint["state_dict"]
        self.engine.take_over(module)
        with building.loading_weights(self.engine, module, weights, self._shows_progress) as state_dict:
            stock({**checkpoint, "state_dict": state_dict}, strict=strict)

    def setup(self, stock: object, trainer: Trainer) -> None:
        """Do what `Strategy.setup` does, but let the plan say where each tensor goes."""
        strategy, engine = self._strategy, self.engine
        self._setting_up.close()
        assert strategy.accelerator is not None and strategy.model is not None
        strategy.accelerator.setup(trainer)
        fitting, module = trainer.state.fn == TrainerFn.FITTING, trainer.lightning_module
        engine.take_over(module)
        with self._within_budget():
            strategy.model = strategy.precision_plugin.convert_module(strategy.model)
        strategy.model = setup_model(strategy, strategy.model)
        place = partial(
            engine.place,
            training=fitting,
            autocasts=isinstance(strategy.precision_plugin, either(MixedPrecision)),
            accumulates=trainer.accumulate_grad_batches > 1,
        )
        if fitting:
            if strategy.root_device.type != "cpu":  # An optimizer may look at where its parameters are.
                place(module, None)
            with self._within_budget():
                strategy.setup_optimizers(trainer)
        strategy.setup_precision_plugin()
        self._followed = list(strategy.optimizers) if fitting else []
        place(module, self._followed)

    def _within_budget(self) -> AbstractContextManager[None]:
        return building.within_budget(self.engine, self._trainer.lightning_module)

    def load_optimizer_state_dict(self, stock: object, checkpoint: Mapping[str, Any]) -> None:
        self._follow_optimizers()
        for optimizer, state in zip(self._strategy.optimizers, checkpoint["optimizer_states"], strict=False):
            building.load_optimizer(self.engine, optimizer.load_state_dict, state)

    def _follow_optimizers(self) -> None:
        if self._strategy.optimizers != self._followed:  # The Tuner, or the user, has swapped them.
            self._followed = list(self._strategy.optimizers)
            self.engine.follow(self._followed)

    # Running

    def training_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._follow_optimizers()
        with ExitStack() as stack:
            try:
                stack.enter_context(self.engine.batch(args[:1], training=True))
            except BudgetError as error:
                raise self._with_checkpoint(error) from None
            return stock(*args, **kwargs)

    def _with_checkpoint(self, error: BudgetError) -> BudgetError:
        """The error comes between two steps, and on every rank, so no training need be lost."""
        trainer, folder = self._trainer, getattr(self._trainer.checkpoint_callback, "dirpath", None)
        if folder is None or not trainer.global_step:
            return error
        trainer.save_checkpoint(path := os.path.join(folder, f"over-budget-step={trainer.global_step}.ckpt"))
        return BudgetError(f"{error} Resume with ckpt_path={path!r}.", error.place, error.smallest)

    def evaluation_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.engine.batch(args[:1], training=False):
            return stock(*args, **kwargs)

    def optimizer_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._follow_optimizers()
        with self.engine.step():
            return stock(*args, **kwargs)

    def on_train_batch_end(self) -> None:
        """By now Lightning has counted the step and the batch, and has stepped the schedulers."""
        self.engine.step_counted()
        if self._step != self._trainer.global_step:
            self._step = self._trainer.global_step
            self._announcer.stepped()

    def state_dict(self, stock: Callable[..., Any], *args: Any) -> Any:
        with self.engine.save():
            return stock(*args)

    def save_checkpoint(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Never save a model that a failed read or write has torn, least of all over a good checkpoint."""
        with self.engine.save():
            if self.engine.failure is None:
                return stock(*args, **kwargs)
        # An error from an `on_exception` hook would keep Lightning from cleaning up.
        if not (self._trainer.interrupted and self._is_running):
            raise self.engine.failure
        return rank_zero_warn("No checkpoint was saved, because the failure has left the model's state incomplete.")

    def teardown(self, stock: Callable[[], None]) -> None:
        """Lightning calls this however the run ends. It brings what is on the devices to the host."""
        self._is_running = False
        with self._running, _keeping_first_error(self._trainer), self._setting_up, ExitStack() as stack:
            try:
                overrun = None if self._trainer.interrupted else self.engine.overrun()
            finally:
                stack.enter_context(self.engine.closing())
            self._setting_up.close()
            with self._within_budget() if self._strategy.root_device.type != "cpu" else nullcontext():
                stock()
            if overrun is not None:
                rank_zero_warn(f"The run has finished, but its last batches passed a budget. {overrun}")


@contextmanager
def _keeping_first_error(trainer: Trainer) -> Iterator[None]:
    """Cleaning up after an error often fails for the same cause, which the user is being told already."""
    try:
        yield
    except Exception:
        if not trainer.interrupted:
            raise
        log.debug("Cleaning up after an error failed too.", exc_info=True)
