"""Brings the record into line with a store that has lost its latest writes."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from operator import itemgetter

from flowsim.record.format import FINISHED, LOSING_WRITES, STATES, RollbackRow
from flowsim.record.recorder import Recorder
from flowsim.record.traces import JobTrace, QueueTrace
from flowsim.support.bullmq_constants import due_at


@dataclass
class _Undone:
    """What happened to a job in the span that is lost."""

    state: str  # the job's state before that span
    starts: int = 0
    has_completed: bool = False
    has_finished: bool = False
    was_added: bool = False


def position_after(recorder: Recorder, time: int) -> int:
    """The position of the first transition that came after this time."""
    return bisect_right(recorder.transitions, time, key=itemgetter(0))


def last_starts(
    recorder: Recorder, jobs: Iterable[JobTrace], position: int
) -> dict[JobTrace, tuple[int, str | None]]:
    """When each job was last fetched before this position, and by which worker."""
    wanted, found = {job.index: job for job in jobs}, {}
    while wanted and position:
        position -= 1
        time, index, _, state, worker, _, _, script = recorder.transitions[position]
        if state == "active" and index in wanted and script not in LOSING_WRITES:
            found[wanted.pop(index)] = time, worker
    return found


def queue_settings(recorder: Recorder) -> dict[QueueTrace, dict[str, str]]:
    """The fields of each queue's meta hash."""
    settings = {}
    for queue in recorder.queues.values():
        parts = recorder.engine.command("HGETALL", queue.base + "meta")
        settings[queue] = dict(zip(parts[::2], parts[1::2], strict=True))
    return settings


def roll_back(
    recorder: Recorder,
    now: int,
    cause: str,
    position: int,
    settings_before: dict[QueueTrace, dict[str, str]],
) -> list[RollbackRow]:
    """Puts each job back in the state that it had at this position, and returns a row for each."""
    undone = _undone_from(recorder, position)
    active = [job for job, lost in undone.items() if lost.state == "active"]
    starts, rows = last_starts(recorder, active, position), []
    for job, lost in undone.items():
        before = job.state or "removed"
        if before == "removed" == lost.state and not lost.starts:
            continue
        rows.append(
            RollbackRow(now, job.index, before, lost.state, lost.starts, lost.has_completed)
        )
        if lost.state != "removed":
            _read_again(recorder, job, lost, now)
        if job in starts:
            job.worker = starts[job][1]
        recorder.put_back(job, lost.state, now, cause)
    for queue, settings in queue_settings(recorder).items():
        for name in sorted(settings.keys() | settings_before[queue].keys()):
            if settings.get(name) != settings_before[queue].get(name):
                recorder.change_setting(queue, now, name, settings.get(name))
        if recorder.engine.command("PTTL", queue.base + "limiter") < 0:
            recorder.hold(queue, "rate limit", now, now)
        if queue.has_lost_keys:  # a job may have gone back to a list that had been evicted
            for state in STATES[: STATES.index("completed")]:
                recorder.losses.find_unlisted(now, "eviction", queue, state)
        queue.limits_changed(now)
    return rows


def _undone_from(recorder: Recorder, position: int) -> dict[JobTrace, _Undone]:
    undone: dict[JobTrace, _Undone] = {}
    for _, index, before, state, _, _, _, script in recorder.transitions[position:]:
        job = recorder.jobs[index]
        lost = undone.get(job) or undone.setdefault(job, _Undone(before or "removed"))
        lost.was_added |= before is None
        lost.starts += state == "active" and script not in LOSING_WRITES
        lost.has_completed |= state == "completed"
        lost.has_finished |= state in FINISHED
    return undone


def _read_again(recorder: Recorder, job: JobTrace, lost: _Undone, now: int) -> None:
    """Corrects what the trace has learned from the lost writes."""
    command = recorder.engine.command
    if lost.was_added:  # its id had been used again
        name, options = command("HMGET", job.key, "name", "opts")
        job.name, job.options = name or "", options or "{}"
    if lost.state in FINISHED:
        field = "returnvalue" if lost.state == "completed" else "failedReason"
        job.finish, job.payload = lost.state, command("HGET", job.key, field)
    elif lost.has_finished:
        job.finish = job.payload = None
        recorder.finished_jobs -= 1
    if lost.state == "delayed" and (score := command("ZSCORE", job.queue.base + "delayed", job.id)):
        due = due_at(score) - recorder.epoch
        recorder.delays.append((now, job.index, due))
