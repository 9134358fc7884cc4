"""Groups the jobs that block flows into findings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from flowsim.live.reader import JobReader, LiveJob
from flowsim.live.triage.ancestry import Ancestry, added_at, with_roots
from flowsim.live.triage.blockers import Blocker
from flowsim.live.triage.diagnoses import Diagnoses, name_of
from flowsim.live.triage.failed_children import explain_failures
from flowsim.live.triage.problem import Problem
from flowsim.results.why.wording import chain


class Stuck:
    """The findings about flows that cannot finish, and the number of those flows."""

    def __init__(
        self, reader: JobReader, ancestry: Ancestry, words: Diagnoses, blockers: Sequence[Blocker]
    ) -> None:
        self._reader, self._ancestry, self._words = reader, ancestry, words
        self._now = reader.server.now()
        self._counts = {blocker.job: blocker.count for blocker in blockers}
        # Each job with no parent is a flow of its own, so its blocker's count is one of flows.
        self._flows = {b.job: b.count for b in blockers if b.job not in ancestry.parent_of}
        self.flows = self._count_flows({ancestry.root_of(job) for job in self._counts})
        # The oldest flow comes first, so that it is the example in each finding.
        self.problems = list(self._explained(sorted(blockers, key=self._age_of_flow)))
        self.problems.sort(key=lambda p: (-(p.flows or 0), -(p.oldest_age or 0), p.queue))

    def _age_of_flow(self, blocker: Blocker) -> tuple[int, str, str]:
        root = self._ancestry.root_of(blocker.job)
        return added_at(root, self._now), root.key, blocker.job.key

    def _count_flows(self, roots: Iterable[LiveJob]) -> int:
        return sum(self._flows.get(root, 1) for root in roots)

    def _explained(self, blockers: Sequence[Blocker]) -> Iterator[Problem]:
        groups, failed = defaultdict(list), []
        for blocker in blockers:
            if kind := self._words.kind_of(blocker):
                groups[kind, blocker.job.queue].append(blocker.job)
            else:
                failed.append(blocker.job)
        for jobs, *advice in explain_failures(self._reader, failed, self._ancestry.parent_of):
            yield self._problem("failed-child", jobs, *advice)
        for ((name, _), _), jobs in groups.items():
            yield self._problem(name, jobs, *self._words.describe(name, jobs[0]))

    def _problem(self, kind: str, jobs: Sequence[LiveJob], message: str, remedy: str) -> Problem:
        roots = {self._ancestry.root_of(job) for job in jobs}
        count = sum(self._counts.get(job, 1) for job in jobs)
        problem = Problem("stuck", kind, jobs[0].queue.title, count, message, remedy)
        problem.flows, problem.example = self._count_flows(roots), jobs[0].id
        if len(path := self._ancestry.lineage(jobs[0])) > 1:
            problem.chain = chain(path, lambda job: f"{name_of(job)} ({job.state})")
        return with_roots(problem, roots, self._now)
