"""Finds out why each job lost its lock, since a stall is only the symptom of that."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TypeVar

from flowsim.record.format import ErrorRow, FaultRow, RefusalRow, SignalRow
from flowsim.results.history import Stint
from flowsim.results.why.evidence import Options
from flowsim.results.why.failed_jobs import STALLED
from flowsim.results.why.findings import Advice, Finding, Findings
from flowsim.results.why.processor_mistakes import describe_unmoved
from flowsim.results.why.wasted_work import repeated_jobs
from flowsim.results.why.wording import quoted, sentences
from flowsim.support.markup import clipped
from flowsim.support.times import readable

_DEFAULT_LOCK_DURATION = 30_000
_IDEMPOTENT = "A job can always run twice, so also make the processor idempotent."

_JobRow = TypeVar("_JobRow", SignalRow, ErrorRow, RefusalRow)
_Row = TypeVar("_Row", SignalRow, ErrorRow, RefusalRow, FaultRow)


def find_lost_locks(findings: Findings) -> None:
    run = findings.run
    if run.history.has_stalls or any(job.state == "active" for job in run.jobs):
        _LostLocks(findings).find()


class _LostLocks:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._run = run = findings.run
        errors = run.record.errors
        self._unmoved = _by_job(findings.unmoved)
        self._backoff_errors = _by_job(e for e in errors if "Unknown backoff strategy" in e.error)
        self._refusals = _by_job(run.record.refusals)
        self._repeated = repeated_jobs(run.history)
        self._outages = [fault for fault in run.record.faults if fault.fault == "outage"]
        self._faults: dict[str, list[FaultRow]] = defaultdict(list)
        for fault in run.record.faults:
            if fault.fault in ("crash", "close", "freeze"):
                self._faults[fault.target].append(fault)

    def find(self) -> None:
        run = self._run
        unexplained: dict[int, Stint] = {}
        for stint in run.history.stints:
            is_active = stint.result == "active"
            if not is_active and not stint.stalled:
                continue
            if finding := self._mistake(stint):
                is_stuck = is_active and run.record.outcome != "unfinished"
                if is_stuck or run.jobs[stint.job].failed_reason == STALLED:
                    self._findings.first_mistakes.setdefault(stint.job, finding)
            elif not is_active and stint.job in self._repeated:
                unexplained.setdefault(stint.job, stint)
        for job, stint in unexplained.items():
            fault = self._fault(stint)
            group = run.jobs[job].queue_key, fault and fault.fault
            self._findings.add("ran-twice", group, job, partial(self._ran_twice, stint, fault))

    def _mistake(self, stint: Stint) -> Finding | None:
        run, job = self._run, stint.job
        add, queue = self._findings.add, run.jobs[job].queue_key
        if signals := _during(self._unmoved.get(job, ()), stint):
            signal = signals[0]
            describe = partial(describe_unmoved, run, signal, self._consequence(stint))
            return add("error-without-move", (queue, signal.signal), job, describe)
        if errors := _during(self._backoff_errors.get(job, ()), stint):
            return add("unknown-backoff", queue, job, partial(self._no_strategy, stint, errors[0]))
        if stint.result == "active" and not _during(self._refusals.get(job, ()), stint):
            return None  # nothing shows that its lock is lost
        options, fault = run.worker_options(stint.worker, stint.start), self._fault(stint)
        held_for = (stint.end if fault is None else fault.time) - stint.start
        if _never_renews(options) and held_for >= _lock_duration(options):
            return add("lock-not-renewed", queue, job, partial(self._not_renewed, stint, options))
        if fault is not None and fault.fault == "freeze":
            return add("blocked-event-loop", queue, job, partial(self._blocked, stint, fault))
        return None

    def _fault(self, stint: Stint) -> FaultRow | None:
        """The first fault that was enough to lose the lock, or else the longest interruption."""
        worker = self._run.worker_at(stint.worker, stint.start)
        options = self._run.worker_options(stint.worker, stint.start)
        faults = [
            *_during(self._faults.get(stint.worker, ()), stint),
            *_during(self._outages, stint),
        ]
        if worker is None or worker.status != "crashed":  # a close that is not forced keeps locks
            faults = [fault for fault in faults if fault.fault != "close"]
        slack = _lock_duration(options) - _renew_time(options)
        enough = [fault for fault in faults if fault.until is None or _length(fault) >= slack]
        if enough:
            return min(enough, key=lambda fault: fault.time)
        return max(faults, key=_length, default=None)

    def _consequence(self, stint: Stint) -> str:
        run = self._run
        if stint.result == "active":
            return "It is still active, and no worker is running it."
        stalled = f"It stalled at {readable(stint.end)}"
        if run.jobs[stint.job].failed_reason == STALLED:
            return sentences(
                f"{stalled}, and failed when it had stalled more than maxStalledCount allows.",
                "Its attempts do not cover stalls." if run.attempts(stint.job) > 1 else "",
            )
        if stint.job in self._repeated:
            return f"{stalled}, and ran again from the start."
        return f"{stalled}."

    def _no_strategy(self, stint: Stint, error: ErrorRow) -> Advice:
        return (
            f"{self._run.name(stint.job)} has a custom backoff type that its worker does not know"
            f" ({quoted(error.error)}), so the worker could neither retry nor fail it."
            f" {self._consequence(stint)}",
            "Give every worker on the queue settings.backoffStrategy, or use the backoff type"
            " fixed or exponential.",
        )

    def _not_renewed(self, stint: Stint, options: Options) -> Advice:
        why, remedy = "its lockRenewTime is too long", "Set lockRenewTime to half of lockDuration"
        if options.get("skipLockRenewal"):
            why, remedy = "it has skipLockRenewal", "Turn skipLockRenewal off"
        return (
            f"{self._run.name(stint.job)} ran for longer than the lockDuration of"
            f" {readable(_lock_duration(options))}, and '{clipped(stint.worker)}' did not renew the"
            f" lock because {why}. {self._consequence(stint)}",
            f"{remedy}, or raise lockDuration above the time of the longest job.",
        )

    def _blocked(self, stint: Stint, freeze: FaultRow) -> Advice:
        duration = _lock_duration(self._run.worker_options(stint.worker, stint.start))
        return (
            f"The event loop of '{clipped(stint.worker)}' was blocked for"
            f" {readable(_length(freeze))} from {readable(freeze.time)}, so it could not renew the"
            f" lock on {self._run.name(stint.job)} (lockDuration is {readable(duration)})."
            f" {self._consequence(stint)}",
            "Move blocking work off the event loop, into another thread or process (in Node, a"
            " sandboxed processor), or break it up with awaits. Failing that, raise lockDuration"
            f" above {readable(2 * _length(freeze))}, since a lock may be half spent when the"
            " block begins.",
        )

    def _ran_twice(self, stint: Stint, fault: FaultRow | None) -> Advice:
        message = (
            f"{self._run.name(stint.job)} stalled at {readable(stint.end)}, and ran again from the"
            " start."
        )
        if fault is None:
            return message, f"Find why the worker stopped renewing its lock. {_IDEMPOTENT}"
        when = readable(fault.time)
        if fault.fault == "outage":
            return (
                f"{message} Its lock expired while Redis was unreachable, from {when}.",
                "Raise lockDuration to more than twice the time that an outage and the"
                f" reconnection after it may take. {_IDEMPOTENT}",
            )
        how = "was closed by force" if fault.fault == "close" else "died"
        return (
            f"{message} Its worker '{clipped(stint.worker)}' {how} at {when}.",
            sentences(
                "Find why the worker died." if fault.fault == "crash" else "",
                "When you stop a worker on purpose, await its close() without force, so that"
                " active jobs finish.",
                _IDEMPOTENT,
            ),
        )


def _by_job(rows: Iterable[_JobRow]) -> dict[int, list[_JobRow]]:
    by_job: dict[int, list[_JobRow]] = defaultdict(list)
    for row in rows:
        by_job[row.job].append(row)
    return by_job


def _during(rows: Sequence[_Row], stint: Stint) -> Sequence[_Row]:
    """The rows that fall within a stint, from rows that are in order of time.

    A row at the instant of a stall belongs to the job's next start.
    """
    last = stint.end if stint.result == "active" else stint.end - 1
    first = bisect_left(rows, stint.start, key=lambda row: row.time)
    return rows[first : bisect_right(rows, last, key=lambda row: row.time)]


def _length(fault: FaultRow) -> int:
    return (fault.until or fault.time) - fault.time


def _lock_duration(options: Options) -> int:
    return int(options.get("lockDuration") or _DEFAULT_LOCK_DURATION)


def _renew_time(options: Options) -> int:
    return int(options.get("lockRenewTime") or _lock_duration(options) // 2)


def _never_renews(options: Options) -> bool:
    return bool(options.get("skipLockRenewal")) or _renew_time(options) >= _lock_duration(options)
