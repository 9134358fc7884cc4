"""The default engine: scripts run in this process, over a keyspace written in Python."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import get_origin

from flowsim.engine import lua
from flowsim.engine.base import Argument, Command, Reply, Script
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
        self._run = self._connect(dialect)
        self.writes = self._keyspace.writes

    def set_time(self, epoch_ms: int) -> None:
        self._keyspace.set_time(epoch_ms)

    def watch(self, keys: Iterable[str]) -> None:
        self._keyspace.watched.update(keys)

    def run(self, script: Script, keys: Sequence[str], args: Sequence[Argument]) -> Reply:
        return (self._run_deep if script.recursive else self._run)(script, keys, args)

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

    @cached_property
    def _run_deep(self) -> lua.Runner:
        return self._connect(lua.REFERENCE)

    def _connect(self, dialect: str) -> lua.Runner:
        lists = {name: self._commands[name] for name in _LIST_COMMANDS}
        return lua.interpreter(dialect).connect(self._commands, lists)
