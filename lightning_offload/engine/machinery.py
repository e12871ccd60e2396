"""The engine's moving parts, and how a plan connects them to a model."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_offload.engine import guards
from lightning_offload.engine.activations import Activations
from lightning_offload.engine.calls import Calls
from lightning_offload.engine.crossing import Crossing
from lightning_offload.engine.governor import Governor
from lightning_offload.engine.gradients import Gradients, Room
from lightning_offload.engine.residency import Progress, Residency
from lightning_offload.engine.settings import Policy
from lightning_offload.engine.staging import Staging
from lightning_offload.engine.stepper import Seat, Stepper
from lightning_offload.engine.updates import Updates
from lightning_offload.engine.window import Station, Window
from lightning_offload.planning import working
from lightning_offload.planning.blocks import Layout
from lightning_offload.planning.placement import Plan
from lightning_offload.planning.sizes import MIB
from lightning_offload.shadow import shadow
from lightning_offload.storage.heap import keeping_free_pages, merging_free_blocks
from lightning_offload.storage.host import Host
from lightning_offload.storage.link import Link
from lightning_offload.storage.tensors import CPU, has_storage, is_dense, plain_torch

# A resident tensor under this size is best left to torch.
_SMALL = MIB


class Machinery:
    """While everything fits on one device, none of it is connected, and the run is the stock Trainer's."""

    def __init__(
        self,
        host: Host,
        governor: Governor,
        policy: Policy,
        devices: Sequence[torch.device],
        progress: Progress,
        check: Callable[[], None],
    ) -> None:
        self._host, self._governor, self._devices = host, governor, list(devices)
        # Backward runs on a thread for each device, and any thread may read a late parameter.
        lock = self.lock = threading.RLock()
        self.links = {device: Link(device, host) for device in devices if device.type != "cpu"}
        self.gradients = Gradients(host, lock, lambda nbytes: governor.host.held() + 4 * nbytes < governor.host.ceiling)
        self.window = Window(host, lock, self.gradients.stored)
        self.activations = Activations(policy, host, self.window, lock)
        self.activations.links = self.links
        self.residency = Residency(host, self.gradients, devices[0], progress)
        self._updates = Updates(host, lock)
        self._stepper = Stepper(host, self.gradients, self._updates)
        staging = Staging(self.window, self.gradients)
        self._calls = Calls(self.window, staging, self.activations, self._updates.make_progress, check)
        self._crossing = Crossing(self.window, staging, self._calls)
        self._stations: dict[nn.Module, Station] = {}
        self._seats: dict[Tensor, Seat] = {}
        self._lean_heap = ExitStack()
        self.active = self.intercepting = False

    def kept_gradients(self, plan: Plan, layout: Layout) -> set[str]:
        """Return the parameters whose gradients and updates go through the engine."""
        return {
            key
            for key, param in layout.tensors.items()
            if plan.offloads
            and param.requires_grad
            and not isinstance(plan.homes[key].weight, int)
            and _is_regular(param)
            and (self.links or param.nbytes >= _SMALL or "disk" in plan.homes[key])
        }

    def arrange(
        self,
        plan: Plan,
        layout: Layout,
        optimizers: Sequence[Optimizer],
        cast: set[str],
        compact: set[str],
        training: bool,
        watch: bool,
    ) -> None:
        """Put a plan into effect. With `watch`, blocks are observed even if nothing needs doing."""
        tensors, homes = layout.tensors, plan.homes
        self.active = plan.offloads or len(set(plan.runs_on.values()) | set(self._governor.computes[:1])) > 1
        with plain_torch():
            kept = self.kept_gradients(plan, layout) if training else set()
            rooms = {tensors[key]: Room(homes[key].grad, key in compact, homes[key].weight) for key in kept}  # type: ignore[arg-type]
            # Gradients are handed back before their parameters leave the host, and taken over after they arrive.
            self.gradients.arrange({param: room for param, room in rooms.items() if param.is_cpu})
            self.residency.apply(plan, layout, optimizers)
            self.gradients.arrange(rooms)
            self._set_pace(plan, layout)

            stations = self._make_stations(plan, layout)
            self.window.arrange(list(stations.values()), plan.lookahead)
            self.activations.arrange(list(tensors.values()))
            self.activations.allowance, spare = self._governor.allowance(plan)
            reuses = training and plan.offloads and not self.links and self.activations.policy == "auto"
            self.activations.reuse.arrange(reuses, spare)
            self._calls.autocast_weights = {
                tensors[key]
                for key in cast
                if plan.offloads and tensors[key].is_cpu and (key in kept or tensors[key].nbytes >= _SMALL)
            }
            self._seats = {}
            streamed: dict[Tensor, Station] = {}
            for block in sorted(
                layout.blocks, key=lambda block: self.window.first_seen.get(stations[block.module], len(stations))
            ):
                for key in block.keys:
                    self._seats.setdefault(tensors[key], Seat(len(self._seats), homes[key].state))  # type: ignore[arg-type]
                    if tensors[key].is_cpu:
                        streamed.setdefault(tensors[key], stations[block.module])
            self._crossing.arrange(streamed)
        self._lean_heap.close()
        if self._governor.is_tight(plan):
            self._lean_heap.enter_context(merging_free_blocks())
            if not self.links:
                self._lean_heap.enter_context(keeping_free_pages())
        self.intercepting = self.active or watch or not self.activations.is_idle()
        self._calls.intercept(list(stations.values()) if self.intercepting else [], layers=plan.offloads)
        self._crossing.switch(self.active and bool(self.links))

    def _make_stations(self, plan: Plan, layout: Layout) -> dict[nn.Module, Station]:
        """Describe each block. A station lasts from plan to plan, since what is learned is filed under it."""
        modules = {block.module for block in layout.blocks}
        stations = {}
        for block in layout.blocks:
            place = plan.runs_on[block.name]
            device = CPU if place == "cpu" else torch.device(self._devices[0].type, place)
            homes = {plan.homes[key].weight for key in block.keys}
            station = Station(
                module=block.module,
                owners=list(dict.fromkeys(member.module for member in block.members)),
                device=device,
                link=self.links.get(device) if self.active else None,
                moves=homes != {place},
                encloses=any(each in modules for each in block.module.modules() if each is not block.module),
            )
            stations[block.module] = self._stations.get(block.module, station)
            vars(stations[block.module]).update(vars(station))
        self._stations = stations
        return stations

    def _set_pace(self, plan: Plan, layout: Layout) -> None:
        self._host.chunk = plan.chunk
        self._updates.buffer_limit = working.step(2, working.Pace(plan.lookahead, plan.chunk))
        largest = max((sum(sizes.values()) for sizes in plan.block_bytes.values()), default=0) // 4
        self.gradients.in_flight_limit = self._stepper.batch_bytes = largest
        for link in self.links.values():
            link.bounce_limit = 2 * largest

    def quiesce(self) -> None:
        """Finish all that is on its way."""
        self._updates.finish()
        self.gradients.flush()
        self.window.clear()

    @contextmanager
    def running(self, training: bool) -> Iterator[None]:
        if not training:
            self._updates.finish()
        self.window.begin_pass(training)
        self.activations.reuse.begin_pass()
        reusing = self.activations.reuse.watching() if training else nullcontext()
        try:
            with shadow(self._governor.host, "in_step", True), reusing:
                yield
        finally:
            self.window.drain()

    @contextmanager
    def backward(self) -> Iterator[None]:
        self._updates.finish()
        try:
            with shadow(self._governor.host, "in_step", True), self.activations.reuse.watching():
                yield
        finally:
            self.window.drop_copies()
            self.gradients.flush()

    def step(self, optimizer: Optimizer, may_lag: bool) -> None:
        self.activations.before_step()
        self.window.clear()
        self._stepper.step(optimizer, self._seats, may_lag)
        self.gradients.stepped()

    @property
    def failure(self) -> BaseException | None:
        """The error that has left the model's state incomplete, if there was one."""
        return self._host.disk.failure or self._updates.failure

    def require_whole(self) -> None:
        self._updates.finish()
        if self.failure is not None:
            raise self.failure

    @contextmanager
    def opaque_step(self) -> Iterator[None]:
        self.activations.before_step()
        self.quiesce()
        self._crossing.prefers_host = True
        try:
            yield
        finally:
            self._crossing.prefers_host = False

    def close(self) -> None:
        self._crossing.switch(False)
        self._calls.intercept([])
        self._lean_heap.close()
        self.active = self.intercepting = False
        try:
            self.quiesce()
            with plain_torch():
                self.gradients.arrange({})
        finally:
            self._updates.abandon()
            self.gradients.abandon()
            self.activations.forget()
            self.residency.forget()
            # What is left of a run is kept for its figures, and must not keep the model alive.
            self.window.forget()
            self._crossing.arrange({})
            self._stations, self._seats, self._calls.autocast_weights = {}, {}, set()


def _is_regular(param: Tensor) -> bool:
    return (
        isinstance(param, nn.Parameter)
        and guards.can_guard(param)
        and has_storage(param)
        and param.is_floating_point()
        and param.dim() > 0
        and param.numel() > 0
        and is_dense(param)
    )
