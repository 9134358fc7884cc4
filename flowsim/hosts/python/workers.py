"""The official client's Worker as a process that can be watched, crashed and restarted."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import bullmq
from bullmq.custom_errors import DelayedError, WaitingChildrenError

from flowsim.hosts.model.attempt import stopping_the_run, users_traceback
from flowsim.hosts.model.marker import LONGEST_BLOCK
from flowsim.hosts.process import Process
from flowsim.hosts.world import World
from flowsim.record import ErrorRow
from flowsim.timing.event_loop import set_generation, stops_the_run
from flowsim.timing.triggers import FINISHING

# Kept before any is replaced.
_run, _close, _emit = bullmq.Worker.run, bullmq.Worker.close, bullmq.Worker.emit


class AppWorker(Process):
    """The application keeps its Worker object through a restart, and this is one life of it."""

    def __init__(self, workers: "AppWorkers", name: str, worker: Any) -> None:
        self.name = name
        self.worker = worker
        self.opts = worker.opts
        self.link = workers.world.connection.link(worker.name, worker.prefix)
        self.started = True
        self.started_at = workers.world.clock.now
        self.died = workers.world.loop.create_future()
        self._workers = workers
        self._world = workers.world
        self._last_concurrency = self._frozen_until = 0
        self._processor = worker.processor
        self._task: asyncio.Task[None] | None = None
        self._ended: asyncio.Future[None] = workers.world.loop.create_future()
        self._was_closed = False

    @property
    def concurrency(self) -> int:
        return int(self.worker.opts["concurrency"]) if self.alive else self._last_concurrency

    @concurrency.setter
    def concurrency(self, concurrency: int) -> None:
        self.worker.opts["concurrency"] = concurrency

    @property
    def paused(self) -> bool:  # type: ignore[override]
        return bool(self.alive and self.worker.paused)

    @property
    def closing(self) -> bool:  # type: ignore[override]
        return bool(not self.alive or self.worker.closing)

    @property
    def is_busy(self) -> bool:
        return bool(self.alive and self.worker.jobs)

    @property
    def has_crashed(self) -> bool:
        return not self._was_closed and bool(not self.alive or self.worker.forceClosing)

    @property
    def poll_time(self) -> int:
        """The longest gap between its looks at the queue. The client rounds up to seconds."""
        return int(max(self.worker.opts["drainDelay"] * 1000, LONGEST_BLOCK)) + 1000

    @property
    def settling_time(self) -> int:
        """How long its stalled checks may take to find a job."""
        return int(self.worker.opts["lockDuration"] + 2 * self.worker.opts["stalledInterval"])

    def woke(self) -> None:
        self._workers.on_wake()

    def lock_keys(self) -> list[str]:
        held = self.worker.lockManager.get_tracked_job_ids() if self.alive else ()
        return [f"{self.link.base}{job_id}:lock" for job_id in held]

    def run(self) -> None:
        self._workers.on_change()
        if self._task is None:
            self.worker.processor = self._process
            self._task = self._world.loop.spawn(_run(self.worker), self, 0)
            self._task.add_done_callback(self._run_ended)
        elif not self.closing:
            self.worker.resume()

    async def run_to_the_end(self) -> None:
        self.run()
        try:
            await self._ended
        except asyncio.CancelledError:
            if (task := self._workers.lives[self.worker]._task) is not None:
                task.cancel()
            raise

    async def close_and_wait(self, force: bool) -> None:
        """A worker that dies is closed as far as the application can tell."""
        if self.alive:
            closing = self._world.loop.spawn(_close(self.worker, force), self, 0)
            wait = partial(asyncio.wait, [closing, self.died], return_when=asyncio.FIRST_COMPLETED)
            try:
                await wait()
            except asyncio.CancelledError:
                await wait()  # as the client does
                raise
            self.stopped_at = self.stopped_at or self._world.clock.now
            self._workers.on_change()

    def pause(self, stay_blocked: bool = False) -> None:
        self._world.loop.spawn(self.worker.pause(True), self, 0)

    def close(self) -> None:
        self._world.loop.spawn(self.close_and_wait(False), self, 0)

    def crash(self) -> None:
        if self.alive:
            self._workers.on_change()
            self._last_concurrency, self.alive = self.concurrency, False
            self.stopped_at = self._world.clock.now if self.stopped_at is None else self.stopped_at
            self.died.set_result(None)
            self._world.loop.unwind(self)
            self._world.loop.drop_timers(self)
            self.worker.processor = self._processor

    def end_with_the_application(self) -> None:
        if self.alive:
            self._was_closed = not self.is_busy and not self.has_crashed
            self.crash()

    def freeze(self, until: int) -> None:
        def thaw() -> None:
            if until == self._frozen_until:
                self.frozen = False
                self._workers.on_change()
                self._world.loop.release(self)

        self._workers.on_change()
        self.frozen, self._frozen_until = True, max(until, self._frozen_until)
        self._world.clock.at(until, thaw)

    def successor(self) -> "AppWorker":
        self.end_with_the_application()
        worker, listeners = self.worker, self.worker._callbacks
        bullmq.Worker.__init__(
            worker, worker.name, self._processor, {**worker.opts, "autorun": False}
        )
        worker._callbacks = listeners
        new = self._workers.lives[worker] = AppWorker(self._workers, self.name, worker)
        new._ended = self._ended
        return new

    def _run_ended(self, task: asyncio.Task[None]) -> None:
        if self._ended.done():
            return
        if not task.cancelled() and (error := task.exception()):
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)

    async def _process(self, job: Any, *args: Any) -> Any:
        world, trace = self._world, self.link.trace.jobs[job.id]
        start = trace.starts
        world.guard.step(trace)
        set_generation(trace.generation + 1)
        try:
            if self._workers.before_job is not None:
                await self._workers.before_job(trace, job.attemptsMade)
            return await self._processor(job, *args)
        except BaseException as error:
            if world.is_closed or isinstance(error, asyncio.CancelledError | GeneratorExit):
                raise
            if stops_the_run(error):
                world.loop.stop_run(stopping_the_run(error, world.clock.now, job.id))
            elif not isinstance(error, DelayedError | WaitingChildrenError):
                trace.reason = str(error)
                stack = users_traceback(error)
                world.errors.append(
                    ErrorRow(world.clock.now, trace.index, self.name, start, str(error), stack)
                )
            raise
        finally:
            if world.triggers.watches_finishing and self.alive:
                world.triggers.notice(trace, FINISHING)
                await asyncio.sleep(0)


class AppWorkers:
    def __init__(
        self, world: World, on_change: Callable[[], None], on_wake: Callable[[], None]
    ) -> None:
        self.on_wake = on_wake
        self.world = world
        self.on_change = on_change
        self.lives: dict[Any, AppWorker] = {}  # the latest of each Worker
        self.before_job: Callable[[Any, int], Awaitable[None]] | None = None

    def replacements(self) -> dict[str, Any]:
        """Members of bullmq.Worker, for as long as the simulation runs."""

        async def run(worker: Any) -> None:
            if worker.running:
                await _run(worker)  # which refuses
            name = self.world.free_worker_name(worker.name, worker.opts)
            self.lives[worker] = self.world.workers[name] = life = AppWorker(self, name, worker)
            await life.run_to_the_end()

        async def close(worker: Any, force: bool = False) -> None:
            life = self.lives.get(worker)
            await (_close(worker, force) if life is None else life.close_and_wait(force))

        return {"run": run, "close": close}

    def emit(self, emitter: Any, *args: Any, **options: Any) -> None:
        """The client would take a listener's failed assertion for a failed job."""
        try:
            _emit(emitter, *args, **options)
        except Exception as error:
            if stops_the_run(error):
                self.world.loop.stop_run(error)
            raise
