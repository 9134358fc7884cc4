"""BullMQ's option types, as far as flowsim models them. Any other key is refused by name."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, NotRequired, Required

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema
from typing_extensions import TypedDict

from flowsim.client.scripts import QUEUE_KEY_NAMES
from flowsim.times import Time, milliseconds
from flowsim.validation import closed, one_of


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


def _not_zero(time: int) -> int:
    if not time:
        raise ValueError("write a time of at least 1ms")
    return time


def _backoff_strategy(strategy: object) -> Callable[..., Any] | list[int]:
    if callable(strategy):
        return strategy
    if not isinstance(strategy, list) or not strategy:
        raise ValueError("write a list of delays such as [1s, 5s, -1], or pass a function")
    return [-1 if delay == -1 else milliseconds(delay) for delay in strategy]


# To JavaScript, 3.0 is 3.
_WHOLE = BeforeValidator(lambda n: int(n) if isinstance(n, float) and n.is_integer() else n)

Count = Annotated[int, Field(ge=0, lt=2**53), _WHOLE]
PositiveCount = Annotated[int, Field(ge=1, lt=2**53), _WHOLE]
PositiveTime = Annotated[Time, AfterValidator(_not_zero)]
QueueName = Annotated[str, AfterValidator(_queue_name)]
Prefix = Annotated[str, Field(min_length=1)]
State = Literal[
    "waiting", "prioritized", "delayed", "waiting-children", "active", "completed", "failed"
]


@closed
class KeepJobs(TypedDict, total=False):
    age: Annotated[float, Field(ge=0, description="In seconds, as in BullMQ.")]
    count: Annotated[int, Field(ge=-1)]
    limit: PositiveCount


@closed
class BackoffOptions(TypedDict, total=False):
    type: Required[str]
    delay: Time
    jitter: float


@closed
class ParentOptions(TypedDict):
    id: str
    queue: Annotated[str, Field(description="The qualified name, such as bull:reports.")]


@closed
class DeduplicationOptions(TypedDict, total=False):
    id: Required[str]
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
        lambda value: {dict: "options", int: "count"}.get(type(value), "flag"),
        flag=bool,
        count=Annotated[int, Field(ge=-1)],
        options=KeepJobs,
    )


@closed
class DefaultJobOptions(TypedDict, total=False):
    attempts: Count
    backoff: Backoff
    delay: Time
    priority: Count
    lifo: bool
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


@closed
class JobOptions(DefaultJobOptions, total=False):
    jobId: Annotated[str, AfterValidator(_job_id)]
    parent: ParentOptions


@closed
class BulkJob(TypedDict):
    name: str
    data: NotRequired[Any]
    opts: NotRequired[JobOptions]


@closed
class FlowJob(BulkJob):
    queueName: QueueName
    prefix: NotRequired[Prefix]
    # Checked one node at a time, since a flow may be deeper than the stack.
    children: NotRequired[list[Any]]


@closed
class QueueOptions(TypedDict, total=False):
    defaultJobOptions: DefaultJobOptions


QueuesOptions = dict[str, QueueOptions]


@closed
class FlowOptions(TypedDict, total=False):
    queuesOptions: QueuesOptions


@closed
class RateLimiterOptions(TypedDict):
    max: PositiveCount
    duration: PositiveTime


@closed
class AdvancedOptions(TypedDict, total=False):
    backoffStrategy: Annotated[
        Callable[..., Any] | list[Time],
        PlainValidator(_backoff_strategy),
        WithJsonSchema({"type": "array", "minItems": 1, "items": {"type": ["number", "string"]}}),
    ]


@closed
class WorkerOptions(TypedDict, total=False):
    name: str
    prefix: Prefix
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
    drainDelay: Annotated[float, Field(gt=0, description="In seconds, as in BullMQ.")]
    removeOnComplete: KeepJobs
    removeOnFail: KeepJobs
    settings: AdvancedOptions
