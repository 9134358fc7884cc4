"""The unfinished jobs that Redis has lost, through something other than BullMQ's scripts."""

from collections.abc import Iterable
from operator import itemgetter

from flowsim.record.format import ENDED, STATES, LossRow
from flowsim.record.traces import STATE_OF_KEY, JobTrace, QueueTrace
from flowsim.store.base import Engine


class Losses:
    """Keeps each loss until the job comes back."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._deleted: list[LossRow] = []
        self._unlisted: dict[JobTrace, LossRow] = {}  # their hashes remain, so they may come back
        self._unsaved: dict[JobTrace, LossRow] = {}  # Redis lost their adds

    def rows(self) -> list[LossRow]:
        rows = [*self._deleted, *self._unlisted.values(), *self._unsaved.values()]
        return sorted(rows, key=itemgetter(0, 1))

    def note_deleted(self, time: int, job: JobTrace, state: str, command: str) -> None:
        self._deleted.append(LossRow(time, job.index, state, command))

    def note_unsaved(self, time: int, job: JobTrace, state: str, cause: str) -> None:
        self._unlisted.pop(job, None)
        self._unsaved[job] = LossRow(time, job.index, state, cause)

    def note_listed(self, job: JobTrace) -> None:
        if self._unlisted:
            self._unlisted.pop(job, None)

    def note_added_again(self, job: JobTrace) -> None:
        """Forget a lost add whose custom id is added again.

        A numeric id came from the counter and now names another job, so that loss stands.
        """
        if (loss := self._unsaved.pop(job, None)) is not None and job.id.isdigit():
            self._deleted.append(loss)

    def forget_after(self, time: int) -> None:
        """Forget the losses that writes after this time caused, since those have been undone."""
        self._deleted = [loss for loss in self._deleted if loss.time <= time]
        self._unlisted = {job: loss for job, loss in self._unlisted.items() if loss.time <= time}

    def find_unlisted(self, time: int, command: str, queue: QueueTrace, state: str) -> None:
        """Note the jobs that should be in the list or set of this state, and are not."""
        for job in self._missing_from(queue, state):
            self._unlisted.setdefault(job, LossRow(time, job.index, state, command))

    def unnoticed(self, queues: Iterable[QueueTrace]) -> dict[int, str]:
        """The state of each job that is not listed in it, and has no loss to explain that."""
        return {
            job.index: state
            for queue in queues
            for state in STATES
            if state not in ENDED and queue.counts[state]
            for job in self._missing_from(queue, state)
            if job not in self._unlisted
        }

    def _missing_from(self, queue: QueueTrace, state: str) -> list[JobTrace]:
        size, members = (
            ("LLEN", "LRANGE") if state in ("waiting", "active") else ("ZCARD", "ZRANGE")
        )
        keys = [queue.base + name for name, its in STATE_OF_KEY.items() if its == state]
        keys = [key for key in keys if self._engine.command("TYPE", key) in ("list", "zset")]
        listed_count = sum(self._engine.command(size, key) for key in keys)
        if listed_count >= queue.counts[state] and not queue.has_lost_keys:
            return []
        listed = {job_id for key in keys for job_id in self._engine.command(members, key, 0, -1)}
        return [job for job in queue.jobs.values() if job.state == state and job.id not in listed]
