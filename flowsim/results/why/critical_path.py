"""The chain of waits and work that set when the last flow finished."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from flowsim.record import ENDED, HoldRow, TransitionRow
from flowsim.results.history import History


class Step(NamedTuple):
    job: int
    phase: str
    start: int
    end: int


def critical_path(history: History) -> list[Step]:
    """The steps, in order, from the adding of the root that finished last. Empty if none did."""
    finishes = [history.last_finish(root) for root in history.forest.roots]
    last = max((position for position in finishes if position is not None), default=None)
    return [] if last is None else _Walk(history).back_from(last)


class _Walk:
    def __init__(self, history: History) -> None:
        self._history = history
        self._rows = history.record.transitions
        self._holds: dict[str, list[HoldRow]] = defaultdict(list)
        for hold in history.record.holds:
            self._holds[hold.queue_key].append(hold)
        self._delays: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for time, job, due in history.record.delays:
            self._delays[job].append((time, due))

    def back_from(self, position: int) -> list[Step]:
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
                steps += reversed(
                    list(self._split(self._rows[previous], self._rows[position], start))
                )
                reached = start
            elif (child := self._releasing_change(job, time)) is not None:
                pending.append((child, start))
        return [step for step in reversed(steps) if step.end > step.start]

    def _releasing_change(self, parent: int, time: int) -> int | None:
        positions = self._history.positions
        ends = (
            position
            for child in self._history.forest.children.get(parent, ())
            for position in positions[child]
            if self._rows[position][0] == time and self._rows[position][3] in ENDED
        )
        return max(ends, default=None)

    def _split(self, entered: TransitionRow, left: TransitionRow, start: int) -> Iterator[Step]:
        job, state, end = left[1], entered[3], left[0]
        if state == "active":
            yield Step(job, "lost to a stall" if left[6] == "stalled" else "running", start, end)
        elif state in ENDED:
            yield Step(job, "waiting for an operator", start, end)
        elif state == "delayed":
            # A job stays delayed after it is due, until a worker next asks for one.
            delays = self._delays[job]
            due = delays[bisect_right(delays, end - 1, key=lambda delay: delay[0]) - 1][1]
            due = min(max(due, start), end)
            yield Step(job, "delay" if entered[6] is None else "backoff", start, due)
            yield from self._waits(job, due, end)
        else:
            yield from self._waits(job, start, end)

    def _waits(self, job: int, start: int, end: int) -> Iterator[Step]:
        for hold in self._holds[self._history.jobs[job].queue_key] if start < end else ():
            first, last = max(hold.start, start), min(end if hold.end is None else hold.end, end)
            if first < last:
                yield Step(job, "waiting for a worker", start, first)
                yield Step(job, hold.cause, first, last)
                start = last
        yield Step(job, "waiting for a worker", start, end)
