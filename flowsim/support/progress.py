"""A progress bar on standard error, for runs that take more than a moment."""

import sys
from threading import RLock
from typing import Any

SECONDS_PER_UPDATE = 0.25


def is_watched() -> bool:
    """Whether standard error is a terminal or a notebook. In a log, a bar is only noise."""
    is_notebook = type(sys.stderr).__module__.startswith(("ipykernel", "marimo"))
    return is_notebook or (sys.stderr is not None and sys.stderr.isatty())


def progress_bar(total: int, what: str, disable: bool = False, **options: Any) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # otherwise tqdm leaves a thread running

    Bar.set_lock(RLock())  # the default lock would start multiprocessing's helper process
    return Bar(
        total=total,
        leave=False,
        miniters=0,
        mininterval=SECONDS_PER_UPDATE,
        disable=disable or not is_watched(),
        bar_format="{percentage:3.0f}%|{bar}| {n:,} of {total:,} " + what + "{postfix}",
        **options,
    )
