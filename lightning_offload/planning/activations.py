"""Work out what a batch saves for backward, holds in passing and computes, without allocating it."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parameter import is_lazy

from lightning_offload.compat.torch import NEEDS_VALUES, buffers_of, fake_failures_unlogged, parameters_of, tree_leaves
from lightning_offload.planning.blocks import Block, Layout
from lightning_offload.planning.tracing import AcceleratorKernels, Allocation, Tracer, is_worth_computing
from lightning_offload.planning.work import Work


class TraceError(ValueError):
    """The step can't run on tensors that have no values."""


@dataclass(frozen=True)
class Estimate:
    """One batch, in bytes. Weights and their gradients are in none of the sizes but `casts`."""

    #: What each block leaves for backward. What is made between blocks counts for the block before.
    saved: dict[str, int]
    #: The inputs of each block that could be recomputed from them.
    inputs: dict[str, int]
    #: The 16-bit copy of each weight that autocast leaves for backward.
    casts: dict[str, int]
    #: The most that is alive at once beside `saved` and `logits`.
    transient: int
    #: The most that is alive at once, with all of `saved` and `logits`.
    peak: int
    #: The output layer under a cross-entropy, if there is one, and the most that the two hold at once.
    head: str | None
    logits: int
    #: The forward pass of each block, and all of backward.
    forward: dict[str, Work]
    backward: Work
    #: How many conditions on values were taken as false.
    guesses: int

    @property
    def flops(self) -> int:
        return sum(self.forward.values(), self.backward).flops.total()

    def scaled(self, factor: float) -> "Estimate":
        """Return the sizes for `factor` times as many samples. The work stays that of the traced batch."""
        saved, inputs = (
            {name: int(size * factor) for name, size in each.items()} for each in (self.saved, self.inputs)
        )
        transient, peak, logits = (int(size * factor) for size in (self.transient, self.peak, self.logits))
        return replace(self, saved=saved, inputs=inputs, transient=transient, peak=peak, logits=logits)


def estimate(
    step: Callable[[], Tensor], layout: Layout, *, autocast: torch.dtype | None = None, accelerator: bool = False
) -> Estimate:
    """Trace `step`, and the backward of the loss that it returns if that needs a gradient.

    Meanwhile the model's tensors are replaced by ones without values, shaped like `layout.tensors`. They are put back,
    and no tensor that existed before is written to. But hooks run, and an attribute that `step` sets stays set.

    Args:
        accelerator: Count what a GPU's kernels save, and not the CPU's.

    Raises:
        TraceError: If the step fails, or the sizes of its tensors depend on values.
    """
    run = _Run(layout)
    try:
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            stack.enter_context(fake_failures_unlogged())
            stack.enter_context(torch.random.fork_rng(devices=[]))
            stack.enter_context(run.attached())
            stack.enter_context(run.tracer)
            with AcceleratorKernels() if accelerator else nullcontext():
                with torch.autocast("cpu", autocast, enabled=autocast is not None):
                    loss = step()
                run.turn()
                if loss.requires_grad:
                    # Given a tensor, it would leave the function mode, which a checkpoint's second run needs too.
                    torch.autograd.backward(get_gradient_edge(loss), torch.ones_like(loss))
    except Exception as error:  # The user's code may raise anything.
        raise TraceError(_explain(error, run.tracer.owner)) from error
    return run.result(loss.requires_grad)


def _explain(error: Exception, owner: str | None) -> str:
    where = f" in or after {owner!r}" if owner else ""
    if isinstance(error, NEEDS_VALUES):
        cause = f"a size{where} depends on the values of a tensor ({error})"
    else:
        cause = f"it raised {type(error).__name__}{where}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
    return f"The model can't be traced without running it: {cause}."


