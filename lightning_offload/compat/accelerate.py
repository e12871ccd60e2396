"""Accelerate's private names."""

from typing import Any

from torch import nn


def hook_of(module: nn.Module) -> Any:
    """Return the hook that Accelerate has put around this module's own forward, if there is one."""
    return vars(module).get("_hf_hook")
