"""A module whose weights are fetched together, as the running engine knows it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn

from lightning_offload.compat.torch import buffers_of, parameters_of
from lightning_offload.runtime import guards, quantized
from lightning_offload.runtime.device import Device
from lightning_offload.runtime.param_group import ParamGroup, Slot
from lightning_offload.runtime.weights import MappedPages


@dataclass(eq=False)
class Block:
    """It lasts from plan to plan, since what is learned about a block is filed under it."""

    name: str
    module: nn.Module
    device: Device
    owners: list[nn.Module] = field(default_factory=list)  # The modules that have its tensors.
    encloses: bool = False  # Whether other blocks run inside it.
    groups: list[ParamGroup] = field(default_factory=list)
    tables: list[ParamGroup] = field(default_factory=list)  # Those among them that are looked up on the host.
    has_loose: bool = False  # Whether any offloaded tensor is in no group, such as a buffer.
    quantized_layers: list[nn.Module] = field(default_factory=list)  # Those among the owners, unless compiled.
    is_compiled: bool = False  # In whole or in part.

    def __post_init__(self) -> None:
        self.loose_pages = MappedPages(self.device.host)

    @property
    def is_offloaded(self) -> bool:
        return bool(self.groups) or self.has_loose

    @property
    def fetched(self) -> list[ParamGroup]:
        return [group for group in self.groups if group not in self.tables] if self.tables else self.groups

    def loose(self) -> Iterator[Tensor]:
        """Yield the tensors that are in no group. They are looked up each time, since the user may replace them."""
        for owner in self.owners:
            for tensor in (*parameters_of(owner).values(), *buffers_of(owner).values()):
                for part in () if tensor is None else quantized.parts_or_whole(tensor):
                    if not isinstance(guards.owner_of(part), Slot):
                        yield part
