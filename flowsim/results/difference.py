"""How two runs differ."""

from collections import Counter
from functools import cached_property
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

from flowsim.record.format import APP, Record
from flowsim.results.history import label
from flowsim.results.text import headline
from flowsim.support.markup import clipped
from flowsim.support.times import readable

if TYPE_CHECKING:
    from pandas import DataFrame

_MOST_LINES = 15


class Change(NamedTuple):
    time: int
    queue_name: str
    job_id: str
    from_state: str | None
    to_state: str
    reason: str | None


class Divergence(NamedTuple):
    """The first row in which two timelines differ. A side is None if it has ended."""

    row: int
    left: Change | None
    right: Change | None


def _changes(record: Record) -> list[Change]:
    jobs = record.jobs
    return [
        Change(time, jobs[job].queue, jobs[job].id, before, state, reason)
        for time, job, before, state, _, _, reason, _ in record.transitions
    ]


def _first_divergence(left: Record, right: Record) -> Divergence | None:
    """Finds the first row in which the timelines differ.

    Different versions of BullMQ order the changes of one instant differently, so between those
    the order within an instant is ignored.
    """
    sides = [list(enumerate(_changes(record))) for record in (left, right)]
    if left.scripts != right.scripts:
        for side in sides:
            side.sort(key=lambda row: (row[1].time, row[1].queue_name, row[1].job_id))
    for ours, theirs in zip_longest(*sides):
        one, other = ours and ours[1], theirs and theirs[1]
        if one != other:
            return Divergence((ours or theirs)[0], one, other)
    return None


def _ends(record: Record) -> dict[tuple[str, str], dict[str, Any]]:
    last_change = {row[1]: row[0] for row in record.transitions}
    return {
        (job.queue_key, job.id): {
            "job": job,
            "name": job.name,
            "parent_id": None if job.parent is None else record.jobs[job.parent].id,
            "state": job.state,
            "attempts_made": job.attempts_made,
            "failed_reason": job.failed_reason,
            "return_value": job.return_json,
            "last_change": last_change[index],
        }
        for index, job in enumerate(record.jobs)
    }


def _facts(record: Record) -> dict[str, str]:
    """The outcome and the results of calls. They are JSON text, so that true differs from 1."""
    facts: dict[str, str] = {"outcome": record.outcome}
    counts = Counter[str]()
    for _, target, call, result, error, *_ in record.calls:
        what = "the application" if target == APP else f"{target}.{call}()"
        counts[what] += 1
        value = orjson.dumps(result, repr, orjson.OPT_NON_STR_KEYS | orjson.OPT_SORT_KEYS).decode()
        nth = f", call {counts[what]:,}" if counts[what] > 1 else ""
        facts[what + nth] = f"returned {value}" if error is None else f"failed with {error}"
    return facts


class Difference:
    """How two runs differ in their timelines, their jobs' ends and the results of calls.

    It is false if they do not. What an application's `main` returned counts as a call's result.
    """

    def __init__(self, left: Record, right: Record) -> None:
        self._records = left, right
        self.first_divergence = _first_divergence(left, right)
        ours, theirs = _ends(left), _ends(right)
        self._rows = []
        for key in {**ours, **theirs}:
            one, other = ours.get(key, {}), theirs.get(key, {})
            job, *fields = one or other
            for field in fields if one and other else ["state"]:
                if one.get(field) != other.get(field):
                    self._rows.append(
                        ((one or other)[job], field, one.get(field), other.get(field))
                    )
        self._rows.sort(key=lambda row: row[1] == "last_change")  # only the first few are printed
        before, after = _facts(left), _facts(right)
        self._other = [
            (what, before.get(what), after.get(what))
            for what in before | after
            if before.get(what) != after.get(what)
        ]

    def __bool__(self) -> bool:
        return self.first_divergence is not None or bool(self._rows or self._other)

    @cached_property
    def jobs(self) -> "DataFrame":
        """A row for each field of a job that ended differently."""
        import pandas as pd

        rows = [(job.id, job.name, *rest) for job, *rest in self._rows]
        return pd.DataFrame(
            rows, columns=["job_id", "name", "field", "left", "right"], dtype=object
        )

    def __repr__(self) -> str:
        left_run, right_run = self._records
        is_upgrade = left_run.scripts != right_run.scripts
        if not self and is_upgrade:
            return f"The two runs are the same, on {left_run.scripts} and {right_run.scripts}."
        if not self:
            return "The two runs are the same."
        lines = []
        for side, record in (("Left: ", left_run), ("Right:", right_run)):
            version = f", on {record.scripts}" if is_upgrade else ""
            lines.append(f"{side} {headline(record)}{version}")
        if self.first_divergence is not None:
            row, left, right = self.first_divergence
            lines += ["", f"They first differ in row {row} of the timeline:"]
            lines += [f"  left:  {_describe(left)}", f"  right: {_describe(right)}"]
        if self._rows or self._other:
            lines.append("")
        for what, *facts in self._other[:_MOST_LINES]:
            one, other = (clipped(fact or "(absent)") for fact in facts)
            lines.append(f"{clipped(what)}: {one} → {other}")
        if len(self._other) > _MOST_LINES:
            lines.append(f"… and {len(self._other) - _MOST_LINES:,} more calls")
        for job, field, *values in self._rows[:_MOST_LINES]:
            show = readable if field == "last_change" else str
            one, other = ("(absent)" if value is None else clipped(show(value)) for value in values)
            lines.append(f"{label(job)}: {field} {one} → {other}")
        if len(self._rows) > _MOST_LINES:
            lines.append(f"… and {len(self._rows) - _MOST_LINES:,} more in the jobs table")
        return "\n".join(lines)


def _describe(change: Change | None) -> str:
    if change is None:
        return "nothing more happens"
    reason = f" ({clipped(change.reason)})" if change.reason else ""
    move = f"{change.from_state or 'added'} → {change.to_state}"
    return f"at {change.time:,} ms, {clipped(change.job_id)} goes {move}{reason}"
