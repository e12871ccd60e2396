"""A disk that is full, fails, or lacks a feature."""

import ctypes
import errno
import itertools
import os
import resource
import shutil
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint

from lightning_offload.storage import system
from tests import parity
from tests.faults import children, workload

CAUSES = {"error": "Input/output error", "full": "No space left", "short": "only 100 of", "nothing": "only 0 of"}


def _break(call, fault, first):
    """Make one call of `os.preadv` or `os.pwritev` go wrong, and return the count of calls."""
    real, calls = getattr(os, call), itertools.count()

    def faulty(*args):
        if next(calls) != first:
            return real(*args)
        if fault in ("error", "full"):
            number = errno.EIO if fault == "error" else errno.ENOSPC
            raise OSError(number, os.strerror(number))
        return 100 if fault == "short" else 0

    setattr(os, call, faulty)
    return calls


def _fail_at(where, call, fault, share):
    calls = _break(call, fault, None)
    workload.offloaded(where).fit(workload.Large())
    _break(call, fault, int(share * (next(calls) - 1)))
    trainer = workload.offloaded(where, callbacks=[OnExceptionCheckpoint(".", "rescue")], enable_checkpointing=True)
    trainer.checkpoint_callback.save_top_k = 0
    with pytest.raises(OSError, match=f"{workload.FOLDER}.*{CAUSES[fault]}"):
        trainer.fit(workload.Large())
    workload.assert_losses_right(trainer)
    workload.assert_nothing_left()
    if Path("rescue.ckpt").exists() and trainer.global_step:
        workload.assert_whole_checkpoint("rescue.ckpt")


@pytest.mark.parametrize("share", [0, 0.1, 0.35, 0.6, 1])
@pytest.mark.parametrize("call", ["preadv", "pwritev"])
def test_a_failed_transfer_at_any_point_ends_the_run(call, share):
    children.run(_fail_at, "disk", call, "error", share)


@pytest.mark.parametrize(
    ("where", "call", "fault"),
    [
        ("disk", "pwritev", "full"),
        ("disk", "preadv", "short"),
        ("disk-callback", "pwritev", "short"),
        ("device_disk", "preadv", "nothing"),
        ("device_disk", "pwritev", "nothing"),
    ],
)
def test_the_error_names_the_folder_and_the_cause(where, call, fault):
    children.run(_fail_at, where, call, fault, 0.5)


def _save_after_failure():
    _break("pwritev", "error", 60)
    trainer = workload.offloaded()
    with pytest.raises(OSError, match=workload.FOLDER):
        trainer.fit(workload.Large())
    try:
        trainer.save_checkpoint("after.ckpt")
    except OSError:
        assert not Path("after.ckpt").exists()
    else:
        workload.assert_whole_checkpoint("after.ckpt")


def test_a_torn_model_is_not_saved_after_the_run():
    children.run(_save_after_failure)


def _fail_fetch():
    def fail():
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    system.populate = workload.on_call(12, fail, system.populate)
    trainer = workload.offloaded()
    with pytest.raises(OSError, match=f"{workload.FOLDER}.*Input/output error"):
        trainer.fit(workload.Large())
    workload.assert_losses_right(trainer)
    workload.assert_nothing_left()


def test_a_failed_read_through_the_mapping():
    children.run(_fail_fetch)


def test_a_transfer_that_stops_on_a_page_is_continued(monkeypatch):
    for call in ("preadv", "pwritev"):
        real = getattr(os, call)
        monkeypatch.setattr(os, call, lambda fd, parts, at, real=real: real(fd, [parts[0][: 1 << 18]], at))
    workload.assert_trains(workload.offloaded())


def _fill(folder):
    with suppress(OSError), open(folder / "filler", "ab", buffering=0) as file:
        while file.write(bytes(1 << 16)):
            pass


def _fill_in_mid_run(folder, step):
    def fill(trainer, *args):
        if trainer.global_step == step:
            _fill(folder)

    trainer = workload.offloaded(
        options={"offload_folder": folder}, callbacks=[LambdaCallback(on_train_batch_start=fill)]
    )
    if step:
        workload.assert_trains(trainer)  # By now the run has claimed all its space.
        assert shutil.disk_usage(folder).free < 60 << 20
        return
    with pytest.raises(OSError, match=f"{folder}.*(free|No space left)"):
        trainer.fit(workload.Large())
    workload.assert_nothing_left()


@pytest.mark.parametrize("step", [0, 2])
def test_another_program_fills_the_disk(small_disk, step):
    children.run(_fill_in_mid_run, small_disk(64), step)


def _save_without_room(folder, cause):
    trainer, path = workload.offloaded(), folder / "model.ckpt"
    trainer.fit(workload.Large())
    trainer.save_checkpoint(path)
    before = set(os.listdir(folder))
    if cause == "File too large":
        resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, 3 << 20))
    with pytest.raises(OSError, match=f"earlier one is unchanged: {cause}.*model.ckpt"):
        trainer.save_checkpoint(path)
    assert workload.assert_whole_checkpoint(path) == workload.STEPS
    assert set(os.listdir(folder)) == before


def test_a_checkpoint_that_fills_the_disk_leaves_the_earlier_one(small_disk):
    children.run(_save_without_room, small_disk(24), "No space left")


def test_a_checkpoint_over_the_file_size_limit_leaves_the_earlier_one(tmp_path):
    children.run(_save_without_room, tmp_path, "File too large")


def _train_under_file_size_limit():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 30))
    workload.assert_trains(workload.offloaded())


def test_a_file_size_limit_far_above_the_model_is_no_obstacle():
    children.run(_train_under_file_size_limit)


def _train_without(feature, where):
    real_open, real_advise, refused = os.open, system._advise, []
    flag = {"direct_io": os.O_DIRECT, "unnamed_files": os.O_TMPFILE}.get(feature)
    advice = {"huge_pages": system._HUGEPAGE, "populate": system._POPULATE_READ}.get(feature)

    def open_(path, flags, *args, **kwargs):
        if flag and flags & flag == flag:
            refused.append(path)
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return real_open(path, flags, *args, **kwargs)

    def advise(address, nbytes, kind):
        if kind == advice:
            refused.append(address)
            return errno.EINVAL
        return real_advise(address, nbytes, kind)

    if feature == "huge_pages":
        set_thp_disable = 41
        ctypes.CDLL(None).prctl(set_thp_disable, 1, 0, 0, 0)
    with mock.patch.object(os, "open", open_), mock.patch.object(system, "_advise", advise):
        trainer = workload.offloaded(where)
        workload.assert_trains(trainer)
        trainer.save_checkpoint("saved/model.ckpt")
    # An accelerator gets its weights by direct reads.
    assert refused or (feature, where) == ("populate", "device_disk")
    assert parity.engine_of(trainer).meter.disk_written
    assert os.listdir("saved") == ["model.ckpt"]
    assert workload.assert_whole_checkpoint("saved/model.ckpt") == workload.STEPS
    workload.assert_nothing_left()


@pytest.mark.parametrize("feature", ["direct_io", "huge_pages", "populate", "unnamed_files"])
@pytest.mark.parametrize("where", ["disk", "device_disk"])
def test_a_system_that_lacks_a_feature(feature, where):
    children.run(_train_without, feature, where)
