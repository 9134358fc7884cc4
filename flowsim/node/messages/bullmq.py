"""Messages about BullMQ's objects and their processors."""

from typing import Any, TypedDict

from flowsim.node.messages.kinds import NodeAction, Question
from flowsim.record.format import WorkerEvent


class JobKey(TypedDict):
    prefix: str
    queue: str
    id: str


class NodeError(TypedDict):
    name: str
    message: str
    stack: str
    is_assertion: bool
    own_frames: list[str]  # the lines of the stack that are in the user's code, for an assertion


class ScriptsLoaded(NodeAction):
    names: dict[str, str]  # by SHA-1
    version: str | None


class QueueMade(NodeAction):
    prefix: str
    name: str
    defaults: dict[str, Any] | None  # its `defaultJobOptions`


class WorkerStarted(NodeAction):
    worker: int
    prefix: str
    queue: str
    opts: dict[str, Any]
    process: str | None = None  # in a test's search, the one of its `processes` that made it


class WorkerDid(NodeAction):
    """A worker's method was called, or it emitted an event."""

    worker: int
    event: WorkerEvent
    error: str | None = None


class WorkerCrashed(NodeAction):
    """A test has crashed one worker, and its process lives on."""

    worker: int


class CallBegan(NodeAction):
    """The application has made a call that may never settle."""

    call: int
    method: str
    queue_key: str | None
    job_id: str | None
    place: str


class CallEnded(NodeAction):
    call: int


class ConcurrencyChanged(NodeAction):
    worker: int
    concurrency: int


class ScriptedAttempt(TypedDict):
    duration: int
    error: str | None
    is_unrecoverable: bool


class BehaviorFor(Question[ScriptedAttempt]):
    """Asks what the scenario puts before the processor."""

    job: JobKey
    attempts_made: int


class AttemptBegan(NodeAction):
    attempt: int
    worker: int
    job_id: str


class TimerLeft(NodeAction):
    """A processor has returned without waiting for anything, and a timer that it set still runs."""

    attempt: int
    delay: int


class AttemptEnded(NodeAction):
    attempt: int
    error: NodeError | None


class AssertionFailed(NodeAction):
    """An assertion failed outside any processor."""

    error: NodeError
