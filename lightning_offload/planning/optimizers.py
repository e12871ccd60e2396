"""Which optimizers can be streamed, and what there is to know about each. None of their packages is imported.

A streamed optimizer's step runs on twins: copies of the optimizer that each see a few tensors, or pieces of them.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_offload.compat.torch import is_wrapper, without_step_hooks
from lightning_offload.compat.torchao import torchao_moment

Group = dict[str, Any]
Class = TypeVar("Class", bound=type[Optimizer])


@dataclass(frozen=True)
class Traits:
    """The update of each tensor depends on its own weights, gradient and state, and on its group's settings, alone."""

    #: So does that of each element, and the state has the weights' shape and dtype: a tensor may be cut anywhere.
    elementwise: bool = False
    #: Or that of each block of so many elements does, and each array of the state has a value for each element, pair
    #: or block. Then a contiguous tensor may be cut between blocks. `traits_of` takes it from `block_of`.
    block: int = 0
    block_of: Callable[[Any], int] = lambda optimizer: 0
    #: It is torch's own, so we may choose its kernel.
    is_torchs: bool = False
    #: It counts steps in its groups or attributes, so the real optimizer's step must still meet its groups.
    counts_in_groups: bool = False
    #: Its state has a Python number "step", which each step raises by one.
    counts_in_state: bool = False
    #: The entries of its state, or their inner tensors, that a step only reads, and that parameters may share.
    constants: Container[str] = ()
    #: It compiles again when a setting changes. The compiler resets the random generators, so no forward may run then.
    compiles: bool = False
    #: It takes a missing gradient for zeros.
    steps_unused: bool = False
    #: What its kernel for the CPU allocates, in multiples of the weights.
    temporaries: int = 3
    #: Whether all this holds for one instance, with its settings.
    holds_for: Callable[[Any], bool] = lambda optimizer: True
    #: Whether its step won't just refuse to run.
    is_ready: Callable[[Any], bool] = lambda optimizer: True
    needs_device: Callable[[Any], bool] = lambda optimizer: False
    #: The attributes in which a twin differs from the optimizer.
    twin_attributes: Callable[[Any], Mapping[str, Any]] = lambda optimizer: {}
    #: A parameter's state as its first step begins, with zeros on the meta device.
    first_state: Callable[[Any, Group, Tensor], dict[str, Any]] | None = None
    #: The bytes of a parameter's state, where neither that nor a step over a tiny parameter would tell.
    state_bytes: Callable[[Any, Group, Tensor], int] | None = None


def _has_no_overrides(optimizer: Any) -> bool:
    """bitsandbytes finds a parameter's own settings by its identity and position, which a twin's doesn't have."""
    manager = optimizer.mng
    return not (manager.pid2config or manager.index2config or manager.module_weight_config_triple)


def _bitsandbytes_state(optimizer: Any, group: Group, param: Tensor) -> dict[str, Any]:
    sample = torch.empty_like(param, device="meta")
    twin: Any = twin_of(optimizer, [group | {"params": [sample]}], defaultdict(dict))
    twin.init_state(group, sample, 0, 0)
    # The twin's tables have followed the sample to the meta device.
    tables = {name: optimizer.name2qmap[table] for name, table in _TABLES.items() if name in twin.state[sample]}
    return twin.state[sample] | tables


def _torchao_state(optimizer: Any, group: Group, param: Tensor) -> dict[str, Any]:
    state: dict[str, Any] = {"step": torch.zeros((), device="cpu")}
    for name in ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 2 + bool(group["amsgrad"])]:
        new = partial(torchao_moment, optimizer, signed=name == "exp_avg")
        state[name] = new(torch.empty_like(param, device="meta"))
        if hasattr(state[name], "qmap"):
            state[name].qmap = new(torch.empty(math.lcm(4096, optimizer.block_size), device="cpu")).qmap
    return state


def _bytes_of(first_state: Callable[..., dict[str, Any]], *arguments: Any) -> int:
    arrays = [each for each in first_state(*arguments).values() if isinstance(each, Tensor) and each.dim()]
    inner = ([getattr(x, name) for name in x.__tensor_flatten__()[0]] if is_wrapper(x) else [x] for x in arrays)
    return sum(each.nbytes for tensors in inner for each in tensors)


