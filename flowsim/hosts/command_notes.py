"""Puts into the record what the commands of real clients have done."""

from contextlib import suppress

import ormsgpack

from flowsim.client.connection import Connection
from flowsim.hosts.idling import Idling
from flowsim.hosts.upserts import check_upsert
from flowsim.hosts.waits import kind_of_command
from flowsim.record.traces import QueueTrace
from flowsim.store.base import USER_SCRIPT, RedisError, Reply, Script
from flowsim.store.raw import to_text
from flowsim.store.server import Server
from flowsim.store.session import Session
from flowsim.support.errors import InputError
from flowsim.timing.clock import Clock

_FETCHING = frozenset(["moveToActive", "moveToFinished", "moveToDelayed"])
_CHANGE_A_LIMIT = frozenset(["DEL", "PEXPIRE", "SET", "UNLINK"])
_LONGEST_PACKED_ARGUMENTS = 10_000


class CommandNotes:
    def __init__(
        self, server: Server, clock: Clock, connection: Connection, idling: Idling
    ) -> None:
        # When each host last asked for a job, by its name and the first key of the script.
        self.last_fetches: dict[tuple[str, str], int] = {}
        self._server = server
        self._clock = clock
        self._connection = connection
        self._recorder = connection.recorder
        self._notes = connection.notes
        self._idling = idling
        self._database: int | None = None

    def ran(
        self,
        session: Session,
        sender: tuple[str, int],
        script: Script | None,
        words: list[str],
        reply: Reply,
    ) -> None:
        """Hand the writes of a command that has just run to the recorder.

        `sender` is the host that gets any job that is fetched, and the generation of any added.
        """
        recorder, now = self._recorder, self._clock.now
        is_bullmqs = script is not None and script.name != USER_SCRIPT
        if is_bullmqs:
            self._use_database(session.database)
            self._connection.count_script()
        elif session.database != self._server.home_database and words[0] != "FLUSHALL":
            recorder.engine.log.clear()
            return
        outer = recorder.generation
        recorder.fetcher, recorder.generation = sender
        name = words[0] if script is None else script.name
        if is_bullmqs or kind_of_command(name) == "read":
            recorder.absorb(now, name)
        else:
            recorder.absorb_foreign(now, name, words[1:])
        recorder.generation = outer
        if is_bullmqs:
            self._note_reply(session, sender[0], name, words, reply)
        elif words[0] in _CHANGE_A_LIMIT and words[1].endswith((":limiter", ":lock")):
            queue = recorder.queue_of(to_text(words[1]))
            if queue is not None:
                queue.limits_changed(now)
                # This is `rateLimit`. Older workers then sleep, so no fetch's reply would show it.
                if words[0] == "SET" and words[1].endswith(":limiter"):
                    left = recorder.engine.command("PTTL", to_text(words[1]))
                    self._notes.rate_limit(queue, max(left, 0))

    def denied(
        self, host: str, error: str, script: Script | None, words: list[str]
    ) -> QueueTrace | None:
        """Record a command that a full or read-only server has denied, and return its queue."""
        name = words[0] if script is None else script.name
        has_keys = script is not None and words[2].isdecimal()
        keys = [to_text(key) for key in (words[3 : 3 + int(words[2])] if has_keys else words[1:2])]
        queue = self._recorder.queue_of(keys[0]) if keys else None
        jobs = (None if name.startswith("add") else self._recorder.job_at(key) for key in keys)
        self._notes.denial(error, host, name, queue, next(filter(None, jobs), None))
        return queue

    def _use_database(self, database: int) -> None:
        """Note the database in which a client keeps its queues. All must use the same one."""
        if self._database is None and not self._recorder.jobs:
            self._database = self._server.home_database = database
        if database != (self._database or 0):
            raise InputError(
                f"queues are in Redis databases {self._database or 0} and {database}, and"
                " flowsim follows one. Put them in the same."
            )

    def _note_reply(
        self, session: Session, host: str, name: str, words: list[str], reply: Reply
    ) -> None:
        """Record what only a script's reply shows: a fetch, a rate limit or a refusal."""
        recorder, notes = self._recorder, self._notes
        is_refusal = type(reply) is int and reply < 0
        if name == "addJobScheduler" and not is_refusal and not isinstance(reply, RedisError):
            check_upsert(recorder, notes, self._clock.now, words)
        has_fetched = name in _FETCHING and type(reply) is list
        if has_fetched or name == "moveToActive":
            self.last_fetches[host, words[3]] = self._clock.now
        found_none = has_fetched and len(reply) > 2 and not reply[0]
        if not (is_refusal or found_none or name.startswith("extendLock")):
            return
        keys = [to_text(key) for key in words[3 : 3 + int(words[2])]]
        queue = recorder.queue_of(keys[0])
        if queue is None and name.startswith("add"):  # it would have been the queue's first job
            prefix, _, queue_name = keys[0].rpartition(":")[0].rpartition(":")
            queue = recorder.queue(prefix, queue_name)
        if queue is None:
            return
        if found_none:
            notes.rate_limit(queue, int(reply[2]))
        elif not is_refusal:
            self._idling.resume(queue)
        elif name.startswith("add"):
            # On a replica, the only reason for a refusal is that the parent's add was denied.
            if session.replica_scripts is None:
                notes.refused_add(queue, *_job_and_parent(queue, words), reply)
        elif job := next(filter(None, map(recorder.job_at, keys)), None):
            notes.refusal(job, name, reply)


def _job_and_parent(queue: QueueTrace, words: list[str]) -> tuple[str, str | None]:
    """The id or name of a refused job, and its parent's key.

    They are known by their values, since their places among the arguments differ by version.
    """
    for word in words:
        with suppress(ValueError):
            values = ormsgpack.unpackb(word[:_LONGEST_PACKED_ARGUMENTS].encode("latin-1"))
            if isinstance(values, list) and queue.base in values:
                texts = [v for v in values if isinstance(v, str) and v not in ("", queue.base)]
                parent_key = next((t for t in texts if f"{t}:dependencies" in texts), None)
                return next(iter(texts), ""), parent_key
    return "", None
