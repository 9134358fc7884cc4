"""Follows the waits of Python processors, on simulated workers and in applications alike.

Async code is stepped by `Stepper`, which sees each suspension. Code that blocks cannot be
suspended, so its calls report themselves (`watched_calls.py`), and a fault hits it there and then.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from contextvars import ContextVar
from functools import cached_property
from itertools import takewhile
from types import FrameType
from typing import Any, Protocol

import simpy

from flowsim.hosts.failures import Error
from flowsim.hosts.waits import Wait, WaitKind, kind_of_command, source_line
from flowsim.hosts.world import World
from flowsim.patching.killing import doom_running_code
from flowsim.patching.owners import Killed
from flowsim.patching.run_thread import running_thread
from flowsim.record.traces import JobTrace
from flowsim.support.frames import (
    awaiting,
    is_beyond_flowsim,
    is_users,
    line_of,
    module_of,
    running_step,
    users_place,
)
from flowsim.timing.triggers import AFTER_WAIT, BEFORE_WAIT, RETURNING

_current: ContextVar["Watch | None"] = ContextVar("flowsim_watch", default=None)
_NOWHERE = Wait("other", ())
# Waits inside these functions are not reported. A call on a handle reports itself, and opening a
# connection changes nothing, so a fault there would show nothing new.
_UNREPORTED = (
    "_awaited_call.<locals>._reporting",
    "BaseEventLoop.create_connection",
    "BaseEventLoop.start_tls",
    "_UnixSelectorEventLoop.create_unix_connection",
)


class Mortal(Protocol):
    alive: bool


class Watch:
    """One attempt of a job, with the tasks that its processor starts."""

    def __init__(self, world: World, worker: Mortal, job: JobTrace, start: int) -> None:
        self.world = world
        self.has_sent = False  # whether the running step has reported a request
        self._has_written = False  # to an open file, since the last point
        self._has_ended = False
        self._worker = worker
        self._waits = world.waits
        self._job = job
        self._start = start

    def call(self, processor: Callable[..., object], *args: object) -> object:
        """Run a plain processor. This raises Killed if its worker crashes meanwhile."""
        token = _current.set(self)
        try:
            value = processor(*args)
            if not inspect.iscoroutine(value):
                self.block(RETURNING, None)
            return value
        finally:
            self._has_ended = True
            _current.reset(token)

    async def wait_for(self, started: Awaitable[object], generator: object = None) -> object:
        """Await an async processor. `generator` is the user's, if it yields SimPy's events."""
        _current.set(self)
        try:
            coroutine = started if inspect.iscoroutine(started) else _awaited(started)
            value = await Stepper(self, coroutine, _NOWHERE, generator)
            await self.pause_at(RETURNING, None)
            return value
        finally:
            self._has_ended = True

    @property
    def is_over(self) -> bool:
        return self._has_ended or not self._worker.alive

    def reached(self, moment: str, wait: Wait | None) -> bool:
        self._has_written = False
        return not self.is_over and self._waits.reached(self._job, moment, wait)

    def note_write_to_a_file(self) -> None:
        """The points around one write cover it. Between two writes, a crash would go untried."""
        if self._has_written:
            spot = f"the moments between writes to open files{users_place(running_step())}"
            self._waits.blind_spots[spot] = None
        self._has_written = True

    def take_failure(self) -> Error | None:
        order = self._waits.take_order(self._job, self._start, ["fail"])
        return None if order is None else Error(order[1])

    async def pause_at(self, moment: str, wait: Wait | None) -> None:
        if self.reached(moment, wait):
            await asyncio.sleep(0)
        if failure := self.take_failure():
            raise failure

    @cached_property
    def _has_a_rival(self) -> bool:
        queues = [row.queue_key for host in self.world.hosts.values() for row in host.rows()]
        return queues.count(self._job.queue.qualified_name) > 1

    def block(self, moment: str, wait: Wait | None) -> None:
        if wait is not None and running_thread() is None and self._has_a_rival:
            self._waits.blind_spots[
                "two workers on one job, since they cannot take turns inside blocking code"
            ] = None
        self.hit_now(moment, wait)

    def hit_now(self, moment: str, wait: Wait | None) -> None:
        """Report a moment of code that cannot be suspended, and take any fault at once."""
        if self.is_over:
            return
        self._has_written = False
        self._waits.reached(self._job, moment, wait, at_once=True)
        if not self._worker.alive:
            doom_running_code()
            raise Killed
        if (thread := running_thread()) is not None:
            thread.stop_with_its_owner()
        if (order := self._waits.take_order_for_call()) and order[0] == "fail":
            raise Error(order[1])
        if moment != BEFORE_WAIT and (failure := self.take_failure()):
            raise failure


async def _awaited(awaitable: Awaitable[object]) -> object:
    return await awaitable


class Stepper(Coroutine[Any, Any, Any]):
    """Stands between a coroutine and its task, and reports each time that the coroutine waits."""

    cr_frame = None  # with `cr_await`, this lets `frames.awaiting` see through it

    def __init__(self, watch: Watch, coroutine: Any, origin: Wait, generator: Any = None) -> None:
        self.cr_await = coroutine
        self.origin = origin  # where its task was started
        self._watch = watch
        self._generator = generator
        self._wait: Wait | None = None
        self._put_off: tuple[Wait, BaseException | None] | None = None

    def __await__(self) -> Generator[Any, Any, Any]:
        return self  # type: ignore[return-value]

    def __next__(self) -> Any:
        return self._resume(None)

    def send(self, _value: object) -> Any:
        return self._resume(None)

    def throw(self, error: Any, value: Any = None, _traceback: Any = None) -> Any:
        return self._resume(value or (error() if isinstance(error, type) else error))

    def close(self) -> None:
        self.cr_await.close()

    def _resume(self, error: BaseException | None) -> Any:
        watch, wait, self._wait = self._watch, self._wait, None
        if self._put_off is not None:
            (wait, earlier), self._put_off = self._put_off, None
            error = error or earlier
        elif wait is not None and watch.reached(AFTER_WAIT, wait):
            self._put_off = wait, error
            return None  # the task comes back after the fault, if it is still alive
        if error is None and wait is not None and wait.kind != "other":
            error = watch.take_failure()
            # A real call fails with its connection still open only by timing out, and a driver
            # that got any other error would go on using a connection in an unknown state.
            if error is not None and wait.may_be_for_a_piece:
                error = TimeoutError(*error.args)
        connections = watch.world.outside.connections
        connections.just_used, watch.has_sent = None, False
        awaited = self.cr_await.send(None) if error is None else self.cr_await.throw(error)
        if not watch.is_over and (wait := self._current_wait(connections.just_used)) is not None:
            self._wait = wait
            if not watch.has_sent:
                watch.reached(BEFORE_WAIT, wait)
        return awaited

    def _current_wait(self, connection: object) -> Wait | None:
        frames = [frame for _, frame in awaiting(self.cr_await)][::-1]
        if any(frame.f_code.co_qualname in _UNREPORTED for frame in frames):
            return None
        kind = _kind_of_wait(list(takewhile(lambda frame: not is_beyond_flowsim(frame), frames)))
        is_on_a_stream = bool(frames) and module_of(frames[0]) == "asyncio.streams"
        may_be_for_a_piece = kind == "other" and bool(self._watch.world.notes.outside)
        if kind == "other" and (connection is not None or is_on_a_stream):
            kind = "write"
        if self._generator is not None:
            frames.append(self._generator.gi_frame)
        return _wait_in(frames, kind, self.origin)._replace(may_be_for_a_piece=may_be_for_a_piece)


def _kind_of_wait(frames: list[FrameType]) -> WaitKind:
    """From the innermost frames, as far as they are flowsim's, redis-py's or asyncio's."""
    if not frames:
        return "other"  # a future or a task, whose own waits are reported
    if any(module_of(frame).startswith("redis.") for frame in frames):
        sending = (f for f in frames if f.f_code.co_name == "execute_command")
        return kind_of_command(next((str(f.f_locals["args"][0]) for f in sending), ""))
    module, name = module_of(frames[0]), frames[0].f_code.co_name
    if module.startswith("flowsim."):
        return "timer" if isinstance(frames[0].f_locals.get("event"), simpy.Timeout) else "other"
    return "timer" if (module, name) == ("asyncio.tasks", "sleep") else "other"


def _wait_in(frames: Iterable[FrameType], kind: WaitKind, origin: Wait) -> Wait:
    frames = list(filter(is_beyond_flowsim, frames))
    own = list(filter(is_users, frames))
    lines = (*map(line_of, own), *origin.lines)
    sources = (*(source_line(f.f_code.co_filename, f.f_lineno) for f in own), *origin.sources)
    return Wait(kind, lines, sources, path=(*map(line_of, frames), *origin.path))


def wait_here(kind: WaitKind) -> Wait:
    task = asyncio.current_task() if asyncio._get_running_loop() else None
    return _wait_in(running_step(), kind, getattr(task and task.get_coro(), "origin", _NOWHERE))


def running_watch() -> Watch | None:
    watch = _current.get()
    return None if watch is None or watch.is_over else watch
