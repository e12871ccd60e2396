"""Checkpoints that are damaged, unsafe, remote or written by the user's own plugin."""

import errno
import fractions
import os
import pickle
import resource
import stat
import threading
from pathlib import Path
from pickle import UnpicklingError
from unittest import mock

import fsspec
import psutil
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

from lightning_offload.integrations.common.checkpoint_io import StreamingCheckpointIO, streaming
from lightning_offload.storage import mapped, system
from tests.faults import children, workload

PLACES = ["disk", "disk-callback"]


def _save(path="model.ckpt", trainer=None):
    trainer = trainer or workload.offloaded(max_steps=2)
    trainer.fit(workload.Large())
    trainer.save_checkpoint(path)
    return trainer


@pytest.mark.parametrize("where", [*PLACES, "device_disk"])
def test_stock_lightning_resumes_ours_and_the_reverse(where):
    _save("ours.ckpt", workload.offloaded(where, max_steps=2))
    assert b"lightning_offload" not in Path("ours.ckpt").read_bytes()
    workload.assert_trains(workload.stock(), ckpt_path="ours.ckpt")
    _save("stock.ckpt", workload.stock(max_steps=2))
    before = Path("stock.ckpt").read_bytes()
    workload.assert_trains(workload.offloaded(where), ckpt_path="stock.ckpt")
    assert Path("stock.ckpt").read_bytes() == before


@pytest.mark.parametrize("where", PLACES)
def test_a_truncated_checkpoint_is_named(where):
    _save()
    os.truncate("model.ckpt", 5 << 20)
    with pytest.raises(ValueError, match=r"model.ckpt' is truncated.*earlier one"):
        workload.offloaded(where).fit(workload.Large(), ckpt_path="model.ckpt")


def test_any_truncation_is_noticed():
    torch.save({"weight": torch.ones(1 << 18)}, "whole.ckpt")
    whole = Path("whole.ckpt").read_bytes()

    @settings(derandomize=True, deadline=None, max_examples=40, database=None)
    @given(st.integers(0, len(whole) - 1))
    @example(len(whole) - 1)
    def check(length):
        Path("cut.ckpt").write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"truncated: it ends after {length} bytes"):
            StreamingCheckpointIO().load_checkpoint("cut.ckpt")

    check()


@pytest.mark.parametrize("where", PLACES)
def test_weights_only_is_kept(where):
    _save()
    torch.save(torch.load("model.ckpt") | {"extra": fractions.Fraction(1, 3)}, "objects.ckpt")
    for arguments in ({}, {"weights_only": True}):
        with pytest.raises(UnpicklingError):
            workload.offloaded(where).fit(workload.Large(), ckpt_path="objects.ckpt", **arguments)
    workload.assert_trains(workload.offloaded(where), ckpt_path="objects.ckpt", weights_only=False)


@pytest.mark.parametrize("where", PLACES)
def test_fsspec_url(where):
    url = f"memory://faults/{where}.ckpt"
    try:
        _save(url, workload.offloaded(where, max_steps=2))
        workload.assert_trains(workload.offloaded(where), ckpt_path=url)
    finally:
        fsspec.filesystem("memory").rm("/faults", recursive=True)
    workload.assert_nothing_left()


class Noting(TorchCheckpointIO):
    def __init__(self):
        self.calls = []

    def save_checkpoint(self, *args, **kwargs):
        self.calls.append("save")
        super().save_checkpoint(*args, **kwargs)

    def load_checkpoint(self, *args, **kwargs):
        self.calls.append("load")
        return super().load_checkpoint(*args, **kwargs)


@pytest.mark.parametrize("where", PLACES)
def test_the_users_own_plugin(where):
    plugin = Noting()
    _save(trainer=workload.offloaded(where, max_steps=2, plugins=[plugin]))
    workload.assert_trains(workload.offloaded(where, plugins=[plugin]), ckpt_path="model.ckpt")
    assert plugin.calls == ["save", "load"]


@pytest.mark.parametrize("plugins", [list, lambda: [AsyncCheckpointIO()]], ids=["streaming", "async"])
def test_each_step_is_saved_whole_while_updates_lag(plugins):
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    workload.assert_trains(workload.offloaded(callbacks=[saver], plugins=plugins(), enable_checkpointing=True))
    for step in range(1, workload.STEPS + 1):
        assert workload.assert_whole_checkpoint(f"saved/step={step}.ckpt") == step


