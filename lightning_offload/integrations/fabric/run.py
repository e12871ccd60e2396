"""The models and optimizers of one Fabric on an engine, from their setup until the process ends."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
from lightning.fabric.plugins import MixedPrecision, Precision
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_offload.compat.lightning import optimizer_to_host
from lightning_offload.compat.python import before_threads_end
from lightning_offload.compat.torch import in_backward
from lightning_offload.engine import Engine, Settings, uninterrupted
from lightning_offload.integrations.common import building
from lightning_offload.integrations.common.announcer import Announcer
from lightning_offload.integrations.common.scaling import unscaling_through
from lightning_offload.integrations.fabric.batches import Batches
from lightning_offload.integrations.fabric.models import Replica, joined, require_all_names, settings_for
from lightning_offload.planning.result import Plan
from lightning_offload.shadow import shadow
from lightning_offload.storage import forks

# Fabric never says that a loop is over. So each run is kept here, with a weak reference to its strategy.
_OPEN: dict["Run", Callable[[], object]] = {}


class Run:
    """It holds models and optimizers weakly, so that the engine for one more model leaves out those that are gone."""

    def __init__(
        self,
        strategy: object,
        settings: Settings,
        make_engine: Callable[..., Engine],
        precision: Precision,
        collective_device: torch.device | None,
        timeout: timedelta,
    ) -> None:
        """`collective_device` is None without other ranks."""
        _close_abandoned()
        _OPEN[self] = weakref.ref(strategy)
        self._settings, self._make_engine, self._collective_device = settings, make_engine, collective_device
        self._autocasts, self._precision = isinstance(precision, MixedPrecision), weakref.proxy(precision)
        self._models: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self._replicas: weakref.WeakKeyDictionary[Replica, None] = weakref.WeakKeyDictionary()
        self.engine: Engine
        self._root: nn.Module | None = None
        self._patches, self._batches = ExitStack(), Batches()
        self._announcer: Announcer | None = None
        self._planned_training: bool | None = None  # None while the plan is provisional, or lacks an optimizer.
        self._in_forward = self._saw_forward = False
        self._thread, self._timeout = threading.get_ident(), timeout

    # Setting up

    def add_model(self, model: nn.Module) -> nn.Module:
        """Return the model as Fabric is to call it. The names in the settings change, so the engine is a new one."""
        if self._root is not None:
            self._root = None
            with self._patches:
                self.engine.close()
            gc.collect()
        self._models[model] = None
        models = list(self._models)
        self.engine = self._make_engine(settings_for(models, self._settings), on_plan=self._announce)
        self._root, self._planned_training = joined(models), None
        self._patches.enter_context(unscaling_through(self.engine.gradients, self._precision))
        if self._collective_device is None:
            return model
        self.engine.replicate(self._root, self._collective_device, self._timeout)
        replica = Replica(model)
        self._replicas[replica] = None
        for each in self._replicas:
            each.engine = self.engine
        return replica

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers[optimizer], self._planned_training = None, None

    def owns(self, module: nn.Module) -> bool:
        return self._root is not None and not set(self._root.modules()).isdisjoint(module.modules())

    def place(self) -> None:
        """Bring the models under the budgets. Until an optimizer or a forward comes, it isn't known if they train."""
        if self._root is None or self._batches.has_graphs:
            return
        if self._optimizers:
            self._place(training=True)
        else:
            trains = any(model.training for model in self._models)
            self.engine.place(self._root, None, training=trains, autocasts=self._autocasts)

    def _place(self, training: bool) -> None:
        assert self._root is not None
        optimizers = list(self._optimizers)
        self.engine.place(self._root, optimizers, training=training, autocasts=self._autocasts, hooks_follow=False)
        self._planned_training = training

    def _announce(self, plan: Plan) -> None:
        if self._announcer is not None:
            self._announcer.planned(plan)

    # Running

    @contextmanager
    def forward(self, inputs: object) -> Iterator[None]:
        """A forward inside another, inside a backward or on another thread starts no batch."""
        if self._root is None or self._in_forward or in_backward() or threading.get_ident() != self._thread:
            yield
            return
        with self._batch(inputs, torch.is_grad_enabled()), shadow(self, "_in_forward", True):
            self._saw_forward = True
            yield

    def _batch(self, inputs: object, has_grad: bool) -> AbstractContextManager[None]:
        assert self._root is not None
        continues = self._batches.continues(has_grad)
        if self._announcer is None:
            require_all_names(list(self._models), self._settings)
        if not continues and not self._planned_training:
            trains = bool(self._optimizers) or has_grad and any(each.requires_grad for each in self._root.parameters())
            if trains != self._planned_training:
                self._place(trains)
        if self._announcer is None and self.engine.plan is not None:  # Until now, each setup has outdated the plan.
            self._announcer = Announcer(bool(self._planned_training))
            self._announcer.planned(self.engine.plan)
        return self.engine.batch(inputs, training=has_grad, continues=continues)

    def note_outputs(self, tensors: list[Tensor]) -> None:
        self._batches.note_outputs(tensors)

    @contextmanager
    def backward(self, loss: Tensor) -> Iterator[None]:
        average = {param: None for each in self._replicas if each.syncs_gradients for param in each.parameters()}
        with nullcontext() if self._root is None else self.engine.backward(loss, list(average)):
            yield

    def step(self, optimizer: Any, stock: Callable[[], Any]) -> Any:
        if self._root is None:
            return stock()
        with self.engine.step():
            result = stock()
        self.engine.step_counted()
        if self._batches.note_step(optimizer, list(self._optimizers)):
            if not self._saw_forward:  # The loop calls methods or parts of its models, which Fabric doesn't wrap.
                with self._batch(None, has_grad=True):
                    pass
            self._saw_forward = False
            if self._announcer is not None:
                self._announcer.stepped()
        return result

    # Ending

    def close(self, to_host: bool = False) -> None:
        _OPEN.pop(self, None)
        if (root := self._root) is None:
            return
        self._root = None
        with uninterrupted(), self._patches, self.engine.closing():
            if to_host:
                with building.within_budget(self.engine, root):
                    root.cpu()
                    for optimizer in self._optimizers:
                        optimizer_to_host(optimizer)


def _close_abandoned() -> None:
    if _OPEN:
        gc.collect()
    for run in [run for run, strategy in _OPEN.items() if strategy() is None]:
        run.close()


def _close_all() -> None:
    for run in list(_OPEN):
        run.close()


# An update may still be on its way at exit, and finishing it takes the thread pools.
before_threads_end(_close_all)
forks.on_fork(in_child=_OPEN.clear)
