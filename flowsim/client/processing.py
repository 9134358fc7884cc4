"""The script calls with which a worker takes, finishes and retries jobs."""

import traceback
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, Generic

from flowsim.client.backoff import BUILT_IN, GIVE_UP, Strategy, backoff_delay, is_async
from flowsim.client.codec import Json, from_json, pack, pairs
from flowsim.client.connection import QueueLink
from flowsim.client.javascript import stringify, well_formed
from flowsim.client.job_fields import J
from flowsim.client.refusals import run_or_raise, script_refusal
from flowsim.client.schedulers import add_next, options_after, refuse_repeat_strategy
from flowsim.record.imposed import STARTED_TOO_OFTEN
from flowsim.store.base import Argument, Reply
from flowsim.support.errors import RateLimitError
from flowsim.timing.chance import draw_for_start

_MOVED_BY_PROCESSOR = ("DelayedError", "WaitingError", "WaitingChildrenError")
_MOST_CACHED_OPTIONS = 4096
_MOST_STACKS = 100  # Node rewrites them all at each failure, which endless retries make slow


# The next job, how long the rate limit lasts, and the virtual time of the next delayed job.
Fetched = tuple[J | None, int, int]


def is_named(error: BaseException, name: str) -> bool:
    """Whether an error has this class name. Node goes by name too, and so any library's works."""
    return any(kind.__name__ == name for kind in type(error).__mro__)


def is_rate_limit(error: BaseException) -> bool:
    """Whether this is BullMQ's RateLimitError. Node goes by the message, not the class name."""
    return str(error) == RateLimitError.default_message


def moved_by_processor(error: BaseException) -> str | None:
    return next((name for name in _MOVED_BY_PROCESSOR if is_named(error, name)), None)


def failed_reason(error: BaseException) -> str:
    return well_formed(str(error)) or type(error).__name__


def stack_of(error: BaseException) -> str:
    return well_formed("".join(traceback.format_exception(error)))


@lru_cache(maxsize=256)
def _stored_finishing_options(stored: str, state: str) -> tuple[int, Any]:
    return _finishing_options(from_json(stored), state)


def _finishing_options(opts: Json, state: str) -> tuple[int, Any]:
    """A job's attempts and its retention (hashable, or None if it sets none)."""
    keep = opts.get("removeOnComplete" if state == "completed" else "removeOnFail")
    if isinstance(keep, bool):
        keep = 0 if keep else -1
    if keep is not None:
        keep = tuple(keep.items()) if isinstance(keep, dict) else (("count", keep),)
    return opts.get("attempts", 0), keep


