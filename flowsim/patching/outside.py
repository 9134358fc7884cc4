"""The gate for real I/O from users' Python code, which stops the run unless `allow` names it."""

import re
import subprocess
from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

from flowsim.patching.allowed import SUBPROCESS, AllowList
from flowsim.patching.connections import RealConnection, RealConnections, peer_of
from flowsim.patching.killing import is_unwinding
from flowsim.patching.owners import Killed
from flowsim.patching.subprocesses import Child
from flowsim.record.notes import Notes
from flowsim.support.errors import InputError
from flowsim.support.frames import stack, users_place
from flowsim.timing.clock import Clock

# The start of a PostgreSQL Query or Parse message whose statement is LISTEN.
_LISTEN = re.compile(rb"(?:Q.{4}|P.{4}[^\0]*\0)\s*LISTEN\s", re.IGNORECASE | re.DOTALL)
_REDIS_COMMAND = re.compile(rb"\*\d+\r\n\$\d+\r\n")


class WaitObserver(Protocol):
    def blocking_call(self, moment: str, kind: Any, medium: Any) -> None: ...
    def async_request(self) -> None: ...


class Outside:
    """What one run may reach, and what it has reached."""

    def __init__(self, allow: Sequence[str], clock: Clock, notes: Notes, patience: float) -> None:
        self.patience = patience
        self.allowed = AllowList(allow)
        self.connections = RealConnections()
        self.children: dict[subprocess.Popen[Any], Child] = {}
        self.observer: WaitObserver | None = None  # set while a search watches waits
        self._clock = clock
        self._notes = notes

    def add(self, entry: str) -> None:
        """Allows one more address, such as a port that a test has just learnt."""
        try:
            self.allowed.add(entry)
        except ValueError as error:
            raise InputError(f"cannot allow {entry!r}: {error}.") from None

    def entry_used_for(self, address: str) -> str | None:
        """The entry of `allow` that lets this address be used, if any. The result will list it."""
        if (entry := self.allowed.entry_for(address)) is not None:
            self._notes.outside[entry] = None
        return entry

    def check(self, address: str) -> None:
        """Stops the run unless this address, as `same_address` spells it, is allowed."""
        if address and not self.connections.serves(address) and not self.entry_used_for(address):
            self.refuse(
                "a subprocess" if address == SUBPROCESS else f"the network ({address})",
                f"Put a made-up answer in its place, or let it happen with allow=[{address!r}] or"
                f" --allow {address}.",
            )

    def connection(self, fd: int) -> RealConnection:
        """The connection with this descriptor. One that the run did not open is checked first."""
        if (known := self.connections.find(fd)) is not None:
            return known
        self.check(address := peer_of(fd))
        return self.connections.add(fd, address, is_new=False)

    def check_request(self, connection: RealConnection, data: object) -> None:
        """Looks at what is about to be sent, before any TLS. No command goes to a real Redis."""
        if connection.is_inside or not isinstance(data, bytes | bytearray | memoryview):
            return
        if _REDIS_COMMAND.match(data):
            self.refuse(
                f"a real Redis ({connection.address})",
                "Only redis-py and BullMQ's client reach the simulated one.",
            )
        if _LISTEN.match(data):
            connection.listens = True

    def note_race(self, work: object) -> None:
        self._notes.raced[str(work)] = None

    def report(self, moment: str, kind: str, medium: str = "") -> None:
        """Tells a search that blocking code is about to wait, or has waited.

        A library that cleans up after a crash is stopped here, before it has any effect.
        """
        if is_unwinding():
            raise Killed
        if self.observer is not None:
            self.observer.blocking_call(moment, kind, medium)

    def report_async_request(self) -> None:
        """Tells a search that async code is about to send something, which will have an effect."""
        if is_unwinding():
            raise Killed
        if self.observer is not None:
            self.observer.async_request()

    def refuse(self, what: str, remedy: str) -> NoReturn:
        place = users_place(stack())
        self.stop(f"your code uses {what}{place}, outside virtual time. {remedy}")

    def stop(self, message: str) -> NoReturn:
        """Raises InputError here, and again from the run in case users' code catches it."""
        self._clock.fail(error := InputError(message))
        raise error
