"""An asyncio event loop whose timers run on the virtual clock."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import ceil
from types import CodeType
from typing import Any, NoReturn

from flowsim.errors import InputError
from flowsim.times import LONGEST
from flowsim.timing.clock import Clock, Timer, next_tick

Callback = tuple[asyncio.Handle, Callable[..., object], tuple[Any, ...], Context]


class Owner:
    """The process that some async code runs in. While it is dead or frozen, none does."""

    name: str
    alive = True
    frozen = False

    def woke(self) -> None:
        """Called before each of its callbacks."""


@dataclass(eq=False, slots=True)
class Sleep:
    """One of the loop's timers."""

    timer: Timer
    fire: Callable[[], None]
    set_at: int
    owner: Owner | None
    code: CodeType | None  # of the coroutine whose task set it


class _Task(asyncio.Task[Any]):
    """Code may go through a set of tasks, as `asyncio.wait` returns, so the order must repeat."""

    def __init__(self, number: int, coroutine: Any, **options: Any) -> None:
        self._number = number
        super().__init__(coroutine, **options)

    def __hash__(self) -> int:
        return self._number


# With the generation of the jobs that the code adds.
_owner: ContextVar[tuple[Owner | None, int]] = ContextVar("flowsim_owner", default=(None, 0))
current_owner = _owner.get

_MOST_ROUNDS_OF_CLEANUP = 100


def set_generation(generation: int) -> None:
    _owner.set((current_owner()[0], generation))


def stops_the_run(error: BaseException) -> bool:
    """True of errors that are about the test or the process, and not about the job."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(stops_the_run, error.exceptions))
    if isinstance(error, AssertionError | InputError):
        return True
    return not isinstance(error, Exception | asyncio.CancelledError)


def _refuse(what: str) -> Any:
    def refuse(loop: "VirtualLoop", *_args: object, **_kwargs: object) -> NoReturn:
        problem = f"async code uses {what}, which cannot run in virtual time."
        remedy = "Put `await asyncio.sleep(...)` and a made-up answer in its place."
        loop.stop_run(InputError(f"{problem} {remedy}"))

    return refuse


def _ignored() -> Any:
    return lambda *_args: None


class VirtualLoop(asyncio.AbstractEventLoop):
    def __init__(self, clock: Clock, on_wake: Callable[[Owner | None, int], None]) -> None:
        """`on_wake` gets each callback's owner and generation before it, and nothing after."""
        self.slept_in_executor: int | None = None  # milliseconds, while a function runs there
        self.on_sleep: Callable[[Sleep], None] | None = None
        self._clock = clock
        self._on_wake = on_wake
        self._ready: list[Callback] = []
        self._held: dict[Owner, list[Callback]] = {}
        self._timers: dict[asyncio.TimerHandle, Sleep] = {}
        self._tasks: dict[asyncio.Task[Any], Owner | None] = {}
        self._task_numbers = count()
        self._fatal: BaseException | None = None
        self._closing = False

    def spawn(
        self, coroutine: Coroutine[Any, Any, None], owner: Owner, generation: int
    ) -> asyncio.Task[None]:
        context = copy_context()
        context.run(_owner.set, (owner, generation))
        return self.create_task(coroutine, context=context)

    def stop_run(self, error: BaseException) -> NoReturn:
        """Raise this here, and again from the run in case it is caught."""
        self._fatal = self._fatal or error
        raise error

    def drop_timers(self, owner: Owner) -> None:
        for handle in [handle for handle, sleep in self._timers.items() if sleep.owner is owner]:
            self._timers.pop(handle).timer.cancel()

    def unwind(self, owner: Owner) -> None:
        """Leave a dead owner's `with` blocks, so that it holds no lock. It awaits nothing more."""
        for task in [task for task, its in self._tasks.items() if its is owner]:
            with suppress(Exception):  # such as from an `await` on the way out
                task.get_coro().close()

    def suspend(self, is_chosen: Callable[[Sleep], bool]) -> list[Sleep]:
        chosen = [
            sleep for sleep in self._timers.values() if sleep.timer.is_set and is_chosen(sleep)
        ]
        for sleep in chosen:
            sleep.timer.cancel()
        return chosen

    def resume(self, sleeps: Iterable[Sleep]) -> None:
        """Each ends when it would if it had been set again and again in the meantime."""
        still_wanted = set(self._timers.values())
        for sleep in filter(still_wanted.__contains__, sleeps):
            due = sleep.timer.time
            period = max(due - sleep.set_at, 1)
            sleep.timer = self._clock.at(next_tick(due, period, self._clock.now), sleep.fire)
            sleep.set_at = sleep.timer.time - period

    @property
    def is_asleep(self) -> bool:
        return not self._ready

    def has_only(self, is_chosen: Callable[[Sleep], bool]) -> bool:
        """Whether these sleeps are all that the clock holds."""
        chosen = sum(sleep.timer.is_set and is_chosen(sleep) for sleep in self._timers.values())
        return self._clock.pending == chosen

    def release(self, owner: Owner) -> None:
        """Run what came due while the owner was frozen."""
        for callback in self._held.pop(owner, ()):
            self._enqueue(callback)

    def close(self, last: Callable[[], Coroutine[Any, Any, None]] | None = None) -> None:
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
        if last is not None:
            self.create_task(last())
            while self._ready:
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
            task = asyncio.current_task(self)
            code = getattr(task and task.get_coro(), "cr_code", None)
            owner = context.get(_owner, (None, 0))[0]
            self._timers[handle] = sleep = Sleep(timer, fire, self._clock.now, owner, code)
            if self.on_sleep is not None:
                self.on_sleep(sleep)
        return handle

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        if handle in self._timers:
            self._timers.pop(handle).timer.cancel()

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        options.pop("eager_start", None)
        task = _Task(next(self._task_numbers), coro, loop=self, **options)
        self._tasks[task] = (options.get("context") or copy_context()).get(_owner, (None, 0))[0]
        task.add_done_callback(self._task_done, context=Context())
        return task

    def run_in_executor(  # type: ignore[override]
        self, executor: object, func: Callable[..., object], *args: Any
    ) -> asyncio.Future[Any]:
        """Call the function here and now: a thread would finish at no set virtual time."""
        future, self.slept_in_executor = self.create_future(), 0
        try:
            finish = partial(future.set_result, func(*args))
        except Exception as error:
            finish = partial(future.set_exception, error)
        finally:
            slept, self.slept_in_executor = self.slept_in_executor, None
        if slept:
            self._clock.move_to(self._clock.now)  # the process's clock goes back to it
            self.call_later(slept / 1000, lambda: future.done() or finish())
        else:
            finish()
        return future

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """Only the garbage collector calls this, about tasks that a crash left pending."""

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    # No signal comes in virtual time, and the rest have no bearing on it.
    add_signal_handler = remove_signal_handler = _ignored()
    set_debug = set_default_executor = set_exception_handler = get_exception_handler = _ignored()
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
                self._on_wake(owner, generation)
                try:
                    context.run(callback, *args)
                except BaseException as error:
                    self._fatal = self._fatal or error
        self._on_wake(None, 0)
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
