"""Clients of a real Redis and of the simulated one, with the same methods and the same replies."""

import socket
import time
from contextlib import closing, contextmanager
from io import BytesIO
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest

from flowsim.store.base import Script
from flowsim.store.memory import MemoryEngine
from flowsim.store.private_server import private_server
from flowsim.store.raw import to_raw
from flowsim.store.resp import encode_reply, parse_commands
from flowsim.store.server import Server
from flowsim.store.session import Session


class Typed(NamedTuple):
    """A reply other than a string, an integer, an array or null, with RESP's mark for its type."""

    mark: str
    value: object


def words(lines):
    return [line.split() for line in lines.split(";")]


def is_error(reply):
    return isinstance(reply, Typed) and reply.mark == "-"


def read_reply(file):
    line = file.readline().decode("latin-1")[:-2]
    if not line:
        return Typed("closed", None)
    mark, rest = line[0], line[1:]
    if line in ("$-1", "*-1", "_"):
        return None
    if mark in "$=":  # clients give a verbatim string as an ordinary one
        return file.read(int(rest) + 2).decode("latin-1")[4 if mark == "=" else 0 : -2]
    if mark in "*~>%":
        items = [read_reply(file) for _ in range(int(rest) * (2 if mark == "%" else 1))]
        return items if mark == "*" else Typed(mark, sorted(items) if mark == "~" else items)
    if mark == ",":
        return Typed(mark, float(rest))
    return int(rest) if mark == ":" else Typed(mark, rest)


def packed(commands):
    return "".join(encode_reply([to_raw(str(word)) for word in each], 2) for each in commands)


class Client:
    def ask(self, *commands):
        self.send(*commands)
        return [self.read() for _ in commands]

    def __call__(self, lines):
        """The reply to the last of some commands, which are written with `;` between them."""
        return self.ask(*words(lines))[-1]


class RealClient(Client):
    def __init__(self, url):
        parts = urlsplit(url)
        self._socket = socket.create_connection((parts.hostname, parts.port), timeout=30)
        self._file = self._socket.makefile("rb")
        self.ask(["AUTH", parts.password])

    def send(self, *commands):
        self._socket.sendall(packed(commands).encode("latin-1"))

    def read(self):
        return read_reply(self._file)

    def close(self):
        self._file.close()
        self._socket.close()


class SimulatedClient(Client):
    def __init__(self, server):
        self.unread = []
        self.session = Session(server, self._receive)

    def _receive(self, reply):
        encoded = encode_reply(reply, self.session.protocol).encode("latin-1")
        self.unread.append(read_reply(BytesIO(encoded)))

    def send(self, *commands):
        self.session.send(*parse_commands(packed(commands))[0])

    def read(self):
        if self.session.is_closed and not self.unread:
            return Typed("closed", None)
        return self.unread.pop(0)

    def close(self):
        self.session.close()


@contextmanager
def redis_7():
    """The URL of a private server of the version that flowsim follows."""
    with private_server() as url:
        with closing(RealClient(url)) as client:
            if "redis_version:7.0." not in client("INFO server"):
                pytest.skip("needs Redis 7.0")
        yield url


def new_server(is_recursive=True, now=None):
    """A script that may be recursive runs on Lua 5.1, and any other on LuaJIT."""
    engine = MemoryEngine()
    engine.set_time(now or time.time_ns() // 10**6)
    server = Server(engine)
    server.describe_script = lambda digest, source: Script("test", source, is_recursive)
    server.on_pause = lambda end: None
    return server
