"""Reads one flow's jobs, with read commands only, and a page at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import orjson
import redis

from flowsim.client.codec import Json
from flowsim.client.trees import MAX_JOBS
from flowsim.errors import InputError
from flowsim.record import ENDED, FINISHED

_PAGE = 500
_FIELDS = (
    *("name", "opts", "timestamp", "processedOn", "finishedOn", "atm", "attemptsMade", "ats"),
    *("stc", "failedReason", "parent", "parentKey", "pb", "delay", "priority"),
)
_BEFORE_ACTIVE = ("waiting-children", "delayed", "prioritized")
_COLLECTIONS = ("dependencies", "processed", "failed", "unsuccessful")
_MOST_FAILURES_TO_SEARCH = 20_000
_MOST_PAGES_TO_FIND_A_PREFIX = 200
_MOST_REREADS = 20


@dataclass(eq=False)
class LiveQueue:
    prefix: str
    name: str
    meta: dict[str, str] = field(default_factory=dict)
    has_live_worker: bool = False  # one has checked for stalled jobs lately

    @property
    def base(self) -> str:
        return f"{self.prefix}:{self.name}:"


@dataclass(eq=False)
class LiveJob:
    queue: LiveQueue
    id: str
    state: str = "removed"
    fields: dict[str, str] = field(default_factory=dict)
    is_locked: bool = False
    children: list["LiveJob"] = field(default_factory=list)
    listed_in: str | None = None  # which of its parent's collections
    listed_with: str | None = None  # the value or the reason that is stored there

    @property
    def key(self) -> str:
        return self.queue.base + self.id

    def number(self, *names: str) -> int:
        return next((int(float(self.fields[name])) for name in names if self.fields.get(name)), 0)

    def json(self, name: str) -> Json:
        value = orjson.loads(self.fields.get(name) or "{}")
        return value if isinstance(value, dict) else {}


def _pages(items: Iterable[Any]) -> Iterator[list[Any]]:
    rest = iter(items)
    while page := list(islice(rest, _PAGE)):
        yield page


def _read_too_early(parent: LiveJob) -> list[LiveJob]:
    """A running flow moves on while it is read, so a family's states may not fit together."""
    pending = [child for child in parent.children if child.state not in ENDED]
    if parent.state != "waiting-children":
        return pending
    has_failure = any(child.state == "failed" for child in parent.children)
    return [parent] if has_failure or not pending else []


