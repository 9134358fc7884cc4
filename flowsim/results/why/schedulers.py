"""Job schedulers that have no next job or more than one, or that kept their old settings."""

from functools import partial

from flowsim.record.format import ENDED, IgnoredUpsertRow, SchedulerRow
from flowsim.results.history import READY
from flowsim.results.why.evidence import Evidence
from flowsim.results.why.findings import Advice, Findings
from flowsim.results.why.wording import listed, sentences
from flowsim.support.markup import clipped
from flowsim.support.times import readable

# A worker adds the next job just after it has fetched the last, and an upsert may take two steps.
_TIME_TO_ADD_NEXT = 1000


def find_scheduler_faults(findings: Findings) -> None:
    run = findings.run
    _early_starts(findings)
    ignored = {(row.queue_key, row.id): row for row in run.record.ignored_upserts}
    for scheduler in run.record.schedulers:
        # Its latest job may have been removed from Redis, so that one is also looked up by id.
        by_id = run.last_scheduled.get((scheduler.queue_key, f"repeat:{scheduler.id}"))
        jobs = sorted({*scheduler.jobs} if by_id is None else {*scheduler.jobs, by_id})
        upcoming = [job for job in jobs if _is_yet_to_start(run, job)]
        group = scheduler.queue_key, scheduler.id
        if group in ignored or scheduler.stale_job is not None:
            describe = partial(_describe_ignored, run, scheduler, ignored.get(group))
            findings.add("ignored-upsert", group, group, describe)
        if len(upcoming) > 1:
            for job in upcoming:
                describe = partial(_describe_doubled, run, scheduler, upcoming)
                findings.add("doubled-scheduler", group, job, describe)
        elif jobs and not upcoming and run.jobs[jobs[-1]].state in ENDED:
            # A job that has not ended may start again, and add the next, so it proves nothing yet.
            last = jobs[-1]
            is_settled = run.has_lasted(run.history.last_change(last).time, _TIME_TO_ADD_NEXT)
            if is_settled and not _may_have_ended(run, scheduler, last):
                describe = partial(_describe_dead, run, scheduler, last)
                findings.add("dead-scheduler", group, last, describe)


def _early_starts(findings: Findings) -> None:
    run = findings.run

    def describe(job: int, time: int, start_date: int) -> Advice:
        return (
            f"{run.name(job)} fell due at {readable(time)}, although it repeats with a startDate"
            f" of {readable(start_date)}.",
            "Upgrade BullMQ, or add the repeating job only once that date has come.",
        )

    for job in run.jobs_with_option("startDate"):
        repeat = run.options(job).get("repeat")
        if isinstance(repeat, dict) and isinstance(date := repeat.get("startDate"), int):
            for change in run.history.changes(job):
                # Only a fetch finds a job due. `promote` starts one early on purpose.
                is_due = change.before == "delayed" and change.script.startswith("moveTo")
                if is_due and change.time < date - run.record.start:
                    advice = partial(describe, job, change.time, date - run.record.start)
                    findings.add("ignored-option", "startDate", job, advice)


def _is_yet_to_start(run: Evidence, job: int) -> bool:
    """Whether the job has only waited since it was last added. A retry is not a next job."""
    for change in reversed(list(run.history.changes(job))):
        if change.state not in (*READY, "delayed"):
            return False
        if change.before is None:
            break
    return True


def _may_have_ended(run: Evidence, scheduler: SchedulerRow, last: int) -> bool:
    """Whether its `limit` or its `endDate` may be why it has no next job."""
    repeat = run.options(last).get("repeat")
    settings = (repeat if isinstance(repeat, dict) else {}) | scheduler.fields
    made = max(float(settings.get("ic") or 0), float(settings.get("count") or 0))
    if settings.get("limit") and made >= float(settings["limit"]):
        return True
    end_date, every = str(settings.get("endDate") or ""), settings.get("every")
    if end_date.isdigit() and every:
        latest = max(scheduler.next_at, run.history.last_change(last).time)
        return run.record.start + latest + float(every) > int(end_date)
    return bool(end_date)


def _title(scheduler: SchedulerRow) -> str:
    queue = clipped(scheduler.queue_key.removeprefix("bull:"))
    return f"The job scheduler '{clipped(scheduler.id)}' of queue '{queue}'"


def _describe_dead(run: Evidence, scheduler: SchedulerRow, last: int) -> Advice:
    change = run.history.last_change(last)
    added_at = max(row.time for row in run.history.changes(last) if row.before is None)
    drops = [drop for drop in run.record.drops if drop.existing == last and drop.time >= added_at]
    if drops and drops[-1].cause == "deduplicated":
        return (
            f"{_title(scheduler)} exists, but has no next job. Adding that at"
            f" {readable(drops[-1].time)} made none, since {run.name(last)} held its deduplication"
            " id.",
            "Take the deduplication option out of the scheduler's template, and upsert it again.",
        )
    if drops and drops[-1].cause == "duplicate":
        why = (
            f"Adding its next job at {readable(drops[-1].time)} made none, since"
            f" {run.name(last)} had the same id."
        )
    elif change.state == "removed" and run.jobs[last].last_finish is None:
        why = f"{run.name(last)} was removed at {readable(change.time)}, before it had finished."
    else:
        why = (
            f"Its last job, {run.name(last)}, became {change.state} at {readable(change.time)}."
            " The cause is unknown."
        )
    revive, stop = "Upsert the scheduler", "removeJobScheduler"
    if not run.version.has(stop):
        revive, stop = "Add the repeatable job", "removeRepeatable"
    return (
        sentences(
            f"{_title(scheduler)} exists, but has no next job. Each job adds the next when it"
            " starts, so the scheduler will make no more.",
            why,
        ),
        f"{revive} again once the time of its last job has passed. To stop a scheduler, call"
        f" {stop}, and leave its jobs alone.",
    )


def _describe_ignored(
    run: Evidence, scheduler: SchedulerRow, upsert: IgnoredUpsertRow | None
) -> Advice:
    if upsert is None:
        stale = run.name(scheduler.stale_job or 0)
        what = f"has a next job, {stale}, whose data differ from the last upsert's."
    else:
        names = listed([f"`{name}`" for name in upsert.settings])
        what = (
            f"was upserted at {readable(upsert.time)} with a new {names}. The call succeeded, but"
            " Redis kept the old."
        )
    return (
        f"{_title(scheduler)} {what}",
        "If you did not mean that, upgrade BullMQ. Or remove the scheduler, and upsert it again"
        " once a period has passed.",
    )


def _describe_doubled(run: Evidence, scheduler: SchedulerRow, upcoming: list[int]) -> Advice:
    names = [f"{run.name(job)} ({run.jobs[job].state})" for job in upcoming[:3]]
    return (
        f"{_title(scheduler)} should have one next job, and has {len(upcoming):,}, such as"
        f" {listed(names)}. The cause is unknown.",
        "Remove the jobs that should not run. If BullMQ's own calls made them, upgrade BullMQ.",
    )
