"""Share out one optimizer step: resident parameters at once, offloaded ones through the pipeline."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_offload.engine import guards, twins
from lightning_offload.engine.gradients import Gradients, Held
from lightning_offload.engine.signals import uninterrupted
from lightning_offload.engine.updates import Update, Updates
from lightning_offload.storage.host import Home, Host
from lightning_offload.storage.tensors import plain_torch, same_order


class Seat(NamedTuple):
    """A parameter's place in the order of the next forward, and the home of its optimizer state."""

    rank: int
    state_home: Home


class Stepper:
    def __init__(self, host: Host, gradients: Gradients, updates: Updates) -> None:
        self._host, self._gradients, self._updates = host, gradients, updates
        self.batch_bytes = 0

    def step(self, optimizer: Optimizer, seats: Mapping[Tensor, Seat], may_lag: bool) -> None:
        """Step an elementwise optimizer. With `may_lag`, updates that nobody can see early run behind what follows."""
        self._updates.finish()
        self._gradients.flush()
        if not self._unscale(optimizer):
            return
        with uninterrupted(), plain_torch():
            updates: list[Update] = []
            whole: list[tuple[dict[str, Any], list[Tensor]]] = []
            for group in optimizer.param_groups:
                options: dict[torch.dtype, dict[str, Any]] = {}
                whole.append((group, []))
                for param in group["params"]:
                    grad = self._gradients.for_step(param) if param in self._gradients.rooms else None
                    if grad is None or not _is_regular(param, optimizer.state.get(param, {})):
                        whole[-1][1].append(param)
                        continue
                    if param.dtype not in options:
                        options[param.dtype] = twins.host_options(group, param.dtype)
                    stateful = twins.makes_state(optimizer, group)
                    state = optimizer.state[param] if stateful else {}
                    update = Update(optimizer, options[param.dtype], param, grad, state, seats[param].state_home)
                    if may_lag and (state or not stateful):
                        update.guarded = self._guardable(param, grad, state)
                    updates.append(update)

            # First the updates that must be done before this returns, then the others as the next forward needs them.
            updates.sort(key=lambda update: (bool(update.guarded), seats[update.param].rank))
            for group, params in whole:
                self._step_whole(optimizer, group, params)
            for update in updates:
                torch.autograd.graph.increment_version(update.param)
                self._updates.add(update)
            self._updates.start()
            for update in updates:
                if not update.guarded:
                    self._updates.finish(update)
            self._host.flush()

    def _unscale(self, optimizer: Optimizer) -> bool:
        """Do what a stock GradScaler leaves to a fused optimizer, and tell whether to step."""
        if bool(getattr(optimizer, "found_inf", False)):
            return False
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            params = [param for group in optimizer.param_groups for param in group["params"]]
            self._gradients.scale(params, 1 / float(scale))
        return True

    def _guardable(self, param: Tensor, grad: Held, state: dict[str, Any]) -> list[Tensor]:
        """Return the tensors to guard while the update lags, or none if some way to them can't be guarded."""
        tensors = [param, *state.values()]
        if not all(map(guards.may_be_late, tensors)):
            return []
        # Other processes read shared memory.
        if param.is_shared() or self._gradients.is_exposed(param):
            return []
        return tensors + [grad.values] * (guards.real_grad(param) is not None)

    def _step_whole(self, optimizer: Optimizer, group: dict[str, Any], params: list[Tensor]) -> None:
        """Step real tensors, a few at a time, since a foreach kernel makes temporaries the size of all it gets."""
        batches: dict[tuple[bool, torch.dtype, int], list[Tensor]] = defaultdict(list)
        total = 0
        for param in params:
            if param.grad is not None:
                total += param.nbytes
                batches[param.is_cpu, param.dtype, total // max(self.batch_bytes, 1)].append(param)
        with self._host.meter.timing("optimizer"):
            for (on_host, dtype, _), batch in batches.items():
                options = twins.host_options(group, dtype) if on_host else group
                if on_host and not all(_can_fuse(param, optimizer.state.get(param, {})) for param in batch):
                    options |= {"fused": False}
                twins.step_twin(optimizer, options, batch, optimizer.state)


def _is_regular(param: Tensor, state: Mapping[str, Any]) -> bool:
    """Tell whether each element's state lies at the same offset as the element."""
    arrays = (value for value in state.values() if isinstance(value, Tensor) and value.dim())
    return all(each.is_cpu and each.shape == param.shape and same_order(param, each) for each in arrays)


def _can_fuse(param: Tensor, state: Mapping[str, Any]) -> bool:
    grad = param.grad
    assert grad is not None
    plain = guards.can_guard(param) and param.is_contiguous() and not grad.is_sparse and same_order(param, grad)
    return plain and _is_regular(param, state)
