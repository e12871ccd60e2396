"""Put a plan into effect, and run batches and steps under it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_offload.activations.policy import Activations
from lightning_offload.activations.unpacking import Unpacking, quantized_layers
from lightning_offload.compat.torch import plain_torch, switch_function_mode
from lightning_offload.optim.clipping import HeldGradientMath
from lightning_offload.optim.pipeline import Pipeline
from lightning_offload.optim.step import Spill, Stepper
from lightning_offload.planning import working
from lightning_offload.planning.result import Copies, Plan
from lightning_offload.planning.sizes import Place
from lightning_offload.runtime import quantized
from lightning_offload.runtime.access import Access
from lightning_offload.runtime.blocks import Block
from lightning_offload.runtime.cross_device import CrossDevice
from lightning_offload.runtime.device import Device
from lightning_offload.runtime.hooks import Hooks
from lightning_offload.runtime.param_group import ParamGroup, Sharing
from lightning_offload.runtime.placement import Inputs, Placement, Progress
from lightning_offload.runtime.prefetch import Prefetcher
from lightning_offload.runtime.router import Router
from lightning_offload.runtime.settings import Policy
from lightning_offload.storage import mapped, staging, system
from lightning_offload.storage.host import Host
from lightning_offload.storage.tensors import leaves, place_of


class Executor:
    """While everything fits on one device, none of it is connected, and the run is the stock Trainer's."""

    def __init__(
        self,
        host: Host,
        devices: Sequence[torch.device],
        policy: Policy,
        progress: Progress,
        has_ram: Callable[[int], bool],
        relieve: Callable[[], None],
    ) -> None:
        """`relieve` runs before each block, and may evict."""
        self._host, self._relieve = host, relieve
        self.devices = {place_of(device): Device(device, host, has_ram) for device in devices}
        self._prefetchers = {device: Prefetcher(device) for device in self.devices.values()}
        self.activations = Activations(policy, host, self._prefetchers)
        self._router = Router(self._prefetchers, self.activations.run, self._give_up_guards)
        self._unpacking = Unpacking(self.activations, self._router, self._prefetchers)
        self._hooks = Hooks(self._router, self._unpacking.run, self._before_block)
        self._cross_device = CrossDevice(self._router)
        self.placement = Placement(host, self.devices, self._router, progress)
        self._pipeline = Pipeline(host)
        self.stepper = Stepper(host, self._pipeline)
        self.gradient_math = HeldGradientMath()
        self._blocks: dict[nn.Module, Block] = {}
        self._tensors: list[torch.Tensor] = []
        self._borrowed: set[mapped.BorrowedFile] = set()
        self._backwards = [0, 0, 0]  # Before each of the last two steps, and since.
        self.on_block: Callable[[Block, Iterable[Any]], None] | None = None  # Runs before each whole block.
        self.is_active = False  # Whether any state is offloaded, or spread over devices.

    @property
    def groups(self) -> list[ParamGroup]:
        return self.placement.groups

    @property
    def backwards_per_step(self) -> int:
        """Go by the last two steps, since an epoch may end with a short one."""
        return max(1, *self._backwards[:2])

    def count_step(self) -> None:
        if self._backwards[-1]:
            self._backwards = [*self._backwards[1:], 0]

    @property
    def blocks(self) -> list[Block]:
        return list(self._blocks.values())

    @property
    def is_intercepting(self) -> bool:
        return bool(self._hooks)

    def apply(self, plan: Plan, inputs: Inputs, allowance: dict[Place, int], observe: bool) -> None:
        """With `observe`, blocks are intercepted even if nothing needs doing."""
        self.quiesce()
        self.is_active = plan.offloads or len(set(plan.runs_on.values()) | {next(iter(self.devices))}) > 1
        self._host.chunk = plan.chunk
        with plain_torch():
            self._keep_copies(plan, inputs, on_device=False)
            for device in self.devices.values():
                device.reserve()
            self._pipeline.reserve({})
            try:
                self.placement.apply(plan, inputs)
            finally:
                self.gradient_math.slots = self.placement.slots
                self._describe_blocks(plan, inputs)
            self._host.buffers.clear()
            self._keep_copies(plan, inputs, on_device=False)
            self._reserve(plan)
            self._keep_copies(plan, inputs, on_device=True)
            self._reserve_for_update(plan, inputs)
            tensors = inputs.layout.tensors.values()
            self._tensors = [part for tensor in tensors for part in quantized.parts_or_whole(tensor)]
            self.activations.recorder.quantized_parts = set(map(id, self._tensors)) - set(map(id, tensors))
            self.activations.follow(self._tensors)
            self._borrowed = mapped.borrowed_files(leaf for each in self._tensors for leaf in leaves(each))
        self.activations.allowance, self.activations.offloaded = allowance, plan.offloaded
        needed = self.is_active or observe or not self._unpacking.is_idle(self._blocks.values())
        self._hooks.intercept(list(self._blocks.values()) if needed else [])
        switch_function_mode(self._cross_device, self.is_active and "cpu" not in self.devices)

    def _keep_copies(self, plan: Plan, inputs: Inputs, on_device: bool) -> None:
        planned = {id(inputs.layout.tensors[key]): copies for key, copies in plan.copies.items()}
        for group in self.groups:
            group.keep_copies(planned.get(id(group.params[0]), Copies()), on_device)

    def _describe_blocks(self, plan: Plan, inputs: Inputs) -> None:
        layout, slots, blocks = inputs.layout, self.placement.slots, {}
        modules = {each.module for each in layout.blocks}
        for each in layout.blocks:
            place = plan.runs_on[each.name]
            block = self._blocks.get(each.module)
            if block is None or block.device is not self.devices[place]:
                block = Block(each.name, each.module, self.devices[place])
            block.owners = list(dict.fromkeys(member.module for member in each.members))
            block.encloses = any(inner in modules for inner in each.module.modules() if inner is not each.module)
            tensors = [(key, part) for key in each.keys for part in quantized.parts_or_whole(layout.tensors[key])]
            block.groups = list(dict.fromkeys(slots[tensor].group for _, tensor in tensors if tensor in slots))
            tables = [layout.tensors[key] for key in plan.looked_up.get(each.name, ())]
            block.tables = [slots[table].group for table in tables if table in slots]
            block.has_loose = any(plan.homes[key].weight != place and tensor not in slots for key, tensor in tensors)
            block.quantized_layers = quantized_layers(block)
            blocks[each.module] = block
        self._blocks = blocks
        self._router.blocks = {group: block for block in reversed(blocks.values()) for group in block.groups}

    def _reserve(self, plan: Plan) -> None:
        """Size the buffers between the homes, as `planning.working` has counted them."""
        largest = max((sum(sizes.values()) for sizes in plan.block_bytes.values()), default=0) // 4
        self._host.backlog_limit = self.stepper.batch_bytes = largest
        for device, prefetcher in self._prefetchers.items():
            blocks = [block for block in self._blocks.values() if block.device is device]
            prefetcher.follow(blocks, plan.lookahead)
            if device.streams is not None:
                weights = [sum(_staged(group.weights.link_bytes) for group in block.fetched) for block in blocks]
                grads = [sum(_staged(group.gradients.batch_bytes) for group in block.fetched) for block in blocks]
                device.streams.buffer_limit = 2 * largest
                # At the leanest pace, the room for a second block's gradients goes to those that autograd is making.
                device.reserve(
                    ("weights",) if plan.lookahead else ("weights", "gradients"),
                    weights=working.largest_run(weights, 1 + plan.lookahead),
                    gradients=working.largest_run(grads, 2 if plan.lookahead else 1),
                )

    def _reserve_for_update(self, plan: Plan, inputs: Inputs) -> None:
        slots = self.placement.slots
        costs = {slots[each]: inputs.costs[key] for key, each in inputs.layout.tensors.items() if each in slots}
        self.stepper.shares.follow(costs, working.Pace(plan.lookahead, plan.chunk))

    def buffer_bytes(self, place: Place) -> int:
        """Count the buffers that stay on an accelerator from step to step."""
        return self.devices[place].staging_bytes + self._pipeline.device_bytes(self.devices[place])

    def working_bytes(self, place: Place) -> int:
        """Count the memory that moving the state has taken in a place."""
        device = self.devices.get(place)
        # Autograd's own gradients: on a device one at a time, and on the CPU those of a group until they are gathered.
        groups = [group for block in self._blocks.values() for group in block.fetched if group.device is device]
        gradients = max((group.gradients.largest_bytes for group in groups), default=0)
        if place != "cpu":
            return self.buffer_bytes(place) + gradients
        return self._host.buffers.nbytes + self.peak_mapped_bytes + gradients + self.stepper.shares.temporaries

    @property
    def peak_mapped_bytes(self) -> int:
        return sum(prefetcher.peak_mapped_bytes for prefetcher in self._prefetchers.values())

    def forget_peaks(self) -> None:
        self.activations.kept.peak.clear()
        for prefetcher in self._prefetchers.values():
            prefetcher.peak_mapped_bytes = 0

    def evict(self, nbytes: int) -> int:
        """In mid-step: send about `nbytes` of state from RAM to the disk, and return how much had yet to be made.

        No tensor changes its address, so nobody can tell.
        """
        self.finish_writes()
        unmade = 0
        with plain_torch():
            for kind in ("state", "grad", "weight"):
                for group in self.groups:
                    if nbytes > 0 and getattr(group.homes, kind) == "cpu":
                        freed, planned = group.evict(kind)
                        nbytes, unmade = nbytes - max(freed, planned), unmade + max(0, planned - freed)
        return unmade

    def release_buffers(self) -> None:
        """Free all that the devices hold but whole tensors. Until the next plan, transfers use torch's allocator."""
        self.quiesce()
        with plain_torch():
            for group in self.groups:
                group.release_copies()
            for device in self.devices.values():
                device.reserve(weights=0, gradients=0)
            self._pipeline.reserve({})

    def finish_writes(self) -> None:
        self._pipeline.finish_all()
        with plain_torch():
            for group in self.groups:
                group.gradients.wait()

    def quiesce(self) -> None:
        """Finish all that is on its way."""
        self._router.end_loan()
        self.finish_writes()
        for group in self.groups:
            group.weights.wait_for_upload()
        for prefetcher in self._prefetchers.values():
            prefetcher.clear()

    def _before_block(self, block: Block, whole: bool, inputs: Iterable[Any]) -> None:
        if whole and self.on_block is not None:
            self.on_block(block, inputs)
        self._pipeline.make_progress()
        self._relieve()

    def _give_up_guards(self) -> None:
        self._pipeline.finish_all()
        for group in self.groups:
            group.before_any_use(Access.WRITE)
        self.placement.stop_guarding()

    @contextmanager
    def batch(self, training: bool, continues: bool) -> Iterator[None]:
        if not training:
            self._pipeline.finish_all()
        for file in self._borrowed:
            file.require_unchanged()
        self._host.collect()
        if not continues:
            self._begin_pass(training)
        with ExitStack() as stack:
            # torch's fused attention layers give other values for padding, and decline tensors that are guarded.
            for group in () if training or "cpu" not in self.devices else self._attention_groups():
                stack.enter_context(group.unguarded(Access.READ))
            stack.enter_context(self._running())
            yield

    def _begin_pass(self, training: bool) -> None:
        with plain_torch():
            if touched := [group for group in self.groups if group.sharing is Sharing.UNKNOWN]:
                for group in touched:
                    group.refresh()
                self.activations.follow(self._tensors)
            else:
                self.activations.refresh()
        for prefetcher in self._prefetchers.values():
            prefetcher.begin_pass(training)

    def _attention_groups(self) -> set[ParamGroup]:
        blocks = (
            each for each in self._blocks.values() if any(isinstance(x, nn.MultiheadAttention) for x in each.owners)
        )
        return {group for block in blocks for group in block.groups}

    @contextmanager
    def _running(self) -> Iterator[None]:
        was, self._router.in_batch = self._router.in_batch, True
        try:
            yield
        finally:
            self._router.in_batch = was
            self._router.aliased = self._router.aliased if was else {}
            self._router.end_loan()

    @contextmanager
    def backward(self) -> Iterator[None]:
        self._pipeline.finish_all()
        for group in self.groups:
            group.synchronize_kept()
        self._backwards[-1] += 1
        for device, prefetcher in self._prefetchers.items():
            device.is_last_backward = self._backwards[-1] >= self.backwards_per_step
            device.may_keep_part = prefetcher.lookahead > 0
        try:
            with self._running():
                yield
        finally:
            self.activations.recorder.residents.release(only_unused=True)
            with plain_torch():
                for group in self.groups if self._host.failure is None else ():
                    group.gradients.end_backward()
                for device in self.devices.values():
                    device.release_sources()

    def step(self, optimizer: Optimizer, spill: Spill) -> None:
        """Step an optimizer that is streamed."""
        self._router.end_loan()
        self.activations.recorder.residents.release(only_unused=False)
        if bool(getattr(optimizer, "found_inf", False)):  # A stock GradScaler leaves these to a fused optimizer.
            return
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            params = [param for group in optimizer.param_groups for param in group["params"]]
            self.gradient_math.scale(list(dict.fromkeys(params)), 1 / float(scale))
        seen = [block for prefetcher in self._prefetchers.values() for block in prefetcher.first_seen]
        order = dict.fromkeys(group for block in (*seen, *self._blocks.values()) for group in block.groups)
        self.stepper.step(optimizer, self.placement.slots, list(order), spill)
        for group in order:
            group.synchronize_kept()
        for device in self.devices.values():
            device.wants_norms = self.gradient_math.norms_were_asked
        self.gradient_math.norms_were_asked = False

    @contextmanager
    def plain_tensors(self, access: Access) -> Iterator[None]:
        """Surround code that may do anything with the model's tensors, but keeps no address."""
        self._pipeline.finish_all()
        with ExitStack() as stack:
            for group in self.groups:
                stack.enter_context(group.unguarded(access))
            yield

    @contextmanager
    def plain_step(self) -> Iterator[None]:
        """Surround an unknown optimizer's step, over the real tensors."""
        self.activations.recorder.residents.release(only_unused=False)
        self.quiesce()
        for group in self.groups:
            group.gradients.reveal()
        self._router.prefers_host = True
        try:
            with self.plain_tensors(Access.WRITE):
                yield
        finally:
            self._router.prefers_host = False

    def disconnect(self) -> None:
        switch_function_mode(self._cross_device, False)
        self._hooks.intercept([])
        self.is_active = False

    def leave_to_parent(self) -> None:
        """In a forked child, the model is an ordinary one on the CPU."""
        self.disconnect()
        self.activations.recorder.residents.release(only_unused=True)
        self.placement.stop_guarding()
        for group in self.groups:
            group.gradients.is_forked = True

    def close(self) -> None:
        """Leave an ordinary model behind. What is left of a run is kept for its figures, and must not keep it alive."""
        self.disconnect()
        with plain_torch(), ExitStack() as stack:
            stack.callback(self._forget)
            stack.callback(self.placement.close)
            stack.callback(self.activations.close)
            try:
                self.quiesce()
            finally:
                self._host.drain()
                self._pipeline.abandon()

    def _forget(self) -> None:
        for device, prefetcher in self._prefetchers.items():
            prefetcher.forget()
            device.close()
        self._blocks, self._router.blocks, self.gradient_math.slots, self._tensors = {}, {}, {}, []
        self._borrowed, self._router.aliased = set(), {}


def _staged(nbytes: int) -> int:
    return system.round_up(nbytes, staging.ALIGNMENT)
