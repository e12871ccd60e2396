"""Keep what one rank does to a group from the others that map its extents: see Note [Shared regions]."""

from typing import TYPE_CHECKING

from lightning_offload.compat.torch import plain_torch
from lightning_offload.runtime.access import Access

if TYPE_CHECKING:
    from lightning_offload.runtime.param_group import ParamGroup


class SharedExtents:
    """Those of one group's weights and optimizer state. Until any is shared, it does nothing."""

    def __init__(self, group: "ParamGroup") -> None:
        self._group = group
        # Whether any extent is or was shared, maybe by an earlier run.
        self.may_exist = any(extent.is_shared for extent in group.extents())

    def touch(self, access: Access) -> None:
        """A written page of a shared extent takes RAM, and no other thread can evict one that may be written. So code
        that goes through all the groups has each one tidied as it comes to the next."""
        if not self.may_exist or (access is Access.READ and self._group.router.in_batch):
            return
        if access is not Access.READ:
            self.doubt()
        host = self._group.device.host
        earlier, host.last_touched = host.last_touched, self._tidy
        if earlier is not None and earlier != self._tidy:
            earlier()

    def doubt(self) -> None:
        """Expect writes that no guard hears of."""
        for extent in self._group.extents() if self.may_exist else ():
            extent.region.doubt()

    def look_for_written_weights(self) -> None:
        """If there are any, uploads no longer come from the range that the ranks share."""
        if self.may_exist and self._group.device.streams and (extent := self._group.weights.extent):
            extent.region.is_written()

    def unshare_written(self) -> None:
        """Give pages of their own to the extents that this rank has written to."""
        group = self._group
        for extent in group.extents() if self.may_exist and group.pending_update is None else ():
            if extent.region.is_written():
                self.unshare_weights() if extent is group.weights.extent else extent.unshare()

    def unshare_weights(self) -> None:
        group = self._group
        if (extent := group.weights.extent) is not None and extent.is_shared:
            group.finish_update()
            with group.device.lock, plain_torch():
                group.weights.drop()
                extent.unshare()

    def _tidy(self) -> None:
        group = self._group
        with plain_torch():
            self.unshare_written()
            for extent in () if group.router.in_batch else group.extents():
                group.device.host.evict(extent.flat)
