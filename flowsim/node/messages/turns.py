"""Messages for joining a run, taking turns, timers, and child processes."""

from typing import Any, Literal, NotRequired, TypedDict

from flowsim.hosts.idling import Kind
from flowsim.node.messages.kinds import Event, NodeAction, Question


class Welcome(TypedDict):
    """What a process needs to know before it runs its main script."""

    epoch: int  # the Unix time, in milliseconds, at which the run began
    now: int
    seed: str
    injects: NotRequired[bool]  # whether the scenario has behaviors
    watches: NotRequired[bool]  # whether to report each wait of a processor
    folder: NotRequired[str]  # for a test file, whose process flowsim has not started


class Hello(Question[Welcome]):
    node: str  # its version
    child: int | None  # its number, if a process of the run has started it
    is_late: bool  # it has run some code already, as a launcher has


class Turn(TypedDict):
    now: int
    events: list[Any]


class RealWorkStatus(TypedDict):
    """The real work that a process has left running. See `js/real/work.cjs`."""

    busy: list[str]
    dormant: list[str]
    listens: bool  # whether a database may have sent it a notification


class TurnReport(Question[Turn]):
    """Ends a turn. The answer begins the next."""

    actions: list[Any]
    real: RealWorkStatus | None


class LastReport(Question[None]):
    actions: list[Any]


class Exited(NodeAction):
    """Python adds this after the last actions of a process."""


class Spend(NodeAction):
    """The process kept its event loop busy, so its later actions happen at this time."""

    until: int
    place: str | None  # FILE:LINE of the user's code


class Spinning(NodeAction):
    """The process waits by calling setImmediate again and again, so let a millisecond pass."""


class Resume(Event):
    """Gives a process a turn in which nothing new has happened."""


class AwaitRealWork(Event):
    milliseconds: float  # of real time, after which it reports even if it has no news


class Raced(NodeAction):
    """These pieces of real work overlapped, so they could have ended in another order."""

    names: list[str]


class CpuTime(Question[float]):
    """How many milliseconds of CPU time a program and its children have used."""

    pid: int


# Timers


class SetTimer(NodeAction):
    timer: int
    due: int
    repeats: bool
    # Set if the timer is one of a BullMQ worker's own.
    chore: Kind | None = None
    worker: int = 0


class ClearTimer(NodeAction):
    timer: int


class Fire(Event):
    timer: int


# Child processes and threads that join the run. A `child` of None means the sender's parent in
# Post, and the sender itself in Kill.


class NewChild(Question[int]):
    """Asks for the number of a child that is about to be started."""


class Spawned(NodeAction):
    child: int
    pid: int | None  # None for a thread


class Post(NodeAction):
    child: int | None
    data: str


class Print(NodeAction):
    stream: Literal["stdout", "stderr"]
    data: str


class Disconnect(NodeAction):
    child: int


class Kill(NodeAction):
    child: int | None
    signal: str


class RanProgram(NodeAction):
    """It has started a program that stays outside the run."""


class Signal(Event):
    signal: str


class ParentPosted(Event):
    data: str


class ParentDisconnected(Event):
    pass


class ChildPosted(Event):
    child: int
    data: str


class ChildPrinted(Event):
    child: int
    stream: Literal["stdout", "stderr"]
    data: str


class ChildExited(Event):
    child: int
