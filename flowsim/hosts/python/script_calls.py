"""Runs the official client's script calls on the engine, and records what they do."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from hashlib import sha1
from typing import Any

import ormsgpack
import redis

from flowsim.client.adding import note_drop
from flowsim.client.codec import POLICIES
from flowsim.client.connection import QueueLink
from flowsim.client.processing import note_pending_children
from flowsim.client.refusals import PENDING_CHILDREN
from flowsim.client.scripts import RECURSIVE, installed_folder
from flowsim.errors import InputError
from flowsim.hosts.world import World
from flowsim.store.base import RedisError, Reply, Script
from flowsim.timing.event_loop import current_owner

_ADDS = ("addStandardJob", "addDelayedJob", "addPrioritizedJob", "addParentJob")
# These leave a queue as it was, unless they move a job.
_HOUSEKEEPING = ("moveToActive", "moveStalledJobsToWait", "extendLocks")
_READ = re.compile(
    rb"GET|MGET|H(M?GET|GETALL|EXISTS|LEN|KEYS|VALS|SCAN)|L(LEN|RANGE|INDEX|POS)|P?TTL|EXISTS|TYPE"
    rb"|S(CARD|MEMBERS|ISMEMBER|SCAN)|Z(CARD|SCORE|COUNT|(REV)?RANGE.*)|X(LEN|READ|(REV)?RANGE)"
)
_MOST_ANSWERS_KEPT = 1000


@cache
def _scripts_by_digest() -> dict[bytes, Script]:
    scripts = {}
    for path in sorted(installed_folder().glob("*.lua")):
        name, source = path.stem.rpartition("-")[0], path.read_text("utf-8")
        digest = sha1(source.encode(), usedforsecurity=False).hexdigest()
        scripts[digest.encode()] = Script(name, source, name in RECURSIVE)
    return scripts


class ScriptCalls:
    def __init__(self, world: World, on_request: Callable[[bool], None]) -> None:
        self._world = world
        self._connection = world.connection
        self._recorder = world.connection.recorder
        self._on_request = on_request
        self._database: int | None = None
        # An application that polls asks the same again and again.
        self._answers: dict[tuple[bytes, ...], Reply] = {}
        self.only_read = False  # of the last command
        world.connection.after_script = lambda script: self._note_request(not _reads(script))

    def knows(self, words: Sequence[bytes]) -> bool:
        return words[0] == b"EVALSHA" and words[1] in _scripts_by_digest()

    def run(self, words: Sequence[bytes], database: int) -> Reply:
        """An error is returned, as a server would."""
        self._use(database)
        if (question := tuple(words)) in self._answers:
            self._note_request(False)
            return self._answers[question]
        if self._connection.pulse is not None:
            self._connection.pulse()
        script, split = _scripts_by_digest()[words[1]], 3 + int(words[2])
        keys, args = [key.decode() for key in words[3:split]], words[split:]
        recorder, link = self._recorder, self._queue_of(keys)
        owner, recorder.generation = current_owner()
        recorder.fetcher = None if owner is None else owner.name
        added, moves = recorder.added_jobs, len(recorder.transitions)
        job = next(filter(None, map(recorder.job_at, keys)), None)
        is_retry = script.name in ("retryJob", "moveToDelayed") and job and job.reason is not None
        try:
            reply = self._connection.engine.prepare(script, keys)(["", *args])
        except RedisError as error:
            reply = redis.ResponseError(str(error))
        recorder.absorb(self._connection.time, script.name)
        if job and is_retry and job.state != "active":
            job.attempts_made += 1
        if link is not None:
            self._record(link, script.name, args, reply, recorder.added_jobs > added)
            if job and script.name == "moveToFinished" and reply == PENDING_CHILDREN:
                note_pending_children(link, job.id)
        is_quiet = script.name in _HOUSEKEEPING and len(recorder.transitions) == moves
        self._note_request(not (is_quiet or _reads(script.name)))
        if _reads(script.name) and len(self._answers) < _MOST_ANSWERS_KEPT:
            self._answers[question] = reply
        return reply

    def note_command(self, words: Sequence[bytes]) -> None:
        """Follow a plain command of the application's."""
        name, recorder = words[0], self._recorder
        if _READ.fullmatch(name):
            self._note_request(False)
            return
        keys = [word.decode(errors="replace") for word in words[1:]]
        if name in (b"FLUSHDB", b"FLUSHALL"):
            keys = [job.key for job in recorder.jobs]
        if name in (b"DEL", b"UNLINK", b"FLUSHDB", b"FLUSHALL"):
            engine, jobs = self._connection.engine, filter(recorder.job_at, keys)
            engine.writes.changes += [(k, None) for k in jobs if not engine.command("EXISTS", k)]
            recorder.absorb(self._connection.time, name.decode())
        queues = [q for q in self._connection.queues.values() if any(q.base in k for k in keys)]
        for queue in queues:
            queue.limits_changed()
        self._note_request(bool(queues))
        self.only_read = False

    def _note_request(self, is_change: bool) -> None:
        self.only_read = not is_change
        if is_change:
            self._answers.clear()
        self._on_request(is_change)

    def _use(self, database: int) -> None:
        if self._database is None and not self._recorder.jobs:
            self._connection.engine.command("SELECT", database)
            self._database = database
        if database != (self._database or 0):
            self._world.loop.stop_run(
                InputError(
                    f"queues are in Redis databases {self._database or 0} and {database}, and"
                    " flowsim follows one. Put them in the same."
                )
            )

    def _queue_of(self, keys: Sequence[str]) -> QueueLink | None:
        for key in keys:
            if key.endswith((":meta", ":events")) and key.count(":") > 1:
                prefix, name, _ = key.rsplit(":", 2)
                return self._connection.link(name, prefix)
        return None

    def _record(
        self, link: QueueLink, script: str, args: Sequence[bytes], reply: Any, has_added: bool
    ) -> None:
        recorder, now = self._recorder, self._connection.time
        if script in _ADDS and not isinstance(reply, Exception):
            _, job_id, name, _, parent_key, *_ = ormsgpack.unpackb(args[0])
            parent, opts = recorder.job_at(parent_key or ""), ormsgpack.unpackb(args[2])
            if not has_added:
                note_drop(link, job_id, name, reply, parent)
            if parent is not None and isinstance(reply, str):
                policy = next((policy for policy, flag in POLICIES.items() if opts.get(flag)), None)
                link.trace.jobs[reply].attach_to(parent, policy)
        elif script == "pause":
            recorder.hold(link.trace, "paused", now, None if args[0] == b"paused" else now)
        elif script == "moveToActive" and isinstance(reply, list) and not reply[0]:
            recorder.hold(link.trace, "rate limit", now, now + reply[2])


def _reads(script: str) -> bool:
    return script.startswith(("get", "is"))
