"""A machine's speeds: assumed for the named ones, and measured for this one."""

import mmap
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import cycle
from pathlib import Path
from statistics import median

import psutil
import torch
import torch.nn.functional as F

from lightning_offload.planning import tuning
from lightning_offload.planning.sizes import MIB
from lightning_offload.planning.work import Arithmetic

_GIB = 1 << 30
# Bytes a second. Machines get memory channels roughly in step with their cores.
_RAM_PER_CORE = 9e9
_FLOPS_PER_CORE = 100e9
# Each speed is timed for about this long.
_SECONDS = 0.25
_DISK_FILE, _DISK_PIECE, _DISK_THREADS = 512 * MIB, 8 * MIB, 4


@dataclass(frozen=True)
class Machine:
    """What is achieved in practice, per second. "Device" is what computes, which may be the CPU."""

    name: str
    flops: Mapping[Arithmetic, float]
    device_bandwidth: float
    #: The seconds that Python and torch spend on one operator.
    launch: float
    #: The bandwidth that torch's default optimizer seems to have on the device, as if it made one pass over its state.
    stock_update: float
    ram_bandwidth: float
    link: float  # Each way.
    disk_read: float
    disk_write: float
    #: The memory of one accelerator, or None if the CPU computes.
    device_memory: int | None = None


def _assumed(name: str, memory: int, narrow: float, wide: float, bandwidth: float, link: float, ram: float) -> Machine:
    flops: dict[Arithmetic, float] = {"matmul16": narrow, "attention16": narrow, "matmul32": wide, "attention32": wide}
    # The default AdamW moves 80 bytes a parameter, where one pass takes 28.
    return Machine(name, flops, bandwidth, 10e-6, bandwidth * 28 / 80, ram, link, 6e9, 6e9, memory * _GIB)


MACHINES = {
    "4090": _assumed("4090", 24, 140e12, 50e12, 0.9e12, link=25e9, ram=70e9),
    "H100": _assumed("H100", 80, 600e12, 45e12, 3e12, link=50e9, ram=150e9),
}


def named_machine(name: object) -> Machine:
    """Return the machine for a name such as "4090", "RTX 4090" or "h100"."""
    key = re.sub(r"NVIDIA|GEFORCE|RTX|[-_\s]", "", str(name).upper())
    if key not in MACHINES:
        raise ValueError(f"machine={name!r} is unknown. Use {' or '.join(map(repr, MACHINES))}, or leave it out.")
    return MACHINES[key]


def cores() -> int:
    """Count the physical cores that this process may run on."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def nominal_machine(device_memory: int, cores: int) -> Machine:
    """Return the speeds to expect beside a device of this size, for a process with so many cores. It times nothing."""
    like = MACHINES["H100" if device_memory >= tuning.LARGE_DEVICE else "4090"]
    return replace(like, ram_bandwidth=min(cores * _RAM_PER_CORE, MACHINES["H100"].ram_bandwidth))


def nominal_cpu(cores: int) -> Machine:
    """The same where the CPU computes, with a modest disk."""
    flops: dict[Arithmetic, float] = dict.fromkeys(MACHINES["4090"].flops, cores * _FLOPS_PER_CORE)
    ram = cores * _RAM_PER_CORE
    return Machine("cpu", flops, ram, 10e-6, ram / 3, ram, float("inf"), 2e9, 2e9)


@cache
def measure_machine(device: torch.device, folder: Path | None = None) -> Machine:
    """Time this machine for a few seconds. Without a `folder`, the disk counts as infinitely fast."""
    if folder is not None:
        read, write = _disk_speeds(folder)
        return replace(measure_machine(device), disk_read=read, disk_write=write)
    # Once glibc has freed a block this large, it reuses smaller ones without page faults, as it does in training.
    torch.empty(30 * MIB, dtype=torch.uint8, device="cpu")
    with torch.inference_mode(False), torch.enable_grad():
        flops: dict[Arithmetic, float] = {
            "matmul16": _matmul(device, torch.bfloat16),
            "matmul32": _matmul(device, torch.float32),
            "attention16": _attention(device, torch.bfloat16),
            "attention32": _attention(device, torch.float32),
        }
        speeds = {
            "device_bandwidth": _bandwidth(device),
            "launch": _launch(device),
            "stock_update": _update(device),
            "ram_bandwidth": _update(torch.device("cpu"), fused=True),
        }
    unlimited = float("inf")
    link, memory = unlimited, None
    if device.type != "cpu":
        link, memory = _link(device), torch.accelerator.get_memory_info(device.index)[1]
    return Machine(
        "this machine", flops, link=link, disk_read=unlimited, disk_write=unlimited, device_memory=memory, **speeds
    )


def _seconds(action: Callable[[], object], device: torch.device) -> float:
    """Return the median time of `action`, after one call to warm up."""
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < _SECONDS:
        start = time.perf_counter()
        action()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - start)
    return median(times[1:])


def _noise(*shape: int, device: torch.device, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Chips run faster on zeros. This leaves the user's random numbers alone."""
    return torch.randn(shape, generator=torch.Generator(), device="cpu").to(device, dtype)


