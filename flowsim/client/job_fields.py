"""A job's attributes, parsed from its hash."""

from collections.abc import Callable
from typing import Any, Generic, Self, overload

from typing_extensions import TypeVar

from flowsim.client.codec import Json, from_json, from_lua_json, lengthen, pairs
from flowsim.client.connection import Connection, QueueLink
from flowsim.client.javascript import well_formed
from flowsim.client.missing import Handle

T = TypeVar("T")


class _Field(Generic[T]):
    """An attribute that is parsed from the job's hash when it is first read."""

    def __init__(self, name: str, parse: Callable[[str], T], default: str | None = None) -> None:
        self._name, self._parse, self._default = name, parse, default

    def __set_name__(self, owner: type, attribute: str) -> None:
        self._attribute = attribute

    @overload
    def __get__(self, job: None, owner: type) -> Self: ...
    @overload
    def __get__(self, job: "JobFields", owner: type) -> T: ...
    def __get__(self, job: "JobFields | None", owner: type) -> Any:
        if job is None:
            return self
        text = job._fields.get(self._name, self._default)
        value = job.__dict__[self._attribute] = None if text is None else self._parse(text)
        return value


def _integer(text: str) -> int:
    return int(float(text))  # Lua writes a large number with an exponent


def _options(text: str) -> Json:
    """Parses stored options into the form that Node's Job has.

    A scheduler's first job is stored with `repeatJobKey`, and may have a number for `backoff`.
    """
    opts = {"attempts": 0, **lengthen(from_lua_json(text))}
    opts.pop("repeatJobKey", None)
    if isinstance(opts.get("backoff"), int):
        opts["backoff"] = {"type": "fixed", "delay": opts["backoff"]}
    return opts


class JobFields(Handle):
    """The data of a Job, without the methods that lead to other handles."""

    name = _Field("name", str, "")
    data = _Field[Any]("data", from_json, "{}")
    opts = _Field("opts", _options, "{}")
    progress = _Field[Any]("progress", from_json, "0")
    delay = _Field("delay", _integer, "0")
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
    repeatJobKey = _Field[str | None]("rjk", str)

    def __init__(self, link: QueueLink, job_id: str, fields: dict[str, str]) -> None:
        self._link = link
        self._fields = fields
        self._processing: Any = None  # the Processing of the worker that fetched the job
        self.id = job_id
        self.token: str | None = None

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

    @property
    def epoch_ms(self) -> int:
        """The virtual `Date.now()`."""
        return self._connection.epoch_ms


ATTRIBUTES = [name for name, value in vars(JobFields).items() if isinstance(value, _Field)]

# A Job leads to a Queue and a FlowProducer, which return Jobs. So that no import goes in a
# circle, those two are given the class of the jobs that they make.
J = TypeVar("J", bound=JobFields, default=Any)


def read_job(job_class: type[J], link: QueueLink, job_id: str) -> J | None:
    job_id = well_formed(job_id)
    fields = link.command("HGETALL", job_id) if job_id in link.trace.jobs else None
    return job_class(link, job_id, pairs(fields)) if fields else None
