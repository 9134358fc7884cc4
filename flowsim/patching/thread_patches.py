"""Points `threading` and `concurrent.futures` at the run's threads."""

# ruff: noqa: SLF001

import _thread
import concurrent.futures
import queue
import threading
from collections.abc import Callable
from contextvars import Context
from functools import cache, partial
from math import inf
from typing import Any

from flowsim.patching.blocking import wait_until
from flowsim.patching.owners import Killed, context_of, origin, stops_the_run
from flowsim.patching.real_work import PythonWork
from flowsim.patching.run_thread import running_thread
from flowsim.support.patches import Patches, unpatched

_Executor = concurrent.futures.ThreadPoolExecutor


def _start(work: PythonWork, thread: threading.Thread) -> None:
    if thread.ident is not None:
        raise RuntimeError("threads can only be started once")
    function, context = thread.run, Context()
    context.run(origin.set, origin.get())

    def run() -> None:
        try:
            context.run(function)
        except BaseException as error:
            if not stops_the_run(error) or isinstance(error, SystemExit):
                raise
            work.clock.fail(error)

    thread.run = run  # type: ignore[method-assign]
    work.threads.start(thread, origin.get(), is_daemon=thread.daemon)


def _submit(
    work: PythonWork, executor: Any, function: Callable[..., Any], /, *args: Any, **options: Any
) -> concurrent.futures.Future[Any]:
    """Runs an executor's call on one of the run's threads, since its own would outlive the run."""
    if executor._shutdown:
        raise RuntimeError("cannot schedule new futures after shutdown")
    if executor not in work.executors:
        work.executors[executor] = threading.Semaphore(executor._max_workers), {}
    slots, unfinished = work.executors[executor]
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def run() -> None:
        try:
            with slots:
                if future.set_running_or_notify_cancel():
                    _settle(future, partial(function, *args, **options), executor)
        finally:
            del unfinished[future]

    unfinished[future] = None
    work.threads.call(run, Context().run(context_of, *origin.get()), origin.get())
    return future


def _settle(future: concurrent.futures.Future[Any], call: Callable[[], Any], executor: Any) -> None:
    try:
        if initializer := getattr(executor, "_initializer", None):
            initializer(*executor._initargs)
        result = call()
    except Killed:
        raise
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)


def _shut_down(
    work: PythonWork, shutdown: Any, executor: Any, wait: bool = True, cancel_futures: bool = False
) -> None:
    with unpatched():
        shutdown(executor, wait, cancel_futures=cancel_futures)
    _, unfinished = work.executors.pop(executor, (None, {}))
    for future in list(unfinished) if cancel_futures else ():
        future.cancel()
    if wait and unfinished:
        wait_until(work, executor, lambda: not unfinished, inf)


def _notify(work: PythonWork, notify: Any, condition: Any, n: int = 1) -> None:
    if work.other_threads.note_wake_up(list(condition._waiters)[:n]):
        work.begin()
    notify(condition, n)


@cache
def thread_patches() -> Patches[PythonWork]:
    patches = Patches[PythonWork]()
    patches.attribute(threading.Thread, "start", _start)
    patches.attribute(_Executor, "submit", _submit)
    patches.around(_Executor, "shutdown", _shut_down)
    patches.around(threading.Condition, "notify", _notify)
    return patches


# Waits for another thread. They are replaced only once a run has threads or fibers.


def _acquire(
    work: PythonWork, acquire: Any, lock: Any, blocking: bool = True, timeout: float = -1
) -> bool:
    if acquire(lock, False):
        return True
    if not blocking:
        return False
    thread = running_thread()
    if isinstance(lock, _thread.LockType):
        was_met = wait_until(
            work, lock, lambda: acquire(lock, False), inf if timeout < 0 else timeout
        )
    else:
        # The main thread tests a wait's condition, so it must not take an RLock for this thread.
        was_met = wait_until(work, lock, partial(_is_free, lock), inf if timeout < 0 else timeout)
        was_met = was_met and acquire(lock)
    if thread is not None and thread.is_released:
        # The run is over. An untimed wait goes on for real, and a timed one ends at once.
        return bool(acquire(lock, timeout < 0))
    return was_met


def _is_free(lock: Any) -> bool:
    with unpatched():
        if is_free := not (lock._is_owned() and running_thread() is None) and lock.acquire(False):
            lock.release()
    return bool(is_free)


def _get(
    work: PythonWork, get: Any, items: Any, block: bool = True, timeout: float | None = None
) -> Any:
    if block and items.empty():
        wait_until(work, items, lambda: not items.empty(), inf if timeout is None else timeout)
    return get(items, False)


def _join(work: PythonWork, join: Any, thread: threading.Thread, timeout: Any = None) -> None:
    ours = next((each for each in work.threads.all if each.thread is thread), None)
    if ours is None or ours is running_thread():
        with unpatched():
            join(thread, timeout)
    else:
        wait_until(work, thread, lambda: ours.has_ended, inf if timeout is None else timeout)


def _acquire_rlock(
    work: PythonWork, acquire: Any, lock: Any, blocking: bool = True, timeout: float = -1
) -> bool:
    """Also keeps fibers apart, which the lock takes for one thread."""
    calls = work.plain_calls
    if not work.threads.fibers or running_thread() is not None:
        return _acquire(work, acquire, lock, blocking, timeout)
    if calls.is_held_by_another(lock) and not (
        blocking
        and wait_until(work, lock, lambda: not lock._is_owned(), inf if timeout < 0 else timeout)
    ):
        return False
    if is_taken := _acquire(work, acquire, lock, blocking, timeout):
        calls.note_holder(lock)
    return is_taken


@cache
def lock_patches() -> Patches[PythonWork]:
    patches = Patches[PythonWork]()
    for kind, replacement in (_thread.LockType, _acquire), (_thread.RLock, _acquire_rlock):
        patches.around(kind, "acquire", replacement)
        patches.attribute(kind, "__enter__", partial(_enter, replacement, kind.acquire))
    patches.around(queue.SimpleQueue, "get", _get)
    patches.around(threading.Thread, "join", _join)
    return patches


def _enter(replacement: Callable[..., bool], acquire: Any, work: PythonWork, lock: Any) -> bool:
    return replacement(work, acquire, lock)
