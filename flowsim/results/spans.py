"""Spans of time in a state, as arrays that are quick to count and to bin."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flowsim.record.format import STATES, Record

CODES = {state: code for code, state in enumerate(STATES)}

Array = NDArray[Any]


@dataclass
class Spans:
    """Parallel arrays, with an entry for each time that an owner spent in a state."""

    owner: Array  # a job, or a row of a picture
    state: Array  # an index into STATES
    start: Array
    end: Array  # infinite for a job's last state

    @classmethod
    def of_jobs(cls, record: Record) -> Self:
        """A span for each row of the timeline."""
        rows = record.transitions
        job = np.array([row[1] for row in rows], dtype=np.intp)
        start = np.array([row[0] for row in rows], dtype=float)
        order = np.argsort(job, kind="stable")
        follows = job[order][1:] == job[order][:-1]
        end = np.full(len(rows), np.inf)
        end[order[:-1][follows]] = start[order[1:][follows]]
        return cls(job, np.array([CODES[row[3]] for row in rows], dtype=np.intp), start, end)

    def where(self, chosen: Array) -> Self:
        return type(self)(
            self.owner[chosen], self.state[chosen], self.start[chosen], self.end[chosen]
        )

    def in_state(self, state: str) -> Self:
        return self.where(self.state == CODES[state])

    def by_row(self, rows: Sequence[Sequence[int]]) -> list[Self]:
        """The spans of each of these lists of owners. Other owners' spans are dropped."""
        owners = max([self.owner.max(initial=0), *(max(row, default=0) for row in rows)]) + 1
        row_of = np.full(owners, -1, dtype=np.intp)
        for number, members in enumerate(rows):
            row_of[list(members)] = number
        row = row_of[self.owner]
        order = np.argsort(row, kind="stable")
        bounds = np.searchsorted(row[order], np.arange(len(rows) + 1))
        return [self.where(order[bounds[n] : bounds[n + 1]]) for n in range(len(rows))]

    def count_at(self, times: Array) -> Array:
        """How many spans are open once all that happens at each time has happened."""
        begun, ended = (np.searchsorted(np.sort(a), times, "right") for a in (self.start, self.end))
        return begun - ended

    def mean_between(self, edges: Array) -> Array:
        """The mean number of open spans in each interval."""

        def area_since(points: Array) -> Array:
            """For each edge, the sum of the times since each of the points before it."""
            points = np.minimum(np.sort(points), edges[-1])
            passed = np.searchsorted(points, edges)
            return np.asarray(edges * passed - np.concatenate([[0], np.cumsum(points)])[passed])

        return np.diff(area_since(self.start) - area_since(self.end)) / np.diff(edges)
