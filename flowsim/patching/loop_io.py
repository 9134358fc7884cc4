"""The half of the virtual event loop that has real sockets, pipes and subprocesses.

The transports are asyncio's own. Only the selector is driven differently: `PythonWork` polls it
when the clock is about to move.
"""

# ruff: noqa: SLF001

import asyncio
import selectors
import socket
from contextlib import suppress
from typing import Any

from flowsim.patching.allowed import SUBPROCESS
from flowsim.patching.connections import RealConnection, Selector
from flowsim.patching.outside import Outside
from flowsim.patching.owners import POOLS, Owner, context_of
from flowsim.patching.real_work import PythonWork
from flowsim.patching.subprocesses import Child
from flowsim.support.frames import is_users_module


class LoopWithIO(asyncio.SelectorEventLoop):
    work: PythonWork
    _transports: dict[int, Any]
    _debug = False

    def __init__(self, outside: Outside) -> None:
        self.outside = outside
        self.selector: selectors.BaseSelector = Selector()
        super().__init__(self.selector)

    def _make_self_pipe(self) -> None:
        """Makes no pipe. This loop never blocks in its selector for long, so nothing wakes it."""

    def __del__(self) -> None:
        """Does nothing, since this loop has no descriptor of its own to close."""

    def _add_reader(self, fd: Any, callback: Any, *args: Any, **options: Any) -> asyncio.Handle:
        self._watch(fd)
        return super()._add_reader(fd, callback, *args, **options)  # type: ignore[misc,no-any-return]

    def _add_writer(self, fd: Any, callback: Any, *args: Any, **options: Any) -> asyncio.Handle:
        self._watch(fd)
        return super()._add_writer(fd, callback, *args, **options)  # type: ignore[misc,no-any-return]

    # From Python 3.15 a transport keeps the context that opened it. That would tie a pool's
    # connection to one worker, so it is left out.

    def _make_socket_transport(self, *args: Any, context: Any = None, **options: Any) -> Any:
        return super()._make_socket_transport(*args, **options)  # type: ignore[misc]

    def _make_ssl_transport(self, *args: Any, context: Any = None, **options: Any) -> Any:
        return super()._make_ssl_transport(*args, **options)  # type: ignore[misc]

    def _watch(self, file: Any) -> None:
        connection = self.outside.connection(file if isinstance(file, int) else file.fileno())
        self.outside.connections.use(connection)
        self.work.begin()

    async def getaddrinfo(
        self,
        host: Any,
        port: Any,
        *,
        family: int = 0,
        type: int = 0,
        proto: int = 0,
        flags: int = 0,
    ) -> Any:
        return socket.getaddrinfo(host, port, family, type, proto, flags)

    async def _make_subprocess_transport(
        self, protocol: Any, *args: Any, extra: Any = None, **options: Any
    ) -> Any:
        """As asyncio's own, but the child's exit is polled for, and no thread waits for it."""
        from asyncio.unix_events import _UnixSubprocessTransport  # type: ignore[attr-defined]

        connected = self.create_future()
        transport = _UnixSubprocessTransport(
            self, protocol, *args, waiter=connected, extra=extra, **options
        )
        process = transport.get_extra_info("subprocess")
        child = self.outside.children[process]
        child.transport = transport
        for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
            self.outside.connections.add(pipe.fileno(), SUBPROCESS, is_new=True).child = child
        await connected
        return transport

    def drop_io_of(self, victim: Owner) -> list[RealConnection]:
        """Kills a crashed owner's subprocesses. Drops its connections, and returns them."""
        dropped = []
        for child in list(self.outside.children.values()):
            if child.owner is victim:
                self._end_child(child)
        for connection in self.outside.connections.still_open():
            self._ask_its_protocol(connection)
            if connection.is_lost_with(victim):
                connection.drop()
                context_of(victim).run(self._tear_down, connection)
                dropped.append(connection)
        return dropped

    def close_io(self) -> None:
        """Ends what cannot outlive this loop, and rolls back what the run's code has left open."""
        for child in list(self.outside.children.values()):
            if child.transport is not None:
                self._end_child(child)
        for connection in self.outside.connections.still_open():
            if connection.opener is not None and connection.is_in_transaction():
                connection.drop()
            context_of(POOLS).run(self._tear_down, connection)
            if connection.is_async:
                connection.close_driver()

    def _end_child(self, child: Child) -> None:
        """Kills a subprocess, and closes its pipes without calling their protocols."""
        child.kill()
        del self.outside.children[child.process]
        if child.transport is None:
            return
        child.transport._closed = True
        for protocol in filter(None, child.transport._pipes.values()):
            if (pipe := protocol.pipe._pipe) is not None:
                with suppress(KeyError):
                    self.selector.unregister(pipe)
                pipe.close()
                protocol.pipe._pipe, protocol.pipe._closing = None, True

    def _ask_its_protocol(self, connection: RealConnection) -> None:
        protocol = _top_protocol(self._transports.get(connection.fd))
        if ask := getattr(protocol, "is_in_transaction", None):  # as asyncpg's can tell
            connection.is_in_transaction = ask

    def _tear_down(self, connection: RealConnection) -> None:
        """Closes a transport at once. A library is told, so that it does not use it again."""
        with suppress(KeyError):
            self.selector.unregister(connection.fd)
        if server := self.outside.connections.servers.pop(connection, None):
            server.close()
        transport = self._transports.get(connection.fd)
        if transport is None or transport._sock is None:
            return
        protocol = _top_protocol(transport)
        if tls := getattr(transport.get_protocol(), "_app_transport", None):
            tls._closed = True
        transport.abort()
        transport._sock.close()
        transport._sock = None
        if not is_users_module(type(protocol).__module__):
            with suppress(Exception):
                protocol.connection_lost(ConnectionResetError("its process has ended"))


def _top_protocol(transport: Any) -> Any:
    protocol = transport and transport.get_protocol()
    return getattr(protocol, "_app_protocol", protocol)  # above TLS
