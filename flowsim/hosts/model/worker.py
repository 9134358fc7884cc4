"""A worker that fetches, runs and finishes jobs as Node BullMQ's does."""

from collections import deque
from collections.abc import Coroutine, Iterator
from functools import partial
from itertools import count
from typing import Any, Final

from flowsim.client.backoff import Strategy
from flowsim.client.codec import Json
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.client.javascript import stringify
from flowsim.client.job import Job
from flowsim.client.processing import (
    Fetched,
    Processing,
    failed_reason,
    is_named,
    is_rate_limit,
    moved_by_processor,
)
from flowsim.errors import BullMQError, NotJson, UnrecoverableError
from flowsim.hosts.host import Host
from flowsim.hosts.model.attempt import Attempt, Work
from flowsim.hosts.model.connected import ConnectedHost
from flowsim.hosts.model.locks import Locks, RenewedLocks, first_lock_duration
from flowsim.hosts.model.marker import LONGEST_BLOCK, Wait
from flowsim.hosts.model.processors import ask_strategy
from flowsim.hosts.model.stalls import Checker
from flowsim.hosts.model.watchers import watchers_of
from flowsim.hosts.world import World
from flowsim.record import EPOCH, WorkerRow
from flowsim.timing.clock import next_tick
from flowsim.timing.network import Network
from flowsim.timing.triggers import FINISHING

_DEFAULTS = {
    "prefix": DEFAULT_PREFIX,
    "concurrency": 1,
    "drainDelay": 5,
    "lockDuration": 30_000,
    "maximumRateLimitDelay": 30_000,
    "maxStalledCount": 1,
    "stalledInterval": 30_000,
}
_NEVER: Final = 2**63  # Node's `blockUntil` after a pause has broken off its blocking read


