"""The ways to run users' code in an attempt. Coroutines need real frames, so none is compiled."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any, cast

import simpy

from flowsim.client.awaitable import AsyncJob
from flowsim.client.backoff import Strategy, awaited_strategy, is_async
from flowsim.client.job import Job
from flowsim.hosts.failures import Error, users_traceback, waiting_place
from flowsim.hosts.model.attempt import Attempt, Work
from flowsim.hosts.world import World
from flowsim.patching.event_loop import after_blocking
from flowsim.patching.fibers import Fiber
from flowsim.patching.killing import end_unwinding
from flowsim.patching.owners import Killed, Owner, context_of
from flowsim.support.errors import InputError, UnrecoverableError
from flowsim.support.frames import note_users_code, starts_steps
from flowsim.support.validation import brief

Processor = (
    Callable[[Job], object]
    | Callable[[Job, str], object]
    | Callable[[AsyncJob], Awaitable[object]]
    | Callable[[AsyncJob, str], Awaitable[object]]
)


def processor_work(processor: Callable[..., Any]) -> Work:
    """Work that calls `processor(job, token)` or `processor(job)`, plain, async or a generator."""
    arity, is_generator = _arity(processor), inspect.isgeneratorfunction(processor)

    note_users_code(processor)

    @starts_steps
    def call(attempt: Attempt) -> Work | None:
        """Calls a plain processor. Returns what ends the attempt, unless its worker has crashed."""
        try:
            args = (attempt.job, attempt.job.token)[:arity]
            if attempt.worker.world.triggers.watches_waits:
                value = attempt.watch().call(processor, *args)
            else:
                value = processor(*args)
        except Killed:
            return None
        except BaseException as error:
            attempt.stop_unless_the_jobs_own(error)
            return partial(Attempt.fail, error=error, stack=users_traceback(error))
        finally:
            end_unwinding()
        if inspect.iscoroutine(value):
            value.close()
            raise InputError(f"{brief(processor)} returned a coroutine. Declare it `async def`.")
        attempt.stop_unless_the_jobs_own(None)
        return partial(Attempt.complete, value=value)

    async def call_in_a_thread(attempt: Attempt) -> None:
        if (finish := await asyncio.to_thread(call, attempt)) is not None:
            finish(attempt)

    def start_plain(attempt: Attempt) -> None:
        worker = attempt.worker
        # A plain function cannot wait for Redis in mid-call, so it starts after the outage.
        if worker.network.is_down:
            attempt.after_round_trip(start_plain)
        elif worker.world.outside.allowed.entries:
            # It may take or wait for a real server's lock, which must not block the run.
            worker.spawn(attempt, call_in_a_thread(attempt))
        else:
            context = context_of(cast(Owner, worker), attempt.lease.job.generation + 1)
            _call_on_the_main_thread(attempt, partial(context.run, call, attempt))

    async def call_and_wait(attempt: Attempt) -> None:
        try:
            job = attempt.job if is_generator else AsyncJob(attempt.job)
            started = processor(*(job, attempt.job.token)[:arity])
            if attempt.open is not None:
                attempt.worker.world.attempts.enter(attempt.open)
                attempt.open.find_place = partial(waiting_place, started)
            running = _as_simpy_process(started) if is_generator else started
            if attempt.worker.world.triggers.watches_waits:
                running = attempt.watch().wait_for(running, started if is_generator else None)
            value = await running
        except (GeneratorExit, Killed):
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

    return spawn if is_generator or is_async(processor) else start_plain


def after_behaviors(world: World, work: Work) -> Work:
    """Wrap a user's own work, so that a scenario's behaviors can delay or fail it."""

    def start(attempt: Attempt) -> None:
        duration, message, is_final = world.attempts.injection(
            attempt.lease.job, attempt.job.attemptsMade
        )
        then = work
        if message is not None:
            then = partial(Attempt.fail, error=(UnrecoverableError if is_final else Error)(message))
        if duration:
            attempt.after(duration, then)
        else:
            then(attempt)

    return start


async def ask_strategy(
    strategy: Callable[..., Any], job: Job, error: BaseException, then: Callable[[Strategy], None]
) -> None:
    """Await an async backoff strategy. `then` gets a plain one that gives the same answer."""
    then(await awaited_strategy(strategy, AsyncJob(job), error))


def _call_on_the_main_thread(attempt: Attempt, call: Callable[[], Work | None]) -> None:
    """Runs a plain processor, which may wait on its way, and then ends its attempt."""
    calls = attempt.worker.world.loop.work.plain_calls

    def run() -> Work | None:
        finish = call()
        blocked = attempt.worker.clock.take_blocked_time()  # as by watching the clock
        if finish is not None and (blocked or calls.running_fiber):
            attempt.after(blocked, finish)
            return None
        return finish

    outcome = calls.start(run)
    if isinstance(outcome, Fiber):
        if attempt.open is not None:
            attempt.open.find_place = outcome.place
    elif outcome is not None:
        outcome(attempt)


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
