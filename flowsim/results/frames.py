"""A record as pandas DataFrames. Each has the same columns and types when it is empty."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import orjson
import pandas as pd

from flowsim.record import FINISHED, STATES, Record
from flowsim.results.tree import Forest

STATE = pd.CategoricalDtype(list(STATES))


def _column(rows: Sequence[Sequence[Any]], position: int, dtype: Any) -> "pd.Series[Any]":
    values = map(itemgetter(position), rows)
    if dtype == "int64":
        return pd.Series(np.fromiter(values, np.int64, len(rows)))
    if dtype not in ("category", STATE) or not rows:
        return pd.Series(list(values), dtype=dtype)
    # pandas would look at the type of each value, several times.
    codes, distinct = pd.factorize(np.fromiter(values, object, len(rows)))
    return pd.Series(pd.Series(distinct.tolist(), dtype=dtype).array.take(codes, allow_fill=True))


def _about_jobs(record: Record, rows: Sequence[Sequence[Any]]) -> dict[str, Any]:
    """The leading columns of rows that start with a time and a job."""
    jobs = _column(rows, 1, "int64").to_numpy()
    return {
        "time": _column(rows, 0, "int64"),
        "queue_name": _column(record.jobs, 2, "category").array.take(jobs),
        "job_id": _column(record.jobs, 0, "string").array.take(jobs),
        "name": _column(record.jobs, 1, "string").array.take(jobs),
    }


def timeline(record: Record) -> pd.DataFrame:
    rows = record.transitions
    return pd.DataFrame(
        {
            **_about_jobs(record, rows),
            "from_state": _column(rows, 2, STATE),
            "to_state": _column(rows, 3, STATE),
            "worker": _column(rows, 4, "category"),
            "attempt": _column(rows, 5, "int64"),
            "reason": _column(rows, 6, "string"),
            "script": _column(rows, 7, "category"),
        }
    )


def completion_order(record: Record) -> pd.DataFrame:
    rows = [row for row in record.transitions if row[3] in FINISHED]
    return pd.DataFrame(
        {
            **_about_jobs(record, rows),
            "state": _column(rows, 3, STATE),
            "worker": _column(rows, 4, "category"),
            "attempt": _column(rows, 5, "int64"),
        }
    )


def events(record: Record) -> pd.DataFrame:
    rows = record.events
    return pd.DataFrame({**_about_jobs(record, rows), "event": _column(rows, 2, "category")})


def errors(record: Record) -> pd.DataFrame:
    rows = record.errors
    return pd.DataFrame(
        {
            **_about_jobs(record, rows),
            "worker": _column(rows, 2, "category"),
            "attempt": _column(rows, 3, "int64"),
            "error": _column(rows, 4, "string"),
            "traceback": _column(rows, 5, "string"),
        }
    )


def _plain(rows: Sequence[Sequence[Any]], **kinds: Any) -> pd.DataFrame:
    return pd.DataFrame({name: _column(rows, i, kinds[name]) for i, name in enumerate(kinds)})


def calls(record: Record) -> pd.DataFrame:
    return _plain(
        record.calls, time="int64", target="string", call="string", result=object, error="string"
    )


def faults(record: Record) -> pd.DataFrame:
    return _plain(record.faults, time="int64", target="string", fault="string", until="Int64")


def jobs(record: Record) -> pd.DataFrame:
    rows, forest = record.jobs, Forest(record)
    values = [None if job.return_json is None else orjson.loads(job.return_json) for job in rows]
    parents = [None if job.parent is None else rows[job.parent].id for job in rows]
    return pd.DataFrame(
        {
            "job_id": _column(rows, 0, "string"),
            "name": _column(rows, 1, "string"),
            "queue_name": _column(rows, 2, "category"),
            "prefix": _column(rows, 3, "category"),
            "parent_id": pd.Series(parents, dtype="string"),
            "root_id": pd.Series([rows[root].id for root in forest.root], dtype="string"),
            "depth": pd.Series(forest.depth, dtype="int64"),
            "policy": _column(rows, 10, "category"),
            "state": _column(rows, 5, STATE),
            "attempts_made": _column(rows, 6, "int64"),
            "failed_reason": _column(rows, 7, "string"),
            "return_value": pd.Series(values, dtype=object),
            **_times(record),
        }
    )


def _times(record: Record) -> "dict[str, pd.Series[Any]]":
    count = len(record.jobs)
    added: list[int | None] = [None] * count
    started: list[int | None] = [None] * count
    finished: list[int | None] = [None] * count
    waited, ran = [0] * count, [0] * count
    clocks = {"waiting": waited, "prioritized": waited, "active": ran}
    since = [0] * count
    for time, job, before, state, *_ in record.transitions:
        if added[job] is None:
            added[job] = time
        if before in clocks:
            clocks[before][job] += time - since[job]
        since[job] = time
        if state == "active" and started[job] is None:
            started[job] = time
        if state != "removed":
            finished[job] = time if state in FINISHED else None
    for job, row in enumerate(record.jobs):
        if row.state in clocks:
            clocks[row.state][job] += record.end_time - since[job]
    return {
        "added_at": pd.Series(added, dtype="int64"),
        "started_at": pd.Series(started, dtype="Int64"),
        "finished_at": pd.Series(finished, dtype="Int64"),
        "wait_time": pd.Series(waited, dtype="int64"),
        "run_time": pd.Series(ran, dtype="int64"),
    }
