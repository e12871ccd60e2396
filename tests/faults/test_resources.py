"""Long runs, many tensors and worker processes."""

import gc
import resource
import shutil
import threading
from functools import partial
from pathlib import Path

import psutil
import pytest
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_offload.storage import heap, mapped, system
from lightning_offload.storage.host import Host
from lightning_offload.storage.region import all_regions
from tests import parity
from tests.faults import children, workload
from tests.models import WIDTH, Regressor, loader, stack


def _run_long():
    samples = {}

    def sample(trainer, *args):
        if trainer.global_step in (200, 2000):
            gc.collect()
            heap.trim_heap()
            samples[trainer.global_step] = {
                "memory": system.memory_usage().anonymous,
                "objects": len(gc.get_objects()),
                "descriptors": psutil.Process().num_fds(),
                "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
                "threads": threading.active_count(),
                "disk": sum(file.size for file in {each.file for each in all_regions()} - {None}),
            }

    trainer = workload.offloaded(max_steps=2000, logger=False, callbacks=[LambdaCallback(on_train_batch_end=sample)])
    trainer.fit(workload.Large(depth=0))
    # The I/O threads start as they are needed, up to eight, each with a stack, a heap and buffers. The gauge's thread
    # may have a file open. A leak in each step would show 1,800 times.
    slack = {"memory": 24 << 20, "objects": 1500, "descriptors": 2, "mappings": 200, "threads": 9, "disk": 8 << 20}
    assert all(samples[2000][name] <= samples[200][name] + more for name, more in slack.items()), samples
    assert trainer.strategy.engine.meter.disk_written > 2000 * (3 << 20)


def test_nothing_grows_over_2000_steps():
    children.run(_run_long)


def _many_tensors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    def net():
        return nn.Sequential(*(nn.Sequential(*(nn.LayerNorm(WIDTH) for _ in range(50))) for _ in range(50)))

    flags = {"max_steps": 2, "limit_val_batches": 0}
    trainer, module = parity.check(partial(Regressor, net), parity.Placement.named("disk"), **flags)
    assert sum(mapped.locate(param) is not None for param in module.parameters()) == 5000
    trainer.save_checkpoint("many.ckpt")
    resumed = Regressor(net)
    parity.Placement.named("disk").offloaded(**flags).fit(resumed, ckpt_path="many.ckpt")
    parity.assert_close(resumed.state_dict(), module.state_dict(), tolerance=0)


def test_5000_tensors_with_256_descriptors():
    children.run(_many_tensors)


def _limit_address_space(room):
    limit = psutil.Process().memory_info().vms + room
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _with_little_address_space():
    workload.history()
    _limit_address_space(1 << 30)  # Each thread's stack and heap take some 72 MiB of it.
    trainer = workload.offloaded()
    workload.assert_trains(trainer)
    assert trainer.strategy.engine.meter.disk_written > 0
    host = Host(Path(workload.FOLDER))
    _limit_address_space(16 << 20)
    with pytest.raises(MemoryError, match="ulimit -v"):
        host.allocate(32 << 20, "disk")


def test_under_a_limit_on_address_space():
    children.run(_with_little_address_space)


def _with_workers(where, method, epochs):
    def data(batches=3):
        return loader(batches, width=workload.WIDTH, num_workers=1, multiprocessing_context=method)

    make = partial(Regressor, partial(stack, 1, workload.WIDTH), data=data)
    parity.check(make, parity.Placement.named(where), max_epochs=epochs, limit_val_batches=int(method == "fork") * 2)


@pytest.mark.parametrize(
    ("where", "method", "epochs"), [("disk", "fork", 3), ("device_disk", "fork", 3), ("disk", "spawn", 2)]
)
def test_dataloader_workers(where, method, epochs):
    children.run(_with_workers, where, method, epochs)


def _release_space(folder):
    free = shutil.disk_usage(folder).free
    trainer = workload.offloaded(options={"offload_folder": folder})
    module = workload.assert_trains(trainer)
    assert shutil.disk_usage(folder).free < free - (15 << 20)
    del trainer, module
    gc.collect()
    assert shutil.disk_usage(folder).free > free - (1 << 20)


def test_disk_space_returns_with_the_model(small_disk):
    children.run(_release_space, small_disk(64))
