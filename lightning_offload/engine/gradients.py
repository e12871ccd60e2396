"""Take gradients from backward to their homes, and keep them there until the step.

Note [Held gradients]
A gradient is stored as it was computed: under autocast that is 16 bits, and widening it later loses nothing. Its norm
is taken on the way out. Unscaling and clipping are only noted, and applied to each piece as the step reads it. So they
cost no pass over the disk. Whoever reads `.grad` gets the full, edited gradient: see Note [Guards].
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_offload.bucket import AsyncGradientBucket
from lightning_offload.engine import guards
from lightning_offload.gradient_math import GradientMath
from lightning_offload.planning.sizes import MIB
from lightning_offload.storage.host import Home, Host, home_of
from lightning_offload.storage.link import Link
from lightning_offload.storage.tensors import flat, in_order_of, is_aliased, plain_torch, same_order, storage_id, users


class Room(NamedTuple):
    """Where the plan puts a gradient, whether it counted on 16 bits, and where it puts the weight."""

    home: Home
    compact: bool
    weight_home: Home


@dataclass(eq=False)
class Held:
    values: Tensor
    norm: Tensor | None = None
    edits: list[Callable[[Tensor], object]] = field(default_factory=list)

    def expand(self, piece: Tensor, out: Tensor) -> Tensor:
        """Write the gradient that a piece of `values` stands for to `out`."""
        out.copy_(piece)
        for edit in self.edits:
            edit(out)
        return out


class Gradients(GradientMath):
    """Keeps the gradients of the parameters in `rooms`. Any other parameter has an ordinary `.grad`."""

    def __init__(self, host: Host, lock: threading.RLock, has_ram: Callable[[int], bool]) -> None:
        self._host, self._lock, self._has_ram = host, lock, has_ram
        self.rooms: dict[Tensor, Room] = {}
        self.widened: set[Tensor] = set()  # Planned as compact, but read by the user or added to.
        self.in_flight_limit = 0
        self.bucket = AsyncGradientBucket()
        # Set while replicas reduce: it may take a fresh gradient straight from the device.
        self.divert: Callable[[Tensor, Tensor], bool] | None = None
        self._in_flight: dict[Tensor, tuple[int, Tensor | None]] = {}
        self._held: dict[Tensor, Held] = {}
        self._shown: set[Tensor] = set()
        self._memory: dict[Tensor, Tensor] = {}
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._norms_wanted, self._norms_asked = True, False

    def arrange(self, rooms: Mapping[Tensor, Room]) -> None:
        """Keep the gradients of these parameters from now on, and give the others theirs back."""
        self.flush()
        self._release([param for param in self.rooms if param not in rooms])
        for param in rooms.keys() - self.rooms.keys():
            guards.keep_gradient(param, self)
            self._hooks[param] = param.register_post_accumulate_grad_hook(self._absorb)
            if guards.real_grad(param) is not None:
                self._shown.add(param)
        # A gradient that has to move must be the only tensor on its memory.
        self._memory = {
            param: memory
            for param, memory in self._memory.items()
            if param in rooms and rooms[param] == self.rooms[param] and home_of(memory) == rooms[param].home
        }
        self.rooms = dict(rooms)

    def abandon(self) -> None:
        """Let go of the parameters after a failure, without the gradients that can't be read."""
        self.bucket.clear()
        self._in_flight.clear()
        self._held.clear()
        self._release(list(self.rooms))
        self._memory.clear()
        self.widened.clear()

    def _release(self, params: Sequence[Tensor]) -> None:
        for param in params:
            self.reveal(param)
            guards.keep_gradient(param, None)
            self._hooks.pop(param).remove()
            self._shown.discard(param)
            del self.rooms[param]

    def stored(self, param: Tensor) -> Tensor | None:
        """Return the tensor that holds the gradient in whatever form, for moving it."""
        held = self._held.get(param)
        return guards.real_grad(param) if held is None else held.values

    def spare_bytes(self) -> int:
        """Count the RAM that waits for the next gradients and holds none now."""
        return sum(each.nbytes for each in self._memory.values() if home_of(each) == "cpu" and not is_aliased(each))

    # Arrival

    def accepts(self, param: Tensor, grad: Tensor) -> bool:
        """Tell whether `receive` may stand in for autograd's accumulation, which runs the user's hooks too."""
        hooks = param._post_accumulate_grad_hooks
        return param in self.rooms and not grad.is_sparse and not param._backward_hooks and len(hooks) == 1

    def receive(self, param: Tensor, grad: Tensor, link: Link | None = None) -> None:
        """Start a gradient on its way home, where it is added to any earlier one."""
        with self._lock, plain_torch():
            self._collect(param)
            grad = in_order_of(param, grad)
            first = param not in self._held and guards.real_grad(param) is None
            norm = self._norm(grad, param.dtype) if first and self._norms_wanted else None
            self._in_flight[param] = (grad.nbytes, norm)
            if link is None:
                self.bucket.push(None, grad, param)
                self._collect(param)
            else:
                memory = self._take_memory(param, grad.dtype) if first else None
                direct = memory is not None and memory.dtype == grad.dtype and memory.is_pinned()
                transfer = link.download(grad, memory if direct else None)
                self.bucket.push(transfer, transfer.target, param)
                # Each copy on its way holds a gradient on the device, so the host must not run far ahead.
                while sum(nbytes for nbytes, _ in self._in_flight.values()) > max(self.in_flight_limit, grad.nbytes):
                    self._collect(next(iter(self._in_flight)))

    def _norm(self, grad: Tensor, dtype: torch.dtype) -> Tensor:
        if not grad.is_cpu or grad.nbytes < MIB or dtype != torch.float32:
            return torch.linalg.vector_norm(grad, dtype=dtype)
        # On the CPU that would widen the whole tensor into fresh memory, and then use one core.
        squares = []
        for piece in flat(grad).split(self._host.chunk // dtype.itemsize):
            wide = piece if piece.dtype == dtype else self._host.buffers.take(piece, dtype).copy_(piece)
            squares.append(torch.dot(wide, wide))
            del wide
        return torch.stack(squares).sum().sqrt()

    def _absorb(self, param: Tensor) -> None:
        """Take over a gradient that autograd has accumulated itself."""
        grad = guards.real_grad(param)
        if grad is None or param in self._shown:
            return
        guards.set_real_grad(param, None)
        if not grad.is_sparse and not grad.requires_grad:
            self.receive(param, grad)
            return
        self.reveal(param)
        earlier = guards.real_grad(param)
        self.replace(param, grad if earlier is None else earlier + grad)

    def _collect(self, param: Tensor) -> None:
        if param not in self._in_flight:
            return
        _, norm = self._in_flight.pop(param)
        grad = self.bucket.pop(param)
        assert grad is not None
        real, held = guards.real_grad(param), self._held.get(param)
        if real is not None:
            if real.is_sparse:
                guards.set_real_grad(param, grad.to(param.dtype) + real)
            else:
                self._host.evict(real.add_(grad))
        elif held is not None:
            self._held[param] = self._rewrite(param, held, grad)
        elif param in self._memory and storage_id(grad) == storage_id(self._memory[param]):
            self._held[param] = Held(grad, norm)
        else:
            values = self._take_memory(param, grad.dtype)
            for home, piece in self._host.pieces(values, grad):
                with self._host.writing(home) as out:
                    out.copy_(piece)
            self._held[param] = Held(values, norm)

    def _take_memory(self, param: Tensor, dtype: torch.dtype, wide: bool = False) -> Tensor:
        """Return last step's memory again, unless the user or a late update still has it."""
        home, compact, _ = self.rooms[param]
        dtype = dtype if compact and not wide else param.dtype
        if compact and dtype == param.dtype:
            self.widened.add(param)
            home = home if self._has_ram(param.nbytes) else "disk"
        memory = self._memory.get(param)
        if memory is None or (memory.dtype, memory.stride(), memory.shape) != (dtype, param.stride(), param.shape):
            memory = None
        if memory is None or is_aliased(memory):
            memory = self._memory[param] = self._host.empty_like(param, home, dtype)
        return memory.detach()

    def _rewrite(self, param: Tensor, held: Held, addend: Tensor | None = None) -> Held:
        """Apply the noted edits, add `addend`, and store the result in full width."""
        if addend is None and not held.edits and held.values.dtype == param.dtype:
            return held
        guards.catch_up([param])  # A late update reads the values as they are now.
        self._host.flush(held.values)
        values = held.values if held.values.dtype == param.dtype else self._take_memory(param, param.dtype, wide=True)
        norms = []
        for home, old, *new in self._host.pieces(values, held.values, *([] if addend is None else [addend])):
            with self._host.writing(home) as out:
                with self._host.reading(old):
                    held.expand(old, out)
                for piece in new:
                    out.add_(piece)
                if new and self._norms_wanted:
                    norms.append(self._norm(out, param.dtype))
        return Held(values, torch.linalg.vector_norm(torch.stack(norms)) if norms else None)

    def flush(self) -> None:
        """Wait until every gradient is home."""
        with self._lock:
            if self._in_flight:
                with plain_torch():
                    for param in list(self._in_flight):
                        self._collect(param)
            self._host.flush()

    # The user's view

    @torch._disable_dynamo
    def reveal(self, param: Tensor) -> None:
        if param not in self._held and param not in self._in_flight:
            return
        with self._lock, plain_torch():
            self._collect(param)
            if param in self._held:
                values = self._rewrite(param, self._held[param]).values
                self._host.flush()
                self.replace(param, values)

    def replace(self, param: Tensor, grad: Tensor | None) -> None:
        with self._lock:
            guards.set_real_grad(param, grad)
            if self._in_flight.pop(param, None):
                self.bucket.pop(param)
            self._held.pop(param, None)
            (self._shown.discard if grad is None or param not in self.rooms else self._shown.add)(param)

    def rehome(self, param: Tensor) -> None:
        with self._lock, plain_torch():
            if param.is_cpu and self.rooms[param].weight_home == "disk" != home_of(param):
                self._host.move([param], "disk")

    # The replicas' view

    def take(self, param: Tensor, out: Tensor) -> bool:
        """Move a gradient out to `out`, and tell whether there was one. Call it under `plain_torch()`."""
        self._collect(param)
        if held := self._held.pop(param, None):
            self._host.flush(held.values)
            for piece, to in self._host.pieces(held.values, out):
                with self._host.reading(piece):
                    held.expand(piece, to)
            return True
        real = guards.real_grad(param)
        if real is None:
            return False
        out.copy_(real.to_dense())
        if real.is_sparse:
            self.replace(param, None)
        else:
            real.zero_()
        return True

    def give(self, param: Tensor, grad: Tensor, link: Link | None) -> None:
        """Add to any parameter's gradient. Call it under `plain_torch()`."""
        if param in self.rooms and not grad.is_sparse:
            self.receive(param, grad, link)
            return
        real, grad = guards.real_grad(param), grad.to(param.device)
        if real is None or real.is_sparse:
            self.replace(param, grad.clone() if real is None else grad + real)
        else:
            real.add_(grad)

    # The step's view

    def for_step(self, param: Tensor) -> Held | None:
        """Return the gradient as the step may read it piece by piece, or None if it has none or an irregular one."""
        if held := self._held.get(param):
            return Held(held.values, None, list(held.edits))
        grad = guards.real_grad(param)
        regular = grad is not None and not grad.is_sparse and guards.can_guard(grad) and same_order(param, grad)
        return Held(grad) if regular and grad is not None else None

    def is_exposed(self, param: Tensor) -> bool:
        """Tell whether the user could reach the gradient's memory without meeting a guard."""
        grad, memory = guards.real_grad(param), self._memory.get(param)
        if grad is None:
            return False
        ours = memory is not None and storage_id(memory) == storage_id(grad)
        return type(grad) is not Tensor or users(grad.untyped_storage()) > 1 + ours

    def stepped(self) -> None:
        self._norms_wanted, self._norms_asked = self._norms_asked, False

    # Arithmetic

    def clip_norm(self, params: Sequence[Tensor], max_norm: float) -> Tensor:
        return super().clip_norm(params, max_norm) if self.rooms else GradientMath().clip_norm(params, max_norm)

    def norms(self, params: Sequence[Tensor]) -> list[Tensor]:
        self._norms_asked = True
        held, plain = self._split(params)
        plain = [param for param in plain if guards.real_grad(param) is not None]
        with plain_torch():
            found = dict(zip(plain, super().norms(plain), strict=True))
            for param, each in held.items():
                if each.norm is None:
                    norms = [torch.linalg.vector_norm(piece) for piece in self._expanded(param, each)]
                    each.norm = torch.linalg.vector_norm(torch.stack(norms))
                found[param] = each.norm
        return [found[param] for param in params if param in found]

    def scale(self, params: Sequence[Tensor], factor: float | Tensor) -> None:
        held, plain = self._split(params)
        with plain_torch():
            super().scale(plain, factor)
            if held and (number := float(factor)) != 1.0:
                for each in held.values():
                    each.edits.append(partial(Tensor.mul_, other=number))
                    each.norm = None if each.norm is None else each.norm * abs(number)

    def clamp(self, params: Sequence[Tensor], limit: float) -> None:
        held, plain = self._split(params)
        with plain_torch():
            super().clamp(plain, limit)
        for each in held.values():
            each.edits.append(partial(Tensor.clamp_, min=-float(limit), max=float(limit)))
            each.norm = None

    def finite(self, params: Sequence[Tensor]) -> bool:
        held, plain = self._split(params)
        norms = self.norms(list(held))
        with plain_torch():
            # A norm can also overflow by itself, so one that isn't finite is checked against the elements.
            suspects = (param for param, norm in zip(held, norms, strict=True) if not norm.isfinite())
            pieces = (piece for param in suspects for piece in self._expanded(param, held[param]))
            return super().finite(plain) and all(piece.isfinite().all() for piece in pieces)

    def _split(self, params: Sequence[Tensor]) -> tuple[dict[Tensor, Held], list[Tensor]]:
        self.flush()
        held = {param: self._held[param] for param in params if param in self._held}
        return held, [param for param in params if param not in held]

    def _expanded(self, param: Tensor, held: Held) -> Iterator[Tensor]:
        for (piece,) in self._host.pieces(held.values):
            with self._host.reading(piece):
                expanded = held.expand(piece, self._host.buffers.take(piece, param.dtype))
            yield expanded
