"""The official Python client's workers, as hosts that can be watched, crashed and restarted."""

import asyncio
import random
import uuid
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import bullmq
from bullmq.event_emitter import EventEmitter
from bullmq.queue_keys import QueueKeys

from flowsim.client.javascript import well_formed
from flowsim.hosts.failures import Error, stopping_the_run, thrown, users_traceback, waiting_place
from flowsim.hosts.host import Host
from flowsim.hosts.idling import Kind
from flowsim.hosts.python.links import Links
from flowsim.hosts.watched_calls import Watching
from flowsim.hosts.world import Service, World
from flowsim.patching.event_loop import Cancellable
from flowsim.patching.owners import Killed, Owner, set_generation, stops_the_run
from flowsim.record.format import APP, UnsettledRow, WorkerRow
from flowsim.support.frames import note_users_code, running_step, users_line
from flowsim.support.patches import Patches

# Kept before any is replaced.
_run, _close, _emit = bullmq.Worker.run, bullmq.Worker.close, EventEmitter.emit
_pause, _resume = bullmq.Worker.pause, bullmq.Worker.resume
_get_keys, _new_queue, _shield = QueueKeys.getKeys, bullmq.Queue.__init__, asyncio.shield

# The client's own timers, by the coroutine of the task that sets them.
_HOUSEKEEPING: dict[str, Kind] = {
    "LockManager._renewal_loop": "renewal",
    "Timer._job": "stalled check",
    **dict.fromkeys(["Worker.waitForJob", "Worker.retryIfFailed"], "retry"),
    **dict.fromkeys(["QueueEvents._autorun", "QueueEvents.run"], "retry"),
}
_RECORDED_EVENTS = ("paused", "resumed", "closed", "error")


