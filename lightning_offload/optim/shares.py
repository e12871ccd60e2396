"""Choose where each group's update runs: on the host, or on its accelerator."""

from collections import Counter
from collections.abc import Mapping, Sequence

from lightning_offload.optim.pieces import Part, Update, piece_length
from lightning_offload.optim.pipeline import Pipeline
from lightning_offload.optim.twin import makes_state
from lightning_offload.planning import working
from lightning_offload.planning.costs import Cost
from lightning_offload.planning.timing import device_share
from lightning_offload.runtime.device import Device
from lightning_offload.runtime.optimizer_state import is_counter, sources_of
from lightning_offload.runtime.param_group import Slot
from lightning_offload.storage.host import Host


class Shares:
    """It goes by the plan and by nominal speeds, and never by a clock. The host's kernels and the device's round
    differently, so a run could otherwise not be repeated, and replicas would drift apart.
    """

    def __init__(self, host: Host, pipeline: Pipeline) -> None:
        self._host, self._pipeline = host, pipeline
        # Of the tensors that can't be cut, by their ids: those that go to a device, and those that fit nowhere.
        self._for_device: set[int] = set()
        self._too_large: set[int] = set()
        self.temporaries = 0  # What the plan has set aside on the host for such a tensor, beyond buffers.

    def follow(self, costs: Mapping[Slot, Cost], pace: working.Pace) -> None:
        """Size the update's buffers, as `planning.working` has counted them."""
        devices = {slot.group.device for slot in costs if slot.group.device.streams is not None}
        whole = {slot: cost for slot, cost in costs.items() if cost.whole}
        sent = {slot for slot in whole if slot.group.device in devices and working.whole_on_device(whole[slot], pace)}
        kept = {slot for slot in whole.keys() - sent if working.whole_on_host(whole[slot], pace)}
        self._for_device = {id(slot.param) for slot in sent}
        self._too_large = {id(slot.param) for slot in whole.keys() - sent - kept}
        self.temporaries = max((whole[slot].whole - whole[slot].total for slot in kept), default=0)
        self._pipeline.buffer_limit = working.step(2, pace) + max((whole[x].total for x in sent | kept), default=0)
        self._pipeline.reserve(
            {
                device: working.update_on_device((costs[slot] for slot in costs if slot.group.device is device), pace)
                for device in devices
            }
        )

    def has_room(self, slot: Slot) -> bool:
        """Tell whether the plan has room to stream a tensor."""
        return id(slot.param) not in self._too_large

    def assign(self, updates: Sequence[Update]) -> None:
        """Give the devices their shares, spread evenly over the order in which the next forward needs the groups."""
        owed: Counter[Device] = Counter()
        for update in updates:
            device, size = update.group.device, sum(part.slot.param.nbytes for part in update.parts)
            if device.streams is None:
                continue
            if update.traits.needs_device(update.optimizer) or update.traits.block:  # The latter quantize their state.
                update.on_device = True
            elif not update.traits.elementwise:  # These make many passes, or multiply matrices.
                update.on_device = all(id(part.slot.param) in self._for_device for part in update.parts)
            elif self._can_share(update, size):
                owed[device] += int(size * self._share(device, update.parts[0]))
                update.on_device = 2 * owed[device] > size and self._pin(update)
                owed[device] -= size * update.on_device
            if update.on_device:
                self._pin(update)  # Where that fails, the copies hold up no thread but their own.
                self._host.meter.shortcuts["device_update"] += 1

    def _share(self, device: Device, part: Part) -> float:
        moments = sum(not is_counter(each) for each in sources_of(part.state.values()))
        return device_share(device.machine, moments, bool(part.options.get("fused")))

    def _can_share(self, update: Update, size: int) -> bool:
        """Where the disk is the bound, the device gains nothing."""
        return (
            self._pipeline.device_bytes(update.group.device) > 0
            and size >= piece_length(update, self._host) * update.group.dtype.itemsize
            and not any(part.is_first and makes_state(update.optimizer, part.options) for part in update.parts)
            and update.is_in_ram
        )

    def _pin(self, update: Update) -> bool:
        in_ram = [extent.region for extent in update.extents if extent.region.home == "cpu"]
        return all(map(self._host.pinner.pin, in_ram))
