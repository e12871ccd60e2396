"""What ``torch.get_device_module("sim")`` returns: the part of ``torch.cuda`` that torch and the engine use."""

from contextlib import AbstractContextManager, nullcontext

import torch

from tests.sim.build import native

Device = torch.device | str | int | None

Stream = torch.Stream
Event = torch.Event
current_device = torch.accelerator.current_device_index
current_stream = torch.accelerator.current_stream
empty_cache = torch.accelerator.empty_cache
mem_get_info = torch.accelerator.get_memory_info
set_device = torch.accelerator.set_device_index
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize

# torch.utils.checkpoint saves a device's random state only once this is true.
_initialized = True


class _Runtime:
    """The host registration calls of ``torch.cuda.cudart()``, with CUDA's error codes."""

    def cudaHostRegister(self, pointer: int, nbytes: int, flags: int) -> int:
        return native().sim_host_register(pointer, nbytes)

    def cudaHostUnregister(self, pointer: int) -> int:
        return native().sim_host_unregister(pointer)


def cudart() -> _Runtime:
    return _Runtime()


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _lazy_init() -> None:
    """Without this, torch 2.11 takes the devices for unused and skips ``torch.accelerator.synchronize()``."""


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 2


def device(target: Device) -> AbstractContextManager:
    index = target if target is None or isinstance(target, int) else torch.device(target).index
    return torch.accelerator.device_index(index)


def stream(target: torch.Stream | None) -> AbstractContextManager:
    return nullcontext() if target is None else target


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


# The devices draw from the CPU's generator, so that a seeded run equals the CPU's.
def manual_seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


def get_rng_state(device: Device = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(state: torch.Tensor, device: Device = None) -> None:
    torch.set_rng_state(state)