class Reader:
    def __init__(self, client: redis.Redis, with_data: bool) -> None:
        self._client: Any = client
        self._fields = (*_FIELDS, *("data", "returnvalue") * with_data)
        self._queues: dict[str, LiveQueue] = {}
        self._jobs: dict[str, LiveJob] = {}

    def flow_of(self, prefix: str, queue: str, job_id: str, where: str) -> list[LiveJob]:
        """The jobs of the flow that this one is in, from the root down."""
        job = self._job(self._queue(prefix, queue), job_id)
        self._read([job])
        if job.state == "removed":
            raise self._missing(job, where)
        while (parent := self._parent_of(job)) is not None:
            parent.children.append(job)
            job = parent
        jobs = self._descend([job])
        jobs += self._descend(self._detached_failures(jobs))
        for _ in range(_MOST_REREADS):
            stale = [job for parent in jobs for job in _read_too_early(parent)]
            before = [job.state for job in stale]
            self._read(stale)
            if before == [job.state for job in stale]:
                break
        return jobs

    def _queue(self, prefix: str, name: str) -> LiveQueue:
        if (base := f"{prefix}:{name}:") not in self._queues:
            meta = self._client.hgetall(base + "meta")
            is_served = bool(self._client.exists(base + "stalled-check"))
            self._queues[base] = LiveQueue(prefix, name, meta, is_served)
        return self._queues[base]

    def _job(self, queue: LiveQueue, job_id: str) -> LiveJob:
        if len(self._jobs) >= MAX_JOBS:
            raise InputError(f"the flow has over {MAX_JOBS:,} jobs, which is the limit.")
        return self._jobs.setdefault(queue.base + job_id, LiveJob(queue, job_id))

    def _job_at(self, key: str) -> LiveJob:
        """Prefixes and ids may hold colons, so the split is where there is a queue."""
        bases = [key[: at + 1] for at, character in enumerate(key) if character == ":"][1:]
        base = next(filter(self._queues.__contains__, bases), None) or next(
            (base for base in bases if self._client.exists(base + "meta")), bases[-1]
        )
        prefix, _, name = base[:-1].rpartition(":")
        return self._job(self._queue(prefix, name), key[len(base) :])

    def _parent_of(self, job: LiveJob) -> LiveJob | None:
        key = job.fields.get("parentKey")
        if key is None or key in self._jobs:  # BullMQ allows a ring
            return None
        self._read([parent := self._job_at(key)])
        return None if parent.state == "removed" else parent

    def _read(self, jobs: Sequence[LiveJob]) -> None:
        by_queue: dict[LiveQueue, list[LiveJob]] = {}
        for job in jobs:
            by_queue.setdefault(job.queue, []).append(job)
        for queue, its_jobs in by_queue.items():
            for page in _pages(its_jobs):
                self._read_page(queue, page)

    def _read_page(self, queue: LiveQueue, jobs: Sequence[LiveJob]) -> None:
        # Each state is read before those that follow it, so a job that moves on is not missed.
        pipeline, ids = self._client.pipeline(transaction=False), [job.id for job in jobs]
        for state in _BEFORE_ACTIVE:
            pipeline.zmscore(queue.base + state, ids)
        scores = pipeline.execute()
        active = self._active_ids(queue)
        for state in FINISHED:
            pipeline.zmscore(queue.base + state, ids)
        pipeline.mget([f"{job.key}:lock" for job in jobs])
        *finishes, locks = pipeline.execute()
        for job in jobs:
            pipeline.hmget(job.key, self._fields)
        for at, values in enumerate(pipeline.execute(raise_on_error=False)):
            if isinstance(values, Exception) and "WRONGTYPE" not in str(values):
                raise values
            job = jobs[at]
            pairs = zip(self._fields, values, strict=True) if isinstance(values, list) else ()
            job.fields = {name: value for name, value in pairs if value is not None}
            job.is_locked = locks[at] is not None
            job.state = "active" if job.is_locked or job.id in active else "waiting"
            for state, found in zip((*_BEFORE_ACTIVE, *FINISHED), scores + finishes, strict=True):
                if found[at] is not None and (state in FINISHED or job.state == "waiting"):
                    job.state = state
            if "timestamp" not in job.fields:
                job.state = "removed"

    def _active_ids(self, queue: LiveQueue) -> set[str]:
        ids: list[str] = []
        while page := self._client.lrange(queue.base + "active", len(ids), len(ids) + _PAGE - 1):
            ids += page
        return set(ids)

    def _descend(self, tops: list[LiveJob]) -> list[LiveJob]:
        found, level = list(tops), tops
        placed = {child for job in self._jobs.values() for child in job.children}
        while level:
            for parent, collection in self._filled_collections(level):
                for key, value in self._members(parent.key, collection):
                    child = self._job_at(key)
                    child.listed_in, child.listed_with = collection, value
                    if child not in placed and child not in tops:
                        placed.add(child)
                        parent.children.append(child)
            level = [child for parent in level for child in parent.children]
            self._read(level)
            found += level
        return found

    def _filled_collections(self, jobs: Sequence[LiveJob]) -> Iterator[tuple[LiveJob, str]]:
        for page in _pages(job for job in jobs if job.state != "removed"):
            pipeline = self._client.pipeline(transaction=False)
            for job in page:
                pipeline.exists(*(f"{job.key}:{name}" for name in _COLLECTIONS))
            for job, count in zip(page, pipeline.execute(), strict=True):
                yield from ((job, name) for name in _COLLECTIONS if count)

    def _members(self, key: str, collection: str) -> list[tuple[str, str | None]]:
        """Sorted, since a scan's order differs from server to server."""
        client, name = self._client, f"{key}:{collection}"
        if collection == "dependencies":
            return sorted((key, None) for key in set(client.sscan_iter(name, count=_PAGE)))
        if collection == "unsuccessful":
            return sorted((key, None) for key in dict(client.zscan_iter(name, count=_PAGE)))
        is_wanted = collection == "failed" or "returnvalue" in self._fields
        pairs = client.hscan_iter(name, count=_PAGE)
        return sorted({key: value if is_wanted else None for key, value in pairs}.items())

    def _detached_failures(self, jobs: Sequence[LiveJob]) -> list[LiveJob]:
        """A parent keeps no trace of a child that failed with removeDependencyOnFailure."""
        found, since = [], jobs[0].number("timestamp")
        for queue in list(self._queues.values()):
            failed = queue.base + "failed"
            first = self._client.zcount(failed, "-inf", f"({since}")
            for start in range(first, first + _MOST_FAILURES_TO_SEARCH, _PAGE):
                if not (ids := self._client.zrange(failed, start, start + _PAGE - 1)):
                    break
                ids = [job_id for job_id in ids if queue.base + job_id not in self._jobs]
                pipeline = self._client.pipeline(transaction=False)
                for job_id in ids:
                    pipeline.hget(queue.base + job_id, "parentKey")
                for job_id, key in zip(ids, pipeline.execute(), strict=True):
                    if (parent := self._jobs.get(key)) and parent.state != "removed":
                        found.append(self._job(queue, job_id))
                        parent.children.append(found[-1])
        self._read(found)
        return found

    def _missing(self, job: LiveJob, where: str) -> InputError:
        queue = job.queue
        if queue.meta or self._client.exists(queue.base + "id"):
            return InputError(
                f"queue {queue.name!r} on {where} has no job {job.id!r}. Check the id; if the job"
                " has been removed, give another job of its flow."
            )
        problem = f"{where} has no queue {queue.name!r} with the prefix {queue.prefix!r}."
        cursor, ending = 0, f":{queue.name}:meta"
        for _ in range(_MOST_PAGES_TO_FIND_A_PREFIX):
            cursor, keys = self._client.scan(cursor, match="*:meta", count=_PAGE)
            for key in keys:
                if key.endswith(ending):
                    return InputError(f"{problem} Did you mean the prefix {key[: -len(ending)]!r}?")
            if not cursor:
                break
        return InputError(f"{problem} Check the queue's name, the prefix and the URL's database.")
