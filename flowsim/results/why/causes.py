"""Follows each stuck or failed flow down to the jobs that made it so."""

from collections.abc import Iterator
from functools import cached_property, partial

from flowsim.record.format import ENDED, STALLED_CHECK, DropRow
from flowsim.results.why.active_jobs import ActiveJobs
from flowsim.results.why.evidence import FAILED_CHILDREN
from flowsim.results.why.failed_jobs import note_failure
from flowsim.results.why.findings import Advice, Finding, Findings
from flowsim.results.why.lost_jobs import as_loss, how_it_was_lost, prevention
from flowsim.results.why.ready_jobs import ReadyJobs
from flowsim.results.why.wording import (
    ADD_THE_CHILD_AGAIN,
    ADD_THE_FLOW_AGAIN,
    FREE_THE_PARENT,
    quoted,
)
from flowsim.support.markup import clipped
from flowsim.support.times import readable


def find_causes(findings: Findings) -> None:
    _Causes(findings).find()


class _Causes:
    def __init__(self, findings: Findings) -> None:
        self._history = history = findings.run.history
        self._record = history.record
        self._jobs = history.jobs
        self._findings = findings
        self._run = findings.run
        self._ready, self._active = ReadyJobs(findings), ActiveJobs(findings)
        self._seen: set[int] = set()
        self._refused = {d.parent: d for d in self._record.drops if d.existing is not None}
        self._added_twice = {
            d.existing: d.time for d in self._record.drops if d.cause == "duplicate"
        }

    def find(self) -> None:
        for index in self._history.forest.top_down:
            job = self._jobs[index]
            failed_root = job.parent is None and job.last_finish == "failed"
            if index not in self._seen and (job.state not in ENDED or failed_root):
                for finding, culprit in self._below(index):
                    self._findings.blame(finding, culprit, index)

    def _below(self, top: int) -> Iterator[tuple[Finding, int]]:
        """Each reason why this job is stuck or failed, with the descendant that is to blame."""
        reached, mistakes = [top], self._findings.first_mistakes
        for index in reached:  # grows as it goes
            if index in self._seen:
                continue
            self._seen.add(index)
            state = self._jobs[index].state
            if index in mistakes:
                yield mistakes[index], index
            elif state == "waiting-children":
                pending = self._record.pending[index]
                reached += (child for child in pending if self._jobs[child].state not in ENDED)
                yield from self._never_ending_waits(index, pending)
                if top in pending and self._jobs[top].state == "waiting-children":
                    describe = partial(self._circle, top, index)
                    yield self._findings.add("circular-wait", None, index, describe), index
            elif state not in ENDED:
                if finding := (self._active if state == "active" else self._ready).note(index):
                    yield finding, index
            elif children := self._children_to_blame(index):
                reached += children
            else:
                yield note_failure(self._findings, index, top, None), index

    def _never_ending_waits(self, parent: int, pending: list[int]) -> Iterator[tuple[Finding, int]]:
        """Finds the pending children that have ended, and so will never release the parent."""
        add, states = self._findings.add, [self._jobs[child].state for child in pending]
        drop = self._refused.get(parent)
        if not pending and drop is not None and drop.cause == "other-parent":
            yield add("other-parent", None, parent, partial(self._taken, parent, drop)), parent
        elif not pending or "completed" in states:
            drop = drop or self._orphan_added_with(parent)
            describe = partial(self._unreleased, parent, drop)
            yield add("never-released", drop is None, parent, describe), parent
        for child, state in zip(pending, states, strict=True):
            if state == "removed":
                loss = as_loss(self._history.last_change(child))
                group = loss and loss.command, _is_custom_id(self._jobs[child].id)
                yield add("lost-child", group, child, partial(self._lost, child, parent)), child
            elif state == "failed":
                yield self._failed_child(child, parent)

    @cached_property
    def _orphans_added_again(self) -> dict[int, DropRow]:
        """By time, the duplicate adds of jobs whose old parent has been removed.

        BullMQ does not store the new parent then, so only the add's time links the job to it.
        """
        drops = {}
        for drop in self._record.drops:
            owner = None if drop.existing is None else self._jobs[drop.existing].parent
            if drop.cause == "duplicate" and owner is not None:
                # The old parent's id may be the very one that is being used again.
                before = self._run.change_at(owner, drop.time - 1)
                if self._jobs[owner].state == "removed" or (before and before.state == "removed"):
                    drops[drop.time] = drop
        return drops

    def _orphan_added_with(self, parent: int) -> DropRow | None:
        added = [row.time for row in self._history.changes(parent) if row.before is None]
        return self._orphans_added_again.get(added[-1]) if added else None

    def _failed_child(self, child: int, parent: int) -> tuple[Finding, int]:
        origin, findings = child, self._findings
        while (below := self._children_to_blame(origin)) and self._jobs[below[0]].state in ENDED:
            origin = below[0]
        if policy := self._jobs[child].policy:
            if self._was_added_after_failing(child):
                describe = partial(self._added_again, child, origin, parent)
                return findings.add("failed-again", None, child, describe), origin
            group = policy, self._history.last_change(child).script
            describe = partial(self._policy_did_not_act, child, policy, parent)
            return findings.add("failed-child", group, child, describe), origin
        mistake = findings.first_mistakes.get(origin)
        return mistake or note_failure(findings, origin, child, parent), origin

    def _was_added_after_failing(self, job: int) -> bool:
        added_at = self._added_twice.get(job)
        return added_at is not None and added_at >= self._history.last_change(job).time

    def _children_to_blame(self, index: int) -> list[int]:
        """The children whose failure BullMQ failed this job for."""
        if (imposed := self._run.imposed(index)) is not None:
            # The child's id may since have been added again, under another parent.
            child, depth = imposed.child, self._history.forest.depth
            if child is None or self._jobs[child].parent != index or not depth[child]:
                return []
            return [child]
        if self._run.failed_on_refusal(index, FAILED_CHILDREN):
            children = self._history.forest.children.get(index, [])
            fatal = [i for i in children if self._jobs[i].policy == "failParentOnFailure"]
            failed = [i for i in fatal if self._jobs[i].last_finish == "failed"]
            # Some versions go on refusing for a child that has been retried since.
            return failed or [i for i in fatal if self._has_ever_failed(i)]
        return []

    def _has_ever_failed(self, job: int) -> bool:
        return any(change.state == "failed" for change in self._history.changes(job))

    def _policy_did_not_act(self, child: int, policy: str, parent: int) -> Advice:
        name, version = self._history.name, self._run.version
        why, remedy = "The cause is unknown.", FREE_THE_PARENT
        if not version.has(policy):
            why = f"{version} ignores {policy}."
        elif self._history.last_change(child).script == STALLED_CHECK:
            why = f"The stalled check of {version} failed it, and did not apply the policy."
            remedy = f"Upgrade BullMQ. {FREE_THE_PARENT}"
        return (
            f"{name(child)} failed with {quoted(self._jobs[child].failed_reason)} and has {policy},"
            f" yet {name(parent)} still waits for it. {why}",
            remedy,
        )

    def _added_again(self, child: int, origin: int, parent: int) -> Advice:
        name = self._history.name
        error = quoted(self._jobs[origin].failed_reason or self._jobs[child].failed_reason)
        return (
            f"{name(child)} had already failed with {error} when it was added again. A failure"
            f" policy acts only at the moment of failure, so {name(parent)} waits for ever.",
            f"Remove a failed job before you add its flow again. {FREE_THE_PARENT}",
        )

    def _circle(self, top: int, parent: int) -> Advice:
        name = self._history.name
        return (
            f"{name(top)} was added again as a child of {name(parent)}, which it was already"
            " waiting for. BullMQ allows that, so each waits for the other for ever.",
            "Give the new child an id that none of its ancestors has.",
        )

    def _taken(self, parent: int, drop: DropRow) -> Advice:
        name = self._history.name
        child = "Its child" if drop.existing is None else name(drop.existing)
        owner = None if drop.existing is None else self._jobs[drop.existing].parent
        return (
            f"{child} already belonged to {'another parent' if owner is None else name(owner)}."
            f" BullMQ silently did not add it to {name(parent)}, so {name(parent)} waits for ever.",
            "A job can have only one parent. Give each flow's children ids of their own.",
        )

    def _unreleased(self, parent: int, drop: DropRow | None) -> Advice:
        name = self._history.name
        message = f"{name(parent)} waits for children, but none is left to release it."
        if drop is None or drop.existing is None:
            return f"{message} The cause is unknown.", ADD_THE_FLOW_AGAIN
        return (
            f"{message} {name(drop.existing)} was left from an earlier flow, and adding it again at"
            f" {readable(drop.time)} gave it no new parent.",
            "Remove the parent and the old child, and add the flow again. To prevent this, remove"
            " children no later than their parent, or give each flow's children new ids.",
        )

    def _lost(self, child: int, parent: int) -> Advice:
        name = self._history.name
        message = (
            f"{name(child)} is gone from Redis but is still a dependency of {name(parent)}, which"
            " waits for ever."
        )
        remedy = ADD_THE_CHILD_AGAIN if _is_custom_id(self._jobs[child].id) else ADD_THE_FLOW_AGAIN
        removal = self._history.last_change(child)
        if (loss := as_loss(removal)) is not None:
            how = f"It was lost when {how_it_was_lost(loss)}."
            return f"{message} {how}", f"{remedy} {prevention(loss)}"
        when = readable(removal.time)
        return f"{message} It was removed at {when} by {clipped(removal.script)}.", remedy


def _is_custom_id(job_id: str) -> bool:
    """Whether BullMQ accepts this as a `jobId`. It refuses its own counter's ids, and colons."""
    return not job_id.isdigit() and ":" not in job_id
