"""Finds the jobs that keep flows from finishing.

It walks down from the parents in `waiting-children`, and asks about their pending children 500 at a
time. Only a child that seems to block is read, and it stands for all siblings that block for the
same reason. So a million healthy children cost a few microseconds each.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from flowsim.live.health import Health, confirm_all
from flowsim.live.live_queues import LiveQueue
from flowsim.live.live_server import PAGE, pages
from flowsim.live.reader import JobReader, LiveJob
from flowsim.record.format import ENDED

# `queue` means that the job is in a queue that starts nothing, and `unlisted` that it has its hash
# but is in none of its queue's lists. `childless` is a parent that has no pending child.
Reason = Literal["failed", "removed", "completed", "queue", "hung", "unlisted", "childless"]

# Failed siblings may have different errors, so more of them are read.
_MOST_FAILED_SIBLINGS = 20
_MOST_JOBS_WITHOUT_PARENT = 20


@dataclass(slots=True)
class Blocker:
    job: LiveJob
    reason: Reason
    parent: str | None = None  # the key of the parent that lists it
    count: int = 1  # of the jobs that it stands for


class Blockers:
    def __init__(self, reader: JobReader, health: Mapping[LiveQueue, Health]) -> None:
        self._reader, self._server, self._health = reader, reader.server, health
        self.parents: dict[str, None] = {}  # the keys of the jobs in waiting-children
        self._found: list[Blocker] = []
        self._children_held: Counter[LiveQueue] = Counter()

    def find(self) -> list[Blocker]:
        """The blockers that are still there at a second look."""
        queues = [queue for queue in self._health if queue.seen.counts["waiting-children"]]
        for queue in queues:
            (pairs,) = self._server.scan_all("ZSCAN", [queue.base + "waiting-children"])
            self.parents.update((queue.base + job_id, None) for job_id, _ in pairs)
        with self._server.showing(len(self.parents), "waiting parents checked") as advance:
            for page in pages(self.parents):
                self._check_children(page)
                advance(len(page))
        self._add_jobs_without_parent()
        confirm_all(self._health.values())
        confirmed: list[Blocker] = []
        with self._server.showing(len(self._found), "suspects read again") as advance:
            for suspects in pages(self._found):
                confirmed += self._still_blocking(suspects)
                advance(len(suspects))
        return confirmed

    def _check_children(self, parents: Sequence[str]) -> None:
        found = self._server.scan_all("SSCAN", [f"{key}:dependencies" for key in parents])
        split, is_parent = self._reader.queues.split, self.parents.__contains__
        children: dict[LiveQueue, list[tuple[str, str]]] = defaultdict(list)
        for parent, keys in zip(parents, found, strict=True):
            if not keys:
                self._found.append(Blocker(self._reader.job(parent), "childless"))
            for key in keys:
                if not is_parent(key):
                    queue, job_id = split(key)
                    children[queue].append((job_id, parent))
        for queue, pairs in children.items():
            siblings: dict[tuple[str, Reason], list[str]] = defaultdict(list)
            for page in pages(pairs):
                reasons = self._reasons(queue, [job_id for job_id, _ in page])
                for (job_id, parent), reason in zip(page, reasons, strict=True):
                    if reason:
                        siblings[parent, reason].append(job_id)
            for (parent, reason), ids in siblings.items():
                if reason == "queue":
                    self._children_held[queue] += len(ids)
                most = {"failed": _MOST_FAILED_SIBLINGS, "hung": len(ids)}.get(reason, 1)
                self._add(queue, sorted(ids)[:most], reason, parent, len(ids))

    def _add(
        self, queue: LiveQueue, ids: Sequence[str], reason: Reason, parent: str | None, count: int
    ) -> None:
        """Notes these jobs as suspects. Together they stand for `count` jobs."""
        for at, job_id in enumerate(ids):
            share = count // len(ids) + (at < count % len(ids))
            self._found.append(
                Blocker(self._reader.job(queue.base + job_id), reason, parent, share)
            )

    def _reasons(self, queue: LiveQueue, ids: Sequence[str]) -> list[Reason | None]:
        """Why each of these pending children blocks its parent, or None if it does not."""
        health = self._health.get(queue)
        if health is None:  # all of the queue's own keys are gone, or it is new
            return ["removed" if gone else None for gone in self._are_gone(queue, ids)]
        look = health.look
        usual: Reason | None = "queue" if health.trouble else None
        reasons = [usual if look.unfinished else "unlisted"] * len(ids)
        if look.active:
            for at, job_id in enumerate(ids):
                if job_id in look.active and look.active[job_id].is_locked:
                    reasons[at] = "hung" if job_id in health.hung else None
        for state in ("failed", "completed"):
            if look.counts[state]:
                for at, score in enumerate(self._server.ask("ZMSCORE", queue.base + state, *ids)):
                    if score is not None:
                        reasons[at] = state
        for at, gone in enumerate(self._are_gone(queue, ids)):
            if gone:
                reasons[at] = "removed"
        return reasons

    def _are_gone(self, queue: LiveQueue, ids: Sequence[str]) -> list[bool]:
        keys = [queue.base + job_id for job_id in ids]
        if self._server.ask("EXISTS", *keys) == len(keys):
            return [False] * len(keys)
        return [not found for found in self._server.ask_all(("EXISTS", key) for key in keys)]

    def _add_jobs_without_parent(self) -> None:
        """Notes the hung jobs, and the jobs of troubled queues, that no parent waits for."""
        held = {blocker.job.key for blocker in self._found}
        for queue, health in self._health.items():
            hung = sorted(job_id for job_id in health.hung if queue.base + job_id not in held)
            self._add(queue, hung, "hung", None, len(hung))
            lockless = [job_id for job_id, job in health.look.active.items() if not job.is_locked]
            locked = len(health.look.active) - len(lockless)
            count = health.look.unfinished - locked - self._children_held[queue]
            if health.trouble and count > 0:
                ids = [*lockless, *queue.next_ids(PAGE)]
                asked = (("HGET", queue.base + job_id, "parentKey") for job_id in ids)
                parents = zip(ids, self._server.ask_all(asked), strict=True)
                ids = [job_id for job_id, parent in parents if parent not in self.parents]
                self._add(queue, ids[: min(count, _MOST_JOBS_WITHOUT_PARENT)], "queue", None, count)

    def _still_blocking(self, suspects: Sequence[Blocker]) -> Iterator[Blocker]:
        """Reads the suspects again, and yields those that still block.

        Each job is read before its parent's list of pending children. BullMQ changes both in one
        script, so a child that has ended and is listed after that is really stuck there.
        """
        self._reader.read(suspect.job for suspect in suspects)
        suspects = [suspect for suspect in suspects if self._is_as_suspected(suspect)]
        questions = (
            ("SISMEMBER", f"{suspect.parent}:dependencies", suspect.job.key)
            if suspect.parent
            else ("EXISTS", f"{suspect.job.key}:dependencies")
            for suspect in suspects
        )
        for suspect, answer in zip(suspects, self._server.ask_all(questions), strict=True):
            if suspect.reason == "childless":
                if not answer and self._still_waits(suspect.job):
                    suspect.job.state = "waiting-children"
                    yield suspect
            elif answer or not suspect.parent:
                yield suspect

    def _is_as_suspected(self, suspect: Blocker) -> bool:
        job, health = suspect.job, self._health.get(suspect.job.queue)
        if suspect.reason == "childless":  # its id stays in the set even if its hash is evicted
            return job.state in ("waiting-children", "removed")
        if suspect.reason in ENDED or health is None:
            return job.state == suspect.reason
        if suspect.reason == "hung":
            return job.id in health.hung and job.state == "active"
        if suspect.reason == "unlisted":
            return job.state == "waiting" and health.has_stood_still
        return bool(health.trouble) and job.state not in (*ENDED, "waiting-children")

    def _still_waits(self, parent: LiveJob) -> bool:
        """Whether a parent is still in waiting-children with no pending child.

        One that adds children in steps may have left that state and come back with new ones.
        """
        waiting, pending = self._server.ask_all(
            [
                ("ZSCORE", parent.queue.base + "waiting-children", parent.id),
                ("EXISTS", f"{parent.key}:dependencies"),
            ]
        )
        return waiting is not None and not pending
