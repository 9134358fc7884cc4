"""One start of a job on a worker."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Protocol

from flowsim.client.connection import Connection
from flowsim.client.job import Job
from flowsim.client.missing import flowsims_own_error
from flowsim.hosts.attempts import OpenAttempt
from flowsim.hosts.failures import stopping_the_run
from flowsim.hosts.model.locks import Lease
from flowsim.hosts.watched_calls import Watching
from flowsim.hosts.watching import Watch
from flowsim.hosts.world import World
from flowsim.patching.owners import stops_the_run
from flowsim.support.errors import BullMQError
from flowsim.timing.chance import draw_for_start, quantile
from flowsim.timing.clock import Clock, Timer
from flowsim.timing.outages import Network

OnRejection = Callable[[BullMQError], None]


class Runner(Protocol):
    """What an attempt needs of the worker that runs it."""

    name: str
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
    """A job in a simulated worker's slot. Its work ends with one call of `complete` or `fail`."""

    __slots__ = ("job", "lease", "open", "timer", "worker")

    def __init__(self, worker: Runner, job: Job, lease: Lease) -> None:
        self.worker = worker
        self.job = job
        self.lease = lease
        self.timer: Timer | None = None
        self.open: OpenAttempt | None = None  # while its processor runs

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
        """Do the next piece of work now, or when the worker thaws."""
        if self.worker.frozen:
            self.worker.hold(partial(self.resume, work))
            return
        recorder = self.worker.connection.recorder
        recorder.generation = self.lease.job.generation + 1
        try:
            if self.worker.connection.gate is None:
                work(self)
            else:
                self.worker.world.wires.denials.as_sender(self.worker.name, partial(work, self))
        finally:
            recorder.generation = 0

    def abandon(self) -> None:
        """Stop waiting for the job's work, since its worker has crashed."""
        if self.timer is not None:
            self.timer.cancel()
        if self.open is not None:
            self.worker.world.attempts.abandon(self.open)

    def watch(self) -> Watch:
        watching = self.worker.world.service(Watching)
        return watching.watch(self.worker, self.lease.job, self.lease.start)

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


# What a worker does with each job: a user's processor, or a scenario's behavior.
Work = Callable[[Attempt], None]
