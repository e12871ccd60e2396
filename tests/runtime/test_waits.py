"""Each wait between the host, the copy streams and the kernels, with a run that goes wrong without it."""

import ast
import re
import sys
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import lightning_offload
from lightning_offload.activations.offload import ByteCounts, Stash
from lightning_offload.compat.torch import plain_torch
from lightning_offload.optim.workspaces import DeviceWorkspace
from lightning_offload.planning import tuning, working
from lightning_offload.runtime.budget import Budget
from lightning_offload.runtime.device import Device
from lightning_offload.runtime.gradient_sender import GradientSender
from lightning_offload.runtime.gradient_store import GradientStore
from lightning_offload.runtime.weights import Weights
from lightning_offload.storage.host import Host
from lightning_offload.storage.pool import Pool
from lightning_offload.storage.region import region_at
from lightning_offload.storage.staging import StagingBuffer
from lightning_offload.storage.streams import Copy, CopyStreams
from lightning_offload.storage.system import bytes_at
from lightning_offload.storage.tensors import flat_over
from tests import parity, sim
from tests.models import WIDTH, Regressor, loader, stack
from tests.parity import Placement, check

pytestmark = pytest.mark.skipif(parity.ON_CUDA, reason="needs the simulator's strictness")

SIZE = 4096
OWNERS = [CopyStreams, StagingBuffer, Device, Weights, GradientSender, GradientStore, Stash, DeviceWorkspace]


class Edited(Regressor):
    """Changes its weights between two forwards, with no value read from the device in between."""

    def loss(self, batch):
        with torch.no_grad():
            first = self(batch[0])
        for param in self.parameters():
            param.data.mul_(0.9)
        return super().loss((first, batch[1]))


class Probing(Regressor):
    """Runs a forward between backward and the step."""

    def on_before_optimizer_step(self, optimizer):
        with torch.no_grad():
            self(torch.ones(1, WIDTH, device=self.device))


def lone_weights():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)))


def train(where="device", kind=Regressor, net=stack, activations="auto", **flags):
    make = partial(kind, net, data=partial(loader, batches=3))
    with mock.patch.object(tuning, "SMALLEST_ACTIVATION", 1):
        check(make, Placement.named(where, activations=activations), limit_val_batches=0, **flags)


def train_without_staging():
    with mock.patch.object(working, "largest_run", return_value=0):
        train()


def train_with_activations_on_disk():
    allowance = Budget.allowance
    with mock.patch.object(Budget, "allowance", lambda *args: allowance(*args) | {"cpu": 0}):
        train(activations="offload")


def offloading_frees_the_device():
    def peak(activations):
        sim.reset()
        trainer = Placement.named("device", activations=activations).offloaded(max_steps=1, limit_val_batches=0)
        trainer.fit(Regressor(partial(stack, 8), data=partial(loader, size=256)))
        return sim.peak(0)

    assert peak("offload") < 0.6 * peak("keep"), "nothing was freed"


@contextmanager
def device():
    host = Host(Path("offload"), torch.device("sim", 0))
    try:
        with plain_torch():
            yield Device(torch.device("sim", 0), host, lambda nbytes: True)
    finally:
        host.close()


def filled(value):
    return torch.full((SIZE,), value, dtype=torch.uint8, device="sim")


def assert_holds(storage, value):
    assert (flat_over(storage).cpu() == value).all(), "wrong values"


def reuse_by_a_kernel(memory):
    """Do what may follow once CUDA's allocator has the memory back. The simulator's forgets the copies into it."""
    memory.fill_(2)


def stashed(on, value, hops=""):
    stash = Stash(filled(value).untyped_storage(), 0, on.host, on, ByteCounts())
    for hop in hops.split():
        stash.start_back() if hop == "back" else stash.send_away(Pool(lambda n: on.host.disk.allocate(n).storage()))
    return stash


def send_away_again():
    """One backward has fetched it ahead, and the next forward needs the room."""
    with device() as on:
        assert_holds(stashed(on, 1, "away back away").storage(), 1)


def reuse_the_buffer_of_a_stash():
    with device() as on:
        stash = stashed(on, 1, "away")
        torch.accelerator.synchronize()
        stash.start_back()
        stash.free_source()
        on.host.buffers.take(SIZE).fill_(2)
        assert_holds(stash.storage(), 1)


def drop_a_stash_on_its_way_up():
    with device() as on:
        stash = stashed(on, 1, "away back")
        memory = stash._data
        del stash
        reuse_by_a_kernel(memory)


def drop_a_stash_on_its_way_down():
    with device() as on:
        stashed(on, 1, "away")
        later = on.host.buffers.take(SIZE).fill_(2)
        torch.accelerator.synchronize()
        assert_holds(later.untyped_storage(), 2)


def read_a_stash_back_from_a_slow_disk():
    with device() as on:
        stash, writes, wait = stashed(on, 1, "away"), [], on.host.disk.wait

        def write_only_when_waited_for(transfer):
            writes.append((job := Future(), transfer))
            return job

        def wait_and_write(jobs):
            for job, transfer in writes:
                if job in jobs and not job.done():
                    job.set_result(transfer.run(write=True))
            wait(jobs)

        on.host.disk.write, on.host.disk.wait = write_only_when_waited_for, wait_and_write
        stash.send_away(Pool(lambda nbytes: on.host.disk.allocate(nbytes).storage()))
        assert_holds(stash.storage(), 1)


