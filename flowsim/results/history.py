"""A record, indexed by job."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from flowsim.record.format import ENDED, FINISHED, JobRow, Record, TransitionRow
from flowsim.record.selector import Selector
from flowsim.results.flows import Flow, find_flows
from flowsim.results.tree import Forest
from flowsim.support.flat import Json
from flowsim.support.markup import shortened

_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


def label(job: JobRow) -> str:
    """The job's name, and its id unless that was generated from the name."""
    stem = job.name[:40].replace(":", "-")
    if not job.id.startswith(stem):
        if _UUID.fullmatch(job.id):
            return f"{shortened(job.name, 40)} #{job.id[:8]}"
        return f"{shortened(job.name, 40)} #{shortened(job.id, 40)}"
    if generated := re.fullmatch(r"-[0-9a-f]{8}(-\d+)?", job.id[len(stem) :]):
        return shortened(job.name, 40) + (f" ({generated[1][1:]})" if generated[1] else "")
    return shortened(job.id, 60)


class Stint(NamedTuple):
    """One start of a job, until it left `active` or the run ended."""

    job: int
    worker: str
    start: int
    end: int
    result: str  # the state that it went to, or `active`
    reason: str | None
    position: int  # in the timeline, of its end


class History:
    def __init__(self, record: Record, scenario: Json | None = None) -> None:
        self.record = record
        self._scenario = scenario
        self.jobs = record.jobs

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
        """For each job, where its changes are in the timeline."""
        positions: list[list[int]] = [[] for _ in self.jobs]
        for position, row in enumerate(self.record.transitions):
            positions[row[1]].append(position)
        return positions

    def changes(self, job: int) -> Iterator[TransitionRow]:
        return map(self.record.transitions.__getitem__, self.positions[job])

    @cached_property
    def stints(self) -> list[Stint]:
        record, stints = self.record, []
        running: dict[int, tuple[str, int]] = {}
        for position, (time, job, before, state, worker, _, why, _) in enumerate(
            record.transitions
        ):
            if before == "active":
                stints.append(Stint(job, *running.pop(job), time, state, why, position))
            if state == "active":
                running[job] = worker or "", time
        last = len(record.transitions)
        return stints + [
            Stint(job, *began, record.end_time, "active", None, last)
            for job, began in running.items()
        ]

    @cached_property
    def troubled(self) -> list[bool]:
        """For each job, whether it or a descendant failed or never ended."""
        troubled = [job.state not in ENDED or job.last_finish == "failed" for job in self.jobs]
        for index in reversed(self.forest.top_down):
            if troubled[index] and (parent := self.jobs[index].parent) is not None:
                troubled[parent] = True
        return troubled

    def last_finish(self, job: int) -> int | None:
        """Its position in the timeline."""
        finishes = (
            p for p in reversed(self.positions[job]) if self.record.transitions[p][3] in FINISHED
        )
        return next(finishes, None)

    def name(self, job: int) -> str:
        return f"'{label(self.jobs[job])}'"

    @cached_property
    def _crashed_lives(self) -> dict[str, list[tuple[int, int]]]:
        lives = defaultdict(list)
        for worker in self.record.workers:
            if worker.status == "crashed" and worker.stopped_at is not None:
                lives[worker.name].append((worker.started_at or 0, worker.stopped_at))
        return lives

    def busy_until(self, stint: Stint) -> int:
        """The stint's end, or the crash of its worker if that came first."""
        if stint.result != "active" and stint.reason != "stalled":
            return stint.end
        lives = self._crashed_lives[stint.worker]
        return min([stint.end, *(last for first, last in lives if first <= stint.start <= last)])

    def wasted_work(self) -> int:
        """Time spent in attempts that failed or stalled, and in flows that did not complete."""
        jobs, root = self.jobs, self.forest.root
        return sum(
            self.busy_until(stint) - stint.start
            for stint in self.stints
            if stint.reason is not None or jobs[root[stint.job]].last_finish != "completed"
        )
