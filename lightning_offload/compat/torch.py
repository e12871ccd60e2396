"""Every private name of torch that the package uses. tests/compat/test_torch.py has a test for each."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch, _pytree

_C: Any = torch._C

# Containers and foreach kernels

tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
foreach_norm, foreach_mul_ = torch._foreach_norm, torch._foreach_mul_
foreach_clamp_min_, foreach_clamp_max_ = torch._foreach_clamp_min_, torch._foreach_clamp_max_

# Tensors without values

FakeTensor, FakeTensorMode = fake_tensor.FakeTensor, fake_tensor.FakeTensorMode
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


@contextmanager
def fake_failures_unlogged() -> Iterator[None]:
    """An operator that fails on fake tensors logs a traceback before it raises."""
    logger = logging.getLogger(fake_tensor.__name__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


# Modes

TorchDispatchMode = _python_dispatch.TorchDispatchMode
no_torch_function = _C.DisableTorchFunction
function_modes_are_on: Callable[[], bool] = _C._is_torch_function_mode_enabled
in_dispatch_mode: Callable[[], int] = _C._len_torch_dispatch_stack
in_transform: Callable[[], bool] = _C._are_functorch_transforms_active
outside_transforms = temporarily_clear_interpreter_stack
_frame_callback = _C._dynamo.eval_frame.get_eval_frame_callback
_VERSIONING = _C.DispatchKey.ADInplaceOrView


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode that leaves torch.compile working inside it."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class _Thread(threading.local):
    depth = 0


thread = _Thread()


class internal:
    """Mark the engine's own code: it meets no torch function mode and none of the engine's guards."""

    __slots__ = ("_off",)

    def __enter__(self) -> None:
        self._off = no_torch_function()
        self._off.__enter__()
        thread.depth += 1

    def __exit__(self, *_: object) -> None:
        thread.depth -= 1
        self._off.__exit__(None, None, None)


class plain_torch:
    """Like `internal`, and also free of autograd, autocast, transforms and whatever else the user has turned on.

    It is entered thousands of times a step, so it undoes only what is on.
    """

    __slots__ = ("_had_grad", "_contexts")

    def __enter__(self) -> None:
        self._had_grad = torch.is_grad_enabled()
        self._contexts: list[Any] = []
        if not _C._is_torch_function_all_disabled():
            self._enter(no_torch_function())
        if in_dispatch_mode():
            self._enter(_python_dispatch._disable_current_modes())
        if torch.is_inference_mode_enabled():
            self._enter(torch.inference_mode(False))
        if _C._is_any_autocast_enabled():
            self._enter(_C._DisableAutocast())
        if in_transform():
            self._enter(outside_transforms())
            self._enter(_C._DisableFuncTorch())
        if _C._dispatch_tls_is_dispatch_key_excluded(_VERSIONING):
            # Inside a dispatch mode this is off, and a detached tensor would lose its version counter.
            self._enter(_C._SetExcludeDispatchKeyGuard(_VERSIONING, False))
        _C._set_grad_enabled(False)
        thread.depth += 1

    def _enter(self, context: Any) -> None:
        context.__enter__()  # Before the next is made: some take effect in their constructor.
        self._contexts.append(context)

    def __exit__(self, *_: object) -> None:
        thread.depth -= 1
        _C._set_grad_enabled(self._had_grad)  # First, or a function mode would hear of it.
        while self._contexts:
            self._contexts.pop().__exit__(None, None, None)


@contextmanager
def unmarked() -> Iterator[None]:
    """Let the code inside meet guards as the user's does, even if the engine runs it."""
    depth, thread.depth = thread.depth, 0
    try:
        with _C._EnableTorchFunction():
            yield
    finally:
        thread.depth = depth


def switch_function_mode(mode: TorchFunctionMode, on: bool) -> None:
    """Put a mode on this thread's stack or take it off, wherever it stands there."""
    stack = torch.overrides._get_current_function_mode_stack()
    if on == (mode in stack):
        return
    for _ in stack:
        torch.overrides._pop_mode()
    for each in [*stack, mode] if on else [each for each in stack if each is not mode]:
        torch.overrides._push_mode(each)


def never_compiled(function: Any) -> Any:
    """Like `torch.compiler.disable`, which imports the compiler at once and so takes seconds."""
    return torch._disable_dynamo(function)


