"""Messages between a scenario and `player/player.cjs`. Users' values travel as JSON text."""

from typing import Any

from flowsim.node.messages.base import Action, Event, Question


class Begin(Event):
    """A run begins, in a process that may have served earlier ones."""

    epoch: int


class Request(Event):
    request: int
    name: str  # one of the `requests` in player.cjs
    args: list[Any]


class Settled(Action):
    request: int
    value: str
    error: str | None


class Processing(Action):
    job: int  # the number by which Python refers to the Job object
    job_id: str
    attempts_made: int


class Finish(Event):
    job: int
    start: int
    text: str  # the processor's value, or the message of its error
    error_class: str | None


class WorkerFailedJob(Action):
    """A worker is failing a job by itself, such as on losing its lock."""

    job_id: str
    message: str
    start: int | None
    skips_processor: bool


class Jitter(Question[float]):
    job_id: str


class UnhandledRejection(Action):
    message: str


class CannotLoad(Action):
    message: str


class Reset(Event):
    """The run is over, and the process is kept for the next."""
