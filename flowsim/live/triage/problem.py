"""One finding of a triage, which may concern many jobs."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

MOST_ROOTS = 5

# What is stuck never goes on unless someone acts, and what is waiting goes on by itself. `unknown`
# is for a server on which that cannot be judged.
Status = Literal["stuck", "unknown", "warning", "waiting"]


class RootJob(NamedTuple):
    prefix: str
    queue: str
    id: str


@dataclass
class Problem:
    status: Status
    kind: str
    queue: str | None  # None if it concerns the whole server
    jobs: int
    message: str
    remedy: str
    flows: int | None = None  # counted only for what is stuck
    oldest_age: int | None = None  # milliseconds since the oldest of its flows was added
    until: int | None = None  # when the wait should end, in milliseconds since 1970
    roots: list[RootJob] = field(default_factory=list)  # of a few of its flows, oldest first
    chain: str | None = None
    example: str | None = None  # the id of a stuck job in the oldest flow, which the chain ends at
