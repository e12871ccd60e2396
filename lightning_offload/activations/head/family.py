"""What the logits of one call of the output layer share with all that is derived from them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage

from lightning_offload.activations.head.recipe import Layer, Recipe
from lightning_offload.compat.torch import version_if_counted


@dataclass(eq=False)
class Family:
    """The autograd graph holds this, so it holds no tensor."""

    chunk_bytes: int
    notify: Callable[[bool], None]
    context: Callable[[], AbstractContextManager[Any]]
    members: WeakValueDictionary[int, Tensor] = field(default_factory=WeakValueDictionary)
    following: bool = False  # A listed function is running, so the operators that arrive are its own.
    exposed: bool = False  # An unlisted one has had a member that is in the graph.

    def gradient_is_private(self) -> bool:
        """Tell whether nobody can see the logits' gradient. See Note [Deferred logits]."""
        # backward(inputs=...) retains gradients from C++, without a call that we would hear of.
        return not self.exposed and not any(member.retains_grad for member in self.members.values())


class Source:
    """The layer's operands, for as long as some logits have yet to be computed from them."""

    def __init__(self, layer: Layer) -> None:
        self._layer, self._version = layer, version_if_counted(layer.weight)
        self.shared_weight: Tensor | None = layer.weight

    @property
    def layer(self) -> Layer:
        if self.is_stale():
            raise RuntimeError(
                "The output layer's weight was changed in place before these logits were read. They didn't fit in "
                "memory and had not been computed yet. Read them first, for example with `logits.data`, or change "
                "the weight later."
            )
        return self._layer

    def is_stale(self) -> bool:
        return version_if_counted(self._layer.weight) != self._version

    def copy_weight(self) -> None:
        with torch.inference_mode(self._layer.input.is_inference()), torch.enable_grad():
            self._layer = self._layer._replace(weight=self.layer.weight.clone())
        self._version, self.shared_weight = version_if_counted(self._layer.weight), None


@dataclass(eq=False)
class Memory:
    """The memory that a deferred tensor shares with its views. It has either a source or a storage."""

    source: Source | None
    recipe: Recipe
    layout: Tensor
    storage: UntypedStorage | None = None

    def fill(self, family: Family) -> UntypedStorage:
        if self.storage is None:
            assert self.source is not None
            layer = self.source.layer
            family.notify(False)
            with family.context():
                values = self.recipe.values(layer)
                if values.stride() != self.layout.stride():
                    values = values.new_empty_strided(values.shape, self.layout.stride()).copy_(values)
            self.source, self.storage = None, values.untyped_storage()
        return self.storage
