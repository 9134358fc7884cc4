"""Look-ups in a record that several finders need."""

from bisect import bisect_left, bisect_right
from functools import cached_property
from math import inf
from operator import attrgetter
from typing import Any

import orjson

from flowsim.record.format import (
    FAILOVER,
    BusyRow,
    FaultRow,
    ImposedFailureRow,
    LossRow,
    UnsettledRow,
    WorkerEventRow,
    WorkerRow,
)
from flowsim.results.history import History, Transition, grouped
from flowsim.results.why.versions import Version
from flowsim.results.why.waiting import WaitCauses
from flowsim.support.bullmq_constants import LONGEST_RETRY_GAP
from flowsim.support.markup import clipped
from flowsim.support.times import readable

Options = dict[str, Any]

# The errors that BullMQ throws for some of its scripts' refusals, by a part of their message.
PENDING_CHILDREN = -4, "has pending dependencies"
MISSING_LOCK = -2, "Missing lock"
LOCK_MISMATCH = -6, "Lock mismatch"
FAILED_CHILDREN = -9, "failed child"


class Evidence:
    """A run as the finders see it. Jobs are given by their index in `jobs`."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.record = history.record
        self.jobs = history.jobs
        self.name = history.name
        self.version = Version(history.record.scripts)
        self.waits = WaitCauses(history)
        self.outages = [fault for fault in self.record.faults if fault.is_outage]
        # The faults that cut clients' connections.
        self.cuts = [row for row in self.record.faults if row.is_outage or row.fault == FAILOVER]
        self.fetches = {(row.worker, row.queue_key): row for row in self.record.fetches}
        lives = sorted(self.record.workers, key=_start)
        self.workers = grouped(lives, attrgetter("queue_key"))
        self._lives = grouped(lives, attrgetter("name", "queue_key"))
        self._parsed: dict[str, Options] = {}

    def parsed(self, options: str) -> Options:
        """The options of a JobRow or WorkerRow. They are empty if the record does not know them."""
        if options not in self._parsed:
            self._parsed[options] = orjson.loads(options)
        return self._parsed[options]

    def options(self, job: int) -> Options:
        return self.parsed(self.jobs[job].options)

    @cached_property
    def distinct_options(self) -> set[str]:
        """The jobs' options as JSON. There are few, so they are quick to search."""
        return set(map(attrgetter("options"), self.jobs))

    def jobs_with_option(self, name: str) -> list[int]:
        """The jobs whose options have this name in them, at any depth."""
        having = {options for options in self.distinct_options if f'"{name}"' in options}
        return [i for i, job in enumerate(self.jobs) if job.options in having] if having else []

    def attempts(self, job: int) -> int:
        attempts = self.options(job).get("attempts")
        return max(int(attempts), 1) if isinstance(attempts, int | float) else 1

    def worker_at(self, name: str | None, queue_key: str, time: int) -> WorkerRow | None:
        """The worker that had this name at this time. A worker keeps its name when it restarts."""
        lives = self._lives.get((name, queue_key), [])
        started = bisect_right(lives, time, key=_start)
        return lives[started - 1] if started else None

    def worker_options(self, name: str | None, job: int, time: int) -> Options:
        worker = self.worker_at(name, self.jobs[job].queue_key, time)
        return {} if worker is None else self.parsed(worker.options)

    def has_lasted(self, since: int, long_enough: int) -> bool:
        """Whether something that began then, and still holds, is more than a passing state.

        It always is in a run that ended by itself, since nothing more can happen there.
        """
        return self.record.outcome != "unfinished" or self.record.end_time - since > long_enough

    def reconnection_deadline(self, outage: FaultRow) -> int:
        return (outage.until or outage.time) + LONGEST_RETRY_GAP

    def reconnected_by(self, host: str | None) -> int:
        """When the host was back in touch with Redis after the last outage, or should have been."""
        if not self.cuts:
            return 0
        outage = max(self.cuts, key=self.reconnection_deadline)
        deadline, opened = self.reconnection_deadline(outage), self._openings.get(host, [])
        return max((time for time in opened if outage.time < time <= deadline), default=deadline)

    def ready_at(self, job: int, before: int | None = None) -> int:
        """Since when a job could have been started, at the end or before this transition."""
        own = self.history.positions[job]
        count = len(own) if before is None else bisect_left(own, before)
        until = inf if before is None else self.history.transition(before).time
        # A job that falls due is moved to waiting only when a worker fetches.
        for position in reversed(own[max(count - 2, 0) : count]):
            change = self.history.transition(position)
            if change.state == "delayed":
                return max(change.time, self.history.due(job, until) or 0)
            if change.before != "delayed" or change.script not in (
                "moveToActive",
                "moveToFinished",
            ):
                break
        return self.history.transition(own[count - 1]).time

    def is_upset_by_redis(self, job: int, time: int) -> bool:
        """Whether Redis had lost any of a job's writes or keys by this time."""
        return self._first_upsets.get(job, inf) <= time

    def overdue(self, job: int) -> str:
        """Says since when a job could have been started."""
        since = readable(self.ready_at(job))
        if self.jobs[job].state == "delayed":
            return f"{self.name(job)} was due at {since} and is still delayed"
        return f"{self.name(job)} has been waiting since {since}"

    def imposed(self, job: int) -> ImposedFailureRow | None:
        """The job's last finish, if that was a failure that BullMQ decided on by itself."""
        row = self._last_imposed.get(job)
        if row is None or self.history.last_finish(job) not in (row.position, None):
            return None
        return row

    def imposed_cause(self, job: int) -> str | None:
        row = self.imposed(job)
        return None if row is None else row.cause

    def failed_on_refusal(self, job: int, refusal: tuple[int, str]) -> bool:
        """Whether BullMQ refused a call in the job's last attempt, and the job failed with that.

        The text only confirms the recorded refusal, since a processor may catch one and go on.
        """
        (code, words), row = refusal, self.jobs[job]
        refused_at = self._last_refusals.get((job, code))
        if (
            refused_at is None
            or row.last_finish != "failed"
            or words not in (row.failed_reason or "")
        ):
            return False
        return refused_at >= self._last_start(job)

    def _last_start(self, job: int) -> int:
        starts = (change.time for change in self.history.changes(job) if change.state == "active")
        return max(starts, default=0)

    def change_at(self, job: int, time: int) -> Transition | None:
        """The job's last change up to and including this time."""
        rows, positions = self.record.transitions, self.history.positions[job]
        count = bisect_right(positions, time, key=lambda position: rows[position][0])
        return self.history.transition(positions[count - 1]) if count else None

    def queue(self, job: int) -> str:
        """The job's queue, in words."""
        row = self.jobs[job]
        return f"queue '{clipped(row.queue if row.prefix == 'bull' else row.queue_key)}'"

    @cached_property
    def worker_events(self) -> dict[tuple[str, str], list[WorkerEventRow]]:
        """The workers' events, by worker and queue."""
        return grouped(self.record.worker_events, attrgetter("worker", "queue_key"))

    @cached_property
    def processors_of(self) -> dict[tuple[str, str], list[UnsettledRow]]:
        """The processors that are still running, by worker and queue."""
        running = (row for row in self.record.unsettled if row.call == "processor")
        return grouped(running, attrgetter("host", "queue_key"))

    @cached_property
    def blocked_spans(self) -> dict[str, list[BusyRow]]:
        """When each host's event loop was blocked, by host."""
        return grouped(self.history.blocked_spans, attrgetter("host"))

    @cached_property
    def losses(self) -> dict[int, LossRow]:
        """The losses of the jobs that have not been added again, or moved, since."""
        last = {loss.job: loss for loss in self.record.losses}
        return {
            job: loss
            for job, loss in last.items()
            if self.history.last_change(job).time <= loss.time
            and self.jobs[job].state in ("removed", loss.state)
        }

    @cached_property
    def uncalled(self) -> set[tuple[int, int]]:
        """The job and attempt of each start for which no processor was called."""
        return set(self.record.uncalled)

    @cached_property
    def outlasted(self) -> set[tuple[int, int]]:
        """The job and attempt of each start that something else ended while its processor ran."""
        return set(self.record.outlasted)

    @cached_property
    def last_scheduled(self) -> dict[tuple[str, str], int]:
        """The last job of each scheduler, by its queue and its id without the time at the end."""
        return {
            (job.queue_key, job.id.rpartition(":")[0]): index
            for index, job in enumerate(self.jobs)
            if "repeat" in self.options(index)
        }

    @cached_property
    def _first_upsets(self) -> dict[int | None, int]:
        record = self.record
        rows = [(row.time, row.job) for row in record.rollbacks]
        rows += [(row.time, row.job) for row in record.losses]
        rows += [(row.time, row.job) for row in record.evictions if row.job is not None]
        return {job: time for time, job in sorted(rows, reverse=True)}

    @cached_property
    def _openings(self) -> dict[str | None, list[int]]:
        by_host = grouped(self.record.connections, attrgetter("host"))
        return {host: [row.opened_at for row in rows] for host, rows in by_host.items()}

    @cached_property
    def _last_imposed(self) -> dict[int, ImposedFailureRow]:
        return {row.job: row for row in self.record.imposed_failures}

    @cached_property
    def _last_refusals(self) -> dict[tuple[int, int], int]:
        """The last refusal's time, by job and error code. Format version 1 has only `blocks`."""
        blocks = {(row.job, PENDING_CHILDREN[0]): row.time for row in self.record.blocks}
        return blocks | {(row.job, row.code): row.time for row in self.record.refusals}

    @cached_property
    def unrecoverable(self) -> set[int]:
        """The jobs whose processor threw UnrecoverableError in its last attempt."""
        thrown = {r.job: r.time for r in self.record.signals if r.signal == "UnrecoverableError"}
        return {job for job, time in thrown.items() if time >= self._last_start(job)}

    @cached_property
    def delays_by_actions(self) -> set[int]:
        """The times at which a scenario's action, and not a processor, called moveToDelayed."""
        return {call.time for call in self.record.calls if call.call == "moveToDelayed"}

    @cached_property
    def rate_limit_starts(self) -> set[tuple[str, int]]:
        """The queue and time at which each rate limit began."""
        return {(h.queue_key, h.start) for h in self.record.holds if h.cause == "rate limit"}


def _start(worker: WorkerRow) -> int:
    return worker.started_at or 0
