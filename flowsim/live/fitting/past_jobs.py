"""Joins a queue's events and hashes into one history for each job."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from flowsim.live.events import FAILED_BY_A_CHILD, StreamEvent
from flowsim.live.fitting.sources import Source
from flowsim.live.live_queues import LiveQueue
from flowsim.live.reader import LiveJob
from flowsim.live.translation import Assumptions
from flowsim.record.format import FINISHED

_MOST_NAMES = 20
_VARYING_PART = re.compile(r"[\w.+-]+@[\w.-]+|[0-9a-f]{8}-[0-9a-f-]{27}|[^\W_]*\d[^\W_]*")
_LEAST_JOBS_FOR_A_NAME = 3
# A delayed job starts late even on a free worker: Redis ends a blocking read only `hz` times a
# second. So it counts as waiting only once it is this many milliseconds overdue.
_LATEST_WAKE_UP = 1000

# An attempt is `parked` if it ends by waiting for children, and `cut` if it does not show how long
# the processor takes: it stalled, or was failed for a child without being run.
Ending = Literal["completed", "retried", "failed", "parked", "cut"]
_ENDINGS: dict[str, Ending] = {
    "completed": "completed",
    "failed": "failed",
    "delayed": "retried",
    "waiting": "retried",
    "waiting-children": "parked",
}


class Kind(NamedTuple):
    """The jobs of one name in one queue."""

    queue: LiveQueue
    name: str


class PastAttempt(NamedTuple):
    ready: int | None  # since when it could have started, if that is known
    start: int
    end: int
    ending: Ending
    backoff: int = 0


@dataclass(eq=False, slots=True)
class PastJob:
    kind: Kind
    id: str
    added: int
    live: LiveJob | None = None  # its hash, if that was kept
    position: int | None = None  # of its `added` event in the stream; None if that was trimmed
    attempts: list[PastAttempt] = field(default_factory=list)  # a hash shows only the last
    running_since: int | None = None  # the start of an attempt that had not ended
    delay: int = 0
    finished: int | None = None
    has_failed: bool = False
    is_failed_by_child: bool = False
    is_parent: bool = False
    released: int | None = None  # when it last left waiting-children
    parent: "PastJob | None" = None
    children: list["PastJob"] = field(default_factory=list)

    @property
    def is_scheduled(self) -> bool:
        """Whether a job scheduler, or a repeatable job, added it."""
        return self.id.startswith("repeat:")

    @property
    def parent_key(self) -> str | None:
        return self.live.fields.get("parentKey") if self.live else None

    @property
    def adds_children(self) -> bool:
        """Whether it added its children while it ran."""
        if self.position is not None or self.live is None:
            return any(attempt.ending == "parked" for attempt in self.attempts)
        has_extra_start = self.live.number("ats") > max(self.live.attempts_made, 1)
        return has_extra_start and bool(self.children)


def past_jobs(source: Source, assumed: Assumptions) -> list[PastJob]:
    """The history of each of a queue's jobs, in the order in which they were added."""
    jobs, latest = _from_events(source.queue, source.events)
    for job in jobs:
        job.live = source.jobs.get(job.id) if latest[job.id] is job else None
    jobs += (_from_hash(live) for live in source.jobs.values() if live.id not in latest)
    for job in jobs:
        # A scheduler adds each job one period early, with a delay.
        if job.is_scheduled:
            job.added, job.delay = job.added + job.delay, 0
        if job.live and job.finished is None:
            job.running_since = source.running.get(job.id)
    _pool_names(jobs, assumed)
    # A scheduler's jobs get a name of their own, since they do not multiply with the load.
    unscheduled = {job.kind for job in jobs if not job.is_scheduled}
    for job in jobs:
        if job.is_scheduled and job.kind in unscheduled:
            job.kind = job.kind._replace(name=f"{job.kind.name} (scheduled)")
    return sorted(jobs, key=lambda job: job.added)


