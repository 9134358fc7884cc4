"""All that a run leaves behind: flat and picklable. Rows name a job by its index in `jobs`."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Outcome = Literal["completed", "failed", "stuck", "unfinished"]

# time, job, from, to, worker, attempt, reason, script
TransitionRow = tuple[int, int, str | None, str, str | None, int, str | None, str]
# time, job, event
EventRow = tuple[int, int, str]


class JobRow(NamedTuple):
    id: str
    name: str
    queue: str
    prefix: str
    parent: int | None
    state: str
    attempts_made: int
    failed_reason: str | None
    return_json: str | None
    last_finish: str | None


class CallRow(NamedTuple):
    time: int
    target: str
    call: str
    result: Any
    error: str | None


class ErrorRow(NamedTuple):
    time: int
    job: int
    worker: str
    attempt: int
    error: str
    traceback: str | None


class FaultRow(NamedTuple):
    time: int
    target: str
    fault: str
    until: int | None


@dataclass(frozen=True, repr=False)
class Record:
    seed: int
    scripts: str
    outcome: Outcome
    stop_reason: str | None
    endless: bool
    end_time: int
    jobs: list[JobRow]
    transitions: list[TransitionRow]
    events: list[EventRow]
    calls: list[CallRow]
    errors: list[ErrorRow]
    faults: list[FaultRow]
