"""Turns the jobs that block flows into findings.

They are put into a Record, so that the code that explains a simulated run explains them too.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from heapq import nsmallest

from flowsim.client.codec import lengthen, to_json
from flowsim.live.events import FAILED_BY_A_CHILD
from flowsim.live.health import Health
from flowsim.live.live_queues import LiveQueue
from flowsim.live.live_server import pages
from flowsim.live.reader import JobReader, LiveJob, by_queue
from flowsim.live.triage.blockers import Blocker
from flowsim.live.triage.problem import MOST_ROOTS, Problem, RootJob
from flowsim.record.format import FINISHED, HoldRow, JobRow, Record, WorkerRow
from flowsim.results.history import History
from flowsim.results.why.causes import Causes
from flowsim.results.why.findings import Findings
from flowsim.support.markup import clipped
from flowsim.support.times import readable


class Ancestry:
    """Links jobs to the parents that wait for them, reading each parent once."""

    def __init__(self, reader: JobReader, waiting_parents: Collection[str]) -> None:
        self._reader, self._waiting = reader, waiting_parents
        self.parent_of: dict[LiveJob, LiveJob] = {}
        self._roots: dict[LiveJob, LiveJob] = {}

    def climb(self, listed_by: Mapping[LiveJob, str | None]) -> None:
        """Reads the ancestors of these jobs. Each maps to its parent's key, if that is known."""
        level = listed_by
        while level:
            unread: dict[LiveJob, None] = {}
            for job, key in level.items():
                key = key or job.fields.get("parentKey")
                if key is not None and key in self._waiting:
                    parent = self.parent_of[job] = self._reader.job(key)
                    if parent.state == "removed":  # the state of a job that has not been read
                        unread[parent] = None
            with self._reader.server.showing(len(unread), "parents read") as advance:
                for page in pages(unread):
                    self._reader.read_fields(page)
                    advance(len(page))
            for parent in unread:
                parent.state = "waiting-children"  # as its queue says, even if its hash is gone
            level = dict.fromkeys(unread)

    def root_of(self, job: LiveJob) -> LiveJob:
        path = {job: None}
        while job not in self._roots and self.parent_of.get(job, job) not in path:
            path[job := self.parent_of[job]] = None
        self._roots.update(dict.fromkeys(path, self._roots.get(job, job)))
        return self._roots[job]


def with_roots(problem: Problem, roots: Iterable[LiveJob], now: int) -> Problem:
    oldest = nsmallest(MOST_ROOTS, set(roots), key=lambda job: (_added_at(job, now), job.key))
    problem.roots = [RootJob(job.queue.prefix, job.queue.name, job.id) for job in oldest]
    problem.oldest_age = max(now - _added_at(oldest[0], now), 0) if oldest else None
    return problem


def _added_at(job: LiveJob, now: int) -> int:
    return job.number("timestamp") or now


