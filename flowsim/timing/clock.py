"""The one clock: SimPy's, in whole milliseconds, with timers that can be cancelled."""

from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf
from random import Random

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

    @property
    def is_set(self) -> bool:
        return self._action is not None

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
        self._chance: Random | None = None
        self._set_before_shuffle = 0
        self._next_time = inf  # of SimPy's next event

    def after(self, delay: int, action: Callable[[], object]) -> Timer:
        timer = Timer(self, self.now + delay, action)
        self.pending += 1
        if delay:
            # SimPy's own time lags behind `now` after `move_to`.
            self._env.timeout(timer.time - self._env.now).callbacks.append(
                timer.fire if self._chance is None else partial(self._join_due, timer)
            )
            self._next_time = min(self._next_time, timer.time)
        else:
            self._due.append(timer)
        return timer

    def at(self, time: int, action: Callable[[], object]) -> Timer:
        return self.after(max(time - self.now, 0), action)

    def shuffle(self, seed: int) -> None:
        """Fire each instant's timers in random order, after any that are set already."""
        self._chance = Random(seed)
        self._set_before_shuffle = len(self._due)

    def next(self, action: Callable[[], object]) -> None:
        """Act before all ordinary timers."""
        self.pending += 1
        self._urgent.append(Timer(self, self.now, action))

    def step(self, last: float) -> bool:
        """Fire the next timer, unless it is set for after `last`."""
        if self._urgent or (self._due and self._next_time > self.now):
            if self._chance is not None and not self._urgent:
                self._pick_next(self._chance)
            (self._urgent or self._due).popleft().fire()
            return True
        if self._next_time > last:
            return False
        try:
            self._env.step()
        finally:
            self._next_time = self._env.peek()
        return True

    def _join_due(self, timer: Timer, _event: object) -> None:
        if timer.is_set:
            if timer.time != self.now:
                self.move_to(timer.time)
            self._due.append(timer)

    def _pick_next(self, chance: Random) -> None:
        if self._set_before_shuffle:
            self._set_before_shuffle -= 1
        else:
            due, other = self._due, chance.randrange(len(self._due))
            due[0], due[other] = due[other], due[0]

    def move_to(self, time: int) -> None:
        self.now = time
        self._on_advance(time)
