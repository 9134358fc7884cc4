"""BullMQ's Job."""

from functools import cached_property
from math import floor
from typing import Annotated, Any, Literal

from pydantic import Field
from typing_extensions import TypedDict

from flowsim.client.backoff import Strategy
from flowsim.client.codec import Json
from flowsim.client.dependencies import Dependencies, DependenciesCountOptions, DependenciesOptions
from flowsim.client.flow_producer import FlowProducer
from flowsim.client.javascript import stringify, well_formed
from flowsim.client.job_fields import ATTRIBUTES, JobFields
from flowsim.client.missing import EVENTS, NotModelled
from flowsim.client.options import Count, ParentOptions
from flowsim.client.processing import Fetched, Processing, failed_reason, stack_of
from flowsim.client.queue import Queue, RemoveOptions
from flowsim.client.refusals import run_or_raise, script_refusal
from flowsim.store.base import Argument, Reply
from flowsim.support.errors import BullMQError, InputError
from flowsim.support.markup import clipped, html_block, html_table
from flowsim.support.times import YEAR, Time, milliseconds
from flowsim.support.validation import BadValue, brief, checked, closed

NO_TOKEN = "0"

Timestamp = Annotated[float, Field(allow_inf_nan=False)]

_AS_JSON_TEXT = ("data", "stacktrace", "returnvalue")
_AS_JSON = (
    *("id", "name", "opts", "parent", "parentKey", "progress", "attemptsMade", "attemptsStarted"),
    *("stalledCounter", "finishedOn", "processedOn", "timestamp", "deduplicationId"),
)


@closed
class RetryOptions(TypedDict, total=False):
    resetAttemptsMade: bool
    resetAttemptsStarted: bool


@closed
class PriorityOptions(TypedDict, total=False):
    priority: Count
    lifo: bool


@closed
class WaitingChildrenOptions(TypedDict, total=False):
    child: ParentOptions