class SimulatedWorker(ConnectedHost):
    """Each round trip to Redis is an event of its own, so workers take turns within an instant."""

    def __init__(self, world: World, name: str, queue: str, opts: Json, work: Work) -> None:
        super().__init__(world, name)
        self.opts = opts = {**_DEFAULTS, **opts}
        self.link = world.connection.link(queue, opts["prefix"])
        self.slots: int = opts["concurrency"]
        self.attempts: dict[Attempt, None] = {}
        self.work = work
        watchers = watchers_of(world, self.link)
        watchers.on_lock_extended[name] = self._lock_extended
        self._marker, self._stalls = watchers.marker, watchers.stalls
        self._tokens: Iterator[int] = world.shared.setdefault("tokens", count())
        duration = opts["lockDuration"] if world.has_application else first_lock_duration(opts)
        self._calls = Processing(self.link, Job, name, opts, duration)
        self.waits_out_outages = self._calls.waits_out_outages
        self._calls.on_unclaimed = self._leave_to_stall
        self.locks = (
            RenewedLocks(world.wires.idling, self.link.trace, name, self.clock, self._calls, opts)
            if world.has_application
            else Locks(self.clock, self._calls, self._stalls, opts)
        )
        self._checker: Checker | None = None
        self._first_check = 0
        self._fetched: deque[Attempt] = deque()  # active in Redis, but not started yet
        self._fetching = False
        self._fetch_sent_at = 0
        # Node starts no job while it awaits a fetch. It does not await a blocking read if it has
        # a job, or if it has just awaited a fetch that found none.
        self._loop_waits = False
        self._blocked: Wait | None = None
        self._limited: Wait | None = None
        self._drained = False
        self._block_until = 0
        self._limit_until = 0
        self._paused_at = 0
        self._can_block_at = 0

    # Life cycle

    @property
    def is_busy(self) -> bool:
        return bool(self.attempts)

    @property
    def concurrency(self) -> int:
        return self.slots

    def set_concurrency(self, concurrency: int) -> None:
        self.slots = concurrency

    def rows(self) -> list[WorkerRow]:
        return [self.row(self.link.qualified_name, self.slots, self.opts)]

    def successor(self) -> "SimulatedWorker":
        return SimulatedWorker(self.world, self.name, self.link.name, self.opts, self.work)

    def start(self) -> None:
        if self.closing or (self.started and not self.paused):
            return
        if not self.started:
            self.started, self.started_at = True, self.clock.now
            self.lose_redis()
            self.first_connects_at = self.network.reconnects_at
        self.paused = False
        if not self.attempts:
            self.locks.timer_started_at = self.clock.now
        self._check_stalls_from(self.clock.now)
        self._fill_slots()

    def pause(self, stay_blocked: bool = False) -> None:
        if not self.paused:
            self.paused, self._paused_at = True, self.clock.now
        self._stop_checking_stalls()
        if (wait := self._blocked) is None:
            return
        if self.network.is_down and not self.closing and wait.has_given_up(self.clock.now):
            return  # Node fetches once it has reconnected, and does not look again whether to
        if stay_blocked:
            # Node leaves its blocking read open, and takes one more job if that read ends.
            timeout = wait.next_poll_when_blocked(self.clock.now)
            self.clock.at(timeout, lambda: self._time_out(wait))
        else:
            self._marker.leave(wait)
            self._blocked = None
            self._block_until = _NEVER
            if self.network.is_down:  # Node reopens its blocking connection, and retries afresh
                reopened = Network(self.clock, 0)
                reopened.cut(self.network.down_until - self.clock.now)
                self._can_block_at = reopened.reconnects_at

    def close(self) -> None:
        self.closing = True
        self.pause()
        if self.stopped_at is None or self.attempts:
            self.stopped_at = self.clock.now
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
            loop.kill(self)

    def _check_stalls_from(self, first_check: int) -> None:
        self._first_check = first_check
        wanted = self.started and not self.paused and not self.opts.get("skipStalledCheck")
        if wanted and self._wake_up is None:
            interval = self.opts["stalledInterval"]
            self._checker = Checker(self.name, first_check, interval, self._calls.recover_stalled)
            self._stalls.join(self._checker)

    def _stop_checking_stalls(self) -> None:
        if self._checker is not None:
            self._stalls.leave(self._checker)
            self._checker = None

    # Freezes and outages

    def _lost_touch(self) -> None:
        self._stop_checking_stalls()
        for attempt in self.attempts:
            self.locks.abandon(attempt.lease)

    def _reconnecting(self) -> None:
        if self._blocked is not None:
            self._marker.interrupt(self._blocked, self.network.reconnects_at)

    def _regained_touch(self, lost_at: int) -> None:
        self.locks.resume([attempt.lease for attempt in self.attempts], lost_at)
        due = next_tick(self._first_check, self.opts["stalledInterval"], lost_at)
        self._check_stalls_from(max(due, self.clock.now))

    # Fetching

    def _fill_slots(self) -> None:
        """Node's main loop: fetch until the slots are full or nothing comes, then start."""
        limited = self._limit_until > self.clock.now
        idle = self._fetching or self._blocked or self._limited
        if len(self.attempts) < self.slots and not (idle or limited or self.paused):
            self._fetching, self._fetch_sent_at = True, self.clock.now
            blocks = self._drained and not self._limit_until
            self._loop_waits = not (blocks and (self.attempts or self._loop_waits))
            self.round_trip(self._fetch)
        self._start_fetched()
        if limited and not self._fetching and not (self._limited or self.closing):
            period = self.opts["maximumRateLimitDelay"]
            self._limited = Wait(self.clock.now, self._limit_until, period, self._limit_over)
            self._marker.sleep_out_limit(self._limited)

    def _start_fetched(self) -> None:
        while self._fetched and not (self._fetching and self._loop_waits):
            attempt = self._fetched.popleft()
            attempt.timer = self.clock.after(0, partial(attempt.resume, self._start))

    def _fetch(self) -> None:
        self._fetching = False
        now = self.clock.now
        blocks = self._drained and not self._limit_until and not 0 < self._block_until <= now
        if (self.paused and (blocks or not self._was_on_its_way)) or self._limit_until > now:
            pass
        elif blocks and now < self._can_block_at:
            self._fetching = True
            self.clock.at(self._can_block_at, partial(self.round_trip, self._fetch))
        elif blocks:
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
        is_due = marker_time is None and until == self.clock.now
        if until <= self.clock.now:
            until = 0  # a poll that was left out would have cleared it
        self._block_until = min(marker_time, until or marker_time) if marker_time else 0
        if self._block_until > self.clock.now:
            self._fill_slots()
            return
        self._fetching = True
        if is_due and self.network.latency:  # its timeout was worked out before it was sent
            self.round_trip(partial(self.round_trip, self._fetch_announced))
        else:
            self.round_trip(self._fetch_announced)

    def _fetch_announced(self) -> None:
        self._fetching = False
        if not self.closing or not self._was_paused_when_sent:
            self._move_to_active()
        if not self._loop_waits:
            self._start_fetched()
        self._fill_slots()

    @property
    def _was_on_its_way(self) -> bool:
        """Whether the fetch that is arriving was held up, so that a pause came too late for it."""
        return max(self._fetch_sent_at, self.frozen_until) < self.clock.now

    @property
    def _was_paused_when_sent(self) -> bool:
        """For the call that is arriving, which an outage or latency may have held up."""
        return self.paused and self._paused_at <= self.connection.epoch_ms - EPOCH

    def _limit_over(self, _marker_time: int | None) -> None:
        self._limited = None
        self._drained = False
        self._limit_until = 0
        self._fill_slots()

    def _move_to_active(self) -> None:
        self._receive(self._calls.fetch(f"{self.name}:{next(self._tokens)}"))

    def _receive(self, fetched: Fetched[Job]) -> None:
        job, limited_for, self._block_until = fetched
        self._limit_until = self.clock.now + limited_for if limited_for > 0 else 0
        self._drained = job is None
        if job is not None:
            lease = self.locks.take(self.link.trace.jobs[job.id], job.token or "")
            attempt = Attempt(self, job, lease)
            self.attempts[attempt] = None
            self._fetched.append(attempt)

    def _leave_to_stall(self, job: Job) -> None:
        self.locks.abandon(self.locks.take(self.link.trace.jobs[job.id], job.token or ""))

    def _lock_extended(self, job_id: str, duration: int) -> None:
        job = self.link.trace.jobs[job_id]
        for attempt in self.attempts:
            if attempt.lease.job is job and attempt.lease.start == job.starts:
                self.locks.extended(attempt.lease, duration)

    # Running

    def spawn(self, attempt: Attempt, coroutine: Coroutine[Any, Any, None]) -> None:
        self.world.loop.spawn(coroutine, self, attempt.lease.job.generation + 1)

    def _start(self, attempt: Attempt) -> None:
        self.world.guard.job_started(attempt.lease.job)
        if reason := self._calls.refusal_to_start(attempt.job):
            self.fail(attempt, UnrecoverableError(reason), None)
        else:
            self.work(attempt)

    def complete(self, attempt: Attempt, value: object) -> None:
        if self._must_wait_to_finish(attempt):
            self.round_trip(partial(self._complete, attempt, value), attempt.fail)
        elif self.alive:
            self._complete(attempt, value)

    def fail(self, attempt: Attempt, error: BaseException, stack: str | None) -> None:
        attempt.job.failedReason = failed_reason(error)
        strategy = self._calls.async_strategy_for(attempt.job, error)
        if strategy is None or is_rate_limit(error) or moved_by_processor(error):
            self._send_failure(attempt, error, stack, None)
            return
        self.locks.abandon(attempt.lease)  # Node stops renewing a lock when the processor ends
        send = partial(self._send_failure, attempt, error, stack)
        self.spawn(attempt, ask_strategy(strategy, attempt.job, error, send))

    def _send_failure(
        self, attempt: Attempt, error: BaseException, stack: str | None, strategy: Strategy | None
    ) -> None:
        if self._must_wait_to_finish(attempt):
            send = partial(self._fail, attempt, error, stack, strategy)
            self.round_trip(send, partial(self._let_go, attempt))
        elif self.alive:
            self._fail(attempt, error, stack, strategy)

    def _must_wait_to_finish(self, attempt: Attempt) -> bool:
        if (triggers := self.world.triggers).watches_finishing:
            triggers.notice(attempt.lease.job, FINISHING)
            return True
        return bool(self.network.latency) or self._wake_up is not None

    def _complete(self, attempt: Attempt, value: object) -> None:
        lease = attempt.lease
        try:
            stored = "null" if value is None else stringify(value)
            fetched = self._calls.complete(attempt.job, lease.token, stored, self._wants_next())
        except (BullMQError, NotJson) as error:
            # Node treats a refused completion like any other error from the processor.
            self.fail(attempt, error, None)
            return
        self.locks.finished(lease)
        self._free_slot(attempt, fetched)

    def _fail(
        self, attempt: Attempt, error: BaseException, stack: str | None, strategy: Strategy | None
    ) -> None:
        job, lease, fetched = attempt.job, attempt.lease, None
        message = failed_reason(error)
        try:
            if is_rate_limit(error):
                wait = job.moveToWait(lease.token)
                now = self.clock.now
                self._limit_until = now + wait if wait else 0
                self.world.notes.rate_limit(lease.job.queue, wait)
                self.locks.finished(lease)
            elif signal := moved_by_processor(error):
                self.world.notes.signal(lease.job, self.name, signal)
                self.locks.abandon(lease)
                fetched = self._calls.fetch(lease.token) if self._wants_next() else None
            else:
                self._note_error(attempt, message, stack)
                if is_named(error, "UnrecoverableError") and not self._calls.refusal_to_start(job):
                    self.world.notes.signal(lease.job, self.name, "UnrecoverableError")
                stack = stack or f"{type(error).__name__}: {message}"
                fetched = self._calls.fail(
                    job, lease.token, error, stack, self._wants_next(), strategy
                )
                self.locks.finished(lease)
        except Exception as refusal:
            attempt.stop_unless_the_jobs_own(refusal)
            # Node emits an error and lets go of the job, which stalls if it is still active.
            if failed_reason(refusal) != message:
                self._note_error(attempt, failed_reason(refusal), None)
            self.locks.abandon(lease)
        self._free_slot(attempt, fetched)

    def _let_go(self, attempt: Attempt, error: BaseException) -> None:
        """The failure never reached Redis, so the job stays active until it stalls."""
        self._note_error(attempt, str(error), None)
        self._free_slot(attempt, None)

    def _wants_next(self) -> bool:
        slots_in_use = len(self.attempts) + (self._fetching or self._blocked is not None)
        return slots_in_use <= self.slots and not self._was_paused_when_sent

    def _free_slot(self, attempt: Attempt, fetched: Fetched[Job] | None) -> None:
        del self.attempts[attempt]
        if self.closing:
            self.stopped_at = self.clock.now
        if not self._fetching:
            self._loop_waits = False
        if fetched is not None:
            self._receive(fetched)
            self._start_fetched()
        self._fill_slots()

    def _note_error(self, attempt: Attempt, message: str, stack: str | None) -> None:
        lease = attempt.lease
        self.world.notes.error(lease.job, self.name, lease.start, message, stack)


def new_worker(world: World, name: str | None, queue: str, opts: Json, work: Work) -> Host:
    """Make a worker from validated options, without starting it."""
    name = world.check_host_name(name or world.free_worker_name(queue, opts))
    world.has_user_code |= "backoffStrategy" in opts.get("settings", ())
    worker = world.hosts[name] = SimulatedWorker(world, name, queue, opts, work)
    return worker
