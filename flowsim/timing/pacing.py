"""Keeps the virtual clock from running ahead of real work, such as a query or a thread."""

import time
from collections.abc import Callable, Sequence
from typing import Protocol

from flowsim.support.patches import unpatched

# A call to a server has this long to end before the clock moves at all. A healthy call then takes
# no virtual time, even on a loaded machine. One that waits for a lock costs this only once.
SECONDS_OF_GRACE = 0.5
# After this long with no sign of life, real work is no longer waited for.
SECONDS_OF_SILENCE = 120

# How long one look for news may take.
_SECONDS_FOR_ONE_SOURCE = 0.05
_SECONDS_FOR_EACH_OF_SEVERAL = 0.002


class RealWork(Protocol):
    """The real work of one process."""

    def in_progress(self) -> Sequence[str]:
        """What may be working now, such as "a call to db:5432". Time is not skipped meanwhile."""

    def dormant(self) -> Sequence[str]:
        """What has been quiet for long enough to be skipped past, but may still act."""

    def look(self, seconds: float) -> bool:
        """Wait up to this long for news. If there is any, act on it and return True."""


class Pacing:
    """Lets virtual time pass no faster than real time while any real work is in progress.

    The run is then one that could really happen, and it cannot deadlock on a query that waits for
    a lock which a sleeping job holds.
    """

    def __init__(self) -> None:
        self.sources: list[RealWork] = []
        # Each may hold the clock for calls that have just begun, and returns True if there is news.
        self.before_moving: list[Callable[[], bool]] = []
        self.slowed_by: dict[str, None] = {}  # the work that was in progress while time passed
        self._waiting_since = -1, 0.0  # the virtual time of the latest wait, and when it began

    def dormant(self) -> list[str]:
        return list(dict.fromkeys(work for source in self.sources for work in source.dormant()))

    def wait(self, now: int, next_time: float) -> bool:
        """Wait until the clock may move to `next_time`. Returns True, sooner, if there is news."""
        if any(hold() for hold in self.before_moving):
            return True
        while busy := [source for source in self.sources if source.in_progress()]:
            with unpatched():
                real_now = time.monotonic()
            if self._waiting_since[0] != now:
                self._waiting_since = now, real_now
            left = self._waiting_since[1] + (next_time - now) / 1000 - real_now
            longest = _SECONDS_FOR_ONE_SOURCE if len(busy) == 1 else _SECONDS_FOR_EACH_OF_SEVERAL
            news = [source.look(min(max(left, 0), longest)) for source in busy]
            if left <= 0:  # whatever the news, so that chatter cannot hold the clock for ever
                self.slowed_by |= {work: None for source in busy for work in source.in_progress()}
                return False
            if any(news):
                return True
        return False
