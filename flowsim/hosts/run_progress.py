"""The progress bar of one run."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

from flowsim.client.connection import Connection
from flowsim.support.progress import SECONDS_PER_UPDATE, is_watched, progress_bar
from flowsim.support.times import readable

_QUIET_SECONDS = 2


@contextmanager
def showing_progress(connection: Connection) -> Iterator[None]:
    recorder, due = connection.recorder, monotonic() + _QUIET_SECONDS
    bar: Any = None

    def pulse() -> None:
        """Update the bar if it is due. tqdm's own timing would read the virtual clock."""
        nonlocal bar, due
        if monotonic() < due:
            return
        if bar is None:
            bar = progress_bar(len(recorder.jobs), "jobs finished", initial=recorder.finished_jobs)
        due = monotonic() + SECONDS_PER_UPDATE
        bar.total, bar.n = len(recorder.jobs), recorder.finished_jobs
        bar.set_postfix_str(f"virtual time {readable(connection.time)}")

    connection.pulse = pulse if is_watched() else None
    try:
        yield
    finally:
        connection.pulse = None
        if bar is not None:
            bar.close()
