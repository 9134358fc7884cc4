"""Messages between a test file and its simulation."""

from typing import Any, Literal

from flowsim.node.messages.base import Action, Event, Question
from flowsim.node.messages.turns import Welcome


class OpenFile(Question[Welcome | str]):
    """A test file's first message. A string for an answer says what is wrong."""

    node: str  # its version
    file: str
    seed: int
    allow: list[str]
    start: str | None


class BeganTest(Action):
    """A test or a hook has begun."""


class Allow(Question[int | str]):
    """Allows one more address. The answer is the run's epoch, or what is wrong."""

    address: Any


class CallApi(Action):
    """A test has called a method of the global `flowsim`."""

    call: int
    method: Literal["outage", "explain", "save"]
    argument: Any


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
