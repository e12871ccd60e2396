"""Run a scenario under the stock Trainer and offloaded, and find the first difference."""

import gc
import traceback
from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import psutil
import torch

from lightning_offload import BudgetError
from lightning_offload.planning import tuning
from tests import parity
from tests.fuzz import module as modules
from tests.fuzz import zero_tensors

SHORTCUTS = ["late_update", "held_gradient", "cast_weight", "prefetch", "replay", "offloaded_activation"]
SHORTCUTS += ["narrow_copy", "cached_weight", "summed_gradient", "host_lookup"]
PATHS = ["offloaded", "by_device_budget", "by_ram_budget", *SHORTCUTS]
# Tensors of a few kilobytes then take the paths of large ones, and the largest go in several pieces.
LOWERED = {
    "SMALL": 256,
    "TINY": 64,
    "SMALLEST_ACTIVATION": 64,
    "CHUNK": 16 << 10,
    "HOST_MARGIN": 1 << 20,
    "WARM_UP": 1 << 20,
}
# The largest error, as a share of a tensor's norm: for weights, and for all else.
_TOLERANCES = {
    "64-true": (1e-6, 1e-5),
    "32-true": (2e-5, 2e-4),
    "16-mixed": (1e-3, 2e-2),
    "bf16-mixed": (4e-3, 8e-2),
    "bf16-true": (2e-2, 1e-1),
}
_BUDGET_TRIES = 8


@dataclass
class Verdict:
    difference: str | None = None
    refusal: str | None = None  # The stock Trainer's error. There is nothing to compare then.
    details: str = ""
    raised: bool = False
    reached: tuple[str, ...] = ()  # Those of PATHS that the run took.


def train(scenario, build, callbacks=()):
    """Return the Trainer, and all that was seen in the run and after it."""
    zero_tensors.register()
    parity.reset_devices()
    torch.manual_seed(0)
    module = modules.build(scenario)
    initial = {name: param.detach().clone() for name, param in module.net.named_parameters()}
    flags = {"max_epochs": scenario.epochs, "limit_val_batches": int(scenario.validates)}
    if scenario.validates:
        flags |= {"val_check_interval": 3, "num_sanity_val_steps": 1}
    if module.automatic_optimization:
        flags["accumulate_grad_batches"] = scenario.accumulate
        if scenario.clip:
            flags["gradient_clip_val"], flags["gradient_clip_algorithm"] = scenario.clipping
    trainer = build(scenario.precision, callbacks, **flags)
    # Autograd orders independent branches by a counter that each thread has for itself, so a graph that its device's
    # thread has made runs in no set order with the others.
    with torch.autograd.set_multithreading_enabled(scenario.loss != "gradient_penalty"):
        trainer.fit(module)
    _see_the_end(trainer, module)
    if scenario.precision.endswith("-mixed"):
        # A lost micro-batch is too small a part of a weight to stand out from 16-bit rounding, but not of its change.
        for name, param in module.net.named_parameters():
            module.see(f"whole change of {name}", "change", param.detach().cpu() - initial[name])
    return trainer, module.seen


def _see_the_end(trainer, module):
    outcome = parity.outcome(trainer, module)
    for name, value in outcome["weights"].items():
        module.see(f"final {name}", "weight" if name.removeprefix("net.") in module.user.params else "buffer", value)
    for name, param in module.net.named_parameters(remove_duplicate=False):
        module.see(f"final gradient of {name}", "grad", param.grad)
        facts = param is module.user.params[name], type(param), param.requires_grad, param.stride(), vars(param)
        module.see(f"final identity, class, requires_grad, strides and attributes of {name}", "fact", facts)
    for index, states in enumerate(outcome["optimizers"]):
        for number, state in states.items():
            for key, value in state.items():
                module.see(f"final {key} of parameter {number} in optimizer {index}", "state", value)
    module.see("final learning rates", "fact", outcome["rates"])
    module.see("final global_step", "fact", trainer.global_step)
    module.see("logged losses", "loss", torch.tensor([row["loss"] for row in outcome["logged"]]))


