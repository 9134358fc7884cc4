"""Jobs that vanished from Redis without BullMQ removing them."""

from functools import partial
from itertools import pairwise

from flowsim.record.format import LossRow
from flowsim.results.history import Transition
from flowsim.results.why.evidence import Evidence
from flowsim.results.why.findings import Advice, Findings
from flowsim.support.markup import clipped
from flowsim.support.times import readable

_HOW = {
    "eviction": "Redis evicted its key",
    "expiry": "its key expired",
    "user_script": "a Lua script that is not BullMQ's deleted it",
    "restartRedis": "Redis restarted without it",
    "failover": "a replica that lacked it became the primary",
}
NEVER_EVICT = "Set Redis's maxmemory-policy to noeviction."
# What keeps Redis from losing writes that it has answered, by the fault that lost them.
SAFE_WRITES = {
    "restartRedis": "Set Redis's appendonly to yes and appendfsync to always, so that it answers"
    " only once a write is on disk. With everysec a crash can lose a second or two, and with"
    " snapshots alone all that came after the last one.",
    "failover": "No Redis setting rules this out, since replication is asynchronous."
    " min-replicas-to-write 1 with a low min-replicas-max-lag limits how much is lost, and WAIT"
    " after a write tells whether a replica has it.",
}


def find_lost_jobs(findings: Findings) -> None:
    run = findings.run
    awaited = {child for children in run.record.pending.values() for child in children}
    for loss in run.record.losses:
        job, is_still_lost = run.jobs[loss.job], run.losses.get(loss.job) is loss
        if is_still_lost and job.state == "removed" and loss.job in awaited:
            continue  # `causes.py` reports it, with the parent that waits for it
        finding = findings.add("lost-job", loss.command, loss.job, partial(_describe, run, loss))
        if loss.job in awaited and job.parent is not None and _start_without_data(run, loss):
            # The job ran with its hash gone, so it did not know of its parent to release it.
            findings.first_mistakes[job.parent] = finding
        if job.state != "removed" and is_still_lost:
            findings.first_mistakes[loss.job] = finding
        elif job.parent is None:
            findings.blame(finding, loss.job, loss.job)


def as_loss(removal: Transition) -> LossRow | None:
    """The removal as a loss, unless a BullMQ script made it. A name in capitals is a command."""
    if removal.script in _HOW or removal.script.isupper():
        return LossRow(removal.time, removal.job, removal.before or "", removal.script)
    return None


def how_it_was_lost(loss: LossRow) -> str:
    how = _HOW.get(loss.command, f"the command {clipped(loss.command.upper())} deleted it")
    return f"{how} at {readable(loss.time)}"


def prevention(loss: LossRow) -> str:
    if loss.command == "eviction":
        return NEVER_EVICT
    if loss.command in SAFE_WRITES:
        return SAFE_WRITES[loss.command]
    if loss.command == "expiry":
        return "Set no time to live on BullMQ's keys."
    return "Keep whatever did that away from BullMQ's keys, and remove jobs only through BullMQ."


def _start_without_data(run: Evidence, loss: LossRow) -> int | None:
    """When a worker fetched what was left of a job, which brings its hash back with no add."""
    for removal, back in pairwise(run.history.changes(loss.job)):
        if (removal.time, removal.state, back.state) == (loss.time, "removed", "active"):
            return back.time if back.before is None else None
    return None


def _describe(run: Evidence, loss: LossRow) -> Advice:
    job = run.jobs[loss.job]
    options, again = run.options(loss.job), "Add the job"
    if loss.command == "unknown":
        again = "Upsert its scheduler again" if "repeat" in options else "Add it again"
        return (
            f"{run.name(loss.job)} has been {loss.state} since {readable(loss.time)}, but its queue"
            " no longer lists it, so no worker will take it. The cause is unknown.",
            f"Remove the job. {again}, and try the same run on the newest BullMQ.",
        )
    message = f"{run.name(loss.job)} was lost while it was {loss.state}: {how_it_was_lost(loss)}."
    if job.state != "removed" and run.losses.get(loss.job) is loss:
        return (
            f"{message} Its hash is still there, but its queue no longer lists it.",
            f"{prevention(loss)} Remove the job and add it again.",
        )
    if (start := _start_without_data(run, loss)) is not None:
        message += (
            f" Its id was still queued, so at {readable(start)} a worker took it with no name, data"
            " or options."
        )
    if "repeat" in options:
        again = "Upsert its scheduler"
    elif "deduplication" in options:
        again = "Free its deduplication id, and add the job"
    return message, f"{prevention(loss)} {again} again if its work is still needed."
