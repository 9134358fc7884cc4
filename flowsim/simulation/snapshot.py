"""Builds the Record, and the Result, from a simulation's present state."""

from dataclasses import replace
from functools import lru_cache
from operator import attrgetter
from typing import Any

from flowsim.client.codec import Json, from_json, from_lua_json, lengthen, pairs, to_json
from flowsim.client.connection import Connection
from flowsim.client.javascript import well_formed_json
from flowsim.hosts.world import World
from flowsim.record.format import ENDED, JobRow, LossRow, Outcome, Record, SchedulerRow, UncalledRow
from flowsim.record.recorder import Recorder
from flowsim.results.history import History
from flowsim.results.result import Result
from flowsim.store.raw import to_text
from flowsim.support.passwords import without_passwords
from flowsim.support.times import readable

_KEY_ENDINGS = ("", ":logs", ":dependencies", ":processed", ":failed", ":unsuccessful")
# `attemptsMade` is the name of `atm` in older versions of BullMQ.
_STORED_FIELDS = ("atm", "attemptsMade", "failedReason", "returnvalue", "defa")
_SCHEDULER_FIELDS = ("every", "pattern", "limit", "ic", "startDate", "endDate", "offset", "tz")


@lru_cache(maxsize=256)
def _job_options(stored: str) -> str:
    """The JSON of a job's stored options as a user gives them, without `jobId` and `parent`."""
    options: Json = from_json(to_text(stored))
    options.pop("jobId", None)
    options.pop("parent", None)
    return _as_given(to_json(options))


@lru_cache(maxsize=256)
def _as_given(options: str) -> str:
    return to_json(lengthen(from_lua_json(options)))


def result_of(world: World, scenario: Json | None = None, replay: str = "") -> Result:
    record = _record(world)
    if record.outcome in ("completed", "lost") and _failed_before_reuse(record):
        record = replace(record, outcome="failed")
    result = Result(record, scenario, replay)
    if world.notes.returned is not None:
        result.returned = world.notes.returned
    return result


def _failed_before_reuse(record: Record) -> bool:
    """Whether a flow failed whose root's id was then used again, which its JobRow cannot show."""
    return bool(record.reuses) and any(flow.state == "failed" for flow in History(record).flows)


def _masked(error: str | None) -> str | None:
    return error and without_passwords(error)


def _record(world: World) -> Record:
    connection = world.connection
    recorder, notes = world.recorder, world.notes
    wires = world.wires_in_use
    hosts = world.all_lives
    workers = [row for host in hosts for row in host.rows()]
    is_endless = world.guard.verdict is not None and world.guard.polled_in_vain is None
    jobs = _job_rows(connection)
    logs = recorder.transitions, recorder.events, notes.calls, notes.errors
    end_time = max((log[-1][0] for log in logs if log), default=0)

    outcome: Outcome
    stop_reason = None
    if is_endless:
        outcome, end_time = "unfinished", world.clock.now
        stop_reason = (
            f"It seemed endless: {world.guard.verdict}. If it would end, raise `patience`."
        )
    elif world.has_more_to_do and world.guard.polled_in_vain is None:
        outcome, end_time = "unfinished", world.clock.now
        stop_reason = f"It was stopped at {readable(end_time)}, with more to happen."
    elif any(job.state not in ENDED for job in jobs):
        outcome = "stuck"
        if dormant := world.clock.pacing.dormant():
            outcome = "unfinished"
            stop_reason = (
                f"Nothing more happened, but {' and '.join(dormant)} may still act, so it is"
                " unknown whether the jobs that are left would finish."
            )
    elif any(job.parent is None and job.last_finish == "failed" for job in jobs):
        outcome = "failed"
    elif recorder.losses.rows():
        outcome = "lost"
    else:
        outcome = "completed"
    if outcome != "unfinished":
        stop_reason = " ".join(filter(None, (host.unfinished_business() for host in hosts))) or None
    return Record(
        seed=world.seed,
        scripts=(wires and wires.scripts_origin) or world.connection.scripts.origin,
        outcome=outcome,
        stop_reason=stop_reason,
        endless=is_endless,
        end_time=end_time,
        jobs=jobs,
        transitions=recorder.transitions.so_far(),
        events=recorder.events.so_far(),
        calls=[row._replace(error=_masked(row.error)) for row in notes.calls],
        errors=[
            row._replace(error=without_passwords(row.error), traceback=_masked(row.traceback))
            for row in notes.errors
        ],
        faults=list(notes.faults),
        workers=workers,
        drops=list(recorder.drops),
        holds=list(recorder.holds),
        blocks=list(notes.blocks),
        delays=list(recorder.delays),
        removals=list(recorder.removals),
        pending=_pending(connection),
        socket_timeouts=dict(notes.socket_timeouts),
        outside=list(notes.outside),
        reuses=list(recorder.reuses),
        orphans_keys=_orphans_keys(connection),
        slots=list(notes.slots),
        refusals=list(notes.refusals),
        signals=list(notes.signals),
        queue_defaults=dict(notes.queue_defaults),
        start=world.clock.epoch,
        slowed_by=list(world.clock.pacing.slowed_by),
        raced=list(notes.raced),
        losses=recorder.losses.rows() + _unexplained_losses(recorder),
        imposed_failures=list(recorder.imposed.rows),
        uncalled=_uncalled(world, is_over=outcome != "unfinished"),
        outlasted=list(notes.outlasted),
        settings=list(recorder.settings),
        schedulers=_schedulers(connection),
        unsettled=[
            *world.attempts.unsettled(),
            *(row for host in hosts if host.alive for row in host.unsettled_calls()),
        ],
        resource_waits=world.attempts.resource_waits.rows(),
        worker_events=[
            row._replace(error=_masked(row.error))
            for row in sorted(notes.worker_events, key=attrgetter("time"))
        ],
        fetches=[] if wires is None else wires.fetches(),
        connections=[] if wires is None else list(wires.connections),
        busy=list(notes.busy_spans),
        lost_writes=list(notes.lost_writes),
        rollbacks=list(notes.rollbacks),
        memory_limits=list(notes.memory_limits),
        evictions=list(notes.evictions),
        denials=list(notes.denials),
        ignored_upserts=list(notes.ignored_upserts.values()),
        left_timers=list(notes.left_timers),
    )


