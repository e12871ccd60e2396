"""Keep data-parallel replicas equal, as DistributedDataParallel does, wherever each one's state lives."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parameter import is_lazy

from lightning_offload.bucket import AsyncGradientBucket
from lightning_offload.compat.torch import at_end_of_backward, internal, next_sequence_number, plain_torch
from lightning_offload.distributed.averages import SharedAverages
from lightning_offload.distributed.node import Node
from lightning_offload.distributed.stopping import Stopping
from lightning_offload.distributed.user_code import UserCode
from lightning_offload.planning import tuning
from lightning_offload.runtime import guards
from lightning_offload.runtime.access import Access
from lightning_offload.runtime.hook_count import own
from lightning_offload.runtime.placement import Placement
from lightning_offload.shadow import shadow
from lightning_offload.storage.host import Host
from lightning_offload.storage.tensors import flat, is_dense, leaves

_IN_FLIGHT = 2


@dataclass(eq=False)
class _Batch:
    """Gradients that are reduced together. Every rank cuts the same batches and starts them in the same order."""

    params: list[Tensor]
    waiting: set[Tensor] = field(default_factory=set)
    fresh: dict[Tensor, Tensor] = field(default_factory=dict)
    is_next: bool = False
    flags: Tensor | None = None  # For each parameter: whether any rank has a gradient, and a sparse one.
    all_dense: bool = False  # On this rank, which then needn't wait to read the flags.
    late: bool = False


class Replicas:
    """Reduces gradients while backward runs, which takes them out of `.grad` until their averages arrive.

    DDP shows each rank its own until backward ends. So where user code may look, reducing begins only then.
    """

    def __init__(
        self, model: nn.Module, placement: Placement, host: Host, device: torch.device, node: Node | None
    ) -> None:
        """`device` is where the backend wants the tensors of a collective."""
        self._model, self._placement, self._host, self._device = model, placement, host, device
        self._user_code = UserCode(model, placement)
        self._may_look = self._others_may_look = False
        self.node, self.averages = node, None if node is None else SharedAverages(node)
        self._lock = threading.RLock()  # Gradients become ready on each device's thread and on the CPU's.
        self._order: dict[Tensor, int] = {}  # In which they became ready on rank 0, the first time.
        self._arrivals: dict[Tensor, None] = {}
        self._batches: dict[Tensor, _Batch] = {}
        self.bucket, self.stopping = AsyncGradientBucket(), Stopping()
        self._ahead: deque[_Batch] = deque()
        self._flying: deque[_Batch] = deque()

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Give every rank the values of rank 0, a piece at a time. What is equal already is not written."""
        if self.node is not None:
            self.node.pass_by()
        for tensor in tensors:
            if (owner := guards.owner_of(tensor)) is not None:
                owner.before(tensor, Access.WRITE)
        with plain_torch():
            pieces = [
                piece
                for tensor in tensors
                for leaf in leaves(tensor.data)
                for piece in (flat(leaf).split(tuning.REDUCE_BATCH // 8) if is_dense(leaf) else [leaf])
            ]
            for batch in _cut(pieces):
                joined = torch.cat([piece.reshape(-1).to(self._device) for piece in batch])
                dist.broadcast(joined.view(torch.uint8), 0)
                for piece, values in zip(batch, joined.split([piece.numel() for piece in batch]), strict=True):
                    values = values.view_as(piece).to(piece.device)
                    if dist.get_rank() and (not piece.is_cpu or not torch.equal(piece, values)):
                        piece.copy_(values)
                    self._host.evict(piece)

    def require_same_model(self) -> None:
        params = self._model.named_parameters()
        shapes = [(name, None if is_lazy(param) else tuple(param.shape)) for name, param in params]
        everyone: list[object] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, shapes)
        if any(shape is None for _, shape in shapes):
            raise ValueError(
                "The model has lazy parameters, which replicas can't share. Run one batch through it first."
            )
        if others := [rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]]:
            raise ValueError(
                f"The models on ranks {others} differ from rank 0's in their parameters. Build the same one."
            )

    @contextmanager
    def averaging(self, loss: Tensor, params: Sequence[Tensor]) -> Iterator[None]:
        """Average the gradients of `params` over the ranks, while each backward inside runs and before it returns."""
        with internal():
            params = [param for param in reversed(params) if param.requires_grad]
            nodes = {param: get_gradient_edge(param).node for param in params}
        begun, next_node = False, next_sequence_number()

        def begin(*_: object) -> None:
            # The hook runs in the outermost backward. Its end comes after those of reentrant checkpoints.
            nonlocal begun
            if not self._batches:
                begun = True
                with internal():  # Here, since an overridden `backward` may have added hooks.
                    self._may_look = self._user_code.runs_in_backward(loss, params, next_node)
                self._begin(params)
                at_end_of_backward(partial(self._end, params))

        if self.averages is not None:
            with plain_torch():
                self.averages.begin()
        try:
            with ExitStack() as stack:
                for group in self._placement.groups:
                    stack.enter_context(shadow(group.gradients.arrivals, "divert", self._divert))
                for param, node in nodes.items():
                    # Unlike the hooks of a tensor, those of its node run even if its gradient took another way.
                    stack.enter_context(own(node.register_hook(partial(self._ready, param))))
                if loss.requires_grad:
                    stack.enter_context(own(loss.register_hook(begin)))
                yield
            if not begun:  # The user's own backward has started from another tensor.
                self._begin(params)
                self._end(params)
        finally:
            self._ahead.clear()
            self._flying.clear()
            self._batches, self._arrivals = {}, {}
            self.bucket.clear()
            if self.averages is not None:
                self.averages.abandon()

    @property
    def _overlaps(self) -> bool:
        """All ranks choose alike, or the user's own collectives in backward would meet ours in another order."""
        return not (self._may_look or self._others_may_look)

    def _begin(self, params: Sequence[Tensor]) -> None:
        with internal():
            batches = _cut(sorted(params, key=lambda param: self._order.get(param, len(self._order))))
            self._ahead = deque(_Batch(each, set(each)) for each in batches)
        self._batches = {param: batch for batch in self._ahead for param in batch.params}
        for batch in list(self._ahead)[:1]:
            batch.is_next = self._overlaps

    def _end(self, params: Sequence[Tensor]) -> None:
        batches = list(dict.fromkeys(self._batches.values()))
        with self._lock, plain_torch():
            self._finish()
            # A backward inside this one can give a weight more gradient after its batch has left.
            # Averaging is linear, so averaging again gives the right sum.
            flags = [self.stopping.is_wanted, self._may_look, *(batch.late for batch in batches)]
            dist.all_reduce(counts := torch.tensor(flags, dtype=torch.int32, device=self._device))
            self.stopping.votes, self._others_may_look, *late = counts.tolist()
            self._ahead = deque(batch for batch, again in zip(batches, late, strict=True) if again)
            self._finish()
            if not all(param in self._order for param in params):
                self._agree_on_order(params)
            if self.averages is not None:
                self.averages.end(self._batches, self._give)
        self._batches = {}

    def _agree_on_order(self, params: Sequence[Tensor]) -> None:
        """A gradient that is ready before its batch is next goes home, and crosses the link twice more."""
        arrived = {param: position for position, param in enumerate(self._arrivals)}
        positions = torch.tensor([arrived.get(param, len(params)) for param in params], device=self._device)
        dist.broadcast(positions, 0)
        self._order = dict(zip(params, positions.tolist(), strict=True))

    def _divert(self, param: Tensor, grad: Tensor) -> bool:
        """Keep a gradient where it was made if its batch is next, which saves it a trip home and back.

        The caller has its device's lock, so this takes none: the batch can't start before `_ready` follows.
        """
        batch = self._batches.get(param)
        if batch is None or not batch.is_next or param not in batch.waiting or param in batch.fresh:
            return False
        batch.fresh[param] = grad
        return True

    def _ready(self, param: Tensor, *_: object) -> None:
        with self._lock, plain_torch():
            if (batch := self._batches.get(param)) is None:
                return
            self._arrivals[param] = None
            batch.late |= batch.flags is not None
            batch.waiting.discard(param)
            while self._overlaps and self._ahead and not self._ahead[0].waiting:
                self._start(self._ahead.popleft())
            if self._ahead:
                self._ahead[0].is_next = self._overlaps

    def _start(self, batch: _Batch) -> None:
        while len(self._flying) >= _IN_FLIGHT:
            self._collect(self._flying.popleft())
        batch.is_next, sizes = False, [param.numel() for param in batch.params]
        joined = torch.empty(sum(sizes) + 2 * len(sizes), dtype=batch.params[0].dtype, device=self._device)
        *parts, flags = joined.split([*sizes, 2 * len(sizes)])
        grads, local = [], []
        for param, part in zip(batch.params, parts, strict=True):
            grad = part.as_strided(param.shape, param.stride()) if is_dense(param) else part.view_as(param)
            fresh, is_sparse = batch.fresh.pop(param, None), param.grad is not None and param.grad.is_sparse
            earlier = self._take(param, grad)
            if fresh is not None:
                (grad.add_ if earlier else grad.copy_)(fresh.to(self._device))
            elif not earlier:
                grad.zero_()
            grads.append(grad)
            local.append((earlier or fresh is not None, is_sparse))
        joined.div_(dist.get_world_size())
        batch.flags = flags.view(-1, 2).copy_(torch.tensor(local), non_blocking=True)
        batch.all_dense = set(local) == {(True, False)}
        work = dist.all_reduce(joined, async_op=True)
        for param, grad in zip(batch.params, grads, strict=True):
            self.bucket.push(work, grad, param)
        self._flying.append(batch)

    def _collect(self, batch: _Batch) -> None:
        assert batch.flags is not None
        grads = [self.bucket.pop(param) for param in batch.params]
        flags = [(True, False)] * len(grads) if batch.all_dense else batch.flags.bool().tolist()
        batch.flags = torch.empty(0)  # It is a view of the whole batch.
        for param, grad, (used, sparse) in zip(batch.params, grads, flags, strict=True):
            if used and grad is not None:
                slot = self._placement.slots.get(param)
                if not (slot and self.averages and self.averages.take(slot, grad, is_wanted=not sparse)):
                    self._give(param, grad.to_sparse(1) if sparse else grad)

    def _take(self, param: Tensor, out: Tensor) -> bool:
        """Move a gradient out to `out`, and tell whether there was one."""
        if (slot := self._placement.slots.get(param)) is not None and slot.group.gradients.take(slot.index, out):
            return True
        if (real := param.grad) is None:
            return False
        out.copy_(real.to_dense())
        if real.is_sparse:
            param.grad = None
        else:
            real.zero_()
        return True

    def _give(self, param: Tensor, grad: Tensor) -> None:
        if (slot := self._placement.slots.get(param)) is not None and slot.group.gradients.give(slot.index, grad):
            return
        real, grad = param.grad, grad.to(param.device)
        if real is None or real.is_sparse:
            param.grad = grad.clone() if real is None else grad + real
        else:
            real.add_(grad)

    def _finish(self) -> None:
        while self._ahead:
            self._start(self._ahead.popleft())
        while self._flying:
            self._collect(self._flying.popleft())


def _cut(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Group neighbours of one dtype."""
    batch: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if batch and (size + tensor.nbytes > tuning.REDUCE_BATCH or tensor.dtype != batch[0].dtype):
            yield batch
            batch, size = [], 0
        batch.append(tensor)
        size += tensor.nbytes
    if batch:
        yield batch
