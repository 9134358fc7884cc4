"""A progress bar on standard error, for runs that take more than a moment."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock
from time import monotonic
from typing import Any

from flowsim.client.connection import Connection
from flowsim.times import readable

_QUIET_SECONDS = 2
_SECONDS_PER_UPDATE = 0.25


def _is_watched() -> bool:
    """Whether standard error is a terminal or a notebook. In a log, a bar is only noise."""
    is_notebook = type(sys.stderr).__module__.startswith(("ipykernel", "marimo"))
    return is_notebook or (sys.stderr is not None and sys.stderr.isatty())


def progress_bar(total: int, what: str, disable: bool = False, **options: Any) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # or tqdm leaves a thread behind

    Bar.set_lock(RLock())  # its default starts up multiprocessing
    return Bar(
        total=total,
        leave=False,
        miniters=0,
        mininterval=_SECONDS_PER_UPDATE,
        disable=disable or not _is_watched(),
        bar_format="{percentage:3.0f}%|{bar}| {n:,} of {total:,} " + what + "{postfix}",
        **options,
    )


@contextmanager
def showing_progress(connection: Connection) -> Iterator[None]:
    recorder, due = connection.recorder, monotonic() + _QUIET_SECONDS
    bar: Any = None

    def pulse() -> None:
        """tqdm's own pacing would go by virtual time in an application."""
        nonlocal bar, due
        if monotonic() < due:
            return
        if bar is None:
            bar = progress_bar(len(recorder.jobs), "jobs finished", initial=recorder.finished_jobs)
        due = monotonic() + _SECONDS_PER_UPDATE
        bar.total, bar.n = len(recorder.jobs), recorder.finished_jobs
        bar.set_postfix_str(f"virtual time {readable(connection.time)}")

    connection.pulse = pulse if _is_watched() else None
    try:
        yield
    finally:
        connection.pulse = None
        if bar is not None:
            bar.close()
