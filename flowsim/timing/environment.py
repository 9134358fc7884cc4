"""The SimPy environment that users see, and that holds the run's timers."""

from collections.abc import Callable
from math import ceil, inf
from typing import Any, Protocol

import simpy
from simpy.events import NORMAL, EventPriority

from flowsim.support.errors import InputError


class Driver(Protocol):
    """The clock that steps the environment."""

    pending: int
    advance: Callable[[float, Callable[[], bool] | None], bool]

    def move_to(self, time: int) -> None: ...


class Environment(simpy.Environment):
    """SimPy's environment, whose `now` is the run's time in milliseconds.

    Its queue holds flowsim's timers beside users' events.
    """

    def __init__(self, clock: Driver) -> None:
        super().__init__()
        self.queue: list[tuple[int, int, int, Any]] = self._queue  # type: ignore[assignment]
        self.numbers = self._eid
        self.clock = clock

    def schedule(
        self, event: simpy.Event, priority: EventPriority = NORMAL, delay: float = 0
    ) -> None:
        """Put an event on the clock, rounding its delay up to a whole millisecond."""
        if delay != inf:
            self.clock.pending += 1
            super().schedule(event, priority, ceil(round(delay, 6)))

    def step(self) -> None:
        raise InputError("env.step() would leave out flowsim's own steps. Call env.run().")

    def run(self, until: float | simpy.Event | None = None) -> Any:
        """Advance the whole simulation. As in SimPy, nothing happens at the time `until` itself."""
        clock = self.clock
        if isinstance(until, simpy.Event):
            if not until.processed and not clock.advance(inf, lambda: until.processed):
                raise RuntimeError(f"nothing more can happen, and {until} was not triggered")
            return until.value
        if until is None:
            clock.advance(inf, None)
        elif until <= self.now:
            raise InputError(f"it is already {self.now} ms, so `until` cannot be {until}.")
        else:
            clock.advance(ceil(until) - 1, None)
            clock.move_to(ceil(until))
        return None

    def set_time(self, time: int) -> None:
        self._now = time

    def process_next_event(self) -> None:
        super().step()
