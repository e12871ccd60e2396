"""Cut a model into blocks: modules that get called, each with the tensors that its forward reaches."""

import difflib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from typing import NamedTuple

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import ParametrizationList

from lightning_offload.compat.torch import buffers_of, compiled_child, parameters_of
from lightning_offload.planning import maps
from lightning_offload.planning.sizes import Place, parse_device_map

# These are read or iterated by the module that holds them, never called by the model's own code.
_TENSOR_HOLDERS = (nn.ParameterList, nn.ParameterDict, ParametrizationList)
_MODULE_HOLDERS = (nn.ModuleList, nn.ModuleDict)


class Member(NamedTuple):
    """`module.attr` is the tensor `Layout.tensors[key]`."""

    module: nn.Module
    attr: str
    key: str


@dataclass(frozen=True, eq=False)
class Block:
    """What is brought to a device in one piece when `module` is called."""

    name: str
    module: nn.Module
    members: list[Member]

    @property
    def keys(self) -> list[str]:
        """The block's distinct tensors."""
        return list(dict.fromkeys(member.key for member in self.members))


@dataclass(frozen=True, eq=False)
class Layout:
    """Each distinct tensor under its first name, the blocks in definition order, and all the names of each tensor."""

    tensors: dict[str, Tensor]
    blocks: list[Block]
    names: dict[str, list[str]]

    @cached_property
    def users(self) -> dict[str, list[str]]:
        """The names of the blocks that have each tensor."""
        users: dict[str, list[str]] = {}
        for block in self.blocks:
            for key in block.keys:
                users.setdefault(key, []).append(block.name)
        return users


def split_model(
    model: nn.Module, no_split_module_classes: Iterable[str | type] | None = None, device_map: object = "auto"
) -> Layout:
    """Return the tensors and blocks of `model`. It reads no values, so the model may be on the meta device."""
    tensors: dict[str, Tensor] = {}
    names: dict[str, list[str]] = {}
    keys: dict[int, str] = {}
    known: list[str] = []
    for path, module in model.named_modules(remove_duplicate=False):
        known.append(path)
        for attr, tensor in _direct(module):
            name = _join(path, attr)
            key = keys.setdefault(id(tensor), name)
            tensors[key] = tensor
            names.setdefault(key, []).append(name)
            known.append(name)

    places: dict[str, Place] = {}
    if isinstance(parsed := parse_device_map(device_map), dict):
        maps.check_names(parsed, dict.fromkeys(known))
        places = maps.resolve(parsed, names)
    splitter = _Splitter(model, keys, places, no_split_module_classes)
    return Layout(tensors, list(splitter.blocks("", model, guess=no_split_module_classes is None)), names)


