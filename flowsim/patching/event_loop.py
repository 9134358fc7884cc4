"""An asyncio event loop whose timers run on the virtual clock."""

import asyncio
import socket
import threading
from collections.abc import Callable, Coroutine
from contextvars import Context, ContextVar, copy_context
from functools import partial
from itertools import count
from math import ceil
from typing import Any, NoReturn, Protocol

from flowsim.patching.killing import Holdings, kill
from flowsim.patching.outside import Outside
from flowsim.support.errors import InputError
from flowsim.support.times import LONGEST
from flowsim.timing.clock import Clock


class Owner:
    """The process that some async code runs in. While it is dead or frozen, none does."""

    name: str
    alive = True
    frozen = False


class Cancellable(Protocol):
    def cancel(self) -> None: ...


Callback = tuple[asyncio.Handle, Callable[..., object], tuple[Any, ...], Context]
# Sets a timer for an owner's code, given its delay and its action.
SetTimer = Callable[[Owner | None, int, Callable[[], None]], Cancellable]

# The owner of the running code, and the generation that the jobs which it adds will have.
_NOBODY: tuple[Owner | None, int] = (None, 0)
_owner: ContextVar[tuple[Owner | None, int]] = ContextVar("flowsim_owner", default=_NOBODY)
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


class _InPlaceOf:
    """Stands in for the running loop and task, which may be Jupyter's or an async test's."""

    __slots__ = ("_loop", "_outer", "_task")

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._loop = loop

    def __enter__(self) -> None:
        self._outer = outer = asyncio._get_running_loop()
        self._task = outer and asyncio.current_task(outer)
        if outer and self._task:
            asyncio._leave_task(outer, self._task)
        asyncio._set_running_loop(self._loop)

    def __exit__(self, *_exception: object) -> None:
        asyncio._set_running_loop(self._outer)
        if self._outer and self._task:
            asyncio._enter_task(self._outer, self._task)


def _refused(what: str) -> Any:
    def refuse(loop: "VirtualLoop", *_args: object, **_options: object) -> NoReturn:
        loop.outside.refuse(
            what, "Put `await asyncio.sleep(...)` and a made-up answer in its place."
        )

    return refuse


def _on_the_real_loop(name: str) -> Any:
    """A method that opens or uses a connection. The clock stands still until it returns."""

    async def call(loop: "VirtualLoop", *args: Any, **options: Any) -> Any:
        given = [
            *args,
            *(options[key] for key in ("host", "port", "path", "sock") if key in options),
        ]
        first, *rest = [each for each in given if each is not None and not callable(each)]
        if isinstance(first, socket.socket) and name != "sock_connect":
            loop.outside.check_peer(first)
        elif name == "sock_connect":
            loop.outside.check_socket_address(rest[0])
        else:
            loop.outside.check_socket_address((first, rest[0]) if rest else first)
        with _InPlaceOf(None):
            return loop.outside.complete(lambda real: getattr(real, name)(*args, **options))

    return call


def _ignored() -> Any:
    return lambda *_args: None