def _unexplained_losses(recorder: Recorder) -> list[LossRow]:
    """The unfinished jobs that are in none of their queue's lists, for no recorded reason."""
    missing = recorder.losses.unnoticed(recorder.queues.values())
    last = {row[1]: row[0] for row in recorder.transitions if row[1] in missing} if missing else {}
    return [LossRow(last[job], job, state, "unknown") for job, state in missing.items()]


def _uncalled(world: World, is_over: bool) -> list[UncalledRow]:
    """The starts with no call of a processor. An active job counts only if the run is over."""
    rows = list(world.recorder.uncalled)
    for queue in world.recorder.queues.values():
        if is_over and queue.counts["active"]:
            rows += [
                UncalledRow(job.index, job.starts)
                for job in queue.jobs.values()
                if job.state == "active" and job.last_processed != job.starts
            ]
    return rows


def _schedulers(connection: Connection) -> list[SchedulerRow]:
    command = connection.engine.command
    rows: list[SchedulerRow] = []
    for queue in connection.recorder.queues.values():
        if command("TYPE", queue.base + "repeat") != "zset":
            continue
        made: dict[str | None, list[int]] = {}
        for job in queue.jobs.values():
            if job.state != "removed":
                made.setdefault(command("HGET", job.key, "rjk"), []).append(job.index)
        scores = pairs(command("ZRANGE", queue.base + "repeat", 0, -1, "WITHSCORES"))
        for name, score in scores.items():
            stored = pairs(command("HGETALL", f"{queue.base}repeat:{name}"))
            fields = {key: stored[key] for key in _SCHEDULER_FIELDS if key in stored}
            due = int(float(score)) - connection.epoch
            row = SchedulerRow(queue.qualified_name, name, due, fields, made.get(name, []))
            coming = queue.jobs.get(f"repeat:{name}:{due + connection.epoch}")
            if coming is not None and not coming.starts and "data" in stored:
                data = command("HGET", coming.key, "data")
                if data is not None and from_json(data) != from_json(stored["data"]):
                    row = row._replace(stale_job=coming.index)
            rows.append(row)
    return rows


def _pending(connection: Connection) -> dict[int, list[int]]:
    recorder = connection.recorder
    parents = [job for job in recorder.jobs if job.state == "waiting-children"]
    sets = connection.engine.commands(("SMEMBERS", f"{job.key}:dependencies") for job in parents)
    return {
        job.index: sorted(child.index for child in map(recorder.job_at, keys) if child)
        for job, keys in zip(parents, sets, strict=True)
    }


def _orphans_keys(connection: Connection) -> dict[int, int]:
    """Count the keys that are left of each job below a root that has been removed."""
    below = [job for job in connection.recorder.jobs if job.state == "removed" and not job.parent]
    for job in below:  # the loop appends each job's children
        if job.children is not None:
            own = dict.fromkeys(child for child in job.children.jobs if child.parent is job)
            below += (child for child in own if child not in connection.recorder.detached)
    left = [job for job in below if job.state != "removed"]
    checks = (("EXISTS", job.key + ending) for job in left for ending in _KEY_ENDINGS)
    found = iter(connection.engine.commands(checks))
    return {job.index: sum(next(found) for _ in _KEY_ENDINGS) for job in left}


def _job_rows(connection: Connection) -> list[JobRow]:
    traces = connection.recorder.jobs
    # A leaf that completed at its first start is known from its events, so its hash is not read.
    unknown = [
        job
        for job in traces
        if job.state != "removed" and (job.state != "completed" or job.starts > 1 or job.children)
    ]
    asked = (("HMGET", job.key, *_STORED_FIELDS) for job in unknown)
    stored = dict(zip(unknown, connection.engine.commands(asked), strict=True))
    rows: list[JobRow] = []
    new_tuple: Any = tuple.__new__  # JobRow's own constructor is interpreted, and slow
    for job in traces:
        if job in stored:
            attempts, older_attempts, reason, value, deferred = stored[job]
            attempts = attempts or older_attempts
        else:
            attempts, deferred = job.attempts_made if job.state == "removed" else 1, None
            reason, value = (job.payload, None) if job.finish == "failed" else (None, job.payload)
        reason = _masked(reason)
        value = value and well_formed_json(value)
        row = (
            job.id,
            job.name,
            job.queue.name,
            job.queue.prefix,
            None if job.parent is None else job.parent.row_index,
            job.state or "unknown",
            int(attempts or 0),
            reason,
            value,
            job.finish,
            job.policy,
            deferred,
            _job_options(job.options),
        )
        rows.append(new_tuple(JobRow, row))
    return rows
