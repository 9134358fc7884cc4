"""The script calls with which a worker takes, finishes and retries jobs."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from flowsim.client.backoff import GIVE_UP, backoff_delay
from flowsim.client.codec import Json, from_json, pack, pairs, to_json
from flowsim.client.connection import QueueLink
from flowsim.client.job import Job
from flowsim.client.refusals import PENDING_CHILDREN, script_refusal
from flowsim.record import EPOCH, BlockRow
from flowsim.store.base import Argument, Reply

_MOST_CACHED_OPTIONS = 4096
_MOST_STACKS = 100  # Node rewrites them all at each failure, which endless retries make slow


# The next job, how long the rate limit lasts, and the virtual time of the next delayed job.
Fetched = tuple[Job | None, int, int]


def is_named(error: BaseException, name: str) -> bool:
    """Workers know errors by name, so those of the official Python client work too."""
    return any(kind.__name__ == name for kind in type(error).__mro__)


@lru_cache(maxsize=256)
def _finishing_options(stored: str, state: str) -> tuple[int, Any]:
    """A job's attempts and its retention (hashable, or None if it sets none)."""
    opts = from_json(stored)
    keep = opts.get("removeOnComplete" if state == "completed" else "removeOnFail")
    if isinstance(keep, bool):
        keep = 0 if keep else -1
    if keep is not None:
        keep = tuple(keep.items()) if isinstance(keep, dict) else (("count", keep),)
    return opts.get("attempts", 0), keep


def note_pending_children(link: QueueLink, job_id: str) -> None:
    """Record why a completion was refused."""
    recorder = link.connection.recorder
    children = map(recorder.job_at, link.command("SMEMBERS", f"{job_id}:dependencies"))
    pending = sorted((child.index, child.state or "") for child in children if child)
    index = link.trace.jobs[job_id].index
    recorder.blocks.append(BlockRow(link.connection.time, index, pending))


class Processing:
    def __init__(self, link: QueueLink, worker: str, opts: Json, lock_duration: int) -> None:
        self._link = link
        self._connection = link.connection
        self._worker = worker
        self._opts = opts
        self._lock_duration = lock_duration
        self._packed: dict[tuple[Any, ...], bytes] = {}

    def fetch(self, token: str) -> Fetched:
        args = "", self._link.base, self._connection.timestamp, self._options(token)
        return self._fetched(self._link.call("moveToActive", "", args), token)

    def complete(self, job: Job, token: str, value: str, fetch_next: bool) -> Fetched:
        return self._finish(job, token, "completed", "returnvalue", value, fetch_next, "")

    def fail(
        self,
        job: Job,
        token: str,
        error: BaseException,
        message: str,
        stack: str,
        fetch_next: bool,
        draw: Callable[[], float],
    ) -> Fetched | None:
        """Fail or retry the job. An immediate retry fetches nothing and returns None."""
        delay = self._retry_delay(job, error, draw)
        limit = job.opts.get("stackTraceLimit", _MOST_STACKS)
        stacks = [*job.stacktrace, stack][-limit:] if limit else []
        fields = pack(["failedReason", message, "stacktrace", to_json(stacks)])
        if delay == GIVE_UP:
            return self._finish(job, token, "failed", "failedReason", message, fetch_next, fields)
        trace = self._link.trace.jobs[job.id]
        trace.reason = message
        base, now, fetched = self._link.base, self._connection.timestamp, None
        if delay:
            rest = fields, int(fetch_next), self._options(token)
            reply = job._run("moveToDelayed", base, now, job.id, token, delay, 0, *rest)
            fetched = self._fetched(reply, token)
        else:
            push = "RPUSH" if job.opts.get("lifo") else "LPUSH"
            job._run("retryJob", base, now, push, job.id, token, fields)
        trace.attempts_made += 1
        return fetched

    def extend_locks(self, ids: Sequence[str], tokens: Sequence[str], duration: int) -> list[str]:
        """Returns the ids whose locks were lost."""
        args = self._link.base, pack(list(tokens)), pack(list(ids)), duration
        return list(self._link.run("extendLocks", args))

    def recover_stalled(self) -> None:
        most, interval = self._opts["maxStalledCount"], self._opts["stalledInterval"]
        args = most, self._link.base, self._connection.timestamp, interval
        self._link.run("moveStalledJobsToWait", args)

    def _retry_delay(self, job: Job, error: BaseException, draw: Callable[[], float]) -> int:
        most_starts = self._opts.get("maxStartedAttempts")
        if (
            job.attemptsMade + 1 >= job.opts.get("attempts", 0)
            or is_named(error, "UnrecoverableError")
            or (most_starts and job.attemptsStarted >= most_starts)
        ):
            return GIVE_UP
        custom = self._opts.get("settings", {}).get("backoffStrategy")
        return backoff_delay(job, error, custom, draw)

    def _finish(
        self,
        job: Job,
        token: str,
        state: str,
        field: str,
        value: str,
        fetch_next: bool,
        fields: Argument,
    ) -> Fetched:
        attempts, keep = _finishing_options(job._fields.get("opts", "{}"), state)
        opts, base = self._options(token, state, attempts, keep), self._link.base
        now, fetch = self._connection.timestamp, "1" if fetch_next else "0"
        args = job.id, job.id, now, field, value, state, fetch, base, opts, fields
        reply = self._link.call("moveToFinished", state, args)
        if type(reply) is int and reply < 0:
            if reply == PENDING_CHILDREN:
                note_pending_children(self._link, job.id)
            raise script_refusal(reply, "moveToFinished", job.id)
        return self._fetched(reply, token)

    def _options(self, token: str, state: str = "", attempts: int = 0, keep: Any = None) -> bytes:
        """The options of any script that may fetch a job."""
        self._connection.recorder.fetcher = self._worker
        limiter = self._opts.get("limiter")
        window = limiter["duration"] if limiter else 0
        if limiter and self._connection.scripts.stand_in_for_node:
            # In Node's scripts a global rate limit's duration wins; in Python's the worker's does.
            window = int(self._link.command("HGET", "meta", "duration") or window)
        key = token, state, attempts, keep, window
        if packed := self._packed.get(key):
            return packed
        if len(self._packed) > _MOST_CACHED_OPTIONS + 2 * self._opts["concurrency"]:
            self._packed.clear()
        own = self._opts.get("removeOnComplete" if state == "completed" else "removeOnFail")
        packed = self._packed[key] = pack(
            {
                "token": token,
                "lockDuration": self._lock_duration,
                "attempts": attempts,
                "keepJobs": (own or {"count": -1}) if keep is None else dict(keep),
                "maxMetricsSize": "",
                **({"name": self._opts["name"]} if "name" in self._opts else {}),
                **({"limiter": {**limiter, "duration": window}} if limiter else {}),
            }
        )
        return packed

    def _fetched(self, reply: Reply, token: str) -> Fetched:
        if type(reply) is not list:
            return None, 0, 0
        fields, job_id, limited_for, next_delayed = reply
        if not fields:
            now = self._connection.time
            self._connection.recorder.hold(self._link.trace, "rate limit", now, now + limited_for)
            return None, limited_for, next_delayed and next_delayed - EPOCH
        job = Job(self._link, job_id, pairs(fields))
        job.token = token
        return job, 0, 0
