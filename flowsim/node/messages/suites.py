"""Messages between a test file and its simulation."""

from typing import Any, Literal

from flowsim.node.messages.kinds import Event, NodeAction, Question
from flowsim.node.messages.turns import Welcome


class OpenFile(Question[Welcome | str]):
    """A test file's first message. A string for an answer says what is wrong."""

    node: str  # its version
    file: str
    # The user's options, which have not been checked yet.
    seed: Any
    allow: Any
    start: Any


class BeganTest(NodeAction):
    """A test or a hook has begun."""


class EndedFile(NodeAction):
    """The process stays for another test file. The clock should rest until then."""


class Allow(Question[int | str]):
    """Allows one more address. The answer is the run's epoch, or what is wrong."""

    address: Any


class CallApi(NodeAction):
    """A test has called a method of `sim`."""

    call: int
    method: Literal[
        "advance", "settle", "explain", "save", "outage", "restartRedis", "failover", "limitMemory"
    ]
    arguments: list[Any]


class WhyIdle(Question[str]):
    pass


class WhyFailed(Question[str]):
    since: int


class ApiReturned(Event):
    call: int
    value: Any
    error: str | None


class Idle(Event):
    """Nothing more can happen in the simulation, until the process does something."""


class FailTest(Event):
    message: str
    is_endless: bool = False  # then its timers are stopped too
