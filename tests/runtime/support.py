"""Parameter groups without an engine around them."""

from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch

from lightning_offload.compat.torch import plain_torch
from lightning_offload.planning.result import Homes
from lightning_offload.runtime.device import Device
from lightning_offload.runtime.param_group import ParamGroup
from lightning_offload.storage.host import Host
from lightning_offload.storage.system import PAGE
from tests.parity import DEVICE

PIECE = PAGE  # Elements.
# Every call runs on the tensors themselves.
ROUTER = SimpleNamespace(
    redirect=lambda *args: NotImplemented,
    lend=lambda slot: False,
    withdraw=lambda slot: None,
    is_running=lambda group: False,
)


class Bench:
    def __init__(self, accelerated):
        accelerator = torch.device(DEVICE, 0) if accelerated else None
        self.host = Host(Path("offload"), accelerator)
        self.host.chunk = 4 * PIECE
        self.device = Device(accelerator or torch.device("cpu"), self.host, lambda nbytes: True)
        self.groups = []

    def group(self, params, home):
        homes = Homes(home, home, home)
        with plain_torch():
            self.groups.append(group := ParamGroup(params, homes, self.device, ROUTER))
            group.place(homes, trains=True, compact=False, leave_aliases=False)
            group.set_guards(True)
        return group


@contextmanager
def bench(accelerated=False):
    made = Bench(accelerated)
    try:
        yield made
    finally:
        made.host.drain()
        with plain_torch():
            for group in made.groups:
                group.close()
            made.device.close()
        made.host.close()
