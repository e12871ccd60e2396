"""The arena, the disk, the pool and borrowed files, each by itself."""

import gc
import os

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning_offload.storage.arena import Arena

from lightning_offload.storage import mapped, system
from lightning_offload.storage.host import Host, home_of, is_borrowed
from lightning_offload.storage.pool import Pool
from lightning_offload.storage.tensors import bytes_of, is_private, plain_torch, storage_id
from tests.parity import DEVICE

MIB = 1 << 20


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path / "offload")
    with plain_torch():
        yield host
    host.close()


def mapped_bytes():
    usage = system.memory_usage()
    return usage.total - usage.anonymous


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.lists(st.integers(4096, 3 * MIB), min_size=1, max_size=20))
def test_the_pinned_arena_wastes_under_two_percent(sizes):
    arena = Arena(torch.empty(1, device=DEVICE).device)
    tensors = [bytes_of(storage).fill_(index) for index, storage in enumerate(arena.allocate([*sizes, MIB + 1]))]
    assert all(tensor.is_pinned() and (tensor == index).all() for index, tensor in enumerate(tensors))
    assert arena.mapped < 1.02 * arena.requested


@pytest.mark.parametrize("shape", [(3,), (1, 1), (513, 1027), (5, 301, 33, 31)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_a_move_keeps_the_object_its_values_and_its_strides(host, shape, dtype):
    tensor = (torch.randn(shape) * 50).to(dtype).transpose(0, -1).detach()
    expected = tensor.clone()
    for home in ("disk", "cpu"):
        host.move([tensor], home)
        assert home_of(tensor) == home and tensor.stride() == expected.stride() and torch.equal(tensor, expected)


def test_a_move_never_parts_a_tensor_from_its_aliases(host):
    viewed, exported = torch.zeros(1000), torch.zeros(1000)
    view, array = viewed[10:], exported.numpy()
    host.move([viewed, exported], "disk")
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
    assert is_borrowed(tensors["kept"]) and tensors["kept"].sum() == 8 * MIB
    assert mapped.is_written(tensors["edited"]) and not mapped.is_written(tensors["kept"])
    touched = mapped_bytes()
    mapped.evict_all()
    assert mapped_bytes() < touched - 30 * MIB
    assert tensors["edited"].sum() == MIB + 1000
    assert safetensors.torch.load_file("weights")["edited"].sum() == MIB
    del tensors
    gc.collect()


def test_a_pool_reuses_a_buffer_only_when_no_tensor_is_on_it():
    pool, like = Pool(Arena(None).buffer), torch.empty(1000)
    view = pool.take(like)[5:]
    first = storage_id(view)
    assert storage_id(pool.take(like)) != first
    del view
    assert storage_id(pool.take(like)) == first


@pytest.mark.parametrize(
    "alias", [torch.Tensor.detach, torch.Tensor.numpy, torch.Tensor.untyped_storage, lambda t: t.data]
)
def test_any_alias_is_noticed(alias):
    tensor = torch.zeros(4)
    assert is_private(tensor)
    held = alias(tensor)
    assert not is_private(tensor)
    del held
    assert is_private(tensor)
