"""Runs the stock Trainer on the simulated devices."""

from typing import Any, Literal

import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy

from tests.sim import device_module
from tests.sim.control import install


class SimAccelerator(Accelerator):
    """Takes ``devices`` as a count or as a list of indices."""

    def __init__(self) -> None:
        install()

    def setup_device(self, device: torch.device) -> None:
        if device.type != "sim":
            raise ValueError(f"Expected a sim device, got {device}. Pass strategy=tests.sim.single_device().")
        torch.accelerator.set_device_index(device)

    def teardown(self) -> None:
        pass

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        return torch.accelerator.memory_stats(device)

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> list[int]:
        count = device_module.device_count()
        if not isinstance(devices, list):
            devices = list(range(count if int(devices) == -1 else int(devices)))
        if not devices or not set(devices) <= set(range(count)):
            raise ValueError(f"Asked for sim devices {devices}, but there are {count}.")
        return devices

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("sim", index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        return device_module.device_count()

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "sim"


def single_device(index: int = 0) -> SingleDeviceStrategy:
    """Return the stock strategy on a sim device. Left to choose, Lightning puts unknown accelerators on the CPU."""
    install()
    return SingleDeviceStrategy(torch.device("sim", index))


def mixed_precision(precision: Literal["16-mixed", "bf16-mixed"], **scaler_options: Any) -> MixedPrecision:
    """Return the stock plugin for the sim devices. Left to choose, Lightning autocasts for CUDA."""
    install()
    scaler = torch.amp.GradScaler("sim", **scaler_options) if precision == "16-mixed" else None
    return MixedPrecision(precision, "sim", scaler)


def stock(precision: Any = "32-true", index: int = 0) -> dict[str, Any]:
    """Return the arguments for a reference run: ``Trainer(**stock("bf16-mixed"), max_steps=3)``."""
    arguments = {"accelerator": SimAccelerator(), "devices": [index], "strategy": single_device(index)}
    if precision.endswith("-mixed"):
        return {**arguments, "plugins": [mixed_precision(precision)]}
    return {**arguments, "precision": precision}
