"""The stalled checks of one queue.

Every worker checks on its own timer, but a check silences the others for one interval, so
the worker that checked last goes on checking until it stops. A check can only recover a job
whose lock has lapsed, so the script runs only while there is such a job; at other times the
checks are merely counted.
"""

from collections.abc import Callable
from dataclasses import dataclass

from flowsim.client.connection import QueueLink
from flowsim.hosts.idling import Chore, Idling
from flowsim.record.traces import JobTrace, QueueTrace
from flowsim.support.bullmq_constants import PAUSE_AFTER_AN_ERROR
from flowsim.timing.clock import Clock, Timer, next_tick


@dataclass(eq=False)
class Checker:
    """One worker's stalled check, which is due at `since` and then each `interval`."""

    worker: str
    since: int
    interval: int
    check: Callable[[], bool]  # returns False if Redis turned it down


class StallChecks:
    """How a queue's stalled checks are run. This base class runs none."""

    def join(self, checker: Checker) -> None:
        """Start a worker's checks."""

    def leave(self, checker: Checker) -> None:
        """Stop a worker's checks."""

    def endanger(self, job: JobTrace, renewed_at: int, expiry: int) -> None:
        """Watch an active job whose lock is not being renewed."""

    def forget(self, job: JobTrace) -> None:
        """Stop watching a job, whose lock is renewed again or has been released."""


class EveryStallCheck(StallChecks):
    """Runs each check, since an application's workers may stall too, and see what checks leave."""

    def __init__(self, idling: Idling, queue: QueueTrace, clock: Clock) -> None:
        self._idling = idling
        self._queue = queue
        self._clock = clock
        self._timers: dict[Checker, Chore] = {}

    def join(self, checker: Checker) -> None:
        self._set(checker, max(checker.since, self._clock.now), checker.interval)

    def leave(self, checker: Checker) -> None:
        chore = self._timers.pop(checker)
        chore.cancel()
        checker.since = chore.time  # an error may have delayed the next check

    def _set(self, checker: Checker, time: int, period: int) -> None:
        def check() -> None:
            wait = checker.interval + (0 if checker.check() else PAUSE_AFTER_AN_ERROR)
            self._set(checker, self._clock.now + wait, wait)

        self._timers[checker] = self._idling.tick(
            self._queue, checker.worker, "stalled check", time, period, check
        )


class StallWatch(StallChecks):
    """Runs a check only when it could find a stalled job, and counts off the others."""

    def __init__(self, clock: Clock, link: QueueLink) -> None:
        self._clock = clock
        self._link = link
        self._checkers: dict[Checker, None] = {}
        self._next: tuple[int, Checker] | None = None
        self._first_check = self._last_check = -1
        self._quiet_until = 0
        self._at_risk: dict[JobTrace, tuple[int, int]] = {}  # last renewal and expiry
        self._first_expiry = 0  # of the locks at risk; it may be too early, but never too late
        self._timer: Timer | None = None

    def join(self, checker: Checker) -> None:
        self._count_past_checks()
        self._checkers[checker] = None
        self._consider(checker)
        if self._next == (self._clock.now, checker) and not self._at_risk:
            # A new worker checks before its first fetch, so count that check now.
            self._checked(self._clock.now, checker)
        self._set_timer()

    def leave(self, checker: Checker) -> None:
        self._count_past_checks()
        del self._checkers[checker]
        if self._next is not None and self._next[1] is checker:
            self._next = None
            for other in self._checkers:
                self._consider(other)
        self._set_timer()

    def endanger(self, job: JobTrace, renewed_at: int, expiry: int) -> None:
        self._count_past_checks()
        self._first_expiry = min(self._first_expiry, expiry) if self._at_risk else expiry
        self._at_risk[job] = renewed_at, expiry
        self._set_timer()

    def forget(self, job: JobTrace) -> None:
        if job in self._at_risk:
            del self._at_risk[job]
            self._set_timer()

    def last_check_by(self, time: int) -> tuple[int, int]:
        """The time of the last check up to `time`, and when its `stalled-check` key expired.

        Both are -1 if there had been no check.
        """
        if not 0 <= self._first_check <= time:
            return -1, -1
        interval = self._quiet_until - self._last_check
        last = min(self._last_check, time - (time - self._last_check) % interval)
        return last, last + interval

    def _consider(self, checker: Checker) -> None:
        time = next_tick(checker.since, checker.interval, max(self._quiet_until, self._clock.now))
        if self._next is None or time < self._next[0]:
            self._next = time, checker

    def _count_past_checks(self) -> None:
        if self._next is not None and self._next[0] < self._clock.now:
            time, checker = self._next
            self._checked(time, checker)
            last = next_tick(time, checker.interval, self._clock.now) - checker.interval
            self._checked(last, checker)

    def _checked(self, time: int, checker: Checker) -> None:
        if self._first_check < 0:
            self._first_check = time
        self._last_check = time
        self._quiet_until = time + checker.interval
        self._next = self._quiet_until, checker

    def _set_timer(self) -> None:
        time = None
        if self._next is not None and self._at_risk:
            earliest = max(self._first_expiry, self._clock.now)
            time = next_tick(self._next[0], self._next[1].interval, earliest)
        if self._timer is not None and self._timer.time != time:
            self._timer.cancel()
            self._timer = None
        if self._timer is None and time is not None:
            self._timer = self._clock.at(time, self._check)

    def _check(self) -> None:
        self._timer = None
        self._count_past_checks()
        assert self._next is not None
        # A job stalls only if it still has the mark that the check before this one left on it.
        marked = [job.id for job, (at, _) in self._at_risk.items() if at < self._last_check]
        if marked:
            self._link.command("SADD", "stalled", *marked)
        _, checker = self._next
        self._checked(self._clock.now, checker)
        checker.check()
        self._at_risk = {j: lock for j, lock in self._at_risk.items() if j.state == "active"}
        self._first_expiry = min((expiry for _, expiry in self._at_risk.values()), default=0)
        self._set_timer()
