"""The chain of waits and work that set when a flow finished."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from flowsim.record.format import ENDED, Record, TransitionRow, is_stall
from flowsim.results.history import History

PHASES = (
    *("running", "waiting for a worker", "rate limit", "backoff", "delay", "paused"),
    *("lost to a stall", "waiting for an operator", "waiting for children"),
)


class Step(NamedTuple):
    job: int
    phase: str  # one of PHASES
    start: int
    end: int


# Splits a job's wait between two times into steps.
_Waits = Callable[[int, int, int], Iterator[Step]]


def critical_path(history: History) -> list[Step]:
    """The steps, in order, from the adding of the root that finished last. Empty if none did."""
    finishes = [history.last_finish(root) for root in history.forest.roots]
    last = max((position for position in finishes if position is not None), default=None)
    return [] if last is None else CriticalPaths(history).back_from(last)


class CriticalPaths:
    """Finds the critical path of any flow in a run."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._rows = list(history.record.transitions)  # a plain list is quicker to index
        self._holds = _disjoint_holds(history.record)
        self._delays: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for time, job, due in history.record.delays:
            self._delays[job].append((time, due))
        # The forest has only the last parent of an id that was used again.
        self._earlier_children: dict[int | None, set[int]] = defaultdict(set)
        for reuse in history.record.reuses:
            self._earlier_children[reuse.parent].add(reuse.job)
        self._child_ends: dict[int, dict[int, int]] = {}

    def back_from(self, position: int) -> list[Step]:
        """The steps, in order, from a job's add to its change at this position in the timeline."""
        return self._walk(position, self._waits)

    def time_spent(self, position: int) -> list[tuple[int, str, int]]:
        """The job, phase and duration of the same steps, with the parts of each wait added up.

        In a backlog under a rate limit, one wait has a part for each of the limit's windows. This
        does not visit them, so it stays linear when it is called for every flow.
        """
        steps = self._walk(position, self._summed_waits)
        return [(job, phase, end - start) for job, phase, start, end in steps]

    def _walk(self, position: int, waits: _Waits) -> list[Step]:
        steps: list[Step] = []
        # A change to go back from, and the time before which this job was not being waited for.
        pending = [(position, 0)]
        reached = self._rows[position][0]
        while pending:
            position, floor = pending.pop()
            time, job, before, *_ = self._rows[position]
            if max(time, floor) < reached:  # the child was added after its parent began to wait
                steps.append(Step(job, "waiting for children", max(time, floor), reached))
                reached = max(time, floor)
            if before is None or time < floor or (floor and time == floor):
                continue
            own = self._history.positions[job]
            previous = own[bisect_right(own, position) - 2]
            start = max(self._rows[previous][0], floor)
            pending.append((previous, floor))
            if before != "waiting-children":
                parts = self._split(self._rows[previous], self._rows[position], start, waits)
                steps += reversed(list(parts))
                reached = start
            elif (child := self._releasing_change(job, time)) is not None:
                pending.append((child, start))
        return [step for step in reversed(steps) if step.end > step.start]

    def _releasing_change(self, parent: int, time: int) -> int | None:
        """The position of the last end of a child at this time."""
        if parent not in self._child_ends:
            children = {
                *self._history.forest.children.get(parent, ()),
                *self._earlier_children[parent],
            }
            changes = (
                position for child in children for position in self._history.positions[child]
            )
            ends = sorted(position for position in changes if self._rows[position][3] in ENDED)
            self._child_ends[parent] = {self._rows[position][0]: position for position in ends}
        return self._child_ends[parent].get(time)

    def _split(
        self, entered: TransitionRow, left: TransitionRow, start: int, waits: _Waits
    ) -> Iterator[Step]:
        job, state, end = left[1], entered[3], left[0]
        if state == "active":
            yield Step(job, "lost to a stall" if is_stall(left) else "running", start, end)
        elif state in ENDED:
            yield Step(job, "waiting for an operator", start, end)
        elif state == "delayed":
            # A job stays delayed after it is due, until a worker next asks for one.
            delays = self._delays[job]
            due = delays[bisect_right(delays, end - 1, key=lambda delay: delay[0]) - 1][1]
            due = min(max(due, start), end)
            yield Step(job, "delay" if entered[6] is None else "backoff", start, due)
            yield from waits(job, due, end)
        else:
            yield from waits(job, start, end)

    def _waits(self, job: int, start: int, end: int) -> Iterator[Step]:
        holds = self._holds.get(self._history.jobs[job].queue_key, ())
        for index in range(bisect_right(holds, start, key=lambda hold: hold.end), len(holds)):
            hold = holds[index]
            if hold.start >= end:
                break
            first, last = max(hold.start, start), min(hold.end, end)
            yield Step(job, "waiting for a worker", start, first)
            yield Step(job, hold.cause, first, last)
            start = last
        yield Step(job, "waiting for a worker", start, end)

    def _summed_waits(self, job: int, start: int, end: int) -> Iterator[Step]:
        """One step for each phase. Only their lengths mean anything."""
        holds, reached = self._holds.get(self._history.jobs[job].queue_key), start
        if holds:
            before, after = _held_until(holds, start), _held_until(holds, end)
            for cause, time in after.items():
                yield Step(job, cause, reached, reached := reached + time - before.get(cause, 0))
        yield Step(job, "waiting for a worker", reached, end)


class _Hold(NamedTuple):
    cause: str
    start: int
    end: int
    totals: dict[str, int]  # of this hold and the queue's earlier ones, by cause


def _held_until(holds: list[_Hold], time: int) -> dict[str, int]:
    """For how long a queue had been held by this time, by cause."""
    begun = bisect_right(holds, time, key=lambda hold: hold.start)
    if not begun:
        return {}
    cause, _, end, totals = holds[begun - 1]
    return {**totals, cause: totals[cause] - max(end - time, 0)}


def _disjoint_holds(record: Record) -> dict[str, list[_Hold]]:
    """Each queue's holds in order. Where two overlap, the time goes to the earlier one."""
    by_queue: dict[str, list[_Hold]] = defaultdict(list)
    for hold in sorted(record.holds, key=lambda hold: hold.start):
        holds = by_queue[hold.queue_key]
        start = max(hold.start, holds[-1].end) if holds else hold.start
        end = record.end_time if hold.end is None else hold.end
        if start < end:
            totals = dict(holds[-1].totals) if holds else {}
            totals[hold.cause] = totals.get(hold.cause, 0) + end - start
            holds.append(_Hold(hold.cause, start, end, totals))
    return by_queue
