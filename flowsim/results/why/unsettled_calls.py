"""Calls such as `close()` and `waitUntilFinished()` that never returned."""

from functools import partial

from flowsim.record.format import ENDED, UnsettledRow
from flowsim.results.why.circumstances import cause_unknown
from flowsim.results.why.evidence import Evidence
from flowsim.results.why.findings import Advice, Findings
from flowsim.results.why.wording import at_place
from flowsim.support.markup import clipped
from flowsim.support.times import readable

# In a run that was stopped, a call counts only if it has had this long with nothing to wait for.
_LONG_ENOUGH = 5000


def find_unsettled_calls(findings: Findings) -> None:
    run = findings.run
    for number, call in enumerate(run.record.unsettled):
        if call.call == "processor":
            continue  # `active_jobs.py` reports these
        awaited = _unfinished_job(run, call)
        if awaited is not None:
            is_stuck = run.record.outcome != "unfinished"
        else:
            ended = 0 if call.job is None else run.history.last_change(call.job).time
            since = max(call.time, ended, run.reconnected_by(call.host))
            is_stuck = run.has_lasted(since, _LONG_ENOUGH)
        if is_stuck:
            group = call.call, call.place, None if call.job is None else run.jobs[call.job].state
            job = ("call", number) if call.job is None else call.job
            findings.add("never-settled", group, job, partial(_describe, run, call, awaited))


def _unfinished_job(run: Evidence, call: UnsettledRow) -> int | None:
    """A job that the call has to wait for, and that has not ended."""
    if call.job is not None:
        return None if run.jobs[call.job].state in ENDED else call.job
    if call.call in ("Worker.close", "Worker.pause"):
        running = run.processors_of.get((call.host, call.queue_key or ""), [])
        return running[0].job if running else None
    return None


def _describe(run: Evidence, call: UnsettledRow, awaited: int | None) -> Advice:
    verdict = "has not settled" if run.record.outcome == "unfinished" else "never settles"
    message = (
        f"'{clipped(call.host)}' called {clipped(call.call)}(){at_place(call.place)} at"
        f" {readable(call.time)}, and the call {verdict}."
    )
    if call.job is None and awaited is not None:
        return (
            f"{message} It waits for the processor of {run.name(awaited)}, which is still running.",
            "Put a timeout around what the processor awaits.",
        )
    if call.job is None:
        unknown = cause_unknown(run, call.host, call.queue_key, call.time, float("inf"))
        return f"{message} {unknown}", "Race the call against a timer, and go on when that fires."
    remedy = "Give waitUntilFinished a ttl, and ask for the job's state when that passes."
    job, change = run.jobs[call.job], run.history.last_change(call.job)
    if awaited is not None:
        return f"{message} {run.name(call.job)} is still {job.state}.", remedy
    if job.last_finish is None:
        return (
            f"{message} {run.name(call.job)} was removed at {readable(change.time)}, and the call"
            " waits only for the events `completed` and `failed`.",
            remedy,
        )
    finish = run.history.transition(run.history.last_finish(call.job) or 0)
    return (
        f"{message} {run.name(call.job)} {finish.state} at {readable(finish.time)}, but that event"
        f" has not reached the call. {cause_unknown(run, call.host, None, call.time, finish.time)}",
        f"{remedy} The event reaches only a QueueEvents of the same queue that is reading by then,"
        " or that starts to read before the stream is trimmed.",
    )
