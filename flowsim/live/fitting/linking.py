"""Finds each job's parent.

A job's hash names its parent, and a kept parent lists its children. Events do neither, so there the
parent is inferred: a flow is added in one transaction, parents first, and no parent is released
before its children finish.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile
from math import ceil
from operator import is_not

from flowsim.live.fitting.past_jobs import Kind, PastJob
from flowsim.live.live_server import pages
from flowsim.live.reader import JobReader
from flowsim.live.translation import Assumptions

_SAME_TRANSACTION = 3  # adds that are this many milliseconds apart are taken to be one transaction
_SLOW_ADD = 50  # a wider gap, for a busy server, used once a kind is known to have parents
_MOST_CANDIDATES = 100
_NEARLY_ALL = 0.9
_MOST_PARENTS_TO_LIST = 1000  # of each kind
_MOST_CHILDREN_TO_LIST = 100_000  # of each kind of parent
_INFERRED = "Children whose hashes are gone are shared evenly among the parents added with them"


class Parentage:
    """Sets `parent` and `children` on past jobs."""

    def __init__(self, reader: JobReader, jobs: Sequence[PastJob], assumed: Assumptions) -> None:
        self._reader, self._assumed = reader, assumed
        self._jobs = sorted(jobs, key=lambda job: job.added)
        self._by_key = {job.kind.queue.base + job.id: job for job in self._jobs}
        self._proven_roots = {job.kind for job in jobs if job.live and not job.parent_key}
        self._gone: dict[PastJob, list[str]] = {}  # the keys of listed children that are gone
        self.listed: set[PastJob] = set()  # parents whose every child is known from their lists
        for job in self._jobs:
            if parent := self._by_key.get(job.parent_key or ""):
                _adopt(parent, job)
        self._read_lists()
        self._infer()
        self._stand_in_for_the_gone()

    def roots(self) -> list[PastJob]:
        """The jobs that head a flow. A child whose parent is gone, or is too old, is not one."""
        tops = [job for job in self._jobs if job.parent is None and job.parent_key is None]
        as_top = Counter(job.kind for job in tops)
        as_child = Counter(job.kind for job in self._jobs if job.parent or job.parent_key)
        return [
            job
            for job in tops
            if job.kind in self._proven_roots or as_top[job.kind] > _NEARLY_ALL * as_child[job.kind]
        ]

    def _read_lists(self) -> None:
        """Reads completed parents' lists of children, which include the removed ones."""
        server = self._reader.server
        finished: dict[Kind, list[PastJob]] = defaultdict(list)
        for job in reversed(self._jobs):
            if job.live and job.live.state == "completed":
                finished[job.kind].append(job)
        for jobs in finished.values():
            children = 0
            for page in pages(jobs[:_MOST_PARENTS_TO_LIST], 100):
                keys = [job.kind.queue.base + job.id for job in page]
                done, failed = (
                    server.scan_all("HSCAN", [f"{key}:{name}" for key in keys])
                    for name in ("processed", "failed")
                )
                for job, *lists in zip(page, done, failed, strict=True):
                    self._note_list(job, [key for pairs in lists for key, _ in pairs])
                children += sum(map(len, done))
                if not 0 < children < _MOST_CHILDREN_TO_LIST:
                    break

    def _note_list(self, parent: PastJob, keys: Sequence[str]) -> None:
        for key in keys:
            parent.is_parent = True
            self.listed.add(parent)
            if (child := self._by_key.get(key)) is None:
                self._gone.setdefault(parent, []).append(key)
            elif child.parent is None:
                _adopt(parent, child)

    def _stand_in_for_the_gone(self) -> None:
        """Adds a stand-in for each listed child that was removed, if only one kind could fit."""
        kinds = defaultdict(set)
        parent_kinds = {job.kind for job in self._jobs if job.is_parent}
        for job in self._jobs:
            if job.parent:
                kinds[job.parent.kind, job.kind.queue].add(job.kind)
        for parent, keys in self._gone.items():
            for queue, job_id in map(self._reader.queues.split, keys):
                possible = kinds[parent.kind, queue]
                if len(possible) == 1 and not possible & parent_kinds:
                    _adopt(parent, PastJob(next(iter(possible)), job_id, parent.added))
                else:
                    self.listed.discard(parent)

    def _infer(self) -> None:
        """Gives a parent to each job that is known only from events, if its kind has parents."""
        in_stream = [job for job in self._jobs if job.position is not None]
        unknown = [job for job in in_stream if job.live is None and job.parent is None]
        candidates = _PossibleParents(in_stream, self.listed)
        parent_kinds = self._parent_kinds(unknown, candidates)
        # Children, grouped by their kind and by the last parent that was added before them.
        runs: dict[tuple[Kind, PastJob], list[PastJob]] = defaultdict(list)
        for job in unknown:
            kinds = parent_kinds.get(job.kind, ())
            if last := next(
                (p for p in candidates.before(job, _SLOW_ADD) if p.kind in kinds), None
            ):
                runs[job.kind, last].append(job)
        previous: dict[Kind, PastJob] = {}
        for (kind, last), children in runs.items():
            earlier = [
                p for p in candidates.before(children[0], _SLOW_ADD) if p.kind in parent_kinds[kind]
            ]
            new = takewhile(partial(is_not, previous.get(kind)), earlier)
            parents = [p for p in new if candidates.came_together(p, last)][::-1] or [last]
            previous[kind] = last
            self._share(children, parents, earlier)

    def _share(
        self, children: Sequence[PastJob], parents: Sequence[PastJob], others: Sequence[PastJob]
    ) -> None:
        """Shares children evenly, and in order, among the parents that were added with them.

        Node adds a flow level by level, so only the order shows whose child is whose. A child that
        none of `parents` could have waited for goes to one of `others`.
        """
        kind = children[0].kind
        counts = {parent: sum(c.kind == kind for c in parent.children) for parent in parents}
        share = ceil((len(children) + sum(counts.values())) / len(parents))
        for child in children:
            choices = *(p for p in parents if counts[p] < share), *parents, *others
            unsure = None if kind in self._proven_roots else choices[0]
            if parent := next((p for p in choices if _could_wait(p, child)), unsure):
                _adopt(parent, child)
                counts[parent] = counts.get(parent, 0) + 1
                self._assumed[_INFERRED] += 1

    def _parent_kinds(
        self, unknown: Sequence[PastJob], candidates: "_PossibleParents"
    ) -> dict[Kind, set[Kind]]:
        """For each kind of job, the kinds that its parent may have.

        Hashes show that. Without them it is the kind that could nearly always be the parent, and of
        several such, the one that is released soonest after the child ends.
        """
        kinds: dict[Kind, set[Kind]] = defaultdict(set)
        for job in self._jobs:
            if job.parent:
                kinds[job.kind].add(job.parent.kind)
        jobs: Counter[Kind] = Counter()
        slack: dict[Kind, dict[Kind, list[int]]] = defaultdict(lambda: defaultdict(list))
        for job in unknown:
            if (
                job.kind in self._proven_roots
                or job.finished is None
                or job.added < candidates.start
            ):
                continue
            fitting = [parent for parent in candidates.before(job) if _could_wait(parent, job)]
            options = {p.kind: p for p in reversed(fitting) if p.kind != job.kind}
            if not kinds.get(job.kind, set()) & options.keys():
                jobs[job.kind] += 1
                for kind, parent in options.items():
                    slack[job.kind][kind].append((parent.released or candidates.end) - job.finished)
        for kind, options_seen in slack.items():
            likely = {
                k: times
                for k, times in options_seen.items()
                if len(times) >= _NEARLY_ALL * jobs[kind]
            }
            if likely:
                kinds[kind].add(min(likely, key=lambda k: sum(likely[k]) / len(likely[k])))
            elif (
                kind not in kinds
                and sum(map(len, options_seen.values())) >= _NEARLY_ALL * jobs[kind]
            ):
                kinds[kind] = set(options_seen)  # it is a child in several kinds of flow
        return kinds


