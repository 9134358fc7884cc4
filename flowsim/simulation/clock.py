"""The one clock: SimPy's, in whole milliseconds, with timers that can be cancelled."""

from collections import deque
from collections.abc import Callable
from math import inf

import simpy


def next_tick(origin: int, period: int, earliest: int) -> int:
    """The first of origin, origin + period, ... that is not before `earliest`."""
    return origin + max(0, -((origin - earliest) // period)) * period


class Timer:
    __slots__ = ("_action", "_clock", "time")

    def __init__(self, clock: "Clock", time: int, action: Callable[[], object]) -> None:
        self._clock = clock
        self._action: Callable[[], object] | None = action
        self.time = time

    def cancel(self) -> None:
        if self._action is not None:
            self._action = None
            self._clock.pending -= 1

    def fire(self, _event: object = None) -> None:
        if (action := self._action) is not None:
            self._action = None
            clock = self._clock
            clock.pending -= 1
            if self.time != clock.now:
                clock.move_to(self.time)
            action()


class Clock:
    """Timers for one instant fire in the order in which they were set."""

    def __init__(self, on_advance: Callable[[int], None]) -> None:
        self.now = 0
        self.pending = 0  # timers that have neither fired nor been cancelled
        self._on_advance = on_advance
        self._env = simpy.Environment()
        self._due: deque[Timer] = deque()  # set for this very instant, and so spared the heap
        self._urgent: deque[Timer] = deque()
        self._next_time = inf  # of SimPy's next event

    def after(self, delay: int, action: Callable[[], object]) -> Timer:
        timer = Timer(self, self.now + delay, action)
        self.pending += 1
        if delay:
            # SimPy's own time lags behind `now` after `move_to`.
            self._env.timeout(timer.time - self._env.now).callbacks.append(timer.fire)
            self._next_time = min(self._next_time, timer.time)
        else:
            self._due.append(timer)
        return timer

    def at(self, time: int, action: Callable[[], object]) -> Timer:
        return self.after(max(time - self.now, 0), action)

    def next(self, action: Callable[[], object]) -> None:
        """Act before all ordinary timers."""
        self.pending += 1
        self._urgent.append(Timer(self, self.now, action))

    def step(self, last: float) -> bool:
        """Fire the next timer, unless it is set for after `last`."""
        if self._urgent or (self._due and self._next_time > self.now):
            (self._urgent or self._due).popleft().fire()
            return True
        if self._next_time > last:
            return False
        try:
            self._env.step()
        finally:
            self._next_time = self._env.peek()
        return True

    def move_to(self, time: int) -> None:
        self.now = time
        self._on_advance(time)
