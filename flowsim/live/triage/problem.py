"""One finding of a triage, which may concern many jobs."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

MOST_ROOTS = 5


class RootJob(NamedTuple):
    prefix: str
    queue: str
    id: str


@dataclass
class Problem:
    # A stuck job never finishes unless someone acts, and a waiting one goes on by itself.
    status: Literal["stuck", "warning", "waiting"]
    kind: str
    queue: str
    jobs: int
    message: str
    remedy: str
    flows: int | None = None  # counted only for what is stuck
    oldest_age: int | None = None  # milliseconds since the oldest of its flows was added
    until: int | None = None  # when the wait should end, in milliseconds since 1970
    roots: list[RootJob] = field(default_factory=list)  # of a few of its flows, oldest first
    chain: str | None = None
