"""Skips BullMQ's own housekeeping while it can have no effect, for each queue by itself.

A real worker polls, renews locks and checks for stalls on timers. A host sets those timers here.
One that could change nothing is parked: it is taken off the clock until its queue changes, and
then fires when it would have if it had kept repeating. So an idle week costs nothing, and a
run ends when only parked timers are left.
"""

from collections.abc import Callable
from typing import Literal

from flowsim.record.traces import QueueTrace
from flowsim.store.base import Engine
from flowsim.support.bullmq_constants import due_at
from flowsim.timing.clock import Clock, Timer, next_tick

# A `poll` is a worker's wait for a job, and `listen` is a wait for events. A `retry` is either of
# those on a connection that keeps failing.
Kind = Literal["poll", "listen", "retry", "renewal", "stalled check"]

_ABOUT_LOCKS = ("renewal", "stalled check")
# The most milliseconds that round trips are assumed to add to one round of housekeeping.
_LONGEST_ROUND_TRIPS = 1000
# A worker that has left a ready job alone for this long is assumed never to take it.
_GIVE_UP_AFTER = 15 * 60_000
_CHECKS_TO_FIND_A_STALL = 3
_POLLS_TO_SETTLE = 10
_NO_EXPIRY, _NO_KEY = -1, -2  # replies of PTTL


def next_delayed(engine: Engine, queue: QueueTrace, epoch: int) -> int | None:
    """When the first delayed job is due."""
    if not queue.counts["delayed"] and not queue.has_lost_keys:
        return None
    first = engine.command("ZRANGE", queue.base + "delayed", 0, 0, "WITHSCORES")
    return due_at(first[1]) - epoch if first else None


def has_ready_jobs(engine: Engine, queue: QueueTrace) -> bool:
    if queue.has_lost_keys:
        return bool(engine.command("EXISTS", queue.base + "wait", queue.base + "prioritized"))
    return queue.counts["waiting"] + queue.counts["prioritized"] > 0


def _has_active_jobs(engine: Engine, queue: QueueTrace) -> bool:
    if queue.has_lost_keys:
        return bool(engine.command("EXISTS", queue.base + "active"))
    return queue.counts["active"] > 0


