"""Connect an engine to a Trainer for one run. The strategy and the callback both do it through here."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from lightning_offload.engine import guards
from lightning_offload.engine.engine import Engine
from lightning_offload.engine.settings import Settings
from lightning_offload.integrations.trainer import building, progress
from lightning_offload.integrations.trainer.checkpoint_io import StreamingCheckpointIO, within_budget
from lightning_offload.integrations.trainer.stepping import stepping, using_gradients_of
from lightning_offload.planning.placement import Plan
from lightning_offload.shadow import shadow
from lightning_offload.storage.tensors import CPU, plain_torch

# A plan is logged again when it moves this share of the model between the places.
_WORTH_TELLING = 0.2


def default_folder(root: str | None) -> Path:
    """Return the offload folder for a Trainer's root, which may be a URL."""
    return Path(root if root and "://" not in root else ".").absolute() / "lightning-offload"


def shows_progress(trainer: Trainer) -> bool:
    return trainer.is_global_zero and trainer.progress_bar_callback is not None


class Attachment:
    """Shadows the methods that would move or touch every parameter, on the instances alone, until `close`."""

    def __init__(self, trainer: Trainer, settings: Settings, devices: list[torch.device], local_ranks: int = 1) -> None:
        self._trainer, self._strategy = trainer, trainer.strategy
        track = partial(progress.track, enabled=shows_progress(trainer))
        self.engine = Engine(settings, devices, default_folder(trainer.default_root_dir), track, local_ranks)
        self.engine.on_plan = self._tell
        self._told: Plan | None = None
        self._shadows, self._optimizers, self._setting_up = ExitStack(), ExitStack(), ExitStack()
        self._is_set_up, self._is_running = False, True
        self._followed: list[Optimizer] = []

        strategy, precision = self._strategy, trainer.precision_plugin
        self._replace(strategy, "tensor_init_context", self._building)
        self._replace(strategy, "model_to_device", lambda: None)
        self._replace(strategy, "setup", self._setup)
        self._replace(strategy, "load_optimizer_state_dict", self._load_optimizers)
        for name in ("setup_optimizers", "load_model_state_dict", "teardown"):
            self._wrap(strategy, name, getattr(self, f"_{name}"))
        self._wrap(strategy, "training_step", partial(self._step, True))
        for name in ("validation_step", "test_step", "predict_step"):
            self._wrap(strategy, name, partial(self._step, False))
        self._wrap(precision, "backward", self._backward)
        self._shadows.enter_context(using_gradients_of(self.engine, precision))
        self._stream_checkpoints(strategy)
        vars(trainer).pop("save_checkpoint", None)  # A failed run leaves its refusal behind.
        self._wrap(trainer, "save_checkpoint", self._save_checkpoint)

    def _replace(self, owner: object, name: str, value: Any) -> None:
        self._shadows.enter_context(shadow(owner, name, value))

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._replace(owner, name, partial(wrapper, getattr(owner, name)))

    def _stream_checkpoints(self, strategy: Strategy) -> None:
        stock = strategy.checkpoint_io

        def restore() -> None:
            # The stock one would copy the whole checkpoint into RAM if the model is saved after the run.
            if not self.engine.is_tight:
                strategy.checkpoint_io = stock

        strategy.checkpoint_io = within_budget(stock)
        self._shadows.callback(restore)
        if isinstance(io := strategy.checkpoint_io, StreamingCheckpointIO):
            io.show_progress, io.scratch_folder = shows_progress(self._trainer), self.engine.host.disk.folder
            engine, ram = self.engine, self.engine.governor.host
            io.room = lambda: 0 if engine.is_tight else ram.ceiling - ram.held()

    # Setting up

    def before_setup_hooks(self) -> None:
        """Keep the copies of the model that setup hooks make, as weight averaging does, within the budgets."""
        module = self._trainer.lightning_module
        if not self.engine.fits_easily(module):
            self._setting_up.enter_context(shadow(module, "_device", CPU))
            self._setting_up.enter_context(self.engine.spilling(building.SHARE))

    def _building(self, empty_init: bool | None = None) -> AbstractContextManager[None]:
        return building.building(self.engine, self._trainer.precision_plugin, empty_init, shows_progress(self._trainer))

    def _load_model_state_dict(
        self, stock: Callable[..., None], checkpoint: Mapping[str, Any], strict: bool = True
    ) -> None:
        module = self._trainer.lightning_module
        with building.spilling(self.engine, "Loading the weights", shows_progress(self._trainer)):
            self.engine.find_mapped_weights(module)
            state_dict = building.sparing_borrowed(self.engine, module, checkpoint["state_dict"])
            stock({**checkpoint, "state_dict": state_dict}, strict=strict)

    def _setup(self, trainer: Trainer) -> None:
        strategy, engine = self._strategy, self.engine
        self._setting_up.close()
        assert strategy.accelerator is not None and strategy.model is not None
        strategy.accelerator.setup(trainer)
        fitting, module = trainer.state.fn == TrainerFn.FITTING, trainer.lightning_module
        with self._tight():
            strategy.model = strategy.precision_plugin.convert_module(strategy.model)
        strategy.model = strategy._setup_model(strategy.model)
        if fitting:
            if strategy.root_device.type != "cpu":
                engine.place_provisionally(module)
                self._move_the_rest()
            with self._tight():
                strategy.setup_optimizers(trainer)
        strategy.setup_precision_plugin()
        self._is_set_up = True
        compact = isinstance(strategy.precision_plugin, MixedPrecision) and trainer.accumulate_grad_batches == 1
        engine.place(module, strategy.optimizers if fitting else [], training=fitting, compact=compact)
        self._move_the_rest()

    def _tight(self) -> AbstractContextManager[None]:
        easy = self.engine.fits_easily(self._trainer.lightning_module)
        return nullcontext() if easy else self.engine.spilling(building.SHARE)

    def _move_the_rest(self) -> None:
        """Do what `model.to(device)` does beside moving parameters and buffers, such as moving metrics' states."""
        module, device = self._trainer.lightning_module, self._strategy.root_device
        planned = {*module.parameters(), *module.buffers(), *map(guards.real_grad, module.parameters())}
        with plain_torch():
            module._apply(lambda tensor: tensor if tensor in planned else tensor.to(device))

    def _setup_optimizers(self, stock: Callable[[Trainer], None], trainer: Trainer) -> None:
        self._optimizers.close()
        stock(trainer)
        self._follow_optimizers()

    def _follow_optimizers(self) -> None:
        self._optimizers.close()
        self._followed = list(self._strategy.optimizers)
        self.engine.use_optimizers(self._followed)
        for optimizer in self._followed:
            self._optimizers.enter_context(stepping(self.engine, optimizer, self._may_lag))

    def _may_lag(self) -> bool:
        # In manual optimization the user's step goes on, and mostly with the weights.
        return self._trainer.lightning_module.automatic_optimization

    def _load_optimizers(self, checkpoint: Mapping[str, Any]) -> None:
        with self.engine.spilling(building.SHARE):
            for optimizer, state in zip(self._strategy.optimizers, checkpoint["optimizer_states"], strict=False):
                optimizer.load_state_dict(state)
        self.engine.place_state(loaded=True)

    def _tell(self, plan: Plan) -> None:
        told = self._told
        moved = sum(abs(size - told.resident[place]) for place, size in plan.resident.items()) if told else 0
        if self._is_set_up and (told is None or moved > 2 * _WORTH_TELLING * sum(plan.resident.values())):
            rank_zero_info(f"{'New offloading plan, from measured memory' if told else 'Offloading plan'}:\n{plan}")
            self._told = plan

    # Running

    def _step(self, training: bool, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if training and self._strategy.optimizers != self._followed:  # The Tuner, or the user, has swapped them.
            self._follow_optimizers()
        with self.engine.batch(args[:1], training=training):
            return stock(*args, **kwargs)

    def _backward(self, stock: Callable[..., None], tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        with self.engine.backward():
            stock(tensor, *args, **kwargs)

    def _save_checkpoint(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Never save a model that a failed read or write has torn, least of all over a good checkpoint."""
        parts = self.engine.parts
        try:
            parts.require_whole()
            stock(*args, **kwargs)
        except Exception as error:
            # An error from an `on_exception` hook would keep Lightning from cleaning up.
            if error is not parts.failure or not (self._trainer.interrupted and self._is_running):
                raise
            rank_zero_warn("No checkpoint was saved, because the failure has left the model's state incomplete.")

    # Ending

    def _teardown(self, stock: Callable[[], None]) -> None:
        """Lightning calls this however the run ends. It brings what is on the devices to the host."""
        with ExitStack() as stack:
            stack.callback(self.close)
            stack.callback(self._stock_teardown, stock)
            self._setting_up.close()
            self._optimizers.close()
            with _keeping_first_error(self._trainer):
                self.engine.release_model()

    def _stock_teardown(self, stock: Callable[[], None]) -> None:
        with self._tight() if self._strategy.root_device.type != "cpu" else nullcontext():
            stock()

    def close(self) -> None:
        with self._shadows, self._optimizers, self._setting_up:
            self.engine.close()
        self._is_running = False
        if self.engine.parts.failure is not None:
            vars(self._trainer)["save_checkpoint"] = partial(self._save_checkpoint, self._trainer.save_checkpoint)


@contextmanager
def _keeping_first_error(trainer: Trainer) -> Iterator[None]:
    """After a failed read or write, cleaning up fails for the same cause, which the user is being told already."""
    try:
        yield
    except OSError:
        if not trainer.interrupted:
            raise
