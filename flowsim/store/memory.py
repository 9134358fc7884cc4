"""The default engine: scripts run in this process, over a keyspace written in Python."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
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
from flowsim.store.blocking_reads import may_be_in_a_script
from flowsim.store.catalog import OOM, WRITES, is_denied, refusal, spec_of
from flowsim.store.commands import COMMANDS
from flowsim.store.journal import Journal
from flowsim.store.keyspace import Keyspace, UnsupportedError
from flowsim.store.lua import FASTEST, REFERENCE, Entry, ScriptRunner
from flowsim.store.maxmemory import Memory, Policy
from flowsim.store.meter import Meter
from flowsim.store.raw import to_raw, to_text

if TYPE_CHECKING:
    from flowsim.store.fallback import Fallback


class Observer(Protocol):
    """Sees every command, and each key that has "expired" or been "evicted"."""

    def observe(self, words: Sequence[str], run: Callable[[], Reply]) -> Reply: ...

    def note_deletion(self, database: int, key: str, event: str) -> None: ...


class Commands:
    """Runs any command of the catalog on a keyspace. Words are raw, with the name in capitals."""

    def __init__(self, keyspace: Keyspace) -> None:
        self.keyspace = keyspace
        self.observer: Observer | None = None
        self.memory: Memory | None = None  # while it has a limit
        self.is_read_only = False  # during EVAL_RO
        self.denial = ""  # OOM or READONLY, while the running script's writes may get that error
        # The server's own commands that scripts may call too, such as PUBLISH.
        self.of_the_server: dict[str, Callable[..., Reply]] = {}
        self._fallback: Fallback | None = None

    def run(
        self, words: list[str], protocol: int = 2, reshape: Callable[..., Reply] | None = None
    ) -> Reply:
        """Runs a command. `reshape` gets the replies of flowsim's own commands, as in RESP2."""
        if self.memory is not None:
            self.memory.note(words, words[0] in WRITES)
        if self.observer is None:
            return self._run(words, protocol, reshape)
        return self.observer.observe(words, partial(self._run, words, protocol, reshape))

    def may_be_bypassed(self) -> bool:
        """Whether a script may call the functions in `commands/` directly."""
        is_watched = self.observer is not None or self.memory is not None
        return not (is_watched or self.is_read_only or self.denial)

    def run_for_script(self, words: list[str]) -> Reply:
        spec = spec_of(words)
        if self.denial and spec.event_class:
            if is_denied(spec, self.denial):
                raise RedisError(self.denial)
            self.denial = ""  # Redis lets a script that has written run to its end
        if self.is_read_only and (spec.event_class or spec.name.endswith("PUBLISH")):
            raise RedisError("ERR Write commands are not allowed from read-only scripts.")
        if not may_be_in_a_script(words):
            raise RedisError("ERR This Redis command is not allowed from script")
        if not spec.is_of_the_server:
            return self.run(words)
        if words[0] not in self.of_the_server:
            raise refusal(f"{spec.name.replace('|', ' ')} in a script")
        return self.of_the_server[words[0]](*words[1:])

    def _run(self, words: list[str], protocol: int, reshape: Callable[..., Reply] | None) -> Reply:
        if (command := COMMANDS.get(words[0])) is not None:
            try:
                reply = command(self.keyspace, *words[1:])
            except (UnsupportedError, TypeError):  # a TypeError means a form with other arguments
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


def _call_with_text(
    journal: Journal, raw: Commands, runner: ScriptRunner, entry: Entry, given: Sequence[Argument]
) -> Reply:
    args = list(given)
    for index, arg in enumerate(args):
        if isinstance(arg, str) and not arg.isascii():
            args[index] = arg.encode()
    if journal.is_kept:
        journal.add(_call_again, (raw, raw.denial, runner, entry, args), args)
    reply = runner.call(entry, args, True)
    if isinstance(reply, RedisError):
        raise reply
    return reply


def _call_again(
    raw: Commands, denial: str, runner: ScriptRunner, entry: Entry, args: list[Argument]
) -> None:
    raw.denial = denial
    runner.call(entry, args, True)


def _evaluate(
    raw: Commands,
    denial: str,
    runner: ScriptRunner,
    random_state: int,
    script: Script,
    words: list[str],
    is_read_only: bool,
) -> Reply:
    runner.random_state, raw.denial, raw.is_read_only = random_state, denial, is_read_only
    try:
        return runner.call(runner.lua.load(script), words, False)
    finally:
        raw.denial, raw.is_read_only = "", False


def _run_again(raw: Commands, words: list[str]) -> None:
    with suppress(RedisError):  # it failed the first time too
        raw.run(words)


