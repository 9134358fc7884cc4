"""Keeps the garbage collector from slowing down work that allocates a great deal."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS_PER_COLLECTION = 300_000


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Raise the collector's thresholds for a block. Scanning a run's rows frees nothing."""
    thresholds = gc.get_threshold()
    if thresholds[0] in (0, _ALLOCATIONS_PER_COLLECTION):  # off, or another run has set it
        yield
        return
    try:
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION, 50, 100)
        yield
    finally:
        gc.set_threshold(*thresholds)
