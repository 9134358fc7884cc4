"""Python's blocking sockets, subprocesses and `time.sleep`, as users' code sees them in a run."""

# ruff: noqa: SLF001

import asyncio
import os
import selectors
import socket
import ssl
import subprocess
import time
from asyncio import sslproto
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from math import inf
from typing import Any, TypeVar

from flowsim.patching.allowed import SUBPROCESS
from flowsim.patching.blocking import CallOnTheMainThread, sleep, wait_until
from flowsim.patching.connections import RealConnection, Selector, address_of
from flowsim.patching.real_work import PythonWork
from flowsim.patching.run_thread import running_thread
from flowsim.patching.subprocesses import Child
from flowsim.support.frames import is_importing_a_library
from flowsim.support.patches import Patches, real_time, unpatched
from flowsim.timing.triggers import AFTER_WAIT, BEFORE_WAIT

T = TypeVar("T")

_SECONDS_BETWEEN_CHECKS = 0.05


def really(what: object, function: Callable[..., T], /, *args: Any, **options: Any) -> T:
    """Makes a real call that may block. If it holds up a thread for long, the run goes on."""
    if (thread := running_thread()) is None:
        with unpatched():
            return function(*args, **options)
    is_overdue = isinstance(what, RealConnection) and what.has_timed_out
    with thread.in_real_call(what, is_overdue=is_overdue), unpatched():
        return function(*args, **options)


def _sleep(work: PythonWork, seconds: float) -> None:
    work.outside.report(BEFORE_WAIT, "timer")
    sleep(work, seconds)
    work.outside.report(AFTER_WAIT, "timer")


# Sockets


def _connect(work: PythonWork, connect: Any, sock: socket.socket, target: Any) -> Any:
    work.outside.check(address := address_of(target))
    if (thread := running_thread()) is not None:
        thread.die_if_killed()
    connections = work.outside.connections
    connection = connections.add(sock.fileno(), address, is_new=True)
    try:
        return really(connection, connect, sock, target)
    finally:
        if connections.serves(address):
            _keep_inside(connection, sock)
            connections.clients.add(address_of(sock.getsockname()))


def _send(work: PythonWork, send: Any, sock: socket.socket, *args: Any, **options: Any) -> Any:
    outside, connection = work.outside, work.outside.connection(sock.fileno())
    if connection.address and sock.gettimeout() != 0:
        outside.report(BEFORE_WAIT, "write")
    elif connection.address:
        outside.report_async_request()
    if sock.type == socket.SOCK_STREAM and connection.address:
        outside.connections.note_sent(connection)
        outside.check_request(connection, args and args[0])
    return really(connection, send, sock, *args, **options)


def _send_to(work: PythonWork, send: Any, sock: socket.socket, *args: Any) -> Any:
    if send.__name__ == "sendto" or len(args) == 4:
        work.outside.check(address_of(args[-1]))
    elif send.__name__ == "sendmsg":  # as asyncio's `writelines` does, with several buffers
        args = list(args[0]), *args[1:]
        work.outside.check_request(work.outside.connection(sock.fileno()), _beginning(args[0]))
    return _send(work, send, sock, *args)


def _write_with_tls(work: PythonWork, write: Any, tls: Any, buffers: Iterable[Any]) -> None:
    """Checks a request before TLS encrypts it, since it cannot be read at the socket."""
    buffers, sock = list(buffers), tls._get_extra_info("socket")
    if sock and (connection := work.outside.connections.find(sock.fileno())):
        work.outside.check_request(connection, _beginning(buffers))
    write(tls, buffers)


def _beginning(buffers: list[Any]) -> bytes:
    return b"".join(buffer[:200] for buffer in buffers[:2])


def _receive(
    work: PythonWork, receive: Any, sock: socket.socket, *args: Any, **options: Any
) -> Any:
    if sock.gettimeout() == 0:  # an event loop's
        return receive(sock, *args, **options)
    outside, connection = work.outside, work.outside.connection(sock.fileno())
    outside.connections.use(connection)
    could_deadlock = len(outside.connections.by_fd) > 1 or work.threads.all
    if connection.is_inside:
        _wait_inside(work, sock)
    elif could_deadlock and running_thread() is None:
        _wait_until_readable(work, sock, connection)
    try:
        result = really(connection, receive, sock, *args, **options)
    except TimeoutError:
        connection.has_timed_out = True
        raise
    # Chance decides how many pieces a reply comes in, so only the first ends a wait.
    is_first_piece = connection.received_at <= connection.asked_at
    outside.connections.note_received(connection)
    if connection.address and is_first_piece:
        outside.report(AFTER_WAIT, "write")
    return result


def _wait_until_readable(work: PythonWork, sock: socket.socket, connection: RealConnection) -> None:
    call = CallOnTheMainThread(work, connection)
    deadline = real_time() + (sock.gettimeout() or inf)
    while not _is_readable(sock, _SECONDS_BETWEEN_CHECKS):
        if real_time() >= deadline:
            raise TimeoutError("timed out")
        call.keep_waiting()


