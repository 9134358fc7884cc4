"""The default engine: scripts run in this process, over a keyspace written in Python."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Protocol

from flowsim.store.base import (
    Argument,
    Command,
    KeyPattern,
    RedisError,
    Reply,
    Script,
    ScriptCall,
)
from flowsim.store.blocking import may_be_in_a_script
from flowsim.store.catalog import refusal, spec_of
from flowsim.store.commands import COMMANDS
from flowsim.store.keyspace import Keyspace, UnsupportedError
from flowsim.store.lua import FASTEST, REFERENCE, Entry, ScriptRunner
from flowsim.store.meter import Meter
from flowsim.store.raw import to_raw, to_text

if TYPE_CHECKING:
    from flowsim.store.fallback import Fallback


_READS = frozenset(["EXISTS", "HEXISTS", "HGET", "HGETALL", "HMGET", "ZRANGE"])


class Observer(Protocol):
    """Sees every command and expiry."""

    def observe(self, words: Sequence[str], run: Callable[[], Reply]) -> Reply: ...

    def note_expiry(self, database: int, key: str) -> None: ...


class Commands:
    """Runs any command of the catalog on a keyspace. Words are raw, with the name in capitals."""

    def __init__(self, keyspace: Keyspace) -> None:
        self.keyspace = keyspace
        self.observer: Observer | None = None
        self.is_read_only = False  # during EVAL_RO
        # The server's own commands that scripts may call too, such as PUBLISH.
        self.of_the_server: dict[str, Callable[..., Reply]] = {}
        self._fallback: Fallback | None = None

    def run(
        self, words: Sequence[str], protocol: int = 2, reshape: Callable[..., Reply] | None = None
    ) -> Reply:
        """Runs a command. `reshape` gets the replies of flowsim's own commands, as in RESP2."""
        if self.observer is None:
            return self._run(words, protocol, reshape)
        return self.observer.observe(words, partial(self._run, words, protocol, reshape))

    def may_be_bypassed(self) -> bool:
        """Whether a script may call the functions in `commands/` directly."""
        return self.observer is None and not self.is_read_only

    def run_for_script(self, words: Sequence[str]) -> Reply:
        spec = spec_of(words)
        if self.is_read_only and (spec.event_class or spec.name.endswith("PUBLISH")):
            raise RedisError("ERR Write commands are not allowed from read-only scripts.")
        if not may_be_in_a_script(words):
            raise RedisError("ERR This Redis command is not allowed from script")
        if not spec.is_of_the_server:
            return self.run(words)
        if words[0] not in self.of_the_server:
            raise refusal(f"{spec.name.replace('|', ' ')} in a script")
        return self.of_the_server[words[0]](*words[1:])

    def _run(
        self, words: Sequence[str], protocol: int, reshape: Callable[..., Reply] | None
    ) -> Reply:
        if (command := COMMANDS.get(words[0])) is not None:
            try:
                reply = command(self.keyspace, *words[1:])
            except (UnsupportedError, TypeError):  # a TypeError is about the number of arguments
                pass
            else:
                return reply if reshape is None else reshape(words, reply)
        if self._fallback is None:
            from flowsim.store.fallback import Fallback  # importing fakeredis outlasts most runs

            self._fallback = Fallback(self.keyspace)
        return self._fallback.run(spec_of(words), words, protocol)


def _as_text(reply: Reply) -> Reply:
    if type(reply) is list:
        return [_as_text(item) for item in reply]
    return to_text(reply) if type(reply) is str else reply


def _call_with_text(runner: ScriptRunner, entry: Entry, given: Sequence[Argument]) -> Reply:
    args = [a.encode() if isinstance(a, str) and not a.isascii() else a for a in given]
    reply = runner.call(entry, args, True)
    if isinstance(reply, RedisError):
        raise reply
    return reply


class MemoryEngine:
    def __init__(self, dialect: str = FASTEST) -> None:
        self.keyspace = Keyspace()
        self.log = self.keyspace.log
        self.raw = Commands(self.keyspace)
        self._dialect = dialect
        self._meter: Meter | None = None
        self._runners: dict[str, ScriptRunner] = {}

    def start_meter(self) -> Meter:
        """Starts counting commands and memory. Call it before any script is prepared."""
        self._meter = Meter(self.keyspace)
        return self._meter

    def set_time(self, epoch_ms: int) -> None:
        for database, key in self.keyspace.set_time(epoch_ms):
            if self._meter is not None:
                self._meter.changed[key] = None
            if self.raw.observer is not None:
                self.raw.observer.note_expiry(database, key)

    def prepare(self, script: Script, keys: Sequence[KeyPattern]) -> ScriptCall:
        runner = self._runner(script)
        return partial(_call_with_text, runner, runner.lua.prepare(script, tuple(keys)))

    def evaluate(self, script: Script, words: list[str], is_read_only: bool) -> Reply:
        """Runs a script as EVAL does, given the key count, the keys and the arguments.

        Words and reply are raw strings. An error is returned, not raised.
        """
        runner = self._runner(script)
        has_flags = script.source.startswith("#!")
        self.raw.is_read_only = is_read_only or (
            has_flags and "no-writes" in script.source.partition("\n")[0]
        )
        try:
            return runner.call(runner.lua.load(script), words, False)
        finally:
            self.raw.is_read_only = False

    def compile(self, script: Script) -> None:
        self._runner(script).lua.load(script)

    def command(self, *command: str | int) -> Reply:
        words = [to_raw(word) if isinstance(word, str) else str(word) for word in command]
        if self._meter is not None and words[0] not in _READS:
            self._meter.changed[words[1]] = None
        return _as_text(self.raw.run(words))

    def commands(self, batch: Iterable[Command]) -> list[Reply]:
        return [self.command(*command) for command in batch]

    def close(self) -> None:
        """Does nothing, so the keys can still be read. They are freed with the engine."""

    def _runner(self, script: Script) -> ScriptRunner:
        dialect = REFERENCE if script.recursive else self._dialect
        if dialect not in self._runners:
            self._runners[dialect] = ScriptRunner(
                dialect,
                self.keyspace,
                self._meter,
                self.raw.run_for_script,
                self.raw.may_be_bypassed,
            )
        return self._runners[dialect]