def test_the_checkpoint_in_use_may_be_replaced_and_deleted():
    _save("last.ckpt")
    saver = ModelCheckpoint(".", "last", every_n_train_steps=1, enable_version_counter=False)
    trainer = workload.offloaded(callbacks=[saver], enable_checkpointing=True)
    module = workload.assert_trains(trainer, ckpt_path="last.ckpt")
    os.unlink("last.ckpt")
    assert workload.assert_whole(*workload.state(trainer, module)) == workload.STEPS


def test_ctrl_c_during_a_save_leaves_the_earlier_one():
    trainer = _save("saved/model.ckpt")

    def interrupt():
        raise KeyboardInterrupt

    with (
        mock.patch.object(mapped, "evict_at", workload.on_call(5, interrupt, mapped.evict_at)),
        pytest.raises(KeyboardInterrupt),
    ):
        trainer.save_checkpoint("saved/model.ckpt")
    assert os.listdir("saved") == ["model.ckpt"]
    assert workload.assert_whole_checkpoint("saved/model.ckpt") == 2


def test_saving_over_a_link_spares_the_checkpoint_that_it_names():
    _save("best.ckpt")
    os.symlink("best.ckpt", "last.ckpt")  # As ModelCheckpoint(save_last="link") leaves it.
    _save("last.ckpt", workload.offloaded(max_steps=3))
    assert [workload.assert_whole_checkpoint(path) for path in ("best.ckpt", "last.ckpt")] == [2, 3]


SIZE = 1 << 20


def _plugin(room, stock=TorchCheckpointIO):
    plugin = streaming(stock())
    plugin.room, plugin.scratch_folder = lambda: room, Path("scratch").absolute()
    return plugin


