"""Makes an application's idle time cheap, and finds out when it waits in vain.

The client polls, renews locks and checks for stalls on timers. Once all that has gone round
without moving a job, it would go on so until something else happens. So those timers are put to
rest, and come back at their next tick when a queue changes or a delayed job is nearly due.
"""

from functools import partial

import bullmq
from bullmq.lock_manager import LockManager
from bullmq.timer import Timer as RepeatingTimer

from flowsim.hosts.model.marker import LONGEST_BLOCK, next_delayed
from flowsim.hosts.python.workers import AppWorkers
from flowsim.hosts.world import World
from flowsim.timing.clock import Timer
from flowsim.timing.event_loop import Owner, Sleep

_HOUSEKEEPING = {
    function.__code__
    for function in (
        bullmq.Worker.waitForJob,
        bullmq.QueueEvents._autorun,
        bullmq.QueueEvents.run,
        LockManager._renewal_loop,
        RepeatingTimer._job,
    )
}
# How long the application may go on waking with nothing left to wait for.
_IDLE_WAKE_UPS = 20_000
_WAKE_UPS_PER_REQUEST = 4
_WAKE_UPS_IN_ONE_INSTANT = 200_000
_ROUNDS_WITHOUT_A_JOB = 20


class Main(Owner):
    """The application's own code, apart from its workers."""

    name = "app"

    def __init__(self, world: World, patience: float) -> None:
        self.workers = AppWorkers(world, self.note_change, self._notice_spinning)
        self.gave_up = False
        self._world = world
        self._patience = patience
        self._review: Timer | None = None
        self._changed_at = 0
        self._resting: list[Sleep] | None = None
        self._locks: dict[str, int] = {}  # the time that each had left
        self._wake_ups = self._requests = self._counting_since = self._rounds_without_a_job = 0
        self._instant, self._wake_ups_in_instant = 0, 0

    def note_request(self, is_change: bool) -> None:
        self._requests += 1
        if is_change:
            self.note_change()

    def note_change(self) -> None:
        self._changed_at = self._counting_since = self._world.clock.now
        self._wake_ups = self._requests = self._wake_ups_in_instant = 0
        if self._resting is not None:
            self._resume()
        if self._review is None and self.alive:
            self._review = self._world.clock.after(self._settling_time(), self._rest_if_settled)

    def _notice_spinning(self) -> None:
        world = self._world
        if world.clock.now != self._instant:
            self._instant, self._wake_ups_in_instant = world.clock.now, 0
        self._wake_ups_in_instant += 1
        if self._wake_ups_in_instant > self._patience * _WAKE_UPS_IN_ONE_INSTANT:
            world.guard.verdict = "the application keeps running without letting time pass"

    def woke(self) -> None:
        world = self._world
        self._notice_spinning()
        self._wake_ups += 1
        effort = self._wake_ups + _WAKE_UPS_PER_REQUEST * self._requests
        if effort > self._patience * _IDLE_WAKE_UPS / 2:
            world.clock.after(0, self._give_up_if_in_vain)
            self._wake_ups = self._requests = 0

    def end(self) -> None:
        self.alive = False
        for worker in self.workers.lives.values():
            worker.end_with_the_application()
        self._world.loop.drop_timers(self)
        if self._review is not None:
            self._review.cancel()

    def _settling_time(self) -> int:
        lives = self.workers.lives.values()
        return max((worker.settling_time for worker in lives), default=LONGEST_BLOCK)

    def _poll_time(self) -> int:
        return max((worker.poll_time for worker in self.workers.lives.values()), default=0)

    def _rest_if_settled(self, is_sure: bool = False) -> None:
        """What came due just now has yet to be found by a poll, so it takes a second look."""
        clock, due, poll = self._world.clock, self._next_due(), self._poll_time()
        settled_at = self._changed_at + self._settling_time()
        if due is not None and due <= clock.now + poll + LONGEST_BLOCK:
            settled_at = max(settled_at, due)
        if clock.now < settled_at:
            self._review = clock.at(settled_at, self._rest_if_settled)
            return
        # A renewal that is on its way would undo what follows.
        if not (is_sure and self._changed_at < clock.now - poll and self._world.loop.is_asleep):
            self._review = clock.after(poll + 1, partial(self._rest_if_settled, True))
            return
        self._review = None if due is None else clock.at(due - LONGEST_BLOCK, self.note_change)
        self._resting = self._world.loop.suspend(lambda sleep: sleep.code in _HOUSEKEEPING)
        self._world.loop.on_sleep = self._suspend_too
        engine, lives = self._world.connection.engine, self.workers.lives.values()
        keys = [key for worker in lives for key in worker.lock_keys()]
        self._locks = dict(zip(keys, engine.commands(("PTTL", key) for key in keys), strict=True))
        engine.commands(("PERSIST", key) for key in keys)
        self._counting_since = clock.now

    def _suspend_too(self, sleep: Sleep) -> None:
        """For a round of housekeeping that was under way."""
        if self._resting is not None and sleep.code in _HOUSEKEEPING:
            sleep.timer.cancel()
            self._resting.append(sleep)

    def _resume(self) -> None:
        self._world.loop.resume(self._resting or ())
        left = [(key, time) for key, time in self._locks.items() if time > 0]
        self._world.connection.engine.commands(("PEXPIRE", *pair) for pair in left)
        self._resting, self.gave_up = None, False
        if self._review is not None:
            self._review.cancel()
            self._review = None

    def _next_due(self) -> int | None:
        """When a delayed job or the end of a rate limit next lets a worker go on."""
        now, times = self._world.clock.now, []
        for queue in self._world.connection.queues.values():
            times += [next_delayed(queue) or 0, now + queue.command("PTTL", "limiter")]
        return min((time for time in times if time > now), default=None)

    def _give_up_if_in_vain(self) -> None:
        """Nothing is to come but the application's own polls, so they would never end."""
        world, since = self._world, self._counting_since
        if not world.loop.is_asleep:
            world.clock.after(0, self._give_up_if_in_vain)
            return
        self._counting_since = world.clock.now
        if self._resting is None or self._changed_at >= since:
            return

        def is_poll(sleep: Sleep) -> bool:
            return sleep.owner is self and sleep.set_at > since

        if not world.loop.has_only(is_poll):
            return
        if world.connection.recorder.jobs:
            self.gave_up = True
            self._resting += world.loop.suspend(is_poll)
        else:
            self._rounds_without_a_job += 1
            if self._rounds_without_a_job > _ROUNDS_WITHOUT_A_JOB:
                world.guard.verdict = "the application keeps waking, and adds no job"
