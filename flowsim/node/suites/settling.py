"""Tells when a run has settled although schedulers or heartbeats keep its clock going.

A run with neither needs none of this: it has settled when no timer is left.
"""

from collections.abc import Callable

from flowsim.hosts.world import World
from flowsim.node.timers import Timers
from flowsim.record.traces import JobTrace
from flowsim.support.bullmq_constants import due_at
from flowsim.timing.clock import Timer

_SHORTEST_QUIET = 1000
# An interval or a scheduler may yet add jobs, as an outbox relay does. So it gets this many more
# rounds, if they are short.
_ROUNDS = 2
_LONGEST_ROUND = 60_000
# A job that has a worker, and has not moved in this long though it could, is not waited for.
_GIVE_UP_AFTER = 3_600_000
# A loop around setTimeout is a heartbeat once so many timeouts have fired with no job moving.
_TIMEOUTS_OF_A_HEARTBEAT = 100
_MOST_FRESH_STARTS = 50
_OPEN = ("waiting", "prioritized", "delayed", "active")
_NEVER_SETTLES = "a timer keeps adding jobs, so this never settles. Use sim.advance instead."


class Settling:
    """Looks at the run now and then. It calls `on_end` with None, or with why it cannot settle."""

    def __init__(
        self, world: World, timers: Callable[[], list[Timers]], on_end: Callable[[str | None], None]
    ) -> None:
        self._world = world
        self._timers = timers
        self._on_end = on_end
        self._began_at = self._moved_at = world.clock.now
        self._transitions_seen = len(world.recorder.transitions)
        self._active_scheduled: set[int] = set()
        self._added_by_scheduled: set[int] = set()
        self._fresh_starts = 0  # how often jobs moved again after all had come to rest
        self._was_at_rest = False
        self._has_loops = False
        self._seen_since: dict[int, int] = {}  # by the length of a timeout
        self._fired_at_look = 0
        self._begin_review()
        self._look_later()

    def end(self, problem: str | None = None) -> None:
        self._next_look.cancel()
        self._on_end(problem)

    def _look_later(self) -> None:
        clock = self._world.clock
        delay = max(_SHORTEST_QUIET, (clock.now - self._began_at) // 10)
        self._next_look: Timer = clock.after(delay, self._look)
        self._next_look.unref()

    def _look(self) -> None:
        world = self._world
        has_moved = self._note_moves()
        if has_moved or world.network.is_down:
            self._moved_at, self._has_loops = world.clock.now, False
            self._begin_review()
        jobs = [job for job in world.recorder.jobs if job.state in _OPEN]
        awaited = self._awaited(jobs)
        rounds = self._rounds(jobs)
        repeats = bool(rounds) or self._has_loops
        self._fresh_starts += has_moved and self._was_at_rest and repeats
        self._was_at_rest = not awaited
        quiet = _ROUNDS * max((each for each in rounds if each <= _LONGEST_ROUND), default=0)
        if self._fresh_starts > _MOST_FRESH_STARTS:
            self.end(_NEVER_SETTLES)
        elif (
            self._has_only_heartbeats(awaited)
            and (repeats or self._has_loops)
            and not awaited
            and world.clock.now >= self._moved_at + max(quiet, _SHORTEST_QUIET)
            and not any(source.in_progress() for source in world.clock.pacing.sources)
        ):
            self.end()
        else:
            self._look_later()

    def _note_moves(self) -> bool:
        """Whether a job has moved since the last look, other than through a scheduler."""
        recorder, has_moved = self._world.recorder, False
        for _, index, before, state, *_ in recorder.transitions[self._transitions_seen :]:
            if _is_scheduled(recorder.jobs[index]):
                self._active_scheduled.discard(index)
                if state == "active":
                    self._active_scheduled.add(index)
            elif before is None and self._active_scheduled:
                self._added_by_scheduled.add(index)
            elif index not in self._added_by_scheduled:
                has_moved = True
        self._transitions_seen = len(recorder.transitions)
        return has_moved

    def _awaited(self, jobs: list[JobTrace]) -> list[JobTrace]:
        """Those of these open jobs that may still move."""
        world = self._world
        rows = (row for host in world.hosts.values() for row in host.rows())
        served = {row.queue_key for row in rows if row.stopped_at is None}
        return [
            job
            for job in jobs
            if not _is_scheduled(job)
            and job.queue.qualified_name in served
            and world.clock.now < max(self._moved_at, self._held_until(job)) + _GIVE_UP_AFTER
        ]

    def _held_until(self, job: JobTrace) -> int:
        clock, command = self._world.clock, self._world.connection.engine.command
        if job.state == "delayed":
            score = command("ZSCORE", job.queue.base + "delayed", job.id) or 0
            return due_at(score) - clock.epoch
        left = command("PTTL", job.queue.base + "limiter")
        return clock.now + left if left > 0 else 0

    def _rounds(self, jobs: list[JobTrace]) -> list[int]:
        """The period of each interval and of each scheduler."""
        command = self._world.connection.engine.command
        delays = [command("HGET", job.key, "delay") for job in jobs if _is_scheduled(job)]
        periods = [period for timers in self._timers() for period in timers.periods.values()]
        return [*periods, *(int(float(delay or 0)) for delay in delays)]

    def _has_only_heartbeats(self, awaited: list[JobTrace]) -> bool:
        """Whether the only timeouts left are loops that keep setting themselves again.

        A review lasts for many firings. A timeout that is still set after one is no such loop.
        """
        if awaited:
            self._begin_review()
        elif self._timeouts_fired() >= self._fired_at_review + _TIMEOUTS_OF_A_HEARTBEAT:
            self._has_loops = not any(timer.is_set for timer in self._set_at_review)
            self._begin_review()
        return self._has_loops or self._are_all_put_off()

    def _are_all_put_off(self) -> bool:
        """Whether each timeout keeps being set afresh before it can fire.

        A pool's idle timeout does so beside an interval that polls the database. A timeout of one
        length has then been seen at every look for longer than that length, though none has fired.
        """
        now, fired = self._world.clock.now, self._timeouts_fired()
        before = self._seen_since if fired == self._fired_at_look else {}
        self._seen_since = {length: before.get(length, now) for length in self._timeouts().values()}
        self._fired_at_look = fired
        return all(now > since + length for length, since in self._seen_since.items())

    def _begin_review(self) -> None:
        self._set_at_review: list[Timer] = list(self._timeouts())
        self._fired_at_review: int = self._timeouts_fired()
        self._seen_since = {}

    def _timeouts(self) -> dict[Timer, int]:
        """The timeouts that are set, with their lengths."""
        return dict(item for timers in self._timers() for item in timers.lengths.items())

    def _timeouts_fired(self) -> int:
        return sum(timers.timeouts_fired for timers in self._timers())


def _is_scheduled(job: JobTrace) -> bool:
    return job.id.startswith("repeat:")