def _publish_nothing(*_words: str) -> int:
    return 0


class MemoryEngine:
    def __init__(self, dialect: str = FASTEST) -> None:
        self.keyspace = Keyspace()
        self.log = self.keyspace.log
        self.raw = Commands(self.keyspace)
        self.memory = Memory(self.keyspace)
        self.journal = Journal(self.keyspace)
        self._dialect = dialect
        self._meter: Meter | None = None
        self._runners: dict[str, ScriptRunner] = {}

    def start_meter(self) -> Meter:
        """Starts counting commands and memory. Call it before any script is prepared."""
        self._meter = Meter(self.keyspace)
        return self._meter

    def set_time(self, epoch_ms: int) -> None:
        for database, key in self.keyspace.set_time(epoch_ms):
            self._note_deletion(database, key, "expired")

    def limit_memory(self, limit: int, policy: Policy) -> None:
        """Sets `maxmemory` and its policy. Whoever does so must evict keys and deny writes."""
        self.memory.set_limit(limit, policy)
        self.raw.memory = self.memory if limit else None

    def evict(self, database: int, key: str) -> None:
        keyspace, selected = self.keyspace, self.keyspace.selected
        keyspace.select(database)
        if self.journal.is_kept:
            self.journal.add(keyspace.delete, (key,), (key,))
        keyspace.delete(key)
        keyspace.select(selected)
        self.memory.evicted_keys += 1
        self._note_deletion(database, key, "evicted")

    def lose_writes_after(self, epoch_ms: int | None) -> None:
        """Takes back the writes that came after this time, or all. It logs nothing."""
        raw, meter = self.raw, self._meter
        watchers = raw.observer, raw.memory, raw.of_the_server
        counts = (0, 0) if meter is None else (meter.commands, meter.scanned)
        raw.observer = raw.memory = None
        raw.of_the_server = raw.of_the_server | {
            "PUBLISH": _publish_nothing,
            "SPUBLISH": _publish_nothing,
        }
        self.journal.lose_after(epoch_ms)
        raw.observer, raw.memory, raw.of_the_server = watchers
        raw.denial = ""
        self.memory.recount()
        if meter is not None:
            meter.commands, meter.scanned = counts
            meter.note_all_keys()

    def prepare(self, script: Script, keys: Sequence[KeyPattern]) -> ScriptCall:
        runner = self._runner(script)
        entry = runner.lua.prepare(script, tuple(keys))
        return partial(_call_with_text, self.journal, self.raw, runner, entry)

    def evaluate(
        self, script: Script, words: list[str], is_read_only: bool, denial: str = ""
    ) -> Reply:
        """Runs a script as EVAL does, given the key count, the keys and the arguments.

        Words and reply are raw strings. An error is returned, not raised. `denial` is the error
        that the server has for writes, if any.
        """
        runner = self._runner(script)
        if script.source.startswith("#!"):  # Redis judges such a script by its flags, in advance
            flags = script.source.partition("\n")[0]
            is_read_only = is_read_only or "no-writes" in flags
            if denial and not is_read_only and not (denial == OOM and "allow-oom" in flags):
                return RedisError(denial)
            denial = ""
        args = self.raw, denial, runner, runner.random_state, script, words, is_read_only
        if self.journal.is_kept:
            self.journal.add(_evaluate, args, words)
        return _evaluate(*args)

    def run(
        self, words: list[str], protocol: int = 2, reshape: Callable[..., Reply] | None = None
    ) -> Reply:
        """Runs a raw command that is not part of a script, as `Commands.run` does."""
        if words[0] in WRITES:
            if self.journal.is_kept:
                self.journal.add(_run_again, (self.raw, words), words)
            if self._meter is not None:
                self._meter.note_write(words[0], words[1:])
        return self.raw.run(words, protocol, reshape)

    def compile(self, script: Script) -> None:
        self._runner(script).lua.load(script)

    def command(self, *command: str | int) -> Reply:
        words = [to_raw(word) if isinstance(word, str) else str(word) for word in command]
        return _as_text(self.run(words))

    def commands(self, batch: Iterable[Command]) -> list[Reply]:
        return [self.command(*command) for command in batch]

    def close(self) -> None:
        """Does nothing, so the keys can still be read. They are freed with the engine."""

    def _note_deletion(self, database: int, key: str, event: str) -> None:
        if self._meter is not None:
            self._meter.changed[key] = None
        if self.raw.memory is not None:
            self.raw.memory.note_deletion(database, key)
        if self.raw.observer is not None:
            self.raw.observer.note_deletion(database, key, event)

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
