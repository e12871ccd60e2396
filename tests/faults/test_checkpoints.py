"""Checkpoints that are damaged, unsafe, remote or written by the user's own plugin."""

import fractions
import os
from pathlib import Path
from pickle import UnpicklingError
from unittest import mock

import fsspec
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

from lightning_offload.integrations.trainer.checkpoint_io import StreamingCheckpointIO
from lightning_offload.storage import mapped
from tests.faults import workload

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
