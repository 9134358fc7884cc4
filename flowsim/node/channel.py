"""The connection to one Node process or thread. `js/channel.cjs` is the other side.

Only one side runs at a time. A process sends a line of JSON, and waits for the answer.
"""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import orjson

from flowsim.node.messages.kinds import Message, decode

_CHUNK = 1 << 18


class Messenger(Protocol):
    """Carries the messages of one process."""

    def send(self, message: object) -> None: ...
    def receive(self) -> Message | None: ...
    def close(self) -> None: ...


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        # Called before each read, so that other work can go on until there is something to read.
        self.wait: Callable[[int], None] = lambda _descriptor: None
        # The socket's own methods are guarded while Python processors run beside Node.
        self._descriptor = connection.detach()

    def send(self, message: object) -> None:
        line = orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE)
        with suppress(ConnectionError):  # the process has died, as the next `receive` will say
            while line:
                line = line[os.write(self._descriptor, line) :]

    def receive(self) -> Message | None:
        """The next message, or None if the process has ended."""
        chunks: list[bytes] = []
        while not chunks or not chunks[-1].endswith(b"\n"):
            self.wait(self._descriptor)
            try:
                chunks.append(os.read(self._descriptor, _CHUNK))
            except ConnectionError:
                return None
            if not chunks[-1]:
                return None
        return decode(orjson.loads(b"".join(chunks)))

    def close(self) -> None:
        os.close(self._descriptor)
