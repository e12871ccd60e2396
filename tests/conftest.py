import logging
import os
import threading

import pytest
import torch

from tests import parity, sim

torch.set_num_threads(1)
os.environ.setdefault("OMP_NUM_THREADS", "1")
logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)

# The simulator has its own tests, which would register it in place of CUDA.
collect_ignore = ["sim"] if parity.ON_CUDA else []
if not parity.ON_CUDA:
    sim.install()


@pytest.fixture(autouse=True)
def tidy(tmp_path, monkeypatch):
    """Run each test in a folder of its own, and fail it if it leaves a thread or a mode behind."""
    monkeypatch.chdir(tmp_path)
    parity.reset_devices()
    yield
    assert not [thread.name for thread in threading.enumerate() if thread.name.startswith("offload")]
    assert not torch.overrides._get_current_function_mode_stack()
    assert not torch.utils._python_dispatch._get_current_dispatch_mode_stack()


@pytest.fixture(params=["disk", "device", "disk-callback", "device-callback"])
def placement(request):
    """State on disk under the CPU, or on the host of an accelerator; through the strategy or the callback."""
    return parity.Placement.named(request.param)
