"""The default engine: scripts run in this process, over a keyspace written in Python."""

from collections.abc import Iterable, Sequence

from flowsim.engine import lua
from flowsim.engine.base import Command, KeyPattern, Reply, Script, ScriptCall
from flowsim.engine.keyspace import Keyspace
from flowsim.engine.meter import Meter

COMMANDS = [name for name in vars(Keyspace) if name.isupper()]


class MemoryEngine:
    def __init__(self, dialect: str = lua.FASTEST) -> None:
        self._keyspace = Keyspace()
        self._dialect = dialect
        self._exchange = lua.Exchange(self._keyspace)
        self.writes = self._keyspace.writes

    def set_time(self, epoch_ms: int) -> None:
        for key in self._keyspace.set_time(epoch_ms):
            self._exchange.note_outside_change(key)

    def start_meter(self) -> Meter:
        """Call this before any script is prepared."""
        self._exchange.meter = Meter(self._keyspace)
        return self._exchange.meter

    def watch(self, keys: Iterable[str]) -> None:
        self._keyspace.watched.update(keys)

    def prepare(self, script: Script, keys: Sequence[KeyPattern]) -> ScriptCall:
        dialect = lua.REFERENCE if script.recursive else self._dialect
        return lua.interpreter(dialect).prepare(script, keys, self._exchange)

    def command(self, *command: str | int) -> Reply:
        self._exchange.note_outside_change(str(command[1]))
        reply = getattr(self._keyspace, str(command[0]))(*command[1:])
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
