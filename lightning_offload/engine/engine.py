"""The engine as its integrations see it: build, place, batch, backward, step, save, close."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_offload.compat.torch import apply_to_tensors, never_compiled, plain_torch
from lightning_offload.distributed.node import Node, connect
from lightning_offload.distributed.replicas import Replicas
from lightning_offload.distributed.updates import JointUpdates
from lightning_offload.engine.controller import Controller
from lightning_offload.engine.generation import caching_weights
from lightning_offload.engine.planner import Job
from lightning_offload.optim.hooks import StepHooks
from lightning_offload.planning.optimizers import is_twin
from lightning_offload.planning.result import Plan
from lightning_offload.planning.sizes import BudgetError, Place
from lightning_offload.runtime import dispatched, hooks, quantized
from lightning_offload.runtime.access import Access
from lightning_offload.runtime.hook_count import own
from lightning_offload.runtime.placement import Progress
from lightning_offload.runtime.settings import Settings
from lightning_offload.runtime.signals import uninterrupted
from lightning_offload.storage import forks, mapped
from lightning_offload.storage.gauge import peak_of_process
from lightning_offload.storage.host import Host
from lightning_offload.storage.spill import Spill
from lightning_offload.storage.tensors import has_storage, leaves

# The shares of free RAM that new tensors may take. The rest is for the temporaries of whoever makes them.
_SHARE_IN_BUILD, _SHARE_IN_STEP = 0.5, 0.8
_RUNNING: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class _LikeAdamW(torch.optim.AdamW):
    """Making an optimizer wraps its class's `step`. Were that AdamW's, a subclass's step hooks would run twice."""


