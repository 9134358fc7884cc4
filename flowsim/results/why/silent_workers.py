"""Workers that have room and have stopped fetching, and errors that workers emitted."""

from functools import partial
from math import inf

from flowsim.record.format import FetchRow, WorkerEventRow, WorkerRow
from flowsim.results.history import Transition
from flowsim.results.why import waiting
from flowsim.results.why.circumstances import cause_unknown
from flowsim.results.why.evidence import Evidence
from flowsim.results.why.findings import Advice, Finding, Findings
from flowsim.results.why.waiting import WaitSpan
from flowsim.results.why.wording import quoted, sentences
from flowsim.support.bullmq_constants import PAUSE_AFTER_AN_ERROR
from flowsim.support.markup import clipped
from flowsim.support.times import readable

_LONGEST_BLOCKING_READ = 10_000  # BullMQ's limit, unless `drainDelay` is longer
_MARGIN = 1000
_LONG_SILENCE = 60_000
_ALERT_AND_UPGRADE = (
    "Alert when jobs wait while a worker has room, and try the same run on the newest BullMQ."
)


def silent_worker(run: Evidence, queue_key: str, since: int) -> FetchRow | None:
    """A worker that has room, and has not fetched since a time at which it had reason to."""
    for worker in run.workers[queue_key]:
        fetch = run.fetches.get((worker.name, queue_key))
        if fetch is None or not _should_fetch(run, worker):
            continue
        if fetch.blocked_since is None:
            patience = PAUSE_AFTER_AN_ERROR
        else:
            drain_delay = 1000 * run.parsed(worker.options).get("drainDelay", 5)
            patience = max(drain_delay, _LONGEST_BLOCKING_READ)
        start = max(since, run.reconnected_by(worker.name), worker.started_at or 0)
        has_asked = fetch.last_fetch is not None and fetch.last_fetch > start + _MARGIN
        if not has_asked and run.has_lasted(start, patience + _MARGIN):
            return fetch
    return None


def _should_fetch(run: Evidence, worker: WorkerRow) -> bool:
    """Whether the worker has a free slot, and the last thing that it was told was to run."""
    place = worker.name, worker.queue_key
    order = _last_order(run, *place)
    if order is None or order.time < (worker.started_at or 0):
        is_on = worker.status == "running"
    else:
        is_on = order.event == "resume" and worker.status in ("running", "paused")
    return is_on and len(run.processors_of.get(place, ())) < worker.concurrency


def _last_order(run: Evidence, worker: str, queue_key: str) -> WorkerEventRow | None:
    events = reversed(run.worker_events.get((worker, queue_key), []))
    return next((row for row in events if row.event in ("pause", "resume", "close")), None)


def note_silent_worker(findings: Findings, fetch: FetchRow, job: int | None) -> Finding:
    """Adds the finding for a worker that stopped fetching. `job` is one that it left waiting."""
    run = findings.run

    def describe() -> Advice:
        last = fetch.last_fetch or 0
        since = "has never fetched" if fetch.last_fetch is None else "has not fetched since"
        when = "" if fetch.last_fetch is None else f" {readable(last)}"
        queue = clipped(fetch.queue_key.removeprefix("bull:"))
        order = _last_order(run, fetch.worker, fetch.queue_key)
        was_resumed = order is not None and order.event == "resume" and order.time >= last
        since_back = max(last, run.reconnected_by(fetch.worker))
        events = run.worker_events.get((fetch.worker, fetch.queue_key), [])
        keeps_failing = sum(row.event == "error" and row.time > since_back for row in events) > 2
        return (
            sentences(
                f"The worker '{clipped(fetch.worker)}' on queue '{queue}' has room, and"
                f" {since}{when}.",
                "" if job is None else f"{run.overdue(job)}.",
                f"It was paused, and resume() at {readable(order.time)} did not restart it."
                if order and was_resumed
                else "",
                cause_unknown(run, fetch.worker, fetch.queue_key, last, inf),
            ),
            "Fix what the worker's errors report, since a restart may only bring them back."
            if keeps_failing
            else f"Restart the worker's process. {_ALERT_AND_UPGRADE}",
        )

    group = fetch.worker, fetch.queue_key
    return findings.add("stopped-fetching", group, group if job is None else job, describe)


