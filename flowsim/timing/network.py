"""The connection to Redis: its latency, its outages, and how clients reconnect."""

from collections.abc import Iterator
from itertools import count
from math import exp

from flowsim.timing.clock import Clock, next_tick

_LONGEST_RETRY_GAP = 20_000
_MOST_RETRIES = 20  # ioredis's maxRetriesPerRequest, which BullMQ lifts only for blocking reads

GAVE_UP = (
    f"Reached the max retries per request limit (which is {_MOST_RETRIES})."
    ' Refer to "maxRetriesPerRequest" option for details.'
)


def _retry_gaps() -> Iterator[int]:
    """BullMQ's default `retryStrategy`, until it levels off."""
    for tries in count(1):
        if exp(tries) >= _LONGEST_RETRY_GAP:
            return
        yield max(int(exp(tries)), 1000)


class Network:
    def __init__(self, clock: Clock, latency: int) -> None:
        self.latency = latency
        self.down_until = 0  # when Redis is back, which clients find out later
        self.reconnects_at = 0
        self._clock = clock
        self._cut_at = 0

    @property
    def is_down(self) -> bool:
        return self._clock.now < self.reconnects_at

    def gives_up_at(self, sent_at: int) -> int:
        """When a client rejects a call that it queued in the current outage.

        ioredis counts retries for the connection and not for each call, and rejects all queued
        calls each time that the count runs out.
        """
        gaps = list(_retry_gaps())
        first = self._cut_at + sum(gaps) + (_MOST_RETRIES - len(gaps)) * _LONGEST_RETRY_GAP
        return next_tick(first, (_MOST_RETRIES + 1) * _LONGEST_RETRY_GAP, sent_at + 1)

    def cut(self, duration: int) -> None:
        """Clients are back at their first retry after the outage, and resend what they queued."""
        if not self.is_down:
            self._cut_at = self._clock.now
        end, retry = self._clock.now + duration, self._cut_at
        self.down_until = max(self.down_until, end)
        for gap in _retry_gaps():
            retry += gap
            if retry >= end:
                break
        self.reconnects_at = max(self.reconnects_at, next_tick(retry, _LONGEST_RETRY_GAP, end))
