"""Takes the record of a world as it stands."""

from functools import lru_cache

from flowsim.client.codec import from_lua_json, lengthen, to_json
from flowsim.client.connection import Connection
from flowsim.client.javascript import well_formed_json
from flowsim.hosts.process import Process
from flowsim.hosts.world import World
from flowsim.record import ENDED, JobRow, Outcome, Record, WorkerRow
from flowsim.times import readable

_KEY_ENDINGS = ("", ":logs", ":dependencies", ":processed", ":failed", ":unsuccessful")
_WORKER_OPTIONS = (
    *("lockDuration", "lockRenewTime", "skipLockRenewal", "limiter", "maxStartedAttempts"),
    *("maxStalledCount", "stalledInterval", "skipStalledCheck", "removeOnComplete", "removeOnFail"),
)


@lru_cache(maxsize=256)
def _job_options(stored: str) -> str:
    options = lengthen(from_lua_json(stored))
    return to_json({name: options[name] for name in options if name not in ("jobId", "parent")})


def take_record(world: World) -> Record:
    connection = world.connection
    recorder = connection.recorder
    jobs = _job_rows(connection)
    logs = recorder.transitions, recorder.events, world.calls, world.errors
    end_time = max((log[-1][0] for log in logs if log), default=0)

    outcome: Outcome
    stop_reason = None
    if world.guard.verdict:
        outcome, end_time = "unfinished", world.clock.now
        stop_reason = f"It would never end: {world.guard.verdict}. If it would, raise `patience`."
    elif world.clock.pending:
        outcome, end_time = "unfinished", world.clock.now
        stop_reason = f"It was stopped at {readable(end_time)}, with more to happen."
    elif any(job.state not in ENDED for job in jobs):
        outcome = "stuck"
    elif any(job.parent is None and job.last_finish == "failed" for job in jobs):
        outcome = "failed"
    else:
        outcome = "completed"
    if world.app is not None and outcome != "unfinished":
        stop_reason = world.app.waiting_in_vain
    return Record(
        seed=world.seed,
        scripts=connection.scripts.origin,
        outcome=outcome,
        stop_reason=stop_reason,
        endless=world.guard.verdict is not None,
        end_time=end_time,
        jobs=jobs,
        transitions=list(recorder.transitions),
        events=list(recorder.events),
        calls=list(world.calls),
        errors=list(world.errors),
        faults=list(world.faults),
        workers=list(map(_worker_row, [*world.replaced_workers, *world.workers.values()])),
        drops=list(recorder.drops),
        holds=list(recorder.holds),
        blocks=list(recorder.blocks),
        delays=list(recorder.delays),
        removals=list(recorder.removals),
        pending=_pending(connection),
        socket_timeouts={} if world.app is None else dict(world.app.socket_timeouts),
        orphans_keys=_orphans_keys(connection),
        slots=list(recorder.slots),
        refusals=list(recorder.refusals),
        signals=list(recorder.signals),
        queue_defaults=dict(recorder.queue_defaults),
    )


def _worker_row(worker: Process) -> WorkerRow:
    facts = worker.name, worker.link.qualified_name, worker.concurrency
    options = {name: worker.opts[name] for name in _WORKER_OPTIONS if name in worker.opts}
    row = WorkerRow(*facts, worker.started_at, worker.stopped_at, "running", to_json(options))
    if worker.closing:
        return row._replace(status="crashed" if worker.has_crashed else "closed")
    if worker.paused or not worker.started:
        return row._replace(status="paused" if worker.paused else "not started")
    return row


def _pending(connection: Connection) -> dict[int, list[int]]:
    recorder = connection.recorder
    parents = [job for job in recorder.jobs if job.state == "waiting-children"]
    sets = connection.engine.commands(("SMEMBERS", f"{job.key}:dependencies") for job in parents)
    return {
        job.index: sorted(child.index for child in map(recorder.job_at, keys) if child)
        for job, keys in zip(parents, sets, strict=True)
    }


def _orphans_keys(connection: Connection) -> dict[int, int]:
    below = [job for job in connection.recorder.jobs if job.state == "removed" and not job.parent]
    for job in below:  # grows as it goes
        if job.children is not None:
            below += dict.fromkeys(child for child in job.children.jobs if child.parent is job)
    left = [job for job in below if job.state != "removed"]
    checks = (("EXISTS", job.key + ending) for job in left for ending in _KEY_ENDINGS)
    found = iter(connection.engine.commands(checks))
    return {job.index: sum(next(found) for _ in _KEY_ENDINGS) for job in left}


def _job_rows(connection: Connection) -> list[JobRow]:
    traces = connection.recorder.jobs
    # The events say all that there is to say of a leaf that completed at its first start.
    unknown = [
        job
        for job in traces
        if job.state != "removed" and (job.state != "completed" or job.starts > 1 or job.children)
    ]
    asked = (("HMGET", job.key, "atm", "failedReason", "returnvalue", "defa") for job in unknown)
    stored = dict(zip(unknown, connection.engine.commands(asked), strict=True))
    rows = []
    for job in traces:
        if job in stored:
            attempts, reason, value, deferred = stored[job]
        else:
            attempts, deferred = job.attempts_made, None
            reason, value = (job.payload, None) if job.finish == "failed" else (None, job.payload)
        value = value and well_formed_json(value)
        queue, parent = job.queue, job.parent and job.parent.index
        row = (
            *(job.id, job.name, queue.name, queue.prefix, parent, job.state or "unknown"),
            *(int(attempts or 0), reason, value, job.finish, job.policy, deferred),
            _job_options(job.options),
        )
        rows.append(JobRow._make(row))
    return rows
