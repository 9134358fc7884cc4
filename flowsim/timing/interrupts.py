"""Keeps Ctrl-C from interrupting a run at a bad moment."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def deferring_ctrl_c(ask_to_stop: Callable[[], None]) -> Iterator[None]:
    """Hold back Ctrl-C until the block ends, and call `ask_to_stop` so that it ends soon.

    A second Ctrl-C is raised at once, in case a step hangs.
    """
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