class AppWorker(Host):
    """The application keeps its Worker object through a restart, and this is one life of it."""

    known_signals = ("DelayedError", "WaitingChildrenError", "UnrecoverableError")

    def __init__(self, workers: "AppWorkers", name: str, worker: Any) -> None:
        self._world = world = workers.world
        self.name = name
        self.clock = world.clock
        self.worker = worker
        self.queue = world.recorder.queue(worker.prefix, worker.name)
        self.started = True
        self.started_at = world.clock.now
        self.task: asyncio.Task[None] | None = None
        # Done when the Worker has ended for good. A restart does not end it.
        self.ended: asyncio.Future[None] = world.loop.create_future()
        self._died = world.loop.create_future()
        self._workers = workers
        self._slots = int(worker.opts["concurrency"])
        self._processor = worker.processor
        self._was_closed = False
        self._unsettled: dict[object, UnsettledRow] = {}
        note_users_code(worker.processor)

    @property
    def concurrency(self) -> int:
        """The application may change it at any time, by editing the worker's options."""
        if self.alive and (now := int(self.worker.opts["concurrency"])) != self._slots:
            self._world.notes.concurrency(self.name, self._slots, now)
            self._slots = now
        return self._slots

    def set_concurrency(self, concurrency: int) -> None:
        self._slots = self.worker.opts["concurrency"] = concurrency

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

    def rows(self) -> list[WorkerRow]:
        return [self.row(self.queue.qualified_name, self.concurrency, self.worker.opts)]

    def unsettled_calls(self) -> list[UnsettledRow]:
        return list(self._unsettled.values()) if self.alive else []

    def note(self, event: Any, error: str | None = None) -> None:
        if self.alive and not self._world.is_closed:
            self._world.notes.worker_event(self.name, self.queue, event, error)

    async def follow_call(self, method: str, call: Coroutine[Any, Any, None]) -> None:
        """Records a call of `pause` or `close`, and lists it as unsettled until it returns."""
        self.note(method)
        queue, place = self.queue.qualified_name, users_line(running_step())
        row = UnsettledRow(self.clock.now, self.name, f"Worker.{method}", queue, None, place)
        self._unsettled[call] = row
        try:
            await call
        finally:
            del self._unsettled[call]

    def start(self) -> None:
        if self.task is None:
            self.worker.processor = self._process
            self.task = self._world.loop.spawn(_run(self.worker), self, 0)
            self.task.add_done_callback(self._run_ended)
        elif not self.closing:
            self.worker.resume()

    def pause(self, stay_blocked: bool = False) -> None:
        self._world.loop.spawn(self.worker.pause(True), self, 0)

    def close(self) -> None:
        self._world.loop.spawn(self.worker.close(), self, 0)

    async def close_and_wait(self, force: bool) -> None:
        """Closes the worker, and returns when it has closed or crashed."""
        if self.alive:
            closing = self._world.loop.spawn(_close(self.worker, force), self, 0)
            wait = partial(asyncio.wait, [closing, self._died], return_when=asyncio.FIRST_COMPLETED)
            try:
                await wait()
            except asyncio.CancelledError:
                await wait()  # as the client does
                raise
            self.stopped_at = self.stopped_at or self.clock.now

    def crash(self) -> None:
        if self.alive:
            self._end()
            self._workers.kill(self)

    def shut_down(self) -> None:
        if self.alive:
            self._was_closed = not self.is_busy and not self.has_crashed
            self._end()
            self._world.loop.drop_timers(self)
            self._world.service(Links).drop_those_of(self)

    def thaw(self) -> None:
        self._world.loop.release(self)

    def sharing_its_loop(self) -> list[Host]:
        return self._workers.living_hosts()

    def successor(self) -> "AppWorker":
        self.shut_down()
        worker, listeners = self.worker, self.worker._callbacks
        opts = {**worker.opts, "autorun": False}
        bullmq.Worker.__init__(worker, worker.name, self._processor, opts)
        worker._callbacks = listeners
        new = self._workers.lives[worker] = AppWorker(self._workers, self.name, worker)
        new.ended = self.ended
        return new

    def _end(self) -> None:
        self._slots, self.alive = self.concurrency, False
        self.stopped_at = self.clock.now if self.stopped_at is None else self.stopped_at
        self._died.set_result(None)
        self.worker.processor = self._processor

    def _run_ended(self, task: asyncio.Task[None]) -> None:
        if self.ended.done():
            return
        if not task.cancelled() and (error := task.exception()):
            self.note("raised", well_formed(str(error)))
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)

    async def _process(self, job: Any, *args: Any) -> Any:
        world, trace, error = self._world, self.queue.jobs[job.id], None
        self._slots = self.concurrency
        attempt = world.attempts.begin(trace, self)
        world.attempts.enter(attempt)
        set_generation(trace.generation + 1)
        try:
            duration, failure, is_unrecoverable = world.attempts.injection(trace, job.attemptsMade)
            if duration:
                await asyncio.sleep(duration / 1000)
            if failure is not None:
                raise (bullmq.UnrecoverableError if is_unrecoverable else Error)(failure)
            running = self._processor(job, *args)
            attempt.find_place = partial(waiting_place, running)
            if world.triggers.watches_waits:
                watch = world.service(Watching).watch(self, trace, attempt.start)
                running = watch.wait_for(running)
            value = await running
        except (asyncio.CancelledError, GeneratorExit, Killed):
            world.attempts.abandon(attempt)
            raise
        except BaseException as raised:
            if stops_the_run(raised) and not world.is_closed:
                world.stop_run(stopping_the_run(raised, world.clock.now, trace.id))
            error = raised
        if not world.is_closed:
            ending = None
            if error is not None:
                ending = thrown(error, well_formed(str(error)), users_traceback(error))
            if world.attempts.end(attempt, ending):
                await asyncio.sleep(0)
        if error is not None:
            raise error
        return value


