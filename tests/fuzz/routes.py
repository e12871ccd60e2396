"""The ways in which user code gets at a weight, a gradient or a piece of optimizer state.

An offloaded tensor may be on the CPU where the stock one is on the accelerator. So a route that needs host memory falls
back to `.data`, which means the same.
"""

import copy
import ctypes
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import torch


def _at_address(address, like):
    memory = (ctypes.c_char * (like.numel() * like.element_size())).from_address(address)
    return torch.frombuffer(memory, dtype=like.dtype).as_strided(like.shape, like.stride())


def through_address(tensor):
    """Return a dense tensor's memory as a custom kernel has it, with no link to the tensor."""
    return _at_address(tensor.data_ptr(), tensor) if tensor.is_cpu else tensor.data


def _through_numpy(tensor):
    fits = tensor.is_cpu and tensor.dtype != torch.bfloat16
    return torch.from_numpy(tensor.detach().numpy()) if fits else tensor.data


def _through_storage(tensor):
    storage = tensor.untyped_storage()
    other = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    return other.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def in_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def _rebind(tensor, factor):
    tensor.data = tensor.data * factor


def _restride(tensor, factor):
    tensor.data = (tensor.data * factor).t().contiguous().t()


def _set_item(tensor, factor):
    tensor[...] = tensor * factor


def keep_address(tensor):
    """Return a function that gives the memory at the tensor's present address, for as long as that is its address."""
    if not tensor.is_cpu:
        return lambda: tensor.data
    address = tensor.data_ptr()

    def memory():
        with torch._C.DisableTorchFunction():  # This check must not be what makes an update finish.
            stayed = torch._C.TensorBase.data_ptr(tensor) == address
            return _at_address(address, tensor) if stayed else None

    return lambda: tensor.data if (found := memory()) is None else found


# Each gives another tensor on the same memory, with a version counter of its own.
_UNVERSIONED = {
    "data": lambda tensor: tensor.data,
    "numpy": _through_numpy,
    "storage": _through_storage,
    "dlpack": lambda tensor: torch.from_dlpack(tensor.detach()) if tensor.is_cpu else tensor.data,
}
_VERSIONED = {
    "itself": lambda tensor: tensor,
    "detach": lambda tensor: tensor.detach(),
    "view": lambda tensor: tensor[: (len(tensor) + 1) // 2],
    "parameter": lambda tensor: torch.nn.Parameter(tensor.detach()),
    "as_subclass": lambda tensor: torch.Tensor.as_subclass(tensor, torch.Tensor),
}
ALIASES = _UNVERSIONED | _VERSIONED

READS = ALIASES | {
    "address": through_address,
    "operator": lambda tensor: tensor * 2,
    "norm": lambda tensor: tensor.float().norm(),
    "foreach": lambda tensor: torch._foreach_mul([tensor], 2)[0],
    "aten": torch.ops.aten.clone.default,
    "cat": lambda tensor: torch.cat(tensors=[tensor, tensor]),
    "tolist": lambda tensor: torch.tensor(tensor.tolist(), dtype=torch.float64),
    "constructor": torch.tensor,
    "deepcopy": copy.deepcopy,
    "pickle": lambda tensor: pickle.loads(pickle.dumps(tensor)),
    "torch_save": saved,
    "thread": lambda tensor: in_thread(torch.clone, tensor),
}


def _scaling(alias):
    return lambda tensor, factor: alias(tensor).mul_(factor)


# Autograd notices these, so it refuses them on a weight that a graph has saved.
VERSIONED_WRITES = {name: _scaling(alias) for name, alias in _VERSIONED.items()} | {
    "foreach": lambda tensor, factor: torch._foreach_mul_([tensor], factor),
    "out": lambda tensor, factor: torch.mul(tensor, factor, out=tensor),
    "copy": lambda tensor, factor: tensor.copy_(tensor.cpu() * factor),
    "set_item": _set_item,
}
WRITES = {
    **VERSIONED_WRITES,
    **{name: _scaling(alias) for name, alias in _UNVERSIONED.items()},
    "address": _scaling(through_address),
    "thread": lambda tensor, factor: in_thread(lambda: tensor.data.mul_(factor)),
    "rebind": _rebind,
    "restride": _restride,
}
