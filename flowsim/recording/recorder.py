"""Turns the writes that an engine notes into state changes and events.

Neither source is enough alone: some moves emit no event, and a job that is removed as it
finishes never enters the completed or failed set.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from sys import intern
from typing import Any, Literal

from flowsim.record import (
    EPOCH,
    BlockRow,
    DropRow,
    EventRow,
    HoldRow,
    RefusalRow,
    RemovalRow,
    SignalRow,
    SlotsRow,
    TransitionRow,
)
from flowsim.store.base import Engine

_STATE_OF_KEY = {
    "wait": "waiting",
    "prioritized": "prioritized",
    "delayed": "delayed",
    "waiting-children": "waiting-children",
    "active": "active",
    "marker": "",  # not a state, but it wakes workers
}

_ALSO_IN_STATE_KEYS = frozenset(["waiting", "active", "waiting-children"])
_REMOVE_ONE_BY_ONE = frozenset(["removeJob", "removeUnprocessedChildren"])
_MANY_JOBS = 100

PENDING, PROCESSED, IGNORED = 1, 2, 4


class QueueTrace:
    def __init__(self, prefix: str, name: str) -> None:
        self.prefix = prefix
        self.name = name
        self.base = f"{prefix}:{name}:"
        self.jobs: dict[str, JobTrace] = {}
        self.counts: dict[str | None, int] = defaultdict(int)
        self.on_next_change: Callable[[], None] | None = None

    def changed(self) -> None:
        if (listener := self.on_next_change) is not None:
            self.on_next_change = None
            listener()


class JobTrace:
    """What is known of one job id, kept after Redis has forgotten it."""

    __slots__ = (
        *("attempts_made", "children", "finish", "finish_rank", "generation", "policy", "id"),
        *("index", "lives", "name", "parent", "payload", "position", "queue", "reason", "starts"),
        *("state", "worker", "options"),
    )

    def __init__(self, index: int, queue: QueueTrace, job_id: str) -> None:
        self.index = index
        self.queue = queue
        self.id = job_id
        self.name = ""
        self.state: str | None = None
        self.parent: JobTrace | None = None
        self.children: Children | None = None
        self.position = 0  # among its parent's children
        self.policy: str | None = None
        self.options = "{}"  # as stored
        self.lives = 0  # how often this id has been added
        self.generation = 0  # how many processors in a row it took to add this job
        self.starts = 0
        self.attempts_made = 0
        self.worker: str | None = None
        self.reason: str | None = None  # why it is about to leave `active`
        self.finish: str | None = None  # how it last finished
        self.finish_rank = 0
        self.payload: str | None = None  # the last finish's JSON value or failure reason

    @property
    def key(self) -> str:
        return self.queue.base + self.id

    def attach_to(self, parent: "JobTrace", policy: str | None) -> None:
        children = parent.children = parent.children or Children()
        if self.parent is not parent:
            self.parent, self.position = parent, len(children.jobs)
            children.jobs.append(self)
            children.hints.append(0)
        self.policy = policy
        children.hints[self.position] |= PROCESSED if self.state == "completed" else PENDING


class Children:
    """All that were ever attached to a parent, in order.

    Each has bits for the parent's collections that it may be in, so paging can skip the rest.
    """

    __slots__ = ("hints", "jobs")

    def __init__(self) -> None:
        self.jobs: list[JobTrace] = []
        self.hints = bytearray()

    def note(self, child: JobTrace, state: str) -> None:
        hint = self.hints[child.position]
        if state == "completed":
            hint = hint & ~PENDING | PROCESSED
        elif state == "failed":
            hint = hint & ~PENDING | IGNORED if child.policy else hint
        else:
            hint = hint & ~PENDING if state == "removed" else hint | PENDING
        self.hints[child.position] = hint


class Recorder:
    def __init__(self, engine: Engine) -> None:
        self.jobs: list[JobTrace] = []
        self.transitions: list[TransitionRow] = []
        self.events: list[EventRow] = []
        self.delays: list[tuple[int, int, int]] = []
        self.drops: list[DropRow] = []
        self.blocks: list[BlockRow] = []
        self.holds: list[HoldRow] = []
        self.removals: list[RemovalRow] = []
        self.slots: list[SlotsRow] = []
        self.refusals: list[RefusalRow] = []
        self.signals: list[SignalRow] = []
        self.queue_defaults: dict[str, dict[str, Any]] = {}
        self._last_holds: dict[tuple[QueueTrace, str], int] = {}
        self.added_jobs = self.finished_jobs = self._removed_jobs = 0
        self.fetcher: str | None = None  # the worker whose script is running
        self.generation = 0  # of the jobs that are being added
        self.on_move: Callable[[JobTrace, str], None] | None = None
        self._engine = engine
        self._writes = engine.writes
        self._queues: dict[str, QueueTrace] = {}
        self._streams: dict[str, QueueTrace] = {}
        self._containers: dict[str, tuple[QueueTrace, str]] = {}

    @property
    def live_jobs(self) -> int:
        return len(self.jobs) - self._removed_jobs

    def follow(self, prefix: str, name: str) -> QueueTrace:
        queue = QueueTrace(prefix, name)
        containers = {queue.base + key: (queue, state) for key, state in _STATE_OF_KEY.items()}
        self._queues[queue.base] = queue
        self._streams[queue.base + "events"] = queue
        self._containers.update(containers)
        self._engine.watch([queue.base + "events", *containers])
        return queue

    def job_at(self, key: str) -> JobTrace | None:
        """The job with this key. Prefixes and ids may hold colons, so each split is tried."""
        end = len(key)
        while (end := key.rfind(":", 0, end)) >= 0:
            queue = self._queues.get(key[: end + 1])
            if queue is not None and (job := queue.jobs.get(key[end + 1 :])):
                return job
        return None

    def hold(
        self, queue: QueueTrace, cause: Literal["rate limit", "paused"], now: int, end: int | None
    ) -> None:
        """Note that a queue gives out no jobs from now until `end`, which may be now."""
        last = self._last_holds.get((queue, cause))
        if last is not None and ((until := self.holds[last].end) is None or until > now):
            self.holds[last] = self.holds[last]._replace(end=end)
        elif end != now:
            self._last_holds[queue, cause] = len(self.holds)
            self.holds.append(HoldRow(queue.base[:-1], cause, now, end))

    def absorb(self, time: int, script: str) -> None:
        """Take in one script's writes. Events go first, so a finish precedes its effects."""
        entries, changes, events = self._writes.entries, self._writes.changes, self.events
        for stream, event, job_id, detail in entries:
            if job_id is None or event == "cleaned":  # which comes with a count
                continue
            queue, event = self._streams[stream], intern(event)
            if (job := queue.jobs.get(job_id)) is None:
                job = queue.jobs[job_id] = JobTrace(len(self.jobs), queue, job_id)
                self.jobs.append(job)
            events.append((time, job.index, event))
            if event in _ALSO_IN_STATE_KEYS:
                continue
            if event == "added":
                job.name = intern(detail)
                job.lives += 1
                self.added_jobs += 1
                job.generation = self.generation
                job.attempts_made = 0
            elif event == "completed" or event == "failed":
                self._finish(job, event, detail)
                self._move(job, event, time, script)
            elif event == "stalled":
                job.reason = event
            elif event == "delayed":
                self.delays.append((time, job.index, int(float(detail)) - EPOCH))
        if script in _REMOVE_ONE_BY_ONE and len(changes) > _MANY_JOBS:
            self._note_removal(time, [key for key, member in changes if member is None])
        for key, member in changes:
            if member is None:
                gone = self.job_at(key)
                if gone is not None and gone.state != "removed":
                    self._removed_jobs += 1
                    self._move(gone, "removed", time, script)
                continue
            queue, state = self._containers[key]
            if not state:
                queue.changed()
            elif (job := queue.jobs[member]).state != state:
                self._move(job, state, time, script)
        entries.clear()
        changes.clear()

    def _note_removal(self, time: int, keys: list[str]) -> None:
        """Children come in hash order, so each is found half way along what is left of its list."""
        gone = [job for job in map(self.job_at, keys) if job and job.state == "waiting"]
        scanned = sum(
            count * (2 * queue.counts["waiting"] - count) // 4
            for queue, count in Counter(job.queue for job in gone).items()
        )
        if gone:
            parent = gone[-1].parent or gone[-1]
            self.removals.append(RemovalRow(time, parent.index, len(gone), scanned))

    def _finish(self, job: JobTrace, state: str, payload: str) -> None:
        if job.finish is None:
            self.finished_jobs += 1
        job.finish = state
        job.finish_rank = len(self.transitions)
        job.payload = "null" if payload == "null" else payload  # one object for the commonest
        job.reason = payload if state == "failed" else None
        job.attempts_made += 1

    def _move(self, job: JobTrace, state: str, time: int, script: str) -> None:
        if (before := job.state) == "removed":
            before = None
            self._removed_jobs -= 1
        worker = reason = None
        if state == "active":
            job.starts += 1
            worker = job.worker = self.fetcher
        elif before == "active":
            worker, reason = job.worker, job.reason
        job.reason = None
        self.transitions.append(
            (time, job.index, before, state, worker, job.starts, reason, script)
        )
        queue = job.queue
        queue.counts[job.state] -= 1
        queue.counts[state] += 1
        job.state = state
        if state != "active" and job.parent is not None and job.parent.children is not None:
            job.parent.children.note(job, state)
        if self.on_move is not None:
            self.on_move(job, state)
        if queue.on_next_change is not None:
            queue.changed()
