"""Turns the store's writes into state changes and events, for any client and any version.

Both the event stream and the state keys are needed: some moves emit no event, and a job that is
removed as it finishes never enters the completed or failed set.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Final, Literal

import orjson

from flowsim.record.format import (
    FINISHED,
    DropRow,
    EventRow,
    HoldRow,
    RemovalRow,
    ReuseRow,
    SettingRow,
    TransitionRow,
    UncalledRow,
)
from flowsim.record.imposed import ImposedFailures
from flowsim.record.losses import Losses
from flowsim.record.rows import Rows
from flowsim.record.selector import Selector
from flowsim.record.traces import STATE_OF_KEY, JobTrace, QueueTrace
from flowsim.store.base import Engine
from flowsim.store.raw import to_raw, to_text
from flowsim.support.option_names import POLICIES
from flowsim.support.passwords import without_passwords

_REMOVE_ONE_BY_ONE: Final = frozenset(["removeJob", "removeUnprocessedChildren"])
_MANY_JOBS: Final = 100
_SETTINGS: Final = ("concurrency", "max", "duration")  # fields of a queue's meta hash


def _value(parts: tuple[str, ...], name: str) -> str | None:
    """The value of a field, in a flat sequence of names and values."""
    for index in range(0, len(parts) - 1, 2):
        if parts[index] == name:
            return parts[index + 1]
    return None


def _has_reason_or_parent(parts: tuple[str, ...]) -> bool:
    for index in range(0, len(parts) - 1, 2):
        name = parts[index]
        if name == "failedReason" or name == "defa" or name == "parentKey":
            return True
    return False


@lru_cache(maxsize=256)
def _policy(stored: str) -> str | None:
    """The failure policy in a job's `parent` field, or in its options."""
    flags: dict[str, object] = orjson.loads(to_text(stored))
    return next((policy for policy, flag in POLICIES.items() if flags.get(flag)), None)


