"""Bad budgets, maps and folders get a clear error through the Trainer, before the first batch."""

import ctypes
import os
import re
import tempfile
from pathlib import Path

import pytest

from lightning_offload.planning.sizes import BudgetError, parse_size
from tests import parity
from tests.faults import children, workload


@pytest.fixture(params=["disk", "disk-callback"])
def where(request):
    return request.param


def _refused(where, kind, words, **options):
    module = workload.Large()
    module.on_train_start = lambda: pytest.fail("training started")
    with pytest.raises(kind, match=words) as caught:
        workload.offloaded(where, options).fit(module)
    assert workload.assert_whole(module.state_dict(), {}) == 0
    workload.assert_nothing_left()
    return caught.value


@pytest.mark.parametrize("size", ["lots", "10 gigs of it", "-1GiB", "1,5GB", "", 8, None, float("nan")])
def test_malformed_size(where, size):
    _refused(where, ValueError, r"max_memory\['cpu'\]: .*(Write|Add)", max_memory={"cpu": size})


def test_budget_as_people_type_it(where):
    trainer = workload.offloaded(where, {"max_memory": {"CPU": " 100 gb"}})
    workload.assert_trains(trainer)
    assert parity.engine_of(trainer).budgets["cpu"] == 100 * 10**9


def test_map_that_names_no_module(where):
    _refused(where, ValueError, r"names 'nett.0'.*net.0", device_map={"nett.0": "disk", "": "cpu"})


def test_budget_for_a_device_that_the_run_lacks():
    _refused("device", ValueError, r"devices \[7\]", max_memory={7: "1GiB"})


def _train_on_the_smallest(where, place, **options):
    error = _refused(where, BudgetError, "too small", max_memory={place: "1MiB"}, **options)
    smallest = re.search(r"smallest budget that works is ([\d.]+ ?\w+)", str(error))[1]
    trainer = workload.offloaded(where, {"max_memory": {place: smallest}, **options})
    workload.assert_trains(trainer)
    return trainer, parse_size(smallest)


def _smallest_ram(where):
    workload.history()
    trainer, budget = _train_on_the_smallest(where, "cpu", device_map="auto")
    assert parity.engine_of(trainer).peaks()["cpu"] <= budget


def test_the_ram_budget_that_the_error_names_works(where):
    children.run(_smallest_ram, where)


def test_the_device_budget_that_the_error_names_works():
    _, budget = _train_on_the_smallest("device", 0, device_map="auto")
    assert parity.device_peak(0) <= budget


def test_the_disk_budget_that_the_error_names_works(where):
    _train_on_the_smallest(where, "disk")


@pytest.mark.parametrize("folder", ["file", "file/below"])
def test_folder_that_is_a_file(where, folder):
    Path("file").touch()
    _refused(where, OSError, f"{folder}'.*(exists|Not a directory).*offload_folder=", offload_folder=folder)


def _without_permission():
    workload.history()
    os.mkdir("locked", 0o555)
    if not os.geteuid():
        # Root may write anywhere until it gives up its capabilities.
        version_3 = 0x20080522
        assert not ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(version_3, 0), (ctypes.c_uint32 * 6)())
    _refused("disk", OSError, "locked.*Permission denied.*offload_folder=", offload_folder="locked")


def test_folder_without_permission():
    children.run(_without_permission)


def test_read_only_folder(where, small_disk):
    _refused(where, OSError, "small.*Read-only.*offload_folder=", offload_folder=small_disk(8, "loop,ro"))


# The state is 20 MiB, and takes 40 MiB on disk because large tensors are aligned to huge pages.
@pytest.mark.parametrize("mebibytes", [8, 32])
def test_folder_too_small(small_disk, mebibytes):
    _refused("disk", OSError, r"small.*has .* free, and the run needs", offload_folder=small_disk(mebibytes))


@pytest.mark.skipif(not os.path.ismount("/dev/shm"), reason="needs a tmpfs")
def test_folder_in_ram(where):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        os.symlink(folder, "link")
        for path in (folder, "link/below"):
            _refused(where, OSError, "tmpfs, which keeps files in RAM.*offload_folder=", offload_folder=path)


def test_folder_that_is_a_url(where):
    _refused(where, ValueError, "offload_folder.*memory://bucket", offload_folder="memory://bucket/offload")


def test_no_folder_is_made_when_all_fits(where):
    workload.assert_trains(workload.offloaded(where, {"device_map": "auto"}))
    assert not Path(workload.FOLDER).exists()
