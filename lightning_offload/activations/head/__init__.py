"""An output layer and its cross-entropy, run in chunks so that the full logits never exist.

Note [Deferred logits]
Deferred logits are a tensor whose memory is not filled yet. They have a place in the autograd graph like any other,
and a recipe for their values: some rows of the layer's input, times the weight, then some pointwise steps.

The shortcut is that cross-entropy works from the recipe, a range of classes at a time, and sends its gradient straight
to the layer's input and weight. Its precondition is that the logits, and all that is derived from them, have only
ever been given to the functions that `tensor.py` lists. Any other use first fills the memory, and runs on that.
Such a use may come after the loss, so backward checks again, and then sends the whole gradient through the logits.

The recipe owns copies of all but the weight. Whoever writes to the weight calls `preserve_deferred` first.
"""

from lightning_offload.activations.head.linear import deferred_linear, preserve_deferred
from lightning_offload.activations.head.tensor import is_deferred

__all__ = ["deferred_linear", "is_deferred", "preserve_deferred"]
