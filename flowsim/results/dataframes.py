"""A record as pandas DataFrames. Each has the same columns and types when it is empty."""

from collections.abc import Sequence
from math import nan
from operator import itemgetter
from typing import Any, get_args

import numpy as np
import orjson
import pandas as pd

from flowsim.record.format import FINISHED, STATES, Record
from flowsim.record.rows import Rows
from flowsim.results.flows import FlowState
from flowsim.results.history import History
from flowsim.results.percentiles import percentile
from flowsim.results.queue_figures import QueueFigures, queue_figures
from flowsim.results.why.critical_path import RESOURCE, CriticalPaths
from flowsim.support.errors import InputError
from flowsim.support.times import readable

STATE = pd.CategoricalDtype(list(STATES))
FLOW_STATE = pd.CategoricalDtype(list(get_args(FlowState)))

# The column of `flows` for each phase of a critical path. Any other phase is a ready job's wait.
_PHASE_COLUMNS = {
    "running": "running",
    RESOURCE: "running",
    "waiting for a worker": "waiting",
    "rate limit": "rate_limited",
    "backoff": "backing_off",
    "delay": "delayed",
    "paused": "paused",
    "lost to a stall": "stalled",
    "waiting for an operator": "other",
    "waiting for children": "other",
}
_MOST_ROWS_OVER_TIME = 1_000_000


def _column(rows: Sequence[Sequence[Any]], position: int, dtype: Any) -> "pd.Series[Any]":
    values = rows.column(position) if isinstance(rows, Rows) else map(itemgetter(position), rows)
    if dtype == "int64":
        return pd.Series(np.fromiter(values, np.int64, len(rows)), copy=False)
    if dtype not in ("category", STATE) or not rows:
        return pd.Series(list(values), dtype=dtype)
    # Factorizing first is much quicker than letting pandas inspect each value.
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


def timeline(history: History) -> pd.DataFrame:
    record = history.record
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
        },
        copy=False,
    )


def completion_order(history: History) -> pd.DataFrame:
    record = history.record
    rows = [row for row in record.transitions if row[3] in FINISHED]
    return pd.DataFrame(
        {
            **_about_jobs(record, rows),
            "state": _column(rows, 3, STATE),
            "worker": _column(rows, 4, "category"),
            "attempt": _column(rows, 5, "int64"),
        }
    )


def events(history: History) -> pd.DataFrame:
    record = history.record
    rows = record.events
    return pd.DataFrame({**_about_jobs(record, rows), "event": _column(rows, 2, "category")})


def errors(history: History) -> pd.DataFrame:
    record = history.record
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


def _frame(rows: Sequence[Sequence[Any]], **kinds: Any) -> pd.DataFrame:
    return pd.DataFrame({name: _column(rows, i, kinds[name]) for i, name in enumerate(kinds)})


def calls(history: History) -> pd.DataFrame:
    return _frame(
        history.record.calls,
        time="int64",
        target="string",
        call="string",
        result=object,
        error="string",
    )


def faults(history: History) -> pd.DataFrame:
    return _frame(
        history.record.faults, time="int64", target="string", fault="string", until="Int64"
    )


def jobs(history: History) -> pd.DataFrame:
    rows, forest = history.jobs, history.forest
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
            **_times(history.record),
        }
    )


def _times(record: Record) -> "dict[str, pd.Series[Any]]":
    """The time columns of the `jobs` table. For a reused id they describe its last use."""
    count = len(record.jobs)
    added: list[int | None] = [None] * count
    started: list[int | None] = [None] * count
    finished: list[int | None] = [None] * count
    waited, ran = [0] * count, [0] * count
    clocks = {"waiting": waited, "prioritized": waited, "active": ran}
    since = [0] * count
    for time, job, before, state, *_ in record.transitions:
        if before is None:
            added[job], started[job], waited[job], ran[job] = time, None, 0, 0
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


def flows(history: History) -> pd.DataFrame:
    rows, paths = [], CriticalPaths(history)
    phases = dict.fromkeys(_PHASE_COLUMNS.values(), 0)
    for flow in history.flows:
        root, spent = history.jobs[flow.job], phases.copy()
        if has_finished := flow.finished_at is not None:
            for _, phase, duration in paths.time_spent(flow.position):
                spent[_PHASE_COLUMNS.get(phase, "waiting")] += duration
        about = root.id, flow.name, root.queue, flow.state, flow.size
        times = flow.added_at, flow.finished_at, flow.latency
        rows.append((*about, *times, *(spent.values() if has_finished else [None] * len(spent))))
    return _frame(
        rows,
        **{"job_id": "string", "name": "string", "queue_name": "category", "state": FLOW_STATE},
        **{"jobs": "int64", "added_at": "int64"},
        **dict.fromkeys(["finished_at", "latency", *phases], "Int64"),
    )


def queues(history: History) -> pd.DataFrame:
    return _queues(queue_figures(history)).drop(columns="time")


def queues_over_time(history: History, interval: int) -> pd.DataFrame:
    record = history.record
    count = len({job.queue_key for job in record.jobs} | {w.queue_key for w in record.workers})
    if not interval or count * record.end_time > _MOST_ROWS_OVER_TIME * interval:
        raise InputError(
            f"interval: got {readable(interval)}, which makes over {_MOST_ROWS_OVER_TIME:,} rows."
            " Give a longer one."
        )
    edges = [*range(0, max(record.end_time, 1), interval), record.end_time]
    return _queues(sorted(queue_figures(history, edges), key=lambda row: row.start))


def _queues(figures: Sequence[QueueFigures]) -> pd.DataFrame:
    rows = []
    for row in figures:
        waits = sorted(row.waits)
        rows.append(
            (
                *(row.start, row.queue_name, row.queue_key.rpartition(":")[0]),
                *(row.added, row.completed, row.failed, row.utilisation, row.throughput),
                sum(waits) / len(waits) if waits else nan,
                *(percentile(waits, share) for share in (0.5, 0.95, 1)),
                *(row.peak_backlog, row.backlog, row.busy_time, row.slot_time, row.worker_time),
            )
        )
    return _frame(
        rows,
        **{"time": "int64", "queue_name": "category", "prefix": "category"},
        **dict.fromkeys(["added", "completed", "failed"], "int64"),
        **dict.fromkeys(["utilisation", "throughput"], "float64"),
        **dict.fromkeys(["wait_mean", "wait_p50", "wait_p95", "wait_max"], "float64"),
        **dict.fromkeys(["peak_backlog", "backlog"], "int64"),
        **dict.fromkeys(["busy_time", "slot_time", "worker_time"], "int64"),
    )
