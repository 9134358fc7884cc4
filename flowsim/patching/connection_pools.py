"""Keeps a connection pool working when one of the workers that share it crashes.

Real workers would each have a pool of their own, which would die with them. Here the pool's own
work belongs to no worker, and a connection that the victim had borrowed is closed and given back.
"""

# ruff: noqa: SLF001

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import Context
from functools import cache, partial
from typing import Any, TypeVar

from flowsim.patching.event_loop import VirtualLoop
from flowsim.patching.killing import is_unwinding
from flowsim.patching.owners import NOBODY, POOLS, Origin, context_of, current_owner, origin
from flowsim.patching.run_thread import running_thread
from flowsim.support.patches import Patches

T = TypeVar("T")

# The origin of a pool's work that a caller waits for. Its generation is not 0, which marks
# background work that nothing waits for.
_FOR_A_CALLER = Origin(POOLS, 1)


def _apart(loop: VirtualLoop, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Runs a pool's coroutine in a task that no crash ends."""
    return loop.create_task(coroutine, context=context_of(*_FOR_A_CALLER))


def _apart_blocking(function: Callable[[], T]) -> T:
    """Runs a pool's blocking function to its end, even if the caller's worker crashes meanwhile."""
    thread, callers = running_thread(), origin.get()
    origin.set(_FOR_A_CALLER)
    if thread is not None:
        thread.origin = _FOR_A_CALLER
    try:
        return function()
    finally:
        origin.set(callers)
        if thread is not None:
            thread.origin = callers


async def _run_apart(loop: VirtualLoop, method: Any, *args: Any, **options: Any) -> Any:
    return await _apart(loop, method(*args, **options))


async def _borrow(
    loop: VirtualLoop, getting: Coroutine[Any, Any, T], discard: Callable[[T], object]
) -> T:
    owner = current_owner()

    def lend(task: asyncio.Task[T]) -> None:
        if not task.cancelled() and task.exception() is None:
            loop.holdings.borrowed(task.result(), owner, partial(discard, task.result()))

    task = _apart(loop, getting)
    task.add_done_callback(lend, context=context_of(POOLS))
    try:
        return await task
    except asyncio.CancelledError:
        if task.done() and not task.cancelled() and task.exception() is None:
            loop.holdings.returned(task.result())
            discard(task.result())
        raise


def _borrow_blocking(loop: VirtualLoop, get: Callable[[], T], discard: Callable[[T], object]) -> T:
    borrowed = _apart_blocking(get)
    loop.holdings.borrowed(borrowed, current_owner(), partial(discard, borrowed))
    if (thread := running_thread()) is not None:
        thread.stop_with_its_owner()
    return borrowed


# asyncpg


def _initialize(loop: VirtualLoop, initialize: Any, pool: Any) -> Any:
    # A pool that starts empty is ready without waiting, and callers may rely on that.
    return _run_apart(loop, initialize, pool) if pool._minsize else initialize(pool)


def _acquire(loop: VirtualLoop, acquire: Any, pool: Any, timeout: float | None) -> Any:
    def discard(connection: Any) -> None:
        if connection._con is not None:
            connection.terminate()

    return _borrow(loop, acquire(pool, timeout), discard)


def _release(loop: VirtualLoop, release: Any, pool: Any, connection: Any, **options: Any) -> Any:
    loop.holdings.returned(connection)
    return _run_apart(loop, release, pool, connection, **options)


@cache
def asyncpg_patches() -> Patches[VirtualLoop]:
    from asyncpg import Pool  # type: ignore[import-untyped]

    patches = Patches[VirtualLoop]()
    patches.around(Pool, "_initialize", _initialize)
    patches.around(Pool, "_acquire", _acquire)
    patches.around(Pool, "release", _release)
    return patches


# psycopg_pool


def _start_workers(_loop: VirtualLoop, start: Any, pool: Any) -> None:
    Context().run(context_of, POOLS).run(start, pool)


def _getconn_async(loop: VirtualLoop, get: Any, pool: Any, *args: Any, **options: Any) -> Any:
    def discard(connection: Any) -> None:
        connection.pgconn.finish()
        _apart(loop, pool.putconn(connection))

    return _borrow(loop, get(pool, *args, **options), discard)


def _putconn_async(loop: VirtualLoop, put: Any, pool: Any, conn: Any) -> Any:
    loop.holdings.returned(conn)
    return _run_apart(loop, put, pool, conn)


def _getconn(loop: VirtualLoop, get: Any, pool: Any, *args: Any, **options: Any) -> Any:
    def discard(connection: Any) -> None:
        connection.pgconn.finish()
        pool.putconn(connection)

    return _borrow_blocking(loop, partial(get, pool, *args, **options), discard)


def _putconn(loop: VirtualLoop, put: Any, pool: Any, conn: Any) -> None:
    # After a crash it is discarded instead, once the crashed worker's threads have ended.
    if not is_unwinding():
        loop.holdings.returned(conn)
        put(pool, conn)


@cache
def psycopg_pool_patches() -> Patches[VirtualLoop]:
    from psycopg_pool import AsyncConnectionPool, ConnectionPool

    patches = Patches[VirtualLoop]()
    patches.around(ConnectionPool, "_start_workers", _start_workers)
    patches.around(ConnectionPool, "getconn", _getconn)
    patches.around(ConnectionPool, "putconn", _putconn)
    patches.around(AsyncConnectionPool, "_start_workers", _start_workers)
    patches.around(AsyncConnectionPool, "getconn", _getconn_async)
    patches.around(AsyncConnectionPool, "putconn", _putconn_async)
    return patches


# SQLAlchemy


def _connect(loop: VirtualLoop, connect: Any, pool: Any) -> Any:
    from sqlalchemy.util import await_only, greenlet_spawn

    def discard(connection: Any) -> None:
        if connection.is_valid and pool._dialect.is_async:
            _apart(loop, greenlet_spawn(connection.invalidate))
        elif connection.is_valid:
            connection.invalidate()

    if pool._dialect.is_async:
        return await_only(_borrow(loop, greenlet_spawn(connect, pool), discard))
    return _borrow_blocking(loop, partial(connect, pool), discard)


def _check_in(loop: VirtualLoop, check_in: Any, record: Any, *args: Any, **options: Any) -> None:
    if record.fairy_ref is not None:
        loop.holdings.returned(record.fairy_ref())
    # The pool has just used it to reset it, so a crash of this worker need not drop it.
    latest = loop.outside.connections.latest
    if latest is not None and latest.user == origin.get():
        latest.user = NOBODY
    check_in(record, *args, **options)


@cache
def sqlalchemy_patches() -> Patches[VirtualLoop]:
    from sqlalchemy.pool.base import Pool, _ConnectionRecord

    patches = Patches[VirtualLoop]()
    patches.around(Pool, "connect", _connect)
    patches.around(_ConnectionRecord, "checkin", _check_in)
    return patches
