"""The real sockets and pipes that users' code has used: who has each, and how a crash drops it."""

import os
import selectors
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf
from typing import Any

from flowsim.patching.allowed import SUBPROCESS, same_address
from flowsim.patching.owners import NOBODY, POOLS, Owner, current_owner, is_alive, origin
from flowsim.support.patches import real_time, unpatched
from flowsim.timing.pacing import SECONDS_OF_GRACE

# Unlike epoll, this needs no system call to watch a descriptor, and forgives one that is closed.
Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


def address_of(target: Any) -> str:
    """Spells an address of the `socket` module as `allow` does. It is "" if there is none."""
    if isinstance(target, tuple):
        return same_address(os.fsdecode(target[0] or "localhost"), target[1])
    return os.fsdecode(target or "")


def peer_of(fd: int) -> str:
    """The address that a descriptor is connected to. It is "" for a pipe or a socket pair."""
    with suppress(OSError), _as_socket(fd) as borrowed:
        return address_of(borrowed.getpeername())
    return ""


@contextmanager
def _as_socket(fd: int) -> Iterator[socket.socket]:
    was_blocking = os.get_blocking(fd)  # a default timeout would change this
    borrowed = socket.socket(fileno=fd)
    try:
        yield borrowed
    finally:
        borrowed.detach()
        os.set_blocking(fd, was_blocking)


def _inode(fd: int) -> int | None:
    try:
        return os.fstat(fd).st_ino
    except OSError:
        return None


class RealThing:
    """Something outside the simulation that a task can wait for. Its times are real seconds."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.first_seen_at = real_time()
        self.sent_at = self.received_at = -inf

    def __str__(self) -> str:
        if self.address == SUBPROCESS:
            return "a subprocess"
        return f"a call to {self.address}" if self.address else "a thread or a pipe"

    @property
    def asked_at(self) -> float:
        """When its latest call began."""
        return max(self.sent_at, self.first_seen_at)

    @property
    def active_at(self) -> float:
        return max(self.asked_at, self.received_at)


class RealConnection(RealThing):
    """One socket or pipe."""

    def __init__(self, fd: int, address: str, opener: Owner | None) -> None:
        super().__init__(address)
        self.fd = fd
        self.opener = opener  # None if it was opened before the run
        self.user = NOBODY  # the code that used it last
        self.child: RealThing | None = None  # the subprocess at the other end of a pipe
        self.is_inside = False  # it belongs to, or leads to, a server of this run
        self.has_timed_out = False  # a blocking read timed out, and nothing was sent since
        self.listens = False  # whether the server may send something that nobody asked for
        # Its driver may be able to answer these. None means that it is not known.
        self.is_in_transaction: Callable[[], bool | None] = lambda: None
        self.is_in_call: Callable[[], bool | None] = lambda: None
        self.is_waiting_for_a_lock: Callable[[], bool | None] = lambda: None
        self.driver: Callable[[], Any] = lambda: None  # a weak reference to psycopg's connection
        self.is_async = False  # its driver needs the run's event loop
        self._inode = _inode(fd)

    @property
    def is_a_pipe(self) -> bool:
        return not self.address and not self.is_inside

    @property
    def only_listens(self) -> bool:
        return self.listens and self.is_in_call() is False

    @property
    def is_open(self) -> bool:
        """False once it is closed, even if its number has been given to another file."""
        return _inode(self.fd) == self._inode

    @property
    def owes_a_reply(self) -> bool:
        return self.sent_at > self.received_at and not self.is_inside

    def close_driver(self) -> None:
        if (driver := self.driver()) is not None:
            driver.pgconn.finish()

    def is_lost_with(self, victim: Owner) -> bool:
        """Whether a crash of this owner must drop it.

        Workers that would be separate processes can share a connection here. It is kept for the
        others unless the victim has left it in the middle of a call or a transaction.
        """
        if self.user.owner is not victim:
            return self.opener is victim and not is_alive(self.user.owner)
        if not is_alive(self.opener) or self.owes_a_reply:
            return True
        if self.opener is POOLS:  # the pool closes it if the victim had not given it back
            return bool(self.is_in_transaction())
        return self.is_in_transaction() is not False

    def drop(self) -> None:
        """Hangs up, and waits for the server to do so too, by when it has freed its locks."""
        if not self.is_open or peer_of(self.fd) != self.address:
            return
        with unpatched(), suppress(OSError), _as_socket(self.fd) as dropped:
            dropped.shutdown(socket.SHUT_WR)
            if self.is_inside:
                return
            deadline = real_time() + SECONDS_OF_GRACE
            with suppress(OSError):
                dropped.settimeout(SECONDS_OF_GRACE)
                while dropped.recv(65536) and real_time() < deadline:
                    pass
            dropped.shutdown(socket.SHUT_RD)


class RealConnections:
    """The connections of one run, by file descriptor."""

    def __init__(self) -> None:
        self.by_fd: dict[int, RealConnection] = {}
        self.servers: dict[RealConnection, socket.socket] = {}  # on which the run's code listens
        self.clients: set[str] = set()  # the addresses from which it has connected to them
        self.just_used: RealConnection | None = None  # by the running step of async code
        self.latest: RealConnection | None = None
        self.active_at: dict[str, float] = {}  # the latest traffic with each address

    def find(self, fd: int) -> RealConnection | None:
        found = self.by_fd.get(fd)
        return found if found is not None and found.is_open else None

    def serves(self, address: str) -> bool:
        return any(server.address == address and server.is_open for server in self.servers)

    def add(self, fd: int, address: str, *, is_new: bool) -> RealConnection:
        added = self.by_fd[fd] = RealConnection(fd, address, current_owner() if is_new else None)
        self.use(added)
        return added

    def use(self, connection: RealConnection) -> None:
        connection.user = origin.get()
        self.just_used = self.latest = connection

    def note_sent(self, connection: RealConnection) -> None:
        self.use(connection)
        connection.has_timed_out = False
        connection.sent_at = self.active_at[connection.address] = real_time()

    def note_received(self, connection: RealConnection) -> None:
        connection.received_at = self.active_at[connection.address] = real_time()

    def still_open(self) -> list[RealConnection]:
        return [connection for connection in self.by_fd.values() if connection.is_open]
