"""An engine whose store is open to other clients: flowsim's interpreter over a fakeredis server.

An application may send any Redis command, which the in-process keyspace could not answer.
Scripts still run on flowsim's interpreter, since fakeredis compiles one afresh for each call.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import fakeredis
import redis
import time_machine

from flowsim.store import lua
from flowsim.store.base import Command, KeyPattern, RedisError, Reply, Script, ScriptCall, Writes
from flowsim.store.store import text

# So that int(time.time() * 1000) is the virtual millisecond, whatever rounding does.
_PART_OF_A_MILLISECOND = 0.25


class OpenStoreEngine:
    def __init__(self) -> None:
        self.writes = Writes()
        self.on_insert: Callable[[str], None] = lambda key: None
        self._server = fakeredis.FakeServer(version=(7,))
        self._link = self.connect(protocol=2, decode_responses=True)
        self._exchange = lua.Exchange(self._find_command)
        self._watched: set[str] = set()
        self._seconds = 0.0
        self._traveller: Any = None

    def connect(self, **options: Any) -> Any:
        """A plain connection. It answers at once, so it must not be sent a blocking command."""
        connection: Any = fakeredis.FakeRedisConnection(server=self._server, **options)
        connection.connect()
        return connection

    @contextmanager
    def in_virtual_time(self) -> Iterator[None]:
        """fakeredis expires keys by the process's clock, which applications read too."""
        if self._traveller is not None:
            yield
            return
        try:
            with time_machine.travel(self._seconds, tick=False) as self._traveller:
                yield
        finally:
            self._traveller = None

    def set_time(self, epoch_ms: float) -> None:
        self._seconds = (epoch_ms + _PART_OF_A_MILLISECOND) / 1000
        if self._traveller is not None:
            self._traveller.move_to(self._seconds)

    def watch(self, keys: Iterable[str]) -> None:
        self._watched.update(keys)

    def prepare(self, script: Script, keys: Sequence[KeyPattern]) -> ScriptCall:
        dialect = lua.REFERENCE if script.recursive else lua.FASTEST
        call = lua.interpreter(dialect).prepare(script, keys, self._exchange)
        return lambda subject_and_args: self.in_virtual_time()(call)(subject_and_args)

    def command(self, *command: str | int) -> Reply:
        return self.commands([command])[0]

    def commands(self, batch: Iterable[Command]) -> list[Reply]:
        with self.in_virtual_time():
            return [self._send(str(name), *args) for name, *args in batch]

    def close(self) -> None:
        """There is nothing outside the process to release."""

    def _find_command(self, name: str) -> lua.Binding:
        def call(*args: Any) -> Any:
            reply = self._send(name, *args)
            if type(reply) is list:
                return [False if item is None else item for item in reply]
            return False if reply is None else reply

        return call, "any"

    def _send(self, name: str, *args: Any) -> Reply:
        words = list(map(text, args))
        if name == "SET" and "PX" in words[2:]:  # fakeredis would keep the key at its deadline
            at = words.index("PX", 2) + 1
            words[at] = str(int(words[at]) - (int(words[at]) > 1))
        if name == "DEL":
            self.writes.changes += [(key, None) for key in words if self._is_hash(key)]
        try:
            self._link.send_command(name, *words)
            reply = self._link.read_response()
        except redis.ResponseError as error:
            raise RedisError(str(error)) from None
        if name == "SMEMBERS":
            return sorted(reply)
        if name == "HGETALL":
            return list(chain.from_iterable(sorted(zip(reply[::2], reply[1::2], strict=True))))
        self._note(name, words, reply)
        return reply

    def _is_hash(self, key: str) -> bool:
        return not key.endswith(":lock") and self._send("TYPE", key) == "hash"

    def _note(self, name: str, words: list[str], reply: Reply) -> None:
        if name == "RPOPLPUSH" and reply is not None:
            name, words = "LPUSH", [words[1], reply]
        if name not in ("LPUSH", "RPUSH", "ZADD", "XADD"):
            return
        key = words[0]
        self.on_insert(key)
        if key in self._watched and name == "XADD":
            values = words[words.index("*") + 2 :: 2]
            self.writes.entries.append((key, *values, None, None)[:4])
        elif key in self._watched:
            self.writes.changes += [(key, each) for each in words[2 if name == "ZADD" else 1 :]]