class AppWorkers(Service):
    """The workers of one application. Most methods replace the client's of the same name."""

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.lives: dict[Any, AppWorker] = {}  # the latest of each Worker
        # Job ids have their own random generator, so that a worker's restart does not change them.
        self._job_ids = random.Random(f"{world.seed} 1")
        self._names_to_reuse: dict[tuple[str, object], list[str]] = {}
        world.loop.set_timer = self._set_timer

    def patches(self) -> AbstractContextManager[object]:
        return _patches().applied(self)

    def living_hosts(self) -> list[Host]:
        return [host for host in (self.world.hosts[APP], *self.lives.values()) if host.alive]

    def kill(self, host: Host) -> None:
        self.world.loop.kill(host)
        self.world.service(Links).drop_those_of(host)

    def start_afresh(self) -> None:
        """After a restart of the whole application, its new workers take the old ones' names."""
        for worker, life in self.lives.items():
            sort = worker.name, worker.opts.get("name")
            self._names_to_reuse.setdefault(sort, []).append(life.name)
        self.lives = {}

    async def run(self, worker: Any) -> None:
        if worker.running:
            await _run(worker)  # the client raises its own error for a second `run`
        world = self.world
        world.loop.check_it_is_running("a Worker")
        if names := self._names_to_reuse.get((worker.name, worker.opts.get("name"))):
            name = names.pop(0)
        else:
            name = world.free_worker_name(worker.name, worker.opts)
        self.lives[worker] = life = AppWorker(self, name, worker)
        world.add_host(life)
        life.start()
        try:
            await life.ended
        except asyncio.CancelledError:
            if (task := self.lives.get(worker, life).task) is not None:
                task.cancel()
            raise

    async def close_worker(self, worker: Any, force: bool = False) -> None:
        if (life := self.lives.get(worker)) is None:
            await _close(worker, force)
        else:
            await life.follow_call("close", life.close_and_wait(force))

    async def pause(self, worker: Any, *args: Any, **options: Any) -> None:
        pausing, life = _pause(worker, *args, **options), self.lives.get(worker)
        await (pausing if life is None else life.follow_call("pause", pausing))

    def resume(self, worker: Any) -> None:
        if (life := self.lives.get(worker)) is not None:
            life.note("resume")
        _resume(worker)

    def emit(self, emitter: Any, event: str, *args: Any, **options: Any) -> None:
        """Records a worker's events, and stops the run when a listener's assertion fails.

        Otherwise the client would treat that as a failure of the job.
        """
        if event in _RECORDED_EVENTS and (life := self.lives.get(emitter)) is not None:
            life.note(event, well_formed(str(args[0])) if event == "error" and args else None)
        try:
            _emit(emitter, event, *args, **options)
        except Exception as error:
            if stops_the_run(error):
                self.world.stop_run(error)
            raise

    def get_keys(self, keys: Any, name: str) -> Any:
        """Records the queue's prefix and name, which keys cannot show if the prefix has a colon."""
        self.world.recorder.queue(keys.prefix, name)
        return _get_keys(keys, name)

    def new_queue(self, queue: Any, *args: Any, **options: Any) -> None:
        _new_queue(queue, *args, **options)
        if defaults := queue.opts.get("defaultJobOptions"):
            self.world.notes.queue_defaults[queue.qualifiedName] = dict(defaults)

    def uuid4(self) -> uuid.UUID:
        return uuid.UUID(bytes=self._job_ids.randbytes(16), version=4)

    def shield(self, awaitable: Any) -> asyncio.Future[Any]:
        """At the end all tasks are cancelled, and the client would wait on shielded ones."""
        if self.world.is_closed:
            raise RuntimeError("the simulation is closed")
        return _shield(awaitable)

    def _set_timer(
        self, owner: Owner | None, delay: int, action: Callable[[], None]
    ) -> Cancellable:
        world = self.world
        task = asyncio.current_task(world.loop)
        coroutine: Any = task and task.get_coro()
        kind = _HOUSEKEEPING.get(getattr(coroutine, "__qualname__", ""))
        if kind is None or owner is None or coroutine.cr_frame.f_globals["__package__"] != "bullmq":
            return world.clock.after(delay, action)
        if isinstance(owner, AppWorker) and "QueueEvents" not in coroutine.__qualname__:
            queue = owner.queue
        else:
            client = coroutine.cr_frame.f_locals["self"]
            queue = world.recorder.queue(client.prefix, client.name)
        return world.wires.idling.timer(queue, owner.name, kind, delay, action)


@cache
def _patches() -> Patches[AppWorkers]:
    patches = Patches[AppWorkers]()
    patches.attribute(bullmq.Worker, "run", AppWorkers.run)
    patches.attribute(bullmq.Worker, "close", AppWorkers.close_worker)
    patches.attribute(bullmq.Worker, "pause", AppWorkers.pause)
    patches.attribute(bullmq.Worker, "resume", AppWorkers.resume)
    patches.attribute(EventEmitter, "emit", AppWorkers.emit)
    patches.attribute(QueueKeys, "getKeys", AppWorkers.get_keys)
    patches.attribute(bullmq.Queue, "__init__", AppWorkers.new_queue)
    patches.attribute(bullmq.flow_producer, "uuid4", AppWorkers.uuid4)
    patches.attribute(asyncio, "shield", AppWorkers.shield)
    return patches
