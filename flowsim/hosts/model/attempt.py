"""One start of a job on a worker, and the ways to run a user's processor in it."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import partial
from typing import Any, Protocol

import simpy

from flowsim.client.awaitable import AsyncJob
from flowsim.client.backoff import is_async
from flowsim.client.connection import Connection
from flowsim.client.job import Job
from flowsim.client.missing import flowsims_own_error
from flowsim.errors import BullMQError, InputError, UnrecoverableError
from flowsim.hosts.failures import Error, stopping_the_run, users_traceback
from flowsim.hosts.model.locks import Lease
from flowsim.hosts.watching import Watch
from flowsim.hosts.world import World
from flowsim.timing.chance import draw_for_start, quantile
from flowsim.timing.clock import Clock, Timer
from flowsim.timing.event_loop import after_blocking, stops_the_run
from flowsim.timing.killing import Killed
from flowsim.timing.network import Network
from flowsim.validation import brief

Processor = (
    Callable[[Job], object]
    | Callable[[Job, str], object]
    | Callable[[AsyncJob], Awaitable[object]]
    | Callable[[AsyncJob, str], Awaitable[object]]
)
OnRejection = Callable[[BullMQError], None]


class Runner(Protocol):
    """What an attempt needs of the worker that runs it."""

    world: World
    clock: Clock
    connection: Connection
    network: Network
    alive: bool
    frozen: bool

    def hold(self, action: Callable[[], None]) -> None: ...
    def round_trip(
        self, action: Callable[[], None], on_rejection: OnRejection | None = None
    ) -> None: ...
    def spawn(self, attempt: "Attempt", coroutine: Coroutine[Any, Any, None]) -> None: ...
    def complete(self, attempt: "Attempt", value: object) -> None: ...
    def fail(self, attempt: "Attempt", error: BaseException, stack: str | None) -> None: ...


class Attempt:
    """Work on an attempt ends with one call of `complete` or `fail`, now or later."""

    __slots__ = ("job", "lease", "timer", "worker")

    def __init__(self, worker: Runner, job: Job, lease: Lease) -> None:
        self.worker = worker
        self.job = job
        self.lease = lease
        self.timer: Timer | None = None

    def draw(self, purpose: str) -> float:
        """A random number that depends only on the seed, the job, this start and the purpose."""
        seed = self.worker.connection.seed
        return draw_for_start(seed, self.lease.job.key, self.lease.start, purpose)

    def after(self, duration: Any, then: Callable[["Attempt"], None]) -> None:
        """Call `then` after a time, or after a draw from a distribution of times."""
        delay = duration if type(duration) is int else quantile(duration, self.draw("duration"))
        self.timer = self.worker.clock.after(delay, lambda: self.resume(then))

    def after_round_trip(self, then: Callable[["Attempt"], None]) -> None:
        self.worker.round_trip(partial(self.resume, then), self.fail)

    def resume(self, work: Callable[["Attempt"], None]) -> None:
        if self.worker.frozen:
            self.worker.hold(partial(self.resume, work))
            return
        recorder = self.worker.connection.recorder
        recorder.generation = self.lease.job.generation + 1
        try:
            work(self)
        finally:
            recorder.generation = 0

    def watch(self) -> Watch:
        return Watch(self.worker.world, self.worker, self.lease.job, self.lease.start)

    def stop_unless_the_jobs_own(self, error: BaseException | None) -> None:
        """Raise if users' code met an error that is about flowsim or the test, and not the job."""
        connection = self.worker.connection
        fatal: BaseException | None = connection.unmodelled_call
        connection.unmodelled_call = None
        if fatal is None and error is not None:
            fatal = error if stops_the_run(error) else flowsims_own_error(error)
        if fatal is not None:
            raise stopping_the_run(fatal, self.worker.clock.now, self.job.id)

    def complete(self, value: object = None) -> None:
        self.worker.complete(self, value)

    def fail(self, error: BaseException, stack: str | None = None) -> None:
        self.worker.fail(self, error, stack)


Work = Callable[[Attempt], None]


def processor_work(processor: Callable[..., Any]) -> Work:
    """Work that calls `processor(job, token)` or `processor(job)`, plain, async or a generator."""
    arity, is_generator = _arity(processor), inspect.isgeneratorfunction(processor)

    def call(attempt: Attempt) -> None:
        if attempt.worker.network.is_down:  # a plain function cannot wait part way
            return attempt.after_round_trip(call)
        try:
            args = (attempt.job, attempt.job.token)[:arity]
            if attempt.worker.world.triggers.watches_waits:
                value = attempt.watch().call(processor, *args)
            else:
                value = processor(*args)
        except Killed:
            attempt.worker.clock.take_blocked_time()
            return None
        except BaseException as error:
            attempt.stop_unless_the_jobs_own(error)
            failure = partial(Attempt.fail, error=error, stack=users_traceback(error))
            return _after_its_sleeps(attempt, failure)
        if inspect.iscoroutine(value):
            value.close()
            raise InputError(f"{brief(processor)} returned a coroutine. Declare it `async def`.")
        attempt.stop_unless_the_jobs_own(None)
        return _after_its_sleeps(attempt, partial(Attempt.complete, value=value))

    async def call_and_wait(attempt: Attempt) -> None:
        try:
            job = attempt.job if is_generator else AsyncJob(attempt.job)
            started = processor(*(job, attempt.job.token)[:arity])
            running = _as_simpy_process(started) if is_generator else started
            if attempt.worker.world.triggers.watches_waits:
                running = attempt.watch().wait_for(running, started if is_generator else None)
            value = await running
        except GeneratorExit:
            raise
        except BaseException as error:
            attempt.stop_unless_the_jobs_own(error)
            await after_blocking(attempt.worker.clock)
            return attempt.fail(error, users_traceback(error))
        attempt.stop_unless_the_jobs_own(None)
        await after_blocking(attempt.worker.clock)
        return attempt.complete(value)

    def spawn(attempt: Attempt) -> None:
        attempt.worker.spawn(attempt, call_and_wait(attempt))

    return spawn if is_generator or is_async(processor) else call


def after_behaviors(world: World, work: Work) -> Work:
    """For a worker that no scenario made: behaviors add their time, and fail in its place."""

    def start(attempt: Attempt) -> None:
        assert world.inject is not None
        duration, message, is_final = world.inject(attempt.lease.job, attempt.job.attemptsMade)
        then = work
        if message is not None:
            then = partial(Attempt.fail, error=(UnrecoverableError if is_final else Error)(message))
        if duration:
            attempt.after(duration, then)
        else:
            then(attempt)

    return start


def _after_its_sleeps(attempt: Attempt, finish: Work) -> None:
    """A plain function cannot wait part way, so the time of its `time.sleep`s passes afterwards."""
    if slept := attempt.worker.clock.take_blocked_time():
        attempt.after(slept, finish)
    else:
        finish(attempt)


async def _as_simpy_process(generator: Generator[Any, Any, object]) -> object:
    """Wait for each event that the generator yields, as SimPy would."""
    resume: Callable[[Any], Any] = generator.send
    outcome = None
    while True:
        try:
            event = resume(outcome)
        except StopIteration as stop:
            return stop.value
        if not isinstance(event, simpy.Event):
            raise InputError(f"a processor yielded {brief(event)}. Yield a SimPy event.")
        try:
            resume, outcome = generator.send, await event  # type: ignore[misc]
        except Exception as error:
            resume, outcome = generator.throw, error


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
