"""The one reporter of attempts. Every host tells it when a processor begins and how it ends."""

from collections.abc import Callable
from typing import NamedTuple

from flowsim.hosts.host import Host
from flowsim.record.format import OutlastedRow, UnsettledRow
from flowsim.record.notes import Notes
from flowsim.record.traces import JobTrace
from flowsim.support.errors import RateLimitError
from flowsim.timing.clock import Clock
from flowsim.timing.guard import Guard
from flowsim.timing.resources import ResourceWaits
from flowsim.timing.triggers import FINISHING, Triggers


class Thrown(NamedTuple):
    """The error with which a processor ended."""

    classes: tuple[str, ...]  # the name of its class, and of any that it inherits from
    message: str
    stack: str | None = None


class Injection(NamedTuple):
    """What a scenario's behavior does before a user's own processor."""

    duration: int = 0
    error: str | None = None  # the processor is not called, and the attempt fails with this
    is_unrecoverable: bool = False


class OpenAttempt:
    """A call of a processor that has not ended."""

    __slots__ = ("began_at", "find_place", "host", "job", "start")

    def __init__(self, job: JobTrace, host: Host, began_at: int) -> None:
        self.job = job
        self.host = host
        self.start = job.starts
        self.began_at = began_at
        # A host that can tell where the user's code is waiting sets this. It gives FILE:LINE.
        self.find_place: Callable[[], str | None] | None = None


class Attempts:
    def __init__(self, clock: Clock, notes: Notes, guard: Guard, triggers: Triggers) -> None:
        self._clock = clock
        self._notes = notes
        self._guard = guard
        self._triggers = triggers
        self.resource_waits = ResourceWaits(clock)
        self._open: dict[OpenAttempt, None] = {}
        self._injector: Callable[[JobTrace, int], Injection] | None = None

    def begin(self, job: JobTrace, host: Host) -> OpenAttempt:
        """Report that a worker is about to call its processor."""
        self._guard.job_started(job)
        job.last_processed = job.starts
        attempt = OpenAttempt(job, host, self._clock.now)
        self._open[attempt] = None
        return attempt

    def enter(self, attempt: OpenAttempt) -> None:
        """Report that the running asyncio task is this attempt's processor."""
        self.resource_waits.follow(attempt.job.index)

    def end(self, attempt: OpenAttempt, thrown: Thrown | None = None) -> bool:
        """Report that a processor has returned or thrown, before Redis is told.

        If this returns True, the host must let the clock take a step first, as a fault may be due.
        """
        self.abandon(attempt)
        job = attempt.job
        if job.state != "active" or job.starts != attempt.start:
            self._notes.outlasted.append(OutlastedRow(job.index, attempt.start))
        if thrown is not None:
            worker = attempt.host.name
            signal = _signal(thrown, attempt.host.known_signals)
            if signal is None or signal == "UnrecoverableError":
                self._notes.error(job, worker, attempt.start, thrown.message, thrown.stack)
            if signal is not None:
                self._notes.signal(job, worker, signal)
        return self._finishing(job)

    def abandon(self, attempt: OpenAttempt) -> None:
        """Report that nothing waits for a processor any more, as after a crash."""
        self._open.pop(attempt, None)
        if attempt.host.is_real_client:
            attempt.job.queue.changed(self._clock.now)  # its lock is no longer renewed

    def refuse(self, job: JobTrace, host: Host, message: str) -> bool:
        """Report that a worker fails a job without calling its processor. Returns as `end` does."""
        self._guard.job_started(job)
        job.last_processed = 0
        self.note_bullmq_error(job, host, job.starts, message)
        return self._finishing(job)

    def note_bullmq_error(self, job: JobTrace, host: Host, start: int, message: str) -> None:
        """Report an error of BullMQ's own code in an attempt, such as a refused completion."""
        self._notes.error(job, host.name, start, message, None, by_processor=False)

    def unsettled(self) -> list[UnsettledRow]:
        """The processors that are still running."""
        return [
            UnsettledRow(
                attempt.began_at,
                attempt.host.name,
                "processor",
                attempt.job.queue.qualified_name,
                attempt.job.index,
                None if attempt.find_place is None else attempt.find_place(),
            )
            for attempt in self._open
            if attempt.host.alive
        ]

    def _finishing(self, job: JobTrace) -> bool:
        if self._triggers.watches_finishing:
            self._triggers.notice(job, FINISHING)
        return self._triggers.watches_finishing

    # A scenario's behaviors, on top of users' own processors

    def inject(self, injector: Callable[[JobTrace, int], Injection]) -> None:
        """Apply behaviors from now on. `injector` gets a job and its `attemptsMade`."""
        self._injector = injector

    @property
    def injects(self) -> bool:
        return self._injector is not None

    def injection(self, job: JobTrace, attempts_made: int) -> Injection:
        return Injection() if self._injector is None else self._injector(job, attempts_made)


def _signal(thrown: Thrown, known: tuple[str, ...]) -> str | None:
    """The name of the error, if it is one with which a processor steers its worker."""
    # BullMQ knows a rate limit by its message alone, since API clients use the class name too.
    if thrown.message == RateLimitError.default_message and "RateLimitError" in known:
        return "RateLimitError"
    return next((n for n in thrown.classes if n in known and n != "RateLimitError"), None)
