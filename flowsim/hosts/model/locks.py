"""One worker's job locks.

Node renews locks on a timer for as long as jobs run. Here a lock that would always be
renewed in time is taken for ever, and is cut back to the time that it would really have left
when renewal stops. So a job that runs for a week costs no more than a short one.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from flowsim.client.processing import Processing
from flowsim.hosts.idling import Chore, Idling
from flowsim.hosts.model.stalls import StallChecks
from flowsim.record.traces import JobTrace, QueueTrace
from flowsim.timing.clock import Clock, next_tick

FOR_EVER = 10**14 - 1


def _renew_time(opts: Mapping[str, Any]) -> int:
    return int(opts.get("lockRenewTime") or opts["lockDuration"] // 2)


def first_lock_duration(opts: Mapping[str, Any]) -> int:
    """The duration to fetch jobs with. A first renewal comes within `lockRenewTime`."""
    safe = not opts.get("skipLockRenewal") and _renew_time(opts) < opts["lockDuration"]
    return FOR_EVER if safe else int(opts["lockDuration"])


class Lease:
    """The lock on one start of a job."""

    __slots__ = ("expiry", "for_ever", "job", "set_at", "start", "taken_at", "token")

    def __init__(self, job: JobTrace, token: str, now: int, expiry: int, for_ever: bool) -> None:
        self.job = job
        self.token = token
        self.start = job.starts
        self.taken_at = self.set_at = now
        self.expiry = expiry  # when it lapses if it is not renewed
        self.for_ever = for_ever


class Locks:
    """Keeps a worker's locks without renewing them, by working out what renewal would do."""

    def __init__(
        self, clock: Clock, calls: Processing, stalls: StallChecks, opts: Mapping[str, Any]
    ) -> None:
        self._clock = clock
        self._calls = calls
        self._stalls = stalls
        self.duration: int = opts["lockDuration"]
        self._renews = not opts.get("skipLockRenewal")
        self._taken_for_ever = first_lock_duration(opts) == FOR_EVER
        self._period = max(_renew_time(opts) // 2, 1)
        self.timer_started_at = 0

    def take(self, job: JobTrace, token: str) -> Lease:
        now = self._clock.now
        lease = Lease(job, token, now, now + self.duration, self._taken_for_ever)
        self._stalls.forget(job)
        if not lease.for_ever:
            self._renew_if_in_time(lease)
        return lease

    def extended(self, lease: Lease, duration: int) -> None:
        """Follow a processor's own `extendLock`."""
        lease.set_at = self._clock.now
        lease.expiry = lease.set_at + duration
        lease.for_ever = False
        self._renew_if_in_time(lease)

    def finished(self, lease: Lease) -> None:
        """Note that a script has released the lock."""
        if not lease.for_ever and lease.job.starts == lease.start:
            self._stalls.forget(lease.job)

    def abandon(self, lease: Lease) -> None:
        """Stop renewing a lock that may still be held."""
        if lease.for_ever:
            now, lease.for_ever = self._clock.now, False
            last_tick = next_tick(self.timer_started_at, self._period, now) - self._period
            if last_tick >= self._next_renewal(lease):
                lease.set_at, lease.expiry = last_tick, last_tick + self.duration
            self._calls.extend_locks([lease.job.id], [lease.token], max(lease.expiry - now, 1))
        self._watch(lease)

    def resume(self, leases: Iterable[Lease], stopped_at: int) -> None:
        """Renew again after a break. A tick that fell in the break comes now."""
        if next_tick(self.timer_started_at, self._period, stopped_at) <= self._clock.now:
            self.timer_started_at = self._clock.now
        for lease in leases:
            self._renew_if_in_time(lease)

    def last_renewal(self, taken_at: int, time: int) -> int:
        """When a lock would last have been renewed by `time`, had every renewal been made."""
        tick = time - (time - self.timer_started_at) % self._period
        return tick if tick >= taken_at + self._period else taken_at

    def _watch(self, lease: Lease) -> None:
        if lease.job.starts != lease.start:
            return  # a later start has the job now
        if lease.job.state == "active" and not lease.for_ever:
            self._stalls.endanger(lease.job, lease.set_at, lease.expiry)
        else:
            self._stalls.forget(lease.job)

    def _next_renewal(self, lease: Lease) -> int:
        """When a lock is next renewed. Each tick renews those that are at least a period old."""
        earliest = max(lease.taken_at + self._period, lease.set_at + 1)
        return next_tick(self.timer_started_at, self._period, earliest)

    def _renew_if_in_time(self, lease: Lease) -> None:
        keeps_up = self._renews and self._period < self.duration
        if keeps_up and self._next_renewal(lease) < lease.expiry:
            lost = self._calls.extend_locks([lease.job.id], [lease.token], FOR_EVER)
            lease.for_ever = not lost
        self._watch(lease)


class RenewedLocks(Locks):
    """Locks that are really renewed, since an application can see them or Redis may lose them."""

    def __init__(
        self,
        idling: Idling,
        queue: QueueTrace,
        worker: str,
        clock: Clock,
        calls: Processing[Any],
        opts: Mapping[str, Any],
        housekeep: Callable[[Callable[[], object]], bool],
    ) -> None:
        super().__init__(clock, calls, StallChecks(), opts)
        self._taken_for_ever = False
        self._housekeep = housekeep
        self._set_timer = partial(idling.tick, queue, worker, "renewal")
        self._leases: dict[Lease, None] = {}
        self._timer: Chore | None = None

    def finished(self, lease: Lease) -> None:
        self._leases.pop(lease, None)
        if not self._leases and self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def abandon(self, lease: Lease) -> None:
        lease.job.queue.changed(self._clock.now)
        self.finished(lease)

    def resume(self, leases: Iterable[Lease], stopped_at: int) -> None:
        is_overdue = next_tick(self.timer_started_at, self._period, stopped_at) <= self._clock.now
        super().resume(leases, stopped_at)
        if is_overdue and self._timer is not None:
            self._timer.cancel()
            self._renew()

    def _renew_if_in_time(self, lease: Lease) -> None:
        if self._renews:
            self._leases[lease] = None
            if self._timer is None:
                first = next_tick(self.timer_started_at, self._period, self._clock.now + 1)
                self._timer = self._set_timer(first, self._period, self._renew)

    def _renew(self) -> None:
        due = [each for each in self._leases if each.taken_at + self._period <= self._clock.now]
        if due:
            ids, tokens = [each.job.id for each in due], [each.token for each in due]
            self._housekeep(partial(self._calls.extend_locks, ids, tokens, self.duration))
        self._timer = self._set_timer(self._clock.now + self._period, self._period, self._renew)
