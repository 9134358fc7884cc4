"""The default engine: scripts run in this process, over a keyspace written in Python."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, get_origin

from flowsim.engine import lua
from flowsim.engine.base import Command, KeyPattern, Reply, Script, ScriptCall
from flowsim.engine.keyspace import Keyspace

COMMANDS = [name for name in vars(Keyspace) if name.isupper()]
_LIST_COMMANDS = [
    name
    for name in COMMANDS
    if get_origin(getattr(Keyspace, name).__annotations__["return"]) is list
]


class MemoryEngine:
    def __init__(self, dialect: str = lua.FASTEST) -> None:
        self._keyspace = Keyspace()
        self._commands = {name: getattr(self._keyspace, name) for name in COMMANDS}
        self._dialect = dialect
        self._held: list[dict[str, str]] = []
        self._libraries: dict[tuple[str, bool], tuple[lua.Interpreter, Any]] = {}
        self.writes = self._keyspace.writes

    def set_time(self, epoch_ms: int) -> None:
        self._keyspace.set_time(epoch_ms)

    def watch(self, keys: Iterable[str]) -> None:
        self._keyspace.watched.update(keys)

    def prepare(self, script: Script, keys: Sequence[KeyPattern]) -> ScriptCall:
        dialect = lua.REFERENCE if script.recursive else self._dialect
        interpreter, library = self._library(dialect, script.forwards_hash)
        return interpreter.prepare(script, library, keys, self._held)

    def command(self, *command: str | int) -> Reply:
        reply = self._commands[str(command[0])](*command[1:])
        if type(reply) is list:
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
            if forwards_hash:
                commands["HGETALL"] = partial(_hold_hash, self._keyspace, self._held)
            interpreter = lua.interpreter(
                dialect
            )  # threads that ask at once may each get their own
            library = interpreter.library(commands, _LIST_COMMANDS)
            self._libraries[dialect, forwards_hash] = interpreter, library
        return self._libraries[dialect, forwards_hash]


def _hold_hash(keyspace: Keyspace, held: list[dict[str, str]], key: str) -> list[str]:
    """Keep a copy on this side, in place of sending each field to Lua and back."""
    held.append(dict(keyspace.find(key, dict) or ()))
    return []