def _copies(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Cycle through more copies than a cache holds."""
    return cycle([tensor.clone() for _ in range(max(3, 96 * MIB // tensor.nbytes))])


def _matmul(device: torch.device, dtype: torch.dtype) -> float:
    """A linear layer's three products. As in a model, its weight comes from memory and not from a cache."""
    rows, width = (384, 1024) if device.type == "cpu" else (4096, 4096)
    x, grad = (_noise(rows, size, device=device, dtype=dtype) for size in (width, 2 * width))
    weights = _copies(_noise(2 * width, width, device=device, dtype=dtype))

    def layer() -> object:
        return x @ next(weights).T, grad @ next(weights), torch.mm(grad.T, x, out=next(weights))

    return 12 * rows * width**2 / _seconds(layer, device)


def _attention(device: torch.device, dtype: torch.dtype) -> float:
    tokens, heads = (512, 8) if device.type == "cpu" else (4096, 32)
    query = _noise(1, heads, tokens, 64, device=device, dtype=dtype).requires_grad_()

    def attend() -> None:
        torch.autograd.grad(F.scaled_dot_product_attention(query, query, query, is_causal=True), query, query)

    return 7 * query.numel() * tokens / _seconds(attend, device)


def _bandwidth(device: torch.device) -> float:
    """A mix of elementwise kernels. They write to memory that exists, so that no page faults are timed."""
    x = _noise(MIB // 2 if device.type == "cpu" else 4 * MIB, device=device)
    wide, narrow = _copies(x), _copies(x.bfloat16())

    def kernels() -> None:
        torch.mul(next(narrow).copy_(next(wide)), next(narrow), out=next(narrow))
        torch.sigmoid(next(wide).copy_(next(narrow)), out=next(wide))

    return 26 * len(x) / _seconds(kernels, device)


def _launch(device: torch.device) -> float:
    """Tiny layers under autocast, with their Python and their views. Each has ten kernels, with those of backward."""
    x, weight = (torch.ones(shape, device=device, requires_grad=True) for shape in ((1, 2, 8), (8, 8)))

    def layers() -> None:
        y = x
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
            for _ in range(10):
                y = F.silu(F.linear(y, weight)) * 0.1
        torch.autograd.grad(y, (x, weight), y)

    return _seconds(layers, device) / 100


def _update(device: torch.device, **options: bool) -> float:
    """Return the bytes that AdamW must move, over the time it takes. It reads four tensors and writes three."""
    params = [torch.ones(2 * MIB, device=device, requires_grad=True) for _ in range(8)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = torch.optim.AdamW(params, **options)  # type: ignore[arg-type]
    return 7 * sum(param.nbytes for param in params) / _seconds(optimizer.step, device)


def _link(device: torch.device) -> float:
    source = torch.zeros(64 * MIB, dtype=torch.uint8, device="cpu", pin_memory=True)
    target = torch.empty_like(source, device=device)
    return source.nbytes / _seconds(lambda: target.copy_(source, non_blocking=True), device)


def _disk_speeds(folder: Path) -> tuple[float, float]:
    """Return the speeds of reading and writing a file without a name, in the folder or its nearest existing parent."""
    folder = next(each for each in (folder, *folder.absolute().parents) if each.is_dir())
    try:
        with tempfile.TemporaryFile(dir=folder) as file, mmap.mmap(-1, _DISK_PIECE, access=mmap.ACCESS_COPY) as buffer:
            with suppress(OSError, AttributeError, ImportError):  # Not every system has direct I/O.
                import fcntl

                fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
                buffer.madvise(mmap.MADV_HUGEPAGE)
            buffer.write(os.urandom(_DISK_PIECE))

            def speed(transfer: Callable[..., int]) -> float:
                start = time.perf_counter()
                with ThreadPoolExecutor(_DISK_THREADS) as threads:
                    offsets = range(0, _DISK_FILE, _DISK_PIECE)
                    moved = sum(threads.map(lambda offset: transfer(file.fileno(), [buffer], offset), offsets))
                os.fsync(file.fileno())
                return moved / (time.perf_counter() - start)

            speed(os.pwritev)  # The first write also allocates.
            return speed(os.preadv), speed(os.pwritev)
    except OSError as error:
        raise ValueError(
            f"Can't measure the disk in {str(folder)!r}: {error.strerror}. Give a writable folder, or name a machine."
        ) from error
