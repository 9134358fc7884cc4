"""Compares a run with a scenario's `expect`."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from flowsim.client.codec import Json, from_json, to_json
from flowsim.globs import glob
from flowsim.record import FINISHED, JobRow, Record
from flowsim.times import readable


def unmet_expectations(expect: Json, record: Record) -> list[str]:
    if not expect:
        return []
    jobs = _Jobs(record)
    unmet = list(_whole_run(expect, record))
    for reference, wanted in expect.get("jobs", {}).items():
        fields = {"state": wanted} if isinstance(wanted, str) else wanted
        unmet += _job_fields(reference, fields, [record.jobs[i] for i in jobs.find(reference)])
    if "order" in expect:
        unmet += _order(expect["order"], record, jobs)
    return unmet


class _Jobs:
    def __init__(self, record: Record) -> None:
        self._rows = record.jobs
        self._by_id: dict[str, list[int]] = {}
        self._by_name: dict[str, list[int]] = {}

    def find(self, reference: str) -> list[int]:
        """The jobs with this id, or else this name, or else a fitting id or name."""
        if not self._by_id:
            for index, job in enumerate(self._rows):
                self._by_id.setdefault(job.id, []).append(index)
                self._by_name.setdefault(job.name, []).append(index)
        if found := self._by_id.get(reference) or self._by_name.get(reference):
            return found
        fits = glob(reference)
        return [index for index, job in enumerate(self._rows) if fits(job.id) or fits(job.name)]


def _whole_run(expect: Json, record: Record) -> Iterator[str]:
    allowed = expect.get("outcome", record.outcome)
    allowed = [allowed] if isinstance(allowed, str) else allowed
    if record.outcome not in allowed:
        yield f"the outcome should be {' or '.join(allowed)}, but is {record.outcome}"
    if "within" in expect:
        deadline = f"the run should end within {readable(expect['within'])}"
        if record.outcome == "unfinished":
            yield f"{deadline}, but it did not end"
        elif record.end_time > expect["within"]:
            yield f"{deadline}, but it ended at {record.end_time:,} ms"


def _same(wanted: Any, found: Any) -> bool:
    """Equality as in JSON, where true is not 1."""
    if isinstance(wanted, dict) and isinstance(found, dict):
        return wanted.keys() == found.keys() and all(_same(wanted[k], found[k]) for k in wanted)
    if isinstance(wanted, list) and isinstance(found, list):
        return len(wanted) == len(found) and all(map(_same, wanted, found))
    return isinstance(wanted, bool) == isinstance(found, bool) and bool(wanted == found)


def _field(job: JobRow, name: str) -> Any:
    if name == "returnValue":
        return from_json(job.return_json or "null")
    fields = {"attemptsMade": job.attempts_made, "failedReason": job.failed_reason}
    return fields.get(name, job.state)


def _job_fields(reference: str, fields: Json, jobs: list[JobRow]) -> Iterator[str]:
    if not jobs:
        yield f"no job {reference!r} was added"
    for name, wanted in fields.items():
        if wrong := [job for job in jobs if not _same(wanted, _field(job, name))]:
            others = f" (and {len(wrong) - 1:,} more differ)" if len(wrong) > 1 else ""
            yield (
                f"{name} of job {wrong[0].id!r} should be {to_json(wanted)},"
                f" but is {to_json(_field(wrong[0], name))}{others}"
            )


def _order(references: list[str], record: Record, jobs: _Jobs) -> Iterator[str]:
    last_finish = {
        row[1]: position for position, row in enumerate(record.transitions) if row[3] in FINISHED
    }
    groups = []
    for reference in references:
        found = jobs.find(reference)
        if not found:
            yield f"no job {reference!r} was added"
        elif unfinished := [index for index in found if index not in last_finish]:
            yield f"job {record.jobs[unfinished[0]].id!r} should finish, but never did"
        else:
            groups.append((reference, [last_finish[index] for index in found]))
    for (first, earlier), (second, later) in pairwise(groups):
        if max(earlier) >= min(later):
            times = record.transitions[max(earlier)][0], record.transitions[min(later)][0]
            yield (
                f"{first!r} should finish before {second!r}, but finished after it"
                f" (at {times[0]:,} ms against {times[1]:,} ms)"
            )
