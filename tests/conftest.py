import ast
import gc
import logging
import os
import re
import threading
import zlib
from collections import defaultdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from lightning.pytorch.utilities.rank_zero import rank_zero_only

from tests import parity, requirements, sim
from tests.sim import build

torch.set_num_threads(1)
os.environ.setdefault("OMP_NUM_THREADS", "1")
logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)

# The simulator has its own tests, which would register it in place of CUDA.
collect_ignore = ["sim"] if parity.ON_CUDA else []

HAS_DEVICES = pytest.StashKey[bool]()

# The quick tier is every test that none of these rules leaves out, with a sample of its cases. They go by what a test
# uses, so a new or moved file needs no entry. `pytest.mark.slow` leaves out any other.
QUICK_CASES = int(os.environ.get("OFFLOAD_TEST_CASES", "1"))
SLOW_FOLDERS = {"sim", "faults", "fuzz", "distributed", "interfaces"}
SLOW_IMPORTS = re.compile(r"^(import|from) .*\b(transformers|diffusers|peft|torchao|architectures|benchmarks)\b", re.M)
SLOW_CODE = re.compile(r"subprocess|multiprocessing|children\.|spawn|Tuner|(launch|python|compile)\(|importorskip")
ON_A_DEVICE = re.compile(r"\bsim\b|\bDEVICE|[\"']device(_disk|-callback)?[\"']|Placement\(True|accelerated=True")


def pytest_configure(config):
    config.stash[HAS_DEVICES] = parity.ON_CUDA or _install_simulator(config)


def _install_simulator(config):
    """Do it ahead of the first backward pass in the process. Without it, whatever would load it is skipped."""
    reason = "the quick tier leaves out the simulator"
    if not _only_quick(config):
        try:
            sim.install()
            return True
        except FileNotFoundError:
            if requirements.has("g++"):
                raise
            reason = "needs g++ to build the simulator"
    build.build = lambda: pytest.skip(reason, allow_module_level=True)
    return False


def _only_quick(config):
    return config.option.markexpr == "quick"


@cache
def _is_slow(path):
    if SLOW_FOLDERS & set(path.relative_to(Path(__file__).parent).parts):
        return True
    return path.match("test_*.py") and bool(SLOW_IMPORTS.search(path.read_text()))


def pytest_ignore_collect(collection_path, config):
    return True if _only_quick(config) and _is_slow(collection_path) else None  # Their imports alone take seconds.


@cache
def _functions(path):
    """Return the arguments and body of each function in a file. Its decorators may concern only some of its cases."""
    nodes = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.FunctionDef))
    return {node.name: "\n".join(map(ast.unparse, [node.args, *node.body])) for node in nodes}


@cache
def _code(path, name):
    """Return the source of a test, with that of the helpers and fixtures in its file that it comes to use."""
    functions, used = _functions(path), [name]
    for each in used:
        used += {*re.findall(r"(?<![.\w])\w+", functions.get(each, ""))} & functions.keys() - {*used}
    return "\n".join(functions.get(each, "") for each in used)


def _is_quick(item):
    if _is_slow(item.path) or any(item.get_closest_marker(name) for name in ("slow", "needs", "network")):
        return False
    code = _code(item.path, item.originalname)
    arguments = [each for each in getattr(getattr(item, "callspec", None), "params", {}).values() if type(each) is str]
    return not SLOW_CODE.search(code) and not ON_A_DEVICE.search(f"{code} {arguments}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = defaultdict(list)
    for item in filter(_is_quick, items):
        cases[item.path, item.originalname].append(item)
    for each in cases.values():
        # By a hash, since the first cases of a product of parameters all share one of them.
        for item in sorted(each, key=lambda item: zlib.crc32(item.name.encode()))[:QUICK_CASES]:
            item.add_marker("quick")


def pytest_collection_finish():
    """Spare each later collection of garbage the walk over all that was imported, which takes most of a second."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    names = [name for marker in item.iter_markers("needs") for name in marker.args]
    requirements.require(*names, *(["a network"] if item.get_closest_marker("network") else []))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except Exception as error:
        if not item.config.stash[HAS_DEVICES] and "device string: sim" in str(error):
            build.build()  # It skips, with the reason.
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return requirements.judge((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return requirements.judge((yield))


@pytest.fixture(autouse=True)
def tidy(tmp_path, monkeypatch, pytestconfig):
    """Run each test in a folder of its own, and fail it if it leaves a thread or a mode behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rank_zero_only, "rank", 0)  # A strategy sets it for good, and other ranks neither warn nor log.
    if pytestconfig.stash[HAS_DEVICES]:
        parity.reset_devices()
    yield
    assert not [thread.name for thread in threading.enumerate() if thread.name.startswith("offload")]
    assert not torch.overrides._get_current_function_mode_stack()
    assert not torch.utils._python_dispatch._get_current_dispatch_mode_stack()


@pytest.fixture(autouse=True)
def offline(request, monkeypatch):
    """Some packages ask the Hugging Face Hub for kernels as they are imported."""
    if not request.node.get_closest_marker("network"):
        if find_spec("huggingface_hub"):  # First, since its import reads the variable for good.
            monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(params=["disk", "device", "disk-callback", "device-callback"])
def placement(request):
    """State on disk under the CPU, or on the host of an accelerator; through the strategy or the callback."""
    return parity.Placement.named(request.param)
