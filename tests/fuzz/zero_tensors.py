"""Forward-mode derivatives ask a device for zeros without memory, which the simulator can't make. Give real ones."""

from functools import cache

import torch


@cache
def register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    library.impl("_efficientzerotensor", torch.zeros, "PrivateUse1")
    return library
