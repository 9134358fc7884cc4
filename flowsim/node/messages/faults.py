"""Messages about the points at which users' code waits, and the faults that hit there.

They are sent only in a run that watches those waits.
"""

from typing import Any, Literal, TypedDict

from flowsim.hosts.waits import Medium
from flowsim.node.messages.bullmq import JobKey
from flowsim.node.messages.kinds import Event, Question

OrderName = Literal["fail", "crash", "freeze"]


class NodeWait(TypedDict):
    kind: Literal["timer", "read", "write", "other", "command"]  # for Redis, `call` decides
    medium: Medium
    call: str
    frames: list[tuple[str, int]]  # the file and line of each of the user's, innermost first


class NodeOrder(TypedDict):
    """A fault on one attempt or call. "hold" stops a sandbox while its parent is frozen."""

    name: OrderName | Literal["hang", "hold"]
    detail: Any  # a message or a duration


class WatchAttempt(Question[int | None]):
    """An attempt begins. The answer is its number, or None if the job is unknown."""

    job: JobKey


class ResumeAfterReport(Question[None]):
    """The process is about to report in mid-turn, and needs another turn straight after."""


class Reached(Question[NodeOrder | Literal["report"] | None]):
    """Users' code has reached a point at which a fault could hit.

    The answer "report" tells the process to end its turn there, so that the fault can strike.
    """

    attempt: int | None  # None outside processors
    moment: str
    wait: NodeWait | None
    orders: list[OrderName]  # those for an attempt that can be carried out here
    process: str | None  # in a test's search, the one of its `processes` that the code is in
    handles_sigterm: bool


class TakeOrder(Question[NodeOrder | None]):
    attempt: int | None
    orders: list[OrderName]


class BlindSpot(Question[None]):
    """The code has effects at which no fault can be put."""

    what: str


class LetGo(Event):
    """A sandboxed attempt was crashed or frozen, so its worker is to forget the job."""

    job: JobKey