class Engine:
    """One run of one model. Its figures stay readable after `close`."""

    def __init__(
        self,
        settings: Settings,
        devices: Sequence[torch.device],
        folder: Path,
        progress: Progress,
        local_ranks: int = 1,
        on_plan: Callable[[Plan], None] = lambda plan: None,
    ) -> None:
        self.settings, self.folder, self._devices = settings, settings.offload_folder or folder, devices
        self._host = Host(self.folder, None if devices[0].type == "cpu" else devices[0], local_ranks)
        self._controller = Controller(settings, self._host, devices, progress, local_ranks, self._optimizers, on_plan)
        self._executor = self._controller.executor
        self.meter, self.budgets = self._host.meter, self._controller.budget.limits
        #: Norms, unscaling and clipping that cost no pass over offloaded gradients.
        self.gradients = self._executor.gradient_math
        #: Set by `replicate`.
        self.replicas: Replicas | None = None
        self._hooks: weakref.WeakKeyDictionary[Optimizer, StepHooks] = weakref.WeakKeyDictionary()
        self._discovery, self._signals = ExitStack(), ExitStack()
        self._in_hook: ExitStack | None = None
        self._steps = self._plain_steps = 0
        self._local_ranks = local_ranks

    @property
    def plan(self) -> Plan | None:
        return self._controller.plan

    @property
    def is_tight(self) -> bool:
        return self._controller.is_tight

    @property
    def failure(self) -> BaseException | None:
        """The error that has left the model's state incomplete, if there was one."""
        return self._host.failure

    def peaks(self) -> dict[Place, int]:
        """Return the most that the process has held in each place during the run."""
        for gauge in self._controller.gauges.values():
            gauge.peak_held()
        return {place: gauge.peak_total for place, gauge in self._controller.gauges.items()}

    def passed_in_building(self, model: nn.Module) -> int:
        """Return the peak of the process, if it has passed the user's RAM budget and the model is the likely cause."""
        limit, peak = self.settings.max_memory.get("cpu"), peak_of_process()
        if limit is None or peak <= limit:
            return 0
        with plain_torch():
            params = (each for each in model.parameters() if not nn.parameter.is_lazy(each) and each.is_cpu)
            tensors = (leaf for param in params for leaf in leaves(param))
            built = sum(each.nbytes for each in tensors if not isinstance(mapped.locate(each), mapped.OwnSpan))
        # Loading may hold a model up to three times over: the file, its tensors, and their conversion.
        return peak if peak - 3 * built < limit else 0

    def free_ram(self) -> int:
        return self._controller.host_gauge.ceiling - self._controller.host_gauge.held()

    def fits_easily(self, model: nn.Module) -> bool:
        """Tell, before there is a plan, whether a few copies of the model fit where it computes."""
        with plain_torch():
            size = sum(param.nbytes for param in model.parameters() if not nn.parameter.is_lazy(param))
        gauges = self._controller.gauges
        room = min(self.budgets[place] - gauges[place].held() for place in self._controller.budget.computes)
        return isinstance(self.settings.device_map, str) and len(self._devices) < 2 and 8 * size < room

    # Building and placing

    @contextmanager
    def build(self, advance: Callable[[int], object] | None = None, share: float = _SHARE_IN_BUILD) -> Iterator[None]:
        """Keep the code inside under the RAM budget: once it has used its share of the room, new tensors go to disk.

        `advance` is told the bytes of each large tensor that is made or written.
        """
        gauge = self._controller.host_gauge
        held = gauge.held()
        with gauge.watching(), Spill(self._host, gauge, held + int(share * (gauge.ceiling - held)), advance):
            yield

    def take_over(self, model: nn.Module) -> None:
        """Make an ordinary model, under the RAM budget, of one that Accelerate has dispatched."""
        if dispatched.is_dispatched(model):
            with self.build():
                dispatched.take_over(model)

    def spare_borrowed(self, model: nn.Module, state_dict: dict[str, Any]) -> None:
        """Prepare a model and a state dict so that loading it writes to no weight that lies in the user's own file."""
        self._find_mapped_weights(model)
        with plain_torch():
            for name, param in model.named_parameters(remove_duplicate=False):
                new = state_dict.get(name)
                if isinstance(new, Tensor) and has_storage(param) and param.is_cpu and mapped.is_borrowed(param):
                    with self._host.reading(param), self._host.reading(new):
                        same = new.dtype == param.dtype and torch.equal(new, param)
                    if same:
                        state_dict[name] = param  # Copying a tensor to itself does nothing.
                    else:
                        self._host.move(param, "disk")

    def _find_mapped_weights(self, model: nn.Module) -> None:
        if not self.fits_easily(model):
            with plain_torch():
                tensors = (*model.parameters(), *model.buffers())
                mapped.borrow(leaf.untyped_storage() for tensor in tensors for leaf in leaves(tensor))

    def replicate(self, model: nn.Module, device: torch.device, timeout: timedelta) -> None:
        """Make this one of several data-parallel replicas. `device` is where collectives want their tensors."""
        placement = self._executor.placement
        board = connect(self._local_ranks, timeout.total_seconds()) if self._local_ranks > 1 else None
        node = self._controller.node = None if board is None else Node(board, placement)
        self.replicas = Replicas(model, placement, self._host, device, node)
        if node is not None and self.replicas.averages is not None:
            self._host.start_sharing()
            self.gradients.averaged = self.replicas.averages.norms
            self._executor.stepper.owners = JointUpdates(node, self.replicas.averages, self._host)
        self.replicas.require_same_model()
        self._controller.agree = self.replicas.stopping.agree
        with self._controller.host_gauge.watching():
            self._find_mapped_weights(model)
            self.replicas.broadcast([*model.parameters(), *model.buffers()])

    def place(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer] | None,
        *,
        training: bool,
        autocasts: bool = False,
        accumulates: bool = False,
        hooks_follow: bool = True,
    ) -> None:
        """Plan a run and move the state. With `optimizers=None`, only move the model to where it will probably stay.

        With `hooks_follow`, all the code until the first batch counts as a `hook`. That batch must not start inside
        `inference_mode` or compiled code, which on exit would switch the dispatch for its mode on again.
        """
        self._leave_hook()
        self.take_over(model)
        for module in () if self.plan else model.modules():
            hooks.require_free(module)
        self._find_mapped_weights(model)
        quantized.pack(model, self._devices[0], self.build)
        params = list(model.parameters())
        guess = [_LikeAdamW(params)] if optimizers is None and params else []
        self.follow(optimizers or guess)
        compact = autocasts and not accumulates and self.replicas is None
        _RUNNING.add(self)
        with suppress(BudgetError) if optimizers is None else nullcontext():
            self._controller.start(Job(model, training, autocasts, compact), provisional=optimizers is None)
        # `model.to(device)` would also move other tensors, such as metrics' states.
        with plain_torch(), quantized.unregistered(model):
            planned = {*params, *model.buffers(), *(param.grad for param in params)}
            apply_to_tensors(model, lambda tensor: tensor if tensor in planned else tensor.to(self._devices[0]))
        self._discovery.close()
        if training and optimizers is not None:
            self._discovery.enter_context(own(register_optimizer_step_pre_hook(self._notice)))
            if hooks_follow:
                self._enter_hook()

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Take part in the steps of these optimizers, and count their state, in place of any before."""
        for optimizer in [each for each in self._hooks if each not in optimizers]:
            self._hooks.pop(optimizer).remove()
        for optimizer in optimizers:
            if optimizer not in self._hooks and isinstance(optimizer, Optimizer):
                self._hooks[optimizer] = StepHooks(optimizer, self._update)

    def _optimizers(self) -> list[Optimizer]:
        return list(self._hooks)

    @never_compiled
    def _notice(self, optimizer: Optimizer, *_: object) -> None:
        """Before any optimizer's step: follow those that the user steps without the Trainer's knowledge too."""
        if is_twin(optimizer):  # Its step has called its parent's.
            return
        slots, params = (
            self._executor.placement.slots,
            (each for group in optimizer.param_groups for each in group["params"]),
        )
        if optimizer not in self._hooks and not self._plain_steps and slots and any(map(slots.__contains__, params)):
            self._hooks[optimizer] = StepHooks(optimizer, self._update)
        if optimizer in self._hooks:
            self._hooks[optimizer].put_innermost(optimizer)

    @contextmanager
    def load(self) -> Iterator[None]:
        """Surround the loading of weights or optimizer state, which afterwards go to their homes."""
        for group in self._executor.groups:
            group.shared.unshare_weights()
        with self._executor.plain_tensors(Access.WRITE):
            yield
        self._controller.place_loaded_state()

    # Running

    @contextmanager
    def batch(self, batch: object, *, training: bool, continues: bool = False) -> Iterator[None]:
        """Surround the user's step for one batch.

        With `continues`, this is more of the last batch, whose graph may be alive: the plan stays as it is.
        """
        self._leave_hook()  # A hook may run a loop of its own, as the Tuner does.
        caching = nullcontext() if training else caching_weights(self._controller)
        with self._controller.batch(batch, training, continues), caching:
            yield

    @contextmanager
    def hook(self) -> Iterator[None]:
        """Surround the user's code between the parts of a step. Its tensors go to disk where RAM is short."""
        entered = self._enter_hook()
        try:
            yield
        finally:
            if entered:
                self._leave_hook()

    def _enter_hook(self) -> bool:
        if self._in_hook is not None or self not in _RUNNING or not self.is_tight:
            return False
        self._in_hook = ExitStack()
        self._in_hook.enter_context(self._controller.in_hooks)
        return True

    def _leave_hook(self) -> None:
        stack, self._in_hook = self._in_hook, None
        if stack is not None:
            stack.close()

    def overrun(self) -> BudgetError | None:
        """Return the error that another batch would meet, because the last ones have passed a budget."""
        return self._controller.overrun()

    @contextmanager
    def backward(self, loss: Tensor, average: Sequence[Tensor] = ()) -> Iterator[None]:
        """Surround a backward from `loss`. Replicas `average` the gradients of these parameters."""
        with ExitStack() as stack:
            if self._executor.is_intercepting:
                stack.enter_context(self._controller.host_gauge.in_step())
                stack.enter_context(self._executor.backward())
            if self.replicas is not None and average:
                stack.enter_context(self.replicas.averaging(loss, average))
            yield

    @contextmanager
    def step(self) -> Iterator[None]:
        """Surround an optimizer step that the caller counts afterwards.

        From the update until `step_counted`, signal handlers wait. So a checkpoint that one saves, or that follows
        Ctrl-C, is a whole step that agrees with the caller's counters.
        """
        self._leave_hook()
        self._steps += 1
        try:
            yield
        except BaseException:
            self.step_counted()
            raise
        finally:
            self._steps -= 1
            for each in list(self._hooks.values()):
                each.reset()

    def step_counted(self) -> None:
        self._signals.close()

    @contextmanager
    def _update(self, optimizer: Optimizer, is_streamed: bool) -> Iterator[bool]:
        executor, controller = self._executor, self._controller
        with ExitStack() as stack:
            (self._signals if self._steps else stack).enter_context(uninterrupted())
            if not executor.is_active or self._plain_steps:
                yield False
            elif is_streamed:
                controller.before_step()
                executor.step(optimizer, partial(self.build, share=_SHARE_IN_STEP))
                yield True
            else:
                controller.before_step()
                self._plain_steps += 1
                try:
                    with executor.plain_step(), self.build(share=_SHARE_IN_STEP):
                        yield False
                finally:
                    self._plain_steps -= 1
                controller.place_new_state()
                executor.stepper.share_frozen()
        if controller.node is not None:
            controller.node.pass_by()
        controller.schedule.stepped()

    @contextmanager
    def save(self) -> Iterator[None]:
        """Surround the taking or writing of a checkpoint, which meets plain tensors and leaves every shortcut open."""
        with ExitStack() as stack:
            try:
                stack.enter_context(self._executor.plain_tensors(Access.READ))
            except Exception:
                if self.failure is None:
                    raise
                self._executor.placement.stop_guarding()  # Whoever writes the checkpoint looks at `failure`.
            yield

    @contextmanager
    def closing(self) -> Iterator[None]:
        """End the run, and leave an ordinary model behind. The code inside may still `build`.

        The model's tensors stay where they are, and their files live as long as they do.
        """
        with uninterrupted(), ExitStack() as stack:
            stack.callback(self._host.close)
            stack.callback(self._controller.host_gauge.stop)
            stack.callback(self._signals.close)
            stack.callback(self.peaks)
            _RUNNING.discard(self)
            self._leave_hook()
            self._discovery.close()
            self.follow(())
            self.replicas, self._executor.stepper.owners, self.gradients.averaged = None, None, {}
            if (node := self._controller.node) is not None:
                stack.callback(node.board.close)  # Last, since the others may be waiting for this rank's updates.
                self._controller.node = None
            try:
                self._controller.close()
            finally:
                yield

    def close(self) -> None:
        with self.closing():
            pass


def _before_fork() -> None:
    """A child has none of the threads that an update or a gradient waits for."""
    for engine in list(_RUNNING):
        with suppress(Exception):  # A failure is the parent's to report, at its next step.
            engine._executor.finish_writes()


def _in_child() -> None:
    for engine in list(_RUNNING):
        engine._discovery.close()
        engine.follow(())
        engine._executor.leave_to_parent()
    _RUNNING.clear()


forks.on_fork(_before_fork, _in_child)
