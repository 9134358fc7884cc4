"""A worker that runs and finishes jobs as Node BullMQ's does. `fetching.py` gets it the jobs."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from flowsim.client.backoff import Strategy
from flowsim.client.codec import Json
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.client.javascript import stringify
from flowsim.client.job import Job
from flowsim.client.processing import (
    Fetched,
    Processing,
    failed_reason,
    is_rate_limit,
    moved_by_processor,
)
from flowsim.hosts.attempts import Attempts, Thrown
from flowsim.hosts.failures import thrown
from flowsim.hosts.host import Host
from flowsim.hosts.model.attempt import Attempt, Work
from flowsim.hosts.model.crew import Crew
from flowsim.hosts.model.fetching import FetchingHost
from flowsim.hosts.model.locks import Lease, Locks, RenewedLocks, first_lock_duration
from flowsim.hosts.model.processors import after_behaviors, ask_strategy
from flowsim.hosts.model.stalls import Checker
from flowsim.hosts.world import World
from flowsim.record.format import WorkerEvent, WorkerRow
from flowsim.support.bullmq_constants import STALL_DEFAULTS
from flowsim.support.errors import BullMQError, DeniedError, NotJson, UnrecoverableError
from flowsim.timing.clock import next_tick

_DEFAULTS = {
    "prefix": DEFAULT_PREFIX,
    "concurrency": 1,
    "drainDelay": 5,
    "maximumRateLimitDelay": 30_000,
    **STALL_DEFAULTS,
}


class SimulatedWorker(FetchingHost):
    """One life of a worker from a scenario or from `add_worker`."""

    def __init__(self, world: World, name: str, queue: str, opts: Json, work: Work) -> None:
        opts = {**_DEFAULTS, **opts}
        link = world.connection.link(queue, opts["prefix"])
        crew = world.service(Crew)
        watchers, is_real = crew.watchers_of(link), crew.has_real_housekeeping
        duration = opts["lockDuration"] if is_real else first_lock_duration(opts)
        calls = Processing(link, Job, name, opts, duration)
        super().__init__(world, name, opts, calls, watchers.marker)
        self.link = link
        self.work = work
        self._reporter: Attempts = world.attempts
        watchers.on_lock_extended[name] = self._lock_extended
        self._stalls = watchers.stalls
        self.waits_out_outages = self._calls.waits_out_outages
        self._calls.on_unclaimed = self._leave_to_stall
        self.locks: Locks = (
            self._renewed_locks() if is_real else Locks(self.clock, self._calls, self._stalls, opts)
        )
        self._checker: Checker | None = None
        self._first_check = 0
        self._pause_is_waiting = False  # for the active jobs to end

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
            if self.connection.gate is not None:
                self.world.wires.denials.on_new_primary.add(self.name)
            self.first_connects_at = self.network.reconnects_at
        if self.paused:
            self._note_event("resume")
            self._note_event("resumed")
        self.paused = False
        if not self.attempts:
            self.locks.timer_started_at = self.clock.now
        self._check_stalls_from(self.clock.now)
        self._fill_slots()

    def pause(self, stay_blocked: bool = False) -> None:
        self._note_event("pause")
        self._stop_checking_stalls()
        self._stop_fetching(stay_blocked)
        if stay_blocked or not self.attempts:
            self._note_event("paused")
        else:
            self._pause_is_waiting = True

    def close(self) -> None:
        self._note_event("close")
        self._stop()
        if not self.attempts:
            self._note_event("closed")

    def _stop(self) -> None:
        self.closing = True
        self._stop_checking_stalls()
        self._stop_fetching(stay_blocked=False)
        if self.stopped_at is None or self.attempts:
            self.stopped_at = self.clock.now
        self._stop_sleeping_out_limit()

    def _note_event(self, event: WorkerEvent, error: str | None = None) -> None:
        self.world.notes.worker_event(self.name, self.link.trace, event, error)

    def crash(self) -> None:
        self._stop()
        self.alive = False
        if self._wake_up is not None:
            self._wake_up.cancel()
        for attempt in self.attempts:
            attempt.abandon()
            self.locks.abandon(attempt.lease)
        self.attempts.clear()
        if loop := self.world.loop_in_use:
            loop.kill(self)

    def _check_stalls_from(self, first_check: int) -> None:
        self._first_check = first_check
        wanted = self.started and not self.paused and not self.opts.get("skipStalledCheck")
        if wanted and self._wake_up is None:
            interval = self.opts["stalledInterval"]
            check = partial(self._housekeep, self._calls.recover_stalled)
            self._checker = Checker(self.name, first_check, interval, check)
            self._stalls.join(self._checker)

    def _stop_checking_stalls(self) -> None:
        if self._checker is not None:
            self._stalls.leave(self._checker)
            self._first_check, self._checker = self._checker.since, None

    # Freezes and outages

    def _lost_touch(self) -> None:
        self._stop_checking_stalls()
        for attempt in self.attempts:
            self.locks.abandon(attempt.lease)

    def _regained_touch(self, lost_at: int) -> None:
        self.locks.resume([attempt.lease for attempt in self.attempts], lost_at)
        due = next_tick(self._first_check, self.opts["stalledInterval"], lost_at)
        self._check_stalls_from(max(due, self.clock.now))

    # Redis's own faults

    def stop_housekeeping(self) -> None:
        self._lost_touch()

    def restart_housekeeping(self) -> None:
        """Go on after `stop_housekeeping`, but with real renewals and checks."""
        started_at, self.locks = self.locks.timer_started_at, self._renewed_locks()
        self.locks.timer_started_at = started_at
        self._stalls = self.world.service(Crew).watchers_of(self.link).stalls
        self._calls.set_lock_duration(self.locks.duration)
        if self._wake_up is None:
            self._regained_touch(self.clock.now)

    def _renewed_locks(self) -> RenewedLocks:
        idling, queue = self.world.wires.idling, self.link.trace
        return RenewedLocks(
            idling, queue, self.name, self.clock, self._calls, self.opts, self._housekeep
        )

    def _housekeep(self, call: Callable[[], object]) -> bool:
        """Make a renewal or a stalled check, and return whether Redis took it."""
        if self.connection.gate is None:
            call()
            return True
        try:
            self.world.wires.denials.as_sender(self.name, call)
        except DeniedError as error:
            self._note_error_event(str(error))
            return False
        return True

    def _note_error_event(self, message: str) -> None:
        self._note_event("error", message)

    # Locks

    def _lease_on(self, job: Job) -> Lease:
        return self.locks.take(self.link.trace.jobs[job.id], job.token or "")

    def _new_attempt(self, job: Job) -> Attempt:
        return Attempt(self, job, self._lease_on(job))

    def _leave_to_stall(self, job: Job) -> None:
        self.locks.abandon(self._lease_on(job))

    def _lock_extended(self, job_id: str, duration: int) -> None:
        job = self.link.trace.jobs[job_id]
        for attempt in self.attempts:
            if attempt.lease.job is job and attempt.lease.start == job.starts:
                self.locks.extended(attempt.lease, duration)

    # Running

    def spawn(self, attempt: Attempt, coroutine: Coroutine[Any, Any, None]) -> None:
        self.world.loop.spawn(coroutine, self, attempt.lease.job.generation + 1)

    def _start(self, attempt: Attempt) -> None:
        if reason := self._calls.refusal_to_start(attempt.job):
            self._reporter.refuse(attempt.lease.job, self, reason)
            self._handle_failure(attempt, UnrecoverableError(reason), None)
        else:
            attempt.open = self._reporter.begin(attempt.lease.job, self)
            self.work(attempt)

    def complete(self, attempt: Attempt, value: object) -> None:
        if not self.alive:
            return
        self._report_end(attempt, None)
        if self._must_wait_to_finish():
            send = partial(self._complete, attempt, value)
            self.round_trip(send, partial(self._completion_failed, attempt))
        else:
            self._complete(attempt, value)

    def fail(self, attempt: Attempt, error: BaseException, stack: str | None) -> None:
        if self.alive:
            self._report_end(attempt, thrown(error, failed_reason(error), stack))
            self._handle_failure(attempt, error, stack)

    def _report_end(self, attempt: Attempt, error: Thrown | None) -> None:
        assert attempt.open is not None
        self._reporter.end(attempt.open, error)
        attempt.open = None

    def _completion_failed(self, attempt: Attempt, error: BaseException) -> None:
        """Node handles a completion that fails like an error from the processor."""
        self._note_error(attempt, failed_reason(error))
        self._handle_failure(attempt, error, None)

    def _handle_failure(self, attempt: Attempt, error: BaseException, stack: str | None) -> None:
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
        if self._must_wait_to_finish():
            send = partial(self._fail, attempt, error, stack, strategy)
            self.round_trip(send, partial(self._let_go, attempt))
        elif self.alive:
            self._fail(attempt, error, stack, strategy)

    def _must_wait_to_finish(self) -> bool:
        is_instant = not self.network.latency and self._wake_up is None
        return not is_instant or self.world.triggers.watches_finishing

    def _complete(self, attempt: Attempt, value: object) -> None:
        lease = attempt.lease
        try:
            stored = "null" if value is None else stringify(value)
            fetched = self._calls.complete(attempt.job, lease.token, stored, self._wants_next())
        except (BullMQError, NotJson) as error:
            self._completion_failed(attempt, error)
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
            elif moved_by_processor(error):
                self.locks.abandon(lease)
                fetched = self._calls.fetch(lease.token) if self._wants_next() else None
            else:
                stack = stack or f"{type(error).__name__}: {message}"
                fetched = self._calls.fail(
                    job, lease.token, error, stack, self._wants_next(), strategy
                )
                self.locks.finished(lease)
        except Exception as refusal:
            attempt.stop_unless_the_jobs_own(refusal)
            # Node emits an error and lets go of the job, which stalls if it is still active.
            self._note_event("error", failed_reason(refusal))
            if failed_reason(refusal) != message:
                self._note_error(attempt, failed_reason(refusal))
            self.locks.abandon(lease)
        self._free_slot(attempt, fetched)

    def _let_go(self, attempt: Attempt, error: BaseException) -> None:
        """Give up on a failure that never reached Redis. The job stays active until it stalls."""
        self._note_event("error", str(error))
        self._note_error(attempt, str(error))
        self._free_slot(attempt, None)

    def _drop(self, attempt: Attempt, message: str) -> None:
        self._note_event("error", message)
        self.locks.abandon(attempt.lease)
        self._free_slot(attempt, None)

    def _free_slot(self, attempt: Attempt, fetched: Fetched[Job] | None) -> None:
        del self.attempts[attempt]
        if self.closing:
            self.stopped_at = self.clock.now
        self._slot_freed(fetched)
        if self._pause_is_waiting and not self.attempts:
            self._pause_is_waiting = False
            self._note_event("paused")
        if self.closing and not self.attempts:
            self._note_event("closed")

    def _note_error(self, attempt: Attempt, message: str) -> None:
        self._reporter.note_bullmq_error(attempt.lease.job, self, attempt.lease.start, message)


def follow_behaviors(world: World) -> None:
    """Apply the next scenario's behaviors to the workers that a user's code has added or adds."""
    world.service(Crew).follows_behaviors = True
    for host in world.hosts.values():
        if isinstance(host, SimulatedWorker):
            host.work = after_behaviors(world, host.work)


def new_worker(world: World, name: str | None, queue: str, opts: Json, work: Work) -> Host:
    """Make a worker from validated options, without starting it."""
    name = world.check_host_name(name or world.free_worker_name(queue, opts))
    if "backoffStrategy" in opts.get("settings", ()):
        world.expect_user_code()
    worker = SimulatedWorker(world, name, queue, opts, work)
    world.add_host(worker)
    return worker
