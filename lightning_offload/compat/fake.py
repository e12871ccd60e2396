"""torch's private names for tensors without values. tests/planning/test_activations.py depends on each."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)

__all__ = ["NEEDS_VALUES", "FakeTensor", "FakeTensorMode", "failures_unlogged"]

NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)


@contextmanager
def failures_unlogged() -> Iterator[None]:
    """An operator that fails on fake tensors logs a traceback before it raises."""
    logger = logging.getLogger(FakeTensor.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
