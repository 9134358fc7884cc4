"""Python's blocking sockets, subprocesses and `time.sleep`, as users' code sees them in a run."""

# ruff: noqa: SLF001

import os
import selectors
import socket
import ssl
import subprocess
import time
from asyncio import sslproto
from collections.abc import Callable
from functools import cache, partial
from math import inf
from typing import Any, TypeVar

from flowsim.patching.allowed import SUBPROCESS
from flowsim.patching.children import Child
from flowsim.patching.connections import RealConnection, address_of
from flowsim.patching.real_work import PythonWork
from flowsim.patching.threads import running_thread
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
    with thread.in_real_call(what), unpatched():
        return function(*args, **options)


def _sleep(work: PythonWork, seconds: float) -> None:
    work.outside.report(BEFORE_WAIT, "timer")
    if (thread := running_thread()) is not None:
        thread.wait(None, work.threads.in_virtual_ms(max(seconds, 0)))
    else:  # the code cannot be suspended, so whoever called it lets the time pass afterwards
        until = work.threads.in_virtual_ms(max(seconds, 0))
        while work.threads.all and (
            work.threads.run_those_that_can() or work.threads.wake_next_early(until)
        ):
            work.count_sleep()
        work.clock.blocked_for = until - work.clock.now
        work.count_sleep()
    work.outside.report(AFTER_WAIT, "timer")


# Sockets


def _connect(work: PythonWork, connect: Any, sock: socket.socket, target: Any) -> Any:
    work.outside.check(address := address_of(target))
    if (thread := running_thread()) is not None:
        thread.die_if_killed()
    connection = work.outside.connections.add(sock.fileno(), address, is_new=True)
    return really(connection, connect, sock, target)


def _send(work: PythonWork, send: Any, sock: socket.socket, *args: Any, **options: Any) -> Any:
    outside, connection = work.outside, work.outside.connection(sock.fileno())
    if connection.address and sock.gettimeout() != 0:
        outside.report(BEFORE_WAIT, "write")
    elif connection.address:
        outside.report_async_request()
    if sock.type == socket.SOCK_STREAM and connection.address:
        outside.connections.note_sent(connection)
        connection.note_request(args and args[0])
    return really(connection, send, sock, *args, **options)


def _send_to(work: PythonWork, send: Any, sock: socket.socket, *args: Any) -> Any:
    if send.__name__ == "sendto" or len(args) == 4:
        work.outside.check(address_of(args[-1]))
    return _send(work, send, sock, *args)


def _write_with_tls(work: PythonWork, write: Any, transport: Any, data: Any) -> None:
    """Once it reaches the socket, a request can no longer be read."""
    sock = transport._ssl_protocol and transport.get_extra_info("socket")
    if sock and (connection := work.outside.connections.find(sock.fileno())):
        connection.note_request(data)
    write(transport, data)


def _receive(
    work: PythonWork, receive: Any, sock: socket.socket, *args: Any, **options: Any
) -> Any:
    if sock.gettimeout() == 0:  # an event loop's
        return receive(sock, *args, **options)
    outside, connection = work.outside, work.outside.connection(sock.fileno())
    outside.connections.use(connection)
    could_deadlock = len(outside.connections.by_fd) > 1 or work.threads.all
    if could_deadlock and running_thread() is None:
        _wait_until_readable(work, sock, connection)
    result = really(connection, receive, sock, *args, **options)
    outside.connections.note_received(connection)
    if connection.address:
        outside.report(AFTER_WAIT, "write")
    return result


def _wait_until_readable(work: PythonWork, sock: socket.socket, connection: RealConnection) -> None:
    if isinstance(sock, ssl.SSLSocket) and sock.pending():
        return
    deadline = real_time() + (sock.gettimeout() or inf)
    with getattr(selectors, "PollSelector", selectors.SelectSelector)() as selector:
        selector.register(sock, selectors.EVENT_READ)
        while not selector.select(_SECONDS_BETWEEN_CHECKS):
            if real_time() >= deadline:
                raise TimeoutError("timed out")
            work.while_blocked(connection)


def _look_up(work: PythonWork, look_up: Any, host: Any, port: Any, *args: Any, **more: Any) -> Any:
    if host and port:
        work.outside.check(address_of((host, port)))
    return really("a DNS look-up", look_up, host, port, *args, **more)


# Subprocesses


def _start_process(work: PythonWork, start: Any, process: Any, *args: Any, **options: Any) -> None:
    if is_importing_a_library():  # which may look for a C library, as httpx's imports do
        return really("a subprocess", start, process, *args, **options)  # type: ignore[no-any-return]
    work.outside.check(SUBPROCESS)
    work.outside.report(BEFORE_WAIT, "write")
    really("a subprocess", start, process, *args, **options)
    work.outside.children[process] = Child(process)
    return work.begin()


def _ask_about_process(work: PythonWork, ask: Any, process: Any, *args: Any, **options: Any) -> Any:
    if (child := work.outside.children.get(process)) is not None:
        child.received_at = real_time()  # code that polls it is waiting for it
    return really("a subprocess", ask, process, *args, **options)


def _call_the_system(work: PythonWork, name: str, *args: Any, **options: Any) -> Any:
    if not is_importing_a_library():
        work.outside.check(SUBPROCESS)
    work.outside.report(BEFORE_WAIT, "write")
    result = really("a subprocess", getattr(os, name), *args, **options)
    if name == "system":
        work.outside.report(AFTER_WAIT, "write")
    return result


@cache
def blocking_patches() -> Patches[PythonWork]:
    patches = Patches[PythonWork]()
    patches.builtin(time.sleep, _sleep)
    replacements: list[tuple[Any, str, Callable[..., Any]]] = [
        (socket.socket, "connect connect_ex", _connect),
        (socket.socket, "send sendall sendfile", _send),
        (socket.socket, "sendto sendmsg", _send_to),
        (socket.socket, "recv recv_into", _receive),
        (ssl.SSLSocket, "send write", _send),
        (ssl.SSLSocket, "read", _receive),
        (sslproto._SSLProtocolTransport, "write", _write_with_tls),
        (socket, "getaddrinfo", _look_up),
        (subprocess.Popen, "__init__", _start_process),
        (subprocess.Popen, "poll wait communicate", _ask_about_process),
    ]
    for owner, names, replacement in replacements:
        for name in filter(partial(hasattr, owner), names.split()):
            patches.around(owner, name, replacement)
    for name in filter(partial(hasattr, os), ("system", "fork", "posix_spawn", "posix_spawnp")):
        patches.builtin(getattr(os, name), partial(_with_name, name))
    return patches


def _with_name(name: str, work: PythonWork, *args: Any, **options: Any) -> Any:
    return _call_the_system(work, name, *args, **options)
