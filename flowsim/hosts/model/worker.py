"""A worker that fetches, runs and finishes jobs as Node BullMQ's does."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from flowsim.client.codec import Json, to_json
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.client.processing import Fetched, Processing, is_named
from flowsim.errors import BullMQError, RateLimitError, UnrecoverableError
from flowsim.hosts.model.attempt import Attempt, Work
from flowsim.hosts.model.locks import Locks, first_lock_duration
from flowsim.hosts.model.marker import LONGEST_BLOCK, Wait
from flowsim.hosts.model.stalls import Checker
from flowsim.hosts.process import Process
from flowsim.record import ErrorRow, SignalRow
from flowsim.timing.clock import Timer, next_tick
from flowsim.timing.event_loop import stops_the_run
from flowsim.timing.triggers import FINISHING

if TYPE_CHECKING:
    from flowsim.hosts.world import World

_DEFAULTS = {
    "prefix": DEFAULT_PREFIX,
    "concurrency": 1,
    "drainDelay": 5,
    "lockDuration": 30_000,
    "maximumRateLimitDelay": 30_000,
    "maxStalledCount": 1,
    "stalledInterval": 30_000,
}
_NEVER = 2**63  # what Node expects after a pause has broken off its blocking read
_MOVED_BY_PROCESSOR = ("DelayedError", "WaitingError", "WaitingChildrenError")


class WorkerProcess(Process):
    """Each round trip to Redis is an event of its own, so workers take turns within an instant."""

    def __init__(self, world: "World", name: str, queue: str, opts: Json, work: Work) -> None:
        self.world = world
        self.name = name
        self.opts = opts = {**_DEFAULTS, **opts}
        self.link = world.connection.link(queue, opts["prefix"])
        self.concurrency = opts["concurrency"]
        # Set here too, since an instance's attributes are quicker to read than a class's.
        self.started = self.paused = self.closing = self.frozen = False
        self.alive = True
        self.attempts: dict[Attempt, None] = {}
        self.work = work
        self._clock = world.clock
        self._marker, self._stalls = world.queue_watchers(self.link)
        self._calls = Processing(self.link, name, opts, first_lock_duration(opts))
        self.locks = Locks(self._clock, self._calls, self._stalls, opts)
        self._checker: Checker | None = None
        self._first_check = 0
        self._network = world.network
        self._wake_up: Timer | None = None  # set while the worker is out of touch
        self._lost_touch_at = self._frozen_until = 0
        self._held: list[Callable[[], None]] = []
        self._fetched: deque[Attempt] = deque()  # active in Redis, but not started yet
        self._fetching = False
        self._blocked: Wait | None = None
        self._limited: Wait | None = None
        self._drained = False
        self._block_until = 0
        self._limit_until = 0
        if self._network.is_down:
            self.lose_touch()

    # Life cycle

    @property
    def is_busy(self) -> bool:
        return bool(self.attempts)

    def successor(self) -> "WorkerProcess":
        return WorkerProcess(self.world, self.name, self.link.name, self.opts, self.work)

    def run(self) -> None:
        if self.closing or (self.started and not self.paused):
            return
        if not self.started:
            self.started_at = self._clock.now
        self.started, self.paused = True, False
        if not self.attempts:
            self.locks.timer_started_at = self._clock.now
        self._check_stalls_from(self._clock.now)
        self._fill_slots()

    def pause(self, stay_blocked: bool = False) -> None:
        self.paused = True
        self._stop_checking_stalls()
        if (wait := self._blocked) is None:
            return
        if stay_blocked:
            # Node leaves its blocking read open, and takes one more job if that read ends.
            timeout = wait.next_poll_when_blocked(self._clock.now)
            self._clock.at(timeout, lambda: self._time_out(wait))
        else:
            self._marker.leave(wait)
            self._blocked = None
            self._block_until = _NEVER

    def close(self) -> None:
        self.pause()
        self.closing = True
        if self.stopped_at is None or self.attempts:
            self.stopped_at = self._clock.now
        if self._limited is not None:
            self._marker.leave(self._limited)
            self._limited = None

    def crash(self) -> None:
        self.close()
        self.alive = False
        if self._wake_up is not None:
            self._wake_up.cancel()
        for attempt in self.attempts:
            if attempt.timer is not None:
                attempt.timer.cancel()
            self.locks.abandon(attempt.lease)
        self.attempts.clear()
        if loop := self.world.loop_in_use:
            loop.drop_timers(self)

    def _check_stalls_from(self, first_check: int) -> None:
        self._first_check = first_check
        wanted = self.started and not self.paused and not self.opts.get("skipStalledCheck")
        if wanted and self._wake_up is None:
            interval = self.opts["stalledInterval"]
            self._checker = Checker(first_check, interval, self._calls.recover_stalled)
            self._stalls.join(self._checker)

    def _stop_checking_stalls(self) -> None:
        if self._checker is not None:
            self._stalls.leave(self._checker)
            self._checker = None

    # Freezes and outages

    def freeze(self, until: int) -> None:
        self.frozen = True
        self._frozen_until = max(self._frozen_until, until)
        self.lose_touch()

    def lose_touch(self) -> None:
        """Send nothing to Redis until the worker is neither frozen nor cut off."""
        if self._wake_up is None:
            self._lost_touch_at = self._clock.now
            self._stop_checking_stalls()
            for attempt in self.attempts:
                self.locks.abandon(attempt.lease)
        else:
            self._wake_up.cancel()
        until = self._frozen_until if self.frozen else self._network.reconnects_at
        self._wake_up = self._clock.at(until, self._get_in_touch)

    def _get_in_touch(self) -> None:
        self.frozen = False
        if self._network.is_down:
            self.lose_touch()
        else:
            self._wake_up = None
            self.locks.resume([attempt.lease for attempt in self.attempts], self._lost_touch_at)
            due = next_tick(self._first_check, self.opts["stalledInterval"], self._lost_touch_at)
            self._check_stalls_from(max(due, self._clock.now))
        held, self._held = self._held, []
        for action in held:
            self._clock.after(0, partial(self._unless_dead, action))
        if loop := self.world.loop_in_use:
            loop.release(self)

    def hold(self, action: Callable[[], None]) -> None:
        self._held.append(action)

    def round_trip(self, action: Callable[[], None]) -> None:
        """Make a call. It takes effect when its round trip ends."""
        self._clock.after(self._network.latency, partial(self._arrive, action, self._clock.now))

    def _arrive(self, action: Callable[[], None], sent_at: int) -> None:
        if self._wake_up is not None:
            self.hold(partial(self._arrive, action, sent_at))
        elif self.alive:
            self.world.connection.as_sent_at(max(sent_at, self._frozen_until), action)

    def _unless_dead(self, action: Callable[[], None]) -> None:
        if self.alive:
            action()

    # Fetching

    def _fill_slots(self) -> None:
        """Node's main loop: fetch until the slots are full or nothing comes, then start."""
        if self._fetching:
            return
        limited = self._limit_until > self._clock.now
        idle = self._blocked or self._limited
        if len(self.attempts) < self.concurrency and not (idle or limited or self.paused):
            self._fetching = True
            self.round_trip(self._fetch)
            return
        while self._fetched:
            attempt = self._fetched.popleft()
            attempt.timer = self._clock.after(0, partial(attempt.resume, self._start))
        if limited and not (self._limited or self.closing):
            period = self.opts["maximumRateLimitDelay"]
            self._limited = Wait(self._clock.now, self._limit_until, period, self._limit_over)
            self._marker.sleep_out_limit(self._limited)

    def _fetch(self) -> None:
        self._fetching = False
        now = self._clock.now
        if self.paused or self._limit_until > now:
            pass
        elif self._drained and not self._limit_until and not 0 < self._block_until <= now:
            period = max(round(self.opts["drainDelay"] * 1000), 1)
            until = now + LONGEST_BLOCK if self._block_until == _NEVER else self._block_until
            self._blocked = Wait(now, until, period, self._unblock)
            self._block_until = 0
            self._marker.block(self._blocked)
        else:
            self._move_to_active()
        self._fill_slots()

    def _time_out(self, wait: Wait) -> None:
        if self._blocked is wait and self.paused:
            self._marker.leave(wait)
            self._unblock(None)

    def _unblock(self, marker_time: int | None) -> None:
        assert self._blocked is not None
        until, self._blocked = self._blocked.until, None
        if until <= self._clock.now:
            until = 0  # a poll that was left out would have cleared it
        self._block_until = min(marker_time, until or marker_time) if marker_time else 0
        if self._block_until > self._clock.now:
            self._fill_slots()
        else:
            self._fetching = True
            self.round_trip(self._fetch_announced)

    def _fetch_announced(self) -> None:
        self._fetching = False
        if not self.closing:
            self._move_to_active()
        self._fill_slots()

    def _limit_over(self, _marker_time: int | None) -> None:
        self._limited = None
        self._drained = False
        self._limit_until = 0
        self._fill_slots()

    def _move_to_active(self) -> None:
        self._receive(self._calls.fetch(f"{self.name}:{next(self.world.token_numbers)}"))

    def _receive(self, fetched: Fetched) -> None:
        job, limited_for, self._block_until = fetched
        self._limit_until = self._clock.now + limited_for if limited_for > 0 else 0
        self._drained = job is None
        if job is not None:
            lease = self.locks.take(self.link.trace.jobs[job.id], job.token or "")
            attempt = Attempt(self, job, lease)
            self.attempts[attempt] = None
            self._fetched.append(attempt)

    # Running

    def _start(self, attempt: Attempt) -> None:
        self.world.guard.step(attempt.lease.job)
        job = attempt.job
        if deferred_failure := job._fields.get("defa"):
            self.fail(attempt, UnrecoverableError(deferred_failure), None)
        elif (most := self.opts.get("maxStartedAttempts")) and job.attemptsStarted > most:
            self.fail(attempt, UnrecoverableError("job started more than allowable limit"), None)
        else:
            self.work(attempt)

    def complete(self, attempt: Attempt, value: object) -> None:
        if self._must_wait_to_finish(attempt):
            self.round_trip(partial(self._complete, attempt, value))
        elif self.alive:
            self._complete(attempt, value)

    def fail(self, attempt: Attempt, error: BaseException, stack: str | None) -> None:
        if self._must_wait_to_finish(attempt):
            self.round_trip(partial(self._fail, attempt, error, stack))
        elif self.alive:
            self._fail(attempt, error, stack)

    def _must_wait_to_finish(self, attempt: Attempt) -> bool:
        if (triggers := self.world.triggers).watches_finishing:
            triggers.notice(attempt.lease.job, FINISHING)
            return True
        return bool(self._network.latency) or self._wake_up is not None

    def _complete(self, attempt: Attempt, value: object) -> None:
        lease = attempt.lease
        try:
            stored = "null" if value is None else to_json(value)
            fetched = self._calls.complete(attempt.job, lease.token, stored, self._wants_next())
        except (BullMQError, TypeError) as error:
            # Node treats a refused completion like any other error from the processor.
            self.fail(attempt, error, None)
            return
        self.locks.finished(lease)
        self._free_slot(attempt, fetched)

    def _fail(self, attempt: Attempt, error: BaseException, stack: str | None) -> None:
        job, lease, fetched = attempt.job, attempt.lease, None
        message = str(error) or type(error).__name__
        try:
            if message == RateLimitError.default_message or is_named(error, "RateLimitError"):
                wait = job.moveToWait(lease.token)
                now = self._clock.now
                self._limit_until = now + wait if wait else 0
                self.world.connection.recorder.hold(lease.job.queue, "rate limit", now, now + wait)
                self.locks.finished(lease)
            elif signal := next((n for n in _MOVED_BY_PROCESSOR if is_named(error, n)), None):
                row = SignalRow(self._clock.now, lease.job.index, self.name, signal)
                self.world.connection.recorder.signals.append(row)
                self.locks.abandon(lease)
                fetched = self._calls.fetch(lease.token) if self._wants_next() else None
            else:
                self._note_error(attempt, message, stack)
                stack = stack or f"{type(error).__name__}: {message}"
                jitter = partial(attempt.draw, "backoff")
                fetched = self._calls.fail(
                    job, lease.token, error, message, stack, self._wants_next(), jitter
                )
                self.locks.finished(lease)
        except Exception as refusal:
            if stops_the_run(refusal):
                raise
            # Node emits an error and lets go of the job, which stalls if it is still active.
            if str(refusal) != message:
                self._note_error(attempt, str(refusal), None)
            self.locks.abandon(lease)
        self._free_slot(attempt, fetched)

    def _wants_next(self) -> bool:
        slots_in_use = len(self.attempts) + (self._fetching or self._blocked is not None)
        return slots_in_use <= self.concurrency and not self.paused

    def _free_slot(self, attempt: Attempt, fetched: Fetched | None) -> None:
        del self.attempts[attempt]
        if self.closing:
            self.stopped_at = self._clock.now
        if fetched is not None:
            self._receive(fetched)
        self._fill_slots()

    def _note_error(self, attempt: Attempt, message: str, stack: str | None) -> None:
        lease = attempt.lease
        row = ErrorRow(self._clock.now, lease.job.index, self.name, lease.start, message, stack)
        self.world.errors.append(row)
