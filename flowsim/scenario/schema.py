"""What a scenario may hold. docs/scenarios.md describes each key."""

from typing import TYPE_CHECKING, Annotated, Any, Required

import yaml
from pydantic import BeforeValidator, Field
from typing_extensions import TypedDict

from flowsim.client.leniency import lenient
from flowsim.client.options import (
    Count,
    FlowJob,
    Name,
    PositiveCount,
    Prefix,
    QueueName,
    QueuesOptions,
    WorkerOptions,
)
from flowsim.results.expect_model import Expect
from flowsim.scenario.arrival_times import ArrivalStream
from flowsim.scenario.counts import Copies
from flowsim.simulation.simulation import Patience, Seed
from flowsim.support.times import PositiveTime, Time
from flowsim.support.validation import adapter, closed, one_of
from flowsim.timing.durations import Duration
from flowsim.timing.start import Start
from flowsim.timing.triggers import Moment

MAX_WORKERS = 100_000

WorkerCount = Annotated[int, Field(ge=0, le=MAX_WORKERS)]
_Factor = Annotated[float, Field(ge=1e-9, le=1e9)]

if TYPE_CHECKING:
    StreamOrName = str | ArrivalStream
else:
    StreamOrName = one_of(
        lambda value: "name" if isinstance(value, str) else "stream", name=str, stream=ArrivalStream
    )


@lenient(keep_null=["data"])
class JobTemplate(FlowJob, total=False):
    """A BullMQ FlowJob. `count` makes copies of it, and `chain` nests it in itself."""

    count: Copies
    chain: PositiveCount


@lenient(keep_null=["data"])
class FlowTemplate(JobTemplate, total=False):
    """A flow. It is added `at` a time and its copies `every` so often, or else by `arrivals`."""

    at: Time
    every: Duration
    arrivals: StreamOrName
    weight: _Factor
    queuesOptions: QueuesOptions


@closed
class Autoscale(TypedDict, total=False):
    """Keeps one worker for each `backlogPerWorker` jobs that are waiting or active."""

    backlogPerWorker: Required[_Factor]
    min: WorkerCount
    max: Required[WorkerCount]
    every: PositiveTime
    startup: Time
    cooldown: Time
    grace: Time


@closed
class Deploy(TypedDict, total=False):
    grace: Time
    startup: Time
    batch: PositiveCount


@lenient()
class WorkerEntry(TypedDict, total=False):
    """One worker, or `count` alike."""

    queueName: Required[QueueName]
    opts: WorkerOptions
    name: str
    count: WorkerCount
    at: Time
    autoscale: Autoscale


@closed
class Match(TypedDict, total=False):
    """Globs, all of which must match."""

    name: Name
    queueName: str
    jobId: Name


_Window = TypedDict("_Window", {"at": Time, "for": PositiveTime}, total=False)


@closed
class Behavior(_Window, total=False):
    """What a processor does with the jobs that match. The first match wins.

    One with `at` or `for` changes that behavior, for the jobs that start in that window.
    """

    match: Match
    calls: list[str]
    duration: Duration
    timeout: PositiveTime
    addChildren: list[Any]
    fail: str
    failAttempts: Count
    failRate: Annotated[float, Field(ge=0, le=1)]
    poisonRate: Annotated[
        float, Field(ge=0, le=1, description="The share of jobs that fail on every attempt.")
    ]
    unrecoverable: bool
    returns: Any


@closed
class When(TypedDict, total=False):
    """The `nth` time that a job enters a state. `job` and `parent` are globs for ids or names.

    `code` narrows it to the waits that a search names so. With `worker` in place of a job, the
    waits are those of that Node process outside its processors.
    """

    becomes: Required[Moment]
    job: str
    parent: str
    queue: QueueName
    worker: str
    code: str
    nth: PositiveCount
    after: Time


@closed
class Action(TypedDict, total=False):
    """A call on a job, a queue or a worker, or a fault, `at` a time or `when` something happens."""

    at: Time
    when: When
    call: Required[str]
    args: list[Any]
    job: str
    queue: QueueName
    prefix: Prefix
    worker: str
    workerOf: str


def _as_yaml_reads_it(start: object) -> object:
    """Accepts the timestamps that are YAML but not ISO 8601, such as `2025-3-1 9:00:00 -5`."""
    if isinstance(start, str) and yaml.SafeLoader.timestamp_regexp.match(start):
        return yaml.safe_load(f"!!timestamp {start}").isoformat()
    return start


_Header = TypedDict("_Header", {"$schema": str}, total=False)


@lenient()
class Scenario(_Header, total=False):
    """BullMQ flows, the workers that serve them, and what should come of it."""

    description: str | None
    caveats: list[str]
    seed: Seed
    shuffle: Seed
    start: Annotated[Start, BeforeValidator(_as_yaml_reads_it)]
    until: Time
    latency: Time
    patience: Patience
    load: _Factor
    arrivals: dict[str, ArrivalStream]
    flows: list[Any]
    workers: list[WorkerEntry]
    behaviors: list[Behavior]
    actions: list[Action]
    expect: Expect


def json_schema() -> dict[str, Any]:
    schema = adapter(Scenario).json_schema()
    definitions = schema["$defs"]
    for kind in (JobTemplate, FlowTemplate):
        node = definitions[kind.__name__] = adapter(kind).json_schema()
        definitions.update(node.pop("$defs"))
        node["properties"]["children"]["items"] = {"$ref": "#/$defs/JobTemplate"}
    definitions["Behavior"]["properties"]["addChildren"]["items"] = {"$ref": "#/$defs/JobTemplate"}
    schema["properties"]["flows"]["items"] = {"$ref": "#/$defs/FlowTemplate"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
