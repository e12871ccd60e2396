"""Take part in an optimizer's step through its own hooks, so that the user's wrappers and hooks run as ever."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch.optim import Optimizer

from lightning_offload.compat.torch import never_compiled, put_step_hooks_innermost
from lightning_offload.planning.optimizers import traits_of
from lightning_offload.runtime.hook_count import own

# Surrounds what the optimizer's own code does after its closure, and is told whether that can be streamed.
# It gives True if the step was done on entry.
Update = Callable[[Optimizer, bool], AbstractContextManager[bool]]


class StepHooks:
    def __init__(self, optimizer: Optimizer, update: Update) -> None:
        self._update = update
        self._depth = 0  # A subclass's step may call its parent's, which runs the hooks again.
        self._updating = ExitStack()
        self._handles = (
            own(optimizer.register_step_pre_hook(self._before)),
            own(optimizer.register_step_post_hook(self._after)),
        )

    def put_innermost(self, optimizer: Optimizer) -> None:
        put_step_hooks_innermost(optimizer, *(handle.id for handle in self._handles))

    @never_compiled
    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        self._depth += 1
        if self._depth > 1:
            return None
        by_position = len(args) > 1 and callable(args[1])
        closure = args[1] if by_position else kwargs.get("closure")
        is_streamed = len(args) <= 2 and kwargs.keys() <= {"closure"}
        traits = traits_of(optimizer)
        is_streamed = is_streamed and traits is not None and traits.is_ready(optimizer)
        if closure is None:
            self._begin(optimizer, is_streamed)
            return None

        @never_compiled
        def closure_then_update() -> Any:
            self._updating.close()
            self._depth, depth = 0, self._depth  # The closure may step the same optimizer, or raise.
            loss = closure()
            self._depth = depth
            self._begin(optimizer, is_streamed)
            return loss

        if not is_streamed:  # Its code may change weights before it calls the closure.
            self._begin(optimizer, False)
        if by_position:
            return (args[0], closure_then_update, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_update}

    def _begin(self, optimizer: Optimizer, is_streamed: bool) -> None:
        try:
            if self._updating.enter_context(self._update(optimizer, is_streamed)):
                # The optimizer's own code goes on, and finds nothing to do.
                self._hide_parameters(optimizer)
        except BaseException:
            self.reset()
            raise

    def _hide_parameters(self, optimizer: Optimizer) -> None:
        traits = traits_of(optimizer)
        if traits is not None and traits.counts_in_groups:
            for group in optimizer.param_groups:
                self._updating.callback(group.update, params=group["params"])
                group["params"] = []
        else:
            self._updating.callback(setattr, optimizer, "param_groups", optimizer.param_groups)
            optimizer.param_groups = []

    @never_compiled
    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._depth -= 1
        if self._depth <= 0:
            self.reset()

    def reset(self) -> None:
        """End a step. An exception from the optimizer's own code skips the hook that would."""
        self._depth = 0
        self._updating.close()

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self.reset()
