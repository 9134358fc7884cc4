"""A scenario's worker that is a real BullMQ Worker. Its processor does what Python says."""

from collections.abc import Callable
from typing import Any, cast

from flowsim.client.codec import Json, with_valid_text
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.client.javascript import stringify, well_formed
from flowsim.client.job import Job
from flowsim.hosts.attempts import Thrown
from flowsim.hosts.host import Host
from flowsim.hosts.model.attempt import Attempt, Runner, Work
from flowsim.hosts.model.locks import Lease
from flowsim.node.messages.bullmq import WorkerDid
from flowsim.node.messages.player import Finish, Jitter, ProcessorCalled, WorkerFailedJob
from flowsim.node.messages.turns import SetTimer
from flowsim.node.player.actor import Actor, OnOutcome, Stage
from flowsim.node.player.flows import flow_rows
from flowsim.node.process import NodeProcess
from flowsim.record.format import WorkerRow
from flowsim.support.bullmq_constants import STALL_DEFAULTS
from flowsim.support.errors import BullMQError, InputError, WaitingChildrenError
from flowsim.timing.chance import draw_for_start

# Before 5.0, a worker that expects a delayed job within 50 ms asks for it again and again. With no
# latency that time would never come, so a millisecond passes after this many fruitless turns.
_TURNS_IN_ONE_INSTANT = 24
_TURNS_WHILE_SPINNING = 5
_A_MOMENT = 0.001


