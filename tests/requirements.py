"""What some tests need of the machine. Without it they are skipped, and under CI=true they fail."""

import os
import re
import shutil
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

IN_CI = os.environ.get("CI", "").lower() in ("true", "1")
# How a missing compiler shows, in this process or in a child: in our build, and in torch.compile.
NO_COMPILER = re.compile(r"No such file or directory: 'g\+\+'|No working C\+\+ compiler")
# Recent releases of torch no longer have these.
NO_TORCHSCRIPT = re.compile(r"AttributeError: module 'torch.jit' has no attribute '(trace|script)'")


def _reaches_the_hub():
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url("openai-community/gpt2", "config.json"), timeout=20)
    except Exception:  # Each HTTP client has errors of its own.
        return False
    return True


CHECKS = {
    "g++": lambda: shutil.which("g++"),
    "libaio-dev": Path("/usr/include/libaio.h").exists,
    "numactl": lambda: shutil.which("numactl"),
    "iproute2": lambda: shutil.which("ip"),
    "deepspeed": lambda: find_spec("deepspeed"),
    "a network": _reaches_the_hub,
}


@cache
def has(name):
    return bool(CHECKS[name]())


def require(*names):
    if missing := [name for name in names if not has(name)]:
        pytest.skip(f"needs {' and '.join(missing)}")


def judge(report):
    """Turn a failure for want of a compiler or TorchScript into a skip, and under CI a missing tool into a failure."""
    if report.failed and not IN_CI and not has("g++") and NO_COMPILER.search(report.longreprtext + report.capstderr):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, "Skipped: needs g++")
    elif report.failed and NO_TORCHSCRIPT.search(report.longreprtext):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, "Skipped: this torch has no TorchScript")
    elif report.skipped and IN_CI and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if any(name in reason and not has(name) for name in CHECKS):
            report.outcome, report.longrepr = "failed", f"This {reason}, and under CI=true that is no reason to skip."
    return report
