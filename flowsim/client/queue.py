"""BullMQ's Queue."""

import sys
from typing import Any, Literal, get_args

from typing_extensions import TypedDict

from flowsim.client.adding import AddCall, Entry, send
from flowsim.client.codec import Json
from flowsim.client.connection import QueueLink
from flowsim.client.flow_producer import job_as_added
from flowsim.client.job import Job, RemoveOptions
from flowsim.client.options import (
    BulkJob,
    Count,
    DefaultJobOptions,
    JobOptions,
    PositiveCount,
    PositiveTime,
    State,
)
from flowsim.client.trees import check_data
from flowsim.errors import BullMQError
from flowsim.times import Time, milliseconds
from flowsim.validation import checked, closed

JobType = Literal[State, "wait", "paused"]

_MOST_CLEANED_AT_ONCE = 10_000
_MAX_SAFE_INTEGER = 2**53 - 1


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


def _key_name(job_type: str) -> str:
    return "wait" if job_type == "waiting" else job_type


class Queue:
    def __init__(self, link: QueueLink, defaults: DefaultJobOptions | None = None) -> None:
        self._link = link
        self._connection = link.connection
        self.name = link.name
        self.qualifiedName = link.qualified_name
        self.defaultJobOptions = defaults or {}
        if defaults:
            self._connection.recorder.queue_defaults[link.qualified_name] = dict(defaults)

    def __repr__(self) -> str:
        return f"<Queue {self.qualifiedName!r}>"

    # Adding

    @checked
    def add(self, name: str, data: Any = ..., opts: JobOptions | None = None) -> Job:
        job: BulkJob = {"name": name, "data": {} if data is ... else data, "opts": opts or {}}
        (entry,) = self._send([job])
        entry.raise_if_refused()
        return job_as_added(entry)

    @checked
    def addBulk(self, jobs: list[BulkJob]) -> list[Job]:
        return [job_as_added(entry) for entry in self._send(jobs)]

    def _send(self, jobs: list[BulkJob]) -> list[Entry]:
        entries = []
        for job in jobs:
            check_data(job)
            call = AddCall(self._link, {**self.defaultJobOptions, **job.get("opts", {})}, False)
            entries.append(Entry(call, job, call.opts.get("jobId", "")))
        send(entries)
        return entries

    # Reading

    @checked
    def getJob(self, jobId: str) -> Job | None:
        return Job._read(self._link, jobId)

    @checked
    def getJobState(self, jobId: str) -> str:
        return Job(self._link, jobId, {}).getState()

    @checked
    def getJobs(
        self,
        types: list[JobType] | JobType | None = None,
        start: int = 0,
        end: int = -1,
        asc: bool = False,
    ) -> list[Job]:
        wanted = [types] if isinstance(types, str) else types or sorted(get_args(State))
        names = [_key_name(job_type) for job_type in wanted]
        ranges = self._link.run("getRanges", [start, end, int(asc), *names])
        ids: list[str] = []
        for name, found in zip(names, ranges, strict=True):
            ids += reversed(found) if asc and name in ("wait", "active") else found
        return [job for each in dict.fromkeys(ids) if (job := Job._read(self._link, each))]

    @checked
    def getJobCounts(self, *types: JobType) -> dict[str, int]:
        wanted = list(dict.fromkeys(types)) or sorted(get_args(State))
        counts = self._link.run("getCounts", [_key_name(job_type) for job_type in wanted])
        return dict(zip(wanted, counts, strict=True))

    @checked
    def getJobCountByTypes(self, *types: JobType) -> int:
        return sum(self.getJobCounts(*types).values())

    def count(self) -> int:
        return self.getJobCountByTypes("waiting", "delayed", "prioritized", "waiting-children")

    def getWaitingCount(self) -> int:
        return self.getJobCountByTypes("waiting")

    def getPrioritizedCount(self) -> int:
        return self.getJobCountByTypes("prioritized")

    def getDelayedCount(self) -> int:
        return self.getJobCountByTypes("delayed")

    def getWaitingChildrenCount(self) -> int:
        return self.getJobCountByTypes("waiting-children")

    def getActiveCount(self) -> int:
        return self.getJobCountByTypes("active")

    def getCompletedCount(self) -> int:
        return self.getJobCountByTypes("completed")

    def getFailedCount(self) -> int:
        return self.getJobCountByTypes("failed")

    @checked
    def getCountsPerPriority(self, priorities: list[Count]) -> dict[str, int]:
        unique = [str(priority) for priority in dict.fromkeys(priorities)]
        return dict(zip(unique, self._link.run("getCountsPerPriority", unique), strict=True))

    @checked
    def getJobLogs(self, jobId: str, start: int = 0, end: int = -1, asc: bool = True) -> Json:
        key = f"{jobId}:logs"
        bounds = (start, end) if asc else (-end - 1, -start - 1)
        logs = self._link.command("LRANGE", key, *bounds)
        return {"logs": logs if asc else logs[::-1], "count": self._link.command("LLEN", key)}

    # Pausing and limits

    def pause(self) -> None:
        self._link.run("pause", ["paused", 1])
        self._note_pause(None)

    def resume(self) -> None:
        self._link.run("pause", ["resumed", 1])
        self._note_pause(self._connection.time)

    def _note_pause(self, end: int | None) -> None:
        self._connection.recorder.hold(self._link.trace, "paused", self._connection.time, end)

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
        self._link.change_limits("SET", "limiter", _MAX_SAFE_INTEGER, "PX", str(expireTimeMs))

    @checked
    def getRateLimitTtl(self, maxJobs: Count = 0) -> int:
        return int(self._link.run("getRateLimitTtl", [maxJobs]))

    def removeRateLimitKey(self) -> int:
        return int(self._link.change_limits("DEL", "limiter"))

    @checked
    def getDeduplicationJobId(self, id: str) -> str | None:
        job_id: str | None = self._link.command("GET", f"de:{id}")
        return job_id

    @checked
    def removeDeduplicationKey(self, id: str) -> int:
        return int(self._link.command("DEL", f"de:{id}"))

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
        """Returns 0, having removed nothing, if the job or a pending descendant is locked."""
        children = (opts or {}).get("removeChildren", True)
        return int(self._link.run("removeJob", [jobId, int(children), self._link.base], jobId))

    @checked
    def drain(self, delayed: bool = False) -> None:
        self._link.run("drain", [self._link.base, int(delayed)])

    @checked
    def clean(self, grace: Time, limit: Count = 0, type: JobType = "completed") -> list[str]:
        batch = min(limit or _MOST_CLEANED_AT_ONCE, _MOST_CLEANED_AT_ONCE)
        name = _key_name(type)
        before = self._connection.epoch_ms - milliseconds(grace)
        removed: list[str] = []
        while not limit or len(removed) < limit:
            args = self._link.base, before, batch, name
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
        while more := self._link.run("obliterate", args):
            if more < 0:
                raise BullMQError("Cannot obliterate queue with active jobs")
        self._link.limits_changed()
        self._note_pause(self._connection.time)