def _filled(value):
    return {"large": torch.full((SIZE // 4,), float(value)), "small": torch.tensor(float(value))}


def _scratch_mappings():
    return {region.path for region in psutil.Process().memory_maps() if str(Path("scratch").resolve()) in region.path}


@pytest.mark.parametrize("room", [0, 8 * SIZE], ids=["copied", "read"])
@pytest.mark.parametrize("url", ["model.ckpt", "memory://faults/model.ckpt"])
def test_what_is_loaded_outlives_any_change_to_the_file(room, url):
    _plugin(room).save_checkpoint(_filled(1), url if "://" in url else Path(url).absolute())
    loaded = _plugin(room).load_checkpoint(url)
    assert len(_scratch_mappings()) == Path("scratch").exists() == (room == 0)
    assert not list(Path("scratch").glob("*"))
    with fsspec.open(url, "r+b") as file:
        torch.save(_filled(7), file)
    torch.testing.assert_close(loaded, _filled(1))
    with fsspec.open(url, "wb"):
        torch.testing.assert_close(loaded, _filled(1))
    fsspec.core.url_to_fs(url)[0].rm(url)
    del loaded["large"]
    assert not _scratch_mappings()


class Keeping(workload.Large):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["kept"] = _filled(1)

    def on_load_checkpoint(self, checkpoint):
        self.kept = checkpoint["kept"]

    def on_train_start(self):
        if self.trainer.ckpt_path:
            torch.save(_filled(7), self.trainer.ckpt_path)


@pytest.mark.parametrize("share", [0.0, 1.0], ids=["copied", "read"])
@pytest.mark.parametrize("where", PLACES)
def test_overwriting_the_checkpoint_in_place_leaves_the_run_alone(where, share, monkeypatch):
    monkeypatch.setattr("lightning_offload.integrations.common.checkpoint_io._EASY_SHARE", share)
    first = workload.stock(max_steps=2)
    first.fit(Keeping())
    first.save_checkpoint("model.ckpt")
    trainer, module = workload.offloaded(where), Keeping()
    trainer.fit(module, ckpt_path="model.ckpt")
    assert workload.assert_whole(*workload.state(trainer, module)) == workload.STEPS
    torch.testing.assert_close(module.kept, _filled(1))


@pytest.mark.parametrize("answer", [OSError(errno.EXDEV, "another filesystem"), [0] * 9])
def test_the_copy_is_whole_where_the_kernel_does_not_make_it(answer):
    weight = torch.arange(9 * SIZE, dtype=torch.int32)  # Three pieces.
    torch.save({"weight": weight}, "model.ckpt")
    with mock.patch("os.copy_file_range", side_effect=answer, create=True):
        loaded = _plugin(0).load_checkpoint("model.ckpt")
    assert torch.equal(loaded["weight"], weight) and _scratch_mappings()


@pytest.mark.parametrize("cause", ["File exists", "tmpfs"])
def test_without_a_usable_folder_a_checkpoint_loads_only_if_it_fits(cause, monkeypatch):
    torch.save(_filled(1), "model.ckpt")
    if cause == "tmpfs":
        monkeypatch.setattr(system, "ram_filesystem", lambda folder: "tmpfs")
    else:
        Path("scratch").touch()
    torch.testing.assert_close(_plugin(2 * SIZE).load_checkpoint("model.ckpt"), _filled(1))
    with pytest.raises(OSError, match=f"'model.ckpt'.*doesn't fit in RAM.*scratch.*{cause}.*offload_folder"):
        _plugin(SIZE // 2).load_checkpoint("model.ckpt")


def test_the_format_before_torch_1_6_loads():
    torch.save(_filled(1), "old.ckpt", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(_plugin(0).load_checkpoint("old.ckpt", weights_only=False), _filled(1))


@pytest.mark.parametrize("name", ["x" * 128, "x" * 247, "x" * 255, "\N{EURO SIGN}" * 85], ids=len)
def test_the_longest_names_save(name):
    for value in (1, 2):
        _plugin(0).save_checkpoint(_filled(value), f"saved/{name}")
    assert os.listdir("saved") == [name]
    torch.testing.assert_close(_plugin(0).load_checkpoint(f"saved/{name}"), _filled(2))


@pytest.mark.parametrize("refusal", [None, errno.EINVAL])
def test_the_file_is_synced_before_it_gets_its_name_and_the_folder_after(refusal):
    synced = []

    def fsync(fd):
        is_folder = stat.S_ISDIR(os.fstat(fd).st_mode)
        synced.append((is_folder and os.path.samestat(os.fstat(fd), os.stat("saved")), os.listdir("saved") == ["a"]))
        if is_folder and refusal:
            raise OSError(refusal, "this filesystem syncs no folders")

    with mock.patch("os.fsync", fsync):
        _plugin(0).save_checkpoint(_filled(1), "saved/a")
    assert synced == [(False, False), (True, True)]


class Threads(TorchCheckpointIO):
    """Holds each save in the background until `go` is set."""

    def __init__(self):
        self.go, self.background = threading.Event(), []

    def save_checkpoint(self, *args, **kwargs):
        self.background.append(threading.current_thread() is not threading.main_thread())
        assert not self.background[-1] or self.go.wait(60)
        super().save_checkpoint(*args, **kwargs)


def test_an_asynchronous_save_is_a_snapshot_and_stays_in_order_when_the_room_shrinks():
    writer, state = Threads(), _filled(1)
    plugin = _plugin(16 * SIZE, lambda: AsyncCheckpointIO(writer))
    for path in ("first.ckpt", "last.ckpt"):
        plugin.save_checkpoint(state, path)
    for tensor in state.values():
        tensor += 1
    plugin.room = lambda: SIZE
    threading.Timer(0.1, writer.go.set).start()
    plugin.save_checkpoint(state, "last.ckpt")
    plugin.teardown()
    assert writer.background == [True, True, False]
    torch.testing.assert_close([torch.load("first.ckpt"), torch.load("last.ckpt")], [_filled(1), _filled(2)])


def _save_and_load_a_model_on_disk():
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    budget = psutil.Process().memory_info().rss + 256 * SIZE
    options = {"max_memory": {"cpu": budget}}
    for steps, path in ((1, None), (2, "saved/step=1.ckpt")):
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1)
        flags = {"callbacks": [saver], "plugins": [AsyncCheckpointIO()], "enable_checkpointing": True}
        trainer, module = workload.offloaded(options=options, max_steps=steps, **flags), Late()
        trainer.fit(module, ckpt_path=path)
    assert os.path.getsize("saved/step=2.ckpt") > 256 * SIZE and peak() <= budget
    os.unlink("saved/step=2.ckpt")


class Late(workload.Large):
    def configure_model(self):
        self.net = workload.Large(depth=48).net


def test_lightnings_asynchronous_plugin_stays_within_the_budget():
    children.run(_save_and_load_a_model_on_disk)


def test_the_plugin_pickles_without_its_engine():
    assert pickle.loads(pickle.dumps(_plugin(0))).room is None
