"""What Redis's own faults did: writes that it lost or turned down, and keys that it evicted."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import partial
from operator import attrgetter

from flowsim.record.format import (
    FINISHED,
    FULL_MEMORY,
    LOSING_WRITES,
    STALLED_CHECK,
    DenialRow,
    EvictionRow,
    LostWritesRow,
    MemoryLimitRow,
    RollbackRow,
)
from flowsim.results.history import Stint, grouped
from flowsim.results.why.evidence import Evidence
from flowsim.results.why.findings import Advice, Finding, Findings
from flowsim.results.why.lost_jobs import NEVER_EVICT, SAFE_WRITES
from flowsim.results.why.wording import IDEMPOTENT, listed, sentences
from flowsim.support.markup import clipped
from flowsim.support.times import readable

_REMEDIES = {
    "OOM": "Raise Redis's maxmemory, or keep less in it: set removeOnComplete and removeOnFail, and"
    " keep large data elsewhere. Leave maxmemory-policy at noeviction, since eviction loses jobs.",
    "READONLY": "No Redis setting prevents this. Have clients drop a connection that gets READONLY"
    " and send the call again, as with ioredis's reconnectOnError returning 2.",
}
# What a script is for, by the start of its name.
_PURPOSES = {
    "add": "adds of jobs",
    "moveToActive": "fetches",
    "extendLock": "lock renewals",
    STALLED_CHECK: "stalled checks",
    "moveToFinished": "finishes",
    "updateJobScheduler": "schedulers' next jobs",
}
# In a failover these only delay work, unless a lock lapses.
_ROUTINE_CALLS = ("moveToActive", "extendLock", STALLED_CHECK, "BZPOPMIN", "BRPOPLPUSH")
# Losing one of these does no harm in itself. A lock's loss is reported with the stall.
_PASSING_KEYS = ("lock", "marker", "stalled", "stalled-check")


def find_redis_faults(findings: Findings) -> None:
    record = findings.run.record
    if record.rollbacks or record.denials or record.evictions or record.memory_limits:
        faults = _RedisFaultFinder(findings)
        faults.find_rollbacks()
        faults.find_denials()
        faults.find_evictions()
        findings.stall_by_redis = faults.explain_stall


def note_denied_fetch(findings: Findings, job: int) -> Finding:
    """The finding for a ready job that no worker can fetch, since Redis's memory stays full."""
    run = findings.run

    def describe() -> Advice:
        return (
            f"{run.overdue(job)}, since Redis answers each fetch with OOM."
            f" {_full(run, run.record.denials[-1].time)} Workers cannot empty a full Redis, since a"
            " fetch is a write.",
            _REMEDIES["OOM"],
        )

    return findings.add("full-memory", "ready", job, describe)


