"""BullMQ's Job."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, overload

from typing_extensions import TypedDict

from flowsim.client.codec import Json, from_json, from_lua_json, lengthen, pairs, to_json
from flowsim.client.connection import Connection, QueueLink
from flowsim.client.dependencies import (
    Dependencies,
    DependenciesCountOptions,
    DependenciesOptions,
)
from flowsim.client.options import Count, ParentOptions
from flowsim.client.refusals import script_refusal
from flowsim.errors import BullMQError
from flowsim.markup import clipped, html_block, html_table
from flowsim.store.base import Argument, Reply
from flowsim.times import YEAR, Time, milliseconds
from flowsim.validation import BadValue, checked, closed

if TYPE_CHECKING:
    from flowsim.client.flow_producer import FlowProducer
    from flowsim.client.queue import Queue

T = TypeVar("T")

NO_TOKEN = "0"


@closed
class RemoveOptions(TypedDict, total=False):
    removeChildren: bool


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


class _Field(Generic[T]):
    """An attribute that is parsed from the job's hash when it is first read."""

    def __init__(self, name: str, parse: Callable[[str], T], default: str | None = None) -> None:
        self._name, self._parse, self._default = name, parse, default

    def __set_name__(self, owner: type, attribute: str) -> None:
        self._attribute = attribute

    @overload
    def __get__(self, job: None, owner: type) -> Self: ...
    @overload
    def __get__(self, job: "Job", owner: type) -> T: ...
    def __get__(self, job: "Job | None", owner: type) -> Any:
        if job is None:
            return self
        text = job._fields.get(self._name, self._default)
        value = job.__dict__[self._attribute] = None if text is None else self._parse(text)
        return value


