"""An asyncio event loop whose timers run on the virtual clock."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from math import ceil
from typing import Any, NoReturn

from flowsim.errors import InputError
from flowsim.simulation.clock import Clock, Timer
from flowsim.times import LONGEST

Callback = tuple[asyncio.Handle, Callable[..., object], tuple[Any, ...], Context]


class Owner:
    """The process that some async code runs in. While it is dead or frozen, none does."""

    alive = True
    frozen = False


_owner: ContextVar[tuple[Owner, int]] = ContextVar("flowsim_owner")

_MOST_ROUNDS_OF_CLEANUP = 100


def stops_the_run(error: BaseException) -> bool:
    """True of errors that are about the test or the process, and not about the job."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(stops_the_run, error.exceptions))
    if isinstance(error, AssertionError | InputError):
        return True
    return not isinstance(error, Exception | asyncio.CancelledError)


def _refuse(what: str) -> Any:
    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise InputError(
            f"a processor uses {what}, which cannot run in virtual time."
            " Put `await asyncio.sleep(...)` and a made-up answer in its place."
        )

    return refuse


class VirtualLoop(asyncio.AbstractEventLoop):
    def __init__(self, clock: Clock, on_wake: Callable[[int], None]) -> None:
        """`on_wake` is called with each callback's generation before it, and with 0 after."""
        self._clock = clock
        self._on_wake = on_wake
        self._ready: list[Callback] = []
        self._held: dict[Owner, list[Callback]] = {}
        self._timers: dict[asyncio.TimerHandle, tuple[Timer, Owner]] = {}
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._fatal: BaseException | None = None
        self._closing = False

    def spawn(self, coroutine: Coroutine[Any, Any, None], owner: Owner, generation: int) -> None:
        context = copy_context()
        context.run(_owner.set, (owner, generation))
        self.create_task(coroutine, context=context)

    def drop_timers(self, owner: Owner) -> None:
        for handle in [handle for handle, (_, its) in self._timers.items() if its is owner]:
            self._timers.pop(handle)[0].cancel()

    def release(self, owner: Owner) -> None:
        """Run what came due while the owner was frozen."""
        for callback in self._held.pop(owner, ()):
            self._enqueue(callback)

    def close(self) -> None:
        """Cancel the tasks that are left, so that their `finally` blocks run now."""
        self._closing = True
        for owner in list(self._held):
            self.release(owner)
        for _ in range(_MOST_ROUNDS_OF_CLEANUP):
            if not self._tasks:
                break
            for task in list(self._tasks):
                task.cancel()
            self._run_ready()

    # asyncio's interface

    def time(self) -> float:
        return self._clock.now / 1000

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        context = copy_context() if context is None else context
        handle = asyncio.Handle(callback, args, self, context)
        self._enqueue((handle, callback, args, context))
        return handle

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
            self._enqueue((handle, callback, args, context))

        if when * 1000 - self._clock.now <= LONGEST:  # a longer sleep is meant never to end
            timer = self._clock.at(ceil(round(when * 1000, 3)), fire)
            self._timers[handle] = timer, context.get(_owner, (Owner(), 0))[0]
        return handle

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        if handle in self._timers:
            self._timers.pop(handle)[0].cancel()

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        options.pop("eager_start", None)
        task = asyncio.Task(coro, loop=self, **options)
        self._tasks[task] = None
        task.add_done_callback(self._task_done, context=Context())
        return task

    def run_in_executor(  # type: ignore[override]
        self, executor: object, func: Callable[..., object], *args: Any
    ) -> asyncio.Future[Any]:
        """Call the function here and now: a thread would finish at no set virtual time."""
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """Only the garbage collector calls this, about tasks that a crash left pending."""

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    getaddrinfo = create_connection = create_unix_connection = _refuse("the network")
    sock_connect = create_server = create_datagram_endpoint = _refuse("the network")
    add_reader = add_writer = _refuse("a socket or pipe")
    subprocess_exec = subprocess_shell = _refuse("a subprocess")
    call_soon_threadsafe = _refuse("another thread")

    def _task_done(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()) and stops_the_run(error):
            self._fatal = self._fatal or error

    def _enqueue(self, callback: Callback) -> None:
        if not self._ready and not self._closing:
            self._clock.after(0, self._run_ready)
        self._ready.append(callback)

    def _run_ready(self) -> None:
        batch, self._ready = self._ready, []
        with self._as_running_loop():
            for handle, callback, args, context in batch:
                owner, generation = context.get(_owner, (None, 0))
                if handle.cancelled():
                    continue
                if owner is not None and (owner.frozen or not owner.alive) and not self._closing:
                    self._held.setdefault(owner, []).append((handle, callback, args, context))
                    continue
                self._on_wake(generation)
                try:
                    context.run(callback, *args)
                except BaseException as error:
                    self._fatal = self._fatal or error
        self._on_wake(0)
        fatal, self._fatal = self._fatal, None
        if fatal is not None and not self._closing:
            raise fatal

    @contextmanager
    def _as_running_loop(self) -> Iterator[None]:
        """Stand in for the loop and the task that Jupyter or an async test may be running."""
        outer = asyncio._get_running_loop()
        task = outer and asyncio.current_task(outer)
        if outer and task:
            asyncio._leave_task(outer, task)
        asyncio._set_running_loop(self)
        try:
            yield
        finally:
            asyncio._set_running_loop(outer)
            if outer and task:
                asyncio._enter_task(outer, task)


class _TimerHandle(asyncio.TimerHandle):
    """Two timers are distinct even if they call the same function at the same time."""

    __slots__ = ()
    __hash__ = object.__hash__
    __eq__ = object.__eq__
