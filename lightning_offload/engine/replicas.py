"""Keep data-parallel replicas equal, as DistributedDataParallel does, wherever each one's state lives."""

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
from lightning_offload.engine import guards
from lightning_offload.engine.machinery import Machinery
from lightning_offload.shadow import shadow
from lightning_offload.storage.host import Host
from lightning_offload.storage.tensors import flat, is_dense, leaves, plain_torch

# A batch of gradients holds at most this many bytes, or one larger tensor.
BATCH_BYTES = 25 << 20
_IN_FLIGHT = 2


@dataclass(eq=False)
class _Batch:
    """Gradients that are reduced together. Every rank cuts the same batches and starts them in the same order."""

    params: list[Tensor]
    waiting: set[Tensor] = field(default_factory=set)
    fresh: dict[Tensor, Tensor] = field(default_factory=dict)
    flags: Tensor | None = None  # For each parameter: whether any rank has a gradient, and a sparse one.
    all_dense: bool = False  # On this rank, which then needn't wait to read the flags.
    late: bool = False


class Replicas:
    def __init__(self, parts: Machinery, host: Host, device: torch.device) -> None:
        """`device` is where the backend wants the tensors of a collective."""
        self._parts, self._gradients, self._host, self._device = parts, parts.gradients, host, device
        self.bucket = AsyncGradientBucket()
        self._ahead: deque[_Batch] = deque()
        self._flying: deque[_Batch] = deque()

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Give every rank the values of rank 0, a piece at a time. What is equal already is not written."""
        guards.catch_up(tensors)
        with plain_torch():
            pieces = [
                piece
                for tensor in tensors
                for leaf in leaves(tensor.data)
                for piece in (flat(leaf).split(BATCH_BYTES // 8) if is_dense(leaf) else [leaf])
            ]
            for batch in _cut(pieces):
                joined = torch.cat([piece.reshape(-1).to(self._device) for piece in batch])
                dist.broadcast(joined.view(torch.uint8), 0)
                for piece, values in zip(batch, joined.split([piece.numel() for piece in batch]), strict=True):
                    values = values.view_as(piece).to(piece.device)
                    if dist.get_rank() and (not piece.is_cpu or not torch.equal(piece, values)):
                        piece.copy_(values)
                    self._host.evict(piece)

    def require_same_model(self, model: nn.Module) -> None:
        shapes = [(name, None if is_lazy(param) else tuple(param.shape)) for name, param in model.named_parameters()]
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
    def averaging(self, params: Sequence[Tensor]) -> Iterator[None]:
        """Average the gradients of `params` over the ranks, starting while the backward inside still runs."""
        batches = [
            _Batch(each, set(each)) for each in _cut([param for param in reversed(params) if param.requires_grad])
        ]
        self._ahead = deque(batches)
        try:
            with ExitStack() as stack:
                stack.enter_context(shadow(self._gradients, "divert", self._divert))
                with torch._C.DisableTorchFunction():
                    nodes = {param: get_gradient_edge(param).node for batch in batches for param in batch.params}
                for batch in batches:
                    for param in batch.params:
                        # Unlike the hooks of a tensor, those of its node run even if its gradient took another way.
                        stack.enter_context(nodes[param].register_hook(partial(self._ready, batch, param)))
                yield
            with plain_torch():
                self._finish()
                # A weight that is shared between reentrant checkpoints gets more gradient after its batch has left.
                # Averaging is linear, so averaging again gives the right sum.
                late = torch.tensor([batch.late for batch in batches], dtype=torch.int32, device=self._device)
                dist.all_reduce(late)
                self._ahead = deque(batch for batch, again in zip(batches, late.tolist(), strict=True) if again)
                self._finish()
        finally:
            self._ahead.clear()
            self._flying.clear()
            self.bucket.clear()

    def _divert(self, param: Tensor, grad: Tensor) -> bool:
        """Keep a gradient where it was made if its batch is next, which saves it a trip home and back."""
        with self._parts.lock:
            if not self._ahead or param not in self._ahead[0].waiting or param in self._ahead[0].fresh:
                return False
            self._ahead[0].fresh[param] = grad
            return True

    def _ready(self, batch: _Batch, param: Tensor, *_: object) -> None:
        with self._parts.lock, plain_torch():
            batch.late |= batch.flags is not None
            batch.waiting.discard(param)
            while self._ahead and not self._ahead[0].waiting:
                self._start(self._ahead.popleft())

    def _start(self, batch: _Batch) -> None:
        while len(self._flying) >= _IN_FLIGHT:
            self._collect(self._flying.popleft())
        sizes = [param.numel() for param in batch.params]
        joined = torch.empty(sum(sizes) + 2 * len(sizes), dtype=batch.params[0].dtype, device=self._device)
        *parts, flags = joined.split([*sizes, 2 * len(sizes)])
        grads, local = [], []
        for param, part in zip(batch.params, parts, strict=True):
            grad = part.as_strided(param.shape, param.stride()) if is_dense(param) else part.view_as(param)
            real, fresh = guards.real_grad(param), batch.fresh.pop(param, None)
            earlier = self._gradients.take(param, grad)
            if fresh is not None:
                (grad.add_ if earlier else grad.copy_)(fresh.to(self._device))
            elif not earlier:
                grad.zero_()
            grads.append(grad)
            local.append((earlier or fresh is not None, real is not None and real.is_sparse))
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
                self._gradients.give(param, grad.to_sparse(1) if sparse else grad, self._parts.links.get(self._device))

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
        if batch and (size + tensor.nbytes > BATCH_BYTES or tensor.dtype != batch[0].dtype):
            yield batch
            batch, size = [], 0
        batch.append(tensor)
        size += tensor.nbytes
    if batch:
        yield batch
