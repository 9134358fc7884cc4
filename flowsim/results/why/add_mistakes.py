"""Adds that made no job, or that made jobs a second time."""

import re
from bisect import bisect_right
from collections import defaultdict
from functools import cached_property, partial
from itertools import compress, pairwise

from flowsim.record.format import ENDED, FINISHED, DropRow
from flowsim.results.history import Transition
from flowsim.results.why.findings import Advice, Findings
from flowsim.support.markup import clipped
from flowsim.support.times import readable

# BullMQ's counter, a UUID, or an id that flowsim made from the job's name.
_GENERATED_ID = re.compile(r"^\d+$|^[0-9a-f-]{32,36}$|-[0-9a-f]{8}(-\d+)?$")


def find_add_mistakes(findings: Findings) -> None:
    if findings.run.record.drops:
        _Adds(findings).find()
    _children_added_by_each_attempt(findings)
    _missed_deduplications(findings)


def _missed_deduplications(findings: Findings) -> None:
    """Jobs that were added although another held their deduplication id, after a third's removal.

    Without such a removal the id may have been freed on purpose, which the record does not show.
    """
    run = findings.run

    def describe(job: int, holder: int, removal: Transition) -> Advice:
        return (
            f"{run.name(job)} was added although {run.name(holder)} had the same deduplication id"
            f" and had not finished. Just before, {run.name(removal.job)}, an older job with that"
            f" id, had been removed at {readable(removal.time)}.",
            "Upgrade BullMQ, since older versions free the id when any job that had it is removed.",
        )

    ids = {}
    for index in run.jobs_with_option("deduplication"):
        option = run.options(index).get("deduplication")
        if isinstance(option, dict) and option.keys() == {"id"}:
            ids[index] = run.jobs[index].queue_key, option["id"]
    holders: dict[object, int] = {}
    removals: dict[object, Transition] = {}
    for position in sorted(each for job in ids for each in run.history.positions[job]):
        change = run.history.transition(position)
        job, key = change.job, ids[change.job]
        if change.before is None:
            if key in holders and key in removals:
                advice = partial(describe, job, holders[key], removals[key])
                findings.add("not-deduplicated", key[0], job, advice)
            holders[key] = job
            removals.pop(key, None)
        elif holders.get(key) == job and change.state in ENDED:
            del holders[key]
        elif change.state == "removed":
            removals[key] = change


def _children_added_by_each_attempt(findings: Findings) -> None:
    """Processors that added children, failed or stalled, and then added the same ones again."""
    run, history = findings.run, findings.run.history
    if not history.forest.children:
        return

    def describe(parent: int, child: int) -> Advice:
        return (
            f"The processor of {run.name(parent)} added children in an attempt that did not finish,"
            f" and added children with the same names, such as {run.name(child)}, in the next. Both"
            " sets of children run.",
            "Once the children are added, save that step with updateData and skip it on the next"
            " start. Or give every child a jobId that is the same each time.",
        )

    interrupted = set(compress(history.column("job"), history.column("reason")))
    for parent in sorted(interrupted & history.forest.children.keys()):
        own = history.positions[parent]
        # The children that each attempt added, by the index in `own` of the attempt's end.
        batches: dict[int, list[int]] = defaultdict(list)
        for child in history.forest.children[parent]:
            end = bisect_right(own, history.positions[child][0])
            if (
                end
                and history.transition(own[end - 1]).state == "active"
                and _GENERATED_ID.search(run.jobs[child].id)
            ):
                batches[end].append(child)
        for (end, first), (_, second) in pairwise(sorted(batches.items())):
            names = [[run.jobs[child].name for child in batch] for batch in (first, second)]
            if history.transition(own[end]).reason is not None and names[0] == names[1]:
                group = "retried", run.jobs[parent].queue_key
                findings.add("added-twice", group, parent, partial(describe, parent, second[0]))


