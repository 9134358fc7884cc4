"""The part of a run that a figure shows: a span of time, a queue or a flow."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from functools import cached_property
from operator import itemgetter

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from flowsim.record.format import ENDED
from flowsim.results.flows import Flow
from flowsim.results.history import History
from flowsim.results.why.critical_path import CriticalPaths, Step
from flowsim.support.errors import InputError
from flowsim.support.markup import shortened
from flowsim.support.times import Time, readable
from flowsim.support.validation import suggest, validate


@with_config(ConfigDict(extra="forbid"))
class Narrowing(TypedDict, total=False):
    """The keywords that narrow a figure. They can be combined."""

    start: Time | None
    end: Time | None
    queue: str | None  # its name, or PREFIX:NAME
    flow: str | None  # "slowest", or the id or name of any job in it


class Focus:
    """The jobs, flows and span of time that are left after a Narrowing."""

    def __init__(self, history: History, narrowing: Mapping[str, object]) -> None:
        asked = validate(Narrowing, dict(narrowing))
        self.history, self.record = history, history.record
        self.queue: str | None = asked.get("queue")
        start, end = asked.get("start"), asked.get("end")
        self._is_cut = start is not None or end is not None
        self.start: int = start or 0
        self.end: int = self.record.end_time if end is None else min(end, self.record.end_time)
        if self._is_cut and self.start >= max(self.end, 1):
            raise InputError(
                f"there is no time to show from {readable(self.start)} to {readable(self.end)}."
                f" Give a start before the end. The run ended at {readable(self.record.end_time)}."
            )
        # The qualified names of the queues to show, or None for all.
        self.queue_keys = None if self.queue is None else self._keys_of(self.queue)
        self.flow = None if asked.get("flow") is None else self._find_flow(asked["flow"])
        if self.flow is not None:
            first, last = self._span_of(self.flow)
            self.start = first if start is None else start
            self.end = last if end is None else self.end
            in_flow = {history.jobs[job].queue_key for job in self.jobs}
            self.queue_keys = self.queue_keys or in_flow
        self.end = max(self.end, self.start + 1)

    @property
    def note(self) -> str:
        """What the figure was narrowed to, for its title. The axis shows the time."""
        flow = f"the flow of {self.history.name(self.flow.job)}" if self.flow else ""
        queue = self.queue and f"queue {shortened(self.queue, 40)}"
        return ", ".join(filter(None, [flow, queue]))

    def has_queue(self, queue_key: str) -> bool:
        return self.queue_keys is None or queue_key in self.queue_keys

    @cached_property
    def jobs(self) -> list[int]:
        """The jobs of the chosen queue and flow that were unfinished at some time in the span."""
        rows = self.history.jobs
        jobs = list(range(len(rows))) if self.flow is None else self._members(self.flow)
        if self.queue is not None:
            jobs = [job for job in jobs if self.has_queue(rows[job].queue_key)]
        if self._is_cut:
            timeline = self.record.transitions
            first = bisect_left(timeline, self.start, key=itemgetter(0))
            last = bisect_right(timeline, self.end, key=itemgetter(0))
            added, changing = (
                set(map(itemgetter(1), t)) for t in (timeline[:last], timeline[first:])
            )
            jobs = [j for j in jobs if j in added and (j in changing or rows[j].state not in ENDED)]
        return jobs

    @cached_property
    def flows(self) -> list[Flow]:
        """The chosen flow, or else all flows that have a job in the chosen queue."""
        if self.flow is not None:
            return [self.flow]
        return self._flows_in_queue()

    @cached_property
    def path(self) -> list[Step]:
        """The critical path of the flow that finished last."""
        finished = [flow.position for flow in self.flows if flow.finished_at is not None]
        return CriticalPaths(self.history).back_from(max(finished)) if finished else []

    def _keys_of(self, queue: str) -> set[str]:
        known = {worker.queue_key for worker in self.record.workers}
        known |= {job.queue_key for job in self.record.jobs}
        if keys := {key for key in known if queue in (key, key.rpartition(":")[2])}:
            return keys
        names = sorted({key.rpartition(":")[2] for key in known})
        raise InputError(f"queue: the run has no queue {queue!r}. {suggest(queue, names)}")

    def _flows_in_queue(self) -> list[Flow]:
        if self.queue is None:
            return self.history.flows
        jobs = zip(self.history.jobs, self.history.forest.root, strict=True)
        roots = {root for job, root in jobs if self.has_queue(job.queue_key)}
        return [flow for flow in self.history.flows if flow.job in roots]

    def _find_flow(self, reference: str) -> Flow:
        """The slowest flow that matches the reference and overlaps the span."""
        flows = [
            flow
            for flow in self._flows_in_queue()
            if flow.added_at <= self.end and (flow.finished_at or self.end) >= self.start
        ]
        if reference != "slowest":
            selector = self.history.selector
            if not (jobs := selector.positions(reference)):
                hint = selector.suggestion(reference)
                raise InputError(f"flow: the run has no job {reference!r}. {hint}")
            roots = {self.history.forest.root[job] for job in jobs}
            flows = [flow for flow in flows if flow.job in roots]
        if not flows:
            raise InputError(f"flow: no flow {reference!r} is in that queue and span. Widen them.")
        # An unfinished flow is chosen only if no flow finished.
        return max(flows, key=lambda flow: -1 if flow.latency is None else flow.latency)

    def _members(self, flow: Flow) -> list[int]:
        return sorted(self.history.forest.with_descendants(flow.job))

    def _span_of(self, flow: Flow) -> tuple[int, int]:
        """From the flow's add until its last job finished, which can be after its root did."""
        if flow.finished_at is None:
            return flow.added_at, self.record.end_time
        later_uses = (
            f for f in self.history.flows if f.job == flow.job and f.position > flow.position
        )
        limit = next((use.added_at for use in later_uses), self.record.end_time + 1)
        members = set(self._members(flow))
        times = (
            row[0]
            for row in self.record.transitions[flow.position :]
            if row[1] in members and row[2] == "active" and row[0] < limit
        )
        return flow.added_at, max(times, default=flow.finished_at)