class Recorder:
    """Follows every queue and job of a run, and keeps the rows that the store's writes imply."""

    def __init__(self, engine: Engine, epoch: int) -> None:
        self.engine = engine
        self.epoch = epoch  # the Unix time, in milliseconds, at which the run began
        self.jobs: list[JobTrace] = []
        self.selector = Selector(self.jobs)
        self.queues: dict[str, QueueTrace] = {}  # by "PREFIX:NAME:"
        self.transitions: Rows[TransitionRow] = Rows(8)
        self.events: Rows[EventRow] = Rows(3)
        self.delays: list[tuple[int, int, int]] = []
        self.drops: list[DropRow] = []
        self.holds: list[HoldRow] = []
        self.removals: list[RemovalRow] = []
        self.reuses: list[ReuseRow] = []
        self.settings: list[SettingRow] = []
        self.uncalled: list[UncalledRow] = []
        self.detached: set[JobTrace] = set()  # by removeChildDependency
        self.imposed = ImposedFailures()
        self.losses = Losses(engine)
        self.added_jobs = 0
        self.finished_jobs = 0
        # A host sets these two before its commands run, since Redis cannot tell.
        self.fetcher: str | None = None  # the worker that gets any job that becomes active
        self.generation = 0  # of any job that is added; see timing/guard.py
        self.on_move: Callable[[JobTrace, str], object] | None = None
        self._log = engine.log
        self._transition_values = self.transitions.values
        self._event_values = self.events.values
        self._removed_jobs = 0
        self._has_failures = False  # within one script
        self._time: Any = 0  # untyped, so that compiled code shares one int among rows
        self._last_holds: dict[tuple[QueueTrace, str], int] = {}
        self._names: dict[str, str] = {}
        # These are by raw key.
        self._own_keys: dict[str, QueueTrace] = {}  # each queue's event stream and meta hash
        self._state_keys: dict[str, tuple[QueueTrace, str]] = {}
        self._new_hashes: dict[str, tuple[str, ...]] = {}  # within one script
        self._adopter: JobTrace | None = None  # the parent that the script gave an existing job
        self._last_parent: tuple[str, JobTrace | None] = ("", None)

    @property
    def live_jobs(self) -> int:
        return len(self.jobs) - self._removed_jobs

    def queue(self, prefix: str, name: str) -> QueueTrace:
        """The trace of a queue, made if it is new.

        Hosts should name their queues here. One that is first met in a key is split at its last
        colon, which is wrong if its name has one.
        """
        if (queue := self.queues.get(f"{prefix}:{name}:")) is None:
            queue = QueueTrace(prefix, name)
            base = to_raw(queue.base)
            self.queues[queue.base] = queue
            self._own_keys.update({base + "events": queue, base + "meta": queue})
            self._state_keys.update({base + k: (queue, s) for k, s in STATE_OF_KEY.items()})
        return queue

    def queue_of(self, key: str) -> QueueTrace | None:
        """The known queue that has this key."""
        end = len(key)
        while (end := key.rfind(":", 0, end)) >= 0:
            if (queue := self.queues.get(key[: end + 1])) is not None:
                return queue
        return None

    def job_at(self, key: str) -> JobTrace | None:
        """The job with this key. Prefixes and ids may hold colons, so each split is tried."""
        end = len(key)
        while (end := key.rfind(":", 0, end)) >= 0:
            queue = self.queues.get(key[: end + 1])
            if queue is not None and (job := queue.jobs.get(key[end + 1 :])) is not None:
                return job
        return None

    def hold(
        self, queue: QueueTrace, cause: Literal["rate limit", "paused"], now: int, end: int | None
    ) -> None:
        """Note that a queue gives out no jobs from now until `end`, which may be now."""
        last = self._last_holds.get((queue, cause))
        if last is not None and ((until := self.holds[last].end) is None or until > now):
            self.holds[last] = self.holds[last]._replace(end=end)
        elif end != now:
            self._last_holds[queue, cause] = len(self.holds)
            self.holds.append(HoldRow(queue.qualified_name, cause, now, end))

    def absorb(self, time: int, script: str) -> None:
        """Take in the writes of one of BullMQ's scripts, or of one of its client's commands.

        Events are read first, so that a job's finish precedes its effects on other jobs.
        """
        log = self._log
        self._adopter = None
        if self._time != time:
            self._time = time
        if log.fields:
            self._read_fields(time, log.fields)
        for key, name in log.deleted_fields:
            if key in self._own_keys:
                self.change_setting(self._own_keys[key], time, name, None)
            elif name == "parentKey" and (child := self.job_at(to_text(key))) is not None:
                self.detached.add(child)
        if log.entries:
            self._read_events(time, script, log.entries)
        if len(log.changes) > _MANY_JOBS and script in _REMOVE_ONE_BY_ONE:
            self._note_removal(time, [key for key, what in log.changes if type(what) is dict])
        for key, what in log.changes:
            if isinstance(what, str):
                self._read_insert(time, script, key, what)
            else:
                self._read_deletion(time, script, key, what)
        log.clear()
        self._new_hashes.clear()
        if self._has_failures:
            self._has_failures = False
            self.imposed.script_ended(script)

    def absorb_foreign(self, time: int, command: str, keys: Sequence[str] = ()) -> None:
        """Take in writes that none of BullMQ's scripts made, and note the jobs that they lose.

        `keys` are the raw keys that the command may have changed.
        """
        first = len(self.transitions)
        self.absorb(time, command)
        for _, index, before, state, *_ in self.transitions[first:]:
            if state == "removed" and before is not None and before not in FINISHED:
                self.losses.note_deleted(time, self.jobs[index], before, command)
        for key in keys:
            if (place := self._state_keys.get(key)) is not None and place[1]:
                self.losses.find_unlisted(time, command, place[0], place[1])
        if command in ("FLUSHALL", "FLUSHDB"):
            for queue in self.queues.values():
                self.hold(queue, "rate limit", time, time)

    def absorb_expiries(self, time: int) -> None:
        """Take in the hashes that expired as the clock moved, before a script gets the blame."""
        if self._log.changes:
            self.absorb_foreign(time, "expiry")

    def put_back(self, job: JobTrace, state: str, time: int, cause: str) -> None:
        """Move a job to a state that it was in earlier, since Redis has lost the later writes.

        This is no new start or add, and it sets off no trigger.
        """
        if (before := job.state or "removed") == state:
            return
        if state == "removed" and before not in FINISHED:
            self.losses.note_unsaved(time, job, before, cause)
        self._removed_jobs += (state == "removed") - (before == "removed")
        worker = job.worker if "active" in (before, state) else None
        self._transition_values.extend(
            (time, job.row_index, before, state, worker, job.starts, None, cause)
        )
        job.queue.counts[before] -= 1
        job.queue.counts[state] += 1
        job.state, job.reason = state, None
        if job.parent is not None and job.parent.children is not None:
            job.parent.children.note(job, state)

    def _shared(self, name: str) -> str:
        """One object for all equal names, to save memory."""
        return self._names.setdefault(name, name)

    def _queue_owning(self, raw_key: str) -> QueueTrace:
        if (queue := self._own_keys.get(raw_key)) is None:
            prefix, _, name = to_text(raw_key).rpartition(":")[0].rpartition(":")
            queue = self._own_keys[raw_key] = self.queue(prefix, name)
        return queue

    def _read_fields(self, time: int, writes: list[tuple[str, tuple[str, ...]]]) -> None:
        for key, parts in writes:
            if len(parts) > 6 and _value(parts, "opts") is not None:
                self._new_hashes[key] = parts
            elif key.endswith(":meta"):
                if parts[0] != "opts.maxLenEvents":
                    queue = self._queue_owning(key)
                    for name, value in zip(parts[::2], parts[1::2], strict=True):
                        self.change_setting(queue, time, name, value)
            elif _has_reason_or_parent(parts) and (job := self.job_at(to_text(key))):
                if (reason := _value(parts, "failedReason")) is not None:
                    job.reason = to_text(reason)
                if (deferred := _value(parts, "defa")) is not None:
                    self.imposed.deferred(job, to_text(deferred))
                    self._has_failures = True
                self._adopter = self._attach(job, parts)

    def change_setting(self, queue: QueueTrace, time: int, name: str, value: str | None) -> None:
        """Follow a field of a queue's meta hash. `value` is None if it was deleted."""
        if name == "paused":
            self.hold(queue, "paused", time, time if value is None else None)
            return
        queue.limits_changed(time)
        if name in _SETTINGS:
            number = int(value) if value is not None and value.isdecimal() else None
            self.settings.append(SettingRow(time, queue.qualified_name, name, number))

    def _read_events(
        self, time: int, script: str, entries: list[tuple[str, tuple[str, ...]]]
    ) -> None:
        added = self.added_jobs
        dropped: DropRow | None = None
        replacement: str | None = None  # a deduplicated job whose event precedes its `added`
        for key, parts in entries:
            if len(parts) < 4 or parts[0] != "event" or parts[2] != "jobId":
                continue
            if (queue := self._own_keys.get(key)) is None:
                if not key.endswith(":events"):
                    continue
                queue = self._queue_owning(key)
            event, job_id = self._shared(parts[1]), to_text(parts[3])
            job = queue.jobs.get(job_id)
            if event == "added":
                job = self._add(queue, job_id, self._new_hashes.get(key[:-6] + parts[3], parts))
                if job_id == replacement:
                    self._note_event(job, "deduplicated")
            if job is None:
                replacement = job_id if event == "deduplicated" else replacement
                continue
            self._note_event(job, event)
            if event == "waiting" or event == "active" or event == "added":
                continue  # these moves are read from the state keys
            if event == "completed" or event == "failed":
                self._finish(job, event, to_text(parts[5]) if len(parts) > 5 else "null")
                if event == "failed":
                    self.imposed.failed(job, len(self.transitions), job.state)
                    self._has_failures = True
                self._move(job, event, time, script)
            elif event == "stalled":
                job.reason = event
            elif event == "delayed":
                due = int(float(_value(parts, "delay") or 0))
                self.delays.append((time, job.index, due - self.epoch))
            elif event == "duplicated":
                parent = self._adopter
                dropped = DropRow(time, job.id, "duplicate", job.index, None)
                if parent is not None:
                    dropped = dropped._replace(parent=parent.index, parent_key=parent.key)
            elif event == "deduplicated" or event == "debounced":
                own_id = to_text(_value(parts, "deduplicatedJobId") or parts[3])
                dropped = DropRow(time, own_id, "deduplicated", job.index, None)
        if dropped is not None and self.added_jobs == added:
            self.drops.append(dropped)

    def _note_event(self, job: JobTrace, event: str) -> None:
        values = self._event_values
        values.append(self._time)
        values.append(job.row_index)
        values.append(event)

    def _read_insert(self, time: int, script: str, key: str, member: str) -> None:
        if (place := self._state_keys.get(key)) is None:
            return
        queue, state = place
        if not state:
            queue.changed(time)
            return
        job_id = to_text(member)
        if (job := queue.jobs.get(job_id)) is None:
            # It was written by hand, or it is one of the markers that BullMQ 4 keeps in `wait`.
            if not (stored := self.engine.command("HGETALL", queue.base + job_id)):
                return
            job = self._add(queue, job_id, tuple(map(to_raw, stored)))
        if job.state != state:
            self._move(job, state, time, script)
        else:
            self.losses.note_listed(job)

    def _read_deletion(self, time: int, script: str, key: str, fields: dict[str, str]) -> None:
        if key in self._own_keys:
            for name in fields:
                self.change_setting(self._own_keys[key], time, name, None)
            self._own_keys[key].limits_changed(time)
        elif (job := self.job_at(to_text(key))) is not None and job.state != "removed":
            job.attempts_made = int(fields.get("atm") or fields.get("attemptsMade") or 0)
            self._removed_jobs += 1
            self._move(job, "removed", time, script)

    def _add(self, queue: QueueTrace, job_id: str, fields: tuple[str, ...]) -> JobTrace:
        if (job := queue.jobs.get(job_id)) is None:
            job = queue.jobs[job_id] = JobTrace(len(self.jobs), queue, job_id)
            self.jobs.append(job)
        else:
            self.losses.note_added_again(job)
            parent = job.parent
            self.reuses.append(ReuseRow(job.index, job.name, parent.index if parent else None))
            if parent is None or _value(fields, "parentKey") != to_raw(parent.key):
                job.parent = job.policy = None
        job.name = self._shared(to_text(_value(fields, "name") or ""))
        job.options = _value(fields, "opts") or "{}"
        job.generation = self.generation
        job.lives += 1
        if job.lives > 1:
            self.selector.update(job.index)
        self.added_jobs += 1
        # Older versions keep some policies, such as `idof`, in the options alone.
        if self._attach(job, fields) and job.policy is None and 'of":true' in job.options:
            job.policy = _policy(job.options)
        return job

    def _attach(self, job: JobTrace, fields: tuple[str, ...]) -> JobTrace | None:
        if (parent_key := _value(fields, "parentKey")) is None:
            return None
        known_key, parent = self._last_parent
        if parent is None or parent_key != known_key:
            parent = self.job_at(to_text(parent_key))
            self._last_parent = parent_key, parent
        if parent is not None:
            stored = _value(fields, "parent") or "{}"
            has_flags = stored.count(",") > 1  # beside the parent's id and queue
            job.attach_to(parent, _policy(stored) if has_flags else None)
            if self.detached:
                self.detached.discard(job)
        return parent

    def _note_removal(self, time: int, keys: list[str]) -> None:
        """Estimate how many list entries a real Redis scans to remove these waiting children.

        They are removed in hash order, so on average each is half way along what is left.
        """
        jobs = [self.job_at(to_text(key)) for key in keys]
        gone = [job for job in jobs if job is not None and job.state == "waiting"]
        scanned = sum(
            count * (2 * queue.counts["waiting"] - count) // 4
            for queue, count in Counter(job.queue for job in gone).items()
        )
        if gone:
            parent = gone[-1].parent or gone[-1]
            self.removals.append(RemovalRow(time, parent.index, len(gone), scanned))

    def _finish(self, job: JobTrace, state: str, payload: str) -> None:
        if job.finish is None:
            self.finished_jobs += 1
        job.finish = state
        job.finish_rank = len(self._transition_values)
        job.payload = "null" if payload == "null" else payload  # shared, to save memory
        job.reason = payload if state == "failed" else None

    def _move(self, job: JobTrace, state: str, time: int, script: str) -> None:
        if (before := job.state) == "removed":
            before = None
            self._removed_jobs -= 1
        worker: str | None = None
        reason: str | None = None
        if state == "active":
            job.starts += 1
            worker = job.worker = self.fetcher
        elif before == "active":
            # An error often quotes a connection's URL, and results end up in notebooks and logs.
            worker, reason = job.worker, job.reason and without_passwords(job.reason)
            if job.last_processed != job.starts:
                self.uncalled.append(UncalledRow(job.index, job.starts))
        self.losses.note_listed(job)
        job.reason = None
        self._transition_values.extend(
            (self._time, job.row_index, before, state, worker, job.starts, reason, script)
        )
        queue = job.queue
        counts = queue.counts
        counts[job.state] = counts[job.state] - 1
        counts[state] = counts[state] + 1
        job.state = state
        if state != "active" and job.parent is not None and job.parent.children is not None:
            job.parent.children.note(job, state)
        if self.on_move is not None:
            self.on_move(job, state)
        queue.changed(time)
