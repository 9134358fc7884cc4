"""The one clock: a SimPy environment in whole milliseconds, with timers that can be cancelled."""

from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from math import ceil, inf
from random import Random
from typing import Final

from simpy.events import NORMAL

from flowsim.timing.environment import Environment
from flowsim.timing.pacing import Pacing


def next_tick(origin: int, period: int, earliest: int) -> int:
    """The first of origin, origin + period, ... that is not before `earliest`."""
    return origin + max(0, -((origin - earliest) // period)) * period


class Timer:
    """An action that is set for a time. It is cheaper than a SimPy event, and can be cancelled."""

    __slots__ = ("action", "clock", "time", "weight")

    def __init__(self, clock: "Clock", time: int, action: Callable[[], object]) -> None:
        self.clock = clock
        self.action: Callable[[], object] | None = action
        self.time = time
        self.weight = 1  # 0 if it does not keep a run alive

    @property
    def is_set(self) -> bool:
        return self.action is not None

    def cancel(self) -> None:
        if self.action is not None:
            self.action = None
            self.clock.pending -= self.weight

    def unref(self) -> None:
        """Stop this timer from keeping the run alive, as in Node. It fires if the run lasts."""
        self.set_weight(0)

    def set_weight(self, weight: int) -> None:
        if self.action is not None:
            self.clock.pending += weight - self.weight
            self.weight = weight

    def fire(self) -> None:
        if (action := self.action) is not None:
            self.action = None
            self.clock.pending -= self.weight
            action()


class Tick:
    """A call that repeats for as long as the run has other things to do."""

    def __init__(self, clock: "Clock", period: int, action: Callable[[], object]) -> None:
        self._clock = clock
        self._period = period
        self._action = action
        self._set()

    def cancel(self) -> None:
        self.timer.cancel()
        self._clock.needed_ticks.pop(self, None)

    def _set(self) -> None:
        self.timer: Timer = self._clock.after(self._period, self._fire)
        self.timer.unref()

    def _fire(self) -> None:
        self._set()
        self._action()


_ORDINARY: Final[int] = NORMAL


class Clock:
    """Virtual time and its timers. Those for one instant fire in the order they were set."""

    def __init__(
        self,
        epoch: int,
        on_advance: Callable[[int], None],
        advance: Callable[[float, Callable[[], bool] | None], bool],
        as_user_code: Callable[[Callable[[], object]], object],
    ) -> None:
        """Make a clock at time 0.

        `on_advance` is called with each new time. `advance` runs the whole simulation for
        `env.run`, and `as_user_code` runs one step of a user's SimPy process.
        """
        self.epoch = epoch  # the Unix time, in milliseconds, at which `now` is 0
        self.now = 0
        self.pacing = Pacing()
        self.pending = 0  # timers and events that keep the run alive
        self.is_stopping = False  # ends `run` after the current step
        self.needed_ticks: dict[Tick, Callable[[], bool]] = {}
        # What the running piece of users' code has done so far: for how many milliseconds it has
        # blocked its thread, and how often it has called time.sleep and read the clock.
        self.blocked_for = 0.0
        self.sleeps = 0
        self.reads = 0
        self._error: BaseException | None = None
        self.env = Environment(self)
        self.advance = advance
        self._as_user_code = as_user_code
        self._on_advance = on_advance
        self._queue = self.env.queue
        self._due: deque[Timer] = deque()  # timers with no delay, which skip the heap
        self._urgent: deque[Timer] = deque()
        self._chance: Random | None = None
        self._set_before_shuffle = 0

    def after(self, delay: int, action: Callable[[], object]) -> Timer:
        timer = Timer(self, self.now + delay, action)
        self.pending += 1
        if delay:
            heappush(self._queue, (timer.time, _ORDINARY, next(self.env.numbers), timer))
        else:
            self._due.append(timer)
        return timer

    def at(self, time: int, action: Callable[[], object]) -> Timer:
        return self.after(max(time - self.now, 0), action)

    def every(
        self, period: int, action: Callable[[], object], is_needed: Callable[[], bool] | None = None
    ) -> Tick:
        """Repeat an action. It keeps the run alive only while `is_needed()` is true."""
        tick = Tick(self, period, action)
        if is_needed is not None:
            self.needed_ticks[tick] = is_needed
        return tick

    def stop(self) -> None:
        self.is_stopping = True

    def fail(self, error: BaseException) -> None:
        """Have `run` raise this after the current step."""
        self._error, self.is_stopping = self._error or error, True

    def take_blocked_time(self) -> int:
        """Return how long users' code has blocked its thread, and start the count afresh."""
        blocked, self.blocked_for, self.sleeps, self.reads = self.blocked_for, 0.0, 0, 0
        return ceil(blocked - 0.001)

    def next(self, action: Callable[[], object]) -> None:
        """Call `action` in this instant, ahead of all ordinary timers."""
        self.pending += 1
        self._urgent.append(Timer(self, self.now, action))

    def shuffle(self, seed: int) -> None:
        """Fire each instant's timers in random order, after any that are set already."""
        self._chance = Random(seed)
        self._set_before_shuffle = len(self._due)

    def oldest_waiting(self) -> float:
        """The serial number, from `env.numbers`, of the oldest timer that keeps the run alive."""
        return min(
            (
                number
                for _, _, number, item in self._queue
                if not isinstance(item, Timer) or (item.is_set and item.weight)
            ),
            default=inf,
        )

    def run(self, last: float, done: Callable[[], bool] | None, to_the_last: bool) -> bool:
        """Fire timers until none is left by the time `last`. Returns True once `done()` holds.

        With `to_the_last`, timers that do not keep a run alive fire too, up to `last`.
        """
        try:
            is_done = self._run(last, done, to_the_last)
        finally:
            error, self._error = self._error, None
        if error is not None:
            raise error
        return is_done

    def _run(self, last: float, done: Callable[[], bool] | None, to_the_last: bool) -> bool:
        queue, due, urgent = self._queue, self._due, self._urgent
        real_work = self.pacing.sources
        while not self.is_stopping:
            has_timers = bool(
                self.pending or self._keep_needed_ticks() or (to_the_last and (queue or due))
            )
            if real_work and not urgent and not due and self._hears_from_real_work(last):
                pass  # it may have set timers, so look again
            elif not has_timers and not (queue and self._has_real_work()):
                break
            elif urgent:
                urgent.popleft().fire()
            elif due and (not queue or queue[0][0] > self.now):
                if self._chance is not None:
                    self._pick_next(self._chance)
                due.popleft().fire()
            elif queue[0][0] > last:
                break
            else:
                self._take_from_queue()
            if done is not None and done():
                return True
        return False

    def _has_real_work(self) -> bool:
        return any(source.in_progress() for source in self.pacing.sources)

    def _hears_from_real_work(self, last: float) -> bool:
        next_time = min(self._queue[0][0] if self._queue else inf, last)
        return next_time > self.now and self.pacing.wait(self.now, next_time)

    def move_to(self, time: int) -> None:
        self.now = time
        self.env.set_time(time)
        self._on_advance(time)

    def clear(self) -> None:
        """Drop all timers, so that the users' objects they refer to can be freed."""
        self._queue.clear()
        self._due.clear()
        self._urgent.clear()
        self.needed_ticks.clear()

    def _keep_needed_ticks(self) -> bool:
        for tick, is_needed in self.needed_ticks.items():
            tick.timer.set_weight(1 if is_needed() else 0)
        return self.pending > 0

    def _take_from_queue(self) -> None:
        time, _, _, item = self._queue[0]
        if isinstance(item, Timer):
            heappop(self._queue)
            if item.action is None:
                return
        if time != self.now:
            self.move_to(time)
        if not isinstance(item, Timer):
            self.pending -= 1
            self._as_user_code(self.env.process_next_event)
        elif self._chance is None:
            item.fire()
        else:
            self._due.append(item)

    def _pick_next(self, chance: Random) -> None:
        if self._set_before_shuffle:
            self._set_before_shuffle -= 1
        else:
            due, other = self._due, chance.randrange(len(self._due))
            due[0], due[other] = due[other], due[0]