class _Run:
    """One trace of one model."""

    def __init__(self, layout: Layout) -> None:
        self.tracer, self._layout = Tracer(), layout
        self._forward: dict[str, Work] = defaultdict(Work)
        self._inputs: dict[Allocation, str] = {}
        self._last: Block | None = None
        self._turn: int | None = None  # When forward ended.
        self.tracer.work = self._forward[layout.blocks[0].name if layout.blocks else ""]

    @contextmanager
    def attached(self) -> Iterator[None]:
        fakes = {key: self._fake(key, tensor) for key, tensor in self._layout.tensors.items()}
        with ExitStack() as stack:
            for block in self._layout.blocks:
                stack.enter_context(
                    block.module.register_forward_pre_hook(partial(self._enter, block), with_kwargs=True)
                )
                for module, attr, key in block.members:
                    registry = parameters_of(module) if attr in parameters_of(module) else buffers_of(module)
                    stack.callback(registry.__setitem__, attr, registry[attr])
                    registry[attr] = fakes[key]
            yield

    def _fake(self, key: str, tensor: Tensor) -> Tensor:
        if is_lazy(tensor):
            raise ValueError(f"{key!r} is lazy and has no size yet")
        if tensor.is_cpu and not tensor.is_floating_point() and not tensor.requires_grad and is_worth_computing(tensor):
            return tensor
        fake = self.tracer.fake(tensor, key).requires_grad_(tensor.requires_grad)
        if fake.requires_grad:
            fake.register_post_accumulate_grad_hook(self._take_gradient)
        return fake

    def _take_gradient(self, param: Tensor) -> None:
        if param.grad is not None and (allocation := self.tracer.allocation_of(param.grad)):
            allocation.mark_as_gradient()

    def _enter(self, block: Block, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._turn is not None:  # A checkpoint runs it again.
            return
        tracer, tensors = self.tracer, [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        self._last, tracer.owner, tracer.work = block, block.name, self._forward[block.name]
        tracer.in_head = isinstance(module, nn.Linear)
        if tracer.in_head and tensors and tensors[0].requires_grad:
            tensors[0].register_hook(lambda _: setattr(tracer, "in_head", False))
        if next(module.children(), None) is not None:
            for allocation in filter(None, map(tracer.allocation_of, tensors)):
                self._inputs.setdefault(allocation, block.name)

    def turn(self) -> None:
        self._turn, self.tracer.work = self.tracer.record.time, Work()

    def result(self, training: bool) -> Estimate:
        record, turn, last = self.tracer.record, self._turn or 0, self._last
        has_head = last and isinstance(last.module, nn.Linear) and "nll_loss_forward" in record.operators
        head = last.name if last and has_head else None
        first = next(iter(self._forward))
        saved: Counter[str] = Counter()
        inputs: Counter[str] = Counter()
        casts: Counter[str] = Counter()
        groups: dict[str, list[Allocation]] = defaultdict(list)
        for each in record.allocations:
            outlives_forward = training and each.born <= turn and (each.freed is None or each.freed > turn)
            if each.kind != "activation":
                if each.weight is not None and outlives_forward:
                    casts[each.weight] += each.nbytes
            elif each.in_head and head is not None and each.owner == head:
                groups["logits"].append(each)
            elif outlives_forward:
                groups["saved"].append(each)
                saved[first if each.owner is None else each.owner] += each.nbytes
            else:
                groups["transient"].append(each)
        for each, name in self._inputs.items():
            inputs[name] += each.nbytes
        return Estimate(
            saved=dict(saved),
            inputs=dict(inputs),
            casts=dict(casts),
            transient=_peak(groups["transient"]),
            peak=_peak(each for group in groups.values() for each in group),
            head=head,
            logits=_peak(groups["logits"]),
            forward=dict(self._forward),
            backward=self.tracer.work,
            guesses=record.guesses,
        )


def _peak(allocations: Iterable[Allocation]) -> int:
    changes: Counter[int] = Counter()
    for each in allocations:
        changes[each.born] += each.nbytes
        if each.freed is not None:
            changes[each.freed + 1] -= each.nbytes
    return max(accumulate(changes[time] for time in sorted(changes)), default=0)
