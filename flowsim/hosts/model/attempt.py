"""One start of a job on a worker, and the ways to run a user's processor in it."""

import inspect
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from flowsim.client.awaitable import AsyncJob
from flowsim.client.job import Job
from flowsim.errors import InputError
from flowsim.hosts.model.locks import Lease
from flowsim.timing.chance import draw_for_start, quantile
from flowsim.timing.clock import Timer
from flowsim.timing.event_loop import stops_the_run
from flowsim.validation import brief

if TYPE_CHECKING:
    from flowsim.hosts.model.worker import WorkerProcess

Processor = (
    Callable[[Job], object]
    | Callable[[Job, str], object]
    | Callable[[AsyncJob], Awaitable[object]]
    | Callable[[AsyncJob, str], Awaitable[object]]
)


class Attempt:
    """Work on an attempt ends with one call of `complete` or `fail`, now or later."""

    __slots__ = ("job", "lease", "timer", "worker")

    def __init__(self, worker: "WorkerProcess", job: Job, lease: Lease) -> None:
        self.worker = worker
        self.job = job
        self.lease = lease
        self.timer: Timer | None = None

    def draw(self, purpose: str) -> float:
        """A draw from this start of this job's own stream."""
        return draw_for_start(self.worker.world.seed, self.lease.job.key, self.lease.start, purpose)

    def after(self, duration: Any, then: Callable[["Attempt"], None]) -> None:
        """Go on after a validated duration."""
        delay = duration if type(duration) is int else quantile(duration, self.draw("duration"))
        self.timer = self.worker.world.clock.after(delay, lambda: self.resume(then))

    def after_round_trip(self, then: Callable[["Attempt"], None]) -> None:
        self.worker.round_trip(partial(self.resume, then))

    def resume(self, work: Callable[["Attempt"], None]) -> None:
        if self.worker.frozen:
            self.worker.hold(partial(self.resume, work))
            return
        recorder = self.worker.world.connection.recorder
        recorder.generation = self.lease.job.generation + 1
        try:
            work(self)
        finally:
            recorder.generation = 0

    def complete(self, value: object = None) -> None:
        self.worker.complete(self, value)

    def fail(self, error: BaseException, stack: str | None = None) -> None:
        self.worker.fail(self, error, stack)


Work = Callable[[Attempt], None]


def stopping_the_run(error: BaseException, time: int, job_id: str) -> BaseException:
    error.add_note(f"It stopped the run at {time} ms, in job {job_id!r}.")
    return error


def users_traceback(error: BaseException) -> str:
    """Without the frame that called the processor."""
    users_frames = error.__traceback__ and error.__traceback__.tb_next
    return "".join(traceback.format_exception(None, error, users_frames))


def processor_work(processor: Callable[..., Any]) -> Work:
    """Work that calls `processor(job, token)` or `processor(job)`, plain or async."""
    arity = _arity(processor)

    def raised(attempt: Attempt, error: BaseException) -> None:
        if stops_the_run(error):
            raise stopping_the_run(error, attempt.worker.world.clock.now, attempt.job.id)
        attempt.fail(error, users_traceback(error))

    def call(attempt: Attempt) -> None:
        if attempt.worker.world.network.is_down:  # a plain function cannot wait part way
            return attempt.after_round_trip(call)
        try:
            value = processor(*(attempt.job, attempt.job.token)[:arity])
        except BaseException as error:
            return raised(attempt, error)
        if inspect.iscoroutine(value):
            value.close()
            raise InputError(f"{brief(processor)} returned a coroutine. Declare it `async def`.")
        return attempt.complete(value)

    async def call_and_wait(attempt: Attempt) -> None:
        try:
            value = await processor(*(AsyncJob(attempt.job), attempt.job.token)[:arity])
        except GeneratorExit:
            raise
        except BaseException as error:
            return raised(attempt, error)
        return attempt.complete(value)

    def spawn(attempt: Attempt) -> None:
        generation = attempt.lease.job.generation + 1
        attempt.worker.world.loop.spawn(call_and_wait(attempt), attempt.worker, generation)

    is_async = any(map(inspect.iscoroutinefunction, (processor, type(processor).__call__)))
    return spawn if is_async else call


def _arity(processor: Callable[..., Any]) -> int:
    if callable(processor):
        signature = inspect.signature(processor)
        # A second parameter with a default is the token only if it says so.
        for arity in (2, 1) if "token" in signature.parameters else (1, 2):
            try:
                signature.bind(*range(arity))
            except TypeError:
                continue
            return arity
    raise InputError(f"a processor is a function of (job) or (job, token); got {brief(processor)}.")
