"""The disk, the pool and borrowed files, each by itself."""

import gc
import os

import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_offload.compat.torch import storage_id
from lightning_offload.storage import mapped, system
from lightning_offload.storage.host import home_of
from lightning_offload.storage.pinned import Pinner
from lightning_offload.storage.pool import Pool
from tests.models import Regressor
from tests.parity import Placement

MIB = 1 << 20


def mapped_bytes():
    usage = system.memory_usage()
    return usage.total - usage.anonymous


@pytest.mark.parametrize("shape", [(3,), (1, 1), (513, 1027), (5, 301, 33, 31)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_a_move_keeps_the_object_its_values_and_its_strides(host, shape, dtype):
    tensor = (torch.randn(shape) * 50).to(dtype).transpose(0, -1).detach()
    expected = tensor.clone()
    for home in ("disk", "cpu"):
        host.move(tensor, home)
        assert home_of(tensor) == home and tensor.stride() == expected.stride() and torch.equal(tensor, expected)


def test_a_move_never_parts_a_tensor_from_its_aliases(host):
    viewed, exported = torch.zeros(1000), torch.zeros(1000)
    view, array = viewed[10:], exported.numpy()
    host.move(viewed, "disk")
    host.move(exported, "disk")
    viewed += 1
    exported += 1
    assert view.sum() == 990 and array.sum() == 1000


def test_files_have_no_name_and_close_with_their_last_tensor(host):
    before = len(os.listdir("/proc/self/fd"))
    tensors = [host.empty_like(torch.empty(size), "disk") for size in (1, 2, MIB, MIB)]
    assert not os.listdir(host.disk.folder) and len(os.listdir("/proc/self/fd")) > before
    del tensors
    assert len(os.listdir("/proc/self/fd")) <= before


def test_eviction_frees_the_pages_and_keeps_what_was_written(host):
    tensor = host.empty_like(torch.empty(8 * MIB), "disk").fill_(3)
    touched = mapped_bytes()
    host.disk.wait([host.disk.evict(mapped.locate(tensor))])
    assert mapped_bytes() < touched - 30 * MIB
    assert (tensor == 3).all()


def test_a_borrowed_file_is_evicted_and_never_written_and_edits_survive(host):
    safetensors.torch.save_file({"kept": torch.ones(8 * MIB), "edited": torch.ones(MIB)}, "weights")
    tensors = safetensors.torch.load_file("weights")
    mapped.borrow(tensor.untyped_storage() for tensor in tensors.values())
    tensors["edited"][5000:6000] = 2
    assert mapped.is_borrowed(tensors["kept"]) and tensors["kept"].sum() == 8 * MIB
    assert mapped.is_written(tensors["edited"]) and not mapped.is_written(tensors["kept"])
    touched = mapped_bytes()
    mapped.evict_all()
    assert mapped_bytes() < touched - 30 * MIB
    assert tensors["edited"].sum() == MIB + 1000
    assert safetensors.torch.load_file("weights")["edited"].sum() == MIB
    del tensors
    gc.collect()


def test_a_pool_reuses_a_buffer_only_when_no_tensor_is_on_it():
    pool = Pool(Pinner(None).buffer)
    view = pool.take(1000)[5:]
    first = storage_id(view)
    assert storage_id(pool.take(1000)) != first
    del view
    assert storage_id(pool.take(1000)) == first


@pytest.mark.parametrize("where", ["disk", "device_disk"])
def test_a_weights_file_that_changes_stops_the_run(where):
    def overwrite(trainer, *args):
        if trainer.global_step == 2:
            stamp = os.stat("weights").st_mtime_ns + 10**9  # The filesystem's clock is coarse.
            with open("weights", "r+b") as file:
                file.seek(-4, os.SEEK_END)
                file.write(bytes(4))
            os.utime("weights", ns=(stamp, stamp))

    module = Regressor()
    safetensors.torch.save_file(module.net[0].state_dict(), "weights")
    module.net[0].load_state_dict(safetensors.torch.load_file("weights"), assign=True)
    module.net[0].requires_grad_(False)
    trainer = Placement.named(where).offloaded(callbacks=[LambdaCallback(on_train_batch_end=overwrite)])
    with pytest.raises(OSError, match="weights' was changed while the model was using"):
        trainer.fit(module)
    assert trainer.global_step == 2
