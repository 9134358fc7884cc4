"""Reads jobs from a live server, and the flow that a job is in."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from flowsim.client.codec import Json, from_json
from flowsim.client.tree_validation import MAX_JOBS
from flowsim.live.live_queues import LiveQueue, LiveQueues
from flowsim.live.live_server import PAGE, LiveServer, pages
from flowsim.record.format import ENDED, FINISHED
from flowsim.results.history import grouped
from flowsim.support.bullmq_constants import due_at
from flowsim.support.errors import InputError
from flowsim.support.option_names import POLICIES

FIELDS = (
    *("name", "opts", "timestamp", "processedOn", "finishedOn", "atm", "attemptsMade", "ats"),
    *("stc", "failedReason", "parent", "parentKey", "pb", "delay", "priority"),
)
_BEFORE_ACTIVE = ("waiting-children", "delayed", "prioritized")
_COLLECTIONS = {
    "dependencies": "SSCAN",
    "processed": "HSCAN",
    "failed": "HSCAN",
    "unsuccessful": "ZSCAN",
}
_MOST_FAILURES_TO_SEARCH = 100_000
_MOST_REREADS = 20
# An escaped backslash, a surrogate pair, or (in the group) half of a pair.
_ESCAPE = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.IGNORECASE)


def read_json(text: str) -> Any:
    """Parses JSON that JavaScript wrote. Half of a surrogate pair becomes U+FFFD."""
    return from_json(_ESCAPE.sub(lambda match: "\ufffd" if match[1] else match[0], text))


@dataclass(eq=False, slots=True)
class LiveJob:
    queue: LiveQueue
    id: str
    state: str = "removed"
    fields: dict[str, str] = field(default_factory=dict)
    is_locked: bool = False
    due: int | None = None  # when a delayed job may start
    children: list["LiveJob"] = field(default_factory=list)
    listed_in: str | None = None  # which of its parent's collections of children holds it
    listed_with: str | None = None  # the value or the reason that is stored there

    @property
    def key(self) -> str:
        return self.queue.base + self.id

    @property
    def attempts_made(self) -> int:
        """How many attempts have ended. BullMQ 4 stores the number that have started."""
        if "atm" in self.fields or "ats" in self.fields:
            return self.number("atm")
        return max(self.number("attemptsMade") - (self.state == "active"), 0)

    @property
    def policy(self) -> str | None:
        """The option that says what its failure does to its parent."""
        flags = self.json("opts") | self.json("parent")
        return next((name for name, flag in POLICIES.items() if flags.get(flag)), None)

    @property
    def ignored_policy(self) -> str | None:
        """A failure policy that its version of BullMQ lacks. BullMQ abbreviates those it knows."""
        return None if self.policy else next(filter(self.json("opts").get, POLICIES), None)

    def number(self, name: str) -> int:
        return int(float(self.fields.get(name) or 0))

    def json(self, name: str) -> Json:
        value = read_json(self.fields[name]) if self.fields.get(name) else {}
        return value if isinstance(value, dict) else {}


def is_lost(job: LiveJob) -> bool:
    """Whether its keys are gone while its parent still waits for it."""
    return job.state == "removed" and job.listed_in == "dependencies"


def parents_among(lost: Sequence[LiveJob]) -> list[LiveJob]:
    """The lost jobs that were parents, as `waiting-children` or their keys of children show."""
    if not lost:
        return []
    ask_all = lost[0].queue.server.ask_all
    listed = ask_all(("ZSCORE", job.queue.base + "waiting-children", job.id) for job in lost)
    kept = ask_all(("EXISTS", *(f"{job.key}:{name}" for name in _COLLECTIONS)) for job in lost)
    return [job for job, score, n in zip(lost, listed, kept, strict=True) if n or score is not None]


def by_queue(jobs: Iterable[LiveJob]) -> dict[LiveQueue, list[LiveJob]]:
    return dict(grouped(jobs, attrgetter("queue")))


class JobReader:
    """Reads jobs' states and hashes, and keeps one LiveJob for each key."""

    def __init__(
        self, server: LiveServer, queues: LiveQueues, fields: Sequence[str] = FIELDS
    ) -> None:
        self.server, self.queues, self.fields = server, queues, fields
        self.jobs: dict[str, LiveJob] = {}

    def job(self, key: str) -> LiveJob:
        if key not in self.jobs:
            self.jobs[key] = LiveJob(*self.queues.split(key))
        return self.jobs[key]

    def read(self, jobs: Iterable[LiveJob]) -> None:
        """Fill in their states and their fields."""
        for queue, its_jobs in by_queue(jobs).items():
            for page in pages(its_jobs):
                self._read_states(queue, page)
                self.read_fields(page)

    def read_fields(self, jobs: Sequence[LiveJob]) -> None:
        asked = (("HMGET", job.key, *self.fields) for job in jobs)
        for job, values in zip(jobs, self.server.ask_all(asked, tolerant=True), strict=True):
            if isinstance(values, Exception) and "WRONGTYPE" not in str(values):
                raise values
            pairs = zip(self.fields, values, strict=True) if isinstance(values, list) else ()
            job.fields = {name: value for name, value in pairs if value is not None}
            if "timestamp" not in job.fields:
                job.state = "removed"

    def _read_states(self, queue: LiveQueue, jobs: Sequence[LiveJob]) -> None:
        # Each state is read before those that follow it, so a job that moves on is not missed.
        ask_all, ids = self.server.ask_all, [job.id for job in jobs]
        scores = ask_all(("ZMSCORE", queue.base + state, *ids) for state in _BEFORE_ACTIVE)
        active = set(queue.active_ids())
        scores += ask_all(("ZMSCORE", queue.base + state, *ids) for state in FINISHED)
        locks = self.server.ask("MGET", *(f"{job.key}:lock" for job in jobs))
        for at, job in enumerate(jobs):
            job.is_locked = locks[at] is not None
            job.state = "active" if job.is_locked or job.id in active else "waiting"
            for state, found in zip((*_BEFORE_ACTIVE, *FINISHED), scores, strict=True):
                if found[at] is not None and (state in FINISHED or job.state == "waiting"):
                    job.state = state
                    if state == "delayed":
                        job.due = due_at(found[at])


