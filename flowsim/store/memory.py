"""The default engine: scripts run in this process, over a keyspace written in Python."""

from collections.abc import Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, get_origin

from flowsim.store import lua
from flowsim.store.base import Command, KeyPattern, RedisError, Reply, Script, ScriptCall
from flowsim.store.keyspace import Keyspace
from flowsim.store.meter import Meter

COMMANDS = [name for name in vars(Keyspace) if name.isupper()]
_FREQUENT_READS = frozenset(["HGET", "HGETALL", "HEXISTS", "ZRANGE"])
_LISTS: dict[Any, str] = {list: "list", tuple: "short list"}
_KINDS: dict[str, Any] = {
    name: _LISTS.get(get_origin(getattr(Keyspace, name).__annotations__["return"]), "value")
    for name in COMMANDS
} | {"XADD": "entry", "HOLD": "value"}


def _find_command(keyspace: Keyspace, meter: Meter | None, name: str) -> lua.Binding:
    if name not in _KINDS:
        raise RedisError(f"ERR unknown command '{name}'")
    command = keyspace.hold_hash if name == "HOLD" else getattr(keyspace, name)
    if meter is None:
        return command, _KINDS[name]

    def metered(*args: Any) -> Any:
        meter.hear(name, args)
        return command(*args)

    return metered, _KINDS[name]


class MemoryEngine:
    def __init__(self, dialect: str = lua.FASTEST) -> None:
        self._keyspace = Keyspace()
        self._dialect = dialect
        self._meter: Meter | None = None
        self._exchange = lua.Exchange(partial(_find_command, self._keyspace, None))
        self._exchange.spares_repeats = True
        self._exchange.held_hashes = self._keyspace.held_hashes
        self.writes = self._keyspace.writes

    def start_meter(self) -> Meter:
        """Call this before any script is prepared."""
        self._meter = Meter(self._keyspace)
        self._exchange.find_command = partial(_find_command, self._keyspace, self._meter)
        self._exchange.spares_repeats = False
        return self._meter

    def set_time(self, epoch_ms: int) -> None:
        for key in self._keyspace.set_time(epoch_ms):
            self._note_change(key)

    def watch(self, keys: Iterable[str]) -> None:
        self._keyspace.watched.update(keys)

    def prepare(self, script: Script, keys: Sequence[KeyPattern]) -> ScriptCall:
        dialect = lua.REFERENCE if script.recursive else self._dialect
        return lua.interpreter(dialect).prepare(script, keys, self._exchange)

    def command(self, *command: str | int) -> Reply:
        if command[0] not in _FREQUENT_READS:
            self._note_change(str(command[1]))
        reply = getattr(self._keyspace, str(command[0]))(*command[1:])
        if type(reply) is list or type(reply) is tuple:
            return [None if item is False else item for item in reply]
        return None if reply is False else reply

    def commands(self, batch: Iterable[Command]) -> list[Reply]:
        return [self.command(*command) for command in batch]

    def close(self) -> None:
        """There is nothing outside the process to release."""

    def _note_change(self, key: str) -> None:
        """For one that no script made."""
        self._exchange.last_library = None
        if self._meter is not None:
            self._meter.changed[key] = None

    # The shared interpreter refers to the keyspace until its own collector next runs. This is no
    # method, since a Ctrl-C that arrives in a finalizer's Python code is lost.
    __del__ = property(attrgetter("_keyspace.data.clear"))
