"""The way to Redis, which may take time or be cut."""

from collections.abc import Iterator
from itertools import count
from math import exp

from flowsim.timing.clock import Clock, next_tick

_LONGEST_RETRY_GAP = 20_000


def _retry_gaps() -> Iterator[int]:
    """BullMQ's default `retryStrategy`, until it levels off."""
    for tries in count(1):
        if exp(tries) >= _LONGEST_RETRY_GAP:
            return
        yield max(int(exp(tries)), 1000)


class Network:
    def __init__(self, clock: Clock, latency: int) -> None:
        self.latency = latency
        self.reconnects_at = 0
        self._clock = clock
        self._cut_at = 0

    @property
    def is_down(self) -> bool:
        return self._clock.now < self.reconnects_at

    def cut(self, duration: int) -> None:
        """Clients are back at their first retry after the outage, and resend what they queued."""
        if not self.is_down:
            self._cut_at = self._clock.now
        end, retry = self._clock.now + duration, self._cut_at
        for gap in _retry_gaps():
            retry += gap
            if retry >= end:
                break
        self.reconnects_at = max(self.reconnects_at, next_tick(retry, _LONGEST_RETRY_GAP, end))