class Job:
    """A job as it was when it was read. Its methods ask Redis afresh, as in BullMQ."""

    name = _Field("name", str, "")
    data = _Field[Any]("data", from_json, "{}")
    opts = _Field("opts", lambda text: lengthen(from_lua_json(text)), "{}")
    progress = _Field[Any]("progress", from_json, "0")
    delay = _Field("delay", int, "0")
    priority = _Field("priority", int, "0")
    timestamp = _Field("timestamp", int, "0")
    attemptsMade = _Field("atm", int, "0")
    attemptsStarted = _Field("ats", int, "0")
    stalledCounter = _Field("stc", int, "0")
    stacktrace = _Field[list[str]]("stacktrace", from_json, "[]")
    returnvalue = _Field[Any]("returnvalue", from_json)
    failedReason = _Field[str | None]("failedReason", str)
    deferredFailure = _Field[str | None]("defa", str)
    processedOn = _Field[int | None]("processedOn", int)
    finishedOn = _Field[int | None]("finishedOn", int)
    processedBy = _Field[str | None]("pb", str)
    parent = _Field[Json | None]("parent", from_lua_json)
    parentKey = _Field[str | None]("parentKey", str)
    deduplicationId = _Field[str | None]("deid", str)

    def __init__(self, link: QueueLink, job_id: str, fields: dict[str, str]) -> None:
        self._link = link
        self._fields = fields
        self.id = job_id
        self.token: str | None = None

    @classmethod
    def _read(cls, link: QueueLink, job_id: str) -> Self | None:
        fields = link.command("HGETALL", job_id) if job_id in link.trace.jobs else None
        return cls(link, job_id, pairs(fields)) if fields else None

    def __repr__(self) -> str:
        job_id, name, queue = (clipped(text, 60) for text in (self.id, self.name, self.queueName))
        return f"<Job '{job_id}' named '{name}' in '{queue}'>"

    def _repr_html_(self) -> str:
        fields = {"state now": self.getState(), **self.toJSON()}
        return html_block(html_table((), [pair for pair in fields.items() if pair[1] != []]))

    @property
    def _connection(self) -> Connection:
        return self._link.connection

    @property
    def queueName(self) -> str:
        return self._link.name

    @property
    def prefix(self) -> str:
        return self._link.prefix

    @property
    def queueQualifiedName(self) -> str:
        return self._link.qualified_name

    @cached_property
    def queue(self) -> "Queue":
        from flowsim.client.queue import Queue

        return Queue(self._link)

    @cached_property
    def flow_producer(self) -> "FlowProducer":
        """For a processor that adds jobs to any queue."""
        from flowsim.client.flow_producer import FlowProducer

        return FlowProducer(self._connection, self.prefix)

    @property
    def epoch_ms(self) -> int:
        """The virtual `Date.now()`."""
        return self._connection.epoch_ms

    def toJSON(self) -> Json:
        fields = [name for name, value in vars(Job).items() if isinstance(value, _Field)]
        names = ["id", "queueQualifiedName", *fields]
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    # State

    def getState(self) -> str:
        """One of BullMQ's states, or `unknown` once the job is gone."""
        return str(self._link.run("getStateV2", [self.id]))

    def isCompleted(self) -> bool:
        return self.getState() == "completed"

    def isFailed(self) -> bool:
        return self.getState() == "failed"

    def isDelayed(self) -> bool:
        return self.getState() == "delayed"

    def isActive(self) -> bool:
        return self.getState() == "active"

    def isWaiting(self) -> bool:
        return self.getState() == "waiting"

    def isWaitingChildren(self) -> bool:
        return self.getState() == "waiting-children"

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
            self.__dict__.update(parent=None, parentKey=None)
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
    def moveToDelayed(self, timestamp: float, token: str = NO_TOKEN) -> None:
        """Delay the job until `timestamp`, counted like `epoch_ms`. Raise DelayedError next."""
        delay = max(round(timestamp) - self.epoch_ms, 0)
        if delay > 10 * YEAR:
            problem = f"{timestamp} is over ten years ahead. Add to job.epoch_ms, not to real time."
            raise BadValue(("moveToDelayed", "timestamp"), problem)
        args = self._link.base, self.epoch_ms, self.id, token, delay, 1, "", 0, ""
        self._run("moveToDelayed", *args)
        self.__dict__.update(delay=delay)

    @checked
    def moveToWait(self, token: str = NO_TOKEN) -> int:
        """Put the job back, and return the rate limit's time left. Raise WaitingError next."""
        key = self._link.base + self.id
        return int(self._run("moveJobFromActiveToWait", self.id, token, key))

    @checked
    def extendLock(self, token: str, duration: Time) -> int:
        extended = self._run("extendLock", token, str(duration), self.id)
        if extended and self._link.on_lock_extended:
            self._link.on_lock_extended(self.id, milliseconds(duration))
        return int(extended)

    def updateData(self, data: Any) -> None:
        self.__dict__.update(data=data)
        self._run("updateData", to_json(data))

    def updateProgress(self, progress: Any) -> None:
        self.__dict__.update(progress=progress)
        self._run("updateProgress", self.id, to_json(progress))

    @checked
    def log(self, logRow: str) -> int:
        return int(self._run("addLog", self.id, logRow, self.opts.get("keepLogs") or ""))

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
        made, started = (
            opts.get("resetAttemptsMade", False),
            opts.get("resetAttemptsStarted", False),
        )
        push = "RPUSH" if self.opts.get("lifo") else "LPUSH"
        field = "failedReason" if state == "failed" else "returnvalue"
        self._run("reprocessJob", self.id, push, field, state, int(made), int(started), state=state)
        self.__dict__.update(failedReason=None, finishedOn=None, processedOn=None, returnvalue=None)
        if made:
            self.__dict__.update(attemptsMade=0)
            self._link.trace.jobs[self.id].attempts_made = 0
        if started:
            self.__dict__.update(attemptsStarted=0)

    def promote(self) -> None:
        self._run("promote", self._link.base, self.id, state="delayed")
        self.__dict__.update(delay=0)

    @checked
    def changeDelay(self, delay: Time) -> None:
        key = self._link.base + self.id
        self._run("changeDelay", str(delay), self.epoch_ms, self.id, key, state="delayed")
        self.__dict__.update(delay=delay)

    @checked
    def changePriority(self, opts: PriorityOptions) -> None:
        priority, lifo = opts.get("priority", 0), opts.get("lifo", False)
        self._run("changePriority", priority, self._link.base, self.id, int(lifo))
        self.__dict__.update(priority=priority)

    def removeDeduplicationKey(self) -> bool:
        if not self.deduplicationId:
            return False
        return bool(self._link.run("removeDeduplicationKey", [self.id], self.deduplicationId))

    def _run(self, script: str, *args: Argument | int, state: str = "active") -> Reply:
        """Run a script on this job. `state` is the one that the script expects it in."""
        reply = self._link.run(script, args, self.id, state)
        if type(reply) is int and reply < 0:
            raise script_refusal(reply, script, self.id, state)
        return reply
