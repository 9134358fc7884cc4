"""Takes the record of a world as it stands."""

from flowsim.client.tracker import JobTrace
from flowsim.record import JobRow, Outcome, Record
from flowsim.simulation.world import World
from flowsim.times import readable

_ENDED = ("completed", "failed", "removed")


def take_record(world: World) -> Record:
    connection = world.connection
    tracker = connection.tracker
    stored = connection.engine.commands(
        ("HMGET", job.key, "atm", "failedReason", "returnvalue") for job in tracker.jobs
    )
    jobs = [_row(job, *fields) for job, fields in zip(tracker.jobs, stored, strict=True)]
    logs = tracker.transitions, tracker.events, world.calls, world.errors
    end_time = max((log[-1][0] for log in logs if log), default=0)

    outcome: Outcome
    stop_reason = None
    if world.guard.verdict:
        outcome, end_time = "unfinished", world.clock.now
        stop_reason = f"It would never end: {world.guard.verdict}. If it would, raise `patience`."
    elif world.clock.pending:
        outcome, end_time = "unfinished", world.clock.now
        stop_reason = f"It was stopped at {readable(end_time)}, with more to happen."
    elif any(job.state not in _ENDED for job in jobs):
        outcome = "stuck"
    elif any(job.parent is None and job.last_finish == "failed" for job in jobs):
        outcome = "failed"
    else:
        outcome = "completed"
    return Record(
        seed=world.seed,
        scripts=connection.scripts.origin,
        outcome=outcome,
        stop_reason=stop_reason,
        endless=world.guard.verdict is not None,
        end_time=end_time,
        jobs=jobs,
        transitions=list(tracker.transitions),
        events=list(tracker.events),
        calls=list(world.calls),
        errors=list(world.errors),
        faults=list(world.faults),
    )


def _row(job: JobTrace, attempts: str | None, reason: str | None, value: str | None) -> JobRow:
    attempts_made = int(attempts or 0)
    if job.state == "removed":  # Redis has forgotten it, so give what was last seen
        attempts_made = job.attempts_made
        reason, value = (job.payload, None) if job.finish == "failed" else (None, job.payload)
    parent = None if job.parent is None else job.parent.index
    place = job.id, job.name, job.queue.name, job.queue.prefix, parent
    return JobRow(*place, job.state or "unknown", attempts_made, reason, value, job.finish)
