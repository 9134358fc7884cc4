"""The default engine: scripts run in this process, over a keyspace written in Python."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from operator import attrgetter
from types import MethodType
from typing import TYPE_CHECKING, Any

from flowsim.store import lua
from flowsim.store.base import (
    Argument,
    Command,
    KeyPattern,
    RedisError,
    Reply,
    Script,
    ScriptCall,
    to_raw,
    to_text,
)
from flowsim.store.commands import COMMANDS
from flowsim.store.keyspace import Keyspace, UnsupportedError
from flowsim.store.meter import Meter

if TYPE_CHECKING:
    from flowsim.store.fallback import Fallback

_FREQUENT_READS = frozenset(["EXISTS", "HEXISTS", "HGET", "HGETALL", "HMGET", "PTTL", "ZRANGE"])


class Commands:
    """Runs any command on a keyspace. Lua refers to this, so it refers to no client."""

    def __init__(self, keyspace: Keyspace) -> None:
        self.keyspace = keyspace
        self.meter: Meter | None = None
        self.publish: Callable[[str, str], int] = lambda channel, message: 0

    @cached_property
    def fallback(self) -> "Fallback":
        from flowsim.store.fallback import Fallback  # importing fakeredis outlasts most runs

        return Fallback(self.keyspace)

    def run(
        self, words: Sequence[str], protocol: int = 2, reshape: Callable[..., Reply] | None = None
    ) -> Reply:
        """`words` are raw, with the name in capitals. `reshape` sees replies that are RESP2's."""
        if words[0] == "PUBLISH" and len(words) == 3:
            return self.publish(words[1], words[2])
        if (spec := COMMANDS.get(words[0])) is not None:
            try:
                reply = spec.function(self.keyspace, *words[1:])
            except (UnsupportedError, TypeError):  # a TypeError is about the number of arguments
                pass
            else:
                return reply if reshape is None else reshape(words, reply)
        return self.fallback.run(words, protocol)

    def find(self, name: str) -> tuple[Callable[..., Any], str] | None:
        if (spec := COMMANDS.get(name)) is None:
            return None
        command = MethodType(spec.function, self.keyspace)
        if self.meter is None:
            return command, spec.reply
        return partial(self.meter.run, name, command), spec.reply


def _as_text(reply: Reply) -> Reply:
    if type(reply) is list:
        return [_as_text(item) for item in reply]
    return to_text(reply) if type(reply) is str else reply


class MemoryEngine:
    def __init__(self, dialect: str = lua.FASTEST) -> None:
        self.keyspace = Keyspace()
        self.log = self.keyspace.log
        self.raw = Commands(self.keyspace)
        self._dialect = dialect
        self._libraries: dict[str, lua.Library] = {}
        # The library whose read cache is still right, if any.
        self._last_library: lua.Library | None = None

    def start_meter(self) -> Meter:
        """Call this before any script is prepared."""
        self.raw.meter = Meter(self.keyspace)
        return self.raw.meter

    def set_time(self, epoch_ms: int) -> None:
        for key in self.keyspace.set_time(epoch_ms):
            self.note_outside_write(key)

    def prepare(self, script: Script, keys: Sequence[KeyPattern]) -> ScriptCall:
        library = self._library(script)
        enter, interpreter = library.prepare(script, keys), library.lua

        def call(id_and_args: Sequence[Argument]) -> Reply:
            if self._last_library is not library:
                self._last_library = library
                library.clear_cache()
            args = [a.encode() if type(a) is str and not a.isascii() else a for a in id_and_args]
            reply = interpreter.from_lua(enter(*args), True)
            if isinstance(reply, RedisError):
                raise reply
            return reply

        return call

    def evaluate(self, script: Script, keys: list[str], args: list[str]) -> Reply:
        """Run a script as a client sent it. All is raw, and an error is returned."""
        self._last_library = None  # its database may be another
        return self._library(script).run(script, keys, args)

    def compile(self, script: Script) -> None:
        self._library(script).lua.compile(script.name, script.source)

    def command(self, *command: str | int) -> Reply:
        words = [to_raw(word) if isinstance(word, str) else str(word) for word in command]
        if words[0] not in _FREQUENT_READS:
            self.note_outside_write(words[1])
        return _as_text(self.raw.run(words))

    def commands(self, batch: Iterable[Command]) -> list[Reply]:
        return [self.command(*command) for command in batch]

    def close(self) -> None:
        """There is nothing outside the process to release."""

    def note_outside_write(self, key: str) -> None:
        """Invalidates the read cache after a write from outside a script."""
        self._last_library = None
        if self.raw.meter is not None:
            self.raw.meter.changed[key] = None

    def _library(self, script: Script) -> lua.Library:
        dialect, raw = lua.REFERENCE if script.recursive else self._dialect, self.raw
        if dialect not in self._libraries:
            self._libraries[dialect] = lua.Library(dialect, raw.find, raw.run, raw.meter is None)
        return self._libraries[dialect]

    # The shared interpreter refers to the keyspace until its own collector next runs. This is no
    # method, since a Ctrl-C that arrives in a finalizer's Python code is lost.
    __del__ = property(attrgetter("keyspace.data.clear"))