class _Adds:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._run = findings.run

    def find(self) -> None:
        run, explained = self._run, self._children_added_twice()
        for number, drop in enumerate(run.record.drops):
            if self._was_added_later(drop) or self._is_a_schedulers(drop):
                continue
            if drop.cause == "duplicate" and (drop.time, drop.existing) in explained:
                continue
            if self._left_its_parent_stuck(drop):
                continue  # `causes.py` reports it
            meant = self._by_unprefixed_key.get(drop.parent_key or "")
            if drop.cause == "missing-parent" and drop.parent is None and meant is not None:
                self._note_missing_prefix(drop, meant)
            elif drop.cause == "missing-parent" and self._follows_a_deduplication(drop):
                describe = partial(_describe_orphan, drop)
                self._findings.add("dropped-add", "orphan", ("drop", number), describe)
            elif end := self._end_of_holder(drop):
                describe = partial(self._stale_key, drop, end)
                self._findings.add("dropped-add", "stale key", ("drop", number), describe)
            else:
                is_missed = drop.cause != "duplicate" and self._ran_after(drop.parent, drop.time)
                group = _remedy(drop), is_missed
                describe = partial(self._dropped, drop)
                self._findings.add("dropped-add", group, ("drop", number), describe)

    def _follows_a_deduplication(self, drop: DropRow) -> bool:
        """Whether an add to the missing parent's queue was deduplicated at the same instant."""
        queue_key = (drop.parent_key or "").rpartition(":")[0]
        return drop.parent is None and (drop.time, queue_key) in self._deduplications

    @cached_property
    def _deduplications(self) -> set[tuple[int, str]]:
        drops = (drop for drop in self._run.record.drops if drop.cause == "deduplicated")
        return {(drop.time, self._run.jobs[drop.existing or 0].queue_key) for drop in drops}

    def _was_added_later(self, drop: DropRow) -> bool:
        """Whether a deduplicated add made its job later on, as `keepLastIfActive` does."""
        if drop.cause != "deduplicated" or drop.existing is None:
            return False
        holder = self._run.jobs[drop.existing]
        return drop.id != holder.id and f"{holder.queue}:{drop.id}" in self._by_unprefixed_key

    def _end_of_holder(self, drop: DropRow) -> Transition | None:
        """The end of the job that deduplicated this add, if it ended earlier and set no `ttl`."""
        if drop.cause != "deduplicated" or drop.existing is None:
            return None
        option = self._run.options(drop.existing).get("deduplication")
        change = self._run.change_at(drop.existing, drop.time)
        if not isinstance(option, dict) or option.get("ttl") or change is None:
            return None
        return change if change.state in ENDED and change.time < drop.time else None

    def _is_a_schedulers(self, drop: DropRow) -> bool:
        """Whether a scheduler made this add. Its duplicates are dropped by design."""
        return drop.existing is not None and "repeat" in self._run.options(drop.existing)

    def _left_its_parent_stuck(self, drop: DropRow) -> bool:
        pending = None if drop.parent is None else self._run.record.pending.get(drop.parent)
        if pending is None or drop.existing is None or drop.cause == "deduplicated":
            return False
        child = self._run.jobs[drop.existing]
        return not pending or bool(
            child.policy and child.state == "failed" and child.parent == drop.parent
        )

    @cached_property
    def _by_unprefixed_key(self) -> dict[str, int]:
        """Each job, by the keys that a user might give by mistake: with no prefix, or `bull`."""
        jobs = self._run.jobs
        keys = {
            f"bull:{job.queue}:{job.id}": i for i, job in enumerate(jobs) if job.prefix != "bull"
        }
        return keys | {f"{job.queue}:{job.id}": index for index, job in enumerate(jobs)}

    @cached_property
    def _last_run(self) -> dict[int, int]:
        """When each job last completed."""
        rows = self._run.record.transitions
        return {job: time for time, job, _, state, *_ in rows if state == "completed"}

    def _ran_after(self, parent: int | None, time: int) -> bool:
        return parent is not None and self._last_run.get(parent, -1) >= time

    def _children_added_twice(self) -> set[tuple[int, int | None]]:
        """Notes the children that were added anew when their parent's add was a duplicate.

        Returns the time and the parent of each such add.
        """
        run, findings = self._run, self._findings
        duplicated: dict[int | None, int] = {}
        explained: set[tuple[int, int | None]] = set()
        added = set[int]()
        refused_for = {(b.job, child): b.time for b in run.record.blocks for child, _ in b.pending}
        for time, job, event in run.record.events:
            if event == "duplicated":
                duplicated[job] = time
            elif event == "added":
                parent = run.jobs[job].parent
                if parent is not None and duplicated.get(parent) == time:
                    describe = partial(self._added_twice, time, parent, job, job in added)
                    finding = findings.add("added-twice", job in added, job, describe)
                    explained.add((time, parent))
                    if refused_for.get((parent, job), -1) >= time:
                        findings.early_returns[parent] = finding
                added.add(job)
        return explained

    def _added_twice(self, time: int, parent: int, child: int, was_removed: bool) -> Advice:
        run, name = self._run, self._run.name
        change = run.change_at(parent, time - 1)
        why = "had been removed, which freed its id" if was_removed else "had an id that was new"
        check = "Look for the job with queue.getJob before you add its flow again"
        message = (
            f"{name(parent)} was added again at {readable(time)}. BullMQ kept the existing job but"
            f" still added the children: {name(child)} {why}, so its work is done again."
        )
        if change is not None and change.state in FINISHED:
            message += f" {name(parent)} had already {change.state}, and does not run again."
        if was_removed:
            return message, f"{check}, or keep the children for as long as their parent."
        return message, f"{check}, or give every child a jobId that is the same each time."

    def _note_missing_prefix(self, drop: DropRow, meant: int) -> None:
        run, parent = self._run, self._run.jobs[meant]

        def describe() -> Advice:
            given = (drop.parent_key or "").removesuffix(f":{parent.id}")
            message = (
                f"Adding '{clipped(drop.id)}' at {readable(drop.time)} made no job, because its"
                f" parent's queue was given as '{clipped(given)}'. BullMQ needs the name with the"
                f" queue's prefix, '{clipped(parent.queue_key)}'."
            )
            if self._ran_after(meant, drop.time):
                message += f" {run.name(meant)} ran without it."
            return message, "Set parent.queue to the parent job's queueQualifiedName."

        finding = self._findings.add("parent-without-prefix", parent.queue_key, meant, describe)
        # The add was refused, and the text confirms that the parent's processor failed with that.
        has_failed = parent.last_finish == "failed"
        if has_failed and "Missing key for parent" in (parent.failed_reason or ""):
            self._findings.first_mistakes[meant] = finding

    def _stale_key(self, drop: DropRow, end: Transition) -> Advice:
        return (
            f"An add at {readable(drop.time)} made no job: {self._run.name(end.job)} still held its"
            f" deduplication id, although it became {end.state} at {readable(end.time)}. That"
            " id has no ttl, so it does not expire.",
            "Free the id with the queue's removeDeduplicationKey, and add the job again.",
        )

    def _dropped(self, drop: DropRow) -> Advice:
        name = self._run.name
        existing = "another job" if drop.existing is None else name(drop.existing)
        parent = "" if drop.parent is None else name(drop.parent)
        key = f" '{clipped(drop.parent_key)}'" if drop.parent_key else ""
        why = {
            "duplicate": "a job with that id existed, and kept its own data and options",
            "deduplicated": f"{existing} held its deduplication id",
            "other-parent": "a job with that id belonged to another parent",
            "missing-parent": f"its parent {parent} had been removed"
            if parent
            else f"its parent{key} did not exist",
        }[drop.cause]
        outcome = "used the existing job" if drop.cause == "duplicate" else "ran without it"
        add = f"Adding '{clipped(drop.id)}'"
        if drop.cause == "deduplicated" and drop.id == self._run.jobs[drop.existing or 0].id:
            add = "An add"  # older versions do not say which job was dropped
        message = f"{add} at {readable(drop.time)} made no job: {why}."
        if self._ran_after(drop.parent, drop.time):
            message += f" Its parent {parent} {outcome}."
        return message, _remedy(drop)


def _describe_orphan(drop: DropRow) -> Advice:
    return (
        f"Adding '{clipped(drop.id)}' at {readable(drop.time)} made no job: its parent did not"
        " exist. An add to the parent's queue had just been deduplicated.",
        "A deduplicated parent takes no new children. If they should run, give each flow's parent"
        " a deduplication id of its own.",
    )


def _remedy(drop: DropRow) -> str:
    if drop.cause == "duplicate":
        return (
            "A job holds its id until it is removed, even after it has finished. If each add"
            " should run, use new ids, or remove the old job first."
        )
    if drop.cause == "deduplicated":
        return "If each of these jobs should run, give them different deduplication ids."
    if drop.cause == "other-parent":
        return "A job can have only one parent. Give each flow's children ids of their own."
    if drop.parent is None:
        return "Add the parent first, and give its id and queueQualifiedName as `parent`."
    return "Add children before their parent is removed."