class Processing(Generic[J]):
    """One worker's script calls, made with that worker's options."""

    def __init__(
        self, link: QueueLink, job_class: type[J], worker: str, opts: Json, lock_duration: int
    ) -> None:
        # Called with a job that a processor's own call has fetched, and that nothing will run.
        self.on_unclaimed: Callable[[J], None] = lambda job: None
        # With ioredis's `maxRetriesPerRequest: null`, no call is rejected in an outage.
        retries = (opts.get("connection") or {}).get("maxRetriesPerRequest", 0)
        self.waits_out_outages = retries is None
        self._link = link
        self._job_class = job_class
        self._strategy: Strategy | None = opts.get("settings", {}).get("backoffStrategy")
        self._connection = link.connection
        self._worker = worker
        self._opts = opts
        self._lock_duration = lock_duration
        self._packed: dict[tuple[Any, ...], bytes] = {}

    def set_lock_duration(self, duration: int) -> None:
        self._lock_duration = duration
        self._packed.clear()

    def fetch(self, token: str) -> Fetched[J]:
        args = "", self._link.base, self._connection.timestamp, self._options(token)
        return self._fetched(self._link.call("moveToActive", "", args), token)

    def must_add_next(self, job: J) -> bool:
        """Whether a scheduler made this job, and is to make another after it."""
        if "rjk" not in job._fields:
            return False
        refuse_repeat_strategy(job.opts.get("repeat") or {}, self._opts.get("settings", {}))
        return options_after(job, self._connection.epoch + self._connection.time) is not None

    def add_next(self, job: J) -> None:
        add_next(self._link, job)

    def refusal_to_start(self, job: J) -> str | None:
        if deferred_failure := job._fields.get("defa"):
            return deferred_failure
        if (most := self._opts.get("maxStartedAttempts")) and job.attemptsStarted > most:
            return STARTED_TOO_OFTEN
        return None

    def complete(self, job: J, token: str, value: str, fetch_next: bool) -> Fetched[J]:
        return self._finish(job, token, "completed", "returnvalue", value, fetch_next, "")

    def async_strategy_for(self, job: J, error: BaseException) -> Callable[..., Any] | None:
        """The worker's backoff strategy, if it has to be awaited before this failure is sent."""
        strategy = self._strategy
        if not callable(strategy) or not is_async(strategy) or not self._may_retry(job, error):
            return None
        backoff = job.opts.get("backoff")
        return strategy if backoff and backoff["type"] not in BUILT_IN else None

    def fail(
        self,
        job: J,
        token: str,
        error: BaseException,
        stack: str,
        fetch_next: bool,
        strategy: Strategy | None = None,
    ) -> Fetched[J] | None:
        """Fail the job with its `failedReason`, or retry it. An immediate retry returns None.

        `strategy` takes the place of the worker's own.
        """
        delay = float(GIVE_UP)
        trace, message = self._link.trace.jobs[job.id], job.failedReason or ""
        if self._may_retry(job, error):
            jitter = partial(
                draw_for_start, self._connection.seed, trace.key, trace.starts, "backoff"
            )
            delay = backoff_delay(job, error, strategy or self._strategy, jitter)
        limit = job.opts.get("stackTraceLimit", _MOST_STACKS)
        job.stacktrace = [*job.stacktrace, stack][-limit:] if limit else []
        fields = pack(["failedReason", message, "stacktrace", stringify(job.stacktrace)])
        link, now, fetched = self._link, self._connection.timestamp, None
        if delay == GIVE_UP:
            fetched = self._finish(
                job, token, "failed", "failedReason", message, fetch_next, fields
            )
            job.finishedOn = job.epoch_ms
        else:
            if delay:
                rest = int(delay), 0, fields, int(fetch_next), self._options(token)
                args = link.base, now, job.id, token, *rest
                fetched = self._fetched(run_or_raise(link, "moveToDelayed", args, job.id), token)
                job.delay = int(delay)
            else:
                push = "RPUSH" if job.opts.get("lifo") else "LPUSH"
                run_or_raise(
                    link, "retryJob", (link.base, now, push, job.id, token, fields), job.id
                )
        job.attemptsMade += 1
        return fetched

    def extend_locks(self, ids: Sequence[str], tokens: Sequence[str], duration: int) -> list[str]:
        """Renews locks, and returns the ids of the jobs whose locks were lost."""
        args = self._link.base, pack(list(tokens)), pack(list(ids)), duration
        return list(self._link.run("extendLocks", args))

    def recover_stalled(self) -> None:
        most, interval = self._opts["maxStalledCount"], self._opts["stalledInterval"]
        args = most, self._link.base, self._connection.timestamp, interval
        self._link.run("moveStalledJobsToWait", args)

    def _may_retry(self, job: J, error: BaseException) -> bool:
        most_starts = self._opts.get("maxStartedAttempts")
        return not (
            job.attemptsMade + 1 >= job.opts.get("attempts", 0)
            or is_named(error, "UnrecoverableError")
            or (most_starts and job.attemptsStarted >= most_starts)
        )

    def _finish(
        self,
        job: J,
        token: str,
        state: str,
        field: str,
        value: str,
        fetch_next: bool,
        fields: Argument,
    ) -> Fetched[J]:
        if "opts" in job.__dict__:  # a processor may have edited them, which counts in Node
            attempts, keep = _finishing_options(job.opts, state)
        else:
            attempts, keep = _stored_finishing_options(job._fields.get("opts", "{}"), state)
        opts, base = self._options(token, state, attempts, keep), self._link.base
        now, fetch = self._connection.timestamp, "1" if fetch_next else "0"
        args = job.id, job.id, now, field, value, state, fetch, base, opts, fields
        reply = self._link.call("moveToFinished", state, args)
        if type(reply) is int and reply < 0:
            raise script_refusal(reply, "moveToFinished", job.id)
        return self._fetched(reply, token)

    def _options(self, token: str, state: str = "", attempts: int = 0, keep: Any = None) -> bytes:
        """The options of any script that may fetch a job."""
        self._connection.recorder.fetcher = self._worker
        limiter = self._opts.get("limiter")
        window = limiter["duration"] if limiter else 0
        may_have_global_limit = bool(self._connection.recorder.settings)
        if limiter and may_have_global_limit and self._connection.scripts.stand_in_for_node:
            # In Node's scripts a global rate limit's duration wins; in Python's the worker's does.
            window = int(self._link.command("HGET", "meta", "duration") or window)
        key = state, attempts, keep, window
        return (self._packed.get(key) or self._pack(*key)) + pack(token)

    def _pack(self, state: str, attempts: int, keep: Any, window: int) -> bytes:
        """Packs a script's options without the token's value, which each fetch appends."""
        if len(self._packed) > _MOST_CACHED_OPTIONS:
            self._packed.clear()
        own = self._opts.get("removeOnComplete" if state == "completed" else "removeOnFail")
        limiter = self._opts.get("limiter")
        whole = pack(
            {
                "lockDuration": self._lock_duration,
                "attempts": attempts,
                "keepJobs": (own or {"count": -1}) if keep is None else dict(keep),
                "maxMetricsSize": "",
                **({"name": self._opts["name"]} if "name" in self._opts else {}),
                **({"limiter": {**limiter, "duration": window}} if limiter else {}),
                "token": "",
            }
        )
        packed = self._packed[state, attempts, keep, window] = whole.removesuffix(pack(""))
        return packed

    def _fetched(self, reply: Reply, token: str) -> Fetched[J]:
        if type(reply) is not list:
            return None, 0, 0
        fields, job_id, limited_for, next_delayed = reply
        if not fields:
            self._connection.notes.rate_limit(self._link.trace, limited_for)
            return None, limited_for, next_delayed and next_delayed - self._connection.epoch
        job = self._job_class(self._link, job_id, pairs(fields))
        job.token, job._processing = token, self
        return job, 0, 0
