"""Stop all ranks at the same step when one has passed its budget, so that they can save a checkpoint together."""

import torch.distributed as dist

from lightning_offload.planning.sizes import BudgetError


class Stopping:
    """A rank's wish travels with a reduction that ends the next backward anyway, so it costs one more step."""

    def __init__(self) -> None:
        self.votes = 0  # The ranks that wanted to stop in the last backward.
        self._error: BudgetError | None = None

    @property
    def is_wanted(self) -> bool:
        return self._error is not None

    def agree(self, error: BudgetError | None) -> BudgetError | None:
        """Between two steps: take this rank's error, and return the one that names the most once all ranks know."""
        self._error = error or self._error
        if not self.votes:
            return None
        errors: list[BudgetError | None] = [None] * dist.get_world_size()
        dist.all_gather_object(errors, self._error)
        self.votes, self._error = 0, None
        return max(filter(None, errors), key=lambda each: each.smallest)
