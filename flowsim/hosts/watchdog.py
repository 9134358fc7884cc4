"""The timer with which BullMQ gives up on a blocking read."""

from collections.abc import Callable

from flowsim.hosts.idling import Chore
from flowsim.timing.clock import Clock, next_tick


class Watchdog:
    """A client's timer that abandons a blocking read which has outlasted its timeout.

    Parking can put off the read's own timeout. This is then put off too, so it still fires later.
    """

    def __init__(self, clock: Clock, delay: int, action: Callable[[], object]) -> None:
        self._clock = clock
        self._action = action
        self._timer = clock.after(delay, action)
        self._read: tuple[Chore, int] | None = None  # and how much later this is due

    def cancel(self) -> None:
        self._timer.cancel()
        self._read = None

    def follow(self, read: Chore) -> None:
        if self._timer.is_set and self._timer.time > read.time:
            self._timer.cancel()
            self._read = read, self._timer.time - read.time

    def stop_following(self) -> None:
        if self._read is not None:
            (read, later), self._read = self._read, None
            due = next_tick(read.time, read.period, self._clock.now)
            self._timer = self._clock.at(due + later, self._action)
