"""Look an offloaded embedding up on the host, so that only the rows which a batch uses cross the link."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_offload.compat import torch as compat
from lightning_offload.runtime import stand_ins
from lightning_offload.runtime.access import Access
from lightning_offload.runtime.param_group import Slot


def is_lookup(func: Any, args: Any, kwargs: Any, slot: Slot) -> bool:
    """Tell whether a call only reads rows of a weight, and gives it a dense gradient."""
    if func is not F.embedding or len(args) != 2 or args[1] is not slot.param or compat.is_traced():
        return False
    with compat.internal():
        plain = type(args[0]) is Tensor and not args[0].is_nested and args[0].dtype in (torch.int64, torch.int32)
        plain = plain and slot.is_regular and slot.param.dim() == 2 and slot.param.is_contiguous()
        return plain and args[0].numel() > 0 and kwargs.get("max_norm") is None and not kwargs.get("sparse")


def look_up(indices: Tensor, slot: Slot, padding_idx: int | None = None, **options: Any) -> Tensor:
    """Run the same operator on a table of the rows that occur, so that its sums are those of the whole table."""
    device, param = slot.group.device, slot.param
    slot.before(param, Access.READ)
    with compat.plain_torch():
        rows, positions = torch.unique(indices.cpu(), return_inverse=True)
        buffer = device.host.buffers.take(len(rows) * param.shape[1], param.dtype).view(len(rows), -1)
        table = torch.index_select(param, 0, rows, out=buffer).to(device.device)
        device.host.evict(param)
        positions, trains = positions.to(device.device), param.requires_grad
        padding = [] if padding_idx is None else (rows == padding_idx % len(param)).nonzero().flatten().tolist()
    device.host.meter.to_device += table.nbytes
    device.host.meter.shortcuts["host_lookup"] += 1
    if trains and torch.is_grad_enabled():
        table = stand_ins.link(slot, table, rows.long())
    return F.embedding(positions, table, *padding, **options)