class Stuck:
    """The findings about flows that cannot finish, and the number of those flows."""

    def __init__(
        self,
        reader: JobReader,
        ancestry: Ancestry,
        health: Mapping[LiveQueue, Health],
        blockers: Sequence[Blocker],
    ) -> None:
        self._reader, self._ancestry, self._health = reader, ancestry, health
        self._now = reader.server.now()
        ancestry.climb({blocker.job: blocker.parent for blocker in blockers})
        self._counts = {blocker.job: blocker.count for blocker in blockers}
        # A job with no parent stands for that many flows, since each is its own root.
        self._flows = {b.job: b.count for b in blockers if b.job not in ancestry.parent_of}
        self.flows = self._count_flows({ancestry.root_of(job) for job in self._counts})
        self.problems = self._explained([b.job for b in blockers if b.reason != "unlisted"])
        self.problems += self._unlisted([b.job for b in blockers if b.reason == "unlisted"])
        self.problems.sort(key=lambda p: (-(p.flows or 0), -(p.oldest_age or 0), p.queue))

    def _count_flows(self, roots: Iterable[LiveJob]) -> int:
        return sum(self._flows.get(root, 1) for root in roots)

    def _problem(self, kind: str, jobs: Sequence[LiveJob], message: str, remedy: str) -> Problem:
        roots = {self._ancestry.root_of(job) for job in jobs}
        count = sum(self._counts.get(job, 1) for job in jobs)
        problem = Problem("stuck", kind, jobs[0].queue.title, count, message, remedy)
        problem.flows = self._count_flows(roots)
        return with_roots(problem, roots, self._now)

    def _explained(self, blocking: Sequence[LiveJob]) -> list[Problem]:
        # The oldest flow comes first, so that it is the example in each finding's sentence.
        root_of = self._ancestry.root_of
        blocking = sorted(blocking, key=lambda job: (_added_at(root_of(job), self._now), job.key))
        parent_of = self._ancestry.parent_of | self._origins(blocking)
        members: dict[LiveJob, None] = {}
        for job in (*blocking, *(job for job in parent_of if job.state == "failed")):
            while job not in members:
                members[job] = None
                job = parent_of.get(job, job)
        jobs = list(members)
        history = History(self._record(jobs, parent_of))
        findings = Findings(history)
        Causes(history, findings).find()
        problems = []
        for finding in findings.causes_first():
            blamed = [jobs[index] for index in finding.jobs if isinstance(index, int)]
            message = finding.message + self._detail(finding.kind, blamed[0])
            problems.append(self._problem(finding.kind, blamed, message, finding.remedy))
            problems[-1].chain = finding.chain if "→" in finding.chain else None
        return problems

    def _detail(self, kind: str, job: LiveJob) -> str:
        """A sentence to add to a finding, with a fact that a Record does not hold."""
        if kind == "hung-processor":
            return f" It has run for {readable(self._now - job.number('processedOn'))}."
        if kind == "lost-child" and (policy := self._reader.server.eviction_policy()):
            return f" The server's maxmemory-policy is {policy}."
        if kind == "workers-stopped":
            return " A worker is there and takes nothing, so its event loop may be blocked instead."
        return ""

    def _origins(self, blocking: Sequence[LiveJob]) -> dict[LiveJob, LiveJob]:
        """Follows "child failed" errors down from these jobs. Maps each child to its parent."""
        parent_of: dict[LiveJob, LiveJob] = {}
        level = [job for job in blocking if job.state == "failed"]
        while level:
            below = {}
            for job in level:
                if named := FAILED_BY_A_CHILD.fullmatch(job.fields.get("failedReason", "")):
                    below[self._reader.job(named[1])] = job
            self._reader.read(job for job in below if not job.fields)
            level = [job for job in below if job.state == "failed" and job not in parent_of]
            parent_of.update((job, below[job]) for job in level)
        return parent_of

    def _unlisted(self, jobs: Sequence[LiveJob]) -> list[Problem]:
        return [
            self._problem(
                "unlisted-job",
                group,
                f"Job '{clipped(group[0].id)}' is in none of the lists of queue"
                f" '{clipped(queue.title)}', so no worker finds it and its parent waits for ever.",
                "Remove the flow and add it again. Set maxmemory-policy to noeviction, and find"
                " what deletes BullMQ's keys.",
            )
            for queue, group in by_queue(jobs).items()
        ]

    def _record(self, jobs: Sequence[LiveJob], parent_of: Mapping[LiveJob, LiveJob]) -> Record:
        index = {job: at for at, job in enumerate(jobs)}
        parents = [index[parent_of[job]] if job in parent_of else None for job in jobs]
        pending: dict[int, list[int]] = {
            at: [] for at, job in enumerate(jobs) if job.state == "waiting-children"
        }
        for at, parent in enumerate(parents):
            if parent in pending:
                pending[parent].append(at)
        # The findings know a worker by its name, so no two queues may share one.
        given = {job.queue: job.fields.get("pb") for job in jobs[::-1] if job.state == "active"}
        queues = (*self._health, *given)
        names = {queue: f"{given.get(queue) or 'a worker'} of {queue.title}" for queue in queues}
        return Record(
            seed=0,
            scripts=self._version(),
            outcome="stuck",
            stop_reason=None,
            endless=False,
            end_time=0,
            jobs=list(map(_row, jobs, parents)),
            transitions=[
                (0, at, None, "active", names[job.queue], 1, None, "moveToActive")
                for at, job in enumerate(jobs)
                if job.state == "active"
            ],
            workers=[
                row
                for health in self._health.values()
                if (row := _worker_row(health, names[health.queue]))
            ],
            holds=[
                HoldRow(queue.key, "paused", 0, None)
                for queue, health in self._health.items()
                if health.look.is_paused
            ],
            pending=pending,
            events=[],
            calls=[],
            errors=[],
            faults=[],
            drops=[],
            blocks=[],
            delays=[],
            removals=[],
            orphans_keys={},
            socket_timeouts={},
        )

    def _version(self) -> str:
        """The version of BullMQ that most queues have in their `meta`, as a Record writes it."""
        written = Counter(health.look.meta.get("version", "") for health in self._health.values())
        versions = [text for text, _ in written.most_common() if text.startswith("bullmq:")]
        return f"{versions[0].replace(':', ' ')} (npm)" if versions else "unknown"


def _row(job: LiveJob, parent: int | None) -> JobRow:
    return JobRow(
        id=job.id,
        name=job.fields.get("name", job.id),
        queue=job.queue.name,
        prefix=job.queue.prefix,
        parent=parent,
        state=job.state,
        attempts_made=job.attempts_made,
        failed_reason=job.fields.get("failedReason"),
        return_json=None,
        last_finish=job.state if job.state in FINISHED else None,
        policy=job.policy,
        deferred_failure=job.fields.get("defa"),
        options=to_json(lengthen(job.json("opts"))),
    )


def _worker_row(health: Health, name: str) -> WorkerRow | None:
    """One row stands for all of a queue's workers."""
    active, most = len(health.look.active), health.look.setting("concurrency")
    # A slot to spare makes the findings blame the global concurrency.
    slots = active + (most is not None and active >= most)
    row = WorkerRow(name, health.queue.key, slots, 0, None, "running")
    if health.trouble == "dead worker":
        return row._replace(status="crashed", stopped_at=0)
    if health.trouble == "idle worker":
        return row._replace(status="paused")
    if health.trouble == "no worker":
        return None
    # A paused queue starts nothing, so it cannot show that it has no worker.
    return row if health.has_worker or health.look.is_paused or health.worked_lately else None
