"""Finds the flow that a job is in, by climbing through the parents that wait for it."""

from collections.abc import Collection, Iterable, Mapping
from heapq import nsmallest

from flowsim.live.live_server import pages
from flowsim.live.reader import JobReader, LiveJob
from flowsim.live.triage.problem import MOST_ROOTS, Problem, RootJob


class Ancestry:
    """Links jobs to the parents that wait for them, reading each parent once.

    `waiting` has the keys of the jobs in waiting-children. `listed_by` maps the key of a pending
    child to that of its parent, which is the only way up from a job whose hash is gone.
    """

    def __init__(
        self, reader: JobReader, waiting: Collection[str], listed_by: Mapping[str, str]
    ) -> None:
        self._reader, self._waiting, self._listed_by = reader, waiting, listed_by
        self.parent_of: dict[LiveJob, LiveJob] = {}
        self._roots: dict[LiveJob, LiveJob] = {}
        self._climbed: set[LiveJob] = set()

    def climb(self, level: Mapping[LiveJob, str | None]) -> None:
        """Reads the ancestors of these jobs. Each maps to its parent's key, if that is known."""
        while level:
            parents: dict[LiveJob, None] = {}
            for job, key in level.items():
                key = key or job.fields.get("parentKey") or self._listed_by.get(job.key)
                if key is not None and (key in self._waiting or key in self._listed_by):
                    parent = self.parent_of[job] = self._reader.job(key)
                    if parent not in self._climbed:
                        parents[parent] = None
            self._climbed.update(parents)
            with self._reader.server.showing(len(parents), "parents read") as advance:
                for page in pages(parents):
                    for parent in page:
                        parent.state = "waiting-children"  # reading changes it if the hash is gone
                    self._reader.read_fields(page)
                    advance(len(page))
            level = dict.fromkeys(parents)

    def lineage(self, job: LiveJob) -> list[LiveJob]:
        """The jobs from the root down to this one."""
        path = {job: None}
        while (job := self.parent_of.get(job, job)) not in path:
            path[job] = None
        return list(reversed(path))

    def root_of(self, job: LiveJob) -> LiveJob:
        path = {job: None}
        while job not in self._roots and self.parent_of.get(job, job) not in path:
            path[job := self.parent_of[job]] = None
        self._roots.update(dict.fromkeys(path, self._roots.get(job, job)))
        return self._roots[job]


def with_roots(problem: Problem, roots: Iterable[LiveJob], now: int) -> Problem:
    """Gives a problem the oldest few of its flows' roots, and the age of the oldest."""
    oldest = nsmallest(MOST_ROOTS, set(roots), key=lambda job: (added_at(job, now), job.key))
    problem.roots = [RootJob(job.queue.prefix, job.queue.name, job.id) for job in oldest]
    if oldest and oldest[0].number("timestamp"):
        problem.oldest_age = max(now - oldest[0].number("timestamp"), 0)
    return problem


def added_at(job: LiveJob, now: int) -> int:
    return job.number("timestamp") or now
