"""The database drivers that need more than patched sockets.

psycopg's and psycopg2's sockets are in libpq, where Python's `socket` cannot see them.
"""

import gc
import os
import sys
import weakref
from collections.abc import Generator, Mapping
from functools import cache, partial
from inspect import iscoroutinefunction
from itertools import product
from typing import Any

from flowsim.patching.allowed import same_address
from flowsim.patching.blocking import CallOnTheMainThread, sleep
from flowsim.patching.connections import RealConnection, peer_of
from flowsim.patching.event_loop import VirtualLoop
from flowsim.patching.io_patches import really
from flowsim.patching.owners import current_owner
from flowsim.patching.real_work import PythonWork
from flowsim.patching.threads import running_thread
from flowsim.support.patches import Patches, this_thread, unpatched
from flowsim.support.times import LONGEST
from flowsim.timing.triggers import AFTER_WAIT, BEFORE_WAIT

_IDLE, _ACTIVE = 0, 1  # two of libpq's states of a transaction
_USUAL_SOCKET_FOLDER = "/var/run/postgresql"
_IS_BLOCKED = "select cardinality(pg_blocking_pids(%s)) > 0"


def _check_parameters(work: PythonWork, parameters: Mapping[str, Any]) -> None:
    """Checks each server that libpq may try."""

    def values(name: str) -> list[str]:
        return str(parameters.get(name) or os.environ.get(f"PG{name.upper()}", "")).split(",")

    hosts, ports = values("hostaddr") if any(values("hostaddr")) else values("host"), values("port")
    for number, host in enumerate(hosts):
        port = ports[min(number, len(ports) - 1)] or "5432"
        if host and not host.startswith("/"):
            work.outside.check(same_address(host, port))
        elif host or not work.outside.allowed.entries:
            work.outside.check(f"{(host or _USUAL_SOCKET_FOLDER).rstrip('/')}/.s.PGSQL.{port}")
        # Otherwise only libpq knows the address, which is checked before the first query.


def _adopt(work: PythonWork, fd: int) -> RealConnection:
    work.outside.check(address := peer_of(fd))
    return work.outside.connections.add(fd, address, is_new=True)


def _status(reference: weakref.ref[Any]) -> int:
    driver = reference()
    return _IDLE if driver is None or driver.closed else int(driver.info.transaction_status)


def _describe(connection: RealConnection, driver: Any) -> None:
    reference = weakref.ref(driver)
    connection.is_in_transaction = lambda: _status(reference) != _IDLE
    connection.is_in_call = lambda: _status(reference) == _ACTIVE
    connection.is_waiting_for_a_lock = partial(_is_waiting_for_a_lock, reference)
    connection.driver = reference


def _is_waiting_for_a_lock(reference: weakref.ref[Any]) -> bool | None:
    """Asks the server, on a connection of its own."""
    import psycopg

    if (driver := reference()) is None:
        return None
    info = driver.info
    try:
        with unpatched(), psycopg.connect(info.dsn, password=info.password) as probe:
            return probe.execute(_IS_BLOCKED, [info.backend_pid]).fetchone() == (True,)
    except psycopg.Error:
        return None


# psycopg


def _list_attempts(work: PythonWork, list_attempts: Any, parameters: Mapping[str, Any]) -> Any:
    _check_parameters(work, parameters)
    if (thread := running_thread()) is not None:
        thread.die_if_killed()
    return list_attempts(parameters)


def _wait_to_connect(_work: PythonWork, wait: Any, *args: Any, **options: Any) -> Any:
    return really("a call to PostgreSQL", wait, *args, **options)


def _connected(work: PythonWork, initialize: Any, driver: Any, pgconn: Any) -> None:
    initialize(driver, pgconn)
    if not driver.closed:
        connection = _adopt(work, pgconn.socket)
        connection.is_async = iscoroutinefunction(driver.close)
        _describe(connection, driver)


def _begin_call(work: PythonWork, driver: Any, steps: Any) -> RealConnection:
    connection = work.outside.connection(driver.pgconn.socket)
    _describe(connection, driver)
    if getattr(steps, "__name__", "") == "notifies":
        connection.listens = True
        work.outside.connections.use(connection)
    else:
        work.outside.connections.note_sent(connection)
    return connection


def _wait(work: PythonWork, wait: Any, driver: Any, steps: Any, *args: Any, **options: Any) -> Any:
    work.outside.report(BEFORE_WAIT, "write")
    connection = _begin_call(work, driver, steps)
    steps = _between_waits(work, connection, steps, this_thread.contexts)
    try:
        result = really(connection, wait, driver, steps, *args, **options)
    finally:
        work.outside.connections.note_received(connection)
    work.outside.report(AFTER_WAIT, "write")
    return result


