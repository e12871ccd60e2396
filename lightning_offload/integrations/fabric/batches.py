"""Find the batches in a loop that only shows its forwards and its optimizers' steps.

Note [Batches under Fabric]
The engine changes its plan only at the start of a batch, when no graph refers to the tensors that it moves. So a
forward starts a batch only if each earlier forward's graph is done with: a backward has freed it, nothing refers to it
any more, or every optimizer has stepped since. With several optimizers a batch also lasts for a round of their steps,
so that what is measured for one batch holds for all.
"""

import weakref
from collections import Counter
from collections.abc import Collection, Iterable

from torch import Tensor

from lightning_offload.compat import torch as compat
from lightning_offload.runtime.hook_count import own


class _Graph:
    """A hook on the outputs of one forward. Only their nodes keep it alive."""

    is_done = False

    def __call__(self, *_: object) -> None:
        self.is_done = not compat.backward_retains_graph()


class Batches:
    """See Note [Batches under Fabric]."""

    def __init__(self) -> None:
        self._graphs: list[weakref.ref[_Graph]] = []
        self._steps: Counter[int] = Counter()  # By the id of an optimizer, in the round that is open.

    @property
    def has_graphs(self) -> bool:
        self._graphs = [each for each in self._graphs if (graph := each()) is not None and not graph.is_done]
        return bool(self._graphs)

    def continues(self, training: bool) -> bool:
        """Tell whether a forward belongs to the last batch. If not, it starts the next."""
        if self.has_graphs or (training and max(self._steps.values(), default=0) == 1):
            return True
        self._steps.clear()
        return False

    def note_outputs(self, tensors: Iterable[Tensor]) -> None:
        """Follow the graph behind the outputs of one forward, until it is freed or nothing refers to it."""
        graph = _Graph()
        with compat.internal():
            for tensor in tensors:
                # An edit in place gives a view another node.
                for each in (tensor, compat.base_of(tensor)):
                    if each is not None and each.grad_fn is not None:
                        own(each.grad_fn.register_prehook(graph))
        self._graphs.append(weakref.ref(graph))

    def note_step(self, optimizer: object, optimizers: Collection[object]) -> bool:
        """Tell whether this step ends a round, in which each of the `optimizers` has stepped."""
        self._steps[id(optimizer)] += 1
        if is_last := all(id(each) in self._steps for each in optimizers):
            self._graphs.clear()
            self._steps.clear()
        return is_last