def _from_events(
    queue: LiveQueue, events: Iterable[StreamEvent]
) -> tuple[list[PastJob], dict[str, PastJob]]:
    """Rebuilds jobs from events. Also returns the last job with each id, since ids are reused."""
    jobs: list[PastJob] = []
    latest: dict[str, PastJob] = {}
    ready: dict[PastJob, int] = {}
    running: dict[PastJob, int] = {}
    for position, event in enumerate(events):
        if event.kind == "added":
            jobs.append(PastJob(Kind(queue, event.name or ""), event.job, event.time))
            jobs[-1].position, latest[event.job] = position, jobs[-1]
        if (job := latest.get(event.job)) is None:
            continue
        if event.kind == "active":
            running[job] = event.time
        elif event.kind == "stalled" and job.attempts:
            job.attempts[-1] = job.attempts[-1]._replace(ending="cut")
        elif event.kind in _ENDINGS:
            if job in running:
                ending = "cut" if event.blames_child else _ENDINGS[event.kind]
                backoff = max(event.due - event.time, 0) if event.due else 0
                start = running.pop(job)
                job.attempts.append(
                    PastAttempt(ready.pop(job, None), start, event.time, ending, backoff)
                )
            elif event.due and not job.attempts:
                job.delay = max(event.due - event.time, 0)
            _note_move(job, event)
            if event.kind in ("waiting", "delayed"):
                at = event.due + _LATEST_WAKE_UP if event.due else event.time
                ready[job] = min(ready.get(job, at), at)
    return jobs, latest


def _note_move(job: PastJob, event: StreamEvent) -> None:
    if event.kind == "waiting-children":
        job.is_parent, job.released = True, None
    elif job.is_parent and job.released is None:
        job.released = event.time
    if event.kind in FINISHED:
        job.finished, job.has_failed = event.time, event.kind == "failed"
        job.is_failed_by_child = event.blames_child


def _from_hash(live: LiveJob) -> PastJob:
    job = PastJob(Kind(live.queue, live.fields.get("name", "")), live.id, live.number("timestamp"))
    job.live, job.delay = live, int(live.json("opts").get("delay") or 0)
    if live.state in FINISHED and "finishedOn" in live.fields:
        job.finished, job.has_failed = live.number("finishedOn"), live.state == "failed"
        reason = live.fields.get("failedReason", "")
        job.is_failed_by_child = job.has_failed and bool(FAILED_BY_A_CHILD.fullmatch(reason))
        if (start := live.number("processedOn")) and not job.is_failed_by_child:
            due = job.added + job.delay + _LATEST_WAKE_UP if job.delay else job.added
            ready = due if live.attempts_made <= 1 else None
            ending: Ending = "failed" if job.has_failed else "completed"
            job.attempts.append(PastAttempt(ready, start, max(job.finished, start), ending))
    return job


def _pool_names(jobs: Sequence[PastJob], assumed: Assumptions) -> None:
    """Merges names that differ only in an id or an address, and calls the rare ones `other`.

    Such names would put users' data into the model, and make too many kinds of job.
    """
    names = Counter(job.kind.name for job in jobs)
    general = {
        name: _VARYING_PART.sub("N", name)
        if len(names) > _MOST_NAMES or count < _LEAST_JOBS_FOR_A_NAME
        else name
        for name, count in names.items()
    }
    counts = Counter(general[job.kind.name] for job in jobs)
    common = set(counts)
    if len(counts) > _MOST_NAMES:
        common = {
            n for n, count in counts.most_common(_MOST_NAMES) if count >= _LEAST_JOBS_FOR_A_NAME
        }
    for job in jobs:
        name = general[job.kind.name] if general[job.kind.name] in common else "other"
        if name != job.kind.name:
            job.kind = job.kind._replace(name=name)
            assumed[
                "Names that differ only in an id are one name with N, and rare ones are `other`"
            ] += 1