def _is_readable(sock: socket.socket, seconds: float) -> bool:
    """Waits up to this long for bytes. A closed socket counts, since a read fails at once."""
    if sock.fileno() < 0 or (isinstance(sock, ssl.SSLSocket) and sock.pending()):
        return True
    with unpatched(), Selector() as selector:
        selector.register(sock, selectors.EVENT_READ)
        return bool(selector.select(seconds))


def _select(work: PythonWork, select: Any, selector: Any, timeout: float | None = None) -> Any:
    if timeout == 0:
        return select(selector, 0)
    watched = [work.outside.connections.find(fd) for fd in selector.get_map()]
    is_inside = watched and all(each and each.is_inside for each in watched)
    # An event loop of the user's own, with no timers and only the pipe by which threads wake it.
    is_an_idle_loop = timeout is None and len(watched) == 1 and asyncio._get_running_loop()
    if is_inside or (is_an_idle_loop and running_thread()):
        seconds = inf if timeout is None else timeout
        wait_until(work, selector, lambda: bool(select(selector, 0)), seconds)
        timeout = 0
    return really("a thread", select, selector, timeout)


def _look_up(work: PythonWork, look_up: Any, host: Any, port: Any, *args: Any, **more: Any) -> Any:
    if host and port:
        work.outside.check(address_of((host, port)))
    return really("a DNS look-up", look_up, host, port, *args, **more)


# Servers that the run's code starts. What one end of a connection to them writes, the other can
# read at once, so a wait for it is like a wait for a queue, and is not real work.


def _listen(work: PythonWork, listen: Any, sock: socket.socket, *args: Any) -> None:
    listen(sock, *args)
    connections = work.outside.connections
    server = connections.add(sock.fileno(), address_of(sock.getsockname()), is_new=True)
    server.is_inside, connections.servers[server] = True, sock


def _accept(work: PythonWork, accept: Any, sock: socket.socket) -> Any:
    if sock.gettimeout() != 0:
        _wait_inside(work, sock)
    accepted, peer = accept(sock)
    connections = work.outside.connections
    connection = connections.add(accepted.fileno(), address_of(peer), is_new=True)
    if connection.address in connections.clients:
        _keep_inside(connection, accepted)
    return accepted, peer


def _keep_inside(connection: RealConnection, sock: socket.socket) -> None:
    connection.is_inside = True
    with suppress(OSError):  # otherwise the system may hold small writes back
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _wait_inside(work: PythonWork, sock: socket.socket) -> None:
    if not wait_until(work, sock, partial(_is_readable, sock, 0), sock.gettimeout() or inf):
        raise TimeoutError("timed out")


# Subprocesses


def _start_process(work: PythonWork, start: Any, process: Any, *args: Any, **options: Any) -> None:
    is_the_users = _check_subprocess(work)
    really("a subprocess", start, process, *args, **options)
    if is_the_users:
        work.outside.children[process] = Child(process)
        work.begin()


def _check_subprocess(work: PythonWork) -> bool:
    """Returns False for one that a library starts as it is imported, as to find a C library."""
    if is_importing_a_library():
        return False
    work.outside.check(SUBPROCESS)
    work.outside.report(BEFORE_WAIT, "write")
    return True


def _ask_about_process(work: PythonWork, ask: Any, process: Any, *args: Any, **options: Any) -> Any:
    if (child := work.outside.children.get(process)) is not None:
        child.received_at = real_time()  # code that polls it is waiting for it
    return really("a subprocess", ask, process, *args, **options)


def _call_the_system(name: str, work: PythonWork, *args: Any, **options: Any) -> Any:
    _check_subprocess(work)
    result = really("a subprocess", getattr(os, name), *args, **options)
    if name == "system":
        work.outside.report(AFTER_WAIT, "write")
    return result


@cache
def io_patches() -> Patches[PythonWork]:
    patches = Patches[PythonWork]()
    patches.builtin(time.sleep, _sleep)
    replacements: list[tuple[Any, str, Callable[..., Any]]] = [
        (socket.socket, "connect connect_ex", _connect),
        (socket.socket, "send sendall sendfile", _send),
        (socket.socket, "sendto sendmsg", _send_to),
        (socket.socket, "recv recv_into", _receive),
        (socket.socket, "listen", _listen),
        (socket.socket, "accept", _accept),
        *((kind, "select", _select) for kind in {Selector, selectors.DefaultSelector}),
        (ssl.SSLSocket, "send write", _send),
        (ssl.SSLSocket, "read", _receive),
        (sslproto.SSLProtocol, "_write_appdata", _write_with_tls),
        (socket, "getaddrinfo", _look_up),
        (subprocess.Popen, "__init__", _start_process),
        (subprocess.Popen, "poll wait communicate", _ask_about_process),
    ]
    for owner, names, replacement in replacements:
        for name in filter(partial(hasattr, owner), names.split()):
            patches.around(owner, name, replacement)
    for name in filter(partial(hasattr, os), ("system", "fork", "posix_spawn", "posix_spawnp")):
        patches.builtin(getattr(os, name), partial(_call_the_system, name))
    return patches
