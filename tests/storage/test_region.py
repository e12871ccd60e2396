"""Regions, the files behind them and the extents in them."""

import fcntl
import io
import os
import re
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from lightning_offload.compat.torch import CAN_SWAP_MEMORY, storage_id
from lightning_offload.storage import system
from lightning_offload.storage.extent import Extent, lay_out
from lightning_offload.storage.host import home_of
from lightning_offload.storage.region import region_at
from lightning_offload.storage.tensors import flat_over

pytestmark = pytest.mark.skipif(not system.LINUX, reason="tests Linux's mappings")

PAGE, MIB = system.PAGE, 1 << 20


def flags_at(address):
    """Return the kernel's VmFlags for the mapping at an address, such as "sh" for shared and "rr" for random reads."""
    maps = Path("/proc/self/smaps").read_text()
    for start, stop, flags in re.findall(r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:([^\n]*)", maps, re.M | re.S):
        if int(start, 16) <= address < int(stop, 16):
            return flags.split()
    return None


def values(region):
    return flat_over(region.storage())


@contextmanager
def forked(check):
    """Keep a child alive during the block, and then require that `check()` holds in it."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            os.close(writer)
            os.read(reader, 1)
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    try:
        yield
    finally:
        os.close(reader)
        os.close(writer)
        status = os.waitpid(pid, 0)[1]
    assert status == 0


@pytest.mark.parametrize("nbytes", [12, 5 * PAGE + 4, 3 * MIB + 4])
def test_a_region_moves_between_ram_and_disk_at_one_address(host, nbytes):
    host.chunk = 4 * PAGE  # So that a move has several transfers.
    region = host.allocate(nbytes, "cpu")
    tensor = flat_over(region.storage(0, nbytes), torch.int32).random_()
    array, expected, address = tensor.numpy(), tensor.clone(), region.address
    for home in ("disk", "disk", "cpu", "disk", "cpu"):
        host.relocate(region, home)
        assert (region.address, region.home, home_of(tensor)) == (address, home, home)
        assert ("sh" in flags_at(address)) == (home == "disk") and region_at(address + nbytes - 1) is region
        assert torch.equal(tensor, expected)
        array += 1  # What is written through the old pages must move along.
        expected += 1


def test_a_region_lives_as_long_as_any_tensor_on_it(host):
    view = values(host.allocate(PAGE, "disk")).fill_(7)[5:]
    address = view.data_ptr()
    host.close()
    assert (view == 7).all() and region_at(address) is not None
    del view
    assert region_at(address) is None


@pytest.mark.parametrize("punches", [True, False], ids=["holes", "holes_refused"])
def test_freed_ranges_are_merged_and_used_again(host, monkeypatch, punches):
    if not punches:
        monkeypatch.setattr(system, "punch_hole", lambda *args: False)
    first, *middle, last = (host.allocate(8 * PAGE, "disk") for _ in range(4))
    values(first).fill_(1), values(last).fill_(2)
    blocks = os.fstat(first.file.fd).st_blocks
    del middle
    assert (os.fstat(first.file.fd).st_blocks < blocks) == punches
    for pages in (16, 3, 16):
        values(host.allocate(pages * PAGE, "disk")).fill_(9)
    assert os.fstat(first.file.fd).st_size == 32 * PAGE
    assert (values(first) == 1).all() and (values(last) == 2).all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_range_is_kept_while_a_forked_child_may_read_it(host):
    anchor, tensors = host.allocate(PAGE, "disk"), [values(host.allocate(PAGE, "disk")).fill_(7)]
    with forked(lambda: (tensors[0] == 7).all()):
        tensors.clear()
        host.collect()
        other = host.allocate(PAGE, "disk")
        values(other).fill_(9)
        assert anchor.is_inherited and not other.is_inherited and other.offset == 2 * PAGE
    assert not anchor.is_inherited and host.allocate(PAGE, "disk").offset == PAGE


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_childs_writes_stay_its_own(host):
    tensor = values(host.allocate(PAGE, "disk")).fill_(7)
    with forked(lambda: (tensor.add_(1) == 8).all()):
        pass
    assert (tensor == 7).all()


@pytest.mark.parametrize(
    ("release", "random"), [("4.18.0-553.el8", False), ("5.15.0-91-generic", False), ("6.1", True)]
)
def test_reads_are_not_made_page_by_page_before_linux_5_18(host, monkeypatch, release, random):
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(release=release))
    monkeypatch.setattr(system, "_faults_read_huge_pages", system._faults_read_huge_pages.__wrapped__)
    for nbytes in (PAGE, 2 * MIB):
        region = host.allocate(nbytes, "disk")
        flags = flags_at(region.address)
        assert ("rr" in flags) == (random and (nbytes == PAGE or "hg" in flags))


@pytest.mark.parametrize("kind", ["nfs", "nfs4", "lustre", "zfs", "fuse.sshfs", "ext4"])
def test_direct_io_is_used_only_where_it_is_known_to_work(host, monkeypatch, tmp_path, kind):
    mounts = [SimpleNamespace(mountpoint="/", fstype="xfs"), SimpleNamespace(mountpoint=str(tmp_path), fstype=kind)]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    direct, write = set(), os.pwritev

    def noting(fd, *args):
        direct.add(bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT))
        return write(fd, *args)

    monkeypatch.setattr(os, "pwritev", noting)
    tensor = torch.arange(5000.0)
    for home in ("disk", "cpu"):
        host.move(tensor, home)
        assert home_of(tensor) == home and torch.equal(tensor, torch.arange(5000.0))
    assert direct == {kind == "ext4"}


def gathered(host, home):
    tensors = [torch.randn(3), torch.randn(70, 50).T.detach(), torch.randn(2, 3, 5, 7).permute(0, 2, 3, 1).detach()]
    tensors = [tensor.clone() for tensor in tensors]
    extent, expected = Extent(host, lay_out(tensors), torch.float32, home), [each.clone() for each in tensors]
    assert all(extent.attach(index, tensor) for index, tensor in enumerate(tensors))
    return extent, tensors, expected


@pytest.mark.parametrize("home", ["cpu", "disk"])
def test_an_extent_holds_ordinary_tensors_side_by_side(host, home):
    extent, tensors, expected = gathered(host, home)
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0, check_stride=True)
    assert all(tensor.data_ptr() % 256 == 0 and home_of(tensor) == home for tensor in tensors)
    assert len(set(map(storage_id, tensors))) == len(tensors)
    torch.save(tensors[0], file := io.BytesIO())
    assert file.tell() < tensors[1].nbytes
    extent.move("cpu" if home == "disk" else "disk")
    extent.flat.neg_()
    torch.testing.assert_close(tensors, [-each for each in expected], rtol=0, atol=0)


def test_a_cell_is_taken_while_any_alias_lies_in_it(host):
    extent, tensors, expected = gathered(host, "cpu")
    alias = tensors[0].data
    tensors.clear()
    assert not extent.attach(0, torch.zeros(3)) and torch.equal(alias, expected[0]) and extent.is_free(1)
    del alias
    assert extent.is_empty() and extent.attach(0, torch.zeros(3))


def test_an_extent_takes_no_tensor_where_that_would_show(host):
    extent, exported, viewed = Extent(host, lay_out([torch.empty(4, 4)]), torch.float32, "cpu"), *_two()
    array, view = exported.numpy(), viewed[0]
    for tensor in (exported, _two()[0].share_memory_(), _two()[0].double(), _two()[0].T, torch.zeros(16)):
        assert not extent.attach(0, tensor)
    assert extent.attach(0, viewed) == CAN_SWAP_MEMORY
    viewed += 1
    exported += 1
    assert view.sum() == 4 and array.sum() == 16


def _two():
    return torch.zeros(4, 4), torch.zeros(4, 4)


def test_a_later_run_finds_the_extent_of_an_earlier_one(host):
    extent, tensors, expected = gathered(host, "disk")
    again = Extent.around(host, extent.cells, tensors)
    assert again.region is extent.region and all(again.holds(*each) for each in enumerate(tensors))
    assert Extent.around(host, extent.cells, [*tensors[:2], expected[2]]) is None
