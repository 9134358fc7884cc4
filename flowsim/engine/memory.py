"""The default engine: scripts run in this process, over a keyspace written in Python."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, get_origin

from flowsim.engine import lua
from flowsim.engine.base import Command, KeyPattern, Reply, Script, ScriptCall
from flowsim.engine.keyspace import Keyspace

COMMANDS = [name for name in vars(Keyspace) if name.isupper()]
# A tuple is a list that is known to be short.
_REPLY_TYPES = {
    name: get_origin(getattr(Keyspace, name).__annotations__["return"]) for name in COMMANDS
}


class MemoryEngine:
    def __init__(self, dialect: str = lua.FASTEST) -> None:
        self._keyspace = Keyspace()
        self._commands = {name: getattr(self._keyspace, name) for name in COMMANDS}
        self._dialect = dialect
        self._exchange = lua.Exchange()
        self._libraries: dict[tuple[str, bool], tuple[lua.Interpreter, Any]] = {}
        self.writes = self._keyspace.writes

    def set_time(self, epoch_ms: int) -> None:
        keys = len(self._keyspace.data)
        self._keyspace.set_time(epoch_ms)
        if len(self._keyspace.data) != keys:
            self._exchange.last_library = None

    def watch(self, keys: Iterable[str]) -> None:
        self._keyspace.watched.update(keys)

    def prepare(self, script: Script, keys: Sequence[KeyPattern]) -> ScriptCall:
        dialect = lua.REFERENCE if script.recursive else self._dialect
        interpreter, library = self._library(dialect, script.forwards_hash)
        return interpreter.prepare(script, library, keys, self._exchange)

    def command(self, *command: str | int) -> Reply:
        self._exchange.last_library = None
        reply = self._commands[str(command[0])](*command[1:])
        if type(reply) is list or type(reply) is tuple:
            return [None if item is False else item for item in reply]
        return None if reply is False else reply

    def commands(self, batch: Iterable[Command]) -> list[Reply]:
        return [self.command(*command) for command in batch]

    def close(self) -> None:
        """There is nothing outside the process to release."""

    def __del__(self) -> None:
        # The shared interpreter refers to the keyspace until its own collector next runs.
        self._keyspace.data.clear()

    def _library(self, dialect: str, forwards_hash: bool) -> tuple[lua.Interpreter, Any]:
        if (dialect, forwards_hash) not in self._libraries:
            # New method objects each time: lupa may mix up an object that it is given twice.
            commands = {name: getattr(self._keyspace, name) for name in COMMANDS}
            replies = _REPLY_TYPES
            if forwards_hash:
                commands["HGETALL"] = _holding_hash(self._keyspace, self._exchange)
                replies = {**replies, "HGETALL": tuple}
            # Threads that ask at once may each get their own.
            interpreter = lua.interpreter(dialect)
            library = interpreter.library(commands, replies)
            self._libraries[dialect, forwards_hash] = interpreter, library
        return self._libraries[dialect, forwards_hash]


def _holding_hash(keyspace: Keyspace, exchange: lua.Exchange) -> Callable[[str], tuple[()]]:
    """An HGETALL that keeps a copy on this side, in place of sending each field to Lua and back."""

    def hold(key: str) -> tuple[()]:
        exchange.held_hash = (keyspace.find(key, dict) or {}).copy()
        return ()

    return hold
