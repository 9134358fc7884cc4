"""Encodes a record for the report's viewer. viewer/run.js has the matching types.

Job data, return values, the results of calls and the passwords in Redis URLs are left out.
"""

import base64
import json
import zlib
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from flowsim.record.format import APP, ENDED, REDIS, STATES
from flowsim.record.selector import Selector
from flowsim.results.expectations import Unmet
from flowsim.results.folding import SETBACKS, kinds, setbacks
from flowsim.results.history import History, setback_of
from flowsim.results.plots.palette import COLOURS, QUIET_FAULTS
from flowsim.results.text import outside_note
from flowsim.results.why import waiting
from flowsim.results.why.bottleneck import describe_bottleneck
from flowsim.results.why.explanation import Explanation
from flowsim.support.passwords import without_passwords
from flowsim.support.times import readable

_DROPS = {
    "duplicate": "a job with that id exists",
    "deduplicated": "a job with the same deduplication id exists",
    "other-parent": "the job belongs to another parent",
    "missing-parent": "its parent does not exist",
}
# Each completes "Waited 5s ...".
_WAITS = {
    waiting.PAUSED: "while the queue was paused",
    waiting.OUTAGE: "for an outage and the reconnection after it",
    waiting.DENIED: "while Redis turned down its workers' fetches",
    waiting.RATE_LIMIT: "for the rate limit",
    waiting.GLOBAL_CONCURRENCY: "for the global concurrency",
    waiting.NO_FREE_SLOT: "for a free slot",
    waiting.BLOCKED: "while its workers' event loops were blocked",
    waiting.WORKERS_PAUSED: "while its workers were paused",
    waiting.NO_LIVE_WORKER: "while no worker was alive",
    waiting.UNKNOWN: "to be fetched",
}


class _Texts:
    """Stores each distinct text once. The number 0 stands for no text."""

    def __init__(self) -> None:
        self.numbers: dict[str | None, int] = {None: 0}

    def number(self, text: str | None) -> int:
        return self.numbers.setdefault(text, len(self.numbers))

    def column(self, texts: Iterable[str | None]) -> list[int]:
        numbers = self.numbers
        return [numbers.setdefault(text, len(numbers)) for text in texts]


def encode(history: History, explanation: Explanation, unmet: Sequence[Unmet]) -> tuple[str, str]:
    """Returns the ids and texts as JSON, which `grep` can search, and the tables, compressed."""
    record, texts, bottleneck = history.record, _Texts(), explanation.bottleneck
    tables = {
        "outcome": record.outcome,
        "stopReason": record.stop_reason,
        "outsideNote": " ".join(outside_note(record)),
        "endTime": record.end_time,
        "states": STATES,
        "colours": [COLOURS[state] for state in STATES],
        "setbacks": SETBACKS,
        "jobs": _jobs(history, texts),
        "changes": _changes(history, texts),
        "flows": [
            (each.added_at, each.latency, each.job) for each in history.flows if each.latency
        ],
        "notes": list(_notes(history, texts)),
        "faults": [
            {**row._asdict(), "quiet": row.fault in QUIET_FAULTS, "ofRedis": row.target == REDIS}
            for row in record.faults
        ],
        "calls": [
            {name: getattr(row, name) for name in ("time", "target", "call", "error", "position")}
            for row in record.calls
            if row.target != APP
        ],
        "pauses": [row._asdict() for row in record.holds if row.cause == "paused"],
        "waits": _waits(history, texts),
        "endings": _unusual_endings(history),
        "dues": _overdue_delays(history),
        "pending": record.pending,
        "unmet": [{"sentence": _without_values(each), "jobs": each.jobs} for each in unmet],
        "findings": [
            {
                "sentence": finding.sentence,
                "remedy": finding.remedy,
                "isCause": bool(finding.roots),
                "jobs": [job for job in finding.jobs if isinstance(job, int)],
                "involved": finding.involved,
            }
            for finding in explanation.found
        ],
        "bottleneck": bottleneck and describe_bottleneck(history, bottleneck),
        "path": [step._asdict() for step in explanation.steps],
    }
    words = {"ids": [job.id for job in record.jobs], "texts": ["", *list(texts.numbers)[1:]]}
    packed = base64.b64encode(zlib.compress(_json(tables).encode(), 4)).decode()
    return _json(words).replace("<", "\\u003c"), packed


def _json(value: object) -> str:
    return without_passwords(json.dumps(value, separators=(",", ":")))


def _without_values(unmet: Unmet) -> str:
    """The message of an unmet expectation, without any value that a job or a call returned."""
    if unmet.clause[0] == "jobs" and unmet.clause[2:] == ("returnValue",):
        return f"{unmet.clause[1]!r} returned another value"
    if unmet.clause == ("calls",):
        return f"{unmet.message.partition(' should ')[0]} had another result"
    return unmet.message


def _differences(numbers: Iterable[int]) -> list[int]:
    """Each number less the one before it. Small numbers compress better."""
    return [after - before for before, after in pairwise([0, *numbers])]


def _jobs(history: History, texts: _Texts) -> dict[str, list[int]]:
    jobs, depths, job_setbacks = history.jobs, history.forest.depth, setbacks(history.record)
    # A job in a cycle of parents is shown as a root, so its depth says whether it has a parent.
    parents = (job.parent or 0 if depth else -1 for job, depth in zip(jobs, depths, strict=True))
    return {
        "name": texts.column(job.name for job in jobs),
        "queue": texts.column(job.queue for job in jobs),
        "prefix": texts.column(job.prefix for job in jobs),
        "policy": texts.column(job.policy for job in jobs),
        "parent": _differences(parents),
        "setbacks": job_setbacks,
        "kind": kinds(history, job_setbacks),
    }


