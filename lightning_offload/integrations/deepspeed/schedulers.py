"""A config's `scheduler` as a torch scheduler, and moving a scheduler to another optimizer."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LRScheduler, OneCycleLR

from lightning_offload.compat.torch import LAST_RATES, inner_schedulers
from lightning_offload.integrations.deepspeed.components import arguments_of, check_params, look_up, subclasses_in
from lightning_offload.integrations.deepspeed.curves import CURVES, Curve
from lightning_offload.integrations.deepspeed.keys import AUTO, ignored
from lightning_offload.integrations.deepspeed.schema import Component, parse

_RUN_LENGTH_KEYS = ("total_num_steps", "total_steps", "T_max")
# The Trainer has no warm-up setting, so "auto" means the shortest. None stands for the optimizer's rate.
_AUTO_VALUES = {"warmup_num_steps": 0, "warmup_max_lr": None}
_PER_GROUP = {"lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"}
_TORCH_SCHEDULERS = subclasses_in(lr_scheduler, LRScheduler)
del _TORCH_SCHEDULERS["ReduceLROnPlateau"]  # a config can't name the metric


class CurveScheduler(LRScheduler):
    """Follows one of DeepSpeed's schedules."""

    def __init__(self, optimizer: Optimizer, curve: Curve) -> None:
        groups = len(optimizer.param_groups)
        self._curves = [curve.for_group(index, groups) for index in range(groups)]
        super().__init__(optimizer)

    @property
    def _position(self) -> int | None:
        """How far along the curve the run is. One that starts midway takes its first step at the optimizer's rate."""
        start = self._curves[0].last_batch_iteration + 1
        return None if start and not self.last_epoch else start + self.last_epoch

    def get_lr(self) -> list[Any]:
        if (steps := self._position) is None:
            return list(self.base_lrs)
        return [curve.lr(steps, lr) for curve, lr in zip(self._curves, self.base_lrs, strict=True)]

    def step(self, epoch: int | None = None) -> None:
        super().step(epoch)
        if "betas" in self.optimizer.defaults and (steps := self._position) is not None:
            for curve, group in zip(self._curves, self.optimizer.param_groups, strict=False):
                group["betas"] = curve.betas(steps) or group["betas"]

    def state_dict(self) -> dict[str, Any]:
        # The curve comes from the config, and a checkpoint must load without this package.
        return {key: value for key, value in super().state_dict().items() if key != "_curves"}


class SchedulerRecipe:
    """A checked `scheduler` section. `ignored` says which of its keys have no effect."""

    def __init__(self, section: Component) -> None:
        self._class: Any = look_up("scheduler", section.type, {**CURVES, **_TORCH_SCHEDULERS})
        self._params, self.ignored = dict(section.params), []
        if str(self._params.get("warmup_type", AUTO)).lower() not in (AUTO, "log", "linear"):
            reason = f"It is {self._params.pop('warmup_type')!r}, and DeepSpeed takes anything but 'linear' for 'log'."
            self.ignored.append(ignored("scheduler.params.warmup_type", reason))
        if issubclass(self._class, Curve):
            check_params("scheduler", section.type, self._params, self._class.model_fields)
        else:
            check_params("scheduler", section.type, self._params, arguments_of(self._class))
        self._options(lambda: 1)

    def build(self, optimizer: Optimizer, run_length: Callable[[], int], skipped: Callable[[], bool]) -> LRScheduler:
        """Return the scheduler. As in DeepSpeed, it stands still after an optimizer step that was `skipped`."""
        base: Any = CurveScheduler if issubclass(self._class, Curve) else self._class

        class Scheduler(base):
            def step(self, *args: Any) -> None:
                if self.last_epoch < 0 or not skipped():
                    super().step(*args)

        Scheduler.__name__ = self._class.__name__
        return Scheduler(optimizer, **self._options(run_length))

    def _options(self, run_length: Callable[[], int]) -> dict[str, Any]:
        options = {key: value for key, value in self._params.items() if value != AUTO}
        for key in self._params.keys() - options.keys():
            if key in _RUN_LENGTH_KEYS:
                options[key] = run_length()
            elif key in _AUTO_VALUES:
                options[key] = _AUTO_VALUES[key]
        if issubclass(self._class, Curve):
            return {"curve": parse(self._class, options, "scheduler.params.")}
        for key, default in arguments_of(self._class).items():
            if default is inspect.Parameter.empty and key not in options:
                raise ValueError(f"'scheduler.params.{key}' is missing, and can't be \"auto\". Give it a value.")
        return options


def move_scheduler(scheduler: Any, optimizer: Optimizer) -> None:
    """Make a scheduler that has not stepped yet drive `optimizer`, as if it had been built on it."""
    parts = list(_parts(scheduler))
    # Muon splits each group in two.
    former = scheduler.optimizer.param_groups
    homes = {param: index for index, group in enumerate(former) for param in group["params"]}
    origins = [homes.get(next(iter(new["params"]), None), index) for index, new in enumerate(optimizer.param_groups)]
    old_groups = [former[index] for index in origins]
    for part in parts:
        for name in vars(part).keys() & _PER_GROUP:
            setattr(part, name, [getattr(part, name)[index] for index in origins])
    point_at(scheduler, optimizer)
    for old, new in zip(old_groups, optimizer.param_groups, strict=True):
        if any(isinstance(part, OneCycleLR | CyclicLR) for part in parts):
            _copy_cycle(old, new, parts)
        elif old.get("initial_lr"):
            new["lr"] = old["lr"] * (new["initial_lr"] / old["initial_lr"])
    for part in parts:
        for name, key in (("base_lrs", "initial_lr"), (LAST_RATES, "lr")):
            if hasattr(part, name):
                setattr(part, name, [group[key] for group in optimizer.param_groups])


def point_at(scheduler: Any, optimizer: Optimizer) -> None:
    """Make `scheduler` write to `optimizer` from its next step on."""
    rates = [group["lr"] for group in optimizer.param_groups]
    # Building any scheduler records "initial_lr" and makes the optimizer report its steps, which torch checks for.
    LambdaLR(optimizer, lambda _: 1.0)
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    for part in _parts(scheduler):
        part.optimizer = optimizer


def _parts(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in inner_schedulers(scheduler):
        yield from _parts(inner)


def _copy_cycle(old: dict[str, Any], new: dict[str, Any], parts: list[Any]) -> None:
    """These schedulers ignore the optimizer's rate and keep their own bounds in its groups."""
    bounds = ("lr", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum")
    new.update({key: old[key] for key in bounds if key in old})
    for part in parts:
        if getattr(part, "cycle_momentum", False):
            momentum = old["betas"][0] if "betas" in old else old["momentum"]
            if "use_muon" in new:
                raise ValueError(
                    f"The module's {type(part).__name__} can't cycle the momentum of the DeepSpeed config's Muon, "
                    "whose two kinds of group name it differently. Pass cycle_momentum=False."
                )
            part.use_beta1 = "betas" in new
            new.update({"betas": (momentum, new["betas"][1])} if part.use_beta1 else {"momentum": momentum})
