"""Judges whether a queue will ever start its jobs.

No key says whether a queue has a worker: `stalled-check` is missing for a whole interval whenever
a worker's timer fires just before the key expires. So a queue is accused only for what it does.
It must have work that a worker would take at once, and leave that untouched between two looks.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Literal

from flowsim.live.events import most_at_once, newest_first, runs
from flowsim.live.live_queues import LiveQueue, Look
from flowsim.support.times import UNITS, readable

Trouble = Literal[
    "paused", "no worker", "dead worker", "frozen worker", "idle worker", "no free slot"
]

BETWEEN_LOOKS = 1000
# An idle worker asks for a job every 5 seconds, even if nothing wakes it.
_LONGEST_SLEEP = 6000
_TOO_LONG_IDLE = UNITS["m"]
_LATELY = 2 * UNITS["m"]
LONG_RUN = UNITS["m"]
_HUNG_WITHOUT_HISTORY = UNITS["h"]
# With BullMQ's defaults, a dead worker's job is taken back within 90 seconds.
_LONGEST_RECOVERY = 2 * UNITS["m"]
_HUNG_FACTOR = 10
_RUNS_TO_TRUST = 20
_SET_BY_HAND = 2**52  # `rateLimit` sets the limiter's count to Number.MAX_SAFE_INTEGER


class Health:
    """Whether one queue is in trouble, and which of its jobs are hung.

    It is judged from the first look at the queue. `confirm` takes a second look, and withdraws
    whatever has changed.
    """

    def __init__(self, queue: LiveQueue, hung_after: int | None = None) -> None:
        self.queue, self.look, self._hung_after = queue, queue.seen, hung_after
        self.hung = self._hung_jobs()
        self._overdue_stalls = self.hung.intersection(self.look.lockless)
        self.trouble = self._trouble(self.look)
        if self.trouble in ("dead worker", "frozen worker", "paused"):
            self.hung -= self._overdue_stalls  # the queue's trouble explains them

    @property
    def has_worker(self) -> bool:
        return self._shows_a_worker(self.look)

    @property
    def worked_lately(self) -> bool:
        event = self.look.last_event
        if event is None or event.kind not in ("active", "completed", "failed", "drained"):
            return False
        return self.look.time - event.time < _LATELY

    @cached_property
    def has_stood_still(self) -> bool:
        """Whether the queue has had no event since the first look."""
        return self.queue.look().last_event == self.queue.seen.last_event

    @property
    def idle_for(self) -> int:
        """For how long there has been work that nobody took."""
        return self.look.time - self._untouched_since()

    @property
    def is_rate_limited(self) -> bool:
        """Whether a rate limit holds the queue's jobs back now.

        A worker's own `limiter` is not stored in Redis. It is taken to be spent if its window is
        open and jobs wait while slots are free.
        """
        look = self.look
        if not look.limiter_count:
            return False
        if (most := look.setting("max")) is not None:
            return look.limiter_count >= most
        if look.limiter_count >= _SET_BY_HAND:
            return True
        return bool(look.ready) and len(look.active) < max(self.most_active, 1)

    @property
    def has_a_known_limit(self) -> bool:
        """Whether the rate limit is a global one, or was set by `rateLimit`, which Redis shows."""
        return "max" in self.look.meta or self.look.limiter_count >= _SET_BY_HAND

    @property
    def limiter_window(self) -> int:
        """The length of the rate limiter's window, in milliseconds.

        If it is not stored, it is measured from the first start that the window has counted.
        """
        look = self.look
        starts = [e.time for e in self.queue.recent_events if e.kind == "active"]
        starts = [start for start in starts if start <= look.time]
        began = starts[-look.limiter_count] if len(starts) >= look.limiter_count else look.time
        return look.setting("duration") or look.time + look.limiter_ttl - began

    @property
    def most_active(self) -> int:
        spans = [(run.start, run.end.time) for run in runs(self.queue.recent_events)]
        running = [(job.started_at, self.look.time + 1) for job in self.look.active.values()]
        return max(most_at_once(spans), len(running))

    def second_look_at(self) -> int:
        """When a healthy worker would have taken a job, if the queue had one."""
        soon = self.look.time + BETWEEN_LOOKS
        if self.queue.shows_its_workers or self.trouble not in ("no worker", "dead worker"):
            return soon
        return max(soon, min(self._untouched_since(), self.look.time) + _LONGEST_SLEEP)

    def confirm(self) -> None:
        first, second = self.look, self.queue.look()
        self.hung = {job for job in self.hung if second.active.get(job) == first.active[job]}
        after = first.last_event.id if first.last_event else None
        since = newest_first(self.queue.server, self.queue.base, after)
        has_moved = self.trouble != "paused" and any(event.kind == "active" for event in since)
        if has_moved or self._trouble(second) != self.trouble:
            self.trouble = None
        self.look = second

    def _shows_a_worker(self, look: Look) -> bool:
        has_lock = any(job.is_locked for job in look.active.values())
        return bool(self.queue.connected) or look.has_stalled_check or has_lock

    def _trouble(self, look: Look) -> Trouble | None:
        if look.is_paused:
            return "paused" if look.unfinished else None
        is_neglected = look.ready and not look.limiter_count
        if not self._shows_a_worker(look):
            if not look.active:
                return "no worker" if is_neglected else None
            # An idle worker leaves no sign between its stalled checks, and will take the job back.
            is_sure = self.queue.shows_its_workers or is_neglected or self._overdue_stalls
            return "dead worker" if is_sure else None
        if self._is_frozen(look):
            return "frozen worker"
        if not is_neglected or look.active.keys() - self.hung:
            return None
        if look.active or look.setting("concurrency") == 0:
            return "no free slot"
        if look.time - self._untouched_since() < _TOO_LONG_IDLE:
            return None
        return "idle worker"

    def _is_frozen(self, look: Look) -> bool:
        """Whether a job has long been without a lock, while every connected worker is silent."""
        connections, lockless = self.queue.connections, look.lockless
        if connections is None or connections.awake or look.has_stalled_check:
            return False
        if not lockless or len(lockless) < len(look.active) or look.limiter_count:
            return False
        oldest = min(look.active[job_id].started_at or look.time for job_id in lockless)
        return look.time - oldest > (LONG_RUN if self._hung_after is None else self._hung_after)

    def _untouched_since(self) -> int:
        """Since when there has been work that nobody took, as far as the events show."""
        since = self.look.time
        for event in reversed(self.queue.recent_events):
            if event.kind in ("active", "completed", "failed", "resumed"):
                return event.time if since == self.look.time and self._had_work() else since
            if event.kind == "waiting" or event.due:
                since = min(since, event.due or event.time)
        return since

    def _had_work(self) -> bool:
        return self.look.ready > self.look.overdue or bool(self.look.active)

    def why_hung(self, job_id: str) -> str:
        """The rule by which an active job counts as hung, as a sentence."""
        if self._hung_after is not None:
            return f"It has reported no progress within --hung-after, {readable(self._hung_after)}."
        durations = self._durations[self.look.active[job_id].name]
        if not durations:
            return "It has reported no progress for an hour, and no other run shows what is usual."
        return (
            f"It has reported no progress for over {readable(_usual_limit(durations))}, and no"
            f" recent run of its name took more than {readable(max(durations))}."
        )

    @cached_property
    def _durations(self) -> defaultdict[str | None, list[int]]:
        """How long the recent runs took, by the job's name."""
        events, durations = self.queue.recent_events, defaultdict(list)
        names = {event.job: event.name for event in events if event.kind == "added"}
        for run in runs(events):
            durations[names.get(run.job)].append(run.end.time - run.start)
        return durations

    def _hung_jobs(self) -> set[str]:
        """The active jobs that have run far longer than others of their name, with no progress.

        One that has lost its lock counts only if no stalled check is seen that would take it back.
        """
        look, given = self.look, self._hung_after
        old = {
            job_id: job
            for job_id, job in look.active.items()
            if job.started_at
            and look.time - job.started_at > (LONG_RUN if given is None else given)
            and (job.is_locked or not look.has_stalled_check)
            and (job.is_locked or look.time - job.started_at > _LONGEST_RECOVERY)
        }
        if not old:
            return set()
        progress = {e.job: e.time for e in self.queue.recent_events if e.kind == "progress"}
        return {
            job_id
            for job_id, job in old.items()
            if look.time - max(job.started_at, progress.get(job_id, 0))
            > (_usual_limit(self._durations[job.name]) if given is None else given)
        }


def _usual_limit(durations: Sequence[int]) -> int:
    least = LONG_RUN if len(durations) >= _RUNS_TO_TRUST else _HUNG_WITHOUT_HISTORY
    return max(least, _HUNG_FACTOR * max(durations, default=0))


def confirm_all(healths: Iterable[Health]) -> None:
    """Look again at the queues that seem to be in trouble, once each has had time to move."""
    suspects = [health for health in healths if health.trouble or health.hung]
    for health in sorted(suspects, key=Health.second_look_at):
        time.sleep(max(health.second_look_at() - health.queue.server.now(), 0) / 1000)
        health.confirm()
