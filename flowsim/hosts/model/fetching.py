"""Node's main loop: when a simulated worker fetches, blocks, or sleeps out a rate limit."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Final

from flowsim.client.codec import Json
from flowsim.client.job import Job
from flowsim.client.processing import (
    Fetched,
    Processing,
)
from flowsim.hosts.idling import next_delayed
from flowsim.hosts.model.attempt import Attempt
from flowsim.hosts.model.connected import ConnectedHost
from flowsim.hosts.model.crew import Crew
from flowsim.hosts.model.marker import LONGEST_BLOCK, IdleWait, Marker
from flowsim.hosts.world import World
from flowsim.store.catalog import DEMOTED
from flowsim.support.errors import BullMQError, DeniedError
from flowsim.timing.clock import Timer
from flowsim.timing.outages import Network

_NEVER: Final = 2**63  # Node's `blockUntil` after a pause has broken off its blocking read


class FetchingHost(ConnectedHost):
    """The part of a simulated worker that gets jobs. Its fields follow those of Node's Worker.

    Each round trip to Redis is an event of its own, so workers take turns within an instant.
    """

    def __init__(
        self, world: World, name: str, opts: Json, calls: Processing[Job], marker: Marker
    ) -> None:
        super().__init__(world, name)
        self.opts = opts
        self.slots: int = opts["concurrency"]
        self.attempts: dict[Attempt, None] = {}
        self._calls = calls
        self._marker = marker
        self._tokens: Iterator[int] = world.service(Crew).token_numbers
        self._fetched: deque[Attempt] = deque()  # active in Redis, but not started yet
        self._fetching = False
        self._fetch_sent_at = 0
        self._fetch_adds_next = False  # the fetch has a scheduler's job, and is adding the next
        # Whether Node's loop is awaiting the fetch in flight, and so can start no job meanwhile.
        # It does not await a blocking read if it has a job, or if the last fetch found none.
        self._loop_waits = False
        self._blocked: IdleWait | None = None
        self._limited: IdleWait | None = None
        self._drained = False  # the last fetch found no job
        self._block_until = 0  # when the next delayed job is due, or 0
        self._limit_until = 0
        self._paused_at = 0
        self._can_block_at = 0  # when its blocking connection is open again
        # Node answers a denied fetch with another at once. Here it waits until one could work.
        self._is_denied = False
        self._next_try: Timer | None = None

    @abstractmethod
    def _new_attempt(self, job: Job) -> Attempt:
        """Take charge of a job that has been fetched."""

    @abstractmethod
    def _start(self, attempt: Attempt) -> None:
        """Run the job's processor."""

    @abstractmethod
    def _drop(self, attempt: Attempt, message: str) -> None:
        """Emit an error, and give up a job that has not started. It is left to stall."""

    @abstractmethod
    def _note_error_event(self, message: str) -> None:
        """Record that the worker has emitted an error."""

    def lose_primary(self, until: int) -> None:
        """Redis ends a blocking read and closes its connection, which then finds the new primary.

        One that was not blocked stays on the replica, where it cannot block.
        """
        reopened = Network(self.clock, 0)
        reopened.cut(0)
        if (wait := self._blocked) is None:
            if self.started:
                self._can_block_at = reopened.reconnects_at + until - self.clock.now
            return
        self._note_error_event(DEMOTED)
        self._marker.leave(wait)
        self._blocked, self._block_until = None, _NEVER
        self._can_block_at = reopened.reconnects_at
        self._fill_slots()

    def _stop_fetching(self, stay_blocked: bool) -> None:
        if not self.paused:
            self.paused, self._paused_at = True, self.clock.now
        if (wait := self._blocked) is None:
            return
        if self.network.is_down and not self.closing and wait.has_given_up(self.clock.now):
            return  # Node will fetch when it has reconnected, although it is paused by then
        if stay_blocked:
            # Node leaves its blocking read open, and takes one more job if that read ends.
            timeout = wait.next_poll_when_blocked(self.clock.now)
            self.clock.at(timeout, lambda: self._time_out(wait))
        else:
            self._marker.leave(wait)
            self._blocked = None
            self._block_until = _NEVER
            if self.network.is_down:  # Node reopens its blocking connection, and retries afresh
                reopened = Network(self.clock, 0)
                reopened.cut(self.network.down_until - self.clock.now)
                self._can_block_at = reopened.reconnects_at

    def _stop_sleeping_out_limit(self) -> None:
        if self._limited is not None:
            self._marker.leave(self._limited)
            self._limited = None

    def _reconnecting(self) -> None:
        if self._blocked is not None:
            self._marker.interrupt(self._blocked, self.network.reconnects_at)

    def _fill_slots(self) -> None:
        """Node's main loop: fetch until the slots are full or nothing comes, then start."""
        limited = self._limit_until > self.clock.now
        idle = self._fetching or self._blocked or self._limited or self._is_denied
        if len(self.attempts) < self.slots and not (idle or limited or self.paused):
            self._fetching, self._fetch_sent_at = True, self.clock.now
            blocks = self._drained and not self._limit_until
            self._loop_waits = not (blocks and (self.attempts or self._loop_waits))
            self.round_trip(self._fetch)
        self._start_fetched()
        if limited and not self._fetching and not (self._limited or self.closing):
            period = self.opts["maximumRateLimitDelay"]
            self._limited = IdleWait(self.clock.now, self._limit_until, period, self._limit_over)
            self._marker.sleep_out_limit(self._limited)

    def _start_fetched(self) -> None:
        while self._fetched and not (self._fetching and self._loop_waits):
            attempt = self._fetched.popleft()
            attempt.timer = self.clock.after(0, partial(attempt.resume, self._start))

    def _fetch(self) -> None:
        self._fetching = False
        now = self.clock.now
        blocks = self._drained and not self._limit_until and not 0 < self._block_until <= now
        if (self.paused and (blocks or not self._was_on_its_way)) or self._limit_until > now:
            pass
        elif blocks and now < self._can_block_at:
            self._fetching = True
            self.clock.at(self._can_block_at, partial(self.round_trip, self._fetch))
        elif blocks:
            period = max(round(self.opts["drainDelay"] * 1000), 1)
            until = now + LONGEST_BLOCK if self._block_until == _NEVER else self._block_until
            self._blocked = IdleWait(now, until, period, self._unblock)
            self._block_until = 0
            self._marker.block(self._blocked)
        else:
            self._move_to_active()
        self._fill_slots()

    def _time_out(self, wait: IdleWait) -> None:
        if self._blocked is wait and self.paused:
            self._marker.leave(wait)
            self._unblock(None)

    def _unblock(self, marker_time: int | None) -> None:
        """End the blocking read, with the time that the marker names, or None at a timeout."""
        assert self._blocked is not None
        until, self._blocked = self._blocked.until, None
        is_due = marker_time is None and until == self.clock.now
        if until <= self.clock.now:
            until = 0  # a poll that was skipped would have reset it
        self._block_until = min(marker_time, until or marker_time) if marker_time else 0
        if self._block_until > self.clock.now:
            self._fill_slots()
            return
        self._fetching = True
        # Node worked out the read's timeout before sending it, so it ends a round trip late.
        if is_due and self.network.latency:
            self.round_trip(partial(self.round_trip, self._fetch_announced))
        else:
            self.round_trip(self._fetch_announced)

    def _fetch_announced(self) -> None:
        """Make the fetch that follows a blocking read."""
        self._fetching = False
        if not self.closing or not self._was_paused_when_sent:
            self._move_to_active()
        if not self._loop_waits:
            self._start_fetched()
        self._fill_slots()

    @property
    def _was_on_its_way(self) -> bool:
        """Whether the fetch that is arriving was sent, and the last freeze ended, before now.

        A pause then came too late to stop it.
        """
        return max(self._fetch_sent_at, self.frozen_until) < self.clock.now

    @property
    def _was_paused_when_sent(self) -> bool:
        """Whether the worker was paused already when it sent the call that is now arriving."""
        return self.paused and self._paused_at <= self.connection.epoch_ms - self.clock.epoch

    def _limit_over(self, _marker_time: int | None) -> None:
        self._limited = None
        self._drained = False
        self._limit_until = 0
        self._fill_slots()

    def _move_to_active(self) -> None:
        try:
            fetched = self._calls.fetch(f"{self.name}:{next(self._tokens)}")
        except DeniedError as error:
            self._note_error_event(str(error))
            if not self._drained or self._limit_until or self._block_until:
                self._wait_out_denial()
        else:
            self._receive(fetched, by_loop=True)

    def _wait_out_denial(self) -> None:
        self._is_denied = True
        self.world.wires.denials.on_relief[self._try_again] = None
        # Even a full Redis accepts a fetch whose first write removes a due job from `delayed`.
        due = next_delayed(self.connection.engine, self._marker.queue, self.clock.epoch)
        if due is not None and due > self.clock.now:
            self._next_try = self.clock.at(due, self._try_again)

    def _try_again(self) -> None:
        if self._is_denied:
            self._stop_waiting_out_denial()
            self._fill_slots()

    def _stop_waiting_out_denial(self) -> None:
        self._is_denied = False
        if self._next_try is not None:
            self._next_try.cancel()

    def _receive(self, fetched: Fetched[Job], by_loop: bool) -> None:
        """Take the reply to a fetch: the main loop's own, or one that came with a job's end."""
        job, limited_for, self._block_until = fetched
        self._limit_until = self.clock.now + limited_for if limited_for > 0 else 0
        self._drained = job is None
        if job is None:
            return
        attempt = self._new_attempt(job)
        self.attempts[attempt] = None
        if not self._calls.must_add_next(job):
            self._fetched.append(attempt)
            return
        if by_loop:
            self._fetching = self._fetch_adds_next = True
        then = partial(self._added_next, attempt, by_loop)
        self.round_trip(partial(self._add_next, attempt, then), then)

    def _add_next(self, attempt: Attempt, then: Callable[[BullMQError | None], None]) -> None:
        """Add a scheduler's next job. In Node that is part of fetching the one before."""
        error = None
        self.world.guard.count_if_repeated(attempt.lease.job)
        self.connection.recorder.generation = 1  # so the guard stops a scheduler that runs too long
        try:
            self._calls.add_next(attempt.job)
        except BullMQError as refusal:
            error = refusal
        finally:
            self.connection.recorder.generation = 0
        then(error)

    def _added_next(self, attempt: Attempt, by_loop: bool, error: BullMQError | None) -> None:
        if by_loop:
            self._fetching = self._fetch_adds_next = False
        if error is not None:
            self._drop(attempt, f"Failed to add repeatable job for next iteration: {error}")
            return
        self._fetched.append(attempt)
        if not (by_loop and self._loop_waits):
            self._start_fetched()
        self._fill_slots()

    def _wants_next(self) -> bool:
        is_fetching = (self._fetching and not self._fetch_adds_next) or self._is_denied
        is_asking = is_fetching or self._blocked is not None
        slots_in_use = len(self.attempts) + is_asking
        return slots_in_use <= self.slots and not self._was_paused_when_sent

    def _slot_freed(self, fetched: Fetched[Job] | None) -> None:
        """Go on after an attempt. `fetched` is the next job, if its last script asked for one."""
        if not self._fetching:
            self._loop_waits = False
        if self._is_denied:
            self._stop_waiting_out_denial()
        if fetched is not None:
            self._receive(fetched, by_loop=False)
            self._start_fetched()
        self._fill_slots()
