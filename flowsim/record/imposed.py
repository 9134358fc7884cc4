"""Finds the failures that BullMQ decides on by itself, without calling the job's processor."""

from typing import Literal, NamedTuple

from flowsim.record.format import STALLED_CHECK, ImposedFailureRow
from flowsim.record.traces import JobTrace

# The reason with which a worker fails a job that has passed its `maxStartedAttempts`.
STARTED_TOO_OFTEN = "job started more than allowable limit"


class _Deferral(NamedTuple):
    reason: str
    cause: Literal["stalled", "child"]
    child: int | None


class _Failure(NamedTuple):
    job: JobTrace
    position: int
    before: str | None


class ImposedFailures:
    """Hears of each script's deferred failures and failed jobs, and then of the script's end.

    Newer versions of BullMQ put a reason in the job's `defa` field, and the worker that next
    fetches the job fails it. Older ones fail the job within the stalled check, or within the
    script that fails its child.
    """

    def __init__(self) -> None:
        self.rows: list[ImposedFailureRow] = []
        self._deferrals: dict[JobTrace, _Deferral] = {}
        self._deferred_now: list[tuple[JobTrace, str]] = []
        self._failed_now: list[_Failure] = []

    def deferred(self, job: JobTrace, reason: str) -> None:
        self._deferred_now.append((job, reason))

    def failed(self, job: JobTrace, position: int, before: str | None) -> None:
        self._failed_now.append(_Failure(job, position, before))

    def script_ended(self, script: str) -> None:
        failed_child = {each.job.parent: each.job.index for each in self._failed_now}
        for job, reason in self._deferred_now:
            if job in failed_child:
                self._deferrals[job] = _Deferral(reason, "child", failed_child[job])
            elif script == STALLED_CHECK:
                self._deferrals[job] = _Deferral(reason, "stalled", None)
        for job, position, before in self._failed_now:
            deferral = self._deferrals.pop(job, None)
            if before != "active":
                if job in failed_child:
                    self._add(position, job, "child", failed_child[job])
            elif script == STALLED_CHECK:
                self._add(position, job, "stalled")
            elif job.last_processed == job.starts:
                pass  # the processor was called, so the error is its own, whatever it says
            elif deferral is not None and deferral.reason == job.payload:
                self._add(position, job, deferral.cause, deferral.child)
            elif job.payload == STARTED_TOO_OFTEN:
                self._add(position, job, "started too often")
        self._deferred_now.clear()
        self._failed_now.clear()

    def _add(
        self,
        position: int,
        job: JobTrace,
        cause: Literal["stalled", "child", "started too often"],
        child: int | None = None,
    ) -> None:
        self.rows.append(ImposedFailureRow(position, job.index, cause, child))
