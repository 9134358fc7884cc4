"""The database drivers that need more than patched sockets.

psycopg's and psycopg2's sockets are in libpq, where Python's `socket` cannot see them.
"""

import os
import sys
import weakref
from collections.abc import Generator, Mapping
from functools import cache, partial
from importlib.machinery import EXTENSION_SUFFIXES
from inspect import iscoroutinefunction
from typing import Any

from flowsim.patching.allowed import same_address
from flowsim.patching.blocking import CallOnTheMainThread
from flowsim.patching.connections import RealConnection, peer_of
from flowsim.patching.io_patches import really
from flowsim.patching.real_work import PythonWork
from flowsim.patching.run_thread import running_thread
from flowsim.support.patches import Patches, this_thread, unpatched
from flowsim.support.times import LONGEST
from flowsim.timing.triggers import AFTER_WAIT, BEFORE_WAIT

_IDLE, _ACTIVE = 0, 1  # two of libpq's states of a transaction
_USUAL_SOCKET_FOLDER = "/var/run/postgresql"
_IS_BLOCKED = "select cardinality(pg_blocking_pids(%s)) > 0"
_PATCHED = {"psycopg", "psycopg2", "sqlite3"}


def unseen_drivers() -> list[str]:
    """The loaded DB-API drivers with compiled code, whose statements may pass no Python socket."""
    drivers, compiled = set(), set()
    for name, module in list(sys.modules.items()):
        package, members = name.partition(".")[0].lstrip("_"), getattr(module, "__dict__", {})
        if "apilevel" in members and "." not in name:
            drivers.add(package)
        if str(members.get("__file__")).endswith(tuple(EXTENSION_SUFFIXES)):
            compiled.add(package)
    return sorted(drivers & compiled - _PATCHED)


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


def _follow_status(connection: RealConnection, reference: weakref.ref[Any]) -> None:
    connection.is_in_transaction = lambda: _status(reference) != _IDLE
    connection.is_in_call = lambda: _status(reference) == _ACTIVE


def _describe(connection: RealConnection, driver: Any) -> None:
    reference = weakref.ref(driver)
    _follow_status(connection, reference)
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


def _call_psycopg2(work: PythonWork, method: Any, target: Any, /, *args: Any, **more: Any) -> Any:
    """Calls a cursor's or a connection's method that sends a statement and waits for its reply."""
    driver = getattr(target, "connection", target)
    if driver.closed or driver.async_:  # then the call does not wait
        return method(target, *args, **more)
    if method.__name__ == "executemany":  # a generator of rows needs the run's patches
        args = (*args[:1], *map(list, args[1:]))
    outside = work.outside
    outside.report(BEFORE_WAIT, "write")
    connection = outside.connection(driver.fileno())
    _follow_status(connection, weakref.ref(driver))
    outside.connections.note_sent(connection)
    try:
        result = really(connection, method, target, *args, **more)
    finally:
        outside.connections.note_received(connection)
    outside.report(AFTER_WAIT, "write")
    return result


@cache
def psycopg2_patches() -> Patches[PythonWork]:
    patches, classes = Patches[PythonWork](), sys.modules["psycopg2.extensions"]
    patches.around(sys.modules["psycopg2"], "_connect", _connect_psycopg2)
    patches.around(classes.connection, "commit", _call_psycopg2)
    for name in ("execute", "executemany", "callproc", "copy_from", "copy_to", "copy_expert"):
        patches.around(classes.cursor, name, _call_psycopg2)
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