def upload_from_buffers(then_close):
    with device() as on:
        targets = [filled(0) for _ in range(1 if then_close else 4)]
        for value, target in enumerate(targets, 1):
            source = on.host.buffers.take(SIZE).fill_(value)
            on.streams.hold_buffer(on.streams.upload(source, target, [on.streams.now()]))
        del source
        if then_close:
            on.close()
        on.host.buffers.take(SIZE).fill_(9)
        torch.accelerator.synchronize()
        for value, target in enumerate(targets, 1):
            assert_holds(target.untyped_storage(), value)


def replace_the_staging_buffers():
    """A new plan does so while a prefetch is on its way."""
    with device() as on:
        on.reserve(weights=SIZE)
        lease, source = on.weights.demand(SIZE), on.host.buffers.take(SIZE).fill_(1)
        lease.after = [on.streams.upload(source, flat_over(lease.storage), lease.after).event]
        on.reserve()
        reuse_by_a_kernel(flat_over(lease.storage))


def update_on_the_device():
    make = partial(Regressor, optimizer=torch.optim.Adafactor, data=partial(loader, batches=3))
    check(make, Placement.named("device"), limit_val_batches=0)


def retire_memory_during_its_upload():
    with device() as on:
        on.reserve(weights=0)
        lease, source = on.weights.own(SIZE), on.host.buffers.take(SIZE).fill_(1)
        lease.after = [on.streams.upload(source, flat_over(lease.storage), lease.after).event]
        on.weights.retire(lease)
        reuse_by_a_kernel(flat_over(lease.storage))


def train_with_copies(**options):
    with parity.keeping_copies(cached=True, summed=True):
        train(**options)


offload = partial(train, activations="offload")
WAITS = {
    "CopyStreams._upload_waits": train,
    "CopyStreams._download_waits": train,
    "CopyStreams.hold_buffer in Weights.upload": partial(train, "device_disk"),
    "CopyStreams.hold_buffer in start_back": reuse_the_buffer_of_a_stash,
    "CopyStreams.host_waits in hold_buffer": partial(upload_from_buffers, then_close=False),
    "CopyStreams.host_waits in close": partial(upload_from_buffers, then_close=True),
    "StagingBuffer._before_reuse_by_kernels in close": replace_the_staging_buffers,
    "StagingBuffer._before_reuse_by_kernels in _reclaim": train_without_staging,
    "StagingBuffer._before_reuse_by_kernels in retire": retire_memory_during_its_upload,
    "Weights._upload_waits_for_kernels": partial(train_with_copies, kind=Edited),
    "GradientSender._kernels_wait_for_downloads in _add_to_sum": partial(train_with_copies, accumulate_grad_batches=2),
    "Device._before_reuse": partial(train, net=lone_weights),
    "Weights._kernels_wait_for_upload": train,
    "Weights.wait_for_upload in drop": partial(train, kind=Edited),
    "Weights.wait_for_upload in _compute_next": partial(train, kind=Probing),
    "GradientSender._kernels_wait_for_downloads": train,
    "GradientStore._wait_for_download in wait": train,
    "GradientStore._wait_for_download in _write_after": partial(train, accumulate_grad_batches=2),
    "DeviceWorkspace.wait_for_loads": update_on_the_device,
    "DeviceWorkspace._wait_for_download": update_on_the_device,
    "Stash.free_source in send_away": send_away_again,
    "Stash.free_source in start_back": offload,
    "Stash.free_source in storage": offload,
    "Stash.free_source in __del__": drop_a_stash_on_its_way_up,
    "Stash.free_source in _free_sources": offloading_frees_the_device,
    "Stash._wait_on_host in send_away": train_with_activations_on_disk,
    "Stash._wait_on_host in start_back": read_a_stash_back_from_a_slow_disk,
    "Stash._wait_on_host in __del__": drop_a_stash_on_its_way_down,
}


@pytest.fixture(autouse=True)
def copies_hold_no_host_memory(monkeypatch):
    """The simulator keeps the host's end of a copy alive, and so out of its pool. CUDA only has the address."""
    copy, regions = CopyStreams._copy, []

    def address_alone(tensor):
        if not tensor.is_cpu:
            return tensor
        regions.append(region_at(tensor.data_ptr()))  # A missing wait must not crash the process.
        return torch.frombuffer(bytes_at(tensor.data_ptr(), tensor.nbytes), dtype=tensor.dtype)

    def replacement(self, name, stream, target, source):
        return Copy(target, source, copy(self, name, stream, address_alone(target), address_alone(source)).event)

    monkeypatch.setattr(CopyStreams, "_copy", replacement)
    yield
    with suppress(RuntimeError):
        torch.accelerator.synchronize()


def remove(wait, patch):
    """Make a method do nothing: "Class.method" everywhere, or "Class.method in caller" there alone."""
    name, _, caller = wait.partition(" in ")
    owner, method = name.split(".")
    owner = next(each for each in OWNERS if each.__name__ == owner)
    original = getattr(owner, method)

    def replacement(*args):
        frame = sys._getframe(1)
        if caller and not f"{type(frame.f_locals.get('self')).__name__}.{frame.f_code.co_name}".endswith(caller):
            original(*args)

    patch.setattr(owner, method, replacement)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("wait", WAITS)
def test_removing_a_wait_is_noticed(monkeypatch, wait):
    WAITS[wait]()
    remove(wait, monkeypatch)
    with pytest.raises((RuntimeError, AssertionError), match="Missing wait|not close|wrong values|nothing was freed"):
        WAITS[wait]()


def test_every_method_that_waits_is_listed():
    waiting = set()
    for path in Path(lightning_offload.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef) and re.search(r"\.(host_waits|kernels_wait)\(", ast.unparse(node)):
                waiting.add(node.name)
    assert "wait_for_upload" in waiting and waiting <= set(re.findall(r"\w+", " ".join(WAITS)))