_TORCH = Traits(elementwise=True, is_torchs=True)
_TABLES = {"qmap1": "dynamic", "qmap2": "udynamic"}
_BITSANDBYTES = Traits(
    block_of=lambda each: 0 if each.args.max_unorm else 256,
    counts_in_state=True,
    constants=tuple(_TABLES),
    temporaries=8,
    holds_for=_has_no_overrides,
    # Paging is offloading of its own. It moves its tables to the device of each parameter that it meets.
    twin_attributes=lambda each: {"initialized": True, "is_paged": False, "name2qmap": dict(each.name2qmap)},
    first_state=_bitsandbytes_state,
    state_bytes=partial(_bytes_of, _bitsandbytes_state),
)
_TORCHAO = Traits(
    block_of=lambda each: each.block_size,
    constants=("qmap",),
    compiles=True,
    # Stochastic rounding draws from the generator that dropout uses, in the order of the parameters.
    holds_for=lambda each: not each.bf16_stochastic_round,
    first_state=_torchao_state,
    state_bytes=partial(_bytes_of, _torchao_state),
)
_SCHEDULE_FREE = Traits(
    elementwise=True,
    counts_in_groups=True,
    is_ready=lambda each: each.param_groups[0]["train_mode"],
    state_bytes=lambda each, group, param: (2 if "betas" in group else 1) * param.numel() * param.element_size(),
)
_LION = Traits(elementwise=True, state_bytes=lambda each, group, param: param.numel() * param.element_size())
# By the start of the module's name, and the class's name.
_KNOWN: dict[str, dict[str, Traits]] = {
    "torch.optim": {
        **dict.fromkeys("Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD".split(), _TORCH),
        **dict.fromkeys(("Adafactor", "Muon"), Traits(is_torchs=True)),
    },
    "torchao.optim": dict.fromkeys("Adam8bit AdamW8bit Adam4bit AdamW4bit AdamFp8 AdamWFp8".split(), _TORCHAO),
    "bitsandbytes.optim": {
        **dict.fromkeys(("Optimizer1State", "Optimizer2State"), _BITSANDBYTES),
        "AdEMAMix": replace(_BITSANDBYTES, block_of=lambda each: 0),
    },
    "schedulefree": dict.fromkeys(("AdamWScheduleFree", "RAdamScheduleFree", "SGDScheduleFree"), _SCHEDULE_FREE),
    "lion_pytorch.lion_pytorch": {
        "Lion": replace(_LION, needs_device=lambda each: "triton" in each.update_fn.__module__)
    },
    "lion_pytorch.foreach": {"Lion": _LION},
    "lion_pytorch.cautious_lion": {"Lion": replace(_LION, elementwise=False)},
}
_DECLARED: WeakKeyDictionary[type, Traits] = WeakKeyDictionary()
_STEP = "step_of_twin"
# A subclass may have these of its own, since no step calls them.
_OUTSIDE_THE_STEP = frozenset(
    """__init__ __repr__ __getstate__ __setstate__ __module__ __doc__ __annotations__ __dict__ __weakref__
    __firstlineno__ __static_attributes__ state_dict load_state_dict zero_grad add_param_group""".split()
)


def register_optimizer(cls: Class, *, elementwise: bool = False) -> Class:
    """Declare that an optimizer treats each tensor on its own, so that it is streamed. It also works as a decorator.

    Args:
        cls: Its step meets the conditions in docs/optimizers.md.
        elementwise: It even treats each element on its own, so that a tensor may be cut into flat pieces.
    """
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise TypeError(f"register_optimizer got {cls!r}. Pass the class itself, a subclass of torch.optim.Optimizer.")
    return declare(cls, Traits(elementwise, counts_in_groups=True))


def declare(cls: Class, traits: Traits) -> Class:
    _DECLARED[cls] = traits
    return cls


def traits_of(optimizer: Optimizer) -> Traits | None:
    """Return None unless the step is exactly that of a known class. A subclass or a patch may have changed anything."""
    traits = _traits_of_class(type(optimizer))
    if traits is None or any(group.get("differentiable") for group in optimizer.param_groups):
        return None
    if not traits.holds_for(optimizer):
        return None
    return replace(traits, block=block) if (block := traits.block_of(optimizer)) else traits


def is_streamed(optimizer: Optimizer) -> bool:
    return traits_of(optimizer) is not None


def _traits_of_class(cls: Any) -> Traits | None:
    for depth, base in enumerate(cls.__mro__):
        package = next((name for name in _KNOWN if f"{base.__module__}.".startswith(f"{name}.")), "")
        if (traits := _DECLARED.get(base) or _KNOWN.get(package, {}).get(base.__name__)) is None:
            continue
        own = {name for each in cls.__mro__[:depth] for name in vars(each)} - _OUTSIDE_THE_STEP - {"step"}
        if any(hasattr(base, name) for name in own) or bare_step(cls) is not bare_step(base):
            return None
        modules = [_module_of(each) for each in _wrappers(cls.step)]
        is_patched = not modules[-1].startswith(package) or any(not name.startswith("torch.") for name in modules[:-1])
        return traits if base in _DECLARED or not is_patched else None
    return None


def _wrappers(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _module_of(function: Any) -> str:
    # A wrapper takes over a function's name, but not its globals.
    return getattr(function, "__globals__", {}).get("__name__", "")


def bare_step(cls: type[Optimizer]) -> Callable[..., Any]:
    """Return a class's step without the wrappers that run the hooks. A declared class keeps its own decorators."""
    is_declared = any(base in _DECLARED for base in cls.__mro__)
    return inspect.unwrap(cls.step, stop=lambda each: is_declared and _module_of(each) != Optimizer.__module__)


def twin_of(optimizer: Optimizer, groups: list[Group], state: Mapping[Tensor, Any]) -> Optimizer:
    """Return a copy of an optimizer, without its hooks, for other groups and state."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(without_step_hooks(vars(optimizer)), state=state, param_groups=groups)
    if traits := _traits_of_class(type(optimizer)):
        vars(twin).update(traits.twin_attributes(optimizer))
    vars(twin).setdefault(_STEP, bare_step(type(optimizer)))  # As it is now: a patch may come before a late update.
    return twin


def run_twin(twin: Optimizer) -> None:
    with torch.no_grad():
        vars(twin)[_STEP](twin)


def is_twin(optimizer: Optimizer) -> bool:
    return _STEP in vars(optimizer)
