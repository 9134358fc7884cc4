"""One simulation's link to its engine, and each queue's view of that link."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache, partial
from typing import Any, Final, TypeVar

from flowsim.client.ids import IdSource
from flowsim.client.javascript import well_formed
from flowsim.client.scripts import Scripts
from flowsim.record.notes import Notes
from flowsim.record.recorder import Recorder
from flowsim.store.base import Argument, Engine, KeyPattern, RedisError, Reply, ScriptCall
from flowsim.support.errors import BullMQError, InputError
from flowsim.support.patches import unpatched

T = TypeVar("T")

DEFAULT_PREFIX = "bull"

_SCRIPTS_PER_PULSE: Final = 1024


class Connection:
    """What all of a simulation's handles share: the engine, scripts, time and record."""

    def __init__(self, engine: Engine, scripts: Scripts, seed: int, epoch: int) -> None:
        self.seed = seed
        self.engine = engine
        self.scripts = scripts
        self.recorder = Recorder(engine, epoch)
        self.notes = Notes(self.recorder, lambda: self.time)
        self.queues: dict[tuple[str, str], QueueLink] = {}
        self.ids = IdSource()
        self.scripts_run = 0
        self.pulse: Callable[[], None] | None = None  # called now and then, to show progress
        self.after_script: Callable[[str], None] | None = None
        # `scripts_run` at the start of the current MULTI (one flow's adds), or None outside one.
        self.transaction_after: int | None = None
        self.round_trip: Callable[[], Awaitable[object]] = lambda: asyncio.sleep(0)
        # A processor's call of a method that flowsim lacks, kept in case it catches the error.
        self.unmodelled_call: InputError | None = None
        # Set while Redis may refuse writes (see `hosts/denials.py`). Each call then goes through
        # it, with the call's name and its job's id.
        self.gate: Callable[[QueueLink, str, str, Callable[[], Reply]], Reply] | None = None
        self.time = 0
        self.epoch_ms = 0
        self.timestamp = ""
        self.set_time(0)

    @property
    def epoch(self) -> int:
        """The Unix time, in milliseconds, at which `time` is 0."""
        return self.recorder.epoch

    def set_time(self, time: int) -> None:
        self.time = time
        self._stamp(time)
        self.engine.set_time(self.epoch_ms)

    def count_script(self) -> None:
        self.scripts_run += 1
        if not self.scripts_run % _SCRIPTS_PER_PULSE:
            # Entering uncompiled code here also gives Python the chance to notice Ctrl-C.
            with unpatched():
                if self.pulse is not None:
                    self.pulse()

    def as_sent_at(self, time: int, calls: Callable[[], T]) -> T:
        """Makes calls with the timestamp of when they were sent, before latency delayed them."""
        if time == self.time:
            return calls()
        self._stamp(time)
        try:
            return calls()
        finally:
            self._stamp(self.time)

    @property
    def began_a_call(self) -> bool:
        """Whether the last script stood alone, or was the first of a transaction."""
        return self.transaction_after in (None, self.scripts_run - 1)

    def call_name(self, script: str) -> str:
        return script if self.transaction_after is None else "add (one transaction)"

    def _stamp(self, time: int) -> None:
        self.epoch_ms = self.epoch + time
        self.timestamp = str(self.epoch_ms)

    def link(self, name: str, prefix: str = DEFAULT_PREFIX) -> "QueueLink":
        prefix, name = well_formed(prefix), well_formed(name)
        if (prefix, name) not in self.queues:
            self.queues[prefix, name] = QueueLink(self, prefix, name)
        return self.queues[prefix, name]


class QueueLink:
    """Calls scripts and commands with one queue's keys."""

    def __init__(self, connection: Connection, prefix: str, name: str) -> None:
        self.connection = connection
        self.prefix = prefix
        self.name = name
        self.qualified_name = f"{prefix}:{name}"
        self.base = f"{prefix}:{name}:"
        self.trace = connection.recorder.queue(prefix, name)
        self.uses_deduplication = False
        self.on_lock_extended: Callable[[str, int], None] | None = None
        self._calls: dict[tuple[str, str], ScriptCall] = {}

    def run(
        self, script: str, args: Sequence[Argument | int], job: str = "", state: str = ""
    ) -> Reply:
        """Run a script. `job` and `state` fill in the keys that `scripts.KEYS` leaves open."""
        return self.call(script, state, [job, *[str(a) if type(a) is int else a for a in args]])

    def call(self, script: str, state: str, job_and_args: Sequence[Any]) -> Reply:
        """A faster `run`, for a job id and arguments that are already strings or bytes."""
        call = self._calls.get((script, state)) or self._prepare(script, state)
        connection = self.connection
        connection.count_script()
        try:
            if connection.gate is None:
                reply = call(job_and_args)
            else:
                reply = connection.gate(self, script, job_and_args[0], partial(call, job_and_args))
        except RedisError as error:
            raise BullMQError(f"{error} ({script})") from None
        finally:
            # A script that fails keeps the writes that it has made.
            connection.recorder.absorb(connection.time, script)
            if connection.after_script is not None:
                connection.after_script(script)
        if type(reply) is int and reply < 0 and (job := self.trace.jobs.get(job_and_args[0])):
            connection.notes.refusal(job, script, reply)
        return reply

    def command(self, name: str, key: str, *args: str | int) -> Reply:
        """Sends a command. `key` is what follows `prefix:queue:`."""
        engine, gate = self.connection.engine, self.connection.gate
        if gate is None:
            return engine.command(name, self.base + key, *args)
        return gate(self, name, "", partial(engine.command, name, self.base + key, *args))

    def change_limits(self, name: str, key: str, *args: str | int) -> Reply:
        """Sends a command that changes a limit. It sets no marker, so workers notice by polling."""
        self.trace.limits_changed(self.connection.time)
        reply = self.command(name, key, *args)
        self.connection.recorder.absorb(self.connection.time, name)
        return reply

    def _prepare(self, script: str, state: str) -> ScriptCall:
        source, words = self.connection.scripts.by_name[script]
        call = self.connection.engine.prepare(source, _keys(self.base, words, state))
        self._calls[script, state] = call
        return call


@lru_cache(maxsize=1024)
def _keys(base: str, words: str, state: str) -> list[KeyPattern]:
    parts = (word.partition("{job}") for word in words.replace("{state}", state).split())
    return [
        (base + before, after) if job else base + before.removeprefix("{base}")
        for before, job, after in parts
    ]
