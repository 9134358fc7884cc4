"""Lets cleanup run when the process is told to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


def interrupt_on_stop_signals() -> None:
    """Make SIGTERM and SIGHUP act like Ctrl-C, unless they are ignored, as under nohup."""
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)


@contextmanager
def holding_stop_signals(*, interrupt: bool = False) -> Iterator[None]:
    """Deliver a stop signal only once the block has ended.

    With `interrupt`, a signal that would kill the process also makes the block end early.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []

    def hold(number: int, _frame: object) -> None:
        received.append(number)
        if interrupt:
            raise KeyboardInterrupt

    handlers = {
        number: signal.signal(number, hold)
        for number in STOP_SIGNALS
        if (handler := signal.getsignal(number)) == signal.SIG_DFL
        or (callable(handler) and not interrupt)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in dict.fromkeys(received):
            signal.raise_signal(number)
