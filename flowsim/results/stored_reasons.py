"""Infers why BullMQ failed a job from its `failedReason`, for records that have nothing better.

Those are results saved before format version 3, and what triage reads from a live server. A
simulated run records the cause itself, so there a processor's error never passes for BullMQ's.
"""

from dataclasses import replace

from flowsim.record.format import ImposedFailureRow, Record
from flowsim.record.imposed import STARTED_TOO_OFTEN

_STALLED = "job stalled more than allowable limit"


def with_inferred_failures(record: Record) -> Record:
    """The record with `imposed_failures` filled in."""
    rows = record.transitions
    failures = [
        (position, job, reason)
        for position, (_, job, _, state, _, _, reason, _) in enumerate(rows)
        if state == "failed" and reason is not None
    ]
    # A job that failed without being active has its reason only in its own row.
    last_failures = {row[1]: position for position, row in enumerate(rows) if row[3] == "failed"}
    known = {position for position, _, _ in failures}
    failures += [
        (last_failures.get(index, -1), index, job.failed_reason or "")
        for index, job in enumerate(record.jobs)
        if job.last_finish == "failed" and last_failures.get(index) not in known
    ]
    children = {
        (job.parent, f"child {job.queue_key}:{job.id} failed"): index
        for index, job in enumerate(record.jobs)
        if job.parent is not None
    }
    imposed = []
    for position, job, reason in sorted(failures):
        if reason == _STALLED:
            imposed.append(ImposedFailureRow(position, job, "stalled"))
        elif reason == STARTED_TOO_OFTEN:
            imposed.append(ImposedFailureRow(position, job, "started too often"))
        elif (job, reason) in children:
            imposed.append(ImposedFailureRow(position, job, "child", children[job, reason]))
    return replace(record, imposed_failures=imposed)