def _changes(history: History, texts: _Texts) -> dict[str, list[int]]:
    rows, jobs = history.record.transitions, history.jobs
    # When a child fails its parent directly, the error is only in the parent's row of `jobs`.
    reasons = (
        row[6] or (jobs[row[1]].failed_reason if row[3] == "failed" else None) for row in rows
    )
    codes = {state: code for code, state in enumerate(STATES)}
    return {
        "time": _differences(row[0] for row in rows),
        "job": _differences(row[1] for row in rows),
        "state": [codes[row[3]] for row in rows],
        "worker": texts.column(row[4] for row in rows),
        "reason": texts.column(reasons),
        "script": texts.column(row[7] for row in rows),
        "setback": [SETBACKS.get(setback_of(row) or "", 0) for row in rows],
    }


def _waits(history: History, texts: _Texts) -> dict[str, dict[str, list[int]]]:
    """For each queue, the times from which its ready jobs waited for each reason."""
    waits, tables = waiting.WaitCauses(history), {}
    for key in dict.fromkeys(job.queue_key for job in history.jobs):
        spans = list(waits[key].between(0, history.record.end_time + 1))
        starts = _differences(span.start for span in spans)
        tables[key] = {"start": starts, "cause": texts.column(_WAITS[span.cause] for span in spans)}
    return tables


def _unusual_endings(history: History) -> dict[int, str]:
    """The starts of jobs that were not plain runs, by the position of the move to `active`.

    A start is `stalled` if a stalled check took the job back, `crashed` if its worker died and the
    job stayed active, and `unrun` if a worker took the job only to fail it.
    """
    record, endings = history.record, {}
    if not (history.has_stalls or record.imposed_failures or record.faults):
        return {}
    imposed = {row.position for row in record.imposed_failures}
    for stint in history.stints:
        if stint.stalled:
            ending = "stalled"
        elif stint.position in imposed:
            ending = "unrun"
        elif history.crash_during(stint) is not None:
            ending = "crashed"
        else:
            continue
        own = history.positions[stint.job]
        endings[own[bisect_left(own, stint.position) - 1]] = ending
    return endings


def _overdue_delays(history: History) -> dict[int, int]:
    """When each job that stayed in `delayed` past its time was due, by the position of its move."""
    record, rows = history.record, history.record.transitions
    dues: dict[int, int] = {}
    for time, job, due in record.delays:
        own = history.positions[job]
        after = bisect_right(own, time, key=lambda position: rows[position][0])
        left_at = rows[own[after]][0] if after < len(own) else record.end_time
        if rows[own[after - 1]][3] == "delayed":
            dues.pop(own[after - 1], None)  # changeDelay may have set another time
            if due < left_at:
                dues[own[after - 1]] = max(due, time)
    return dues


def _notes(history: History, texts: _Texts) -> Iterator[dict[str, Any]]:
    """What happened to a job without changing its state."""
    record = history.record

    def note(time: int, job: int, text: str, **more: Any) -> dict[str, Any]:
        return {"time": time, "job": job, "text": texts.number(text), **more}

    for job, calls in _calls_by_job(history).items():
        for call in (record.calls[position] for position in calls):
            text = f"{call.call}() was called on it" + (", and failed:" if call.error else ".")
            about = {
                "error": texts.number(call.error),
                "call": call.call,
                "position": call.position,
            }
            yield note(call.time, job, text, **about)
    for loss in record.losses:
        yield note(loss.time, loss.job, f"It vanished from Redis ({loss.command}).")
    for rollback in record.rollbacks:
        if rollback.before == rollback.state:
            text = "Redis lost its latest moves, which had led back to the same state."
            yield note(rollback.time, rollback.job, text)
    for evicted in record.evictions:
        if evicted.job is not None:
            yield note(evicted.time, evicted.job, f"Redis evicted its key :{evicted.part}.")
    for wait in record.resource_waits:
        length = "to the end" if wait.end is None else readable(wait.end - wait.start)
        place = f" at {wait.place}" if wait.place else ""
        yield note(
            wait.start, wait.job, f"Its processor waited {length} for {wait.resource}{place}."
        )
    for drop in record.drops:
        text = f"An add of {drop.id} made no job, since {_DROPS[drop.cause]}."
        for job in sorted({job for job in (drop.existing, drop.parent) if job is not None}):
            yield note(drop.time, job, text)
    for signal in record.signals:
        yield note(signal.time, signal.job, f"The processor raised {signal.signal}.")
    for block in record.blocks:
        text = "It could not complete, since these children were pending:"
        yield note(block.time, block.job, text, jobs=[child for child, _ in block.pending])
    for error in record.errors:
        details = {"error": texts.number(error.error), "traceback": texts.number(error.traceback)}
        yield note(error.time, error.job, f"Worker {error.worker} met an error:", **details)
    for job, row in enumerate(record.jobs):
        if row.deferred_failure is not None and row.state not in ENDED:
            text = "When a worker takes it, it will fail with:"
            yield note(record.end_time, job, text, error=texts.number(row.deferred_failure))


def _calls_by_job(history: History) -> dict[int, list[int]]:
    """The positions in `record.calls` of the calls on each job. Calls on queues are left out."""
    jobs, found = history.jobs, defaultdict(list)
    queues, selector = {job.queue for job in jobs}, Selector(jobs)
    for position, call in enumerate(history.record.calls):
        meant = selector.positions(call.target)
        if len(meant) == 1 and (call.target not in queues or jobs[meant[0]].id == call.target):
            found[meant[0]].append(position)
    return found