class Chore:
    """One timer of a worker's housekeeping, which is either on the clock or parked."""

    def __init__(
        self, queue: "_QueueIdling", host: str, kind: Kind, delay: int, action: Callable[[], object]
    ) -> None:
        self.host = host
        self.kind = kind
        self.delay = delay
        self.period = max(delay, 1)  # the length of a round, once its round trips are measured
        self.time = 0
        self.timer: Timer | None = None  # None while it is parked
        self.silences_others = False  # its last stalled check set the `stalled-check` key
        self._queue = queue
        self._action = action

    def cancel(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
        elif self.kind == "renewal" and self in self._queue.chores:
            self._queue.resume()  # the locks that it kept must be able to lapse again
            return self.cancel()
        self._queue.chores.pop(self, None)
        return None

    def park(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
            self.timer = None

    def schedule(self, time: int) -> None:
        self.time, self.timer = time, self._queue.clock.at(time, self._fire)

    def _fire(self) -> None:
        del self._queue.chores[self]
        self._action()


class Idling:
    def __init__(self, clock: Clock, engine: Engine) -> None:
        self._clock = clock
        self._engine = engine
        self._queues: dict[QueueTrace, _QueueIdling] = {}

    def timer(
        self, queue: QueueTrace, host: str, kind: Kind, delay: int, action: Callable[[], object]
    ) -> Chore:
        """Set a real client's timer. If it is parked, it fires some whole rounds after `delay`.

        `host` is the worker's name. A round includes round trips, so its length is measured.
        """
        return self._of(queue).add(host, kind, delay, action)

    def tick(
        self,
        queue: QueueTrace,
        host: str,
        kind: Kind,
        time: int,
        period: int,
        action: Callable[[], object],
    ) -> Chore:
        """Set a simulated worker's timer. If it is parked, it fires whole periods after `time`."""
        return self._of(queue).add_tick(host, kind, time, period, action)

    def resume(self, queue: QueueTrace) -> None:
        """Put a queue's parked timers back, before a lock is read or changed with no job moving."""
        if queue in self._queues:
            self._queues[queue].resume()

    def resume_locks(self) -> None:
        """Give each lock whose renewals are parked its deadline back."""
        for queue in self._queues.values():
            if queue.kept_locks:
                queue.resume()

    def write_out(self, time: int) -> None:
        """After Redis has lost its writes since `time`, redo what parked timers skipped by then.

        That is each lock's deadline, the `stalled` set and the `stalled-check` key.
        """
        for queue in self._queues.values():
            queue.write_out(time)

    def idle_timers(self) -> int:
        """How many timers are on the clock that can change nothing, and are just not parked yet."""
        return sum(queue.idle_timers() for queue in self._queues.values())

    def resume_all(self) -> None:
        """Put all parked timers back, before a fault that may stop some housekeeping."""
        for queue in self._queues:
            queue.changed(self._clock.now)

    def _of(self, queue: QueueTrace) -> "_QueueIdling":
        if queue not in self._queues:
            self._queues[queue] = _QueueIdling(self._clock, self._engine, queue)
        return self._queues[queue]


class _QueueIdling:
    """The chores of one queue's workers, and the rules for when they can be parked."""

    def __init__(self, clock: Clock, engine: Engine, queue: QueueTrace) -> None:
        self.clock = clock
        self.chores: dict[Chore, None] = {}
        self._engine = engine
        self._queue = queue
        # When each sort of chore was last set, and how long its round takes with its round trips.
        self._last_set: dict[tuple[object, ...], int] = {}
        self._periods: dict[tuple[object, ...], int] = {}
        self._alarm: Timer | None = None  # resumes polls shortly before a job is due
        # What has been seen of active jobs' locks since the queue last changed, by key: the first
        # deadline of each, and the time from which each missing one could have been found stalled.
        self._first_deadlines: dict[str, int] = {}
        self._missing_since: dict[str, int] = {}
        self._seen_since = -1
        # A lock whose renewals are parked has its expiry removed. To restore it, this keeps its
        # key, its deadline at that time, the renewal's chore, and when that renewal was due.
        self.kept_locks: list[tuple[str, int, Chore, int]] = []
        # Every lock whose renewals have ever been parked, for `write_out`. By key, this has its
        # deadline, the period of its renewals, and when one was due.
        self._once_kept: dict[str, tuple[int, int, int]] = {}
        # The time, period and delay of a stalled check that was skipped while it was parked.
        self._skipped_check: tuple[int, int, int] | None = None

    def add(self, host: str, kind: Kind, delay: int, action: Callable[[], object]) -> Chore:
        chore = Chore(self, host, kind, delay, action)
        self._schedule(chore, self.clock.now + delay)
        if delay and self._learn_period(chore):
            self._park_if_idle(chore)
        return chore

    def add_tick(
        self, host: str, kind: Kind, time: int, period: int, action: Callable[[], object]
    ) -> Chore:
        chore = Chore(self, host, kind, period, action)
        self._schedule(chore, time)
        if time == self.clock.now + period:
            self._park_if_idle(chore)
        return chore

    def _schedule(self, chore: Chore, time: int) -> None:
        self.chores[chore] = None
        chore.schedule(time)
        if chore.kind == "stalled check" and time == self.clock.now + chore.delay:
            quiet_for = self._engine.command("PTTL", self._queue.base + "stalled-check")
            chore.silences_others = quiet_for == chore.delay

    def _park_if_idle(self, chore: Chore) -> None:
        is_about_locks = chore.kind in _ABOUT_LOCKS
        for idle in self._idle_locks(chore) if is_about_locks else self._idle_wait(chore):
            idle.park()
            self._queue.on_next_change[self.resume] = None

    def resume(self) -> None:
        now = self.clock.now
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None
        parked = [chore for chore in self.chores if chore.timer is None]
        for chore in parked:
            chore.schedule(next_tick(chore.time, chore.period, now))
        last_check = self._restore_last_check(parked)
        kept, self.kept_locks = self.kept_locks, []
        for key, deadline, renewal, was_due in kept:
            if self._engine.command("PTTL", key) == _NO_EXPIRY:
                self._engine.command("PEXPIRE", key, deadline + renewal.time - was_due - now)
                # A stalled check puts every active job in `stalled`, and a renewal takes it out.
                is_marked = last_check > renewal.time - renewal.period
                job_id = key[len(self._queue.base) : -len(":lock")]
                change = "SADD" if is_marked else "SREM"
                self._engine.command(change, self._queue.base + "stalled", job_id)

    def write_out(self, time: int) -> None:
        now, base, command = self.clock.now, self._queue.base, self._engine.command
        checked_at = quiet_until = -1
        if self._skipped_check is not None:
            some_check, period, delay = self._skipped_check
            checked_at = time - (time - some_check) % period
            quiet_until = checked_at + delay
        for key, (deadline, period, was_due) in self._once_kept.items():
            if command("PTTL", key) == _NO_EXPIRY:
                renewed_at = time - (time - was_due) % period
                command("PEXPIRE", key, deadline + renewed_at + period - was_due - now)
                job_id = key[len(base) : -len(":lock")]
                command("SADD" if checked_at > renewed_at else "SREM", base + "stalled", job_id)
                if quiet_until > now:
                    command("SET", base + "stalled-check", "1", "PX", quiet_until - now)
        self._once_kept.clear()

    def idle_timers(self) -> int:
        engine, queue = self._engine, self._queue
        is_ready = has_ready_jobs(engine, queue) and not self._is_paused()
        if is_ready or _has_active_jobs(engine, queue) or queue.counts["delayed"]:
            return 0
        return sum(chore.timer is not None for chore in self.chores)

    def _restore_last_check(self, resumed: list[Chore]) -> int:
        """Set `stalled-check` as the last skipped check would have, and return when that was."""
        check = next((chore for chore in resumed if chore.silences_others), None)
        if check is None:
            return -1
        self._skipped_check = check.time, check.period, check.delay
        if (left := check.time - check.period + check.delay - self.clock.now) > 0:
            self._engine.command("SET", self._queue.base + "stalled-check", "1", "PX", left)
        return check.time - check.period

    def _learn_period(self, chore: Chore) -> bool:
        """Measure how long a round of this chore takes. Returns whether that is known yet."""
        now, has_locks = self.clock.now, self._queue.counts["active"] > 0
        sort = chore.host, chore.kind, chore.delay, has_locks and chore.kind == "renewal"
        last, self._last_set[sort] = self._last_set.get(sort, -1), now
        is_next_round = self._queue.changed_at <= last
        if is_next_round and 0 <= now - last - chore.delay < _LONGEST_ROUND_TRIPS:
            self._periods.setdefault(sort, now - last)
        chore.period = self._periods.get(sort, chore.period)
        if chore.kind != "poll":
            return is_next_round or sort in self._periods
        # A worker's first waits after a change may be longer or shorter than those that follow.
        has_settled = now - self._queue.changed_at > _POLLS_TO_SETTLE * chore.delay
        return is_next_round and (sort in self._periods or has_settled)

    def _idle_wait(self, chore: Chore) -> list[Chore]:
        """Returns `[chore]` if this wait can be parked, since it would end with no job found."""
        now, queue = self.clock.now, self._queue
        has_given_up = now - queue.changed_at > _GIVE_UP_AFTER
        if chore.kind == "retry" and not has_given_up:
            return []
        if chore.kind != "listen":
            due = next_delayed(self._engine, queue, self.clock.epoch)
            limit_ends = self._limit_ends()
            is_ready = has_ready_jobs(self._engine, queue)
            if is_ready and limit_ends is None and not has_given_up and not self._is_paused():
                return []
            lead = 2 * chore.period + _LONGEST_ROUND_TRIPS
            for time in filter(None, (due, limit_ends)):
                if time - lead > now:
                    self._set_alarm(time - lead)
                elif now - time < _GIVE_UP_AFTER:
                    return []
        return [chore]

    def _idle_locks(self, chore: Chore) -> list[Chore]:
        """The renewals and stalled checks to park.

        They can be parked if each active job's lock is being renewed in time, or has been missing
        for so long that no check is going to find the job.
        """
        now, queue, command = self.clock.now, self._queue, self._engine.command
        if not _has_active_jobs(self._engine, queue):
            return [chore]
        if now - queue.changed_at < chore.delay:
            return []
        if self._seen_since != queue.changed_at:
            self._seen_since, self._first_deadlines, self._missing_since = queue.changed_at, {}, {}
        chores = [each for each in self.chores if each.kind in _ABOUT_LOCKS]
        renewals = {each.host: each for each in chores if each.kind == "renewal"}
        longest = max((each.delay for each in chores if each.kind != "renewal"), default=0)
        # A worker that has gone may have left a `stalled-check` key that outlasts a round.
        is_silenced = command("PTTL", queue.base + "stalled-check") > longest > 0
        to_keep, is_safe = [], True
        active = command("LRANGE", queue.base + "active", 0, -1)
        for job in filter(None, map(queue.jobs.get, active)):
            key = f"{job.key}:lock"
            if (left := command("PTTL", key)) == _NO_KEY:
                if is_silenced or key not in self._missing_since:
                    self._missing_since[key] = now
                is_safe &= now - self._missing_since[key] >= _CHECKS_TO_FIND_A_STALL * longest
                if not longest:  # no check is set, as in the pause that follows an error
                    del self._missing_since[key]
            elif left != _NO_EXPIRY:
                was_renewed = now + left > self._first_deadlines.setdefault(key, now + left)
                if (renewal := renewals.get(job.worker or "")) and was_renewed:
                    is_safe &= now + left > renewal.time
                    to_keep.append((key, now + left, renewal, renewal.time))
                else:
                    is_safe = False
        if not is_safe:
            return []
        self._engine.commands(("PERSIST", key) for key, *_ in to_keep)
        self.kept_locks += to_keep
        self._once_kept |= {key: (end, each.period, due) for key, end, each, due in to_keep}
        return chores

    def _limit_ends(self) -> int | None:
        left = self._engine.command("PTTL", self._queue.base + "limiter")
        return self.clock.now + left if left > 0 else None

    def _is_paused(self) -> bool:
        return bool(self._engine.command("HEXISTS", self._queue.base + "meta", "paused"))

    def _set_alarm(self, time: int) -> None:
        if self._alarm is None or time < self._alarm.time:
            if self._alarm is not None:
                self._alarm.cancel()
            self._alarm = self.clock.at(time, self.resume)
