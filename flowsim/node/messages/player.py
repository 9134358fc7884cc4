"""Messages between a scenario and `player/player.cjs`. Users' values travel as JSON text."""

from typing import Any

from flowsim.node.messages.kinds import Event, NodeAction, Question


class Begin(Event):
    """A run begins, in a process that may have served earlier ones."""

    epoch: int


class Request(Event):
    request: int
    name: str  # one of the `requests` in player.cjs
    args: list[Any]


class Settled(NodeAction):
    request: int
    value: str
    error: str | None


class ProcessorCalled(NodeAction):
    job: int  # the number by which Python refers to the Job object
    job_id: str
    attempts_made: int


class Finish(Event):
    job: int
    start: int
    text: str  # the processor's value, or the message of its error
    error_class: str | None


class WorkerFailedJob(NodeAction):
    """A worker is failing a job by itself, such as on losing its lock."""

    job_id: str
    message: str
    start: int | None
    skips_processor: bool


class Jitter(Question[float]):
    job_id: str


class UnhandledRejection(NodeAction):
    message: str


class CannotLoad(NodeAction):
    message: str


class Reset(Event):
    """The run is over, and the process is kept for the next."""
