"""The private names of Python and DeepSpeed are still there."""

import re
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from lightning_offload.compat import deepspeed, python


def test_handlers_are_those_of_the_signal_module():
    former = signal.getsignal(signal.SIGTERM)
    try:
        python.set_handler(signal.SIGTERM, print)
        assert signal.getsignal(signal.SIGTERM) is python.get_handler(signal.SIGTERM) is print
    finally:
        signal.signal(signal.SIGTERM, former)


def test_a_thread_pool_still_takes_work_before_threads_end():
    # By its path, since importing the package would import torch.
    script = f"""
import runpy
from concurrent.futures import ThreadPoolExecutor
pool = ThreadPoolExecutor(1)
runpy.run_path({python.__file__!r})["before_threads_end"](lambda: pool.submit(print, "ran").result())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "ran\n"


@pytest.mark.needs("deepspeed")
def test_deepspeed_defines_each_private_name():
    """In its source, since importing it patches torch. tests/integrations/deepspeed runs them."""
    names = set(re.findall(r"\.(_[a-z]\w+)", Path(deepspeed.__file__).read_text()))
    runtime = Path(find_spec("deepspeed").origin).parent / "runtime"
    source = "".join(path.read_text("utf-8") for path in runtime.rglob("*.py"))
    assert len(names) == 5
    assert [name for name in names if f"def {name}(" not in source and f"self.{name} =" not in source] == []
