"""Follows each stuck or failed flow down to the jobs that made it so."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

from flowsim.markup import clipped
from flowsim.record import ENDED, WorkerRow
from flowsim.results.history import History
from flowsim.results.why.findings import Findings
from flowsim.results.why.surprises import note_block

_STALLED = "job stalled more than allowable limit"

# A kind, what its jobs have in common, and the sentence for the first.
Cause = tuple[str, Hashable, Callable[[], str]]


class Causes:
    def __init__(self, history: History, findings: Findings) -> None:
        self._history = history
        self._record = record = history.record
        self._jobs = history.jobs
        self._findings = findings
        self._is_over = record.outcome != "unfinished"
        self._seen: set[int] = set()
        self._paused = {hold.queue_key for hold in record.holds if hold.end is None}
        self._refused = {d.parent: d for d in record.drops if d.cause == "other-parent"}
        self._blocks = {block.job: block for block in record.blocks}
        self._workers: dict[str, list[WorkerRow]] = defaultdict(list)
        for worker in record.workers:
            self._workers[worker.queue_key].append(worker)

    def find(self) -> None:
        for index in self._history.forest.top_down:
            job = self._jobs[index]
            failed_root = job.parent is None and job.last_finish == "failed"
            if index not in self._seen and (job.state not in ENDED or failed_root):
                self._descend(index)

    def _descend(self, top: int) -> None:
        reached = [top]
        for index in reached:  # grows as it goes
            if index in self._seen:
                continue
            self._seen.add(index)
            job = self._jobs[index]
            if job.state == "waiting-children":
                reached += self._awaited(index, top)
            elif job.state not in ENDED:
                self._note(self._why_not_running(index), index, top)
            elif child := self._child_to_blame(index):
                reached += child
            elif index in self._blocks and "has pending dependencies" in (job.failed_reason or ""):
                finding = note_block(self._history, self._findings, self._blocks[index])
                self._findings.blame(finding, index, top)
            else:
                self._note(self._failure(index, top), index, top)

    def _note(self, cause: Cause | None, job: int, top: int) -> None:
        if cause is not None:
            kind, group, message = cause
            self._findings.blame(self._findings.add(kind, group, job, message), job, top)

    def _awaited(self, parent: int, top: int) -> Iterator[int]:
        """The pending children that have not ended. Those that have are causes themselves."""
        pending = self._record.pending[parent]
        if not pending:
            self._note(self._never_released(parent), parent, top)
        for child in pending:
            if self._jobs[child].state not in ENDED:
                yield child
            elif self._jobs[child].state != "failed":
                self._note(self._never_released(parent), parent, top)
            else:
                origin = child
                while below := self._child_to_blame(origin):
                    origin = below[0]
                kind, group, message = self._failed_child(parent, child, origin)
                self._findings.blame(self._findings.add(kind, group, child, message), origin, top)

    def _child_to_blame(self, index: int) -> list[int]:
        job, forest = self._jobs[index], self._history.forest
        reason, children = job.failed_reason or "", forest.children.get(index, [])
        if reason.startswith("child "):
            keys = ((i, f"{self._jobs[i].queue_key}:{self._jobs[i].id}") for i in children)
            return [i for i, key in keys if reason == f"child {key} failed"]
        if "has at least one failed child" in reason:
            fatal = [i for i in children if self._jobs[i].policy == "failParentOnFailure"]
            return [i for i in fatal if self._jobs[i].last_finish == "failed"]
        return []

    def _error(self, index: int) -> tuple[Hashable, str]:
        """What like failures share, and the reason in quotes."""
        job = self._jobs[index]
        reason = job.failed_reason or ""
        general = re.sub(r"\w*\d[\w-]*", "", reason.replace(job.id, "").replace(job.name, ""))
        return (job.queue_key, general), f'"{clipped(reason)}"'

    def _failed_child(self, parent: int, child: int, origin: int) -> Cause:
        name, (group, reason) = self._history.name, self._error(origin)
        if self._jobs[child].policy:
            return "failed-again", None, lambda: (
                f"{name(child)} had failed with {reason} when it was added again, so its policy"
                f" never acts and {name(parent)} waits for ever."
            )  # fmt: skip
        how = f"with {reason}" if origin == child else f"because {name(origin)} did ({reason})"
        return "failed-child", group, lambda: (
            f"{name(child)} failed {how} and has no failure policy, so {name(parent)} waits for"
            " ever."
        )  # fmt: skip

    def _never_released(self, parent: int) -> Cause:
        name, drop = self._history.name, self._refused.get(parent)
        if drop is None or drop.existing is None:
            return "never-released", None, lambda: f"No child is left to release {name(parent)}."
        child, owner = drop.existing, self._jobs[drop.existing].parent
        return "other-parent", None, lambda: (
            f"{name(child)} already belonged to {'another' if owner is None else name(owner)}, so"
            f" BullMQ left it out of {name(parent)} without an error, and nothing releases that."
        )  # fmt: skip

    def _failure(self, index: int, top: int) -> Cause:
        name, job, (group, reason) = self._history.name, self._jobs[index], self._error(index)
        climbed = "" if index == top else f", and failParentOnFailure took that up to {name(top)}"
        if job.failed_reason == _STALLED:
            message = f"{name(index)} stalled more often than maxStalledCount allows{climbed}."
            return "stalled-too-often", job.queue_key, lambda: message
        tries = f" after {job.attempts_made:,} attempts" if job.attempts_made > 1 else ""
        return "failure", group, lambda: f"{name(index)} failed{tries} with {reason}{climbed}."

    def _why_not_running(self, index: int) -> Cause | None:
        job = self._jobs[index]
        workers = self._workers[job.queue_key]
        statuses = {worker.status for worker in workers}
        queue = f"queue '{clipped(job.queue if job.prefix == 'bull' else job.queue_key)}'"

        def cause(kind: str, sentence: str) -> Cause:
            return kind, job.queue_key, lambda: f"{self._history.name(index)} {sentence}"

        if not workers and job.deferred_failure:
            due = f'is due to fail with "{clipped(job.deferred_failure)}"'
            return cause("lazy-failure", f"{due}, but that takes a worker, and {queue} has none.")
        if not workers:
            return cause("no-worker", f"is in {queue}, which has no worker.")
        if not self._is_over:
            return None  # what is still to happen may set it going
        if job.state == "active":
            *_, (time, _, _, _, holder, *_) = self._history.changes(index)
            holders = [w for w in workers if w.name == holder and (w.started_at or 0) <= time]
            if holders and holders[-1].status != "crashed":
                return cause("hung-processor", "is active, but its processor never returns.")
            lost = f"was active on '{clipped(holder or '')}' when that worker died"
            return cause("crashed-worker", f"{lost}, and no other checks {queue} for stalled jobs.")
        if job.queue_key in self._paused:
            return cause("paused-queue", f"is in {queue}, which is paused.")
        if "running" in statuses:
            return cause("queue-full", f"is in {queue}, which never has a free slot.")
        kind = "crashed-worker" if statuses == {"crashed"} else "workers-stopped"
        return cause(kind, f"is in {queue}, whose workers are {' or '.join(sorted(statuses))}.")
