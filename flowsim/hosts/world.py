"""Everything in one simulation, and the loop that moves it on."""

import asyncio
import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import count
from math import inf
from typing import TYPE_CHECKING

from flowsim.client.codec import Json
from flowsim.client.connection import Connection, QueueLink
from flowsim.client.job import Job
from flowsim.client.job_fields import read_job
from flowsim.errors import BullMQError, InputError
from flowsim.hosts.model.attempt import Work
from flowsim.hosts.model.marker import Marker
from flowsim.hosts.model.stalls import StallWatch
from flowsim.hosts.model.worker import WorkerProcess
from flowsim.hosts.process import Process
from flowsim.progress import showing_progress
from flowsim.record import CallRow, ErrorRow, FaultRow
from flowsim.recording.recorder import JobTrace
from flowsim.times import LONGEST
from flowsim.timing.clock import Clock
from flowsim.timing.event_loop import Owner, VirtualLoop
from flowsim.timing.guard import Guard
from flowsim.timing.network import GAVE_UP, Network
from flowsim.timing.triggers import Triggers
from flowsim.validation import suggest

if TYPE_CHECKING:
    from flowsim.hosts.python.application import Application

_END_OF_TIME = 10 * LONGEST
_ALLOCATIONS_PER_COLLECTION = 300_000
_MOST_NAMES_TO_SUGGEST_FROM = 2000


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Nearly all that a run allocates stays alive, so frequent collections find nothing."""
    thresholds = gc.get_threshold()
    if thresholds[0] in (0, _ALLOCATIONS_PER_COLLECTION):  # off, or another run has set it
        yield
        return
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION, 50, 100)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class World:
    def __init__(
        self, connection: Connection, seed: int, latency: int, patience: float, progress: bool
    ) -> None:
        self.seed = seed
        self.connection = connection
        connection.round_trip = self._round_trip
        self.clock = Clock(self._time_passed)
        self.network = Network(self.clock, latency)
        self.triggers = Triggers(self.clock, connection.recorder)
        self.token_numbers = count()
        self.loop_in_use: VirtualLoop | None = None
        self.app: Application | None = None
        self.faults: list[FaultRow] = []
        self.guard = Guard(self.connection.recorder, patience)
        self.workers: dict[str, Process] = {}
        self.replaced_workers: list[Process] = []
        self.calls: list[CallRow] = []
        self.errors: list[ErrorRow] = []
        self._progress = progress
        self._watchers: dict[QueueLink, tuple[Marker, StallWatch]] = {}
        self._unnamed_workers: Counter[str] = Counter()
        self._horizon = inf
        self._running = self.is_closed = False

    @property
    def loop(self) -> VirtualLoop:
        if self.loop_in_use is None:
            self.loop_in_use = VirtualLoop(self.clock, self._async_code_woke)  # type: ignore[abstract]
        return self.loop_in_use

    def add_worker(self, name: str | None, queue: str, opts: Json, work: Work) -> WorkerProcess:
        """Make a worker from validated options, without starting it."""
        if name in self.workers:
            raise InputError(f"there is already a worker named {name!r}. Choose another name.")
        name = name or self.free_worker_name(queue, opts)
        self.workers[name] = process = WorkerProcess(self, name, queue, opts, work)
        return process

    def free_worker_name(self, queue: str, opts: Json) -> str:
        stem = opts.get("name") or f"{queue}-worker"
        while True:
            self._unnamed_workers[stem] += 1
            number = self._unnamed_workers[stem]
            if (name := stem if number == 1 else f"{stem}-{number}") not in self.workers:
                return name

    def queue_watchers(self, link: QueueLink) -> tuple[Marker, StallWatch]:
        if link not in self._watchers:
            self._watchers[link] = Marker(self.clock, link), StallWatch(self.clock, link)
            link.on_lock_extended = partial(self._lock_extended, link)
        return self._watchers[link]

    def replace_worker(self, name: str) -> Process:
        old = self.workers[name]
        self.replaced_workers.append(old)
        self.workers[name] = old.successor()
        return self.workers[name]

    def cut_network(self, duration: int) -> None:
        if self.app is not None:
            raise InputError("flowsim does not model an outage for an application. Leave it out.")
        self.network.cut(duration)
        self.note_fault("redis", "outage", self.network.reconnects_at)
        for worker in self.workers.values():
            if worker.alive and isinstance(worker, WorkerProcess):
                worker.lose_touch()
        for marker, _ in self._watchers.values():
            marker.interrupt(self.network.reconnects_at)

    def when_reachable(
        self, action: Callable[[int], object], on_rejection: Callable[[str], object]
    ) -> None:
        """Make a Queue's or FlowProducer's call, now or when the outage ends.

        `action` gets the time of sending. If the client gives up first, `on_rejection` gets its
        error message instead.
        """
        network, sent_at = self.network, self.clock.now

        def send() -> None:
            if not network.is_down:
                action(sent_at)
            elif (deadline := network.gives_up_at(sent_at)) <= self.clock.now:
                on_rejection(GAVE_UP)
            else:
                self.clock.at(min(network.reconnects_at, deadline), send)

        send()

    def note_fault(self, target: str, fault: str, until: int | None = None) -> None:
        self.faults.append(FaultRow(self.clock.now, target, fault, until))

    def find_job(self, reference: str, queue: str | None = None) -> JobTrace:
        """The one job that has, or had, this id or else this name."""
        traces = [b.trace for b in self.connection.queues.values() if queue in (None, b.name)]
        found = [trace.jobs[reference] for trace in traces if reference in trace.jobs]
        if not found:
            jobs = [job for trace in traces for job in trace.jobs.values()]
            found = [job for job in jobs if job.name == reference]
        if not found:
            known = [n for job in jobs[:_MOST_NAMES_TO_SUGGEST_FROM] for n in (job.id, job.name)]
            hint = suggest(reference, known)
            raise InputError(f"no job with the id or name {reference!r} has been added. {hint}")
        if len(found) > 1:
            raise InputError(
                f"{reference!r} fits {len(found):,} jobs, such as {found[0].key} and"
                f" {found[1].key}. Give an id, and the queue if the id is in several."
            )
        return found[0]

    def read_job(self, job: JobTrace) -> Job | None:
        return read_job(Job, self.connection.link(job.queue.name, job.queue.prefix), job.id)

    def advance(self, horizon: float = inf, done: Callable[[], bool] | None = None) -> bool:
        """Run until nothing more can happen by `horizon`, or the guard stops the run.

        Returns True, at once, when `done()` holds.
        """
        if self.is_closed:
            raise InputError("this simulation is closed. Make a new one.")
        if self._running:
            raise InputError("a processor cannot run the simulation. Await asyncio.sleep instead.")
        clock, guard = self.clock, self.guard
        guard.reset()
        self._horizon, self._running = horizon, True
        last = min(horizon, _END_OF_TIME)
        progress = showing_progress(self.connection) if self._progress else nullcontext()
        try:
            with collecting_rarely(), progress, self._with_app():
                while clock.pending and guard.verdict is None:
                    if not clock.step(last):
                        if horizon == inf:
                            guard.verdict = "the next thing to happen is over 1,000 years away"
                        break
                    if done is not None and done():
                        return True
        finally:
            self._running = False
        return False

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            with self._with_app():
                if self.app is not None:
                    self.app.close()
                for worker in self.workers.values():
                    worker.alive = False
                if self.loop_in_use:
                    self.loop_in_use.close(self.app.release_connections if self.app else None)
            self.connection.engine.close()

    def _with_app(self) -> AbstractContextManager[None]:
        return nullcontext() if self.app is None else self.app.running()

    async def _round_trip(self) -> None:
        network, sent_at = self.network, self.clock.now
        await asyncio.sleep(network.latency / 1000)  # even 0 lets other tasks run
        while network.is_down:
            deadline = network.gives_up_at(sent_at)
            if deadline <= self.clock.now:
                raise BullMQError(GAVE_UP)
            await asyncio.sleep((min(network.reconnects_at, deadline) - self.clock.now) / 1000)

    def _time_passed(self, time: int) -> None:
        self.connection.set_time(time)
        if self._horizon < inf:
            self.guard.note_progress()  # the run is getting nearer to its end

    def _async_code_woke(self, owner: Owner | None, generation: int) -> None:
        self.connection.recorder.generation = generation
        if owner is not None:
            owner.woke()
            if generation and isinstance(owner, Process):
                self.guard.step(None)

    def _lock_extended(self, link: QueueLink, job_id: str, duration: int) -> None:
        job = link.trace.jobs[job_id]
        worker = self.workers[job.worker or ""]
        if isinstance(worker, WorkerProcess):
            for attempt in worker.attempts:
                if attempt.lease.job is job and attempt.lease.start == job.starts:
                    worker.locks.extended(attempt.lease, duration)
