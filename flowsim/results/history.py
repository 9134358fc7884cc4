"""Indexes a Record by job, by attempt and by flow, for everything that reads a result."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from math import inf
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from flowsim.record.format import (
    ENDED,
    FINISHED,
    LOSING_WRITES,
    STALLED_CHECK,
    BusyRow,
    JobRow,
    Record,
    TransitionRow,
)
from flowsim.record.rows import Rows
from flowsim.record.selector import Selector
from flowsim.results.flows import Flow, find_flows
from flowsim.results.forest import Forest
from flowsim.support.flat import Json
from flowsim.support.markup import shortened

_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
READY = ("waiting", "prioritized")  # the states that a worker takes jobs from
_BY_REDIS = frozenset([*LOSING_WRITES, "eviction"])
_ENDING_SCRIPTS = ("moveTo", "retryJob")
_MISSING_LOCK = -2  # the code with which they refuse a job whose lock is gone

_Row = TypeVar("_Row")


def grouped(rows: Iterable[_Row], key: Callable[[_Row], Any]) -> dict[Any, list[_Row]]:
    """The rows of each key, in order. A key with no rows gives an empty list."""
    groups: dict[Any, list[_Row]] = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def _places_of(value: str, values: list[str]) -> Iterator[int]:
    """The indexes of a rare value, found much faster than by a loop over all of them."""
    at = -1
    for _ in range(values.count(value)):
        at = values.index(value, at + 1)
        yield at


def label(job: JobRow) -> str:
    """A short name for a job in text and figures. An id made from the name is left out."""
    stem = job.name[:40].replace(":", "-")
    if _UUID.fullmatch(job.id) and job.id != job.name:
        return f"{shortened(job.name, 40)} #{job.id[:8]}"
    if not job.id.startswith(stem):
        return f"{shortened(job.name, 40)} #{shortened(job.id, 40)}"
    if generated := re.fullmatch(r"-[0-9a-f]{8}(-\d+)?", job.id[len(stem) :]):
        return shortened(job.name, 40) + (f" ({generated[1][1:]})" if generated[1] else "")
    return shortened(job.id, 60)


class Transition(NamedTuple):
    """A row of `Record.transitions` with named fields. The record keeps plain tuples, for speed."""

    time: int
    job: int
    before: str | None  # None when the job is added
    state: str
    worker: str | None
    attempt: int
    reason: str | None
    script: str


def setback_of(row: TransitionRow) -> str | None:
    """Names what went wrong in a transition, if anything did."""
    _, _, before, state, _, _, reason, script = row
    if script in _BY_REDIS:
        if state == "removed" and before not in FINISHED:
            return "lost"
        return "rolled back" if script in LOSING_WRITES else None
    if state == "failed":
        return "failed"
    if reason is not None:
        return "stalled" if script == STALLED_CHECK else "retried"
    return "retried" if before == "failed" and state != "removed" else None  # by a call of retry()


class Stint(NamedTuple):
    """One start of a job, until it left `active` or the run ended."""

    job: int
    worker: str
    start: int
    end: int
    result: str  # the state that it went to, or `active`
    reason: str | None  # the error that it ended with, or `stalled`
    position: int  # of its end, in `Record.transitions`
    attempt: int  # which start of the job it was
    stalled: bool  # a stalled check took the job from its worker


class History:
    """A Record with indexes, each of which is built when it is first used."""

    def __init__(self, record: Record, scenario: Json | None = None) -> None:
        self.record = record
        self._scenario = scenario
        self.jobs = record.jobs
        self._columns: dict[str, list[Any]] = {}

    @cached_property
    def selector(self) -> Selector[JobRow]:
        return Selector(self.jobs)

    @cached_property
    def forest(self) -> Forest:
        return Forest(self.record)

    @cached_property
    def flows(self) -> list[Flow]:
        return find_flows(self.record, self.forest, self._scenario)

    @cached_property
    def positions(self) -> list[list[int]]:
        """For each job, the positions of its rows in `Record.transitions`."""
        positions: list[list[int]] = [[] for _ in self.jobs]
        for position, job in enumerate(self.column("job")):
            positions[job].append(position)
        return positions

    def transition(self, position: int) -> Transition:
        return Transition(*self.record.transitions[position])

    def changes(self, job: int) -> Iterator[Transition]:
        return map(self.transition, self.positions[job])

    def last_change(self, job: int) -> Transition:
        return self.transition(self.positions[job][-1])

    def due(self, job: int, time: float) -> int | None:
        """When a job is due, by the last delay that was set for it up to this time."""
        delays = self._delays[job]
        count = bisect_right(delays, time, key=itemgetter(0))
        return delays[count - 1][2] if count else None

    @cached_property
    def _delays(self) -> dict[int, list[tuple[int, int, int]]]:
        return grouped(self.record.delays, itemgetter(1))

    @cached_property
    def stints(self) -> list[Stint]:
        """Every start of a job, in the order in which they ended."""
        return self._stints_in(enumerate(self.record.transitions))

    @cached_property
    def interrupted_stints(self) -> list[Stint]:
        """The `stints` of the jobs that ever stalled or were rolled back, or are still active."""
        jobs = {row.job for row in self.record.rollbacks}
        jobs.update(_places_of("active", [job.state for job in self.jobs]))
        jobs.update(change.job for change in self.where("script", STALLED_CHECK))
        return self.stints_of(jobs)

    def stints_of(self, jobs: set[int]) -> list[Stint]:
        if 4 * len(jobs) > len(self.jobs):  # reading every row in order is then quicker
            return [stint for stint in self.stints if stint.job in jobs]
        rows = self.record.transitions
        positions = sorted(position for job in jobs for position in self.positions[job])
        return self._stints_in((position, rows[position]) for position in positions)

    def _stints_in(self, numbered: Iterable[tuple[int, TransitionRow]]) -> list[Stint]:
        rows, stints = self.record.transitions, []
        running: dict[int, tuple[str, int, int]] = {}
        for position, (time, job, before, state, worker, attempt, why, script) in numbered:
            if before == "active":
                owner, start, number = running.pop(job)
                stalled = script == STALLED_CHECK
                stints.append(Stint(job, owner, start, time, state, why, position, number, stalled))
            if state == "active":
                running[job] = worker or "", time, attempt
        end = self.record.end_time
        return stints + [
            Stint(job, owner, start, end, "active", None, len(rows), number, False)
            for job, (owner, start, number) in running.items()
        ]

    def column(self, name: str) -> list[Any]:
        """One field of every transition. It is much quicker to search than the rows are."""
        if name not in self._columns:
            rows, at = self.record.transitions, Transition._fields.index(name)
            self._columns[name] = (
                rows.column(at) if isinstance(rows, Rows) else [r[at] for r in rows]
            )
        return self._columns[name]

    def where(self, name: str, value: str) -> Iterator[Transition]:
        """The transitions that have this value in this field. It is quick if they are few."""
        return map(self.transition, _places_of(value, self.column(name)))

    @cached_property
    def scripts(self) -> set[str]:
        """The scripts and commands that moved some job."""
        return set(self.column("script"))

    @property
    def has_stalls(self) -> bool:
        return STALLED_CHECK in self.scripts

    @cached_property
    def blocked_spans(self) -> list[BusyRow]:
        """When each host's event loop was blocked, by a freeze or by its own code, in order.

        Spans that touch are joined, since no timer ran between them.
        """
        freezes = (
            BusyRow(fault.target, fault.time, fault.until, None, None)
            for fault in self.record.faults
            if fault.fault == "freeze" and fault.until is not None
        )
        spans: list[BusyRow] = []
        for span in sorted([*self.record.busy, *freezes], key=lambda row: (row.host, row.start)):
            if spans and spans[-1].host == span.host and span.start <= spans[-1].end:
                last = spans.pop()
                known = last if last.place else span
                span = known._replace(start=last.start, end=max(last.end, span.end))
            spans.append(span)
        return sorted(spans, key=lambda span: span.start)

    @cached_property
    def troubled(self) -> list[bool]:
        """For each job, whether it or a descendant failed or never ended."""
        troubled = [job.state not in ENDED or job.last_finish == "failed" for job in self.jobs]
        for index in reversed(self.forest.top_down):
            if troubled[index] and (parent := self.jobs[index].parent) is not None:
                troubled[parent] = True
        return troubled

    def last_finish(self, job: int) -> int | None:
        """The position of the transition in which the job last completed or failed."""
        latest_first = reversed(self.positions[job])
        return next((p for p in latest_first if self.transition(p).state in FINISHED), None)

    def name(self, job: int) -> str:
        """The job's label in quotes, for a sentence."""
        return f"'{label(self.jobs[job])}'"

    @cached_property
    def _crashed_lives(self) -> dict[str, list[tuple[int, int]]]:
        lives = defaultdict(list)
        for worker in self.record.workers:
            if worker.status == "crashed" and worker.stopped_at is not None:
                lives[worker.name].append((worker.started_at or 0, worker.stopped_at))
        return lives

    def crash_during(self, stint: Stint) -> int | None:
        """When the stint's worker crashed, if the job was still active then."""
        if stint.result != "active" and not stint.stalled:
            return None
        lives = self._crashed_lives[stint.worker]
        crashes = (last for first, last in lives if first <= stint.start <= last <= stint.end)
        return min(crashes, default=None)

    @cached_property
    def _put_back(self) -> set[tuple[int, int]]:
        rows = self.record.rollbacks
        return {(row.job, row.time) for row in rows if row.before != "active" == row.state}

    def is_put_back(self, stint: Stint) -> bool:
        """Whether the job is active only because Redis lost its finish. No worker is running it."""
        return (stint.job, stint.start) in self._put_back

    def busy_until(self, stint: Stint) -> int:
        """When the stint stopped using a slot."""
        let_go = self.let_go(stint)
        return stint.end if let_go is None else min(let_go, stint.end)

    def let_go(self, stint: Stint) -> int | None:
        """When the worker died or gave the job up, if the job stayed active after that."""
        if self.is_put_back(stint):
            return stint.start
        if stint.result != "active" and not stint.stalled:
            return None
        end = stint.end if stint.stalled else inf  # the clock may have run on after the last move
        times = [at for at in self._failed_endings[stint.job] if stint.start <= at <= end]
        if (crash := self.crash_during(stint)) is not None:
            times.append(crash)
        return min(times, default=None)

    @cached_property
    def _failed_endings(self) -> dict[int, list[int]]:
        """By job, the times at which an attempt was over and Redis may not have taken note."""
        record, times = self.record, defaultdict(list)
        for signal in record.signals:
            times[signal.job].append(signal.time)
        for refusal in record.refusals:
            if refusal.code == _MISSING_LOCK and refusal.script.startswith(_ENDING_SCRIPTS):
                times[refusal.job].append(refusal.time)
        for denial in record.denials:
            if denial.job is not None and denial.call.startswith(_ENDING_SCRIPTS):
                times[denial.job].append(denial.last)
        return times

    def wasted_work(self) -> int:
        """Time spent in attempts that failed or stalled, and in flows that did not complete."""
        jobs, root = self.jobs, self.forest.root
        return sum(
            self.busy_until(stint) - stint.start
            for stint in self.stints
            if stint.reason is not None or jobs[root[stint.job]].last_finish != "completed"
        )
