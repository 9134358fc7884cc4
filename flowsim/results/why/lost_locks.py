"""Finds out why each job lost its lock, since a stall is only the symptom of that."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple, TypeVar

from flowsim.record.format import BusyRow, ErrorRow, FaultRow, RefusalRow, SignalRow, WorkerEventRow
from flowsim.results.history import Stint, grouped
from flowsim.results.why.circumstances import cause_unknown
from flowsim.results.why.evidence import MISSING_LOCK, PENDING_CHILDREN, Options
from flowsim.results.why.findings import Advice, Finding, Findings
from flowsim.results.why.processor_mistakes import describe_unmoved
from flowsim.results.why.wasted_work import repeated_jobs
from flowsim.results.why.wording import IDEMPOTENT, at_place, quoted, sentences
from flowsim.support.bullmq_constants import STALL_DEFAULTS
from flowsim.support.markup import clipped
from flowsim.support.times import readable

_Row = TypeVar("_Row", SignalRow, ErrorRow, RefusalRow, FaultRow, WorkerEventRow)


class _Interruption(NamedTuple):
    """Something that kept a worker from renewing its locks."""

    time: int
    what: str  # "crash", "close", "outage" or "block"
    block: BusyRow | None = None


def find_lost_locks(findings: Findings) -> None:
    if findings.run.history.interrupted_stints:
        _LostLocks(findings).find()


class _LostLocks:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._run = run = findings.run
        self._unmoved = grouped(findings.unmoved, attrgetter("job"))
        self._errors = grouped(run.record.errors, attrgetter("job"))
        self._refusals = grouped(run.record.refusals, attrgetter("job"))
        self._faults = grouped(run.record.faults, attrgetter("target", "fault"))
        self._repeated = repeated_jobs(run.history)

    def find(self) -> None:
        run = self._run
        unexplained: dict[int, Stint] = {}
        for stint in run.history.interrupted_stints:
            is_active = stint.result == "active"
            if not is_active and not stint.stalled:
                continue
            if finding := self._mistake(stint):
                is_stuck = is_active and run.record.outcome != "unfinished"
                if is_stuck or run.imposed_cause(stint.job) == "stalled":
                    self._findings.first_mistakes.setdefault(stint.job, finding)
            elif not is_active:
                self._findings.stall_causes[stint.job] = partial(self._last_stall, stint)
                if self._repeated.get(stint.job, -1) == stint.end:
                    unexplained.setdefault(stint.job, stint)
        for job, stint in unexplained.items():
            cause = self._interruption(stint)
            group = run.jobs[job].queue_key, cause and cause.what
            self._findings.add("ran-twice", group, job, partial(self._ran_twice, stint, cause))

    def _mistake(self, stint: Stint) -> Finding | None:
        run, job = self._run, stint.job
        add, queue = self._findings.add, run.jobs[job].queue_key
        if stint.stalled and (finding := self._caused_by_redis(stint)):
            return finding
        if signals := _during(self._unmoved[job], stint):
            signal = signals[0]
            describe = partial(describe_unmoved, run, signal, self._consequence(stint))
            return add("error-without-move", (queue, signal.signal), job, describe)
        if error := self._backoff_error(stint):
            return add("unknown-backoff", queue, job, partial(self._no_strategy, stint, error))
        if close := self._close_before_fetch(stint):
            return add("stranded-by-close", queue, job, partial(self._stranded, stint, close))
        codes = [row.code for row in _during(self._refusals[job], stint)]
        # BullMQ 4 and early 5 take the lock away when they refuse to complete a parent.
        is_unlocked = (PENDING_CHILDREN[0], MISSING_LOCK[0]) in pairwise(codes)
        if is_unlocked and job in self._findings.early_returns:
            return self._findings.early_returns[job]
        if stint.result == "active" and not codes:
            return None  # nothing shows that its lock is lost
        options, cause = self._options(stint), self._interruption(stint)
        held_for = (stint.end if cause is None else cause.time) - stint.start
        if _never_renews(options) and held_for >= _lock_duration(options):
            return add("lock-not-renewed", queue, job, partial(self._not_renewed, stint, options))
        if cause is not None and cause.block is not None:
            return add("blocked-event-loop", queue, job, partial(self._blocked, stint, cause.block))
        return None

    def _caused_by_redis(self, stint: Stint) -> Finding | None:
        if (explain := self._findings.stall_by_redis) is None:
            return None
        options = self._options(stint)
        slack = _lock_duration(options) - _renew_time(options)
        return explain(stint, slack, partial(self._consequence, stint))

    def _options(self, stint: Stint) -> Options:
        return self._run.worker_options(stint.worker, stint.job, stint.start)

    def _events(self, stint: Stint) -> list[WorkerEventRow]:
        return self._run.worker_events[stint.worker, self._run.jobs[stint.job].queue_key]

    def _backoff_error(self, stint: Stint) -> str | None:
        """BullMQ's complaint about the job's custom backoff type, if it made one."""
        backoff = self._run.options(stint.job).get("backoff")
        kind = backoff.get("type") if isinstance(backoff, dict) else None
        errors = _during(self._errors[stint.job], stint)
        if kind in (None, "fixed", "exponential") or not errors:
            return None
        texts = [row.error or "" for row in _during(self._events(stint), stint)]
        texts += [row.error for row in errors[1:]]  # the first is the processor's own
        return next((text for text in texts if f"Unknown backoff strategy {kind}" in text), None)

    def _close_before_fetch(self, stint: Stint) -> WorkerEventRow | None:
        """The call of close() on a worker that then got this job, and never processed it."""
        run = self._run
        worker = run.worker_at(stint.worker, run.jobs[stint.job].queue_key, stint.start)
        if worker is None or (stint.job, stint.attempt) not in run.uncalled:
            return None
        if worker.status != "closed" or (worker.stopped_at or 0) > stint.end:
            return None
        closes = (row for row in self._events(stint) if row.event == "close")
        return next((c for c in closes if (worker.started_at or 0) <= c.time <= stint.start), None)

    def _interruption(self, stint: Stint) -> _Interruption | None:
        """What kept the worker from renewing this stint's lock, if the record shows it.

        In order of preference, that is the worker's end before it tried to finish the job; the
        first outage, block or end that no lock could outlast; or the first that a lock due for
        renewal could not outlast, if the stall came soon after.
        """
        run, options = self._run, self._options(stint)
        refused = (row.script for row in _during(self._refusals[stint.job], stint))
        has_tried = any(script.startswith(("moveTo", "retryJob")) for script in refused)
        if (stop := self._stop(stint)) and not has_tried:
            return stop
        duration = _lock_duration(options)
        recovery = 2 * int(options.get("stalledInterval") or STALL_DEFAULTS["stalledInterval"])
        # Each has its length, and the time by which the worker was back in touch.
        spans = [
            (_Interruption(row.time, "outage"), _length(row), run.reconnection_deadline(row))
            for row in _during(run.outages, stint)
        ]
        spans += [
            (_Interruption(max(row.start, stint.start), "block", row), row.end - row.start, row.end)
            for row in run.blocked_spans[stint.worker]
            if row.start < stint.end and row.end > stint.start
        ]
        certain = [cause for cause, length, _ in spans if length >= duration]
        if stop:
            certain.append(stop)
        likely = [
            cause
            for cause, length, back in spans
            if length >= duration - _renew_time(options)
            and (stint.result == "active" or stint.end <= back + recovery)
        ]
        return min(certain or likely, key=attrgetter("time"), default=None)

    def _stop(self, stint: Stint) -> _Interruption | None:
        """The end of the stint's worker, if that came while the job was active."""
        if self._crashed_as_it_began(stint):
            return _Interruption(stint.start, "crash")
        worker = self._run.worker_at(stint.worker, self._run.jobs[stint.job].queue_key, stint.start)
        if worker is None or worker.stopped_at is None:
            return None
        time = worker.stopped_at
        if time < stint.start or (stint.stalled and time >= stint.end):
            return None
        if worker.status == "closed" and self._run.processors_of[worker.name, worker.queue_key]:
            return None  # it still waits for its jobs, and renews their locks
        crashes = _during(self._faults[worker.name, "crash"], stint)
        was_closed = worker.status == "closed" or _during(self._faults[worker.name, "close"], stint)
        return _Interruption(time, "close" if was_closed and not crashes else "crash")

    def _crashed_as_it_began(self, stint: Stint) -> bool:
        """Whether a crash followed the start within its instant, which times alone cannot show."""
        own = self._run.history.positions[stint.job]
        began = own[bisect_left(own, stint.position) - 1]
        faults = [*self._faults[stint.worker, "crash"], *self._faults[stint.worker, "restart"]]
        has_died = self._run.history.crash_during(stint) == stint.start
        return has_died and any(f.time == stint.start and (f.position or 0) > began for f in faults)

    def _consequence(self, stint: Stint) -> str:
        run = self._run
        if stint.result == "active":
            return "It is still active, and no worker is running it."
        stalled = f"It stalled at {readable(stint.end)}"
        if run.imposed_cause(stint.job) == "stalled":
            return sentences(
                f"{stalled}, and failed when it had stalled more than maxStalledCount allows.",
                "Its attempts do not cover stalls." if run.attempts(stint.job) > 1 else "",
            )
        if stint.job in self._repeated:
            return f"{stalled}, and ran again from the start."
        return f"{stalled}."

    def _no_strategy(self, stint: Stint, error: str) -> Advice:
        return (
            f"{self._run.name(stint.job)} has a custom backoff type that its worker does not know"
            f" ({quoted(error)}), so the worker could neither retry nor fail it."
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

    def _stranded(self, stint: Stint, close: WorkerEventRow) -> Advice:
        return (
            f"close() was called on '{clipped(stint.worker)}' at {readable(close.time)}. A fetch"
            f" that was already under way then gave it {self._run.name(stint.job)}, which it never"
            f" passed to its processor. {self._consequence(stint)}",
            "Upgrade BullMQ, or await the worker's pause() before you close it. Keep"
            " maxStalledCount above 0, so that another worker can take such a job.",
        )

    def _blocked(self, stint: Stint, block: BusyRow) -> Advice:
        run, length = self._run, block.end - block.start
        culprit = "" if block.job is None else f" by the processor of {run.name(block.job)}"
        return (
            f"The event loop of '{clipped(stint.worker)}' was blocked for {readable(length)} from"
            f" {readable(block.start)}{culprit}{at_place(block.place)}, so it could not renew the"
            f" lock on {run.name(stint.job)} (lockDuration is"
            f" {readable(_lock_duration(self._options(stint)))}). {self._consequence(stint)}",
            "Move blocking work off the event loop, into another thread or process (in Node, a"
            " sandboxed processor), or break it up with awaits. Failing that, raise lockDuration"
            f" above {readable(2 * length)}, since a lock may be half spent when the block begins.",
        )

    def _last_stall(self, stint: Stint) -> str:
        when = f"{self._run.name(stint.job)} last stalled at {readable(stint.end)}."
        return f"{when} {self._why_it_stalled(stint)}"

    def _why_it_stalled(self, stint: Stint) -> str:
        run, worker, cause = self._run, clipped(stint.worker), self._interruption(stint)
        if cause is None:
            queue = run.jobs[stint.job].queue_key
            return cause_unknown(run, stint.worker, queue, stint.start, stint.end)
        when = readable(cause.time)
        if cause.what == "outage":
            return f"Its lock could not be renewed while Redis was unreachable, from {when}."
        if cause.what == "close":
            return f"Its worker '{worker}' was closed at {when}, with the job unfinished."
        return f"Its worker '{worker}' died at {when}."

    def _ran_twice(self, stint: Stint, cause: _Interruption | None) -> Advice:
        message = (
            f"{self._run.name(stint.job)} stalled at {readable(stint.end)}, and ran again from the"
            f" start. {self._why_it_stalled(stint)}"
        )
        if cause is None:
            return message, f"Find why the worker stopped renewing its lock. {IDEMPOTENT}"
        if cause.what == "outage":
            return (
                message,
                "Raise lockDuration to more than twice the time that an outage and the"
                f" reconnection after it may take. {IDEMPOTENT}",
            )
        return (
            message,
            sentences(
                "Find why the worker died." if cause.what == "crash" else "",
                "When you stop a worker on purpose, await its close() without force, so that"
                " active jobs finish.",
                IDEMPOTENT,
            ),
        )


def _during(rows: Sequence[_Row], stint: Stint) -> Sequence[_Row]:
    """The rows that fall within a stint, from rows that are in order of time.

    A row at the instant of a stall belongs to the job's next start.
    """
    last = stint.end if stint.result == "active" else stint.end - 1
    first = bisect_left(rows, stint.start, key=lambda row: row.time)
    return rows[first : bisect_right(rows, last, key=lambda row: row.time)]


def _length(fault: FaultRow) -> int:
    return (fault.reconnects_at or fault.until or fault.time) - fault.time


def _lock_duration(options: Options) -> int:
    return int(options.get("lockDuration") or STALL_DEFAULTS["lockDuration"])


def _renew_time(options: Options) -> int:
    return int(options.get("lockRenewTime") or _lock_duration(options) // 2)


def _never_renews(options: Options) -> bool:
    return bool(options.get("skipLockRenewal")) or _renew_time(options) >= _lock_duration(options)
