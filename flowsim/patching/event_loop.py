"""An asyncio event loop whose timers run on the virtual clock."""

# ruff: noqa: SLF001

import asyncio
import concurrent.futures
import sys
import threading
from collections.abc import Callable, Coroutine
from contextvars import Context, copy_context
from functools import partial
from itertools import count
from typing import Any, Protocol

from flowsim.patching.connections import RealConnection
from flowsim.patching.killing import Holdings, doom_running_code, end_unwinding, kill
from flowsim.patching.loop_io import LoopWithIO
from flowsim.patching.outside import Outside
from flowsim.patching.owners import (
    NOBODY,
    POOLS,
    Killed,
    OnWake,
    Origin,
    Owner,
    context_of,
    current_owner,
    is_alive,
    origin,
    stops_the_run,
)
from flowsim.patching.real_work import PythonWork
from flowsim.patching.run_thread import running_thread
from flowsim.patching.threads import whole_ms
from flowsim.support.frames import starts_steps
from flowsim.support.times import LONGEST
from flowsim.timing.clock import Clock


class Cancellable(Protocol):
    def cancel(self) -> None: ...


# Sets a timer for an owner's code, given its delay and its action.
SetTimer = Callable[[Owner | None, int, Callable[[], None]], Cancellable]

_MOST_ROUNDS_OF_CLEANUP = 100
# Code that spins on `sleep(0)` never lets the clock move, so replies are looked for after this.
_MOST_ROUNDS_WITHOUT_IO = 1000
# The futures that these modules make are never completed by a thread. Any other's may be.
_KNOWN_WAITS = ("flowsim.", "asyncio.tasks", "asyncio.locks", "asyncio.queues")
_IN_THE_BACKGROUND = Origin(POOLS, 0)


async def after_blocking(clock: Clock) -> None:
    """If the running code has called `time.sleep`, let that time pass before it acts on Redis."""
    if clock.blocked_for:
        await asyncio.sleep(0)  # the loop now freezes its owner


class _Task(asyncio.Task[Any]):
    """Hashes by its number, so that sets of tasks, as from `asyncio.wait`, have a fixed order."""

    def __init__(self, number: int, coroutine: Any, **options: Any) -> None:
        self._number = number
        super().__init__(coroutine, **options)

    def __hash__(self) -> int:
        return self._number


class _TimerHandle(asyncio.TimerHandle):
    """Two timers are distinct even if they call the same function at the same time."""

    __slots__ = ()
    __hash__ = object.__hash__
    __eq__ = object.__eq__


class _SetAside:
    """Hides the running loop and its task, which may be Jupyter's or an async test's."""

    __slots__ = ("_loop", "_task")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._task = asyncio.current_task(loop)

    def __enter__(self) -> None:
        if self._task:
            asyncio._leave_task(self._loop, self._task)
        asyncio._set_running_loop(None)

    def __exit__(self, *_exception: object) -> None:
        asyncio._set_running_loop(self._loop)
        if self._task:
            asyncio._enter_task(self._loop, self._task)


def _ignored() -> Any:
    return lambda *_args: None


