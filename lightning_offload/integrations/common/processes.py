"""The processes of a data-parallel run: how many, on which devices, and their collectives."""

from contextlib import AbstractContextManager, closing
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from lightning_offload.compat import lightning as compat
from lightning_offload.engine import Engine, Settings
from lightning_offload.integrations.common.building import make_engine
from lightning_offload.planning.result import Plan

CPU = torch.device("cpu")
# The Trainer's ParallelStrategy or Fabric's comes next in the MRO.
_Parallel: Any = object


class Processes(_Parallel):
    """The part of a strategy that has one process for each replica of the model, which may span several devices."""

    def __init__(self, settings: Settings, devices_per_replica: int | None, timeout: timedelta) -> None:
        if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
            raise ValueError(f"timeout must be a positive datetime.timedelta, but it is {timeout!r}.")
        if devices_per_replica is not None and (type(devices_per_replica) is not int or devices_per_replica < 1):
            raise ValueError(f"devices_per_replica must be a positive whole number, but it is {devices_per_replica!r}.")
        super().__init__()
        self._settings, self._devices_per_replica, self._timeout = settings, devices_per_replica, timeout
        self._num_nodes = 1
        self.engine: Engine | None = None

    @property
    def plan(self) -> Plan | None:
        """The plan in force, or that of the last run."""
        return None if self.engine is None else self.engine.plan

    def _own_settings(self) -> Settings:
        own, first = (
            [each.index for each in self.replicas[rank] if each.type != "cpu"] for rank in (self.local_rank, 0)
        )
        return self._settings.for_replica(own, first)

    def _engine_before_run(self, show_progress: bool) -> AbstractContextManager[Engine]:
        """Return an engine that keeps building and loading within the budget, while there is no model to run."""
        return closing(make_engine(self._own_settings(), [CPU], self.num_processes, show_progress))

    @property
    def num_nodes(self) -> int:
        return self._num_nodes

    @num_nodes.setter
    def num_nodes(self, count: int) -> None:
        self._num_nodes = count  # Fabric sets this name itself.

    @property
    def replicas(self) -> list[list[torch.device]]:
        """The devices of each replica on this node."""
        devices = self.parallel_devices or [CPU]
        size = self._devices_per_replica or (1 if devices[0].type == "cpu" else len(devices))
        if len(devices) % size:
            raise ValueError(f"devices_per_replica={size} doesn't divide the {len(devices)} devices. Change either.")
        return [devices[start : start + size] for start in range(0, len(devices), size)]

    @property
    def num_processes(self) -> int:
        return len(self.replicas)

    @property
    def root_device(self) -> torch.device:
        return self.replicas[self.local_rank][0]

    @property
    def is_distributed(self) -> bool:
        return self.num_nodes * self.num_processes > 1

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any] | None:
        replicas = self.num_nodes * self.num_processes
        return {"num_replicas": replicas, "rank": self.global_rank} if self.is_distributed else None

    # A single replica ignores the cluster, as the stock single-device strategy does.

    @property
    def local_rank(self) -> int:
        return super().local_rank if self.is_distributed else 0

    @property
    def global_rank(self) -> int:
        return super().global_rank if self.is_distributed else 0

    @property
    def world_size(self) -> int:
        return super().world_size if self.is_distributed else 1

    @property
    def collective_device(self) -> torch.device:
        return self.root_device if self._backend != "gloo" else CPU

    @property
    def _backend(self) -> str:
        return dist.Backend.default_device_backend_map.get(self.root_device.type, "gloo")

    def set_world_ranks(self) -> None:
        if self.is_distributed:
            DDPStrategy.set_world_ranks(self)

    _set_world_ranks = set_world_ranks  # Fabric's name for it.

    def _configure_launcher(self) -> None:
        if self.is_distributed:
            compat.use_subprocess_launcher(self, self.num_processes, self.num_nodes)

    def setup_environment(self) -> None:
        super().setup_environment()
        if self.is_distributed:
            assert self.cluster_environment is not None
            self.set_world_ranks()
            device = self.collective_device
            device_id = None if device == CPU else device
            compat.init_process_group(
                self.cluster_environment, self._backend, device_id=device_id, timeout=self._timeout
            )

    def barrier(self, name: str | None = None) -> None:
        if self._connected:
            dist.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        objects = [obj]
        if self._connected:
            dist.broadcast_object_list(objects, src, device=self.collective_device)
        return objects[0]

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not self._connected or not isinstance(tensor, Tensor):
            return tensor
        return compat.all_reduce(tensor.to(self.collective_device), group, reduce_op).to(tensor.device)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if not self._connected:
            return tensor
        return super().all_gather(tensor.to(self.collective_device), group, sync_grads).to(tensor.device)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return super().reduce_boolean_decision(decision, all) if self._connected else decision

    @property
    def _connected(self) -> bool:
        return self.is_distributed and dist.is_initialized()