class _RedisFaultFinder:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._run = run = findings.run
        self._losses = {row.time: row for row in run.record.lost_writes}
        self._rollbacks = grouped(run.record.rollbacks, attrgetter("job"))
        self._evictions = grouped(run.record.evictions, attrgetter("job", "part"))
        self._denials = grouped(run.record.denials, attrgetter("host", "queue_key", "job"))
        self._explained: dict[RollbackRow, Finding] = {}

    def find_rollbacks(self) -> None:
        run = self._run
        for row in run.record.rollbacks:
            if row.state == "removed" and row.before not in (*FINISHED, "removed"):
                continue  # `lost_jobs.py` reports it, unless it has been added again
            again = self._next_run(row) if row.had_completed or row.starts else None
            group = self._losses[row.time].cause, again is None, row.state == "removed"
            describe = partial(self._rolled_back, row, again)
            self._explained[row] = self._findings.add("rolled-back", group, row.job, describe)

    def find_denials(self) -> None:
        run = self._run
        for error, rows in grouped(run.record.denials, attrgetter("error")).items():
            if error == "OOM" or not all(row.call.startswith(_ROUTINE_CALLS) for row in rows):
                self._findings.add("denied-write", error, error, partial(self._denied, rows))
        is_full = any(row.fault == FULL_MEMORY and row.until is None for row in run.record.faults)
        if not is_full or run.record.outcome == "unfinished":
            return
        unchecked = {row.queue_key: row for row in run.record.denials if row.call == STALLED_CHECK}
        running = {row.job for row in run.record.unsettled if row.call == "processor"}
        for index, job in enumerate(run.jobs):
            if job.state == "active" and index not in running and job.queue_key in unchecked:
                describe = partial(self._never_recovered, index, unchecked[job.queue_key])
                finding = self._findings.add("full-memory", "active", index, describe)
                self._findings.first_mistakes[index] = finding

    def find_evictions(self) -> None:
        rows = [row for row in self._run.record.evictions if row.part not in _PASSING_KEYS]
        if rows:
            self._findings.add("evicted-key", None, None, partial(self._evicted, rows))
        elif any(row.limit for row in self._run.record.memory_limits):
            self._find_evicted_finished_jobs()
        for row in rows:
            if row.part == "dependencies" and row.job in self._run.record.pending:
                describe = partial(self._no_dependencies, row)
                finding = self._findings.add("evicted-key", row.part, row.job, describe)
                self._findings.first_mistakes[row.job] = finding

    def _find_evicted_finished_jobs(self) -> None:
        run = self._run

        def describe(time: int, job: int, policy: str) -> Advice:
            return (
                f"Redis evicted {run.name(job)} at {readable(time)}, after it had finished. Under"
                f" maxmemory-policy {policy} it can evict unfinished jobs too.",
                NEVER_EVICT,
            )

        for time, job, before, _, _, _, _, script in run.record.transitions:
            if script == "eviction" and before in FINISHED:
                policy = _limit_at(run, time).policy
                if policy.startswith("allkeys"):
                    advice = partial(describe, time, job, policy)
                    self._findings.add("evicted-key", "finished", job, advice)

    def explain_stall(
        self, stint: Stint, lock_slack: int, consequence: Callable[[], str]
    ) -> Finding | None:
        """The finding for a stall that Redis caused.

        A lock lapses if its renewals fail for `lock_slack`. `consequence` says what followed.
        """
        job, add = stint.job, self._findings.add
        for rollback in self._rollbacks[job]:
            if rollback.state == "active" and stint.start <= rollback.time <= stint.end:
                return self._explained[rollback]
        for evicted in self._evictions[job, "lock"]:
            if stint.start <= evicted.time <= stint.end:
                return add("evicted-key", "lock", job, partial(self._no_lock, evicted, consequence))
        losses = [row for row in self._losses.values() if stint.start <= row.time <= stint.end]
        unrenewed_since = max(losses[0].since or 0, stint.start) if losses else stint.end
        if losses and losses[0].time - unrenewed_since >= lock_slack:
            describe = partial(self._lost_renewals, stint, losses[0], consequence)
            return add("rolled-back", (losses[0].cause, "lock"), job, describe)
        place = stint.worker, self._run.jobs[job].queue_key
        for row in (*self._denials[*place, job], *self._denials[*place, None]):
            span = min(row.last, stint.end) - max(row.time, stint.start)
            is_renewal = row.call.startswith("extendLock")
            is_ending = row.job is not None and row.call.startswith(("moveTo", "retryJob"))
            if is_renewal and span >= 0 and losses and row.time - losses[0].time < lock_slack:
                span += max(row.time - unrenewed_since, 0)
            if span >= lock_slack if is_renewal else is_ending and span >= 0:
                describe = partial(self._stalled, stint, row, is_renewal, consequence)
                return add("denied-write", (row.error, is_renewal), job, describe)
        return None

    def _next_run(self, row: RollbackRow) -> int | None:
        """When the job's processor was next called after the rollback."""
        run = self._run
        positions = run.history.positions[row.job]
        first = bisect_left(positions, row.time, key=lambda at: run.record.transitions[at][0])
        # A rollback that left the state as it was has no transition, so any later start counts.
        is_after = row.before == row.state
        for change in map(run.history.transition, positions[first:]):
            if change.script in LOSING_WRITES:
                is_after = True
            elif change.before is None and run.jobs[row.job].id.isdigit():
                return None  # the counter has given its id to another job
            elif is_after and change.state == "active":
                return None if (row.job, change.attempt) in run.uncalled else change.time
        return None

    def _rolled_back(self, row: RollbackRow, again: int | None) -> Advice:
        name, loss = self._run.name(row.job), self._losses[row.time]
        done = "had completed" if row.had_completed else "had been started" if row.starts else ""
        if row.state == "removed":
            effect = f"{name} {done or 'had finished'}, and Redis no longer knew of it."
        else:
            went = "" if row.before == row.state else f" from {row.before}"
            effect = f"{name} {done}{', and ' if done else ''}went back{went} to {row.state}."
        if again is not None:
            twice = f"{name} ran twice: it was started again at {readable(again)}."
            return f"{_lost(loss)} {effect} {twice}", f"{SAFE_WRITES[loss.cause]} {IDEMPOTENT}"
        return f"{_lost(loss)} {effect}", SAFE_WRITES[loss.cause]

    def _lost_renewals(
        self, stint: Stint, loss: LostWritesRow, consequence: Callable[[], str]
    ) -> Advice:
        return (
            f"{_lost(loss)} That undid the renewals of the lock on {self._run.name(stint.job)}."
            f" {consequence()}",
            f"{SAFE_WRITES[loss.cause]} {IDEMPOTENT}",
        )

    def _denied(self, rows: list[DenialRow]) -> Advice:
        first, error = rows[0], rows[0].error
        purposes = list(dict.fromkeys(_purpose(row.call) for row in rows))
        adds = sum(row.calls for row in rows if _purpose(row.call) == _PURPOSES["add"])
        why = _full(self._run, first.time) if error == "OOM" else ""
        return (
            sentences(
                why or "A failover left clients connected to the old primary, which was read-only.",
                f"From {readable(first.time)} it answered {listed(purposes[:8])} with {error}.",
                f"It turned down {adds:,} {'add' if adds == 1 else 'adds'}. Such a job does not"
                " exist, unless it is added again."
                if adds
                else "",
                "FlowProducer.addBulk does not report this error, nor does add in older versions."
                if adds and error == "READONLY"
                else "",
            ),
            _REMEDIES[error],
        )

    def _stalled(
        self, stint: Stint, row: DenialRow, is_renewal: bool, consequence: Callable[[], str]
    ) -> Advice:
        what = "renew the lock on" if is_renewal else "end its attempt at"
        return (
            f"'{clipped(stint.worker)}' could not {what} {self._run.name(stint.job)}, since Redis"
            f" answered with {row.error} at {readable(max(row.time, stint.start))}."
            f" {consequence()}",
            f"{_REMEDIES[row.error]} {IDEMPOTENT}",
        )

    def _never_recovered(self, job: int, check: DenialRow) -> Advice:
        return (
            f"{self._run.name(job)} is active and no worker is running it, but Redis answers each"
            f" stalled check with OOM. {_full(self._run, check.time)}",
            _REMEDIES["OOM"],
        )

    def _no_lock(self, row: EvictionRow, consequence: Callable[[], str]) -> Advice:
        policy = _limit_at(self._run, row.time).policy
        return (
            f"Redis evicted the lock of {self._run.name(row.job or 0)} at {readable(row.time)},"
            f" under maxmemory-policy {policy}. {consequence()}",
            f"{NEVER_EVICT} {IDEMPOTENT}",
        )

    def _no_dependencies(self, row: EvictionRow) -> Advice:
        return (
            f"At {readable(row.time)} Redis evicted the set of children that"
            f" {self._run.name(row.job or 0)} waits for, so none of them can release it.",
            f"{NEVER_EVICT} Remove the flow and add it again.",
        )

    def _evicted(self, rows: list[EvictionRow]) -> Advice:
        run, first = self._run, rows[0]
        keys = [
            f"'{clipped(f'{row.queue_key}:{row.part}')}'"
            if row.job is None
            else f"'{clipped(row.part)}' of {run.name(row.job)}"
            for row in {row.part: row for row in reversed(rows)}.values()
        ]
        return (
            f"From {readable(first.time)}, under maxmemory-policy"
            f" {_limit_at(run, first.time).policy}, Redis evicted keys that BullMQ relies on, such"
            f" as {listed(keys[::-1][:4])}.",
            NEVER_EVICT,
        )


def _lost(loss: LostWritesRow) -> str:
    event = "Redis restarted" if loss.cause == "restartRedis" else "Redis failed over"
    what = "all of its data" if loss.since is None else f"its writes since {readable(loss.since)}"
    return f"{event} at {readable(loss.time)}, and lost {what}."


def _limit_at(run: Evidence, time: int) -> MemoryLimitRow:
    """The last limit that was set up to this time."""
    limits = [row for row in run.record.memory_limits if row.limit]
    return limits[max(bisect_right(limits, time, key=attrgetter("time")) - 1, 0)]


def _full(run: Evidence, time: int) -> str:
    fills = [row.time for row in run.record.faults if row.fault == FULL_MEMORY and row.time <= time]
    limit = _limit_at(run, fills[-1]).limit
    size = f"{limit / 2**20:.3g}mb" if 2**19 <= limit < 2**29 else f"{limit:,} bytes"
    return f"Redis went over its maxmemory of {size} at {readable(fills[-1])}."


def _purpose(call: str) -> str:
    known = (words for start, words in _PURPOSES.items() if call.startswith(start))
    return next(known, f"calls of {clipped(call)}")