class VirtualLoop(LoopWithIO):
    def __init__(
        self,
        clock: Clock,
        outside: Outside,
        on_wake: OnWake,
        on_blocked: Callable[[Owner | None, int], None],
        on_thread: Callable[[], None],
    ) -> None:
        """`on_blocked` gets the owner of a callback that has blocked the loop, and for how long.

        `on_thread` is called before a thread starts.
        """
        super().__init__(outside)
        self.work = PythonWork(clock, outside, self, on_wake, on_thread)
        self.holdings = Holdings()
        self.set_timer: SetTimer = lambda _owner, delay, action: clock.after(delay, action)
        self._clock = clock
        self._on_wake = on_wake
        self._on_blocked = on_blocked
        self._due: list[Any] = []
        self._held: dict[Owner, list[asyncio.Handle]] = {}
        self._timers: dict[asyncio.TimerHandle, tuple[Cancellable, Owner | None]] = {}
        self._tasks: dict[asyncio.Task[Any], Owner | None] = {}
        self._task_numbers = count()
        self._no_context = Context()
        self._killed: set[Owner] = set()
        self._thread = threading.get_ident()
        self._rounds = 0  # rounds of callbacks since the queue was last empty
        self._closing = self._is_closed = False

    def spawn(
        self, coroutine: Coroutine[Any, Any, None], owner: Owner, generation: int
    ) -> asyncio.Task[None]:
        return self.create_task(coroutine, context=context_of(owner, generation))

    @property
    def has_owned_tasks(self) -> bool:
        """Whether a live worker or application has code that is waiting."""
        return any(owner is not POOLS and is_alive(owner) for owner in self._tasks.values())

    def check_it_is_running(self, what: str) -> None:
        """Refuses something that cannot be simulated on a loop of the user's own."""
        if asyncio.get_running_loop() is not self:
            remedy = "Await it from your application, without `asyncio.run`."
            self.outside.refuse(f"{what} on an event loop of its own", remedy)

    def drop_timers(self, owner: Owner) -> None:
        for handle in [handle for handle, (_, its) in self._timers.items() if its is owner]:
            self._timers.pop(handle)[0].cancel()

    def kill(self, owner: Owner) -> None:
        """Ends a dead owner's tasks and threads without running any more of their code.

        Its connections are dropped, and what it held is freed.
        """
        self._killed.add(owner)
        # The drivers are held here, since one that is freed in mid-crash warns that it is open.
        dropped = {connection: connection.driver() for connection in self.drop_io_of(owner)}
        self.drop_timers(owner)
        for task in [task for task, its in self._tasks.items() if its is owner]:
            del self._tasks[task]
            if task is asyncio.current_task(self):  # a library may catch Killed, and wait again
                self._clock.next(partial(kill, task))
            else:
                kill(task)
        self._held.pop(owner, None)
        self.holdings.free(owner)

        def once_its_threads_have_ended() -> None:
            for connection in dropped:
                connection.close_driver()
            self.holdings.discard_loans(owner)

        self.work.threads.kill(owner, once_its_threads_have_ended)
        if current_owner() is owner:  # it has crashed itself, or a fault has hit a blocking call
            doom_running_code()

    def release(self, owner: Owner) -> None:
        """Run what came due while the owner was frozen."""
        for handle in self._held.pop(owner, ()):
            self._enqueue(handle)

    def close(self, last: Callable[[], Coroutine[Any, Any, None]] | None = None) -> None:
        """Cancel the tasks that are left, as `asyncio.run` does. Then run `last`."""
        self._closing = True
        for owner in list(self._held):
            self.release(owner)
        for _ in range(_MOST_ROUNDS_OF_CLEANUP):
            if not self._tasks:
                break
            for task in list(self._tasks):
                task.cancel()
            self._run_ready()
        if last is not None:
            self.create_task(last())
            while self._due:
                self._run_ready()
        self.close_io()
        self.work.threads.close()
        for task in self._tasks:  # they ignored being cancelled, or were started just now
            kill(task)
        self._tasks.clear()
        self._is_closed = True
        self._timers.clear()
        self._due.clear()

    # asyncio's interface

    def time(self) -> float:
        return (self._clock.now + self._clock.blocked_for) / 1000

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        handle = asyncio.Handle(callback, args, self, context)
        self._enqueue(handle)
        return handle

    def call_soon_threadsafe(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        if threading.get_ident() == self._thread or running_thread() is not None:
            return self.call_soon(callback, *args, context=context)
        handle = asyncio.Handle(callback, args, self, context)
        self.work.other_threads.requests.append(partial(self._enqueue, handle))
        self.work.begin()
        return handle

    def run_handle(self, handle: Any, connection: RealConnection) -> None:
        """Queues a descriptor's callback, as code of whoever is using that connection."""
        handle._context = handle._context.copy()
        handle._context.run(origin.set, connection.user)
        self._enqueue(handle)

    def call_later(  # type: ignore[override]
        self, delay: float, callback: Callable[..., object], *args: Any, context: Any = None
    ) -> asyncio.TimerHandle:
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., object], *args: Any, context: Any = None
    ) -> asyncio.TimerHandle:
        context = copy_context() if context is None else context
        handle = _TimerHandle(when, callback, args, self, context)

        def fire() -> None:
            del self._timers[handle]
            self._enqueue(handle)

        delay = when * 1000 - self._clock.now
        if delay <= LONGEST:  # a longer one is meant never to end
            whose = context.get(origin, NOBODY)
            if whose == _IN_THE_BACKGROUND:
                timer: Any = self._clock.after(whole_ms(delay), fire)
                timer.unref()
            else:
                timer = self.set_timer(whose.owner, whole_ms(delay), fire)
            self._timers[handle] = timer, whose.owner
        return handle

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        if handle in self._timers:
            self._timers.pop(handle)[0].cancel()

    def create_future(self) -> asyncio.Future[Any]:
        future: asyncio.Future[Any] = asyncio.Future(loop=self)
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(_KNOWN_WAITS):
            self.work.note_future(future)
        return future

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        options.pop("eager_start", None)
        task = _Task(next(self._task_numbers), coro, loop=self, **options)
        context = options.get("context")
        self._tasks[task] = (origin.get() if context is None else context.get(origin, NOBODY)).owner
        task.add_done_callback(self._task_done, context=self._no_context)
        return task

    def run_in_executor(  # type: ignore[override]
        self, executor: object, func: Callable[..., object], *args: Any
    ) -> asyncio.Future[Any]:
        """Calls the function on one of the run's threads."""
        if isinstance(executor, concurrent.futures.ThreadPoolExecutor):
            return asyncio.wrap_future(executor.submit(func, *args), loop=self)
        future, threads = self.create_future(), self.work.threads

        def call() -> None:
            try:
                finish = partial(future.set_result, func(*args))
            except Killed:
                raise
            except BaseException as error:
                if isinstance(error, StopIteration):  # which a future refuses
                    error = RuntimeError("the function raised StopIteration")
                finish = partial(future.set_exception, error)
            threads.catch_up()
            self.call_soon(lambda: future.done() or finish())

        threads.call(call, copy_context(), origin.get())
        return future

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """Stops the run if a protocol's callback raised an error that must stop it.

        Other errors are ignored. asyncio would only log them, and most are about tasks that a crash
        left pending.
        """
        error = context.get("exception")
        if "protocol" in context and error is not None and stops_the_run(error):
            self._clock.fail(error)

    get_debug = staticmethod(bool)  # returns False quickly, as each callback and future asks

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return self._is_closed

    # These do nothing. No signal arrives during a run, and the other settings have no effect on it.
    add_signal_handler = remove_signal_handler = _ignored()
    set_debug = set_default_executor = set_exception_handler = get_exception_handler = _ignored()
    get_task_factory = _ignored()

    def _task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.pop(task, None)
        if not task.cancelled() and (error := task.exception()) and stops_the_run(error):
            self._clock.fail(error)

    def _enqueue(self, handle: asyncio.Handle) -> None:
        if not self._due and not self._closing:
            self._clock.after(0, self._run_ready)
        self._due.append(handle)

    @starts_steps
    def _run_ready(self) -> None:
        if (outer := asyncio._get_running_loop()) is not None:
            with _SetAside(outer):
                self._run_ready()
            return
        batch, self._due, clock, work = self._due, [], self._clock, self.work
        connections, on_wake = self.outside.connections, self._on_wake
        asyncio._set_running_loop(self)
        try:
            for handle in batch:
                if handle._cancelled:
                    continue
                callback, context = handle._callback, handle._context
                owner, generation = context.get(origin, NOBODY)
                if owner is not None and (owner.frozen or not owner.alive):
                    if owner in self._killed:
                        continue
                    if not self._closing:
                        self._held.setdefault(owner, []).append(handle)
                        continue
                on_wake(owner, generation)
                connections.just_used = None
                try:
                    context.run(callback, *handle._args)
                except Killed:
                    pass
                except BaseException as error:
                    if not self._closing or stops_the_run(error):
                        clock.fail(error)
                if self._killed:
                    end_unwinding()
                if work.has_begun and type(task := getattr(callback, "__self__", None)) is _Task:
                    work.note_step(task, owner)
                if (clock.reads or clock.blocked_for or clock.sleeps) and (
                    blocked := clock.take_blocked_time()
                ):
                    self._on_blocked(owner, blocked)
        finally:
            asyncio._set_running_loop(None)
        on_wake(None, 0)
        if work.has_begun and not self._closing:
            self._rounds = self._rounds + 1 if self._due else 0
            if self._rounds > _MOST_ROUNDS_WITHOUT_IO:
                work.look(0.001 if work.in_progress() else 0)
