"""Run a function in a real process, forked from a server that has paid for the imports once."""

import logging
import multiprocessing
import os
import warnings
from contextlib import contextmanager

import torch

from tests import parity, sim

PATIENCE = 300  # Seconds after which a process counts as hung.

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["lightning_offload", "lightning.pytorch", "torch._dynamo", "pytest"])


def _main(function, args):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    if not parity.ON_CUDA:
        sim.install()
    function(*args)


@contextmanager
def started(function, *args):
    """Yield the running process. It shares the working directory, and doesn't outlive the block."""
    process = _CONTEXT.Process(target=_main, args=(function, args))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def exit_code(process):
    process.join(PATIENCE)
    assert process.exitcode is not None, "the process hangs"
    return process.exitcode


def run(function, *args):
    """Require that `function` returns and its process ends. A failed assertion shows in the captured stderr."""
    with started(function, *args) as process:
        assert exit_code(process) == 0


def send_output_to(path):
    with open(path, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
