"""Count the hooks that others register. Torch lists no activation's hooks, but numbers all hooks of the process."""

from torch.utils.hooks import RemovableHandle

_own = 0


def own(handle: RemovableHandle) -> RemovableHandle:
    """Leave a hook that was just registered, and that shows user code nothing, out of the count."""
    global _own
    _own += 1
    return handle


def of_others() -> int:
    return RemovableHandle.next_id - _own
