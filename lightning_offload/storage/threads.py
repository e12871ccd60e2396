"""The thread that does the host's arithmetic while another launches an accelerator's kernels."""

from concurrent.futures import ThreadPoolExecutor

import torch

from lightning_offload.planning.machine import cores


def arithmetic_thread(device: torch.device, local_ranks: int) -> ThreadPoolExecutor:
    """Return a thread whose operators use this rank's share of the cores.

    It can't go by torch's own count: torchrun sets that to 1, and so does a DataLoader that pins memory for every
    thread that starts after it.
    """
    return ThreadPoolExecutor(1, "offload-host", _prepare, (device, max(1, cores() // local_ranks)))


def _prepare(device: torch.device, count: int) -> None:
    """Run on the new thread, before its first job."""
    torch.accelerator.set_device_index(device)  # An optimizer asks for the current stream, which would wake device 0.
    default = torch.get_num_threads()
    torch.set_num_threads(count)
    # That has also changed the count with which the user's threads will start, so another thread changes it back.
    with ThreadPoolExecutor(1) as other:
        other.submit(torch.set_num_threads, default).result()
