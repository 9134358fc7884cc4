"""The chain of waits and work that set when a flow finished."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from flowsim.record.format import ENDED, TransitionRow, is_stall
from flowsim.results.flows import is_scheduled
from flowsim.results.history import History, grouped
from flowsim.results.why.waiting import WaitCauses

RESOURCE = "waiting for a resource"
_READY = "ready"  # a wait that has not been split by its causes yet


class Step(NamedTuple):
    """A span that a job spent in one phase. docs/explaining.md lists the phases."""

    job: int
    phase: str
    start: int
    end: int


class CriticalPaths:
    """Finds the critical path of any flow in a run."""

    def __init__(self, history: History, waits: WaitCauses | None = None) -> None:
        self._history = history
        self._rows = history.record.transitions
        self._waits = waits or WaitCauses(history)
        in_order = sorted(history.record.resource_waits, key=attrgetter("start"))
        self._resource_waits = grouped(in_order, attrgetter("job"))
        # The forest has only the last parent of an id that was used again.
        self._earlier_children: dict[int | None, set[int]] = defaultdict(set)
        for reuse in history.record.reuses:
            self._earlier_children[reuse.parent].add(reuse.job)
        self._children_positions: dict[int, list[int]] = {}

    def of_last_flow(self) -> list[Step]:
        """The steps of the flow that finished last. Empty if none did."""
        finishes = [flow.position for flow in self._history.flows if flow.finished_at is not None]
        return self.back_from(max(finishes)) if finishes else []

    def back_from(self, position: int) -> list[Step]:
        """The steps, in order, from a job's add to its transition at this position."""
        steps = []
        for job, phase, start, end in self._walk(position):
            if phase == _READY:
                waits = self._waits[self._history.jobs[job].queue_key].between(start, end)
                steps += [Step(job, wait.cause, wait.start, wait.end) for wait in waits]
            else:
                steps.append(Step(job, phase, start, end))
        return [step for step in steps if step.end > step.start]

    def time_spent(self, position: int) -> list[tuple[int, str, int]]:
        """The steps of `back_from` as job, phase and duration, with each wait summed by cause.

        Under a rate limit, one wait has a part for each of the limit's windows. This does not visit
        the parts, so it stays linear when it is called for every flow.
        """
        spent = []
        for job, phase, start, end in self._walk(position):
            if phase == _READY:
                totals = self._waits[self._history.jobs[job].queue_key].totals(start, end)
                spent += [(job, cause, time) for cause, time in totals if time]
            else:
                spent.append((job, phase, end - start))
        return spent

    def _walk(self, position: int) -> list[Step]:
        """Goes back through a job's transitions, and through each child that released it."""
        steps: list[Step] = []
        # A transition to go back from, and the time at which its parent began to wait for it.
        pending = [(position, 0)]
        reached = self._rows[position][0]
        while pending:
            position, floor = pending.pop()
            time, job, before, *_ = row = self._rows[position]
            if max(time, floor) < reached:  # the child was added after its parent began to wait
                steps.append(Step(job, "waiting for children", max(time, floor), reached))
                reached = max(time, floor)
            if before is None or time < floor or (floor and time == floor):
                continue
            own = self._history.positions[job]
            previous = own[bisect_left(own, position) - 1]
            entered = self._rows[previous]
            start = max(entered[0], floor)
            pending.append((previous, floor))
            if before != "waiting-children":
                steps += reversed(list(self._split(entered, row, start)))
                reached = start
            elif (child := self._release(position)) is not None:
                pending.append((child, start))
        return [step for step in reversed(steps) if step.end > step.start]

    def _release(self, position: int) -> int | None:
        """The position of the child's end that moved a parent out of waiting-children here.

        One script call does both. It records a child's finish before the parent's move, except that
        older versions fail a parent just before its child. A removal may come on either side.
        """
        move = self._history.transition(position)
        if move.job not in self._children_positions:
            children = {
                *self._history.forest.children.get(move.job, ()),
                *self._earlier_children.get(move.job, ()),
            }
            positions = (each for child in children for each in self._history.positions[child])
            self._children_positions[move.job] = sorted(positions)
        positions_of_children = self._children_positions[move.job]
        split = bisect_left(positions_of_children, position)
        earlier, later = range(split - 1, -1, -1), range(split, len(positions_of_children))
        for side in (later, earlier) if move.state == "failed" else (earlier, later):
            for index in side:
                change = self._history.transition(positions_of_children[index])
                if change.time != move.time:
                    break
                if change.state in ENDED and change.script == move.script:
                    return positions_of_children[index]
        return None

    def _split(self, entered: TransitionRow, left: TransitionRow, start: int) -> Iterator[Step]:
        """The steps from `start` until a job left the state that it had entered."""
        end, job, state, *_ = left
        if start == end:
            return
        if is_stall(left):
            yield Step(job, "lost to a stall", start, end)
        elif state == "active":
            for wait in self._resource_waits.get(job, ()):
                first = max(wait.start, start)
                last = end if wait.end is None else min(wait.end, end)
                if first < last:
                    yield Step(job, "running", start, first)
                    yield Step(job, RESOURCE, first, last)
                    start = last
            yield Step(job, "running", start, end)
        elif state in ENDED:
            yield Step(job, "waiting for an operator", start, end)
        elif state == "delayed":
            # A job stays delayed after it is due, until a worker next asks for one.
            due = self._history.due(job, end - 1)
            due = end if due is None else min(max(due, start), end)
            _, _, before, *_, reason, _ = entered
            if before is not None or not is_scheduled(self._history.jobs[job]):
                yield Step(job, "delay" if reason is None else "backoff", start, due)
            yield Step(job, _READY, due, end)
        else:
            yield Step(job, _READY, start, end)
