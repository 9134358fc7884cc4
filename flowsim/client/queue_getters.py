"""The methods of BullMQ's Queue that read jobs and counts."""

from typing import Annotated, Generic, Literal, get_args

from pydantic import Field

from flowsim.client.codec import Json, pairs
from flowsim.client.connection import Connection, QueueLink
from flowsim.client.dependencies import Dependencies
from flowsim.client.javascript import MAX_SAFE_INTEGER, well_formed
from flowsim.client.job_fields import ATTRIBUTES, J, read_job
from flowsim.client.missing import Handle
from flowsim.client.options import Count
from flowsim.record.format import State
from flowsim.support.bullmq_constants import SCORES_PER_MILLISECOND
from flowsim.support.validation import checked

JobType = Literal[State, "wait", "paused"]
SafeInteger = Annotated[int, Field(ge=-MAX_SAFE_INTEGER, le=MAX_SAFE_INTEGER)]

_MOST_BACKFILLS = 5  # how often getJobs reads on to make up for ids whose jobs are gone


def key_name(job_type: str) -> str:
    return "wait" if job_type == "waiting" else job_type


class QueueGetters(Handle, Generic[J]):
    def __init__(self, link: QueueLink, job_class: type[J]) -> None:
        self._link = link
        self._job_class = job_class
        self.name = link.name
        self.qualifiedName = link.qualified_name

    @property
    def _connection(self) -> Connection:
        return self._link.connection

    @checked
    def toKey(self, type: str) -> str:
        return self._link.base + type

    @checked
    def getJob(self, jobId: str) -> J | None:
        return read_job(self._job_class, self._link, jobId)

    @checked
    def getJobState(self, jobId: str) -> str:
        return str(self._link.run("getStateV2", [well_formed(jobId)]))

    @checked
    def getJobs(
        self,
        types: list[JobType] | JobType | None = None,
        start: SafeInteger = 0,
        end: SafeInteger = -1,
        asc: bool = False,
    ) -> list[J]:
        wanted = [types] if isinstance(types, str) else types or sorted(get_args(State))
        names = dict.fromkeys(map(key_name, wanted))
        found = self._link.run("getJobs", [start, end, int(asc), _MOST_BACKFILLS, *names])
        hashes = {job_id: fields for of_one_type in found for job_id, fields in of_one_type}
        return [self._job_class(self._link, each, pairs(hashes[each])) for each in hashes]

    @checked
    def getWaiting(self, start: SafeInteger = 0, end: SafeInteger = -1) -> list[J]:
        return self.getJobs("waiting", start, end, asc=True)

    @checked
    def getPrioritized(self, start: SafeInteger = 0, end: SafeInteger = -1) -> list[J]:
        return self.getJobs("prioritized", start, end, asc=True)

    @checked
    def getDelayed(self, start: SafeInteger = 0, end: SafeInteger = -1) -> list[J]:
        return self.getJobs("delayed", start, end, asc=True)

    @checked
    def getWaitingChildren(self, start: SafeInteger = 0, end: SafeInteger = -1) -> list[J]:
        return self.getJobs("waiting-children", start, end, asc=True)

    @checked
    def getActive(self, start: SafeInteger = 0, end: SafeInteger = -1) -> list[J]:
        return self.getJobs("active", start, end, asc=True)

    @checked
    def getCompleted(self, start: SafeInteger = 0, end: SafeInteger = -1) -> list[J]:
        return self.getJobs("completed", start, end)

    @checked
    def getFailed(self, start: SafeInteger = 0, end: SafeInteger = -1) -> list[J]:
        return self.getJobs("failed", start, end)

    @checked
    def getRanges(
        self, types: list[JobType], start: SafeInteger = 0, end: SafeInteger = 1, asc: bool = False
    ) -> list[str]:
        names = [key_name(job_type) for job_type in types]
        ranges = self._link.run("getRanges", [start, end, int(asc), *names])
        ids: list[str] = []
        for name, found in zip(names, ranges, strict=True):
            ids += reversed(found) if asc and name in ("wait", "active") else found
        return list(dict.fromkeys(ids))

    @checked
    def getDependencies(
        self, parentId: str, type: Literal["processed", "pending"], start: Count, end: SafeInteger
    ) -> Json:
        """A page of a parent's completed or pending children."""
        children = Dependencies(self._link, well_formed(parentId))
        if type == "processed":
            items = [{"id": key, "v": value} for key, value in children.values().items()]
        else:
            items = [{"id": key} for key in children.pending()]
        page = items[start : None if end == -1 else max(end + 1, 0)]
        return {"items": page, "jobs": [self._job_json(i["id"]) for i in page], "total": len(items)}

    def _job_json(self, key: str) -> Json:
        """A job in any queue, with its JSON fields left as text, as Node gives it here."""
        fields = pairs(self._connection.engine.command("HGETALL", key))
        job = self._job_class(self._link, "", fields)
        parsed = {name: getattr(job, name) for name in ATTRIBUTES}
        parsed |= {name: fields.get(name) for name in ("data", "stacktrace", "returnvalue")}
        return {name: value for name, value in parsed.items() if value is not None}

    def getMeta(self) -> Json:
        meta = pairs(self._link.command("HGETALL", "meta"))
        numbers: Json = {
            name: int(meta[name]) for name in ("concurrency", "max", "duration") if name in meta
        }
        most_events = int(meta.get("opts.maxLenEvents", 10_000))
        return {**numbers, "maxLenEvents": most_events, "paused": "paused" in meta}

    @checked
    def getJobCounts(self, *types: JobType) -> dict[str, int]:
        wanted = list(dict.fromkeys(types)) or sorted(get_args(State))
        counts = self._link.run("getCounts", [key_name(job_type) for job_type in wanted])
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

    @checked
    def getDelayedCount(self, timestamp: SafeInteger | None = None) -> int:
        """With a timestamp, only the jobs that are due before it."""
        if timestamp is None:
            return self.getJobCountByTypes("delayed")
        last_score = timestamp * SCORES_PER_MILLISECOND - 1
        return int(self._link.command("ZCOUNT", "delayed", "-inf", str(last_score)))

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
    def getJobLogs(
        self, jobId: str, start: SafeInteger = 0, end: SafeInteger = -1, asc: bool = True
    ) -> Json:
        key = f"{well_formed(jobId)}:logs"
        bounds = (start, end) if asc else (-end - 1, -start - 1)
        logs = self._link.command("LRANGE", key, *bounds)
        return {"logs": logs if asc else logs[::-1], "count": self._link.command("LLEN", key)}