def compiler_is_watching() -> bool:
    """Tell whether torch.compile would trace the next Python function that this thread calls."""
    return torch.compiler.is_dynamo_compiling() or _frame_callback() is not None


def is_being_compiled() -> bool:
    """Tell whether the compiler itself is at work on this thread, as opposed to the code that it traces."""
    return torch._guards.CompileContext.try_get() is not None


def is_traced() -> bool:
    """Tell whether tensors carry more than their values here: under a transform, forward AD or `jit.trace`."""
    return in_transform() or forward_ad._current_level >= 0 or torch.jit.is_tracing()


def operator_schema(operator: Any) -> Any:
    """Return the schema of an overload in `torch.ops`, or None for any other callable."""
    return getattr(operator, "_schema", None)


@contextmanager
def profiler_range(name: str) -> Iterator[None]:
    """Unlike `record_function` this runs no operator, so it costs nothing outside a profile and no mode sees it."""
    label = _C._profiler._RecordFunctionFast(name)
    label.__enter__()
    try:
        yield
    finally:
        with suppress(RuntimeError):  # A profile that has begun meanwhile knows nothing of the range.
            label.__exit__(None, None, None)


# Tensors and storages

TensorBase = _C.TensorBase
version: Callable[[Tensor], int] = attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
storage_id: Callable[[Tensor], int] = _C._storage_id
id_of_storage: Callable[[UntypedStorage], int] = attrgetter("_cdata")
is_wrapper = _python_dispatch.is_traceable_wrapper_subclass
is_transformed: Callable[[Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
CAN_SWAP_MEMORY = hasattr(UntypedStorage, "_swap_data_ptr_")  # From torch 2.12 on.


def owns_memory(tensor: Tensor) -> bool:
    """Tell a tensor with a storage from sparse and transformed ones, and from forward AD's symbolic zeros."""
    return _C._has_storage(tensor) and not is_transformed(tensor) and not tensor._is_zerotensor()


def storage_users(storage: UntypedStorage) -> int:
    """Count the tensors and slices on a storage, among them views, `.data` aliases and those behind NumPy arrays."""
    return _C._storage_Use_Count(storage._cdata) - 1


def tensor_users(tensor: Tensor) -> int:
    """Count the references that C++ holds to a tensor, such as autograd's and TorchScript's."""
    return tensor._use_count() - 1


def swap_memory(first: UntypedStorage, second: UntypedStorage) -> None:
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Exchange the C++ tensors behind two Python objects.

    C++ holds a reference to the Python object while it has any of its own to the tensor, and the swap doesn't carry
    that over. So the caller keeps a view of each alive until it has swapped them back.
    """
    _C._swap_tensor_impl(first, second)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices and values of a sparse tensor that need not be coalesced."""
    return tensor._indices(), tensor._values()


def is_marked_as_parameter(attributes: dict[str, Any]) -> bool:
    """Tell whether `nn.Parameter(tensor)` has made a tensor with these attributes, of a class that isn't torch's."""
    return attributes.pop("_is_param", False)


# Autograd

current_node: Callable[[], Any] = _C._current_autograd_node
backward_id: Callable[[], int] = _C._current_graph_task_id
next_sequence_number: Callable[[], int] = torch.autograd._get_sequence_nr
GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
incoming_hooks: Callable[[Tensor], Any] = attrgetter(GRADIENT_HOOKS[0])
accumulated_hooks: Callable[[Tensor], Any] = attrgetter(GRADIENT_HOOKS[1])
saved_tensor_hooks_are_allowed: Callable[[], bool] = _C._autograd._saved_tensors_hooks_is_enabled


def in_backward() -> bool:
    return backward_id() != -1


def backward_retains_graph() -> bool:
    return _C._autograd._get_current_graph_task_keep_graph()


def in_custom_forward() -> bool:
    """Tell whether the forward of an `autograd.Function` may be running. Under inference mode it always may."""
    return not _C._is_fwd_grad_enabled()


def will_accumulate(node: Any) -> bool:
    """Tell whether this backward adds to the `.grad` of the leaf that `node` accumulates for."""
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:  # This is how it says that autograd.grad wants the gradient returned.
        return False


def run_when_ready(node: Any) -> None:
    """Give a node the priority of autograd's own accumulation, ahead of all other nodes that are ready."""
    node._set_sequence_nr(2**64 - 2)


def apply_untransformed(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return a function's `apply` without the Python that looks through its arguments for transformed tensors."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def custom_function_of(node: Any) -> type | None:
    return getattr(node, "_forward_cls", None)


def is_compiled_function(function: type) -> bool:
    """Tell whether `torch.compile` has made an autograd function, whose backward is then a traced graph."""
    return hasattr(function, "_aot_id")


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def top_saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    return _C._autograd._top_saved_tensors_default_hooks(False)


# Modules

parameters_of: Callable[[nn.Module], Any] = attrgetter("_parameters")
buffers_of: Callable[[nn.Module], Any] = attrgetter("_buffers")
children_of: Callable[[nn.Module], Any] = attrgetter("_modules")
_NO_HOOK = -1  # The id of no hook.
_JIT_IGNORED = "__jit_ignored_attributes__"


def has_backward_hooks(module: nn.Module) -> bool:
    """Tell whether a module has any of its own, or there are some for all modules."""
    return any(module._get_backward_hooks()) or bool(module._get_backward_pre_hooks())


def compiled_child(module: nn.Module) -> nn.Module | None:
    """Return the module inside a wrapper that `torch.compile` has made."""
    children = module._modules
    return children.get("_orig_mod") if isinstance(children, dict) else None


def call_with_hooks(module: nn.Module) -> Callable[..., Any]:
    return module._call_impl


def custom_call(module: nn.Module) -> Any:
    """Return what calling the module runs in place of its hooks and forward, which `Module.compile` sets."""
    return module._compiled_call_impl


def set_custom_call(module: nn.Module, call: Any) -> None:
    name, attributes = "_compiled_call_impl", vars(module)
    # `torch.jit.script` would stumble over the attribute.
    ignored = [each for each in getattr(module, _JIT_IGNORED, []) if each not in (name, _JIT_IGNORED)]
    if call is not None:
        attributes |= {name: call, _JIT_IGNORED: [*ignored, name, _JIT_IGNORED]}
        return
    attributes.pop(name, None)
    attributes[_JIT_IGNORED] = ignored
    if ignored == list(getattr(type(module), _JIT_IGNORED, [])):
        del attributes[_JIT_IGNORED]


def prevent_inlining(module: nn.Module, prevent: bool) -> None:
    """torch.compile goes straight to the forward of a module without hooks. This makes it call the module."""
    hooks = vars(module).get("_forward_hooks_with_kwargs", {})
    if prevent:
        hooks[_NO_HOOK] = True
    else:
        hooks.pop(_NO_HOOK, None)


def apply_to_tensors(module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    """Do what `module.to()` does, which modules such as metrics extend to their other tensors."""
    module._apply(function)


# Optimizers


def put_step_hooks_innermost(optimizer: Optimizer, before: int, after: int) -> None:
    """Make two hooks, by their ids, the last to run before the optimizer's step and the first after it."""
    optimizer._optimizer_step_pre_hooks.move_to_end(before)  # type: ignore[attr-defined]
    optimizer._optimizer_step_post_hooks.move_to_end(after, last=False)  # type: ignore[attr-defined]


def without_step_hooks(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return an optimizer's attributes as they would be with no hook on its step."""
    return attributes | {"_optimizer_step_pre_hooks": {}, "_optimizer_step_post_hooks": {}}


UNSCALE_METHOD = "_unscale_grads_"  # Of a GradScaler: (optimizer, inv_scale, found_inf, allow_fp16).


def scale_on_device(scaler: torch.amp.GradScaler) -> Tensor | None:
    """Return the scaler's scale without waiting for the device."""
    return scaler._get_scale_async()


# Schedulers

LAST_RATES = "_last_lr"  # What `get_last_lr` returns.


def inner_schedulers(scheduler: Any) -> Sequence[Any]:
    """Return those that a sequential or chained scheduler is made of."""
    return getattr(scheduler, "_schedulers", ())


# Deferred logits

no_torch_dispatch = _C._DisableTorchDispatch


def version_if_counted(tensor: Tensor) -> int:
    """Count the edits in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else version(tensor)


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
        _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor
