"""BullMQ's option types, for jobs, flows, queues and workers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, NotRequired, Required

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema
from typing_extensions import TypedDict

from flowsim.client.codec import Json
from flowsim.client.leniency import Unused, as_stored, lenient, name_only
from flowsim.client.scripts import QUEUE_KEY_NAMES
from flowsim.support.times import Delay, PositiveTime, Time, milliseconds
from flowsim.support.validation import one_of


def _queue_name(name: str) -> str:
    if not name:
        raise ValueError("Queue name must be provided")
    if ":" in name:
        raise ValueError("Queue name cannot contain :")
    return name


def _job_id(job_id: str) -> str:
    if job_id in QUEUE_KEY_NAMES or job_id.startswith("0:"):
        raise ValueError("BullMQ keeps that name for the queue's own use, so choose another jobId")
    return job_id


def _backoff_strategy(strategy: object) -> Callable[..., Any] | list[int]:
    if callable(strategy):
        return strategy
    if not isinstance(strategy, list) or not strategy:
        raise ValueError("write a list of delays such as [1s, 5s, -1], or pass a function")
    return [-1 if delay == -1 else milliseconds(delay) for delay in strategy]


def _whole(number: object) -> object:
    """Turns 3.0 into 3, since JavaScript does not tell them apart."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _number_as_text(name: object) -> object:
    return str(_whole(name)) if type(name) in (int, float) else name


def _debounce_as_deduplication(opts: Json) -> Json:
    """Renames `debounce`, the older name for `deduplication` that BullMQ 5 still takes."""
    if (debounce := opts.pop("debounce", None)) and not opts.get("deduplication"):
        opts["deduplication"] = debounce
    return opts


def _retry_limit_only(connection: object) -> Json:
    """Keeps only `maxRetriesPerRequest: null`. The rest has no effect and may hold a password."""
    waits = isinstance(connection, dict) and connection.get("maxRetriesPerRequest", 0) is None
    return {"maxRetriesPerRequest": None} if waits else {}


def _strategy_only(settings: object) -> Json:
    """Keeps only whether a queue's settings have a `repeatStrategy`. The rest has no effect."""
    return {"repeatStrategy": isinstance(settings, dict) and bool(settings.get("repeatStrategy"))}


_WHOLE = BeforeValidator(_whole)

Name = Annotated[str, BeforeValidator(_number_as_text, json_schema_input_type=str | float)]
# -1 keeps every job.
_JobsToKeep = Annotated[int, Field(ge=-1, lt=2**53), _WHOLE]
Count = Annotated[int, Field(ge=0, lt=2**53), _WHOLE]
PositiveCount = Annotated[int, Field(ge=1, lt=2**53), _WHOLE]
QueueName = Annotated[str, AfterValidator(_queue_name)]
Prefix = Annotated[str, Field(min_length=1)]


@lenient(as_stored)
class KeepJobs(TypedDict, total=False):
    age: Annotated[float, Field(ge=0, lt=2**53, description="In seconds, as in BullMQ.")]
    count: _JobsToKeep
    limit: PositiveCount


@lenient(as_stored)
class BackoffOptions(TypedDict, total=False):
    type: Required[str]
    delay: Time
    jitter: float


@lenient(as_stored)
class ParentOptions(TypedDict):
    id: Name
    queue: Annotated[str, Field(description="The qualified name, such as bull:reports.")]


@lenient(as_stored)
class DeduplicationOptions(TypedDict, total=False):
    id: Required[Name]
    ttl: Time
    extend: bool
    replace: bool
    reschedule: bool
    keepLastIfActive: bool


if TYPE_CHECKING:
    Backoff = Time | BackoffOptions
    Retention = bool | int | KeepJobs
else:
    Backoff = one_of(
        lambda value: "options" if isinstance(value, dict) else "time",
        time=Time,
        options=BackoffOptions,
    )
    Retention = one_of(
        lambda value: {dict: "options", int: "count", float: "count"}.get(type(value), "flag"),
        flag=bool,
        count=_JobsToKeep,
        options=KeepJobs,
    )