class _Splitter:
    """One walk over one model."""

    def __init__(
        self, model: nn.Module, keys: dict[int, str], places: dict[str, Place], listed: Iterable[str | type] | None
    ) -> None:
        self._keys = keys
        self._places = places
        self._listed = listed is not None
        if listed is None:
            self._no_split: set[str | type] = {name for module in model.modules() for name in _declared(module)}
        else:
            self._no_split = _check_classes(model, listed)
        self._seen: set[nn.Module] = set()
        self._size = cache(self._count_parameters)
        self._has_repeats = cache(self._find_repeats)

    def blocks(self, name: str, module: nn.Module, *, guess: bool, repeated: bool = False) -> Iterator[Block]:
        """Yield the blocks in `module`. With `guess`, repeated modules count as no-split."""
        if module in self._seen:
            return
        self._seen.add(module)
        guess = guess and not _declared(module)
        if not isinstance(module, _MODULE_HOLDERS) or not name:
            whole = self._is_whole(name, module, repeated and guess)
            members = self._members(module.modules() if whole else _own_modules(module))
            if members:
                yield Block(name, module, members)
            if whole:
                return
        repeats = self._repeats(module) if guess else set()
        for child_name, child in module.named_children():
            if not isinstance(child, _TENSOR_HOLDERS):
                yield from self.blocks(_join(name, child_name), child, guess=guess, repeated=child in repeats)

    def _is_whole(self, name: str, module: nn.Module, repeated: bool) -> bool:
        # A LightningModule's steps often call its children and never the module itself.
        if name and (isinstance(module, ScriptModule) or self._is_leaf(module)):
            return True
        if (compiled := compiled_child(module)) is not None:
            return self._is_whole(f"{name}._orig_mod", compiled, repeated)  # The wrapper of torch.compile.
        no_split = any(cls in self._no_split or cls.__name__ in self._no_split for cls in type(module).__mro__)
        if not no_split and not (repeated and not self._has_repeats(module)):
            return False
        keys = (member.key for member in self._members(module.modules()))
        if not self._places or len({self._places[key] for key in keys if key in self._places}) <= 1:
            return True
        if self._listed:
            raise ValueError(
                f"device_map splits {name!r}, but its class {type(module).__name__} is in no_split_module_classes. "
                "Give the whole module one place, or take the class off the list."
            )
        return False

    def _is_leaf(self, module: nn.Module) -> bool:
        """Whether the children are mere helpers, whose tensors `module` may read without calling them."""
        if hasattr(type(module), "get_base_layer"):  # an adapter around one layer
            return True
        own = sum(_direct_size(owner) for owner in _own_modules(module))
        return own > 0 and 2 * own >= self._size(module)

    def _count_parameters(self, module: nn.Module) -> int:
        return _direct_size(module) + sum(self._size(child) for child in module.children())

    def _repeats(self, module: nn.Module) -> set[nn.Module]:
        """The children that look like the layers of a stack."""
        if not isinstance(module, (*_MODULE_HOLDERS, nn.Sequential)):
            return set()
        layers = [
            child
            for child in module.children()
            if self._size(child) and not isinstance(child, _MODULE_HOLDERS) and not self._is_leaf(child)
        ]
        counts = Counter(map(type, layers))
        stack_of_one = isinstance(module, nn.ModuleList) and len(module) == 1
        return {layer for layer in layers if counts[type(layer)] > 1 or stack_of_one}

    def _find_repeats(self, module: nn.Module) -> bool:
        return bool(_declared(module) or self._repeats(module)) or any(map(self._has_repeats, module.children()))

    def _members(self, owners: Iterable[nn.Module]) -> list[Member]:
        return [Member(owner, attr, self._keys[id(tensor)]) for owner in owners for attr, tensor in _direct(owner)]


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _direct(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    # The registries, because named_parameters() can be overridden and costs a generator chain for each module.
    for attr, tensor in chain(parameters_of(module).items(), buffers_of(module).items()):
        if tensor is not None:
            yield attr, tensor


def _direct_size(module: nn.Module) -> int:
    return sum(p.numel() for p in parameters_of(module).values() if p is not None and not is_lazy(p))


def _own_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield `module` and the holders through which it reads tensors itself."""
    yield module
    for child in module.children():
        if isinstance(child, _TENSOR_HOLDERS):
            yield from child.modules()
        elif isinstance(child, _MODULE_HOLDERS):
            yield from _own_modules(child)


def _declared(module: nn.Module) -> Iterable[str]:
    # Not getattr: wrappers forward unknown attributes, and a miss on an nn.Module is slow.
    return vars(module).get("_no_split_modules") or getattr(type(module), "_no_split_modules", None) or ()


def _check_classes(model: nn.Module, listed: Iterable[str | type]) -> set[str | type]:
    wanted: set[str | type] = {listed} if isinstance(listed, str | type) else set(listed)
    classes = {cls for concrete in set(map(type, model.modules())) for cls in concrete.__mro__}
    names = {cls.__name__ for cls in classes}
    # A model's own list may name classes that this configuration doesn't use; users pass such lists on.
    declared = {name for module in model.modules() for name in _declared(module)}
    for missing in sorted(wanted - classes - names - declared, key=str):
        close = difflib.get_close_matches(getattr(missing, "__name__", str(missing)), names, n=1)
        remedy = f"Did you mean {close[0]!r}?" if close else "Use the class names that print(model) shows."
        raise ValueError(f"no_split_module_classes names {missing!r}, but the model has no such module. {remedy}")
    return wanted
