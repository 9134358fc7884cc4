"""Keeps Ctrl-C and the garbage collector from interrupting a run at a bad moment."""

import gc
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_ALLOCATIONS_PER_COLLECTION = 300_000


@contextmanager
def deferring_ctrl_c(ask_to_stop: Callable[[], None]) -> Iterator[None]:
    """The first Ctrl-C is raised on leaving. A second is raised at once, for a step that hangs."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    deferred: list[FrameType | None] = []

    def defer(number: int, frame: FrameType | None) -> None:
        if deferred:
            deferred.clear()
            handler(number, frame)
        deferred.append(frame)
        ask_to_stop()

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if deferred:
        handler(signal.SIGINT, deferred.pop())


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Nearly all that a run allocates stays alive, so frequent collections find nothing."""
    thresholds = gc.get_threshold()
    if thresholds[0] in (0, _ALLOCATIONS_PER_COLLECTION):  # off, or another run has set it
        yield
        return
    try:
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION, 50, 100)
        yield
    finally:
        gc.set_threshold(*thresholds)