@lenient(as_stored, then=_debounce_as_deduplication)
class DefaultJobOptions(TypedDict, total=False):
    attempts: Count
    backoff: Backoff
    delay: Delay
    priority: Annotated[int, Field(gt=-(2**53), lt=2**53), _WHOLE]
    lifo: bool
    timestamp: Annotated[Count, Field(description="When its delay starts, in ms since 1970.")]
    removeOnComplete: Retention
    removeOnFail: Retention
    keepLogs: Count
    stackTraceLimit: Count
    sizeLimit: Count
    failParentOnFailure: bool
    continueParentOnFailure: bool
    ignoreDependencyOnFailure: bool
    removeDependencyOnFailure: bool
    deduplication: DeduplicationOptions
    debounce: DeduplicationOptions
    telemetry: Unused


# As in Node, a job's `attempts: undefined` cancels its queue's default. Adding drops the nulls.
_CANCELLABLE = DefaultJobOptions.__annotations__.keys()


@lenient(as_stored, keep_null=_CANCELLABLE, then=_debounce_as_deduplication)
class JobOptions(DefaultJobOptions, total=False):
    jobId: Annotated[str, AfterValidator(_job_id)]
    parent: ParentOptions


@lenient(keep_null=["data"])
class BulkJob(TypedDict):
    name: Name
    data: NotRequired[Any]
    opts: NotRequired[JobOptions]


@lenient(keep_null=["data"])
class FlowJob(BulkJob):
    queueName: QueueName
    prefix: NotRequired[Prefix]
    # Checked one node at a time, since a flow may be deeper than the stack.
    children: NotRequired[list[Any]]


class _ClientOptions(TypedDict, total=False):
    prefix: Prefix
    blockingConnection: Unused
    sharedConnection: Unused
    skipVersionCheck: Unused
    skipWaitingForReady: Unused
    telemetry: Unused


# Job options and `limiter` do nothing on a queue, so they are refused there as mistakes.
@lenient(name_only, misplaced=[*JobOptions.__annotations__, "limiter"])
class QueueOptions(_ClientOptions, total=False):
    defaultJobOptions: DefaultJobOptions
    connection: Unused
    streams: Unused  # a result has every event, however the stream is trimmed
    skipMetasUpdate: Unused
    settings: Annotated[Any, AfterValidator(_strategy_only)]


QueuesOptions = dict[str, QueueOptions]


@lenient()
class FlowOptions(TypedDict, total=False):
    queuesOptions: QueuesOptions


@lenient(name_only)
class RateLimiterOptions(TypedDict):
    max: PositiveCount
    duration: PositiveTime


@lenient(name_only)
class AdvancedOptions(TypedDict, total=False):
    backoffStrategy: Annotated[
        Callable[..., Any] | list[Time],
        PlainValidator(_backoff_strategy),
        WithJsonSchema({"type": "array", "minItems": 1, "items": {"type": ["number", "string"]}}),
    ]
    repeatStrategy: Annotated[Any, AfterValidator(bool)]  # refused when a scheduler would use it
    repeatKeyHashAlgorithm: Unused


@lenient(name_only)
class WorkerOptions(_ClientOptions, total=False):
    name: Name
    connection: Annotated[Any, AfterValidator(_retry_limit_only)]
    autorun: bool
    concurrency: PositiveCount
    limiter: RateLimiterOptions
    maximumRateLimitDelay: PositiveTime
    maxStartedAttempts: Count
    maxStalledCount: Count
    stalledInterval: PositiveTime
    lockDuration: PositiveTime
    lockRenewTime: Time
    skipStalledCheck: bool
    skipLockRenewal: bool
    drainDelay: Annotated[float, Field(gt=0, lt=2**53, description="In seconds, as in BullMQ.")]
    removeOnComplete: KeepJobs
    removeOnFail: KeepJobs
    settings: AdvancedOptions
    metrics: Unused
    runRetryDelay: Unused  # applies only after a closed connection, not in an outage
    useWorkerThreads: Unused
    workerForkOptions: Unused
    workerThreadsOptions: Unused
