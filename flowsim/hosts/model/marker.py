"""Wakes the idle workers of one queue.

Node's workers block on the queue's marker, or sleep out a rate limit, and poll every few
seconds in case they missed something. Only a poll that could find something is made here,
at the time when Node would make it, so idle time is free.
"""

from collections.abc import Callable

from flowsim.client.connection import QueueLink
from flowsim.hosts.idling import has_ready_jobs, next_delayed
from flowsim.timing.clock import Clock, Timer, next_tick

LONGEST_BLOCK = 10_000
_WATCHDOG_GRACE = 1000


class IdleWait:
    """An idle worker's blocking read, or its sleep during a rate limit.

    It began at `since`, polls each `period`, and ends at `until` unless that is 0. `wake` gets
    the time that the marker names, or None after a poll.
    """

    __slots__ = ("cut_read", "period", "since", "until", "wake")

    def __init__(
        self, since: int, until: int, period: int, wake: Callable[[int | None], None]
    ) -> None:
        self.since = since
        self.until = until
        self.period = period
        self.wake = wake
        self.cut_read = 0, 0  # the length of the read that an outage has cut, and its end

    @property
    def terms(self) -> tuple[int, int, int]:
        return self.since, self.until, self.period

    def next_poll_when_blocked(self, earliest: int) -> int:
        if self.until >= earliest and self.until:
            return min(self.until, next_tick(self.since + LONGEST_BLOCK, LONGEST_BLOCK, earliest))
        return next_tick((self.until or self.since) + self.period, self.period, earliest)

    def interrupt(self, now: int, reconnects_at: int) -> None:
        """Follow an outage. ioredis resends the read in full, but Node's watchdog may end it."""
        if self.since <= now:  # otherwise it has been cut already
            end = self.next_poll_when_blocked(now)
            length = self.period if end > self.until else (end - self.since - 1) % LONGEST_BLOCK + 1
            self.cut_read = length, end
        length, end = self.cut_read
        self.since = reconnects_at
        self.until = max(reconnects_at, min(reconnects_at + length, end + _WATCHDOG_GRACE))

    def has_given_up(self, now: int) -> bool:
        """Whether Node's watchdog has ended a read that an outage has cut."""
        return self.since > now >= self.cut_read[1] + _WATCHDOG_GRACE

    def next_poll_when_limited(self, earliest: int) -> int:
        return min(self.until, next_tick(self.since + self.period, self.period, earliest))


class Marker:
    """Pops one queue's marker for its blocked workers, and plans the next poll that matters."""

    def __init__(self, clock: Clock, link: QueueLink, is_full: Callable[[], bool]) -> None:
        self._is_full = is_full  # says whether Redis's memory is full
        self._clock = clock
        self._link = link
        self.queue = link.trace
        self._blocked: dict[IdleWait, None] = {}  # longest blocked first, as Redis serves them
        # Grouped by `terms`, since many workers meet a rate limit at the same moment.
        self._limited: dict[tuple[int, int, int], dict[IdleWait, None]] = {}
        self._review_due = False
        self._poll: Timer | None = None

    def block(self, wait: IdleWait) -> None:
        self._blocked[wait] = None
        self._review_soon()

    def sleep_out_limit(self, wait: IdleWait) -> None:
        self._limited.setdefault(wait.terms, {})[wait] = None
        self._review_soon()

    def leave(self, wait: IdleWait) -> None:
        self._blocked.pop(wait, None)
        if wait in (alike := self._limited.get(wait.terms, {})):
            del alike[wait]
            if not alike:
                del self._limited[wait.terms]
        self._review_soon()

    def interrupt(self, wait: IdleWait, reconnects_at: int) -> None:
        wait.interrupt(self._clock.now, reconnects_at)
        self._review_soon()

    def _review_soon(self) -> None:
        if not self._review_due:
            self._review_due = True
            self._clock.after(0, self._review)

    def _review(self) -> None:
        self._review_due = False
        if self._poll is not None:
            self._poll.cancel()
            self._poll = None
        if self._blocked and (popped := self._pop()):
            marker_time = max(int(float(popped[1])) - self._clock.epoch, 0)
            self._wake([next(iter(self._blocked))], marker_time)
        elif self._blocked or self._limited:
            self.queue.on_next_change[self._review_soon] = None
            self._plan_poll()

    def _pop(self) -> list[str]:
        """Pops the marker straight from the engine.

        A blocking connection always finds the new primary, so a failover never denies this.
        """
        return list(self._link.connection.engine.command("ZPOPMIN", self._link.base + "marker"))

    def _wake(self, waits: list[IdleWait], marker_time: int | None) -> None:
        for wait in waits:
            if wait in self._blocked or wait in self._limited.get(wait.terms, ()):
                wait.wake(marker_time)
                self.leave(wait)  # after the wake, so that the next review follows the fetch

    def _plan_poll(self) -> None:
        engine, now = self._link.connection.engine, self._clock.now
        ready = has_ready_jobs(engine, self.queue)
        due = next_delayed(engine, self.queue, self._clock.epoch)
        if not ready and due is None:
            return
        polls = self._blocked_polls(ready, due) if self._blocked else {}
        for alike in self._limited.values():
            wait = next(iter(alike))
            if self.queue.limits_changed_at >= wait.since:
                polls[wait] = wait.next_poll_when_limited(now)
            else:
                polls[wait] = wait.next_poll_when_limited(wait.until if due is None else due)
        if polls:
            time = min(polls.values())
            waits = [wait for wait in polls if polls[wait] == time]
            self._poll = self._clock.at(
                time, lambda: self._wake(self._with_their_groups(waits), None)
            )

    def _with_their_groups(self, waits: list[IdleWait]) -> list[IdleWait]:
        groups = (
            [wait] if wait in self._blocked else self._limited.get(wait.terms, ()) for wait in waits
        )
        return [wait for group in groups for wait in group]

    def _blocked_polls(self, ready: bool, due: int | None) -> dict[IdleWait, int]:
        link, earliest = self._link, self._clock.now
        expecting = (wait for wait in reversed(self._blocked) if wait.until == due)
        if not ready and due is not None and (wait := next(expecting, None)):
            return {wait: due}
        if self._is_full() or link.command("HEXISTS", "meta", "paused") or link.run("isMaxed", ()):
            if due is None:
                return {}
            earliest = max(due, earliest)  # nothing can start, but a poll still promotes
        return {wait: wait.next_poll_when_blocked(earliest) for wait in self._blocked}