def find_deaf_workers(findings: Findings) -> None:
    """Finds idle workers that never waited for jobs again after their connection was cut.

    No job need be waiting for them yet, or another worker may be taking them all.
    """
    run = findings.run
    last_waits = {(row.host, row.blocks_on): row for row in run.record.connections if row.blocks_on}
    for (host, queue_key), connection in last_waits.items():
        fetch = run.fetches.get((host, queue_key))
        if fetch is None or fetch.blocked_since is not None or not connection.was_cut:
            continue
        cut_at, wait = connection.closed_at or 0, run.waits[queue_key].last
        is_idle = (fetch.last_fetch or 0) <= cut_at and wait.cause == waiting.UNKNOWN
        is_new = not findings.has("stopped-fetching", (host, queue_key))
        if is_idle and is_new and silent_worker(run, queue_key, max(cut_at, wait.start)) is fetch:
            note_silent_worker(findings, fetch, None)


def find_late_starts(findings: Findings) -> None:
    """Finds jobs that did start, but after a long time in which a real worker took none."""
    run = findings.run

    def describe(start: Transition, wait: WaitSpan) -> Advice:
        queue, worker = run.jobs[start.job].queue_key, start.worker or ""
        return (
            f"{run.name(start.job)} was ready from {readable(wait.start)} to {readable(wait.end)},"
            f" and no job in {run.queue(start.job)} was started, although it was not paused or"
            " limited and a worker had fewer active jobs than slots."
            f" {cause_unknown(run, worker, queue, wait.start, wait.end)}",
            _ALERT_AND_UPGRADE,
        )

    # After a stall or a loss, a processor can hold a slot for a job that is no longer active.
    record = run.record
    has_lost = record.losses or record.rollbacks
    if not run.fetches or run.history.has_stalls or has_lost or record.socket_timeouts:
        return
    last_starts: dict[tuple[str, str], int] = {}
    for position, (time, job, _, state, _, _, _, _) in enumerate(record.transitions):
        if state == "active":
            queue = run.jobs[job].prefix, run.jobs[job].queue
            previous, last_starts[queue] = last_starts.get(queue, 0), time
            if time - previous > _LONG_SILENCE and (wait := _silence(run, position, previous)):
                start = run.history.transition(position)
                findings.add("late-start", queue, job, partial(describe, start, wait))


def _silence(run: Evidence, position: int, since: int) -> WaitSpan | None:
    """A long wait with no known cause, between `since` and the start at this position."""
    start = run.history.transition(position)
    queue_key = run.jobs[start.job].queue_key
    if (start.worker, queue_key) not in run.fetches or (start.job, start.attempt) in run.uncalled:
        return None
    waits = run.waits[queue_key].between(max(since, run.ready_at(start.job, position)), start.time)
    for wait in waits:
        if wait.cause == waiting.UNKNOWN and wait.end - wait.start > _LONG_SILENCE:
            return wait
    return None


def find_worker_errors(findings: Findings) -> None:
    """Reports the `error` events of a run that has no other finding, apart from an outage's."""
    run = findings.run

    def describe(row: WorkerEventRow) -> Advice:
        return (
            f"The worker '{clipped(row.worker)}' emitted the error {quoted(row.error)} at"
            f" {readable(row.time)}.",
            "Log the worker's `error` events, and fix what they report. BullMQ tells of some"
            " failures in no other way.",
        )

    if findings.causes_first():
        return
    cuts = [(row.time, run.reconnection_deadline(row)) for row in run.cuts]
    cuts += [(row.closed_at or 0,) * 2 for row in run.record.connections if row.was_cut]
    for row in run.record.worker_events:
        if row.event == "error" and not any(start <= row.time <= end for start, end in cuts):
            group = row.worker, row.queue_key
            findings.add("worker-error", group, group, partial(describe, row))