def _between_waits(
    work: PythonWork, connection: RealConnection, steps: Any, contexts: dict[Any, Any]
) -> Generator[Any, Any, Any]:
    """Runs the steps of a blocking call with the run's patches, as they may call users' code."""
    ready, thread, call = None, running_thread(), CallOnTheMainThread(work, connection)
    while True:
        real, this_thread.contexts = this_thread.contexts, contexts
        try:
            if thread is None and ready == 0:  # psycopg gets here ten times a second while it waits
                call.keep_waiting()
            elif thread is not None and ready:
                thread.come_back()
            awaited = steps.send(ready)
        except StopIteration as stop:
            return stop.value
        finally:
            this_thread.contexts = real
        ready = yield awaited


async def _wait_async(
    work: PythonWork, wait: Any, driver: Any, steps: Any, *args: Any, **options: Any
) -> Any:
    work.outside.report_async_request()
    connection = _begin_call(work, driver, steps)
    # By default psycopg would wake ten times in each virtual second, only to notice Ctrl-C.
    if not args:
        options.setdefault("interval", LONGEST)
    result = await wait(driver, steps, *args, **options)
    work.outside.connections.note_received(connection)
    return result


@cache
def psycopg_patches() -> Patches[PythonWork]:
    import psycopg

    patches = Patches[PythonWork]()
    patches.around(psycopg.connection, "conninfo_attempts", _list_attempts)
    patches.around(psycopg.connection_async, "conninfo_attempts_async", _list_attempts)
    for name in filter(partial(hasattr, psycopg.waiting), ("wait_conn", "wait_connect")):
        patches.around(psycopg.waiting, name, _wait_to_connect)
    patches.around(psycopg.BaseConnection, "__init__", _connected)
    patches.around(psycopg.Connection, "wait", _wait)
    patches.around(psycopg.AsyncConnection, "wait", _wait_async)
    return patches


# psycopg2, whose queries never leave C


def _connect_psycopg2(work: PythonWork, connect: Any, dsn: str, **options: Any) -> Any:
    _check_parameters(work, sys.modules["psycopg2.extensions"].parse_dsn(dsn))
    driver = really("a call to PostgreSQL", connect, dsn, **options)
    _adopt(work, driver.fileno())
    return driver


@cache
def psycopg2_patches() -> Patches[PythonWork]:
    patches = Patches[PythonWork]()
    patches.around(sys.modules["psycopg2"], "_connect", _connect_psycopg2)
    return patches


# sqlite3

_MS_BETWEEN_TRIES = 10


def _connect_sqlite(loop: VirtualLoop, *args: Any, **options: Any) -> Any:
    """A crashed worker's connection holds its locks until the garbage collector finds it."""
    owner = current_owner()
    loop.holdings.borrowed(owner, owner, partial(loop.call_soon, gc.collect))
    with unpatched():
        return sys.modules["_sqlite3"].connect(*args, **options)


def _wait_for_sqlite(loop: VirtualLoop, method: Any, target: Any, /, *args: Any) -> Any:
    """Waits for a locked database in virtual time, since a sleeping fiber may hold the lock."""
    work, sqlite = loop.work, sys.modules["_sqlite3"]
    if not work.threads.fibers or not work.plain_calls.can_wait:
        return method(target, *args)
    connection = target.connection if isinstance(target, sqlite.Cursor) else target
    if method.__name__ == "executemany":
        args = (*args[:1], *map(list, args[1:]))  # so that a second try has the same rows
    timeout, waited = _busy_timeout(connection), 0
    while True:
        _busy_timeout(connection, "= 0")
        try:
            return method(target, *args)
        except sqlite.OperationalError as error:
            if getattr(error, "sqlite_errorcode", 0) != sqlite.SQLITE_BUSY or waited >= timeout:
                raise
        finally:
            if not _busy_timeout(connection):  # unless the statement has set it
                _busy_timeout(connection, f"= {timeout}")
        sleep(work, _MS_BETWEEN_TRIES / 1000)
        waited += _MS_BETWEEN_TRIES


def _busy_timeout(connection: Any, assignment: str = "") -> int:
    with unpatched():
        cursor = sys.modules["_sqlite3"].Cursor(connection)
        return int(cursor.execute(f"PRAGMA busy_timeout {assignment}").fetchone()[0])


@cache
def sqlite_patches() -> Patches[VirtualLoop]:
    patches, sqlite = Patches[VirtualLoop](), sys.modules["_sqlite3"]
    patches.builtin(sqlite.connect, _connect_sqlite)
    patches.around(sqlite.Connection, "commit", _wait_for_sqlite)
    for kind, name in product((sqlite.Connection, sqlite.Cursor), ("execute", "executemany")):
        patches.around(kind, name, _wait_for_sqlite)
    return patches


# pymongo


@cache
def pymongo_patches() -> Patches[PythonWork]:
    """Makes it poll its servers. Otherwise it always has a call open, and no time is skipped."""
    patches = Patches[PythonWork]()
    for name in ("pymongo.synchronous.monitor", "pymongo.asynchronous.monitor"):
        if hasattr(monitor := sys.modules.get(name), "_is_faas"):
            patches.attribute(monitor, "_is_faas", lambda _work: True)
    return patches
