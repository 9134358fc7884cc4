"""BullMQ's Queue."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from typing_extensions import TypedDict

from flowsim.client import schedulers
from flowsim.client.adding import AddCall, Entry, send
from flowsim.client.codec import Json, pairs
from flowsim.client.connection import QueueLink
from flowsim.client.flow_producer import job_as_added
from flowsim.client.javascript import MAX_SAFE_INTEGER, stringify, well_formed
from flowsim.client.job_fields import J
from flowsim.client.missing import CONNECTIONS, EVENTS, METRICS, NotModelled
from flowsim.client.options import (
    BulkJob,
    Count,
    JobOptions,
    PositiveCount,
    QueueOptions,
)
from flowsim.client.queue_getters import JobType, QueueGetters, SafeInteger, key_name
from flowsim.client.refusals import run_or_raise
from flowsim.client.schedulers import RepeatOptions, SchedulerTemplate
from flowsim.client.tree_validation import check_data
from flowsim.support.errors import BullMQError
from flowsim.support.times import PositiveTime, Time, milliseconds
from flowsim.support.validation import checked, closed

_MOST_CLEANED_AT_ONCE = 10_000


@closed
class RemoveOptions(TypedDict, total=False):
    removeChildren: bool


@closed
class BatchOptions(TypedDict, total=False):
    count: PositiveCount


@closed
class ObliterateOptions(BatchOptions, total=False):
    force: bool


@closed
class RetryJobsOptions(BatchOptions, total=False):
    state: Literal["failed", "completed"]
    timestamp: int


class Queue(QueueGetters[J]):
    def __init__(
        self, link: QueueLink, job_class: type[J], opts: QueueOptions | None = None
    ) -> None:
        super().__init__(link, job_class)
        opts = opts or {}
        self.defaultJobOptions = defaults = opts.get("defaultJobOptions", {})
        self._settings: Json = opts.get("settings", {})
        if defaults:
            self._connection.notes.queue_defaults[link.qualified_name] = dict(defaults)

    def __repr__(self) -> str:
        return f"<Queue {self.qualifiedName!r}>"

    # Adding

    @checked
    def add(self, name: str, data: Any = ..., opts: JobOptions | None = None) -> J:
        job: BulkJob = {"name": name, "data": {} if data is ... else data, "opts": opts or {}}
        (entry,) = self._send([job])
        entry.raise_if_refused()
        return job_as_added(self._job_class, entry)

    @checked
    def addBulk(self, jobs: list[BulkJob]) -> list[J]:
        return [job_as_added(self._job_class, entry) for entry in self._send(jobs)]

    def _send(self, jobs: list[BulkJob]) -> list[Entry]:
        entries = []
        for job in jobs:
            check_data(job)
            call = AddCall(self._link, {**self.defaultJobOptions, **job.get("opts", {})}, False)
            entries.append(Entry(call, dict(job), call.opts.get("jobId", "")))
        send(entries)
        return entries

    # Job schedulers

    @checked
    def upsertJobScheduler(
        self,
        jobSchedulerId: str,
        repeatOpts: RepeatOptions,
        jobTemplate: SchedulerTemplate | None = None,
    ) -> J | None:
        """Makes or replaces a scheduler, and returns its first job if it has one."""
        scheduler, repeat = well_formed(jobSchedulerId), dict(repeatOpts)
        schedulers.refuse_repeat_strategy(repeat, self._settings)
        template: Json = {"name": scheduler, "data": {}, **(jobTemplate or {})}
        template["opts"] = {**self.defaultJobOptions, **template.get("opts", {})}
        check_data(template)
        job_id = schedulers.upsert(self._link, scheduler, repeat, template)
        return None if job_id is None else self.getJob(job_id)

    @checked
    def removeJobScheduler(self, jobSchedulerId: str) -> bool:
        """Removes a scheduler, and its next job if that is still delayed."""
        args = well_formed(jobSchedulerId), self._link.base
        return not self._link.run("removeJobScheduler", args)

    @checked
    def getJobScheduler(self, id: str) -> Json | None:
        reply = self._link.run("getJobScheduler", [well_formed(id)])
        if not reply or not reply[0]:
            return None
        return schedulers.described(well_formed(id), pairs(reply[0]), reply[1])

    @checked
    def getJobSchedulers(
        self, start: SafeInteger = 0, end: SafeInteger = -1, asc: bool = False
    ) -> list[Json]:
        """The schedulers by the times of their next jobs, latest first unless `asc`."""
        found, command = [], self._link.command
        scores = command("ZRANGE" if asc else "ZREVRANGE", "repeat", start, end, "WITHSCORES")
        for scheduler, score in pairs(scores).items():
            if fields := command("HGETALL", f"repeat:{scheduler}"):
                found.append(schedulers.described(scheduler, pairs(fields), score))
            else:
                # Node too removes a scheduler whose hash is gone.
                self.removeJobScheduler(scheduler)
        return found

    def getJobSchedulersCount(self) -> int:
        return int(self._link.command("ZCARD", "repeat"))

    # Progress and logs

    @checked
    def updateJobProgress(self, jobId: str, progress: Any) -> None:
        jobId = well_formed(jobId)
        run_or_raise(self._link, "updateProgress", (jobId, stringify(progress)), jobId)

    @checked
    def addJobLog(self, jobId: str, logRow: str, keepLogs: Count | None = None) -> int:
        args = well_formed(jobId), well_formed(logRow), keepLogs or ""
        return int(run_or_raise(self._link, "addLog", args, args[0]))

    # Pausing and limits

    def pause(self) -> None:
        self._link.run("pause", ["paused", 1])

    def resume(self) -> None:
        self._link.run("pause", ["resumed", 1])

    def isPaused(self) -> bool:
        return bool(self._link.command("HEXISTS", "meta", "paused"))

    def isMaxed(self) -> bool:
        return bool(self._link.run("isMaxed", []))

    @checked
    def setGlobalConcurrency(self, concurrency: Count) -> int:
        return int(self._link.change_limits("HSET", "meta", "concurrency", concurrency))

    def getGlobalConcurrency(self) -> int | None:
        concurrency = self._link.command("HGET", "meta", "concurrency")
        return None if concurrency is None else int(concurrency)

    def removeGlobalConcurrency(self) -> int:
        return int(self._link.change_limits("HDEL", "meta", "concurrency"))

    @checked
    def setGlobalRateLimit(self, max: PositiveCount, duration: PositiveTime) -> int:
        fields = "max", max, "duration", str(duration)
        return int(self._link.change_limits("HSET", "meta", *fields))

    def getGlobalRateLimit(self) -> dict[str, int] | None:
        most, duration = self._link.command("HMGET", "meta", "max", "duration")
        return {"max": int(most), "duration": int(duration)} if most else None

    def removeGlobalRateLimit(self) -> int:
        return int(self._link.change_limits("HDEL", "meta", "max", "duration"))

    @checked
    def rateLimit(self, expireTimeMs: PositiveTime) -> None:
        """Hold back workers that have a limiter. From a processor, raise RateLimitError next."""
        self._link.change_limits("SET", "limiter", MAX_SAFE_INTEGER, "PX", str(expireTimeMs))

    @checked
    def getRateLimitTtl(self, maxJobs: Count = 0) -> int:
        return int(self._link.run("getRateLimitTtl", [maxJobs]))

    def removeRateLimitKey(self) -> int:
        return int(self._link.change_limits("DEL", "limiter"))

    @checked
    def getDeduplicationJobId(self, id: str) -> str | None:
        job_id: str | None = self._link.command("GET", f"de:{well_formed(id)}")
        return job_id

    @checked
    def removeDeduplicationKey(self, id: str) -> int:
        return int(self._link.command("DEL", f"de:{well_formed(id)}"))

    # BullMQ 5's names for the two methods above.
    getDebounceJobId = getDeduplicationJobId
    removeDebounceKey = removeDeduplicationKey

    # Moving and removing

    @checked
    def retryJobs(self, opts: RetryJobsOptions | None = None) -> None:
        opts = opts or {}
        before = opts.get("timestamp", self._connection.epoch_ms)
        self._move_to_wait(opts.get("state", "failed"), opts.get("count", 1000), str(before))

    @checked
    def promoteJobs(self, opts: BatchOptions | None = None) -> None:
        self._move_to_wait("delayed", (opts or {}).get("count", 1000), str(sys.float_info.max))

    def _move_to_wait(self, state: str, count: int, before: str) -> None:
        while self._link.run("moveJobsToWait", [count, before, state], state=state):
            pass

    @checked
    def remove(self, jobId: str, opts: RemoveOptions | None = None) -> int:
        """Removes a job. Returns 0 and removes nothing if it or a pending descendant is locked."""
        jobId, children = well_formed(jobId), (opts or {}).get("removeChildren", True)
        args = jobId, int(children), self._link.base
        return int(run_or_raise(self._link, "removeJob", args, jobId))

    @checked
    def drain(self, delayed: bool = False) -> None:
        with self._freeing_parents_ids():
            self._link.run("drain", [self._link.base, int(delayed)])

    @checked
    def clean(self, grace: Time, limit: Count = 0, type: JobType = "completed") -> list[str]:
        batch = min(limit or _MOST_CLEANED_AT_ONCE, _MOST_CLEANED_AT_ONCE)
        name = key_name(type)
        before = self._connection.epoch_ms - milliseconds(grace)
        removed: list[str] = []
        while not limit or len(removed) < limit:
            args = self._link.base, before, batch, name
            with self._freeing_parents_ids():
                ids = self._link.run("cleanJobsInSet", args, state=name)
            removed += ids
            if len(ids) < batch:
                break
        return removed

    @checked
    def obliterate(self, opts: ObliterateOptions | None = None) -> None:
        opts = opts or {}
        self.pause()
        args = opts.get("count", 1000), "force" if opts.get("force") else ""
        with self._freeing_parents_ids():
            while more := self._link.run("obliterate", args):
                if more < 0:
                    raise BullMQError("Cannot obliterate queue with active jobs")

    @contextmanager
    def _freeing_parents_ids(self) -> Iterator[None]:
        """Free the deduplication id of each parent that is deleted along with its last child.

        Node's scripts do this themselves, and the Python package's do not.
        """
        link = self._link
        if not (self._connection.scripts.stand_in_for_node and link.uses_deduplication):
            yield
            return
        parents = link.command("ZRANGE", "waiting-children", 0, -1)
        held = [(parent, link.command("HGET", parent, "deid")) for parent in parents]
        yield
        for parent, held_id in held:
            is_gone = held_id is not None and not link.command("EXISTS", parent)
            if is_gone and link.command("GET", f"de:{held_id}") == parent:
                link.command("DEL", f"de:{held_id}")
                link.command("DEL", f"dn:{held_id}")

    # The connection, and what is not modelled

    def waitUntilReady(self) -> None:
        """The simulated connection is always ready."""

    def close(self) -> None:
        """There is no connection to close, so the queue stays usable."""

    on = NotModelled(EVENTS)
    once = NotModelled(EVENTS)
    off = NotModelled(EVENTS)
    trimEvents = NotModelled(EVENTS)
    getQueueEvents = NotModelled(EVENTS)
    getMetrics = NotModelled(METRICS)
    exportPrometheusMetrics = NotModelled(METRICS)
    recordJobCountsMetric = NotModelled(METRICS)
    disconnect = NotModelled(CONNECTIONS)
    getBackend = NotModelled(CONNECTIONS)
    getVersion = NotModelled(CONNECTIONS)
    getWorkers = NotModelled(CONNECTIONS)
    getWorkersCount = NotModelled(CONNECTIONS)
    removeOrphanedJobs = NotModelled(CONNECTIONS)