def train_stock(scenario, callbacks=()):
    return train(scenario, parity.Placement(scenario.devices > 0).stock, callbacks)[1]


def _train_offloaded(scenario, state_bytes):
    options = {"activations": scenario.activations}
    placement = parity.Placement(scenario.devices > 0, options, scenario.callback, max(scenario.devices, 1))
    if scenario.home != "budget":
        homes = {f"net.blocks.{place}": layer.home for place, layer in enumerate(scenario.layers)}
        options["device_map"] = {"": scenario.home} | {name: home for name, home in homes.items() if home is not None}
        words = (scenario.copies or "").split("_")
        with parity.keeping_copies("cached" in words, "summed" in words) if scenario.copies else nullcontext():
            return train(scenario, placement.offloaded)
    room = int(scenario.share * state_bytes / placement.devices) + 2048
    budgets = dict.fromkeys(range(scenario.devices), room) or {"cpu": psutil.Process().memory_info().rss}
    options["max_memory"] = budgets
    tries = 0
    while True:
        tries += 1
        gc.collect()  # What earlier runs have left would count against the budget.
        try:
            return train(scenario, placement.offloaded)
        except BudgetError as error:
            if tries == _BUDGET_TRIES:
                raise
            # The first errors come before anything is measured. That they are exact is for the budget's own tests.
            enough = error.smallest + (room if error.place == "cpu" else error.smallest * tries // 8)
            budgets |= {place: max(size, enough) for place, size in budgets.items()}


def judge(scenario):
    try:
        expected = train_stock(scenario)
    except Exception as error:
        return Verdict(refusal=summary(error), details=traceback.format_exc(), raised=True)
    weights = (value for label, (kind, value) in expected.items() if kind == "weight" and label.startswith("final"))
    try:
        with mock.patch.multiple(tuning, **LOWERED) if scenario.thresholds == "lowered" else nullcontext():
            trainer, actual = _train_offloaded(scenario, 4 * sum(weight.nbytes for weight in weights))
    except Exception as error:
        return Verdict(f"raised {summary(error)}", details=traceback.format_exc(), raised=True)
    meter = parity.engine_of(trainer).meter
    counts = meter.shortcuts
    reached = [name for name in SHORTCUTS if counts.get(name)]
    if meter.disk_read or (scenario.devices and parity.engine_of(trainer).plan.offloads):
        by_budget = ["by_device_budget" if scenario.devices else "by_ram_budget"] * (scenario.home == "budget")
        reached += ["offloaded", *by_budget]
    found = differences(actual, expected, scenario.precision)
    return Verdict(found[0] if found else None, details="\n".join(found), reached=tuple(reached))


def summary(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = str(error).partition("\n")[0][:160]
    return f"{type(error).__name__} in {frame.name}: {message}"


def differences(actual, expected, precision):
    """Describe each thing that two runs saw differently, in the order in which the stock run saw them."""
    found = []
    for label, (kind, value) in expected.items():
        if label not in actual:
            found.append(f"{label}: only stock got there")
        elif how := _mismatch(actual[label][1], value, _TOLERANCES[precision][kind != "weight"]):
            found.append(f"{label}: {how}")
    return found + [f"{label}: stock never got there" for label in actual if label not in expected]


def _mismatch(actual, expected, tolerance):
    if _outline(actual) != _outline(expected):
        return f"{_outline(actual)}, but stock has {_outline(expected)}"
    # Which elements an overflow reaches depends on the order of the sums.
    if not isinstance(expected, torch.Tensor) or not expected.isfinite().all():
        return None
    error, size = float((actual.double() - expected.double()).norm()), float(expected.double().norm())
    return f"off by {error:.3g} in a norm of {size:.3g}" if error > tolerance * size else None


def _outline(value):
    if not isinstance(value, torch.Tensor):
        return value
    return f"{'a finite' if value.isfinite().all() else 'a non-finite'} {value.dtype} tensor of {list(value.shape)}"