class FlowReader(JobReader):
    """Reads the whole flow that a job is in."""

    def __init__(self, server: LiveServer, queues: LiveQueues, with_data: bool) -> None:
        super().__init__(server, queues, (*FIELDS, "data", "returnvalue") if with_data else FIELDS)
        self.left_out: list[str] = []

    def flow_of(self, prefix: str, queue: str, job_id: str) -> list[LiveJob]:
        """The jobs of the flow that this one is in, from the root down."""
        job = LiveJob(self.queues.at(f"{prefix}:{queue}:"), job_id)
        self.jobs[job.key] = job
        self.read([job])
        if job.state == "removed":
            raise self._missing(job)
        while (parent := self._parent_of(job)) is not None:
            parent.children.append(job)
            job = parent
        jobs = self._descend([job])
        failures = self._failures_since(job.number("timestamp"))
        while detached := self._detached(failures):
            jobs += self._descend(detached)
        for _ in range(_MOST_REREADS):
            stale = [job for parent in jobs for job in _read_too_early(parent)]
            before = [job.state for job in stale]
            self.read(stale)
            if before == [job.state for job in stale]:
                break
        for parent in jobs:
            for child in filter(is_lost, parent.children):
                if not self.server.ask("SISMEMBER", f"{parent.key}:dependencies", child.key):
                    child.listed_in = "processed"  # it finished and was removed meanwhile
        return jobs

    def _parent_of(self, job: LiveJob) -> LiveJob | None:
        key = job.fields.get("parentKey")
        if key is None or key in self.jobs:  # BullMQ allows a cycle of parents
            return None
        self.read([parent := self.job(key)])
        return None if parent.state == "removed" else parent

    def _descend(self, tops: list[LiveJob]) -> list[LiveJob]:
        """Reads all descendants of these jobs, and returns them after `tops`, level by level."""
        found, level = list(tops), tops
        placed = {child for job in self.jobs.values() for child in job.children} | set(tops)
        while level:
            for parent, collection, key, value in self._listed_children(level):
                child = self.job(key)
                child.listed_in, child.listed_with = collection, value
                if child not in placed:
                    placed.add(child)
                    parent.children.append(child)
            if len(self.jobs) > MAX_JOBS:
                raise InputError(f"the flow has over {MAX_JOBS:,} jobs, which is the limit.")
            level = [child for parent in level for child in parent.children]
            self.read(level)
            found += level
        return found

    def _listed_children(self, jobs: Sequence[LiveJob]) -> Iterator[tuple[LiveJob, str, str, Any]]:
        """Yields the parent, the collection, the key and the stored value of each listed child.

        They are sorted, since a scan has no fixed order.
        """
        present = [job for job in jobs if job.state != "removed"]
        asked = (("EXISTS", *(f"{job.key}:{name}" for name in _COLLECTIONS)) for job in present)
        parents = [job for job, n in zip(present, self.server.ask_all(asked), strict=True) if n]
        for name, command in _COLLECTIONS.items():
            has_values = name == "failed" or (name == "processed" and "returnvalue" in self.fields)
            found = self.server.scan_all(command, [f"{job.key}:{name}" for job in parents])
            for parent, members in zip(parents, found, strict=True):
                for member in sorted(members):
                    key, value = (member, None) if command == "SSCAN" else member
                    yield parent, name, key, value if has_values else None

    def _failures_since(self, since: int) -> dict[str, str]:
        """Maps the key of each job that has failed since a time, in any queue, to its parent's."""
        parents: dict[str, str] = {}
        for queue in self.queues.found:
            failed = queue.base + "failed"
            first = self.server.ask("ZCOUNT", failed, "-inf", f"({since}")
            for start in range(first, first + _MOST_FAILURES_TO_SEARCH, PAGE):
                if not (ids := self.server.ask("ZRANGE", failed, start, start + PAGE - 1)):
                    break
                keys = [queue.base + job_id for job_id in ids]
                found = self.server.ask_all(("HGET", key, "parentKey") for key in keys)
                parents.update(pair for pair in zip(keys, found, strict=True) if pair[1])
            else:
                self.left_out.append(
                    f"Queue {queue.name!r} has no detached child beyond its first"
                    f" {_MOST_FAILURES_TO_SEARCH:,} failures since the flow was added"
                )
        return parents

    def _detached(self, failures: dict[str, str]) -> list[LiveJob]:
        """Finds the flow's children that failed with removeDependencyOnFailure.

        Their parents no longer list them, so they are found among all failures by `parentKey`.
        """
        found = []
        for key, parent_key in failures.items():
            parent = self.jobs.get(parent_key)
            if key not in self.jobs and parent and parent.state != "removed":
                found.append(self.job(key))
                parent.children.append(found[-1])
        self.read(found)
        return found

    def _missing(self, job: LiveJob) -> InputError:
        queue, where = job.queue, self.server.label
        if queue in self.queues.found:
            return InputError(
                f"queue {queue.name!r} on {where} has no job {job.id!r}. Check the id; if the job"
                " has been removed, give another job of its flow."
            )
        problem = f"{where} has no queue {queue.name!r} with the prefix {queue.prefix!r}."
        for other in self.queues.found:
            if other.name == queue.name:
                return InputError(f"{problem} Did you mean the prefix {other.prefix!r}?")
        return InputError(f"{problem} Check the queue's name, the prefix and the URL's database.")


def _read_too_early(parent: LiveJob) -> list[LiveJob]:
    """The members of a family whose states do not fit together, since it moved as it was read."""
    pending = [child for child in parent.children if child.state not in ENDED]
    if parent.state != "waiting-children":
        return pending
    has_failure = any(child.state == "failed" for child in parent.children)
    return [parent] if has_failure or not pending else []