class PlayedWorker(Host):
    def __init__(self, stage: Stage, name: str, queue: str, opts: Json, work: Work) -> None:
        self.name = name
        self.world = world = stage.world
        self.clock = world.clock
        self.connection = world.connection
        self.network = world.network
        self._stage = stage
        self._link = world.connection.link(queue, opts.get("prefix", DEFAULT_PREFIX))
        self._opts = opts
        self._slots: int = opts.get("concurrency", 1)
        self._work = work
        self._attempts: dict[Attempt, int] = {}  # with Node's number for the job
        self._held: list[Callable[[], None]] = []
        self._number = next(stage.numbers)
        self._last_progress = (-1, 0)
        self._turns_left = 0
        self._spun_at = -2
        self._actor = Actor(stage, self, self._link.trace)
        self._actor.on(ProcessorCalled, self._begin)
        self._actor.on(WorkerFailedJob, self._note_own_failure)
        self._actor.on(WorkerDid, self._note_event)
        self._actor.on(Jitter, self._jitter)
        self._actor.on(SetTimer, self._set_timer)

    # Life cycle

    def start(self) -> None:
        if self.closing or (self.started and not self.paused):
            return
        if not self.started:
            self.started_at = self.clock.now
            settings = self._link.name, self._options(), self._stage.adds_children
            self._actor.request("openWorker", self._number, *settings, then=self._opened)
        self._call("resume" if self.started else "run")
        self.started, self.paused = True, False

    def pause(self, stay_blocked: bool = False) -> None:
        self.paused = True
        if self.started:
            self._call("pause", stay_blocked)

    def close(self) -> None:
        self.closing = True
        if self.stopped_at is None or self._attempts:
            self.stopped_at = self.clock.now
        if self.started:
            self._call("close")

    def crash(self) -> None:
        if self.stopped_at is None or self._attempts:
            self.stopped_at = self.clock.now
        self.closing, self.alive = True, False
        for attempt in self._attempts:
            attempt.abandon()
        self._attempts.clear()
        self._held.clear()
        self._actor.kill()

    def thaw(self) -> None:
        held, self._held = self._held, []
        for action in held:
            action()
        self._actor.put_timers_first()
        self._actor.wake()

    def set_concurrency(self, concurrency: int) -> None:
        self._slots = concurrency
        if self.started:
            self._actor.request("setConcurrency", self._number, concurrency)

    def successor(self) -> "PlayedWorker":
        return PlayedWorker(self._stage, self.name, self._link.name, self._opts, self._work)

    def rows(self) -> list[WorkerRow]:
        return [self.row(self._link.qualified_name, self._slots, STALL_DEFAULTS | self._opts)]

    @property
    def is_busy(self) -> bool:
        return bool(self._attempts)

    def _options(self) -> str:
        opts: Json = self._opts | {"concurrency": self._slots}
        strategy = opts.pop("settings", {}).get("backoffStrategy")
        if callable(strategy):
            raise InputError(
                f"{self.world.connection.scripts.origin} runs in Node, and cannot call a Python"
                " function. Give `backoffStrategy` as a list of delays."
            )
        renewal = opts.get("lockRenewTime") or (STALL_DEFAULTS | opts)["lockDuration"] // 2
        opts["lockRenewTime"] = 2 * (max(renewal // 2, 1) - _A_MOMENT)
        return stringify(opts | {"backoffDelays": strategy})

    def _opened(self, _value: None, error: str | None) -> None:
        if error is not None and not self.closing:
            self.world.notes.call(self.name, "run", error=error)

    def _call(self, method: str, *args: object) -> None:
        self._actor.request("callWorker", self._number, method, args)

    def _note_event(self, did: WorkerDid) -> None:
        self.world.notes.worker_event(self.name, self._link.trace, did.event, did.error)

    def _set_timer(self, timer: SetTimer) -> None:
        """Set a timer, a millisecond late if it is for renewing locks.

        BullMQ renews a lock only if more than one period has passed, which real timers ensure by
        being late. With exact timers it would skip every other renewal. So `_options` gives it a
        period that is a fraction too short. Node rounds that down, and this adds the millisecond
        back.
        """
        if timer.chore == "renewal":
            timer.due += 1
        self._actor.timers.set(timer)

    def took_turn(self, process: NodeProcess) -> None:
        now, guard = self.clock.now, self.world.guard
        if self._attempts:
            guard.processor_woke()
        else:
            guard.code_woke(host=self.name)
        progress = now, len(self.world.recorder.transitions)
        if progress != self._last_progress:
            is_spinning = self._spun_at == now - 1 and progress[1] == self._last_progress[1]
            self._turns_left = _TURNS_WHILE_SPINNING if is_spinning else _TURNS_IN_ONE_INSTANT
            self._last_progress = progress
        self._turns_left -= 1
        if self._turns_left < 0 and not self.network.latency:
            self._spun_at = now
            process.pause_until(now + 1)

    # Its processor

    def _begin(self, told: ProcessorCalled) -> None:
        job = Job(self._link, told.job_id, {"atm": str(told.attempts_made)})
        lease = Lease(self._link.trace.jobs[told.job_id], "", self.clock.now, 0, for_ever=False)
        attempt = Attempt(cast(Runner, self), job, lease)
        self._attempts[attempt] = told.job
        attempt.open = self.world.attempts.begin(lease.job, self)
        self.world.guard.count_if_repeated(lease.job)
        attempt.resume(self._work)

    def _note_own_failure(self, failed: WorkerFailedJob) -> None:
        job, attempts = self._link.trace.jobs[failed.job_id], self.world.attempts
        if not failed.skips_processor:
            attempts.note_bullmq_error(job, self, failed.start or job.starts, failed.message)
        elif attempts.refuse(job, self, failed.message):
            self._actor.pause_until(self.clock.now)

    def _jitter(self, question: Jitter) -> float:
        job = self._link.trace.jobs[question.job_id]
        return draw_for_start(self.world.seed, job.key, job.starts, "backoff")

    def hold(self, action: Callable[[], None]) -> None:
        self._held.append(action)

    def complete(self, attempt: Attempt, value: object) -> None:
        self._finish(attempt, stringify(value))

    def fail(self, attempt: Attempt, error: BaseException, stack: str | None) -> None:
        self._finish(attempt, well_formed(str(error)), type(error).__name__)

    def _finish(self, attempt: Attempt, text: str, error: str | None = None) -> None:
        """End a processor. `text` is its value as JSON, or the message of its `error`."""
        assert attempt.open is not None

        def finish(attempt: Attempt) -> None:
            self._actor.post(Finish(self._attempts.pop(attempt), attempt.lease.start, text, error))
            if self.closing:
                self.stopped_at = self.clock.now

        if self.world.attempts.end(attempt.open, None if error is None else Thrown((error,), text)):
            attempt.after(0, finish)
        else:
            finish(attempt)

    # The calls that behaviors make

    def call_own_job(self, name: str, attempt: Attempt, then: Work) -> None:
        position = self.world.notes.position

        def record(value: Any, error: str | None) -> None:
            self.world.notes.call(attempt.job.id, name, with_valid_text(value), error, position)
            attempt.resume(then)

        self._request("callOwnJob", self._attempts[attempt], name, then=record)

    def add_children(self, children: list[Json], attempt: Attempt, then: Work) -> None:
        def go_on(_value: None, error: str | None) -> None:
            attempt.resume(then) if error is None else attempt.fail(BullMQError(error))

        self._actor.generation = attempt.lease.job.generation + 1
        self._request("addChildren", self._number, flow_rows(self.connection, children), then=go_on)

    def wait_for_children(self, attempt: Attempt, then: Work) -> None:
        def go_on(must_wait: bool, error: str | None) -> None:
            if error is not None or must_wait:
                attempt.fail(WaitingChildrenError() if error is None else BullMQError(error))
            else:
                attempt.resume(then)

        self._request("waitForChildren", self._attempts[attempt], then=go_on)

    def _request(self, name: str, *args: Any, then: OnOutcome) -> None:
        self._turns_left = _TURNS_IN_ONE_INSTANT
        self._actor.request(name, *args, then=then)