class Job(JobFields):
    """A job as it was when it was read. Its methods ask Redis afresh, as in BullMQ."""

    def __repr__(self) -> str:
        job_id, name, queue = (clipped(text, 60) for text in (self.id, self.name, self.queueName))
        return f"<Job '{job_id}' named '{name}' in '{queue}'>"

    def _repr_html_(self) -> str:
        fields = {"state now": self.getState(), **self.toJSON()}
        return html_block(html_table((), [pair for pair in fields.items() if pair[1] != []]))

    @cached_property
    def queue(self) -> "Queue[Job]":
        return Queue(self._link, Job)

    @cached_property
    def flow_producer(self) -> "FlowProducer[Job]":
        """For a processor that adds jobs to any queue."""
        return FlowProducer(self._connection, self.prefix, Job)

    def toJSON(self) -> Json:
        names = ["id", "queueQualifiedName", *ATTRIBUTES]
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def asJSON(self) -> Json:
        """As `toJSON`, but with the data and the outcome as JSON text."""
        plain = {name: getattr(self, name) for name in _AS_JSON}
        texts = {name: stringify(getattr(self, name)) for name in _AS_JSON_TEXT}
        if self.failedReason is not None:
            texts["failedReason"] = stringify(self.failedReason)
        return {name: value for name, value in plain.items() if value is not None} | texts

    @checked
    def toKey(self, type: str) -> str:
        return self._link.base + type

    # State

    def getState(self) -> str:
        """One of BullMQ's states, or `unknown` once the job is gone."""
        return str(self._link.run("getStateV2", [self.id]))

    def isCompleted(self) -> bool:
        return self._is_in("ZSCORE", "completed")

    def isFailed(self) -> bool:
        return self._is_in("ZSCORE", "failed")

    def isDelayed(self) -> bool:
        return self._is_in("ZSCORE", "delayed")

    def isActive(self) -> bool:
        return self._is_in("LPOS", "active")

    def isWaiting(self) -> bool:
        return self._is_in("LPOS", "wait")

    def isWaitingChildren(self) -> bool:
        return self._is_in("ZSCORE", "waiting-children")

    def _is_in(self, lookup: str, key: str) -> bool:
        return self._link.command(lookup, key, self.id) is not None

    # Children

    def getChildrenValues(self) -> Json:
        """The completed children's return values, by full job key."""
        return Dependencies(self._link, self.id).values()

    def getIgnoredChildrenFailures(self) -> dict[str, str]:
        return Dependencies(self._link, self.id).failures()

    def getFailedChildrenValues(self) -> dict[str, str]:
        return self.getIgnoredChildrenFailures()

    @checked
    def getDependencies(self, opts: DependenciesOptions | None = None) -> Json:
        return Dependencies(self._link, self.id).read(opts or {})

    @checked
    def getDependenciesCount(self, opts: DependenciesCountOptions | None = None) -> dict[str, int]:
        return Dependencies(self._link, self.id).counts(opts or {})

    def removeUnprocessedChildren(self) -> None:
        self._run("removeUnprocessedChildren", self._link.base, self.id)

    def removeChildDependency(self) -> bool:
        """Detach this job from its parent."""
        key = self._link.base + self.id
        code = self._link.run("removeChildDependency", [key, self.parentKey or ""])
        if code < 0:
            parent = self.parentKey or "undefined"
            raise script_refusal(code, "removeChildDependency", self.id, parent=parent)
        if code == 0:
            self.parent = self.parentKey = None
        return bool(code == 0)

    # From a processor

    @checked
    def moveToWaitingChildren(self, token: str, opts: WaitingChildrenOptions | None = None) -> bool:
        """Park the job if it has pending children. If so, raise WaitingChildrenError next."""
        child = (opts or {}).get("child")
        child_key = f"{child['queue']}:{child['id']}" if child else ""
        args = token, child_key, self.epoch_ms, self.id, self._link.base
        return bool(self._run("moveToWaitingChildren", *args) == 0)

    @checked
    def moveToDelayed(self, timestamp: Timestamp, token: str = NO_TOKEN) -> None:
        """Delay the job until `timestamp`, counted like `epoch_ms`. Raise DelayedError next."""
        delay = max(floor(timestamp) - self.epoch_ms, 0)
        if delay > 10 * YEAR:
            problem = f"{timestamp} is over ten years ahead. Add to job.epoch_ms, not to real time."
            raise BadValue(("moveToDelayed", "timestamp"), problem)
        args = self._link.base, self.epoch_ms, self.id, token, delay, 1, "", 0, ""
        self._run("moveToDelayed", *args)
        self.delay = delay

    @checked
    def moveToWait(self, token: str = NO_TOKEN) -> int:
        """Put the job back, and return the rate limit's time left. Raise WaitingError next."""
        key = self._link.base + self.id
        return int(self._run("moveJobFromActiveToWait", self.id, token, key))

    @checked
    def moveToCompleted(self, returnValue: Any, token: str, fetchNext: bool = True) -> list[Any]:
        """Complete the job. As in Node, a next job that this fetches is left to stall."""
        calls = self._finisher(fetchNext)
        self.returnvalue = returnValue
        fetched = calls.complete(self, token, stringify(returnValue), fetchNext)
        self.finishedOn = self.epoch_ms
        self.attemptsMade += 1
        return self._unclaimed(calls, fetched)

    @checked
    def moveToFailed(self, err: Any, token: str, fetchNext: bool = False) -> list[Any]:
        """Fail this attempt, and retry the job if it has attempts left."""
        return self._move_to_failed(err, token, fetchNext, None)

    def _move_to_failed(
        self, error: object, token: str, fetch_next: bool, strategy: Strategy | None
    ) -> list[Any]:
        if not isinstance(error, BaseException):
            problem = f"got {brief(error)}; pass an exception, such as ValueError('why')."
            raise BadValue(("moveToFailed", "err"), problem)
        calls = self._finisher(fetch_next)
        self.failedReason = failed_reason(error)
        fetched = calls.fail(self, token, error, stack_of(error), fetch_next, strategy)
        return self._unclaimed(calls, fetched)

    def _finisher(self, fetch_next: bool) -> "Processing[Job]":
        if self._processing is None and fetch_next:
            raise InputError("only a worker's job can fetch the next one. Pass fetchNext=False.")
        return self._processing or Processing(self._link, Job, "", {}, 0)

    def _unclaimed(self, calls: "Processing[Job]", fetched: "Fetched[Job] | None") -> list[Any]:
        """Returns Node's reply about the next job, if a processor's own call has fetched one.

        No worker will run that job.
        """
        job = fetched[0] if fetched else None
        if job is None:
            return []
        calls.on_unclaimed(job)
        return [job.asJSON(), job.id, 0, 0]

    @checked
    def extendLock(self, token: str, duration: Time) -> int:
        extended = self._run("extendLock", token, str(duration), self.id)
        if extended and self._link.on_lock_extended:
            self._link.on_lock_extended(self.id, milliseconds(duration))
        return int(extended)

    def updateData(self, data: Any) -> None:
        self.data = data
        self._run("updateData", stringify(data))

    def updateProgress(self, progress: Any) -> None:
        self.progress = progress
        self._run("updateProgress", self.id, stringify(progress))

    @checked
    def log(self, logRow: str) -> int:
        keep = self.opts.get("keepLogs") or ""
        return int(self._run("addLog", self.id, well_formed(logRow), keep))

    @checked
    def clearLogs(self, keepLogs: Count | None = None) -> None:
        if keepLogs:
            self._link.command("LTRIM", f"{self.id}:logs", -keepLogs, -1)
        else:
            self._link.command("DEL", f"{self.id}:logs")

    waitUntilFinished = NotModelled(EVENTS)
    discard = NotModelled("BullMQ 6 has removed it in favour of UnrecoverableError")

    # From an operator

    @checked
    def remove(self, opts: RemoveOptions | None = None) -> None:
        if not self.queue.remove(self.id, opts):
            raise BullMQError(
                f"Job {self.id} could not be removed because it is locked by another worker"
            )

    @checked
    def retry(
        self, state: Literal["failed", "completed"] = "failed", opts: RetryOptions | None = None
    ) -> None:
        opts = opts or {}
        made = opts.get("resetAttemptsMade", False)
        started = opts.get("resetAttemptsStarted", False)
        push = "RPUSH" if self.opts.get("lifo") else "LPUSH"
        field = "failedReason" if state == "failed" else "returnvalue"
        self._run("reprocessJob", self.id, push, field, state, int(made), int(started), state=state)
        self.failedReason = self.finishedOn = self.processedOn = self.returnvalue = None
        if made:
            self.attemptsMade = 0
        if started:
            self.attemptsStarted = 0

    def promote(self) -> None:
        self._run("promote", self._link.base, self.id, state="delayed")
        self.delay = 0

    @checked
    def changeDelay(self, delay: Time) -> None:
        key = self._link.base + self.id
        self._run("changeDelay", str(delay), self.epoch_ms, self.id, key, state="delayed")
        self.delay = milliseconds(delay)

    @checked
    def changePriority(self, opts: PriorityOptions) -> None:
        priority, lifo = opts.get("priority", 0), opts.get("lifo", False)
        self._run("changePriority", priority, self._link.base, self.id, int(lifo))
        self.priority = priority

    def removeDeduplicationKey(self) -> bool:
        if not self.deduplicationId:
            return False
        return bool(self._link.run("removeDeduplicationKey", [self.id], self.deduplicationId))

    def _run(self, script: str, *args: Argument | int, state: str = "active") -> Reply:
        """Run a script on this job. `state` is the one that the script expects it in."""
        return run_or_raise(self._link, script, args, self.id, state)
