"""Finds the jobs that keep flows from finishing.

It walks down from the parents in `waiting-children`, and asks about their pending children 500 at a
time. Only a child that seems to block is read, and it stands for all siblings that block for the
same reason. So a million healthy children cost a few microseconds each.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Literal

from flowsim.live.health import Health, confirm_all
from flowsim.live.live_queues import LiveQueue
from flowsim.live.live_server import PAGE, pages
from flowsim.live.reader import JobReader, LiveJob, parents_among
from flowsim.record.format import ENDED

Reason = Literal[
    "failed",
    "removed",
    "completed",
    "hung",
    "queue",  # it is in a queue that starts nothing
    "unlisted",  # it has its hash, but is in none of its queue's lists
    "childless",  # it waits for children, and has none pending
    "hollow",  # it is listed as waiting for children, but its hash is gone
    "cycle",  # it is among its own pending descendants
]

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
        # The parent of each pending child that is a parent itself, or is gone. Both are keys.
        self.listed_by: dict[str, str] = {}
        self.lost_parents: set[str] = set()  # the keys of jobs that are gone, and had children
        self._found: list[Blocker] = []
        self._children_held: Counter[LiveQueue] = Counter()

    def find(self) -> list[Blocker]:
        """The blockers that are still there at a second look."""
        waiting: dict[LiveQueue, list[str]] = {}
        for queue in self._health:
            if queue.seen.counts["waiting-children"]:
                (pairs,) = self._server.scan_all("ZSCAN", [queue.base + "waiting-children"])
                waiting[queue] = [job_id for job_id, _ in pairs]
                self.parents.update((queue.base + job_id, None) for job_id in waiting[queue])
        with self._server.showing(len(self.parents), "waiting parents checked") as advance:
            for queue, ids in waiting.items():
                for page in pages(ids):
                    self._check_parents(queue, page)
                    advance(len(page))
        self._add_cycles()
        self._add_jobs_without_parent()
        confirm_all(self._health.values())
        confirmed: list[Blocker] = []
        with self._server.showing(len(self._found), "suspects read again") as advance:
            for suspects in pages(self._found):
                confirmed += self._still_blocking(suspects)
                advance(len(suspects))
        lost = [each.job for each in confirmed if each.reason in ("removed", "hollow")]
        self.lost_parents.update(job.key for job in parents_among(lost))
        return confirmed

    def _check_parents(self, own_queue: LiveQueue, parent_ids: Sequence[str]) -> None:
        parents = [own_queue.base + job_id for job_id in parent_ids]
        found = self._server.scan_all("SSCAN", [f"{key}:dependencies" for key in parents])
        gone = self._are_gone(own_queue, parent_ids)
        split, is_parent = self._reader.queues.split, self.parents.__contains__
        children: dict[LiveQueue, list[tuple[str, str]]] = defaultdict(list)
        for parent, keys, is_gone in zip(parents, found, gone, strict=True):
            if is_gone or not keys:
                job = self._reader.job(parent)
                self._found.append(Blocker(job, "hollow" if is_gone else "childless"))
            for key in keys:
                if is_parent(key):
                    self.listed_by[key] = parent
                else:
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
                elif reason == "removed":
                    self.listed_by.update((queue.base + job_id, parent) for job_id in ids)
                most = {"failed": _MOST_FAILED_SIBLINGS, "hung": len(ids)}.get(reason, 1)
                self._add(queue, sorted(ids)[:most], reason, parent, len(ids))

    def _add_cycles(self) -> None:
        """Notes one job of each cycle of parents."""
        reached_from: dict[str, str] = {}
        for start in self.listed_by:
            key = start
            while key in self.listed_by and key not in reached_from:
                reached_from[key] = start
                key = self.listed_by[key]
                if reached_from.get(key) == start:
                    self._found.append(Blocker(self._reader.job(key), "cycle", self.listed_by[key]))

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
        reasons = [usual] * len(ids)
        if not look.counts["waiting"]:  # that list is too slow to search, unlike the sets
            reasons = [usual if job_id in look.active else "unlisted" for job_id in ids]
        if look.active:
            for at, job_id in enumerate(ids):
                if job_id in health.hung:
                    reasons[at] = "hung"
                elif job_id in look.active and look.active[job_id].is_locked:
                    reasons[at] = None
        listed = () if look.counts["waiting"] else ("delayed", "prioritized")
        reason_by_state: dict[str, Reason | None] = dict.fromkeys(listed, usual)
        reason_by_state |= {"failed": "failed", "completed": "completed"}
        for state, reason in reason_by_state.items():
            if look.counts[state]:
                for at, score in enumerate(self._server.ask("ZMSCORE", queue.base + state, *ids)):
                    if score is not None:
                        reasons[at] = reason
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
            lockless = [job_id for job_id in health.look.lockless if job_id not in health.hung]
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
        children = [suspect for suspect in suspects if suspect.parent]
        asked = (("SISMEMBER", f"{each.parent}:dependencies", each.job.key) for each in children)
        yield from compress(children, self._server.ask_all(asked))
        parents = [each for each in suspects if each.reason in ("childless", "hollow")]
        yield from self._still_waiting(parents)
        yield from (s for s in suspects if not s.parent and s.reason in ("hung", "queue"))

    def _is_as_suspected(self, suspect: Blocker) -> bool:
        job, health = suspect.job, self._health.get(suspect.job.queue)
        if suspect.reason in ("childless", "cycle"):
            return job.state == "waiting-children"
        if suspect.reason == "hollow":
            return job.state == "removed"
        if suspect.reason in ENDED or health is None:
            return job.state == suspect.reason
        if suspect.reason == "hung":
            return job.id in health.hung and job.state == "active"
        if suspect.reason == "unlisted":
            return job.state == "waiting" and health.has_stood_still
        return bool(health.trouble) and job.state not in (*ENDED, "waiting-children")

    def _still_waiting(self, parents: Sequence[Blocker]) -> Iterator[Blocker]:
        """Yields the parents that are still in waiting-children, and still hollow or childless.

        One that adds children in steps may have left that state and come back with new ones.
        """
        asked = (
            command
            for job in (parent.job for parent in parents)
            for command in (
                ("ZSCORE", job.queue.base + "waiting-children", job.id),
                ("EXISTS", f"{job.key}:dependencies"),
                ("EXISTS", job.key),
            )
        )
        replies = pages(self._server.ask_all(asked), 3)
        for parent, (score, has_children, has_hash) in zip(parents, replies, strict=True):
            has_changed = has_hash if parent.reason == "hollow" else has_children
            if score is not None and not has_changed:
                yield parent
