"""Messages about BullMQ's objects, their processors, and the faults that hit a processor."""

from typing import Any, Literal, TypedDict

from flowsim.node.messages.base import Action, Event, Question
from flowsim.record.format import WorkerEvent

OrderName = Literal["fail", "crash", "freeze"]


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


class ScriptsLoaded(Action):
    names: dict[str, str]  # by SHA-1
    version: str | None


class QueueMade(Action):
    prefix: str
    name: str
    defaults: dict[str, Any] | None  # its `defaultJobOptions`


class WorkerStarted(Action):
    worker: int
    prefix: str
    queue: str
    opts: dict[str, Any]


class WorkerDid(Action):
    """A worker's method was called, or it emitted an event."""

    worker: int
    event: WorkerEvent
    error: str | None = None


class WorkerCrashed(Action):
    """A test has crashed one worker, and its process lives on."""

    worker: int


class CallBegan(Action):
    """The application has made a call that may never settle."""

    call: int
    method: str
    queue_key: str | None
    job_id: str | None
    place: str


class CallEnded(Action):
    call: int


class ConcurrencyChanged(Action):
    worker: int
    concurrency: int


class Behavior(TypedDict):
    duration: int
    error: str | None
    is_unrecoverable: bool


class BehaviorFor(Question[Behavior]):
    """Asks what the scenario puts before the processor."""

    job: JobKey
    attempts_made: int


class AttemptBegan(Action):
    attempt: int
    worker: int
    job_id: str


class AttemptEnded(Action):
    attempt: int
    error: NodeError | None


class AssertionFailed(Action):
    """An assertion failed outside any processor."""

    error: NodeError


# The rest is sent only in a run that watches the waits of processors.


class NodeWait(TypedDict):
    kind: Literal["timer", "write", "other", "command"]
    command: str  # the Redis command, if that is its kind
    lines: list[str]  # FILE:LINE for each of the user's frames, innermost first
    on_raw_socket: bool


class NodeOrder(TypedDict):
    """A fault on one attempt. "hold" stops a sandboxed processor while its parent is frozen."""

    name: OrderName | Literal["hold"]
    detail: Any  # a message or a duration


class Watch(Question[int | None]):
    """An attempt begins. The answer is its number, or None if the job is unknown."""

    job: JobKey


class Reached(Question[NodeOrder | Literal["report"] | None]):
    """An attempt is at a moment. "report" ends the turn there, so that a fault can hit."""

    attempt: int
    moment: str
    wait: NodeWait | None
    orders: list[OrderName]  # those that can be carried out here


class TakeOrder(Question[NodeOrder | None]):
    attempt: int
    orders: list[OrderName]


class CalledParent(Question[None]):
    """A sandboxed processor has called a method of its job."""


class LetGo(Event):
    """A sandboxed attempt was crashed or frozen, so its worker is to forget the job."""

    job: JobKey