class VirtualLoop(asyncio.AbstractEventLoop):
    def __init__(
        self,
        clock: Clock,
        outside: Outside,
        on_wake: Callable[[Owner | None, int], None],
        on_blocked: Callable[[Owner | None, int], None],
    ) -> None:
        """`on_wake` gets each callback's owner and generation before it.

        `on_blocked` gets its owner afterwards if it blocked the loop, and for how long.
        """
        self.outside = outside
        self.holdings = Holdings()
        self.set_timer: SetTimer = lambda _owner, delay, action: clock.after(delay, action)
        self._clock = clock
        self._on_wake = on_wake
        self._on_blocked = on_blocked
        self._ready: list[Callback] = []
        self._held: dict[Owner, list[Callback]] = {}
        self._timers: dict[asyncio.TimerHandle, tuple[Cancellable, Owner | None]] = {}
        self._tasks: dict[asyncio.Task[Any], Owner | None] = {}
        self._task_numbers = count()
        self._no_context = Context()
        self._thread = threading.get_ident()
        self._closing = False

    def spawn(
        self, coroutine: Coroutine[Any, Any, None], owner: Owner, generation: int
    ) -> asyncio.Task[None]:
        context = copy_context()
        context.run(_owner.set, (owner, generation))
        return self.create_task(coroutine, context=context)

    @property
    def has_tasks(self) -> bool:
        return bool(self._tasks)

    def drop_timers(self, owner: Owner) -> None:
        for handle in [handle for handle, (_, its) in self._timers.items() if its is owner]:
            self._timers.pop(handle)[0].cancel()

    def kill(self, owner: Owner) -> None:
        """End a dead owner's tasks without running any more of their code."""
        self.drop_timers(owner)
        for task in [task for task, its in self._tasks.items() if its is owner]:
            del self._tasks[task]
            kill(task)
        self._held.pop(owner, None)
        self.holdings.free(owner)

    def release(self, owner: Owner) -> None:
        """Run what came due while the owner was frozen."""
        for callback in self._held.pop(owner, ()):
            self._enqueue(callback)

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
            while self._ready:
                self._run_ready()
        self._timers.clear()
        self._ready.clear()

    # asyncio's interface

    def time(self) -> float:
        return (self._clock.now + self._clock.blocked_for) / 1000

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        context = copy_context() if context is None else context
        handle = asyncio.Handle(callback, args, self, context)
        self._enqueue((handle, callback, args, context))
        return handle

    def call_soon_threadsafe(  # type: ignore[override]
        self, *args: Any, **options: Any
    ) -> asyncio.Handle:
        if threading.get_ident() != self._thread:
            self.outside.refuse("another thread", "Use asyncio.to_thread.")
        return self.call_soon(*args, **options)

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

        delay = when * 1000 - self._clock.now
        if delay <= LONGEST:  # a longer one is meant never to end
            owner = context.get(_owner, _NOBODY)[0]
            timer = self.set_timer(owner, max(ceil(delay - 0.001), 0), fire)
            self._timers[handle] = timer, owner
        return handle

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        if handle in self._timers:
            self._timers.pop(handle)[0].cancel()

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        options.pop("eager_start", None)
        task = _Task(next(self._task_numbers), coro, loop=self, **options)
        context = options.get("context")
        owner, _ = current_owner() if context is None else context.get(_owner, _NOBODY)
        self._tasks[task] = owner
        task.add_done_callback(self._task_done, context=self._no_context)
        return task

    def run_in_executor(  # type: ignore[override]
        self, executor: object, func: Callable[..., object], *args: Any
    ) -> asyncio.Future[Any]:
        """Call the function here and now, since a thread would finish at no set virtual time."""
        future, before = self.create_future(), self._clock.take_blocked_time()
        try:
            with _InPlaceOf(None):
                finish = partial(future.set_result, func(*args))
        except Exception as error:
            finish = partial(future.set_exception, error)
        finally:
            slept, self._clock.blocked_for = self._clock.take_blocked_time(), before
        if slept:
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

    # No signal arrives during a run, and the loop's other settings cannot change one.
    add_signal_handler = remove_signal_handler = _ignored()
    set_debug = set_default_executor = set_exception_handler = get_exception_handler = _ignored()
    get_task_factory = _ignored()
    getaddrinfo = _on_the_real_loop("getaddrinfo")
    create_connection = _on_the_real_loop("create_connection")
    create_unix_connection = _on_the_real_loop("create_unix_connection")
    sock_connect = _on_the_real_loop("sock_connect")
    sock_sendall = _on_the_real_loop("sock_sendall")
    sock_recv = _on_the_real_loop("sock_recv")
    sock_recv_into = _on_the_real_loop("sock_recv_into")
    create_server = create_unix_server = _refused("a server socket")
    create_datagram_endpoint = _refused("asyncio's datagrams")
    add_reader = add_writer = _refused("a socket or pipe that the loop must watch")
    subprocess_exec = subprocess_shell = _refused("asyncio's subprocesses")

    async def start_tls(self, *args: Any, **options: Any) -> Any:
        with _InPlaceOf(None):
            return self.outside.complete(lambda real: real.start_tls(*args, **options))

    def _task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.pop(task, None)
        if not task.cancelled() and (error := task.exception()) and stops_the_run(error):
            self._clock.fail(error)

    def _enqueue(self, callback: Callback) -> None:
        if not self._ready and not self._closing:
            self._clock.after(0, self._run_ready)
        self._ready.append(callback)

    def _run_ready(self) -> None:
        batch, self._ready, clock = self._ready, [], self._clock
        with _InPlaceOf(self):
            for handle, callback, args, context in batch:
                owner, generation = context.get(_owner, _NOBODY)
                if handle.cancelled():
                    continue
                if owner is not None and (owner.frozen or not owner.alive):
                    if not self._closing:
                        self._held.setdefault(owner, []).append((handle, callback, args, context))
                        continue
                    task = getattr(callback, "__self__", None)
                    if isinstance(task, asyncio.Task) and task not in self._tasks:
                        continue  # it was killed
                self._on_wake(owner, generation)
                try:
                    context.run(callback, *args)
                except BaseException as error:
                    clock.fail(error)
                if (clock.reads or clock.sleeps) and (blocked := clock.take_blocked_time()):
                    self._on_blocked(owner, blocked)
        self._on_wake(None, 0)
        if self.outside.real_loop is not None and not self._ready and not self._closing:
            awake = [
                t for t, its in self._tasks.items() if not its or (its.alive and not its.frozen)
            ]
            with _InPlaceOf(None):
                self.outside.wait_for_replies(awake, lambda: bool(self._ready))
