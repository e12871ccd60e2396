"""The private names of torch that deferred logits need."""

from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

no_torch_function = torch._C.DisableTorchFunction
no_torch_dispatch = torch._C._DisableTorchDispatch
outside_transforms = temporarily_clear_interpreter_stack
in_transform = torch._C._are_functorch_transforms_active
never_compiled = torch._disable_dynamo


def version(tensor: Tensor) -> int:
    """Count the edits in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def without_memory(cls: Any, layout: Tensor, device: torch.device) -> Any:
    """Make a `cls` shaped like `layout`, whose `__torch_dispatch__` also hears when C++ asks for its sizes."""
    tensor = Tensor._make_wrapper_subclass(
        cls,
        layout.shape,
        strides=layout.stride(),
        storage_offset=layout.storage_offset(),
        dtype=layout.dtype,
        device=device,
        dispatch_sizes_strides_policy="sizes",
    )
    # C++ that takes the address before it asks anything gets an error, not a null pointer.
    with no_torch_function():
        torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor
