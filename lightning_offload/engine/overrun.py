"""Say what held the memory when a batch passed its budget, and what would help."""

from typing import NamedTuple

from lightning_offload.planning.sizes import BudgetError, Place, format_budget, format_size

_SMALLER_BATCHES = "use smaller batches with accumulate_grad_batches"


class Overrun(NamedTuple):
    """A peak under the leanest plan, and its parts in bytes."""

    place: Place
    limit: int
    peak: int
    base: int
    state: int
    saved: int
    block: str | None  # The one that saves most.
    keeps: bool  # Whether the user has asked to keep all activations.
    whole_logits: bool  # Whether the model seems to have large logits that didn't run in chunks.

    def error(self, smallest: int) -> BudgetError:
        ranked = sorted((holder for holder in self._holders() if holder[0] > 0), reverse=True)
        return BudgetError(
            f"max_memory[{self.place!r}] is {format_size(self.limit)}, which is too small: with all offloaded that can"
            f" be, a batch took {format_size(self.peak)}. That was "
            + ", ".join(f"{format_size(size)} for {name}" for size, name, _ in ranked)
            + f". The smallest budget that works is {format_budget(smallest)}, for batches as large as any so far."
            f" Raise it, or {ranked[0][2]}.",
            self.place,
            smallest,
        )

    def _holders(self) -> list[tuple[int, str, str]]:
        saved = "saved activations" if self.keeps or self.block is None else f"the activations of {self.block!r}"
        rest = ("temporaries of the step", _SMALLER_BATCHES)
        if self.whole_logits:
            rest = (
                "the logits and other temporaries of the step",
                f"{_SMALLER_BATCHES}, or pass the logits to cross-entropy alone, which lets them run in chunks",
            )
        return [
            (self.base, "the process itself and tensors that aren't the model's", "free what the run doesn't need"),
            (self.state, "weights, gradients and optimizer state", "name smaller blocks in no_split_module_classes"),
            (self.saved, saved, 'pass activations="auto"' if self.keeps else _SMALLER_BATCHES),
            (self.peak - self.base - self.state - self.saved, *rest),
        ]
