"""Collects what was found, so that many jobs with one cause make one finding."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from flowsim.results.history import History

_LONGEST_CHAIN = 7

REMEDIES = {
    "failed-child": (
        "Give the child failParentOnFailure, ignoreDependencyOnFailure, removeDependencyOnFailure"
        " or continueParentOnFailure. To free a parent that is waiting now, retry or remove the"
        " child."
    ),
    "failed-again": "Retry or remove a failed job before adding its flow again.",
    "failure": (
        "Mend the error, or allow more attempts. If the flow can do without the job, give it"
        " ignoreDependencyOnFailure. To resume, retry the job and then each ancestor."
    ),
    "no-worker": "Start a worker on that queue, or correct the queue's name or prefix.",
    "lazy-failure": "Run a worker on the parent's queue, even if it has nothing else to do.",
    "paused-queue": "Resume the queue. A refused obliterate leaves it paused too.",
    "workers-stopped": "Start or resume a worker on that queue.",
    "crashed-worker": "Keep a worker running on that queue, with stalled checks on.",
    "hung-processor": "Put a timeout around what the processor awaits.",
    "queue-full": "End the jobs that hold the slots, or raise the worker or global concurrency.",
    "other-parent": "A job has one parent. Give each flow's children ids of their own.",
    "never-released": "Remove the parent and add its flow again.",
    "stalled-too-often": (
        "Find what kills or blocks the worker, or raise lockDuration or maxStalledCount."
    ),
    "pending-sibling": (
        "removeUnprocessedChildren spares active children. After it, call moveToWaitingChildren"
        " and raise WaitingChildrenError if that returns true; finish on the next start."
    ),
    "removed-on-fail": "Give the child a failure policy, or keep its failures.",
    "cleared-children": "Remove the root with job.remove(), which takes the whole flow.",
    "dropped-add": "Use new ids or remove the old jobs first, unless dropping is what you want.",
    "work-after-failure": (
        "A failure cancels nothing. Call removeUnprocessedChildren on the failed parent, or let"
        " children check its state before they work."
    ),
    "ran-twice": "Make the processor idempotent.",
    "slow-removal": (
        "Remove the children one at a time, newest first, or split the flow into smaller ones."
    ),
    "socket-timeout": "Set socket_timeout to None, or above 10, in the connection's options.",
    "too-deep": "Add the flow in parts, each with the last job of the one before as its `parent`.",
    "leftovers": (
        "Set removeOnComplete and removeOnFail on the children too, or remove the root with"
        " job.remove() in place of its own retention."
    ),
}


@dataclass
class Finding:
    kind: str
    message: str  # about the first job
    jobs: dict[Hashable, None] = field(default_factory=dict)
    roots: dict[int, None] = field(default_factory=dict)  # whose end it explains
    chain: str = ""
    involved: list[int] = field(default_factory=list)  # the jobs that it names

    @property
    def remedy(self) -> str:
        return REMEDIES[self.kind]

    @property
    def sentence(self) -> str:
        if len(self.jobs) < 2:
            return self.message
        flows = f", in {len(self.roots):,} flows" if len(self.roots) > 1 else ""
        return f"{self.message} ({len(self.jobs):,} jobs like this{flows}.)"


class Findings:
    def __init__(self, history: History) -> None:
        self._history = history
        self._found: dict[tuple[str, Hashable], Finding] = {}

    def add(self, kind: str, group: Hashable, job: Hashable, message: Callable[[], str]) -> Finding:
        """`message` is called only for the first job of a kind and group."""
        if (kind, group) not in self._found:
            self._found[kind, group] = Finding(
                kind, message(), involved=[job] if isinstance(job, int) else []
            )
        finding = self._found[kind, group]
        finding.jobs[job] = None
        return finding

    def blame(self, finding: Finding, job: int, top: int) -> None:
        """Make this a cause of how `top`, an ancestor of the job, ended."""
        finding.roots[top] = None
        if not finding.chain:
            history, path = self._history, [job]
            while path[-1] != top and history.forest.depth[path[-1]]:
                path.append(history.jobs[path[-1]].parent or 0)
            path.reverse()
            skipped = len(path) - _LONGEST_CHAIN + 1
            shown = path if skipped < 2 else [*path[:3], *path[-3:]]
            finding.involved += shown
            links = [f"{history.name(i)} ({history.jobs[i].state})" for i in shown]
            if skipped >= 2:
                links.insert(3, f"{skipped:,} more")
            finding.chain = " → ".join(links)

    def causes_first(self) -> list[Finding]:
        return sorted(self._found.values(), key=lambda finding: not finding.roots)