class _PossibleParents:
    """Finds the jobs in the event streams that could be a given job's parent."""

    def __init__(self, jobs: Sequence[PastJob], listed: set[PastJob]) -> None:
        self._parents = [job for job in jobs if job.is_parent and job not in listed]
        self._times = [job.added for job in self._parents]
        self._adding = [job for job in self._parents if job.adds_children]
        self._adding.sort(key=_parked_at)
        self._transaction: dict[PastJob, int] = {}  # when each job's transaction began
        began = previous = 0
        for job in jobs:
            began = began if job.added - previous <= _SAME_TRANSACTION else job.added
            self._transaction[job], previous = began, job.added
        # `start` is the time from which no parent has been trimmed from any stream.
        firsts = {job.kind.queue: job.added for job in reversed(jobs)}
        self.start = max((firsts[job.kind.queue] for job in self._parents), default=0)
        self.end = max((job.finished or job.added for job in jobs), default=0)

    def came_together(self, one: PastJob, other: PastJob) -> bool:
        return self._transaction[one] == self._transaction[other]

    def before(self, job: PastJob, margin: int = 0) -> Iterator[PastJob]:
        """Yields the parents that were added with a job, latest first, or were running then."""
        last = bisect_right(self._times, job.added)
        first = max(
            bisect_left(self._times, self._transaction[job] - margin), last - _MOST_CANDIDATES
        )
        together = (p for p in reversed(self._parents[first:last]) if not p.adds_children)
        after = bisect_left(self._adding, job.added, key=_parked_at)
        running = (p for p in self._adding[after : after + 3] if p.attempts[0].start <= job.added)
        for parent in (*together, *running):
            is_same_stream = parent.kind.queue is job.kind.queue
            if not is_same_stream or (parent.position or 0) < (job.position or 0):
                yield parent


def _could_wait(parent: PastJob, child: PastJob) -> bool:
    """Whether the parent's times allow that it waited for this child."""
    if child.finished is None or parent.released is None or parent.is_failed_by_child:
        return True
    if parent.finished is not None and parent.finished < child.finished:
        return False
    # The script that finishes the last child writes the parent's event before the child's.
    return child.finished <= parent.released + _SAME_TRANSACTION


def _parked_at(job: PastJob) -> int:
    return next(attempt.end for attempt in job.attempts if attempt.ending == "parked")


def _adopt(parent: PastJob, child: PastJob) -> None:
    child.parent, parent.is_parent = parent, True
    parent.children.append(child)
